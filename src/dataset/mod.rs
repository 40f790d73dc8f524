//! An output folder's runs as a whole.
//!
//! A [`Case`] is one set of settings, and a [`Run`] is one seed of it. The manifest lists every run
//! that the folder should hold, and the catalog says how far each has come. A snapshot is
//! *committed* once its row is in `snapshots`, which happens only after its shards are durable.

mod adopt;
mod case;
mod claim;
mod exchange;
mod labels;
mod manifest;
mod migrate;
mod producer;
mod reading;
mod restart;
mod source;
mod verify;
mod writer;

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock};

use rayon::prelude::*;
use serde::Deserialize;

use crate::catalog::{Catalog, Row, RunRow, SnapshotRow, SpectrumRow, Status, TableFile};
use crate::error::{At, Error, Result};
use crate::store::Group;
pub use adopt::{Additions, RECORD};
pub use case::{Case, Run, RunKey, SPECTRUM_REVISION, Settings, split_key};
pub use claim::Claim;
pub use exchange::{Import, export};
pub use labels::Labels;
pub use manifest::{Entry, Manifest, is_plain_name};
pub use producer::{Producer, Tally};
pub use restart::Restart;
pub use source::{Source, copy_path};
pub use verify::{Verdict, verify};
pub use writer::{Measured, Writer};

/// The version of the folder's layout, the Zarr groups, the tables and the restart points.
pub const FORMAT_VERSION: u32 = 2;

#[derive(Clone)]
pub struct Dataset {
    pub path: PathBuf,
    pub catalog: Catalog,
    /// Held from the time that this process may write here.
    lease: Arc<OnceLock<Claim>>,
    preparing: Arc<Mutex<()>>,
}

/// How far a run has come.
#[derive(Clone, Copy, Debug)]
pub struct Outcome {
    pub status: Status,
    pub snapshots: usize,
    pub resolved_until: f64,
}

impl Outcome {
    /// How many of the snapshots are resolved. They are the first ones, and no others are trained on or scored.
    pub fn resolved_snapshots(&self, run: &Run) -> usize {
        run.case.scale_factors.partition_point(|&a| a <= self.resolved_until).min(self.snapshots)
    }
}

#[derive(Deserialize)]
struct OutcomeColumns {
    status: String,
    snapshots: i64,
    resolved_until: f64,
}

impl Row for OutcomeColumns {
    const TABLE: &str = RunRow::TABLE;
}

impl Dataset {
    pub fn at(path: &Path) -> Self {
        Self { path: path.into(), catalog: Catalog::of(path), lease: Arc::default(), preparing: Arc::default() }
    }

    /// Fails if the folder that this process adopted has been removed, since another may now have its name.
    pub fn check_lease(&self) -> Result<()> {
        if self.lease.get().is_none_or(Claim::is_in_place) {
            return Ok(());
        }
        let problem = format!("{} was removed or moved while this process was writing it", self.path.display());
        Err(Error::Failed(format!("{problem}\n  fix: run the command again, with the folder where it is now")))
    }

    pub fn table<R: Row>(&self, run: &Run) -> TableFile {
        self.catalog.file(R::TABLE, &run.id, run.case.id.as_deref())
    }

    /// A run's rows of one table.
    pub fn rows<R: Row>(&self, run: &Run) -> Result<Vec<R>> {
        self.table::<R>(run).read().map_err(|error| self.damaged(error))
    }

    /// The files of the catalog that belong to `run`.
    pub fn tables(&self, run: &Run) -> [TableFile; 3] {
        [self.table::<RunRow>(run), self.table::<SnapshotRow>(run), self.table::<SpectrumRow>(run)]
    }

    pub fn group(&self, run: &Run) -> Group {
        let Settings { simulation, store, .. } = &run.case.settings;
        Group {
            path: self.path.join("runs").join(format!("{}.zarr", run.id)),
            grid: simulation.full_grid(),
            precision: simulation.precision,
            storage: store.clone(),
        }
    }

    /// `None` until the run has nothing left to do.
    pub fn finished(&self, run: &Run) -> Result<Option<Outcome>> {
        self.check_settings_of_format_1(run).map_err(|error| self.damaged(error))?;
        let rows = self.rows::<OutcomeColumns>(run)?;
        let Some(row) = rows.first() else { return Ok(None) };
        let status = Status::named(&row.status).ok_or("unknown status").at(&self.table::<RunRow>(run).path)?;
        let outcome = Outcome { status, snapshots: row.snapshots as usize, resolved_until: row.resolved_until };
        let may_go_on =
            run.case.settings.simulation.allow_unresolved && outcome.snapshots < run.case.scale_factors.len();
        Ok((status != Status::Partial && !may_go_on).then_some(outcome))
    }

    /// As [`Self::finished`], but a run that `verify` found damaged is not finished.
    pub fn settled(&self, run: &Run) -> Result<Option<Outcome>> {
        if self.damage_note(run).exists() { Ok(None) } else { self.finished(run) }
    }

    pub fn survey(&self, runs: &[Run]) -> Result<Vec<Option<Outcome>>> {
        runs.par_iter().map(|run| self.settled(run)).collect()
    }

    fn damaged(&self, error: Error) -> Error {
        let folder = self.path.display();
        error.with_fix(format!(
            "`psistream verify {folder}` finds the damage, and the dataset's `run` command then remakes it"
        ))
    }

    fn damage_note(&self, run: &Run) -> PathBuf {
        self.path.join("damaged").join(format!("{}.json", run.id))
    }
}
