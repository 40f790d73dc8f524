//! An output folder's runs as a whole.
//!
//! A [`Case`] is one set of settings, and a [`Run`] is one seed of it. The manifest lists every run
//! that the folder should hold, and the catalog says how far each has come. A snapshot is
//! *committed* once its row is in `snapshots`, which happens only after its shards are durable.

mod case;
mod claim;
mod exchange;
mod labels;
mod manifest;
mod producer;
mod reading;
mod restart;
mod source;
mod verify;
mod writer;

use std::path::{Path, PathBuf};

use rayon::prelude::*;
use serde::Deserialize;

use crate::catalog::{Catalog, Row, RunRow, Status};
use crate::error::{At, Error, Result};
use crate::store::Group;
pub use case::{Case, Run, RunKey, Settings, split_key};
pub use claim::Claim;
pub use exchange::{Import, export};
pub use labels::Labels;
pub use manifest::{Entry, Manifest, is_plain_name};
pub use producer::{Producer, Tally};
pub use restart::Restart;
pub use source::Source;
pub use verify::{Verdict, verify};
pub use writer::{Measured, Writer};

/// The version of the folder's layout, the Zarr groups, the tables and the restart points.
pub const FORMAT_VERSION: u32 = 1;

#[derive(Clone)]
pub struct Dataset {
    pub path: PathBuf,
    pub catalog: Catalog,
}

/// How far a run has come.
#[derive(Clone, Copy, Debug)]
pub struct Outcome {
    pub status: Status,
    pub snapshots: usize,
    pub resolved_until: f64,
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
        Self { path: path.into(), catalog: Catalog::of(path) }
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
        let rows = self.catalog.read::<OutcomeColumns>(&run.id).map_err(|error| self.damaged(error))?;
        let Some(row) = rows.first() else { return Ok(None) };
        let status = Status::named(&row.status).ok_or("unknown status").at(&self.catalog.path::<RunRow>(&run.id))?;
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
        Error::Failed(format!(
            "{error}\n  fix: `psistream verify {folder}` finds the damage, and the dataset's `run` command then remakes it"
        ))
    }

    fn damage_note(&self, run: &Run) -> PathBuf {
        self.path.join("damaged").join(format!("{}.json", run.id))
    }
}
