//! What a pipeline made, and which of its runs need a finer grid.

use std::path::{Path, PathBuf};

use itertools::Itertools;

use crate::catalog::Status;
use crate::dataset::{Outcome, Run};
use crate::learn::Marks;
use crate::solver::side_to_reach;

pub struct Summary {
    pub folder: PathBuf,
    pub runs: usize,
    pub snapshots: usize,
    /// Before any compression; zero if snapshots are not kept.
    pub bytes: usize,
    /// For the cases that have unresolved runs.
    pub presence: Vec<Presence>,
    pub reruns: Vec<Rerun>,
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

pub struct Rerun {
    pub run: Run,
    pub resolved_until: f64,
    /// A grid that should hold it to the last snapshot.
    pub grid: usize,
}

impl Summary {
    pub fn new(runs: &[Run], outcomes: &[Outcome], folder: &Path) -> Self {
        let all = || runs.iter().zip(outcomes);
        let unresolved = || all().filter(|(_, outcome)| outcome.status == Status::Unresolved);
        let rerun = |(run, outcome): (&Run, &Outcome)| {
            let (side, scale_factors) = (run.case.settings.simulation.grid, &run.case.scale_factors);
            let from = if outcome.resolved_until > 0.0 { outcome.resolved_until } else { scale_factors[0] };
            Rerun {
                run: run.clone(),
                resolved_until: outcome.resolved_until,
                grid: side_to_reach(side, from, scale_factors[scale_factors.len() - 1]),
            }
        };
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
            folder: folder.into(),
            runs: runs.len(),
            snapshots: outcomes.iter().map(|outcome| outcome.snapshots).sum(),
            bytes: all().map(|(run, outcome)| kept(run) * outcome.snapshots * run.case.frame_bytes()).sum(),
            presence,
            reruns: unresolved().map(rerun).collect(),
            stopped_unresolved: unresolved().any(|(run, outcome)| outcome.snapshots < run.case.scale_factors.len()),
            model: None,
        }
    }
}
