//! [`Storage`] on a POSIX file system. A file is replaced by a rename, and a claim is a lock on a file.

use std::collections::BTreeSet;
use std::ffi::CString;
use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::thread::JoinHandle;

use super::{Claim, ClaimKind, Location, OpenFile, StagedWrite, Storage, Transaction, Writing};
use crate::error::{Error, Result};

/// A large file is synced each time this many bytes have been written, since the disk would otherwise lie idle until
/// the last byte.
const SYNC_BYTES: usize = 8 << 20;
/// A file up to this size is synced only at its end, since more syncs would only cost time.
const SMALL_FILE_BYTES: usize = 4 * SYNC_BYTES;

pub(crate) struct LocalFolders;

impl Storage for LocalFolders {
    fn open(&self, path: &Path) -> io::Result<Option<Box<dyn OpenFile>>> {
        Ok(none_if_not_found(File::open(path))?.map(|file| Box::new(file) as _))
    }

    fn exists(&self, path: &Path) -> bool {
        path.exists()
    }

    fn list(&self, folder: &Path) -> io::Result<Vec<String>> {
        let entries = none_if_not_found(folder.read_dir())?.into_iter().flatten();
        entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
    }

    fn begin(&self) -> Box<dyn Transaction> {
        Box::new(RenameTransaction::default())
    }

    /// Also removes the temporary file that a crash may have left.
    fn remove(&self, path: &Path) -> io::Result<()> {
        [&temporary_path(path), path]
            .into_iter()
            .try_for_each(|path| none_if_not_found(fs::remove_file(path)).map(drop))
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        fs::create_dir_all(parent(to))?;
        fs::rename(from, to)
    }

    fn try_claim(&self, path: &Path, kind: ClaimKind) -> Result<Option<Box<dyn Claim>>> {
        let open = || File::options().read(true).append(true).create(true).open(path);
        let file = open().or_else(|_| fs::create_dir_all(parent(path)).and_then(|()| open())).writing(path)?;
        let attempt = if kind == ClaimKind::Shared { file.try_lock_shared() } else { file.try_lock() };
        match attempt {
            Ok(()) if is_same_file(path, &file) => Ok(Some(Box::new(LockedFile { file, path: path.into() }))),
            // Its last holder removed it after it was opened here.
            Ok(()) => self.try_claim(path, kind),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(cause)) => {
                let fix = "use a file system with locks, such as Lustre mounted with `flock`";
                Err(Error::file(path, format!("cannot lock it: {cause}\n  fix: {fix}")))
            }
        }
    }

    fn is_claimed(&self, path: &Path) -> bool {
        File::open(path).is_ok_and(|file| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)))
    }

    fn is_writable(&self, folder: &Path) -> bool {
        let Ok(folder) = CString::new(folder.as_os_str().as_bytes()) else { return false };
        // SAFETY: the string ends in a zero, and outlives the call.
        unsafe { libc::access(folder.as_ptr(), libc::W_OK) == 0 }
    }

    fn free_bytes(&self, folder: &Path) -> io::Result<u64> {
        let folder = std::path::absolute(folder)?;
        fs4::available_space(folder.ancestors().find(|folder| folder.exists()).unwrap_or(&folder))
    }

    fn local_copy(&self, path: &Path) -> io::Result<PathBuf> {
        Ok(path.into())
    }
}

impl OpenFile for File {
    fn size(&self) -> io::Result<u64> {
        Ok(self.metadata()?.len())
    }

    fn read_exact_at(&self, bytes: &mut [u8], offset: u64) -> io::Result<()> {
        FileExt::read_exact_at(self, bytes, offset)
    }
}

/// A claim that is held as a file lock. The system releases the lock when its process dies, however it dies.
struct LockedFile {
    file: File,
    path: PathBuf,
}

/// The last holder removes the file while it still has the lock, so that a folder does not keep one for each run.
impl Drop for LockedFile {
    fn drop(&mut self) {
        if self.file.try_lock().is_ok() && self.is_valid() {
            let _ = fs::remove_file(&self.path);
        }
    }
}

impl Claim for LockedFile {
    fn is_valid(&self) -> bool {
        is_same_file(&self.path, &self.file)
    }
}

/// A transaction that writes files under temporary names, syncs and renames them, and then syncs their folders.
#[derive(Default)]
struct RenameTransaction {
    staged: Vec<StagedFile>,
    folders: BTreeSet<PathBuf>,
}

struct StagedFile {
    file: Arc<File>,
    target: PathBuf,
    syncer: Option<BackgroundSync>,
}

impl RenameTransaction {
    fn create_folder_of(&mut self, file: &Location) -> Result<()> {
        let folder = parent(file.path());
        // A new folder is an entry in its parent, so the first ancestor that already exists must be synced too.
        let new_folders = folder.ancestors().take_while(|folder| !folder.exists()).count();
        self.folders
            .extend(folder.ancestors().take(new_folders + 1).filter(|folder| !folder.is_empty()).map(PathBuf::from));
        fs::create_dir_all(folder).writing(folder)
    }
}

