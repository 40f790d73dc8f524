//! What a pipeline made, and which of its runs need a finer grid.

use std::path::PathBuf;

use itertools::Itertools;

use super::advice::{RerunAdvice, UnresolvedRun, advise};
use super::halos::HaloCounts;
use crate::catalog::Status;
use crate::dataset::{Dataset, RunOutcome};
use crate::evaluate::MeanScores;
use crate::model::TrainSettings;
use crate::simulation::Run;

/// What a pipeline or an import made, including the parts that earlier commands had made.
#[derive(Clone, Debug)]
pub struct Summary {
    /// The folder that holds the runs.
    pub folder: PathBuf,
    /// The number of runs.
    pub runs: usize,
    /// The number of snapshots.
    pub snapshots: usize,
    /// The snapshots' size before any compression, or zero if they are not kept.
    pub bytes: usize,
    /// For the cases that have unresolved runs, how many runs are left at each time.
    pub resolved_counts: Vec<ResolvedCount>,
    /// The runs that became unresolved.
    pub unresolved: Vec<UnresolvedRun>,
    /// How to run the unresolved runs again.
    pub advice: Vec<RerunAdvice>,
    /// Whether a run ended before its last snapshot because it became unresolved. That does not count for refine.
    pub stopped_unresolved: bool,
    /// What the `halos` table holds, if the pipeline has a `[halos]` table.
    pub halos: Option<HaloCounts>,
    /// The file of the model's weights and its scores, if the pipeline trains one.
    pub model: Option<(PathBuf, MeanScores)>,
}

/// How many of a case's runs are resolved over a range of its scale factors.
#[derive(Clone, Debug)]
pub struct ResolvedCount {
    /// The case's name.
    pub case: String,
    /// The first scale factor of the range.
    pub from: f64,
    /// The last scale factor of the range.
    pub to: f64,
    /// The number of runs that are resolved in the range.
    pub resolved: usize,
    /// The number of runs in the case.
    pub total: usize,
}

impl Summary {
    pub(crate) fn new(runs: &[Run], outcomes: &[RunOutcome], dataset: &Dataset, train: Option<&TrainSettings>) -> Self {
        let all = || runs.iter().zip(outcomes);
        let unresolved = || all().filter(|(_, outcome)| outcome.status == Status::Unresolved);
        let (unresolved_runs, mut advice) = advise(unresolved().collect(), dataset, train);
        let must_finish = train.is_none_or(TrainSettings::needs_whole_runs);
        advice.retain(|_| must_finish);
        let by_case = all().map(|(run, outcome)| (&run.case.name, outcome)).into_group_map();
        let mut resolved_counts = Vec::new();
        for case in unresolved().map(|(run, _)| &run.case).unique_by(|case| &case.name) {
            let outcomes = &by_case[&case.name];
            let resolved = |a: f64| outcomes.iter().filter(|outcome| outcome.resolved_until >= a).count();
            for (resolved, mut range) in &case.times.iter().chunk_by(|&&a| resolved(a)) {
                let from = *range.next().expect("a group has a member");
                resolved_counts.push(ResolvedCount {
                    case: case.name.clone(),
                    from,
                    to: range.last().map_or(from, |&a| a),
                    resolved,
                    total: outcomes.len(),
                });
            }
        }
        let kept = |run: &Run| usize::from(run.case.settings.store.keep_snapshots);
        Self {
            folder: dataset.root.path().into(),
            runs: runs.len(),
            snapshots: outcomes.iter().map(|outcome| outcome.snapshots).sum(),
            bytes: all().map(|(run, outcome)| kept(run) * outcome.snapshots * run.case.snapshot_bytes()).sum(),
            resolved_counts,
            advice,
            unresolved: unresolved_runs,
            stopped_unresolved: must_finish
                && unresolved().any(|(run, outcome)| outcome.snapshots < run.case.times.len()),
            halos: None,
            model: None,
        }
    }
}
