//! One writer at a time, across processes and machines.

use std::fs::{self, File, TryLockError};
use std::path::PathBuf;

use super::Dataset;
use crate::durable::Writing;
use crate::error::{Error, Result};

const FOLDER: &str = ".claims";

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

    /// `None` if another process has it.
    pub fn take(dataset: &Dataset, name: &str) -> Result<Option<Self>> {
        let claim = Self::open(dataset, name)?;
        match claim.file.try_lock() {
            Ok(()) => Ok(Some(claim)),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(cause)) => Err(claim.cannot_lock(&cause)),
        }
    }

    pub fn wait(dataset: &Dataset, name: &str) -> Result<Self> {
        let claim = Self::open(dataset, name)?;
        claim.file.lock().map_err(|cause| claim.cannot_lock(&cause))?;
        Ok(claim)
    }

    /// A claim that any number of processes can have at once.
    pub fn share(dataset: &Dataset, name: &str) -> Result<Self> {
        let claim = Self::open(dataset, name)?;
        claim.file.lock_shared().map_err(|cause| claim.cannot_lock(&cause))?;
        Ok(claim)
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
