//! Decides when the solver estimates its grid's error, and finds the time within a step at which that error passed its
//! limit.
//!
//! An estimate costs more than a kick and a drift. So none is made while the grid has headroom, which means that the
//! field has not reached its edge. Few are made while the error is far below its limit.

use serde::{Deserialize, Serialize};

use crate::analysis::MAX_GRID_ERROR;
use crate::solver::error_ratio::Ratio;

/// The kick–drift pairs between estimates, for each factor of ten by which the error is below its limit.
const STEPS_PER_DECADE: f64 = 6.0;
/// The Δ ln a between estimates, for each such factor of ten.
const EXPANSION_PER_DECADE: f64 = 0.005;
const MAX_DECADES: f64 = 4.0;
/// The approximate error of a grid that only just has headroom.
const ERROR_WITH_HEADROOM: f64 = 1e-4;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct ErrorMonitor {
    /// The last estimate of the error, divided by its limit.
    estimate: Option<Ratio>,
    /// The solver's count of steps at that estimate.
    estimate_steps: u64,
    /// The last time at which the grid had headroom, if no estimate has been made since.
    with_room_at: Option<f64>,
    /// The latest edge mass, divided by its [`usual_limit`].
    edge: Ratio,
    /// The time at which `edge` passed 1, if it has done so since the last estimate.
    usual_limit_at: Option<f64>,
}

/// The approximate edge mass at which a smooth flow becomes unresolved. It comes from the same runs as the margins of
/// the error estimate.
fn usual_limit(side: usize, max_density: f64) -> f64 {
    (3e-4 * (max_density - 1.0).powi(2) * (side as f64 / 32.0).sqrt()).clamp(1e-12, 1e-3)
}

impl ErrorMonitor {
    /// Notes the edge mass that a drift measured on the full grid.
    pub(crate) fn note_edge_mass(&mut self, time: f64, edge_mass: f64, side: usize, max_density: f64) {
        let now = Ratio { time, ratio: (edge_mass / usual_limit(side, max_density)).max(1e-9) };
        if time > self.edge.time {
            if now.ratio > 1.0 && self.edge.ratio > 0.0 && self.edge.ratio <= 1.0 {
                self.usual_limit_at = Some(self.edge.crossing(now));
            }
            self.edge = now;
        }
    }

    /// Whether enough steps and enough expansion have passed for another estimate.
    pub(crate) fn is_due(&self, time: f64, steps: u64) -> bool {
        self.estimate.is_none_or(|last| {
            let decades = (-last.ratio.log10()).clamp(1.0, MAX_DECADES).floor();
            (steps - self.estimate_steps) as f64 >= STEPS_PER_DECADE * decades
                && (time / last.time).ln() >= EXPANSION_PER_DECADE * decades
        })
    }

    /// Whether the error at `time` has been found to be under `limit`.
    pub(crate) fn is_under(&self, limit: f64, time: f64) -> bool {
        self.with_room_at == Some(time)
            || self.estimate.is_some_and(|last| last.time == time && last.ratio * MAX_GRID_ERROR <= limit)
    }

    /// The last estimate of the error, or zero if the grid has had headroom since.
    pub(crate) fn last_estimate(&self) -> f64 {
        self.estimate.filter(|_| self.with_room_at.is_none()).map_or(0.0, |last| last.ratio * MAX_GRID_ERROR)
    }

    /// Records that the grid has headroom at `time`, which takes the place of an estimate.
    pub(crate) fn record_headroom(&mut self, time: f64) {
        self.with_room_at = Some(time);
    }

    /// Records an estimate. If it is over the limit, this returns the approximate time at which the limit was passed,
    /// or zero if that is unknown. One step may take the error from nothing to far over its limit, and then the edge
    /// mass is the better guide.
    pub(crate) fn record_estimate(&mut self, time: f64, steps: u64, error: f64) -> Option<f64> {
        let now = Ratio { time, ratio: error / MAX_GRID_ERROR };
        let with_headroom =
            self.with_room_at.take().map(|time| Ratio { time, ratio: ERROR_WITH_HEADROOM / MAX_GRID_ERROR });
        let by_error = with_headroom.or(self.estimate).map(|last| last.crossing(now));
        let by_edge = self.usual_limit_at.take();
        self.estimate = Some(now);
        self.estimate_steps = steps;
        (error > MAX_GRID_ERROR).then(|| by_error.into_iter().chain(by_edge).reduce(f64::min).unwrap_or(0.0))
    }
}
