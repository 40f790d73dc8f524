//! Finds the solver and the grid for runs that their own solver cannot afford.

use rayon::prelude::*;
use serde::Serialize;

use super::resources::run_memory;
use crate::error::Result;
use crate::initial::InitialConditions;
use crate::memory::{self, BASE_BYTES};
use crate::simulation::{Case, Run};
use crate::solver::{MAX_GRID, NO_SIDE, SolverKind};

/// Another solver is advised if it needs this many times less memory, or if it fits where the run's own does not.
const MIN_SAVING: f64 = 4.0;
/// The largest number of runs that are forecast for another solver.
const MAX_FORECASTS: usize = 16;

/// A solver, and a grid on which it should resolve some runs.
#[derive(Clone, Debug, Serialize)]
pub struct SolverAdvice {
    /// The value of `simulation.solver`.
    pub solver: &'static str,
    /// The value of `simulation.grid`.
    pub grid: usize,
}

fn variant(case: &Case, solver: SolverKind, side: usize) -> Case {
    let mut case = case.clone();
    case.settings.simulation.solver = solver;
    case.settings.simulation.grid = side;
    case
}

fn fits(case: &Case) -> bool {
    case.grid().side <= MAX_GRID && BASE_BYTES + run_memory(case) <= memory::limit() as f64
}

/// Whether a run of `case` can be made here on a grid of this `side`.
pub(crate) fn fits_in_memory(case: &Case, side: usize) -> bool {
    fits(&variant(case, case.settings.simulation.solver, side))
}

/// A solver that should resolve these `runs` of one case far more cheaply than their own does on a grid of this `side`.
pub(crate) fn alternative_solver(
    runs: impl Iterator<Item = Run>,
    initial_conditions: impl Fn(&Case) -> Result<InitialConditions> + Sync,
    side: usize,
) -> Option<SolverAdvice> {
    let runs: Vec<_> = runs.take(MAX_FORECASTS).collect();
    // A file fixes the grid, and the forecasts do not know the noise that particles leave on it.
    let case = &runs.first().filter(|run| run.case.is_drawn_from_spectrum() && !run.case.starts_from_particles())?.case;
    if case.settings.zoom.is_some() || !case.solver().has_wave_effects() {
        return None;
    }
    let own = variant(case, case.settings.simulation.solver, side);
    let advise = |solver: SolverKind| {
        // The smallest grid resolves nothing, so its forecast names the grid that is needed.
        let needed = |run: &Run| {
            let smallest = Run { case: variant(&run.case, solver, 4).into(), ..run.clone() };
            Some(smallest.forecast(&initial_conditions(&run.case).ok()?).ok()?.side_needed)
        };
        let grid = runs.par_iter().filter_map(needed).max()?;
        let other = variant(case, solver, grid);
        let saves_memory = side < NO_SIDE && MIN_SAVING * run_memory(&other) < run_memory(&own);
        let is_better = saves_memory || (fits(&other) && !fits(&own));
        (is_better && grid <= MAX_GRID).then_some(SolverAdvice { solver: solver.factory().name(), grid })
    };
    let is_candidate =
        |&solver: &SolverKind| solver != case.settings.simulation.solver && solver.factory().has_wave_effects();
    SolverKind::ALL.into_iter().filter(is_candidate).find_map(advise)
}
