//! Interpolates a coarse snapshot to a fine grid, with and without physics.
//!
//! Bulk flows wind the phase of ψ, and linear theory ties that phase to V. So the envelope
//! E = ψ·exp(iβV) is smooth where ψ is not, and a coarse grid holds it.

use std::borrow::Cow;

use itertools::izip;
use rayon::prelude::*;

use crate::analysis::phase::{amplitude, phase_from_density, polar_wave, unwrapped_phase};
use crate::analysis::{DensityStatistics, normalise};
use crate::augment::{DownsampleMethod, Downsampling};
use crate::cosmology::{Clock, Cosmology};
use crate::field::{Complex, Fft3, Grid, Modes, Nyquist, Snapshot, resample, resample_real, simd, trilinear};

type Wavefunction = Vec<Complex<f32>>;

/// A way to undo a downsampling without training.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Interpolation {
    Trilinear,
    Fourier,
    /// Fourier interpolation of E and V.
    Carrier,
    /// The phase of [`Self::Carrier`], with δ from ∇²V, which aliases less and survives averaging.
    Poisson,
    /// The δ of [`Self::Poisson`], with the unwrapped phase interpolated in place of E. The envelope network starts
    /// from this.
    Prior,
}

impl Interpolation {
    pub(crate) const ALL: [Self; 5] = [Self::Trilinear, Self::Fourier, Self::Carrier, Self::Poisson, Self::Prior];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Trilinear => "trilinear",
            Self::Fourier => "fourier",
            Self::Carrier => "carrier",
            Self::Poisson => "poisson",
            Self::Prior => "prior",
        }
    }

    pub(crate) fn interpolate(self, coarse: &Snapshot, downsampling: Downsampling, cosmology: &Cosmology) -> Snapshot {
        let side = downsampling.coarse;
        let fine_side = downsampling.fine;
        let unshift = |k: i64| downsampling.shift(-k);
        let linear = |values: &[f32]| {
            trilinear(values, side, fine_side, |i| (i as f64 - downsampling.offset()) / downsampling.factor() as f64)
        };
        let fourier = |field: &[Complex<f32>]| {
            Fft3::new(fine_side)
                .inverse(Fft3::new(side).forward(field).filtered(unshift).resized(fine_side, Nyquist::Drop))
        };
        let potential = || {
            let modes = Fft3::new(side).forward_real(coarse.potential()).filtered(unshift);
            Fft3::new(fine_side).inverse_real(modes.resized(fine_side, Nyquist::Drop))
        };
        let restore_carrier = |mut psi: Wavefunction, potential: Vec<f32>| {
            simd::rotate_phase(&mut psi, &potential, -cosmology.phase_per_potential(coarse.time));
            (psi, potential)
        };
        let grid = coarse.grid.with_side(fine_side);
        let (psi, potential) = match self {
            Self::Trilinear => {
                (bytemuck::cast_vec(linear(bytemuck::cast_slice(coarse.psi()))), linear(coarse.potential()))
            }
            Self::Fourier => (fourier(coarse.psi()), potential()),
            Self::Carrier => restore_carrier(fourier(&envelope(coarse, cosmology)), potential()),
            Self::Poisson => {
                let samples = point_samples(coarse, downsampling, cosmology);
                let mut envelope = resample(&envelope(&samples, cosmology), side, fine_side, Nyquist::Drop);
                let contrast = fine_contrast(&samples, fine_side, cosmology);
                envelope.par_iter_mut().zip(contrast).for_each(|(z, delta)| *z = unit_phasor(*z) * amplitude(delta));
                restore_carrier(envelope, resample_real(samples.potential(), side, fine_side))
            }
            Self::Prior => {
                let samples = point_samples(coarse, downsampling, cosmology);
                let phase = resample_real(&unwrapped_phase(&samples, cosmology), side, fine_side);
                let mut psi = polar_wave(&fine_contrast(&samples, fine_side, cosmology), &phase);
                normalise(&mut psi, grid);
                let potential = DensityStatistics::with_potential(&psi, grid, cosmology).1;
                (psi, potential)
            }
        };
        Snapshot::wave(grid, coarse.time, psi, potential)
    }
}

