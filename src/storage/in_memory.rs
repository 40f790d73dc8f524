//! A [`Storage`] that keeps its files in memory, which lets tests show that no module bypasses the interface.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Cursor, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Weak};

use super::{Claim, ClaimKind, Location, OpenFile, StagedWrite, Storage, Transaction};
use crate::error::Result;

type Files = Arc<Mutex<BTreeMap<PathBuf, Arc<[u8]>>>>;

#[derive(Default)]
struct InMemory {
    files: Files,
    claims: Mutex<BTreeMap<PathBuf, Weak<ClaimKind>>>,
}

/// Creates an empty storage, and returns the location of `path` in it.
pub(crate) fn empty_folder(path: &Path) -> Location {
    Location { storage: Arc::new(InMemory::default()), path: path.into() }
}

impl Storage for InMemory {
    fn open(&self, path: &Path) -> io::Result<Option<Box<dyn OpenFile>>> {
        Ok(self.files.lock().unwrap().get(path).map(|bytes| Box::new(Cursor::new(bytes.clone())) as _))
    }

    fn exists(&self, path: &Path) -> bool {
        self.files.lock().unwrap().keys().any(|file| file.starts_with(path))
    }

    fn list(&self, folder: &Path) -> io::Result<Vec<String>> {
        let name = |file: &PathBuf| Some(file.strip_prefix(folder).ok()?.iter().next()?.display().to_string());
        Ok(self.files.lock().unwrap().keys().filter_map(name).collect::<BTreeSet<_>>().into_iter().collect())
    }

    fn begin(&self) -> Box<dyn Transaction> {
        Box::new(InMemoryTransaction { files: self.files.clone(), buffers: Vec::new() })
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        self.files.lock().unwrap().remove(path);
        Ok(())
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        let mut files = self.files.lock().unwrap();
        let moved =
            |file: PathBuf| file.strip_prefix(from).map_or(file.clone(), |suffix| to.iter().chain(suffix).collect());
        *files = std::mem::take(&mut *files).into_iter().map(|(file, bytes)| (moved(file), bytes)).collect();
        Ok(())
    }

    fn try_claim(&self, path: &Path, kind: ClaimKind) -> Result<Option<Box<dyn Claim>>> {
        let mut claims = self.claims.lock().unwrap();
        let claim = match claims.get(path).and_then(Weak::upgrade) {
            Some(existing) if *existing == ClaimKind::Shared && kind == ClaimKind::Shared => existing,
            Some(_) => return Ok(None),
            None => Arc::new(kind),
        };
        claims.insert(path.into(), Arc::downgrade(&claim));
        Ok(Some(Box::new(claim)))
    }

    fn is_claimed(&self, path: &Path) -> bool {
        self.claims
            .lock()
            .unwrap()
            .get(path)
            .and_then(Weak::upgrade)
            .is_some_and(|existing| *existing == ClaimKind::Exclusive)
    }

    fn is_writable(&self, _: &Path) -> bool {
        true
    }

    fn free_bytes(&self, _: &Path) -> io::Result<u64> {
        Ok(u64::MAX)
    }

    fn local_copy(&self, _: &Path) -> io::Result<PathBuf> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

impl Claim for Arc<ClaimKind> {
    fn is_valid(&self) -> bool {
        true
    }
}

impl OpenFile for Cursor<Arc<[u8]>> {
    fn size(&self) -> io::Result<u64> {
        Ok(self.get_ref().len() as u64)
    }

    fn read_exact_at(&self, bytes: &mut [u8], offset: u64) -> io::Result<()> {
        io::Read::read_exact(&mut &self.get_ref()[offset as usize..], bytes)
    }
}

struct InMemoryTransaction {
    files: Files,
    buffers: Vec<(PathBuf, SharedBuffer)>,
}

#[derive(Clone, Default)]
struct SharedBuffer(Arc<Mutex<Vec<u8>>>);

impl Transaction for InMemoryTransaction {
    fn stage(&mut self, file: &Location, _: usize) -> Result<Box<dyn StagedWrite>> {
        let buffer = SharedBuffer::default();
        self.buffers.push((file.path().into(), buffer.clone()));
        Ok(Box::new(buffer))
    }

    fn finish(self: Box<Self>) -> Result<()> {
        let staged = self.buffers.into_iter().map(|(path, buffer)| (path, buffer.0.lock().unwrap().as_slice().into()));
        self.files.lock().unwrap().extend(staged);
        Ok(())
    }
}

impl StagedWrite for SharedBuffer {
    fn sync(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Write for SharedBuffer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
