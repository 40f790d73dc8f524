//! Linear growth with quantum pressure: each mode of δ and of the phase θ evolves by itself.
//!
//! ```text
//! dδ/dτ = λk²θ        dθ/dτ = −(λk²/4)δ + (3/2) a Ωm H₀² δ/(λk²)
//! ```

use itertools::Itertools;

use super::Cosmology;
use super::clock::Clock;

/// The number of time steps, evenly spaced in ln a. It is fixed, so that the result is smooth in a.
const STEPS: usize = 48;

/// The linear evolution from one scale factor to a later one.
pub(crate) struct LinearGrowth {
    cosmology: Cosmology,
    start: f64,
    end: f64,
    /// The mean scale factor and the length in super-comoving time of each step.
    steps: Vec<(f64, f64)>,
}

impl LinearGrowth {
    pub(crate) fn new(start: f64, end: f64, cosmology: &Cosmology) -> Self {
        let nodes = (0..=STEPS).map(|step| start * (end / start).powf(step as f64 / STEPS as f64));
        let steps = nodes.tuple_windows().map(|(a0, a1)| ((a0 * a1).sqrt(), cosmology.tau(a0, a1))).collect();
        Self { cosmology: *cosmology, start, end, steps }
    }

    /// Returns the factor by which δ grows, as a function of k, for a field that starts in the growing mode.
    pub(crate) fn factor(self) -> impl Fn(f64) -> f64 {
        let phase = self.cosmology.growing_phase(self.start);
        let exact = self.cosmology.growth_factor(self.end) / self.cosmology.growth_factor(self.start);
        let long_mode = 1e-4 * self.cosmology.jeans_wavenumber(self.start);
        let by_steps = move |k: f64| {
            let [[from_contrast, _], [from_phase, _]] = self.transfer(k * k);
            from_contrast + from_phase * phase(k * k)
        };
        // The growth of a very long mode is known exactly, which takes out most of the error of the time steps.
        let correction = exact / by_steps(long_mode);
        move |k| correction * by_steps(k)
    }

    /// The transfer matrix at this k². Its first row is the (δ, θ) that a unit δ becomes, and its second row is the (δ,
    /// θ) that a unit θ becomes. Each step is exact for its mean scale factor.
    pub(crate) fn transfer(&self, k2: f64) -> [[f64; 2]; 2] {
        if k2 == 0.0 {
            return [[0.0; 2]; 2];
        }
        let lambda_k2 = self.cosmology.hbar_over_m() * k2;
        self.steps.iter().fold([[1.0, 0.0], [0.0, 1.0]], |modes, &(a, dtau)| {
            let rate_squared = a * self.cosmology.poisson_coefficient() - lambda_k2 * lambda_k2 / 4.0;
            let rate = rate_squared.abs().sqrt().max(1e-150);
            let (odd, even) = match rate * dtau {
                angle if rate_squared > 0.0 => (angle.sinh(), angle.cosh()),
                angle => angle.sin_cos(),
            };
            modes.map(|[delta, theta]| {
                [
                    even * delta + odd / rate * lambda_k2 * theta,
                    even * theta + odd / rate * rate_squared / lambda_k2 * delta,
                ]
            })
        })
    }
}
