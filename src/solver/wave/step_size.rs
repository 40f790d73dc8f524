//! Chooses the length of each step, and the grid that it is taken on.

use std::f64::consts::{PI, TAU};
use std::sync::Arc;

use super::splitting::{FOURTH_ORDER, LEAPFROG, Splitting};
use crate::analysis::ModeProfile;
use crate::cosmology::Clock;
use crate::field::{Grid, Real};
use crate::solver::settings::SimulationSettings;

// The first four constants limit the length of one fourth-order step.
/// The most turns of phase that the deepest potential may add.
const MAX_KICK_TURNS: f64 = 4.0;
/// The most turns of phase that the drift may add at the Nyquist wavenumber.
const MAX_DRIFT_TURNS: f64 = 2.0;
/// The largest Δ ln a.
const MAX_DLNA: f64 = 0.3;
/// The most dynamical times at the highest density. This limit is the tightest once halos form.
const MAX_DYNAMICAL_TIMES: f64 = 1.0;
/// Between these peak densities [`MAX_DYNAMICAL_TIMES`] is gradually halved, since a collapsing peak grows severalfold
/// in a dynamical time.
const HALO_DENSITIES: [f64; 2] = [5.0, 20.0];
/// A leapfrog step is this many times shorter than a fourth-order step of about the same error.
const LEAPFROG_RATIO: f64 = 30.0;
/// The edge mass at which the grid grows. At 10⁻⁶ aliasing would be the largest error.
const GROWTH_THRESHOLD: f64 = 1e-8;
/// The same threshold as a mass in cells, which is the tighter one above 128³. As a share of a large box, one narrow
/// peak would go unnoticed.
const GROWTH_CELLS: f64 = 0.02;

pub(crate) struct StepControl {
    pub clock: Arc<dyn Clock>,
    /// The snapshots' grid, and the largest that is used.
    pub full: Grid,
    pub accuracy: f64,
    /// The edge mass at which the grid grows, in place of the usual threshold.
    pub fixed_growth_threshold: Option<f64>,
}

/// The properties of the current state that limit the length of a step.
pub(crate) struct StepConditions {
    pub time: f64,
    pub side: usize,
    pub max_potential: f64,
    pub max_density: f64,
}

impl StepControl {
    pub(crate) fn new(clock: Arc<dyn Clock>, settings: &SimulationSettings) -> Self {
        Self { clock, full: settings.full_grid(), accuracy: settings.accuracy, fixed_growth_threshold: None }
    }

    /// Returns the cheapest way to cover `dtau_left`: a splitting, and the number of its steps.
    pub(crate) fn choose_step(&self, dtau_left: f64, conditions: &StepConditions) -> (&'static Splitting, f64) {
        let hbar_over_m = self.clock.hbar_over_m();
        let spacing = self.full.with_side(conditions.side).spacing();
        let a = self.clock.scale_factor(conditions.time);
        let [low, high] = HALO_DENSITIES;
        let dynamical_times = MAX_DYNAMICAL_TIMES * (low / conditions.max_density.clamp(low, high)).sqrt();
        let limits = [
            MAX_KICK_TURNS * TAU * hbar_over_m / (a * conditions.max_potential),
            MAX_DRIFT_TURNS * 4.0 * spacing * spacing / (PI * hbar_over_m),
            self.clock.tau_to_expand(conditions.time, MAX_DLNA),
            dynamical_times / (a * self.clock.poisson_coefficient() * conditions.max_density).sqrt(),
        ];
        let longest = limits.into_iter().fold(f64::INFINITY, f64::min) / self.accuracy;
        let steps = |length: f64| (dtau_left / length).ceil().max(1.0);
        let fourth_order_steps = steps(longest);
        let leapfrog_steps = steps(longest / (LEAPFROG_RATIO * self.accuracy));
        if leapfrog_steps < fourth_order_steps * FOURTH_ORDER.drifts.len() as f64 {
            (&LEAPFROG, leapfrog_steps)
        } else {
            (&FOURTH_ORDER, fourth_order_steps)
        }
    }

    /// The edge mass at which the grid grows. It is relative to the mass in non-constant modes, because otherwise a
    /// faint wave on a uniform field would not count. It never falls below the rounding noise.
    pub(crate) fn growth_threshold<T: Real>(&self, varying_mass: f64, side: usize) -> f64 {
        let usual = (GROWTH_THRESHOLD * varying_mass).min(GROWTH_CELLS / side.pow(3) as f64);
        let threshold = self.fixed_growth_threshold.unwrap_or(usual);
        (threshold / self.accuracy.powi(7)).max(rounding_noise::<T>())
    }

    /// The smallest side on which the field stays below the growth threshold and loses almost none of its mass.
    pub(crate) fn first_side<T: Real>(&self, profile: &ModeProfile) -> usize {
        let is_large_enough = |&side: &usize| {
            let threshold = self.growth_threshold::<T>(profile.share(|mode| mode > 0), side);
            let max_lost = (1e-3 * threshold).max(rounding_noise::<T>());
            profile.edge_mass(side) <= threshold && profile.share(|mode| mode >= side as i64 / 2) <= max_lost
        };
        self.smaller_sides().find(is_large_enough).unwrap_or(self.full.side)
    }

    pub(crate) fn next_side(&self, side: usize) -> usize {
        self.smaller_sides().find(|&larger| larger > side).unwrap_or(self.full.side)
    }

    /// The sides below the full one whose transforms are quick, and that are small enough to be worth a change of grid.
    pub(crate) fn smaller_sides(&self) -> impl Iterator<Item = usize> {
        let sides = (0..).flat_map(|octave| [16, 20, 24].map(|side| side << octave));
        // A step on 20³ takes longer than one on 24³.
        let sides = sides.filter(|&side| side != 20);
        sides.take_while(|&side| 8 * side <= 7 * self.full.side)
    }
}

/// The mass that rounding spreads over all modes within some hundred steps.
fn rounding_noise<T: Real>() -> f64 {
    100.0 * T::EPSILON * T::EPSILON
}
