//! What to run in place of the runs that became unresolved.

use std::sync::Arc;

use itertools::Itertools;
use rayon::prelude::*;

use crate::dataset::{Case, Dataset, Outcome, Run};
use crate::field::Grid;
use crate::learn::Train;
use crate::solver::side_to_reach;

pub struct Rerun {
    pub run: Run,
    pub resolved_until: f64,
    /// A grid that should hold it to the last snapshot. It may be over the limit.
    pub grid: usize,
}

/// One command's worth of reruns.
pub struct Advice {
    /// `None` for every case and seed, as training needs them.
    pub case: Option<Arc<Case>>,
    pub seeds: Vec<u64>,
    pub grid: usize,
    /// How far the present grid holds them all.
    pub resolved_until: f64,
    /// Whether a wavefunction from a file fixes the grid.
    pub is_from_file: bool,
}

impl Rerun {
    pub(super) fn all(unresolved: Vec<(&Run, &Outcome)>, dataset: &Dataset) -> Vec<Self> {
        let rerun = |&(run, outcome): &(&Run, &Outcome)| {
            let case = &run.case;
            let resolved_until = outcome.resolved_until;
            let flow = dataset.source(case).and_then(|source| source.flow(run)).ok();
            let from = if resolved_until > 0.0 { resolved_until } else { case.start() };
            let side = case.settings.simulation.grid;
            let end = case.scale_factors[case.scale_factors.len() - 1];
            Self {
                run: run.clone(),
                resolved_until,
                grid: side_to_reach(flow.as_ref(), &case.settings.cosmology, side, from, end),
            }
        };
        // A flow from a file takes the whole field.
        let (drawn, from_files): (Vec<_>, Vec<_>) = unresolved.into_iter().partition(|(run, _)| run.case.is_drawn());
        drawn.par_iter().map(rerun).collect::<Vec<_>>().into_iter().chain(from_files.iter().map(rerun)).collect()
    }
}

impl Advice {
    /// One for each case, so that none is given a finer grid than it needs.
    pub(super) fn all(reruns: &[Rerun], train: Option<&Train>) -> Vec<Self> {
        let groups = reruns.iter().into_group_map_by(|rerun| train.is_none().then_some(&rerun.run.case.name));
        let advice = |(name, group): (Option<_>, Vec<&Rerun>)| {
            let least = group.iter().map(|rerun| rerun.grid).max().unwrap_or_default();
            let suits = |&n: &usize| Grid::is_valid_side(n) && train.is_none_or(|train| train.check_grid(n).is_ok());
            Self {
                case: name.map(|_| group[0].run.case.clone()),
                seeds: group.iter().map(|rerun| rerun.run.realization.seed).dedup().collect(),
                grid: (least..).find(suits).expect("a power of two suits"),
                resolved_until: group.iter().map(|rerun| rerun.resolved_until).fold(1.0, f64::min),
                is_from_file: group.iter().any(|rerun| !rerun.run.case.is_drawn()),
            }
        };
        groups.into_iter().sorted_by_key(|(name, _)| *name).map(advice).collect()
    }
}
