//! One writer at a time, across processes and machines.

use std::fs::{self, File, TryLockError};
use std::path::PathBuf;
use std::time::Duration;

use super::Dataset;
use crate::durable::{self, Writing};
use crate::error::{Error, Result};

const FOLDER: &str = ".claims";
const POLL: Duration = Duration::from_millis(10);
/// Polls before a wait is worth a message.
const QUIET_POLLS: usize = 100;

/// A lock on a file. The system releases it when its process dies, however it dies.
pub struct Claim {
    file: File,
    path: PathBuf,
}

impl Claim {
    fn open(dataset: &Dataset, name: &str) -> Result<Self> {
        let folder = dataset.path.join(FOLDER);
        fs::create_dir_all(&folder).writing(&folder)?;
        let path = folder.join(name);
        let file = File::options().read(true).append(true).create(true).open(&path).writing(&path)?;
        Ok(Self { file, path })
    }

    fn has_lock(&self, attempt: Result<(), TryLockError>) -> Result<bool> {
        match attempt {
            Ok(()) => Ok(true),
            Err(TryLockError::WouldBlock) => Ok(false),
            Err(TryLockError::Error(cause)) => Err(self.cannot_lock(&cause)),
        }
    }

    /// `None` if another process has it.
    pub fn take(dataset: &Dataset, name: &str) -> Result<Option<Self>> {
        let claim = Self::open(dataset, name)?;
        Ok(claim.has_lock(claim.file.try_lock())?.then_some(claim))
    }

    pub fn wait(dataset: &Dataset, name: &str, is_stopping: &dyn Fn() -> bool) -> Result<Self> {
        Self::open(dataset, name)?.poll(File::try_lock, is_stopping)
    }

    /// A claim that any number of processes can have at once.
    pub fn share(dataset: &Dataset, name: &str, is_stopping: &dyn Fn() -> bool) -> Result<Self> {
        Self::open(dataset, name)?.poll(File::try_lock_shared, is_stopping)
    }

    /// A blocking lock could not be interrupted.
    fn poll(self, try_lock: fn(&File) -> Result<(), TryLockError>, is_stopping: &dyn Fn() -> bool) -> Result<Self> {
        let mut polls = 0;
        while !self.has_lock(try_lock(&self.file))? {
            if is_stopping() {
                return Err(Error::Stopped);
            }
            polls += 1;
            if polls == QUIET_POLLS {
                tracing::info!("waiting for another process to release the lock on {}", self.path.display());
            }
            std::thread::sleep(POLL);
        }
        Ok(self)
    }

    /// False once its folder has been removed, moved or replaced.
    pub fn is_in_place(&self) -> bool {
        durable::is_at(&self.file, &self.path)
    }

    pub fn is_shared(dataset: &Dataset, name: &str) -> bool {
        dataset.path.join(FOLDER).join(name).exists() && !matches!(Self::take(dataset, name), Ok(Some(_)))
    }

    fn cannot_lock(&self, cause: &std::io::Error) -> Error {
        let cause = format!(
            "cannot lock it: {cause}\n  fix: use a file system with locks, such as Lustre mounted with `flock`"
        );
        Error::File { path: self.path.clone(), cause }
    }

    /// Whether a live process holds the claim on `name`. It writes nothing.
    pub fn is_held(dataset: &Dataset, name: &str) -> bool {
        let file = File::open(dataset.path.join(FOLDER).join(name));
        file.is_ok_and(|file| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)))
    }
}
