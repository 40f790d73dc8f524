//! Advises what to run in place of the runs that became unresolved.

use std::collections::HashSet;

use itertools::Itertools;
use rayon::prelude::*;

use crate::config::{SolverAdvice, alternative_solver, fits_in_memory};
use crate::dataset::{Dataset, RunOutcome};
use crate::field::Grid;
use crate::model::TrainSettings;
use crate::simulation::Run;
use crate::solver::Limit;

/// A run that its grid stopped resolving.
#[derive(Clone, Debug)]
pub struct UnresolvedRun {
    /// The run's id.
    pub run_id: String,
    /// The scale factor up to which it is resolved.
    pub resolved_until: f64,
    /// The limit that it passed.
    pub limit: Limit,
    /// A grid side that should resolve it to the last snapshot. It may be over [`MAX_GRID`](crate::MAX_GRID).
    pub grid: usize,
    /// Whether that side is only one to try next, as it is for a zoom.
    pub is_guess: bool,
}

/// A group of unresolved runs that one command can run again.
#[derive(Clone, Debug)]
pub struct RerunAdvice {
    /// The name of their case. It is `None` if the pipeline trains, since training needs every case and seed.
    pub case: Option<String>,
    /// The limit that they passed.
    pub limit: Limit,
    /// Their seeds.
    pub seeds: Vec<u64>,
    /// A grid side that should resolve them all.
    pub grid: usize,
    /// The scale factor up to which the present grid resolves them all.
    pub resolved_until: f64,
    /// The scale factor at which they start.
    pub start: f64,
    /// Whether the noise of particles on their mesh left them unresolved from the start, which no finer grid mends.
    pub has_noisy_start: bool,
    /// Whether a wavefunction from a file fixes the grid.
    pub is_from_file: bool,
    /// Whether the memory here is enough for [`Self::grid`].
    pub fits: bool,
    /// Another solver that should resolve them all in far less memory.
    pub alternative: Option<SolverAdvice>,
    /// Their present grid, if they keep states that `initial.dataset` can go on from. The new grid must be no coarser.
    pub kept_grid: Option<usize>,
}

/// The most runs whose grid is forecast from their own seed. That of the others follows from when they stopped.
const MAX_FORECASTS: usize = 400;

/// The case, unless the pipeline trains, and the limit that a group of runs shares.
type Group = (Option<String>, Limit);

/// Finds the grid that each of the `unresolved` runs needs, and groups them into commands.
pub(crate) fn advise(
    unresolved: Vec<(Run, &RunOutcome)>,
    dataset: &Dataset,
    train: Option<&TrainSettings>,
) -> (Vec<UnresolvedRun>, Vec<RerunAdvice>) {
    // The runs that stopped first need the finest grids.
    let by_end = unresolved.iter().sorted_by(|a, b| a.1.resolved_until.total_cmp(&b.1.resolved_until));
    let to_forecast: HashSet<_> = by_end.take(MAX_FORECASTS).map(|(run, _)| run.id.clone()).collect();
    let describe = |(run, outcome): &(Run, &RunOutcome)| {
        let initial = to_forecast.contains(&run.id).then(|| dataset.initial_conditions(&run.case).ok()).flatten();
        let resolved_until = outcome.resolved_until;
        let grid =
            run.side_needed(initial.as_ref(), if resolved_until > 0.0 { resolved_until } else { run.case.start() });
        (
            run.clone(),
            UnresolvedRun {
                run_id: run.id.clone(),
                resolved_until,
                limit: outcome.limit,
                grid,
                is_guess: run.case.settings.zoom.is_some(),
            },
        )
    };
    // A forecast from a file reads the whole field, so those are made one at a time.
    let (drawn, from_files): (Vec<_>, Vec<_>) =
        unresolved.into_iter().partition(|(run, _)| run.case.is_drawn_from_spectrum());
    let mut described: Vec<_> = drawn.par_iter().map(describe).collect();
    described.extend(from_files.iter().map(describe));

    // Each case has its own advice, so that none is given a finer grid than it needs.
    let by_case = described
        .iter()
        .into_group_map_by(|(run, unresolved)| (train.is_none().then(|| run.case.name.clone()), unresolved.limit));
    let advice = |((case, limit), members): (Group, Vec<&(Run, UnresolvedRun)>)| {
        let min_side = members.iter().map(|(_, unresolved)| unresolved.grid).max().unwrap_or_default();
        let suits =
            |&side: &usize| Grid::is_valid_side(side) && train.is_none_or(|train| train.check_grid(side).is_ok());
        let grid = (min_side..).find(suits).expect("a power of two suits");
        let first = &members[0].0.case;
        let has_states = first.settings.store.keep_snapshots
            && first.settings.zoom.is_none()
            && members.iter().any(|(_, unresolved)| unresolved.resolved_until > first.start());
        // The networks take ψ, which only the wave solver stores.
        let runs = members.iter().filter(|_| train.is_none()).map(|(run, _)| run.clone());
        RerunAdvice {
            start: first.start(),
            has_noisy_start: members
                .iter()
                .all(|(run, unresolved)| run.case.starts_from_particles() && unresolved.resolved_until == 0.0),
            fits: fits_in_memory(first, grid),
            alternative: alternative_solver(runs, |case| dataset.initial_conditions(case), grid),
            kept_grid: has_states.then_some(first.grid().side),
            case,
            limit,
            seeds: members.iter().map(|(run, _)| run.realization.seed).dedup().collect(),
            grid,
            resolved_until: members.iter().map(|(_, unresolved)| unresolved.resolved_until).fold(1.0, f64::min),
            is_from_file: members.iter().any(|(run, _)| !run.case.is_drawn_from_spectrum()),
        }
    };
    let advice = by_case.into_iter().sorted_by(|a, b| a.0.cmp(&b.0)).map(advice).collect();
    (described.into_iter().map(|(_, unresolved)| unresolved).collect(), advice)
}
