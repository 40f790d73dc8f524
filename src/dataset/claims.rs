//! The claims that keep two processes from writing the same part of a folder.

use std::collections::HashSet;
use std::time::Duration;

use super::Dataset;
use crate::error::{Error, Result};
use crate::simulation::RunList;
use crate::storage::{Claim, ClaimKind, Location};

const CLAIMS: &str = ".claims";
const POLL: Duration = Duration::from_millis(10);
/// A wait is logged once it has lasted this many polls.
const QUIET_POLLS: usize = 100;

/// What can be claimed.
#[derive(Clone, Copy)]
pub(crate) enum ClaimTarget<'a> {
    /// The run with this id.
    Run(&'a str),
    /// The files of the block with this name.
    Block(&'a str),
    Manifest,
    Model,
    /// A shared claim, which every process that writes to the folder holds.
    Writers,
}

impl Dataset {
    fn claim_file(&self, claimed: ClaimTarget) -> Location {
        // No run's id starts with an underscore.
        self.root.join(CLAIMS).join(match claimed {
            ClaimTarget::Run(id) => id.into(),
            ClaimTarget::Block(name) => format!("_block_{name}"),
            ClaimTarget::Manifest => "_manifest".into(),
            ClaimTarget::Model => "_model".into(),
            ClaimTarget::Writers => "_writers".into(),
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

    /// Removes what a crash has left of the claims on these `runs`.
    pub(crate) fn release_stale_claims(&self, runs: &RunList) -> Result<()> {
        let names: HashSet<_> = self.root.join(CLAIMS).list()?.into_iter().collect();
        let mut left = runs.keys().filter(|key| names.contains(&key.id));
        left.try_for_each(|key| self.try_claim(ClaimTarget::Run(&key.id)).map(drop))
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
