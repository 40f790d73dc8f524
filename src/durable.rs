//! Replacing files so that a crash or a full disk leaves each one either old or new.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::error::{At, Error, Result};

/// Files that are written under temporary names, synced, renamed, and then have their folders
/// synced. Dropping it unfinished removes them.
///
/// A target has one temporary name, so one left by a crash is reused, and two writers take turns
/// with it. No `*.parquet` pattern matches it, and pyarrow skips it for its leading dot.
#[derive(Default)]
pub struct Commit {
    staged: Vec<(File, PathBuf, PathBuf)>,
    folders: BTreeSet<PathBuf>,
}

impl Commit {
    /// The file that will become `path`.
    pub fn stage(&mut self, path: &Path) -> Result<File> {
        let folder = path.parent().filter(|folder| *folder != "").unwrap_or(Path::new("."));
        // A new folder is itself an entry in the one above.
        let new = folder.ancestors().take_while(|folder| !folder.exists()).count();
        self.folders.extend(folder.ancestors().take(new + 1).filter(|folder| *folder != "").map(PathBuf::from));
        fs::create_dir_all(folder).writing(folder)?;
        let temporary = temporary(path);
        let file = create_locked(&temporary).writing(path)?;
        self.staged.push((file.try_clone().at(path)?, temporary, path.into()));
        Ok(file)
    }

    pub fn write(&mut self, path: &Path, bytes: &[u8]) -> Result<()> {
        self.stage(path)?.write_all(bytes).writing(path)
    }

    /// Files appear in the order in which they were staged.
    pub fn finish(mut self) -> Result<()> {
        self.staged.iter().try_for_each(|(file, _, path)| file.sync_data().writing(path))?;
        self.staged.iter().try_for_each(|(_, temporary, path)| fs::rename(temporary, path).writing(path))?;
        self.staged.clear();
        self.folders
            .iter()
            .try_for_each(|folder| File::open(folder).and_then(|folder| folder.sync_all()).writing(folder))
    }
}

impl Drop for Commit {
    fn drop(&mut self) {
        for (_, temporary, _) in &self.staged {
            let _ = fs::remove_file(temporary);
        }
    }
}

/// An empty file at `path`, once any other writer has renamed or removed its own.
fn create_locked(path: &Path) -> io::Result<File> {
    loop {
        let file = File::options().write(true).create(true).truncate(false).open(path)?;
        // A file system without locks can still take a lone export. Datasets are refused there by their claims.
        if let Err(fs::TryLockError::WouldBlock) = file.try_lock() {
            tracing::info!("waiting for another writer of {}", path.display());
            file.lock()?;
        }
        if is_at(&file, path) {
            if file.metadata()?.len() > 0 {
                file.set_len(0)?;
            }
            return Ok(file);
        }
    }
}

/// Whether `path` still names this open file.
pub fn is_at(file: &File, path: &Path) -> bool {
    let identity = |metadata: io::Result<fs::Metadata>| metadata.ok().map(|metadata| (metadata.dev(), metadata.ino()));
    identity(fs::metadata(path)).is_some_and(|named| Some(named) == identity(file.metadata()))
}

fn temporary(path: &Path) -> PathBuf {
    path.with_file_name(format!(".{}.tmp", path.file_name().unwrap_or_default().display()))
}

/// Commits one file.
pub fn write(path: &Path, bytes: &[u8]) -> Result<()> {
    let mut commit = Commit::default();
    commit.write(path, bytes)?;
    commit.finish()
}

/// Commits one file, unless it holds these bytes already.
pub fn update(path: &Path, bytes: &[u8]) -> Result<()> {
    if read(path)?.as_deref() == Some(bytes) { Ok(()) } else { write(path, bytes) }
}

/// The file's contents, or `None` if there is no such file.
pub fn read(path: &Path) -> Result<Option<Vec<u8>>> {
    unless_absent(fs::read(path)).at(path)
}

/// Removes a file if it is there, and what a crash left of a new version.
pub fn remove(path: &Path) -> Result<()> {
    [&temporary(path), path].into_iter().try_for_each(|path| unless_absent(fs::remove_file(path)).map(drop).at(path))
}

pub fn unless_absent<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

/// Names the file that a write failed on, and what to do about a full disk.
pub trait Writing<T> {
    fn writing(self, path: &Path) -> Result<T>;
}

impl<T> Writing<T> for io::Result<T> {
    fn writing(self, path: &Path) -> Result<T> {
        self.map_err(|error| {
            let fix = match error.kind() {
                io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => {
                    "\n  fix: free some disk space and run the same command again; what was committed is kept"
                }
                _ => "",
            };
            Error::File { path: path.into(), cause: format!("{error}{fix}") }
        })
    }
}
