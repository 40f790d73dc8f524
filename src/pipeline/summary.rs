//! What a pipeline made, and which of its runs need a finer grid.

use std::path::PathBuf;

use itertools::Itertools;

use super::advice::{RerunAdvice, UnresolvedRun, advise};
use super::halos::HaloCounts;
use super::stage_times::StageTimes;
use crate::catalog::Status;
use crate::config::Plan;
use crate::dataset::{Dataset, RunOutcome};
use crate::evaluate::{ComparedModel, MeanScores};
use crate::model::{MAX_STOPPED_SHARE, TrainSettings};
use crate::simulation::RunList;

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
    /// Whether a run ended before its last snapshot because it became unresolved. That does not count for refine,
    /// nor while it is at most one in twenty of an endless stream.
    pub stopped_unresolved: bool,
    /// What the `halos` table holds, if the pipeline has a `[halos]` table.
    pub halos: Option<HaloCounts>,
    /// The file of the model's weights and its scores, if the pipeline trains any. Of several, it is the best.
    pub model: Option<(PathBuf, MeanScores)>,
    /// The models of a sweep over `[train]`, from the best to the worst on validation.
    pub sweep: Vec<ComparedModel>,
    /// How the stages spent their time in this call.
    pub stages: Vec<StageTimes>,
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
    pub(crate) fn new(runs: &RunList, outcomes: &[RunOutcome], dataset: &Dataset, plan: Option<&Plan>) -> Self {
        let train = plan.and_then(Plan::train);
        let unresolved = outcomes.iter().positions(|outcome| outcome.status == Status::Unresolved).collect_vec();
        let stopped = unresolved.iter().filter(|&&run| outcomes[run].snapshots < runs.case(run).times.len()).count();
        let is_expected =
            plan.is_some_and(|plan| plan.is_endless) && stopped as f64 <= MAX_STOPPED_SHARE * runs.len() as f64;
        let must_finish = train.is_none_or(TrainSettings::needs_whole_runs) && !is_expected;
        let to_advise = unresolved.iter().map(|&run| (runs.get(run), &outcomes[run])).collect();
        let (unresolved_runs, mut advice) = advise(to_advise, dataset, train);
        advice.retain(|_| must_finish);
        let mut resolved_counts = Vec::new();
        for (case, members) in runs.by_case() {
            if members.iter().all(|&run| outcomes[run].status != Status::Unresolved) {
                continue;
            }
            let resolved = |a: f64| members.iter().filter(|&&run| outcomes[run].resolved_until >= a).count();
            for (resolved, mut range) in &case.times.iter().chunk_by(|&&a| resolved(a)) {
                let from = *range.next().expect("a group has a member");
                let to = range.last().map_or(from, |&a| a);
                resolved_counts.push(ResolvedCount {
                    case: case.name.clone(),
                    from,
                    to,
                    resolved,
                    total: members.len(),
                });
            }
        }
        Self {
            folder: dataset.root.path().into(),
            runs: runs.len(),
            snapshots: outcomes.iter().map(|outcome| outcome.snapshots).sum(),
            bytes: RunOutcome::stored_bytes(runs, outcomes),
            resolved_counts,
            advice,
            unresolved: unresolved_runs,
            stopped_unresolved: must_finish && stopped > 0,
            halos: None,
            model: None,
            sweep: Vec::new(),
            stages: Vec::new(),
        }
    }
}
