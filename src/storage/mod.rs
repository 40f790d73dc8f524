//! The one interface to the place where output folders are kept.
//!
//! A [`Storage`] replaces files atomically and gives out claims. [`folder::LocalFolders`] does so on a POSIX
//! file system. The modules above hold a [`Location`], which is a path and its storage, and never open an
//! output file themselves. [`checksum`] and [`StateFile`] are formats that several of them share.

pub(crate) mod checksum;
mod folder;
#[cfg(test)]
pub(crate) mod in_memory;
mod state_file;

use std::fmt;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::error::{At, Error, Result};
pub(crate) use state_file::StateFile;

pub(crate) trait Storage: Send + Sync {
    /// Returns `None` if there is no such file. An open file does not change when it is replaced.
    fn open(&self, path: &Path) -> io::Result<Option<Box<dyn OpenFile>>>;

    /// Whether there is a file or a folder at `path`.
    fn exists(&self, path: &Path) -> bool;

    /// The names in a folder, in any order. A folder that does not exist has none.
    fn list(&self, folder: &Path) -> io::Result<Vec<String>>;

    fn begin(&self) -> Box<dyn Transaction>;

    /// Removes a file, if it is there.
    fn remove(&self, path: &Path) -> io::Result<()>;

    /// Moves a file or a whole folder.
    fn rename(&self, from: &Path, to: &Path) -> io::Result<()>;

    /// Takes the claim at `path`, or returns `None` if someone holds a claim that excludes this one.
    fn try_claim(&self, path: &Path, kind: ClaimKind) -> Result<Option<Box<dyn Claim>>>;

    /// Whether someone holds an exclusive claim. Unlike [`Self::try_claim`], it writes nothing.
    fn is_claimed(&self, path: &Path) -> bool;

    fn is_writable(&self, folder: &Path) -> bool;

    /// The free space for new files in a folder, which need not exist yet.
    fn free_bytes(&self, folder: &Path) -> io::Result<u64>;

    /// A path on this machine with the file's contents, for the readers of users' tables and arrays.
    fn local_copy(&self, path: &Path) -> io::Result<PathBuf>;
}

pub(crate) trait OpenFile: Read + Send + Sync {
    fn size(&self) -> io::Result<u64>;

    fn read_exact_at(&self, bytes: &mut [u8], offset: u64) -> io::Result<()>;
}

/// Replaces a set of files by new versions. After a crash or a full disk, each file is whole, and either old or new.
/// Dropping a transaction that has not finished changes no file.
pub(crate) trait Transaction: Send {
    /// Returns a writer for a file of about `size` bytes.
    fn stage(&mut self, file: &Location, size: usize) -> Result<Box<dyn StagedWrite>>;

    /// Makes the files durable. They appear in the order in which they were staged.
    fn finish(self: Box<Self>) -> Result<()>;

    fn write(&mut self, file: &Location, bytes: &[u8]) -> Result<()> {
        self.stage(file, bytes.len())?.write_all(bytes).writing(file)
    }

    /// Writes a file whose `bytes` are also those of the file `twin`. The two may share their storage until either is
    /// replaced, and such a file may appear before the transaction finishes.
    fn write_same_as(&mut self, file: &Location, bytes: &[u8], _twin: &Location) -> Result<()> {
        self.write(file, bytes)
    }
}

