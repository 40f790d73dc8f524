//! Scores an estimate of the density, and of ψ, against the truth.

use itertools::izip;
use rayon::prelude::*;

use super::density::{Shell, shells};
use crate::field::{Complex, Fft3, Grid, Modes, sum_cells, widen};

/// The densities that divide voids from filaments, and filaments from halos.
const DENSITY_CLASSES: [f32; 2] = [1.0, 30.0];

#[derive(Clone, Debug)]
pub(crate) struct Scores {
    /// ‖ρ − ρ_true‖ / ‖δ_true‖.
    pub density_error: f64,
    /// ‖ρ − ρ_true‖ / ‖ρ_true‖ over the true voids, filaments and halos, where there are any.
    pub errors_by_density: [Option<f64>; 3],
    /// The mean of |P/P_true − 1| over `shells`.
    pub power_error: f64,
    /// |⟨ρ⟩ − 1|.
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

/// A true density that estimates are scored against.
pub(crate) struct Scorer<'a> {
    density: &'a [f32],
    grid: Grid,
    spectrum: Vec<Shell>,
    /// The modes of −δ_true.
    negated_modes: Modes<f32>,
}

fn contrast_modes(density: &[f32], grid: Grid) -> Modes<f32> {
    let contrast: Vec<_> = density.par_iter().with_min_len(1 << 14).map(|density| density - 1.0).collect();
    Fft3::new(grid.side).forward_real(&contrast)
}

impl<'a> Scorer<'a> {
    pub(crate) fn new(density: &'a [f32], grid: Grid) -> Self {
        let modes = contrast_modes(density, grid);
        Self { density, grid, spectrum: shells(&modes, grid).0, negated_modes: modes.scaled(|_| -1.0) }
    }

    /// Yields each shell of an estimate with these `modes`, the true shell, and their cross power.
    fn compare(&self, modes: Modes<f32>) -> impl Iterator<Item = (Shell, &Shell, f64)> {
        let spectrum = shells(&modes, self.grid).0;
        let differences = shells(&modes.plus(&self.negated_modes), self.grid).0;
        izip!(spectrum, &self.spectrum, differences).map(|(estimate, truth, difference)| {
            (estimate, truth, (estimate.power + truth.power - difference.power) / 2.0)
        })
    }

    pub(crate) fn score(&self, density: &[f32]) -> Scores {
        let [squared_contrast, mass, by_class @ ..] = sum_cells::<8>(self.grid, |cell| {
            let class = DENSITY_CLASSES.iter().filter(|&&least| self.density[cell] > least).count();
            let [density, truth] = [density[cell], self.density[cell]].map(f64::from);
            let mut terms = [(truth - 1.0).powi(2), density, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0];
            terms[2 + class] = (density - truth).powi(2);
            terms[5 + class] = truth * truth;
            terms
        });
        let (squared_errors, squares) = by_class.split_at(3);
        let peak = self.spectrum.iter().map(|shell| shell.power).fold(0.0, f64::max);
        let score = |(estimate, truth, cross): (Shell, &Shell, f64)| ShellScore {
            k: truth.k,
            power_ratio: estimate.power / truth.power,
            correlation: cross / (estimate.power * truth.power).sqrt(),
        };
        let compared = self.compare(contrast_modes(density, self.grid));
        let shells: Vec<_> = compared.filter(|(_, truth, _)| truth.power > 1e-6 * peak).map(score).collect();
        Scores {
            density_error: (squared_errors.iter().sum::<f64>() / squared_contrast).sqrt(),
            errors_by_density: std::array::from_fn(|i| {
                (squares[i] > 0.0).then(|| (squared_errors[i] / squares[i]).sqrt())
            }),
            power_error: shells.iter().map(|shell| (shell.power_ratio - 1.0).abs()).sum::<f64>() / shells.len() as f64,
            mass_error: (mass / self.grid.cells() as f64 - 1.0).abs(),
            shells,
        }
    }

    /// Multiplies each shell of `density` by P_cross/P, which no other factor betters. The corners of the cube take the
    /// last shell's factor. The filter is fitted to the truth, so it bounds what any isotropic linear filter can do.
    pub(crate) fn best_filtered(&self, density: &[f32]) -> Vec<f32> {
        let modes = contrast_modes(density, self.grid);
        let gain = |(estimate, _, cross): (Shell, &Shell, f64)| {
            if estimate.power > 0.0 { cross / estimate.power } else { 0.0 }
        };
        let gains: Vec<_> = self.compare(modes.clone()).map(gain).collect();
        let shell = |mode| (((Modes::<f32>::square(mode) as f64).sqrt() + 0.5) as usize).clamp(1, gains.len()) - 1;
        let mut filtered = Fft3::new(self.grid.side).inverse_real(modes.scaled(|mode| gains[shell(mode)]));
        filtered.par_iter_mut().for_each(|contrast| *contrast += 1.0);
        filtered
    }
}

/// ‖ψ·exp(iφ) − ψ_true‖ / ‖ψ_true‖, at the best global phase φ.
pub(crate) fn psi_error(psi: &[Complex<f32>], truth: &[Complex<f32>], grid: Grid) -> f64 {
    let [mass, true_mass, re, im] = sum_cells(grid, |cell| {
        let [psi, truth] = [psi[cell], truth[cell]].map(widen);
        let overlap = psi.conj() * truth;
        [psi.norm_sqr(), truth.norm_sqr(), overlap.re, overlap.im]
    });
    ((mass + true_mass - 2.0 * re.hypot(im)).abs() / true_mass).sqrt()
}

/// A histogram of the density from 10⁻⁴ to 10⁴, in bins a tenth of a decade wide. Each entry is a bin's middle and its
/// share of the cells. The end bins take what lies beyond, and empty bins are left out.
pub(crate) fn density_pdf(density: &[f32]) -> Vec<(f64, f64)> {
    const BINS: usize = 80;
    let count = |part: &[f32]| {
        let mut counts = [0; BINS];
        part.iter().for_each(|value| counts[((10.0 * value.log10() + 40.0) as usize).min(BINS - 1)] += 1);
        counts
    };
    let add = |a: [usize; BINS], b: [usize; BINS]| std::array::from_fn(|bin| a[bin] + b[bin]);
    let counts = density.par_chunks(1 << 16).map(count).reduce(|| [0; BINS], add);
    let bin = |(bin, count)| (10f64.powf((bin as f64 - 39.5) / 10.0), count as f64 / density.len() as f64);
    counts.into_iter().enumerate().filter(|&(_, count)| count > 0).map(bin).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::field::testing::noise;

    #[test]
    fn the_best_filter_undoes_one_that_is_constant_in_each_shell() {
        let grid = Grid::new(16, 1.0);
        let truth: Vec<_> = noise::<f32>(grid.cells(), 0).iter().map(|z| 1.0 + z.re).collect();
        let damping = |mode| if Modes::<f32>::square(mode) > 12 { 0.2 } else { 1.0 };
        let damped = Fft3::new(grid.side).inverse_real(contrast_modes(&truth, grid).scaled(damping));
        let damped: Vec<_> = damped.iter().map(|contrast| 1.0 + contrast).collect();
        let scorer = Scorer::new(&truth, grid);
        assert!(scorer.score(&damped).density_error > 0.7);
        assert!(scorer.score(&scorer.best_filtered(&damped)).density_error < 1e-4);
    }
}
