//! The record of each run from which the dataset's sections are built.

use itertools::Itertools;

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

/// The finished runs of each case, in the order of the cases' particle masses and then of their names.
pub(crate) fn by_case<'a>(records: &'a [RunRecord<'a>]) -> Vec<Vec<&'a RunRecord<'a>>> {
    let finished = records.iter().filter(|record| record.outcome.is_some());
    let by_name =
        finished.into_group_map_by(|record| &record.run.case.name).into_iter().sorted_by_key(|&(name, _)| name);
    let axion_mass = |members: &[&RunRecord]| members[0].run.case.settings.cosmology.axion_mass_ev;
    by_name.map(|(_, members)| members).sorted_by(|a, b| axion_mass(a).total_cmp(&axion_mass(b))).collect()
}
