//! What a pipeline made, and which of its runs need a finer grid.

use std::path::PathBuf;

use itertools::Itertools;

use super::{Advice, Rerun};
use crate::catalog::Status;
use crate::dataset::{Dataset, Outcome, Run};
use crate::learn::{Marks, Train};

pub struct Summary {
    pub folder: PathBuf,
    pub runs: usize,
    pub snapshots: usize,
    /// Before any compression; zero if snapshots are not kept.
    pub bytes: usize,
    /// For the cases that have unresolved runs.
    pub presence: Vec<Presence>,
    pub reruns: Vec<Rerun>,
    pub advice: Vec<Advice>,
    /// Whether a run ended early for want of a finer grid.
    pub stopped_unresolved: bool,
    /// The file of its weights, and its scores.
    pub model: Option<(PathBuf, Marks)>,
}

/// How many of a case's runs are resolved over a stretch of its scale factors.
pub struct Presence {
    pub case: String,
    pub from: f64,
    pub to: f64,
    pub present: usize,
    pub of: usize,
}

impl Summary {
    pub fn new(runs: &[Run], outcomes: &[Outcome], dataset: &Dataset, train: Option<&Train>) -> Self {
        let all = || runs.iter().zip(outcomes);
        let unresolved = || all().filter(|(_, outcome)| outcome.status == Status::Unresolved);
        let reruns = Rerun::all(unresolved().collect(), dataset);
        let by_case = all().map(|(run, outcome)| (&run.case.name, outcome)).into_group_map();
        let mut presence = Vec::new();
        for case in unresolved().map(|(run, _)| &run.case).unique_by(|case| &case.name) {
            let outcomes = &by_case[&case.name];
            let present = |a: f64| outcomes.iter().filter(|outcome| outcome.resolved_until >= a).count();
            for (present, mut stretch) in &case.scale_factors.iter().chunk_by(|&&a| present(a)) {
                let from = *stretch.next().expect("a group has a member");
                presence.push(Presence {
                    case: case.name.clone(),
                    from,
                    to: stretch.last().map_or(from, |&a| a),
                    present,
                    of: outcomes.len(),
                });
            }
        }
        let kept = |run: &Run| usize::from(run.case.settings.store.keep_snapshots);
        Self {
            folder: dataset.path.clone(),
            runs: runs.len(),
            snapshots: outcomes.iter().map(|outcome| outcome.snapshots).sum(),
            bytes: all().map(|(run, outcome)| kept(run) * outcome.snapshots * run.case.frame_bytes()).sum(),
            presence,
            advice: Advice::all(&reruns, train),
            reruns,
            stopped_unresolved: unresolved().any(|(run, outcome)| outcome.snapshots < run.case.scale_factors.len()),
            model: None,
        }
    }
}
