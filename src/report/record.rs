//! The record of each run from which the dataset's sections are built.

use crate::catalog::SnapshotRow;
use crate::dataset::RunOutcome;
use crate::simulation::Run;

/// A run, and what the catalog says of it.
pub(crate) struct RunRecord<'a> {
    pub run: &'a Run,
    /// How the run ended, or `None` if it is unfinished.
    pub outcome: Option<RunOutcome>,
    pub snapshots: Vec<SnapshotRow>,
}

impl RunRecord<'_> {
    pub(crate) fn status(&self) -> &'static str {
        self.outcome.map_or("unfinished", |outcome| outcome.status.name())
    }
}
