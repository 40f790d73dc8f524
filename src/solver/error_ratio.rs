//! Finds the time within a step at which a growing error passed its limit.

use serde::{Deserialize, Serialize};

/// A quantity divided by its limit, at one time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Ratio {
    #[serde(rename = "a")]
    pub time: f64,
    pub ratio: f64,
}

impl Ratio {
    /// The time at which the ratio passes 1 on its way to a `later` one, if it rises exponentially.
    pub(crate) fn crossing(self, later: Self) -> f64 {
        self.time + (later.time - self.time) * (self.ratio.ln() / (self.ratio / later.ratio).ln()).max(0.0)
    }
}
