//! Scores an estimate of ψ against the truth.

use itertools::izip;
use rayon::prelude::*;

use super::density::{DensityStatistics, Shell};
use crate::cosmology::Cosmology;
use crate::field::{Complex, Modes, Snapshot, sum_cells, widen};

#[derive(Clone, Debug)]
pub(crate) struct Scores {
    /// ‖|ψ|² − |ψ_true|²‖ / ‖δ_true‖.
    pub density_error: f64,
    /// ‖ψ·exp(iφ) − ψ_true‖ / ‖ψ_true‖, at the best global phase φ.
    pub psi_error: f64,
    /// The mean of |P/P_true − 1| over `shells`.
    pub power_error: f64,
    /// |⟨|ψ|²⟩ − 1|.
    pub mass_error: f64,
    /// The scores of the shells in which P_true is above 10⁻⁶ of its peak.
    pub shells: Vec<ShellScore>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct ShellScore {
    pub k: f64,
    pub power_ratio: f64,
    /// r(k) = P_cross / √(P·P_true).
    pub correlation: f64,
}

/// A snapshot that estimates are scored against.
pub(crate) struct Scorer<'a> {
    snapshot: &'a Snapshot,
    cosmology: &'a Cosmology,
    spectrum: Vec<Shell>,
    /// The modes of −δ_true.
    negated_modes: Modes<f32>,
}

impl<'a> Scorer<'a> {
    pub(crate) fn new(snapshot: &'a Snapshot, cosmology: &'a Cosmology) -> Self {
        let (statistics, modes) = DensityStatistics::of(snapshot.psi(), snapshot.grid, cosmology);
        Self { snapshot, cosmology, spectrum: statistics.spectrum, negated_modes: modes.scaled(|_| -1.0) }
    }

    pub(crate) fn score(&self, psi: &[Complex<f32>]) -> Scores {
        let grid = self.snapshot.grid;
        let true_psi = self.snapshot.psi();
        let [squared_error, squared_contrast, mass, true_mass, re, im] = sum_cells(grid, |cell| {
            let psi = widen(psi[cell]);
            let truth = widen(true_psi[cell]);
            let density = psi.norm_sqr();
            let true_density = truth.norm_sqr();
            let overlap = psi.conj() * truth;
            let error = density - true_density;
            let contrast = true_density - 1.0;
            [error * error, contrast * contrast, density, true_density, overlap.re, overlap.im]
        });
        let peak = self.spectrum.iter().map(|shell| shell.power).fold(0.0, f64::max);
        let (statistics, modes) = DensityStatistics::of(psi, grid, self.cosmology);
        let differences = super::density::shells(&modes.plus(&self.negated_modes), grid).0;
        let score = |(estimate, truth, difference): (&Shell, &Shell, Shell)| ShellScore {
            k: truth.k,
            power_ratio: estimate.power / truth.power,
            correlation: (estimate.power + truth.power - difference.power)
                / (2.0 * (estimate.power * truth.power).sqrt()),
        };
        let shells = izip!(&statistics.spectrum, &self.spectrum, differences);
        let shells: Vec<_> = shells.filter(|(_, truth, _)| truth.power > 1e-6 * peak).map(score).collect();
        Scores {
            density_error: (squared_error / squared_contrast).sqrt(),
            psi_error: ((mass + true_mass - 2.0 * re.hypot(im)).abs() / true_mass).sqrt(),
            power_error: shells.iter().map(|shell| (shell.power_ratio - 1.0).abs()).sum::<f64>() / shells.len() as f64,
            mass_error: (mass / grid.cells() as f64 - 1.0).abs(),
            shells,
        }
    }
}

/// A histogram of |ψ|² from 10⁻⁴ to 10⁴, in bins a tenth of a decade wide. Each entry is a bin's middle and its share
/// of the cells. The end bins take what lies beyond, and empty bins are left out.
pub(crate) fn density_pdf(psi: &[Complex<f32>]) -> Vec<(f64, f64)> {
    const BINS: usize = 80;
    let count = |part: &[Complex<f32>]| {
        let mut counts = [0; BINS];
        part.iter().for_each(|z| counts[((10.0 * z.norm_sqr().log10() + 40.0) as usize).min(BINS - 1)] += 1);
        counts
    };
    let add = |a: [usize; BINS], b: [usize; BINS]| std::array::from_fn(|bin| a[bin] + b[bin]);
    let counts = psi.par_chunks(1 << 16).map(count).reduce(|| [0; BINS], add);
    let bin = |(bin, count)| (10f64.powf((bin as f64 - 39.5) / 10.0), count as f64 / psi.len() as f64);
    counts.into_iter().enumerate().filter(|&(_, count)| count > 0).map(bin).collect()
}
