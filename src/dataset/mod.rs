//! Runs on a store: an output folder's manifest, its claims, and the writing, reading and checking of its runs.
//!
//! The [`Manifest`] lists every run that the folder should hold, and the catalog says how far each has come.
//! [`RunWriter`] commits snapshots. One is *committed* once its row is in the `snapshots` table, which happens
//! only after its shards are durable.

mod claims;
mod continuation;
mod create;
mod halos;
mod inputs;
mod manifest;
mod migrate;
mod restart;
mod snapshot_reader;
mod snapshots;
mod verify;
mod writer;

use std::sync::{Arc, Mutex, OnceLock};

use rayon::prelude::*;
use serde::Deserialize;

use crate::catalog::{Catalog, HaloRow, ProfileRow, Row, RunRow, SnapshotRow, SpectrumRow, Status, TableFile};
use crate::error::{At, Error, Result};
use crate::simulation::Run;
use crate::solver::Limit;
use crate::storage::{Claim, Location};
use crate::store::ZarrGroup;
pub(crate) use claims::ClaimTarget;
pub(crate) use continuation::Parents;
pub(crate) use create::{Additions, PIPELINE_RECORD};
pub(crate) use halos::HaloTables;
pub(crate) use inputs::copy_path;
pub(crate) use manifest::{CaseRuns, Manifest, is_plain_name};
pub(crate) use snapshot_reader::SnapshotReader;
pub use snapshots::SnapshotChoice;
pub use verify::Verification;
pub(crate) use verify::verify;
pub(crate) use writer::RunWriter;

/// The version of the folder's layout, the Zarr groups, the tables and the restart points.
pub(crate) const FORMAT_VERSION: u32 = 2;

#[derive(Clone)]
pub(crate) struct Dataset {
    pub root: Location,
    pub catalog: Catalog,
    /// The shared claim on the folder, which is held from the moment that this process may write here.
    writers_claim: Arc<OnceLock<Box<dyn Claim>>>,
    /// Lets only one thread at a time write a case's initial spectrum.
    spectrum_lock: Arc<Mutex<()>>,
    parents: Arc<Parents>,
}

/// How far a run has come.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RunOutcome {
    pub status: Status,
    pub snapshots: usize,
    pub resolved_until: f64,
    /// The limit that an unresolved run passed.
    pub limit: Limit,
}

impl RunOutcome {
    /// The number of resolved snapshots. They are the run's first ones, and no others are trained on or scored.
    pub(crate) fn resolved_snapshots(&self, run: &Run) -> usize {
        run.case.times.partition_point(|&a| a <= self.resolved_until).min(self.snapshots)
    }
}

#[derive(Deserialize)]
struct OutcomeColumns {
    status: String,
    snapshots: i64,
    resolved_until: f64,
    exceeded: Option<String>,
}

impl Row for OutcomeColumns {
    const TABLE: &str = RunRow::TABLE;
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

    pub(crate) fn table<R: Row>(&self, run: &Run) -> TableFile {
        TableFile { run_id: Some(run.id.clone()), ..self.catalog.file(R::TABLE, &run.id, run.case.id.as_deref()) }
    }

    /// A run's rows of one table.
    pub(crate) fn rows<R: Row>(&self, run: &Run) -> Result<Vec<R>> {
        self.table::<R>(run).read().map_err(|error| self.damaged(error))
    }

    /// The files of the catalog that belong to `run`.
    pub(crate) fn tables(&self, run: &Run) -> [TableFile; 5] {
        [
            self.table::<RunRow>(run),
            self.table::<SnapshotRow>(run),
            self.table::<SpectrumRow>(run),
            self.table::<HaloRow>(run),
            self.table::<ProfileRow>(run),
        ]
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

    /// What the `runs` table says of a run, finished or not. It is `None` before the first commit.
    fn recorded_outcome(&self, run: &Run) -> Result<Option<RunOutcome>> {
        let Some(row) = self.rows::<OutcomeColumns>(run)?.pop() else { return Ok(None) };
        let status = Status::named(&row.status).ok_or("unknown status").at(self.table::<RunRow>(run).location)?;
        let limit = Limit::named(row.exceeded.as_deref());
        Ok(Some(RunOutcome { status, snapshots: row.snapshots as usize, resolved_until: row.resolved_until, limit }))
    }

    /// Whether the run was still resolved at the snapshot with this `index`.
    pub(crate) fn is_resolved(&self, run: &Run, index: usize) -> Result<bool> {
        Ok(self.recorded_outcome(run)?.is_some_and(|outcome| index < outcome.resolved_snapshots(run)))
    }

    /// The outcome of a finished run, or `None` while the run has work left.
    pub(crate) fn outcome(&self, run: &Run) -> Result<Option<RunOutcome>> {
        self.check_settings_of_format_1(run).map_err(|error| self.damaged(error))?;
        let Some(outcome) = self.recorded_outcome(run)? else { return Ok(None) };
        // A run that ended lacks a snapshot that it can make if the times of its case have changed since.
        let may_go_on = run.case.times.get(outcome.snapshots).is_some_and(|&next| {
            outcome.status == Status::Complete
                || next < outcome.resolved_until
                || run.case.settings.simulation.allow_unresolved
        });
        Ok((outcome.status != Status::Partial && !may_go_on).then_some(outcome))
    }

    /// Like [`Self::outcome`], except that a run that `verify` found damaged counts as unfinished.
    pub(crate) fn outcome_if_undamaged(&self, run: &Run) -> Result<Option<RunOutcome>> {
        if self.damage_note(run).exists() { Ok(None) } else { self.outcome(run) }
    }

    pub(crate) fn outcomes(&self, runs: &[Run]) -> Result<Vec<Option<RunOutcome>>> {
        runs.par_iter().map(|run| self.outcome_if_undamaged(run)).collect()
    }

    /// The outcomes of `runs`, which is an error unless they have all finished.
    pub(crate) fn finished_outcomes(&self, runs: &[Run]) -> Result<Vec<RunOutcome>> {
        let unfinished = |run: &Run| {
            let problem = format!("{} in {} is unfinished or damaged", run.id, self.root);
            Error::input(problem, "finish the dataset with its `run` command")
        };
        self.outcomes(runs)?
            .into_iter()
            .zip(runs)
            .map(|(outcome, run)| outcome.ok_or_else(|| unfinished(run)))
            .collect()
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
        self.root.join("damaged").join(format!("{}.json", run.id))
    }
}
