//! The claims that keep two processes from writing the same part of a folder.

use std::time::Duration;

use super::Dataset;
use crate::error::{Error, Result};
use crate::storage::{Claim, ClaimKind, Location};

const POLL: Duration = Duration::from_millis(10);
/// A wait is logged once it has lasted this many polls.
const QUIET_POLLS: usize = 100;

/// What can be claimed.
#[derive(Clone, Copy)]
pub(crate) enum ClaimTarget<'a> {
    /// The run with this id.
    Run(&'a str),
    Manifest,
    Model,
    /// A shared claim, which every process that writes to the folder holds.
    Writers,
}

impl Dataset {
    fn claim_file(&self, claimed: ClaimTarget) -> Location {
        // No run's id starts with an underscore.
        self.root.join(".claims").join(match claimed {
            ClaimTarget::Run(id) => id,
            ClaimTarget::Manifest => "_manifest",
            ClaimTarget::Model => "_model",
            ClaimTarget::Writers => "_writers",
        })
    }

    /// Takes an exclusive claim, or returns `None` if another process has it.
    pub(crate) fn try_claim(&self, claimed: ClaimTarget) -> Result<Option<Box<dyn Claim>>> {
        self.claim_file(claimed).try_claim(ClaimKind::Exclusive)
    }

    /// Waits until the claim can be taken. It polls, since a blocking lock could not be interrupted.
    pub(crate) fn wait_for_claim(
        &self,
        claimed: ClaimTarget,
        kind: ClaimKind,
        is_stopping: &dyn Fn() -> bool,
    ) -> Result<Box<dyn Claim>> {
        let file = self.claim_file(claimed);
        let mut polls = 0;
        loop {
            if let Some(claim) = file.try_claim(kind)? {
                return Ok(claim);
            }
            if is_stopping() {
                return Err(Error::Stopped);
            }
            polls += 1;
            if polls == QUIET_POLLS {
                tracing::info!("waiting for another process to release the lock on {file}");
            }
            std::thread::sleep(POLL);
        }
    }

    /// Whether a live process holds the exclusive claim. It writes nothing.
    pub(crate) fn is_claimed(&self, claimed: ClaimTarget) -> bool {
        self.claim_file(claimed).is_claimed()
    }

    /// Whether any live process is writing to the folder.
    pub(crate) fn has_writers(&self) -> bool {
        self.claim_file(ClaimTarget::Writers).exists() && !matches!(self.try_claim(ClaimTarget::Writers), Ok(Some(_)))
    }
}
