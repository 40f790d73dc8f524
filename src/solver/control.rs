//! The length of each step, and the grid that it is taken on.

use std::f64::consts::{PI, TAU};

use super::Simulation;
use super::splitting::{FOURTH_ORDER, LEAPFROG, Splitting};
use crate::analysis::Reach;
use crate::cosmology::Cosmology;
use crate::field::{Grid, Real};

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

#[derive(Clone, Copy)]
pub struct Control {
    pub cosmology: Cosmology,
    /// The snapshots' grid, and the largest that is used.
    pub full: Grid,
    pub accuracy: f64,
}

/// What limits a step.
pub struct Conditions {
    pub a: f64,
    pub side: usize,
    pub max_potential: f64,
    pub max_density: f64,
}

impl Control {
    pub fn new(cosmology: Cosmology, settings: &Simulation) -> Self {
        Self { cosmology, full: settings.full_grid(), accuracy: settings.accuracy }
    }

    /// The cheapest way to cover the time `left`: a splitting, and how many steps of it.
    pub fn divide(&self, left: f64, now: &Conditions) -> (&'static Splitting, f64) {
        let lambda = self.cosmology.lambda();
        let spacing = self.full.with_side(now.side).spacing();
        let [low, high] = HALO_DENSITIES;
        let collapse = COLLAPSE * (low / now.max_density.clamp(low, high)).sqrt();
        let limits = [
            KICK * TAU * lambda / (now.a * now.max_potential),
            DRIFT * 4.0 * spacing * spacing / (PI * lambda),
            self.cosmology.tau(now.a, now.a * EXPANSION.exp()),
            collapse / (now.a * self.cosmology.poisson() * now.max_density).sqrt(),
        ];
        let longest = limits.into_iter().fold(f64::INFINITY, f64::min) / self.accuracy;
        let steps = |length: f64| (left / length).ceil().max(1.0);
        let long = steps(longest);
        let short = steps(longest / (LEAPFROG_RATIO * self.accuracy));
        if short < long * FOURTH_ORDER.drifts.len() as f64 { (&LEAPFROG, short) } else { (&FOURTH_ORDER, long) }
    }

    /// The edge mass at which the grid grows. It is relative to the mass in non-constant modes,
    /// or a faint wave on a uniform field would not count; and it stays above rounding noise.
    pub fn growth_threshold<T: Real>(&self, varying_mass: f64, side: usize) -> f64 {
        let threshold = (GROWTH_THRESHOLD * varying_mass).min(GROWTH_CELLS / side.pow(3) as f64);
        (threshold / self.accuracy.powi(7)).max(noise::<T>())
    }

    /// The least side that holds a field with room to spare, and drops next to nothing of it.
    pub fn first_side<T: Real>(&self, reach: &Reach) -> usize {
        let holds = |&n: &usize| {
            let threshold = self.growth_threshold::<T>(reach.share(|mode| mode > 0), n);
            let lost = (1e-3 * threshold).max(noise::<T>());
            reach.edge_mass(n) <= threshold && reach.share(|mode| mode >= n as i64 / 2) <= lost
        };
        self.ladder().find(holds).unwrap_or(self.full.n)
    }

    pub fn next_side(&self, side: usize) -> usize {
        self.ladder().find(|&n| n > side).unwrap_or(self.full.n)
    }

    /// Sides below the full one whose transforms are quick, and small enough to be worth a change.
    pub fn ladder(&self) -> impl Iterator<Item = usize> {
        let octaves = (0..).flat_map(|octave| [16, 20, 24].map(|n| n << octave));
        // A step on 20³ takes longer than one on 24³.
        let octaves = octaves.filter(|&n| n != 20);
        octaves.take_while(|&n| 8 * n <= 7 * self.full.n)
    }
}

/// The mass that rounding spreads over all modes within some hundred steps.
fn noise<T: Real>() -> f64 {
    100.0 * T::EPSILON * T::EPSILON
}