impl Transaction for RenameTransaction {
    fn stage(&mut self, target: &Location, size: usize) -> Result<Box<dyn StagedWrite>> {
        self.create_folder_of(target)?;
        let file = Arc::new(create_locked(&temporary_path(target.path())).writing(target)?);
        let syncer = (size > SMALL_FILE_BYTES).then(|| BackgroundSync::start(file.clone()));
        let requests = syncer.as_ref().map(|syncer| syncer.requests.clone());
        self.staged.push(StagedFile { file: file.clone(), target: target.path().into(), syncer });
        Ok(Box::new(StagedWriter { file, requests, unsynced_bytes: 0 }))
    }

    /// Makes a hard link, which takes no inode of its own.
    fn write_same_as(&mut self, target: &Location, bytes: &[u8], twin: &Location) -> Result<()> {
        self.create_folder_of(target)?;
        // This fails if the target exists, or if the file system has no links or allows no more.
        fs::hard_link(twin, target).or_else(|_| self.write(target, bytes))
    }

    fn finish(mut self: Box<Self>) -> Result<()> {
        for StagedFile { file, target, syncer } in &mut self.staged {
            syncer.take().map_or(Ok(()), BackgroundSync::stop).and_then(|()| file.sync_data()).writing(target)?;
        }
        for StagedFile { target, .. } in &self.staged {
            fs::rename(temporary_path(target), target).writing(target)?;
        }
        self.staged.clear();
        self.folders.iter().try_for_each(|folder| File::open(folder).and_then(|open| open.sync_all()).writing(folder))
    }
}

impl Drop for RenameTransaction {
    fn drop(&mut self) {
        for StagedFile { target, .. } in &self.staged {
            let _ = fs::remove_file(temporary_path(target));
        }
    }
}

enum SyncRequest {
    Sync,
    Stop,
}

/// A thread that syncs a large file while the rest of it is being written.
struct BackgroundSync {
    requests: SyncSender<SyncRequest>,
    thread: JoinHandle<io::Result<()>>,
}

impl BackgroundSync {
    fn start(file: Arc<File>) -> Self {
        let (requests, inbox) = sync_channel(1);
        let sync = move || {
            let mut syncs = inbox.into_iter().take_while(|request| matches!(request, SyncRequest::Sync));
            syncs.try_for_each(|_| file.sync_data())
        };
        Self { requests, thread: std::thread::spawn(sync) }
    }

    /// Waits for the thread to end. The system reports a failed sync only once, so this result must not be dropped.
    fn stop(self) -> io::Result<()> {
        let _ = self.requests.send(SyncRequest::Stop);
        self.thread.join().expect("syncing does not panic")
    }
}

struct StagedWriter {
    file: Arc<File>,
    requests: Option<SyncSender<SyncRequest>>,
    unsynced_bytes: usize,
}

impl Write for StagedWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.file.write(bytes)?;
        self.unsynced_bytes += written;
        if let Some(requests) = self.requests.as_ref().filter(|_| self.unsynced_bytes >= SYNC_BYTES) {
            // A request that is still waiting covers these bytes too.
            let _ = requests.try_send(SyncRequest::Sync);
            self.unsynced_bytes = 0;
        }
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl StagedWrite for StagedWriter {
    fn sync(&mut self) -> io::Result<()> {
        self.file.sync_data()
    }
}

fn parent(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.is_empty()).unwrap_or(Path::new("."))
}

/// The name under which `target` is written. It is always the same, so a file left by a crash is reused, and two
/// writers take turns with it. No `*.parquet` pattern matches it, and pyarrow skips it for its leading dot.
fn temporary_path(target: &Path) -> PathBuf {
    target.with_file_name(format!(".{}.tmp", target.file_name().unwrap_or_default().display()))
}

/// Creates and locks an empty file at `path`. It waits until any other writer has renamed or removed its own.
fn create_locked(path: &Path) -> io::Result<File> {
    loop {
        let file = File::options().write(true).create(true).truncate(false).open(path)?;
        // Other errors are ignored, so that a single export still works on a file system without locks. A dataset is
        // refused there when it takes its claims.
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            tracing::info!("waiting for another writer of {}", path.display());
            file.lock()?;
        }
        if is_same_file(path, &file) {
            if file.metadata()?.len() > 0 {
                file.set_len(0)?;
            }
            return Ok(file);
        }
    }
}

/// Whether `path` still leads to this open file.
fn is_same_file(path: &Path, file: &File) -> bool {
    let identity = |metadata: io::Result<fs::Metadata>| metadata.ok().map(|metadata| (metadata.dev(), metadata.ino()));
    identity(fs::metadata(path)).is_some_and(|named| Some(named) == identity(file.metadata()))
}

fn none_if_not_found<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}
