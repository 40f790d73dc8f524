//! Checks that the fields that a user gives are what they are said to be, since a model makes a prediction from any
//! input.

use itertools::izip;

use super::interpolation::Interpolation;
use crate::analysis::contrast;
use crate::analysis::linear::linear_phase;
use crate::augment::{DownsampleMethod, Downsampling};
use crate::cosmology::Cosmology;
use crate::field::{Complex, Fft3, Grid, Modes, Nyquist, Snapshot, signed_wavenumber, sum_cells, widen};

/// The longest modes, whose |k|² in fundamentals is at most this, are the least aliased.
const LONG_MODE_MAX_K_SQUARED: usize = 4;
/// Added to each variance, since a uniform field has none to compare with.
const MIN_VARIANCE: f64 = 1e-10;
/// The factors by which V is tested for being too large, if it was downsampled by averaging or truncation.
const TRIAL_FACTORS: [f64; 4] = [0.87, 0.94, 1.06, 1.15];

/// How a coarse V fails to be the potential of its ψ.
pub(crate) enum Mismatch {
    Shape,
    /// V is too large by about this factor.
    Factor(f64),
}

/// Rebuilds the fine ψ from `coarse` with [`Interpolation::Prior`], which takes δ from V, and downsamples it again.
pub(crate) fn rebuilt_psi(coarse: &Snapshot, downsampling: Downsampling, cosmology: &Cosmology) -> Vec<Complex<f32>> {
    downsampling.apply_to(Interpolation::Prior.interpolate(coarse, downsampling, cosmology).psi())
}

/// Returns how V of `coarse` fails to match its ψ, if it does. `implied` is the [`rebuilt_psi`] of `coarse`.
pub(crate) fn potential_mismatch(
    coarse: &Snapshot,
    implied: &[Complex<f32>],
    downsampling: Downsampling,
    cosmology: &Cosmology,
) -> Option<Mismatch> {
    let observed = contrast_modes(coarse.psi(), coarse.grid);
    let implied = contrast_modes(implied, coarse.grid);
    let difference = |other: &Modes<f32>, factor: f64| Power::of(&observed.clone().scaled(|_| -factor).plus(other));
    let signal = Power::of(&observed);
    let misfit = |other: &Modes<f32>| (difference(other, 1.0).all / (signal.all + MIN_VARIANCE)).sqrt();
    if misfit(&implied) > 0.5 {
        return Some(Mismatch::Shape);
    }
    if downsampling.method == DownsampleMethod::Sample {
        // The factor is the regression slope of the implied contrast on the observed one, on the largest scales.
        // Aliases are spread over all modes alike.
        let long = signal.long + MIN_VARIANCE;
        let factor = (Power::of(&implied).long + MIN_VARIANCE + long - difference(&implied, 1.0).long) / (2.0 * long);
        let noise = (difference(&implied, factor).all * signal.share_long / long).sqrt();
        return ((factor - 1.0).abs() > 0.003 + 4.0 * noise).then_some(Mismatch::Factor(factor));
    }
    // After averaging or truncation, most of ψ's contrast is mass that the flow has cancelled. So test whether a
    // rescaled V explains it far better.
    let to_beat = (misfit(&implied) - 0.01) / 2.5;
    let trial = |factor: f64| {
        let potential = coarse.potential().iter().map(|v| v / factor as f32).collect();
        let psi = rebuilt_psi(
            &Snapshot::wave(coarse.grid, coarse.time, coarse.psi().to_vec(), potential),
            downsampling,
            cosmology,
        );
        (misfit(&contrast_modes(&psi, coarse.grid)), factor)
    };
    let trials = TRIAL_FACTORS.into_iter().filter(|_| to_beat > 0.0).map(trial);
    trials.min_by(|a, b| a.0.total_cmp(&b.0)).filter(|best| best.0 < to_beat).map(|best| Mismatch::Factor(best.1))
}

/// The modes of |ψ|² divided by its mean, without the constant mode and the Nyquist modes.
fn contrast_modes(psi: &[Complex<f32>], grid: Grid) -> Modes<f32> {
    let delta = contrast(psi).0;
    let mean = 1.0 + delta.iter().map(|&delta| f64::from(delta)).sum::<f64>() / delta.len() as f64;
    let modes = Fft3::new(grid.side).forward_real(&delta).resized(grid.side, Nyquist::Drop);
    modes.scaled(|mode| if mode == [0; 3] { 0.0 } else { 1.0 / mean })
}

/// Σ|δ̂|² over the long modes and over all, and the long modes' share of their number.
struct Power {
    long: f64,
    all: f64,
    share_long: f64,
}

impl Power {
    fn of(modes: &Modes<f32>) -> Self {
        let side = modes.side();
        let sums = modes.histogram(2, |sums, kx, kz, weight, row| {
            for (y, &z) in row.iter().enumerate() {
                let [count, power] = &mut sums
                    [usize::from(Modes::<f32>::square([kx, signed_wavenumber(y, side), kz]) > LONG_MODE_MAX_K_SQUARED)];
                *count += weight;
                *power += weight * widen(z).norm_sqr();
            }
        });
        Self { long: sums[0][1], all: sums[0][1] + sums[1][1], share_long: sums[0][0] / side.pow(3) as f64 }
    }
}

/// The scale factor at which a field's flow would be the growing mode of its density. For a given δ, that flow goes as
/// √a. The result is NaN for a uniform field.
pub(crate) fn apparent_scale_factor(snapshot: &Snapshot, cosmology: &Cosmology) -> f64 {
    let Snapshot { grid, time: a, .. } = snapshot;
    let psi = snapshot.psi();
    let mut fft = Fft3::new(grid.side);
    let modes = linear_phase(fft.forward_real(&contrast(psi).0), *grid, cosmology, *a);
    let expected = fft.inverse_real(modes);
    let [product, square] = sum_cells(*grid, |cell| {
        let next = [0, 1, 2].map(|axis| grid.neighbour(cell, axis));
        let phase_steps = next.map(|next| f64::from((psi[next] * psi[cell].conj()).arg()));
        let expected = next.map(|next| f64::from(expected[next] - expected[cell]));
        [izip!(phase_steps, expected).map(|(a, b)| a * b).sum(), expected.iter().map(|step| step * step).sum()]
    });
    a * (product / square).powi(2).copysign(product)
}