/// A writer for one file of a [`Transaction`].
pub(crate) trait StagedWrite: Write + Send {
    /// Does this file's part of [`Transaction::finish`] early, so that several files can wait for the disk at once.
    fn sync(&mut self) -> io::Result<()>;
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ClaimKind {
    Exclusive,
    /// Any number of processes may hold it at once.
    Shared,
}

/// The right to write something, across processes and machines. It ends when it is dropped or its process dies.
pub(crate) trait Claim: Send + Sync {
    /// Returns false once the folder in which the claim was taken has been removed, moved or replaced.
    fn is_valid(&self) -> bool;
}

/// A file or a folder in some storage.
#[derive(Clone)]
pub(crate) struct Location {
    storage: Arc<dyn Storage>,
    path: PathBuf,
}

impl Location {
    /// Chooses the storage for a path that a user gave.
    pub(crate) fn new(path: impl AsRef<Path>) -> Self {
        Self { storage: Arc::new(folder::LocalFolders), path: path.as_ref().into() }
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    pub(crate) fn join(&self, name: impl AsRef<Path>) -> Self {
        Self { storage: self.storage.clone(), path: self.path.join(name) }
    }

    pub(crate) fn open(&self) -> Result<Option<Box<dyn OpenFile>>> {
        self.storage.open(&self.path).at(self)
    }

    /// The file's contents, or `None` if there is no such file.
    pub(crate) fn read(&self) -> Result<Option<Vec<u8>>> {
        let Some(file) = self.open()? else { return Ok(None) };
        let mut bytes = vec![0; file.size().at(self)? as usize];
        file.read_exact_at(&mut bytes, 0).at(self)?;
        Ok(Some(bytes))
    }

    pub(crate) fn exists(&self) -> bool {
        self.storage.exists(&self.path)
    }

    pub(crate) fn is_file(&self) -> bool {
        self.storage.list(&self.path).is_err_and(|error| error.kind() == io::ErrorKind::NotADirectory)
    }

    pub(crate) fn list(&self) -> Result<Vec<String>> {
        self.storage.list(&self.path).at(self)
    }

    /// Begins a transaction for files in the same storage.
    pub(crate) fn begin(&self) -> Box<dyn Transaction> {
        self.storage.begin()
    }

    /// Replaces the file atomically.
    pub(crate) fn write(&self, bytes: &[u8]) -> Result<()> {
        let mut transaction = self.begin();
        transaction.write(self, bytes)?;
        transaction.finish()
    }

    pub(crate) fn write_if_changed(&self, bytes: &[u8]) -> Result<()> {
        if self.read()?.as_deref() == Some(bytes) { Ok(()) } else { self.write(bytes) }
    }

    pub(crate) fn remove(&self) -> Result<()> {
        self.storage.remove(&self.path).at(self)
    }

    pub(crate) fn rename(&self, to: &Self) -> Result<()> {
        self.storage.rename(&self.path, &to.path).at(self)
    }

    pub(crate) fn try_claim(&self, kind: ClaimKind) -> Result<Option<Box<dyn Claim>>> {
        self.storage.try_claim(&self.path, kind)
    }

    pub(crate) fn is_claimed(&self) -> bool {
        self.storage.is_claimed(&self.path)
    }

    pub(crate) fn is_writable(&self) -> bool {
        self.storage.is_writable(&self.path)
    }

    pub(crate) fn free_bytes(&self) -> Result<u64> {
        self.storage.free_bytes(&self.path).at(self)
    }

    pub(crate) fn local_copy(&self) -> Result<PathBuf> {
        self.storage.local_copy(&self.path).at(self)
    }
}

impl AsRef<Path> for Location {
    fn as_ref(&self) -> &Path {
        &self.path
    }
}

impl fmt::Display for Location {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.path.display().fmt(formatter)
    }
}

impl fmt::Debug for Location {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.path.fmt(formatter)
    }
}

/// Converts a failed write into an error that names the file and, if the disk is full, says what to do.
pub(crate) trait Writing<T> {
    fn writing(self, path: impl AsRef<Path>) -> Result<T>;
}

impl<T> Writing<T> for io::Result<T> {
    fn writing(self, path: impl AsRef<Path>) -> Result<T> {
        self.map_err(|error| {
            let fix = match error.kind() {
                io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => {
                    "\n  fix: free some disk space and run the same command again; what was committed is kept"
                }
                _ => "",
            };
            Error::file(path, format!("{error}{fix}"))
        })
    }
}
