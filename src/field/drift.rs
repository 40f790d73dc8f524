//! The free evolution of a wavefunction, which the solver and the `kdk` loss share.

use super::Complex;
use super::grid::Grid;

/// The drift exp(−i·Δτ·(ħ/m)·k²/2), which is a product of one factor for each axis.
#[derive(Clone, Copy)]
pub(crate) struct FreeDrift {
    /// The phase that the drift subtracts from the fundamental mode.
    phase: f64,
}

impl FreeDrift {
    pub(crate) fn new(dtau: f64, hbar_over_m: f64, grid: Grid) -> Self {
        Self { phase: 0.5 * dtau * hbar_over_m * grid.fundamental().powi(2) }
    }

    /// The factor for a wavenumber of `k` fundamentals along one axis.
    pub(crate) fn factor(self, k: i64) -> Complex<f64> {
        Complex::cis(-self.phase * (k * k) as f64)
    }
}
