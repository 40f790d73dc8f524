//! Measures how far a wavefunction's mass reaches in Fourier space, which says what grid resolves it.

use crate::cosmology::Clock;
use crate::field::{Grid, Modes, Real, is_edge, signed_wavenumber, widen};

/// The sums of |ψ̂|² and of k²|ψ̂|², binned by max(|kx|, |ky|, |kz|). Each bin is the surface of a cube in Fourier
/// space.
pub(crate) struct ModeProfile(Vec<[f64; 2]>);

impl ModeProfile {
    pub(crate) fn of<T: Real>(psi: &Modes<T>) -> Self {
        let side = psi.side();
        Self(psi.histogram(side / 2 + 1, |cubes, kx, kz, weight, row| {
            for (y, &z) in row.iter().enumerate() {
                let ky = signed_wavenumber(y, side);
                let mass = weight * widen(z).norm_sqr();
                let cube = &mut cubes[kx.abs().max(kz.abs()).max(ky.abs()) as usize];
                cube[0] += mass;
                cube[1] += mass * (kx * kx + ky * ky + kz * kz) as f64;
            }
        }))
    }

    /// The share of the mass in modes whose largest wavenumber is `selected`.
    pub(crate) fn share(&self, selected: impl Fn(i64) -> bool) -> f64 {
        self.sum(selected) / self.sum(|_| true)
    }

    /// The sum of |ψ̂|² over the modes whose largest wavenumber is `selected`.
    pub(crate) fn sum(&self, selected: impl Fn(i64) -> bool) -> f64 {
        (0..).zip(&self.0).map(|(mode, cube)| if selected(mode) { cube[0] } else { 0.0 }).sum()
    }

    /// The share of the mass beyond 3/4 of Nyquist on a grid of this `side`.
    pub(crate) fn edge_mass(&self, side: usize) -> f64 {
        self.share(|mode| is_edge(mode, side))
    }

    /// The kinetic energy K = (λ²/2)⟨|∇ψ|²⟩, with λ = ħ/m.
    pub(crate) fn kinetic_energy(&self, grid: Grid, clock: &dyn Clock) -> f64 {
        0.5 * (clock.hbar_over_m() * grid.fundamental()).powi(2) * self.0.iter().map(|cube| cube[1]).sum::<f64>()
    }
}
