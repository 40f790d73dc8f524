//! Linear growth with quantum pressure: each mode of δ and of the phase θ evolves by itself.
//!
//! ```text
//! dδ/dτ = λk²θ        dθ/dτ = −(λk²/4)δ + (3/2) a Ωm H₀² δ/(λk²)
//! ```

use itertools::Itertools;

use super::Cosmology;
use super::clock::Clock;

/// Even in ln a. Their number is fixed, so that the result is smooth in a.
const STEPS: usize = 48;

/// From one scale factor to a later one.
pub(crate) struct LinearGrowth {
    cosmology: Cosmology,
    start: f64,
    /// The mean scale factor and the super-comoving time of each.
    steps: Vec<(f64, f64)>,
}

impl LinearGrowth {
    pub(crate) fn new(start: f64, end: f64, cosmology: &Cosmology) -> Self {
        let nodes = (0..=STEPS).map(|step| start * (end / start).powf(step as f64 / STEPS as f64));
        let steps = nodes.tuple_windows().map(|(a0, a1)| ((a0 * a1).sqrt(), cosmology.tau(a0, a1))).collect();
        Self { cosmology: *cosmology, start, steps }
    }

    /// By wavenumber, what δ is multiplied by if it starts in the growing mode.
    pub(crate) fn factor(self) -> impl Fn(f64) -> f64 {
        let phase = self.cosmology.growing_phase(self.start);
        move |k| {
            let [[of_contrast, _], [of_phase, _]] = self.transfer(k * k);
            of_contrast + of_phase * phase(k * k)
        }
    }

    /// What a unit δ and a unit θ become, as (δ, θ). Each step is exact for its mean scale factor.
    pub(crate) fn transfer(&self, k2: f64) -> [[f64; 2]; 2] {
        if k2 == 0.0 {
            return [[0.0; 2]; 2];
        }
        let flow = self.cosmology.hbar_over_m() * k2;
        self.steps.iter().fold([[1.0, 0.0], [0.0, 1.0]], |modes, &(a, dtau)| {
            let square = a * self.cosmology.poisson() - flow * flow / 4.0;
            let rate = square.abs().sqrt().max(1e-150);
            let (odd, even) = match rate * dtau {
                angle if square > 0.0 => (angle.sinh(), angle.cosh()),
                angle => angle.sin_cos(),
            };
            modes.map(|[delta, theta]| {
                [even * delta + odd / rate * flow * theta, even * theta + odd / rate * square / flow * delta]
            })
        })
    }
}
