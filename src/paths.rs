//! The paths that users give: checks them, reads their text files, and converts them to the form that output folders
//! record.

use std::io::Read;
use std::path::{Path, PathBuf};

use crate::error::{Error, Result};

/// The largest text file that is read. A million sampled points fit, and a spectrum table is well under a megabyte.
const MAX_TEXT_BYTES: u64 = 64 << 20;

/// Refuses a URL, which would otherwise name a local folder such as `s3:`.
pub(crate) fn check_local(path: impl AsRef<Path>) -> Result<()> {
    let path = path.as_ref().to_string_lossy();
    let is_scheme = |scheme: &str| scheme.starts_with(char::is_alphabetic) && scheme.chars().all(char::is_alphanumeric);
    // Python's `pathlib` leaves only one of the two slashes.
    match path.split_once(":/").filter(|(scheme, _)| is_scheme(scheme)) {
        None => Ok(()),
        Some((scheme, _)) => Err(Error::input(
            format!("{scheme}:// is not supported; psistream reads and writes only local paths"),
            "give a local path, and copy the files with that store's own tool",
        )),
    }
}

/// Reads a user's text file. `fix` says what kind of file is wanted.
pub(crate) fn read_text(path: &Path, fix: &str) -> Result<String> {
    check_local(path)?;
    let mut bytes = Vec::new();
    let name = path.display();
    let read = std::fs::File::open(path).and_then(|file| file.take(MAX_TEXT_BYTES + 1).read_to_end(&mut bytes));
    read.map_err(|cause| Error::input(format!("cannot read {name}: {cause}"), fix))?;
    if bytes.len() as u64 > MAX_TEXT_BYTES {
        return Err(Error::input(format!("{name} is over the limit of {} MiB", MAX_TEXT_BYTES >> 20), fix));
    }
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}

/// Makes `path` absolute, and resolves the links in the part of it that exists.
pub(crate) fn resolved(path: &Path) -> PathBuf {
    let path = std::path::absolute(path).unwrap_or_else(|_| path.into());
    let resolve = |start: &Path| Some(start.canonicalize().ok()?.join(path.strip_prefix(start).ok()?));
    path.ancestors().find_map(resolve).unwrap_or_else(|| path.clone()).components().collect()
}

/// `path` relative to `folder`. The result does not reveal where they lie, and stays valid if they move together.
pub(crate) fn relative(path: &Path, folder: &Path) -> PathBuf {
    let relative = pathdiff::diff_paths(resolved(path), resolved(folder)).unwrap_or_else(|| path.into());
    if relative == Path::new("") { ".".into() } else { relative }
}

/// The last part of a folder's path, even if that is given as `.`.
pub(crate) fn name(folder: &Path) -> String {
    resolved(folder).file_name().unwrap_or_default().to_string_lossy().into_owned()
}
