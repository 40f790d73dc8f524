//! What can go wrong, sorted by who has to act.

use std::fmt::Display;
use std::path::{Path, PathBuf};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A value in the pipeline file cannot be used. `config` adds the line that holds `key`.
    #[error("{key}: {problem}\n  fix: {fix}")]
    Setting { key: String, problem: String, fix: String },
    /// Some other input of the user's cannot be used.
    #[error("{problem}\n  fix: {fix}")]
    Input { problem: String, fix: String },
    #[error("{}: {cause}", path.display())]
    File { path: PathBuf, cause: String },
    #[error("{0}")]
    Failed(String),
    /// The user, or a failure in another stage, asked for a stop.
    #[error("stopped before the end; the same command goes on from here")]
    Stopped,
}

impl Error {
    pub fn setting(key: &str, problem: impl Display, fix: impl Display) -> Self {
        Self::Setting { key: key.into(), problem: problem.to_string(), fix: fix.to_string() }
    }

    pub fn input(problem: impl Display, fix: impl Display) -> Self {
        Self::Input { problem: problem.to_string(), fix: fix.to_string() }
    }

    /// Adds the remedy to an error about a file.
    pub fn with_fix(self, fix: impl Display) -> Self {
        match self {
            Self::File { .. } => Self::Failed(format!("{self}\n  fix: {fix}")),
            other => other,
        }
    }

    /// Makes an error about a file into one about the setting that names the file.
    pub fn blaming(self, key: &str) -> Self {
        match self {
            Self::Input { problem, fix } => Self::setting(key, problem, fix),
            other => other,
        }
    }
}

/// Refuses a setting outside `range`, and NaN.
pub fn check_range<T: PartialOrd + std::fmt::Debug>(
    key: &str,
    value: T,
    range: std::ops::RangeInclusive<T>,
    fix: &str,
) -> Result<()> {
    if range.contains(&value) {
        return Ok(());
    }
    let (low, high) = range.into_inner();
    let problem = format!("expected a value from {low:?} to {high:?}, found {value:?}");
    Err(Error::setting(key, problem, fix))
}

/// Names the file that an operation failed on.
pub trait At<T> {
    fn at(self, path: &Path) -> Result<T>;
}

impl<T, E: Display> At<T> for Result<T, E> {
    fn at(self, path: &Path) -> Result<T> {
        self.map_err(|cause| Error::File { path: path.into(), cause: cause.to_string() })
    }
}
