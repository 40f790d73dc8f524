//! Chooses the length of each step, and the grid that it is taken on.

use std::sync::Arc;

use super::grid_errors::GridErrors;
use super::stepper::phase_scale;
use crate::analysis::ModeProfile;
use crate::cosmology::Clock;
use crate::field::{Grid, Real};
use crate::solver::settings::SimulationSettings;

// The first four constants limit the length of one step.
/// The most radians that the fastest mode may turn by. The integrator is stable up to 3.8.
pub(super) const MAX_RADIANS: f64 = 3.6;
/// The largest Δ ln a, far from the growing mode and in it. The integrator is exact for that mode, so its error goes as
/// the departure from it times (Δ ln a)⁴.
const MAX_DLNA: [f64; 2] = [0.2, 0.4];
/// The departure up to which the longer of those is taken.
const SMALL_DEPARTURE: f64 = 0.01;
/// The most dynamical times at the highest density.
const MAX_DYNAMICAL_TIMES: f64 = 0.5;

/// The estimated error over the box at which the grid grows.
const BOX_THRESHOLD: f64 = 3e-4;
/// The estimated error at a peak at which a grid just below the full one grows. Such an error grows along with its
/// peak, so the threshold falls as the cube of the grid's side.
const PEAK_THRESHOLD: f64 = 9e-4;
/// A local error that is under this many times the box's is no peak's. It is the faint tail of the initial spectrum,
/// which is everywhere, and does not grow.
const MIN_PEAK_OVER_BOX: f64 = 2.0;

pub(crate) struct StepControl {
    pub clock: Arc<dyn Clock>,
    /// The snapshots' grid, and the largest that is used.
    pub full: Grid,
    pub accuracy: f64,
}

/// The properties of the current state that limit the length of a step.
pub(crate) struct StepConditions {
    pub a: f64,
    pub side: usize,
    /// This and the others are as in [`Measurement`](super::stepper::Measurement).
    pub scaled_speed: f64,
    pub max_density: f64,
    pub departure: f64,
}

impl StepControl {
    pub(crate) fn new(clock: Arc<dyn Clock>, settings: &SimulationSettings) -> Self {
        Self { clock, full: settings.full_grid(), accuracy: settings.accuracy }
    }

    /// The number of equal steps in ln a that should lead to `target`.
    pub(crate) fn steps_to(&self, target: f64, conditions: &StepConditions) -> f64 {
        let &StepConditions { a, side, scaled_speed, max_density, departure } = conditions;
        let clock = &self.clock;
        let grid = self.full.with_side(side);
        // The fastest mode is the one in the grid's corner, carried by the fastest flow. That flow grows during the
        // step, so the limit is found again for its middle.
        let stable_dlna = |a: f64| {
            let speed = scaled_speed * phase_scale(a) * grid.fundamental();
            MAX_RADIANS * clock.dlna_dtau(a) / (clock.hbar_over_m() * grid.nyquist() * (speed + 1.5 * grid.nyquist()))
        };
        let dynamical_dlna = clock.dlna_dtau(a) / (a * clock.poisson_coefficient() * max_density).sqrt();
        let [shorter, longer] = MAX_DLNA;
        let expansion = (longer * (SMALL_DEPARTURE / departure).powf(0.25)).clamp(shorter, longer);
        let longest = stable_dlna(a).min(expansion).min(MAX_DYNAMICAL_TIMES * dynamical_dlna);
        let longest = longest.min(stable_dlna(a * (0.5 * longest).exp()));
        ((target / a).ln() * self.accuracy / longest).ceil().max(1.0)
    }

    /// The largest estimated error over the box on a grid that can still grow.
    pub(crate) fn box_threshold<T: Real>(&self) -> f64 {
        self.tightened::<T>(BOX_THRESHOLD)
    }

    /// Tightens a threshold as the steps' own error falls with `accuracy`, down to the rounding noise.
    fn tightened<T: Real>(&self, threshold: f64) -> f64 {
        (threshold / self.accuracy.powi(4)).max(300.0 * T::EPSILON)
    }

    /// The smallest side that holds an envelope and a phase with these `profiles`, where δ has this `variance`.
    /// A state that an earlier solver has truncated by some share of that variance loses no more than it did then.
    pub(crate) fn first_side<T: Real>(&self, profiles: [ModeProfile; 2], variance: f64, truncation: f64) -> usize {
        let share = self.box_threshold::<T>().powi(2).min(if truncation > 0.0 { truncation } else { 1.0 });
        let max_lost = (share * variance).max(10.0 * T::EPSILON.powi(2));
        let lost =
            |side: usize| profiles.iter().map(|profile| profile.sum(|mode| mode >= side as i64 / 2)).sum::<f64>();
        self.smaller_sides().find(|&side| lost(side) <= max_lost).unwrap_or(self.full.side)
    }

    /// The side for the next step, which would leave these `errors` on the present one.
    pub(crate) fn next_side<T: Real>(&self, side: usize, errors: GridErrors) -> usize {
        let is_enough = |&candidate: &usize| {
            let GridErrors { in_box, local } = errors.on_grid(side, candidate);
            let peak_threshold =
                self.tightened::<T>(PEAK_THRESHOLD * (candidate as f64 / self.full.side as f64).powi(3));
            in_box <= self.box_threshold::<T>() && local <= peak_threshold.max(MIN_PEAK_OVER_BOX * in_box)
        };
        self.smaller_sides().filter(|&candidate| candidate >= side).find(is_enough).unwrap_or(self.full.side)
    }

    /// The sides below the full one whose transforms are quick, and that are small enough to be worth a change of grid.
    pub(crate) fn smaller_sides(&self) -> impl Iterator<Item = usize> {
        let sides = (0..).flat_map(|octave| [16, 20, 24, 28].map(|side| side << octave));
        sides.filter(|side| side % 8 == 0).take_while(|&side| 10 * side <= 9 * self.full.side)
    }
}
