//! Chooses the length of each step.

use crate::solver::settings::SimulationSettings;

/// The largest Δ ln a.
const MAX_DLNA: f64 = 0.5;
/// The largest Δ ln a times the square root of the peak density. An orbit at the peak turns by about this many radians.
const MAX_ANGLE: f64 = 2.0;
/// The same in a halo, where errors add up over many orbits.
const MAX_HALO_ANGLE: f64 = 0.5;
/// At this peak density the angle is halfway between the two.
const HALO_DENSITY: f64 = 100.0;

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
        let angle = MAX_HALO_ANGLE + (MAX_ANGLE - MAX_HALO_ANGLE) / (1.0 + max_density / HALO_DENSITY);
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
