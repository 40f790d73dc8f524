//! The one error type. Its variants say whether the user's input or something else is at fault.

use std::fmt::Display;
use std::path::{Path, PathBuf};

/// The result of anything in psistream that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. Its message names the cause and, where there is one, the remedy.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A value in the pipeline file cannot be used.
    #[error("{key}: {problem}\n  fix: {fix}")]
    Setting {
        /// The setting's dotted key, such as `simulation.grid`.
        key: String,
        /// What is wrong with its value.
        problem: String,
        /// What to do about it.
        fix: String,
    },
    /// Some other input of the user's cannot be used.
    #[error("{problem}\n  fix: {fix}")]
    Input {
        /// What is wrong.
        problem: String,
        /// What to do about it.
        fix: String,
    },
    /// A file cannot be read or written, or is damaged.
    #[error("{}: {cause}", path.display())]
    File {
        /// The file.
        path: PathBuf,
        /// What happened to it.
        cause: String,
    },
    /// The work failed for another reason.
    #[error("{0}")]
    Failed(String),
    /// The user, or a failure in another stage, asked for a stop.
    #[error("stopped before the end; the same command goes on from here")]
    Stopped,
}

impl Error {
    pub(crate) fn setting(key: &str, problem: impl Display, fix: impl Display) -> Self {
        Self::Setting { key: key.into(), problem: problem.to_string(), fix: fix.to_string() }
    }

    pub(crate) fn input(problem: impl Display, fix: impl Display) -> Self {
        Self::Input { problem: problem.to_string(), fix: fix.to_string() }
    }

    pub(crate) fn file(path: impl AsRef<Path>, cause: impl Display) -> Self {
        Self::File { path: path.as_ref().into(), cause: cause.to_string() }
    }

    pub(crate) fn failed(cause: impl Display) -> Self {
        Self::Failed(cause.to_string())
    }

    /// The error for work that ended in a panic.
    pub(crate) fn bug() -> Self {
        Self::failed("a bug in psistream stopped the run; the message above says where")
    }

    /// Adds the remedy to an error about a file.
    pub(crate) fn with_fix(self, fix: impl Display) -> Self {
        match self {
            Self::File { .. } => Self::Failed(format!("{self}\n  fix: {fix}")),
            other => other,
        }
    }

    /// Converts an [`Error::Input`] about a file into an error about the setting `key` that names the file.
    pub(crate) fn in_setting(self, key: &str) -> Self {
        match self {
            Self::Input { problem, fix } => Self::setting(key, problem, fix),
            other => other,
        }
    }
}

/// Refuses a setting that is outside `range`, or is NaN.
pub(crate) fn check_range<T: PartialOrd + std::fmt::Debug>(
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
pub(crate) trait At<T> {
    fn at(self, path: impl AsRef<Path>) -> Result<T>;
}

impl<T, E: Display> At<T> for Result<T, E> {
    fn at(self, path: impl AsRef<Path>) -> Result<T> {
        self.map_err(|cause| Error::file(path, cause))
    }
}
