//! The length of each step, and the grid that it is taken on.

use std::f64::consts::{PI, TAU};
use std::sync::Arc;

use super::splitting::{FOURTH_ORDER, LEAPFROG, Splitting};
use crate::analysis::ModeProfile;
use crate::cosmology::Clock;
use crate::field::{Grid, Real};
use crate::solver::settings::SimulationSettings;

// The limits of one fourth-order step.
/// Turns of phase from the deepest potential.
const KICK: f64 = 4.0;
/// Turns of phase at the Nyquist wavenumber.
const DRIFT: f64 = 2.0;
/// Δ ln a.
const EXPANSION: f64 = 0.3;
/// Dynamical times at the highest density. It rules once halos form.
const COLLAPSE: f64 = 1.0;
/// Between these peak densities that limit is halved, since a collapsing peak grows severalfold in a dynamical time.
const HALO_DENSITIES: [f64; 2] = [5.0, 20.0];
/// A leapfrog step of about the same error is this many times shorter.
const LEAPFROG_RATIO: f64 = 30.0;
/// The edge mass at which the grid grows. At 10⁻⁶ aliasing would be the largest error.
const GROWTH_THRESHOLD: f64 = 1e-8;
/// The same as a mass in cells, which rules above 128³. A share of a large box would hide one narrow peak.
const GROWTH_CELLS: f64 = 0.02;

pub(crate) struct StepControl {
    pub clock: Arc<dyn Clock>,
    /// The snapshots' grid, and the largest that is used.
    pub full: Grid,
    pub accuracy: f64,
}

/// What limits a step.
pub(crate) struct StepConditions {
    pub time: f64,
    pub side: usize,
    pub max_potential: f64,
    pub max_density: f64,
}

impl StepControl {
    pub(crate) fn new(clock: Arc<dyn Clock>, settings: &SimulationSettings) -> Self {
        Self { clock, full: settings.full_grid(), accuracy: settings.accuracy }
    }

    /// The cheapest way to cover the time `left`: a splitting, and how many steps of it.
    pub(crate) fn choose_step(&self, left: f64, now: &StepConditions) -> (&'static Splitting, f64) {
        let hbar_over_m = self.clock.hbar_over_m();
        let spacing = self.full.with_side(now.side).spacing();
        let a = self.clock.scale_factor(now.time);
        let [low, high] = HALO_DENSITIES;
        let collapse = COLLAPSE * (low / now.max_density.clamp(low, high)).sqrt();
        let limits = [
            KICK * TAU * hbar_over_m / (a * now.max_potential),
            DRIFT * 4.0 * spacing * spacing / (PI * hbar_over_m),
            self.clock.tau_to_expand(now.time, EXPANSION),
            collapse / (a * self.clock.poisson() * now.max_density).sqrt(),
        ];
        let longest = limits.into_iter().fold(f64::INFINITY, f64::min) / self.accuracy;
        let steps = |length: f64| (left / length).ceil().max(1.0);
        let long = steps(longest);
        let short = steps(longest / (LEAPFROG_RATIO * self.accuracy));
        if short < long * FOURTH_ORDER.drifts.len() as f64 { (&LEAPFROG, short) } else { (&FOURTH_ORDER, long) }
    }

    /// The edge mass at which the grid grows. It is relative to the mass in non-constant modes,
    /// or a faint wave on a uniform field would not count; and it stays above rounding noise.
    pub(crate) fn growth_threshold<T: Real>(&self, varying_mass: f64, side: usize) -> f64 {
        let threshold = (GROWTH_THRESHOLD * varying_mass).min(GROWTH_CELLS / side.pow(3) as f64);
        (threshold / self.accuracy.powi(7)).max(noise::<T>())
    }

    /// The least side that holds a field with room to spare, and drops next to nothing of it.
    pub(crate) fn first_side<T: Real>(&self, profile: &ModeProfile) -> usize {
        let holds = |&side: &usize| {
            let threshold = self.growth_threshold::<T>(profile.share(|mode| mode > 0), side);
            let lost = (1e-3 * threshold).max(noise::<T>());
            profile.edge_mass(side) <= threshold && profile.share(|mode| mode >= side as i64 / 2) <= lost
        };
        self.smaller_sides().find(holds).unwrap_or(self.full.side)
    }

    pub(crate) fn next_side(&self, side: usize) -> usize {
        self.smaller_sides().find(|&larger| larger > side).unwrap_or(self.full.side)
    }

    /// Sides below the full one whose transforms are quick, and small enough to be worth a change.
    pub(crate) fn smaller_sides(&self) -> impl Iterator<Item = usize> {
        let octaves = (0..).flat_map(|octave| [16, 20, 24].map(|side| side << octave));
        // A step on 20³ takes longer than one on 24³.
        let octaves = octaves.filter(|&side| side != 20);
        octaves.take_while(|&side| 8 * side <= 7 * self.full.side)
    }
}

/// The mass that rounding spreads over all modes within some hundred steps.
fn noise<T: Real>() -> f64 {
    100.0 * T::EPSILON * T::EPSILON
}
