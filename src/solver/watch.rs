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
const MOST_DECADES: f64 = 4.0;
/// About the error of a grid that has just enough room to spare.
const ERROR_WITH_ROOM: f64 = 1e-4;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Watch {
    /// The last estimate: its scale factor, the steps until then, and the error.
    estimate: Option<(f64, u64, f64)>,
    /// The latest scale factor at which the edge mass was seen, and that over [`usual_limit`].
    edge: (f64, f64),
    /// Where that ratio passed 1, if it has since the last estimate.
    usual_limit_at: Option<f64>,
    /// The last scale factor at which no estimate was needed, if none has been made since.
    with_room_at: Option<f64>,
}

/// About the edge mass at which a smooth flow becomes unresolved, from the same runs as the estimate's margins.
fn usual_limit(side: usize, max_density: f64) -> f64 {
    (3e-4 * (max_density - 1.0).powi(2) * (side as f64 / 32.0).sqrt()).clamp(1e-12, 1e-3)
}

impl Watch {
    /// Notes the edge mass that a drift saw on the full grid.
    pub fn note(&mut self, a: f64, edge_mass: f64, side: usize, max_density: f64) {
        let now = (a, (edge_mass / usual_limit(side, max_density)).max(1e-9));
        if a > self.edge.0 {
            if now.1 > 1.0 && (1e-9..=1.0).contains(&self.edge.1) {
                self.usual_limit_at = Some(crossing(self.edge, now));
            }
            self.edge = now;
        }
    }

    pub fn is_due(&self, a: f64, steps: u64) -> bool {
        self.estimate.is_none_or(|(last_a, last_steps, error)| {
            let decades = (MAX_GRID_ERROR / error).log10().clamp(1.0, MOST_DECADES).floor();
            (steps - last_steps) as f64 >= STEPS_PER_DECADE * decades
                && (a / last_a).ln() >= EXPANSION_PER_DECADE * decades
        })
    }

    pub fn error_at(&self, a: f64) -> Option<f64> {
        self.estimate.filter(|estimate| estimate.0 == a).map(|estimate| estimate.2)
    }

    /// Stands for an estimate while the grid has room to spare.
    pub fn record_room(&mut self, a: f64) {
        self.with_room_at = Some(a);
    }

    /// Takes an estimate. If it is over the limit, returns about where that was passed; zero if nothing tells.
    /// One step may take the error from nothing to far over its limit, and then the edge mass is the better guide.
    pub fn record(&mut self, a: f64, steps: u64, error: f64) -> Option<f64> {
        let last = self.estimate.replace((a, steps, error));
        let last = self.with_room_at.take().map(|a| (a, 0, ERROR_WITH_ROOM)).or(last);
        let by_error =
            last.map(|(last_a, _, last)| crossing((last_a, last / MAX_GRID_ERROR), (a, error / MAX_GRID_ERROR)));
        let by_edge = self.usual_limit_at.take();
        (error > MAX_GRID_ERROR).then(|| by_error.into_iter().chain(by_edge).reduce(f64::min).unwrap_or(0.0))
    }
}

/// Where a ratio that rises about exponentially passes 1, between two scale factors.
fn crossing((a0, below): (f64, f64), (a1, above): (f64, f64)) -> f64 {
    a0 + (a1 - a0) * (below.ln() / (below / above).ln()).max(0.0)
}
