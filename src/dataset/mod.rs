//! Runs on a store: an output folder's manifest, its claims, and the writing, reading and checking of its runs.
//!
//! The [`Manifest`] lists every run that the folder should hold, and the catalog says how far each has come.
//! [`RunWriter`] commits snapshots. One is *committed* once its row is in the `snapshots` table, which happens
//! only after its shards are durable. The runs of a [`Block`] share their files in the catalog.

mod block;
mod block_cache;
mod claims;
mod commit;
mod continuation;
mod copy;
mod create;
mod halos;
mod inputs;
mod manifest;
mod migrate;
mod outcomes;
mod publication;
mod restart;
mod snapshot_reader;
mod snapshots;
mod verify;
mod writer;

use std::sync::{Arc, Mutex, OnceLock};

use crate::catalog::Catalog;
use crate::error::{Error, Result};
use crate::simulation::Run;
use crate::storage::{Claim, Location};
use crate::store::ZarrGroup;
pub(crate) use block::Block;
use block_cache::BlockCache;
pub(crate) use claims::ClaimTarget;
use commit::CommitQueue;
pub(crate) use continuation::Parents;
pub(crate) use create::{Additions, PIPELINE_RECORD};
pub(crate) use halos::HaloTables;
pub(crate) use inputs::copy_path;
pub(crate) use manifest::{CaseRuns, Manifest, is_plain_name};
pub(crate) use outcomes::RunOutcome;
pub(crate) use publication::Publication;
pub(crate) use snapshot_reader::SnapshotReader;
pub use snapshots::SnapshotChoice;
pub use verify::Verification;
pub(crate) use verify::verify;
pub(crate) use writer::RunWriter;

/// The version of the folder's layout, the Zarr groups, the tables and the restart points.
pub(crate) const FORMAT_VERSION: u32 = 2;
/// The folder of the notes that `verify` leaves.
const DAMAGE_NOTES: &str = "damaged";

#[derive(Clone)]
pub(crate) struct Dataset {
    pub root: Location,
    pub catalog: Catalog,
    /// The shared claim on the folder, which is held from the moment that this process may write here.
    writers_claim: Arc<OnceLock<Box<dyn Claim>>>,
    /// Lets only one thread at a time write a case's initial spectrum.
    spectrum_lock: Arc<Mutex<()>>,
    parents: Arc<Parents>,
    queue: Arc<CommitQueue>,
    cache: Arc<BlockCache>,
    /// The Zarr group that this process created last, with which the next shares its unchanged files.
    last_group: Arc<Mutex<Option<Location>>>,
}

impl Dataset {
    /// Makes a handle to the folder at `root`, without reading or writing anything.
    pub(crate) fn new(root: Location) -> Self {
        Self {
            catalog: Catalog::of(&root),
            root,
            writers_claim: Arc::default(),
            spectrum_lock: Arc::default(),
            parents: Arc::default(),
            queue: Arc::default(),
            cache: Arc::default(),
            last_group: Arc::default(),
        }
    }

    /// Fails if the folder that this process is writing has been moved or removed, since another may have taken its
    /// name.
    pub(crate) fn check_not_moved(&self) -> Result<()> {
        if self.writers_claim.get().is_none_or(|claim| claim.is_valid()) {
            return Ok(());
        }
        let problem = format!("{} was removed or moved while this process was writing it", self.root);
        Err(Error::Failed(format!("{problem}\n  fix: run the command again, with the folder where it is now")))
    }

    pub(crate) fn group<'a>(&self, run: &'a Run) -> ZarrGroup<'a> {
        let case = &run.case;
        ZarrGroup {
            location: self.root.join(format!("runs/{}.zarr", run.id)),
            grid: case.grid(),
            precision: case.settings.simulation.precision,
            settings: &case.settings.store,
            axes: case.clock().axes(),
            times: &case.times,
        }
    }

    /// Adds to an error about a file the advice to verify and repair the dataset.
    fn damaged(&self, error: Error) -> Error {
        let folder = &self.root;
        error.with_fix(format!(
            "`psistream verify {folder}` finds the damage, and the dataset's `run` command then remakes it"
        ))
    }

    /// The file in which `verify` records the run's damage.
    fn damage_note(&self, run: &Run) -> Location {
        self.root.join(DAMAGE_NOTES).join(format!("{}.json", run.id))
    }
}