/// E = ψ·exp(iβV).
fn envelope(snapshot: &Snapshot, cosmology: &Cosmology) -> Wavefunction {
    let mut envelope = snapshot.psi().to_vec();
    simd::rotate_phase(&mut envelope, snapshot.potential(), cosmology.phase_per_potential(snapshot.time));
    envelope
}

/// Returns δ on a grid of this `side`, from ∇²V of the point `samples`.
pub(crate) fn fine_contrast(samples: &Snapshot, side: usize, cosmology: &Cosmology) -> Vec<f32> {
    Fft3::new(side)
        .inverse_real(implied_contrast(samples.potential(), samples.grid, cosmology).resized(side, Nyquist::Drop))
}

fn unit_phasor(z: Complex<f32>) -> Complex<f32> {
    if z.norm_sqr() > 0.0 { z / z.norm_sqr().sqrt() } else { Complex::ONE }
}

/// The modes of the δ that Poisson's equation gives for `potential`.
pub(crate) fn implied_contrast(potential: &[f32], grid: Grid, cosmology: &Cosmology) -> Modes<f32> {
    let scale = -grid.fundamental().powi(2) / cosmology.poisson_coefficient();
    Fft3::new(grid.side).forward_real(potential).scaled(|mode| scale * Modes::<f32>::square(mode) as f64)
}

/// Estimates ψ and V at the coarse nodes themselves, undoing any averaging or truncation.
///
/// V is smooth, so the downsampling's window can be divided out of it, and Poisson's equation then gives |ψ|. Averaging
/// cancels much of ψ, but it does the same to a guess that has the right V. So the phase difference between the coarse
/// ψ and the downsampled guess corrects the guess's phase.
pub(crate) fn point_samples<'a>(
    coarse: &'a Snapshot,
    downsampling: Downsampling,
    cosmology: &Cosmology,
) -> Cow<'a, Snapshot> {
    /// Where less of the density than this survives, the phase is mostly left as it was.
    const FLOOR: f32 = 0.01;
    if downsampling.method == DownsampleMethod::Sample {
        return Cow::Borrowed(coarse);
    }
    let grid = coarse.grid;
    let mut fft = Fft3::new(downsampling.coarse);
    let modes = fft.forward_real(coarse.potential()).filtered(|k| downsampling.window(k).inv());
    let potential = fft.inverse_real(modes.resized(grid.side, Nyquist::Drop));
    let samples = Snapshot::wave(grid, coarse.time, Vec::new(), potential);
    let [contrast, fine_delta] = [grid.side, downsampling.fine].map(|side| fine_contrast(&samples, side, cosmology));
    let mut phase = phase_from_density(
        &contrast.iter().map(|delta| (1.0 + delta).max(0.0)).collect::<Vec<_>>(),
        &samples,
        cosmology,
    );
    // The first round is smoothed, so that it also gives a phase where nothing survives.
    for (width, floor) in [(0.2 * grid.side as f64, 0.0), (f64::INFINITY, FLOOR), (f64::INFINITY, FLOOR)] {
        let guess =
            downsampling.apply_to(&polar_wave(&fine_delta, &resample_real(&phase, grid.side, downsampling.fine)));
        let overlaps = izip!(coarse.psi(), guess).map(|(z, guess)| z * guess.conj());
        let corrections: Wavefunction =
            overlaps.map(|z| if floor > 0.0 { unit_phasor(z + floor) } else { z }).collect();
        let at_nodes =
            fft.forward(&corrections).filtered(|k| downsampling.shift(-k) * (-(k as f64 / width).powi(2)).exp());
        let corrections = fft.inverse(at_nodes.resized(grid.side, Nyquist::Drop));
        // The corrections are taken relative to their mean phase, so that none wraps around.
        let mean_phase = corrections.iter().sum::<Complex<f32>>().arg();
        izip!(&mut phase, corrections)
            .for_each(|(phase, correction)| *phase += mean_phase + (correction * Complex::cis(-mean_phase)).arg());
    }
    // A trace of density keeps the phase in voids.
    let psi = polar_wave(&contrast.iter().map(|delta| delta.max(1e-6 - 1.0)).collect::<Vec<_>>(), &phase);
    Cow::Owned(Snapshot::wave(grid, coarse.time, psi, samples.potential().to_vec()))
}
