//! A solver's forecast of a run's cost, and of how long its grid will resolve it.

use super::SolverSetup;
use crate::cosmology::interpolate;

/// Flows come from the longest modes, so a grid of this side is enough to forecast them.
pub(crate) const FORECAST_SIDE: usize = 24;

/// The side that is said to be needed where no grid is enough.
pub(crate) const NO_SIDE: usize = 1_000_000;

#[derive(Clone, Debug, Default)]
pub(crate) struct Forecast {
    pub steps: u64,
    /// The run's total work, in units of one step on the full grid.
    pub work: f64,
    /// The number of snapshots that are taken before the run stops.
    pub snapshots: usize,
    /// The time up to which the grid should resolve the run. It is infinite if that cannot be foreseen.
    pub resolved_until: f64,
    /// A side that should resolve the last snapshot. It may be larger than the largest grid allowed.
    pub side_needed: usize,
    /// A sample of times, each with the work done up to it.
    pub(super) cumulative_work: Vec<(f64, f64)>,
}

/// The scale factor, from `start` up to 1, until which `holds` is true, by bisection in ln a.
pub(super) fn last_time_when(start: f64, holds: impl Fn(f64) -> bool) -> f64 {
    let mut low = start;
    let mut high = 1.0;
    for _ in 0..20 {
        let middle = (low * high).sqrt();
        if holds(middle) {
            low = middle;
        } else {
            high = middle;
        }
    }
    high
}

impl Forecast {
    /// A forecast with no work yet. `finer_side` is asked for only if the run's own grid is not enough.
    pub(super) fn new(setup: &SolverSetup, resolved_until: f64, finer_side: impl FnOnce() -> usize) -> Self {
        let side_needed = if setup.end() <= resolved_until { setup.settings.grid } else { finer_side() };
        let forecast = Self { resolved_until, side_needed, ..Self::default() };
        Self { snapshots: setup.times.partition_point(|&time| time <= forecast.end(setup)), ..forecast }
    }

    /// The time after which the run takes no more steps.
    pub(super) fn end(&self, setup: &SolverSetup) -> f64 {
        if setup.settings.allow_unresolved { setup.end() } else { self.resolved_until }
    }
    /// The share of the run's work that is done at `time`.
    pub(crate) fn fraction_done(&self, time: f64) -> f64 {
        interpolate(&self.cumulative_work, time).map_or(1.0, |work| work / self.work)
    }

    /// Adds `work` that ends at `time`.
    pub(super) fn add(&mut self, time: f64, work: f64) {
        self.work += work;
        if self
            .cumulative_work
            .last()
            .is_none_or(|&(last_time, last_work)| time > last_time && self.work > 1.01 * last_work)
        {
            self.cumulative_work.push((time, self.work));
        }
    }
}
