//! The three errors of an estimate of ψ.

use super::{Gravity, Shell};
use crate::cosmology::Cosmology;
use crate::field::{Complex, Real, Snapshot, sum_cells, widen};

#[derive(Clone, Copy, Debug)]
pub struct Scores {
    /// ‖|ψ|² − |ψ_true|²‖ / ‖δ_true‖.
    pub density_error: f64,
    /// ‖ψ·exp(iφ) − ψ_true‖ / ‖ψ_true‖, at the best global phase φ.
    pub psi_error: f64,
    /// The mean of |P/P_true − 1| over shells where P_true is above 10⁻⁶ of its peak.
    pub power_error: f64,
}

/// A snapshot that estimates are scored against.
pub struct Truth<'a, T> {
    snapshot: &'a Snapshot<T>,
    cosmology: &'a Cosmology,
    spectrum: Vec<Shell>,
}

impl<'a, T: Real> Truth<'a, T> {
    pub fn new(snapshot: &'a Snapshot<T>, cosmology: &'a Cosmology) -> Self {
        let spectrum = Gravity::of(&snapshot.psi, snapshot.grid, cosmology).0.spectrum;
        Self { snapshot, cosmology, spectrum }
    }

    pub fn score(&self, psi: &[Complex<T>]) -> Scores {
        let grid = self.snapshot.grid;
        let [gap, contrast, mass, true_mass, re, im] = sum_cells(grid, |cell| {
            let (psi, truth) = (widen(psi[cell]), widen(self.snapshot.psi[cell]));
            let (density, true_density, overlap) = (psi.norm_sqr(), truth.norm_sqr(), psi.conj() * truth);
            let (gap, contrast) = (density - true_density, true_density - 1.0);
            [gap * gap, contrast * contrast, density, true_density, overlap.re, overlap.im]
        });
        let peak = self.spectrum.iter().map(|shell| shell.power).fold(0.0, f64::max);
        let spectrum = Gravity::of(psi, grid, self.cosmology).0.spectrum;
        let shells = spectrum.iter().zip(&self.spectrum).filter(|(_, truth)| truth.power > 1e-6 * peak);
        let errors: Vec<_> = shells.map(|(shell, truth)| (shell.power / truth.power - 1.0).abs()).collect();
        Scores {
            density_error: (gap / contrast).sqrt(),
            psi_error: ((mass + true_mass - 2.0 * re.hypot(im)).abs() / true_mass).sqrt(),
            power_error: errors.iter().sum::<f64>() / errors.len() as f64,
        }
    }
}
