//! Forecasts what a run will cost, from the growth of its highest linear peak and the solver's own step control.

use super::step_size::StepControl;
use crate::analysis::range;
use crate::field::Fft3;
use crate::solver::forecast::Forecast;
use crate::solver::{InitialState, SolverSetup};

/// The work of starting a run, in steps.
const START_WORK: f64 = 4.0;
/// The work of taking a snapshot, in steps.
const SNAPSHOT_WORK: f64 = 1.5;
/// The highest linear δ of a start from a file, over its scale factor. It is that of a box of a few Mpc/h.
const USUAL_PEAK: f64 = 15.0;

pub(super) fn side(setup: &SolverSetup) -> usize {
    setup.settings.grid.min(64)
}

pub(super) fn forecast(setup: &SolverSetup, initial: &dyn InitialState) -> Forecast {
    let &SolverSetup { settings, cosmology, start, times, .. } = setup;
    let grid = settings.full_grid().with_side(side(setup));
    let highest = |contrast| range(&Fft3::new(grid.side).inverse_real(contrast))[1];
    let peak_per_growth =
        initial.linear_contrast(grid).map_or(USUAL_PEAK * start, highest) / cosmology.growth_factor(start);
    // A rough estimate, good to about a factor of 2. A halo's peak rises with the number of its particles.
    let max_density = |a: f64| {
        let peak = peak_per_growth * cosmology.growth_factor(a);
        1.0 + peak + (peak * settings.grid as f64 / grid.side as f64).powi(2) * peak.min(20.0)
    };
    let control = StepControl::new(settings);
    let mut forecast = Forecast::new(setup, 1.0, || settings.grid);
    forecast.add(start, START_WORK);
    let mut a = start;
    for &target in times {
        if let Some(steps) = settings.steps.filter(|_| a < target) {
            forecast.steps = steps;
            forecast.add(target, steps as f64);
            a = target;
        }
        while a < target {
            a = control.next_time(a, target, forecast.steps, max_density(a));
            forecast.steps += 1;
            forecast.add(a, 1.0);
        }
        forecast.add(target, SNAPSHOT_WORK);
    }
    forecast
}
