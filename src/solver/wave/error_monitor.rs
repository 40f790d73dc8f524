//! When the solver estimates its grid's error, and where within a step that passed its limit.
//!
//! An estimate costs more than a kick and a drift. So none is made while the grid has room to spare, and
//! few while the error is far below its limit.

use serde::{Deserialize, Serialize};

use crate::analysis::MAX_GRID_ERROR;

/// Between estimates lie so many kick–drift pairs, and so much of ln a, for each factor of ten that the
/// error is below its limit.
const STEPS_PER_DECADE: f64 = 6.0;
const EXPANSION_PER_DECADE: f64 = 0.005;
const MAX_DECADES: f64 = 4.0;
/// About the error of a grid that has just enough room to spare.
const ERROR_WITH_ROOM: f64 = 1e-4;

/// A quantity over its limit, at one time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Ratio {
    #[serde(rename = "a")]
    time: f64,
    ratio: f64,
}

impl Ratio {
    /// Where it passes 1 on its way to a `later` one, if it rises exponentially.
    fn crossing(self, later: Self) -> f64 {
        self.time + (later.time - self.time) * (self.ratio.ln() / (self.ratio / later.ratio).ln()).max(0.0)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct ErrorMonitor {
    /// The last estimate of the error, and the steps until then.
    estimate: Option<Ratio>,
    estimate_steps: u64,
    /// The last time at which the grid had room to spare, if no estimate has been made since.
    with_room_at: Option<f64>,
    /// The latest edge mass, over its [`usual_limit`].
    edge: Ratio,
    /// Where that passed 1, if it has since the last estimate.
    usual_limit_at: Option<f64>,
}

/// About the edge mass at which a smooth flow becomes unresolved, from the same runs as the estimate's margins.
fn usual_limit(side: usize, max_density: f64) -> f64 {
    (3e-4 * (max_density - 1.0).powi(2) * (side as f64 / 32.0).sqrt()).clamp(1e-12, 1e-3)
}

impl ErrorMonitor {
    /// Notes the edge mass that a drift saw on the full grid.
    pub(crate) fn note_edge_mass(&mut self, time: f64, edge_mass: f64, side: usize, max_density: f64) {
        let now = Ratio { time, ratio: (edge_mass / usual_limit(side, max_density)).max(1e-9) };
        if time > self.edge.time {
            if now.ratio > 1.0 && self.edge.ratio > 0.0 && self.edge.ratio <= 1.0 {
                self.usual_limit_at = Some(self.edge.crossing(now));
            }
            self.edge = now;
        }
    }

    pub(crate) fn is_due(&self, time: f64, steps: u64) -> bool {
        self.estimate.is_none_or(|last| {
            let decades = (-last.ratio.log10()).clamp(1.0, MAX_DECADES).floor();
            (steps - self.estimate_steps) as f64 >= STEPS_PER_DECADE * decades
                && (time / last.time).ln() >= EXPANSION_PER_DECADE * decades
        })
    }

    /// Stands for an estimate while the grid has room to spare.
    pub(crate) fn record_room(&mut self, time: f64) {
        self.with_room_at = Some(time);
    }

    /// Takes an estimate. If it is over the limit, returns about where that was passed; zero if nothing tells.
    /// One step may take the error from nothing to far over its limit, and then the edge mass is the better guide.
    pub(crate) fn record(&mut self, time: f64, steps: u64, error: f64) -> Option<f64> {
        let now = Ratio { time, ratio: error / MAX_GRID_ERROR };
        let with_room = self.with_room_at.take().map(|time| Ratio { time, ratio: ERROR_WITH_ROOM / MAX_GRID_ERROR });
        let by_error = with_room.or(self.estimate).map(|last| last.crossing(now));
        let by_edge = self.usual_limit_at.take();
        (self.estimate, self.estimate_steps) = (Some(now), steps);
        (error > MAX_GRID_ERROR).then(|| by_error.into_iter().chain(by_edge).reduce(f64::min).unwrap_or(0.0))
    }
}
