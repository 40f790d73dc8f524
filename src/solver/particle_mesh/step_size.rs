//! Chooses the length of each step.

use crate::solver::settings::SimulationSettings;

/// The largest Δ ln a.
const MAX_DLNA: f64 = 0.4;
/// The largest Δ ln a times the square root of the peak density. An orbit there turns by about this many radians.
const MAX_ORBIT_ANGLE: f64 = 1.0;
/// Above about this peak density that angle is halved, since errors add up over many orbits.
const HALO_DENSITY: f64 = 200.0;

pub(super) struct StepControl {
    accuracy: f64,
    fixed_steps: Option<u64>,
}

impl StepControl {
    pub(super) fn new(settings: &SimulationSettings) -> Self {
        Self { accuracy: settings.accuracy, fixed_steps: settings.steps }
    }

    /// The scale factor at the end of the step from `a` that follows this number of `steps`.
    pub(super) fn next_time(&self, a: f64, target: f64, steps: u64, max_density: f64) -> f64 {
        let angle = MAX_ORBIT_ANGLE * (0.5 + 0.5 / (1.0 + max_density / HALO_DENSITY));
        let longest = MAX_DLNA.min(angle / max_density.sqrt()) / self.accuracy;
        let count =
            self.fixed_steps.map_or(((target / a).ln() / longest).ceil(), |total| total.saturating_sub(steps) as f64);
        match self.fixed_steps {
            _ if count <= 1.0 => target,
            Some(_) => a + (target - a) / count,
            None => a * (target / a).powf(count.recip()),
        }
    }
}
