//! Interpolating a coarse snapshot, with and without physics.
//!
//! Bulk flows wind the phase of ψ, and linear theory ties that phase to V. So the envelope
//! E = ψ·exp(iβV) is smooth where ψ is not, and a coarse grid holds it.

use std::borrow::Cow;

use itertools::izip;
use rayon::prelude::*;

use super::phase::{expected, unwrapped};
use super::{Gravity, normalise};
use crate::cosmology::Cosmology;
use crate::field::{
    Coarsening, Complex, Downsample, Fft3, Grid, Modes, Nyquist, Snapshot, resample, resample_real, simd, trilinear,
};

type Wave = Vec<Complex<f32>>;

/// A way to undo a downsampling without training.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Baseline {
    Trilinear,
    Fourier,
    /// Fourier interpolation of E and V.
    Carrier,
    /// The carrier's phase, with δ from ∇²V, which aliases less and survives averaging.
    Poisson,
    /// That δ, with the unwrapped phase interpolated in place of E. The envelope network starts from it.
    Prior,
}

impl Baseline {
    pub const ALL: [Self; 5] = [Self::Trilinear, Self::Fourier, Self::Carrier, Self::Poisson, Self::Prior];

    pub fn name(self) -> &'static str {
        match self {
            Self::Trilinear => "trilinear",
            Self::Fourier => "fourier",
            Self::Carrier => "carrier",
            Self::Poisson => "poisson",
            Self::Prior => "prior",
        }
    }

    pub fn interpolate(self, coarse: &Snapshot<f32>, how: Coarsening, cosmology: &Cosmology) -> Snapshot<f32> {
        let side = how.coarse;
        let n = how.fine;
        let unshift = |k: i64| how.shift(-k);
        let linear = |values: &[f32]| trilinear(values, side, n, |i| (i as f64 - how.offset()) / how.factor() as f64);
        let fourier = |field: &[Complex<f32>]| {
            Fft3::new(n).inverse(Fft3::new(side).forward(field).filtered(unshift).resized(n, Nyquist::Drop))
        };
        let potential = || {
            let modes = Fft3::new(side).forward_real(&coarse.potential).filtered(unshift);
            Fft3::new(n).inverse_real(modes.resized(n, Nyquist::Drop))
        };
        let carry = |mut psi: Wave, potential: Vec<f32>| {
            simd::rotate(&mut psi, &potential, -cosmology.carrier(coarse.a));
            (psi, potential)
        };
        let grid = coarse.grid.with_side(n);
        let (psi, potential) = match self {
            Self::Trilinear => {
                (bytemuck::cast_vec(linear(bytemuck::cast_slice(&coarse.psi))), linear(&coarse.potential))
            }
            Self::Fourier => (fourier(&coarse.psi), potential()),
            Self::Carrier => carry(fourier(&envelope(coarse, cosmology)), potential()),
            Self::Poisson => {
                let samples = point_samples(coarse, how, cosmology);
                let mut envelope = resample(&envelope(&samples, cosmology), side, n, Nyquist::Drop);
                let contrast = fine_contrast(&samples, n, cosmology);
                envelope.par_iter_mut().zip(contrast).for_each(|(z, delta)| *z = unit(*z) * amplitude(delta));
                carry(envelope, resample_real(&samples.potential, side, n))
            }
            Self::Prior => {
                let samples = point_samples(coarse, how, cosmology);
                let phase = resample_real(&unwrapped(&samples, cosmology), side, n);
                let mut psi = wave(&fine_contrast(&samples, n, cosmology), &phase);
                normalise(&mut psi, grid);
                let potential = Gravity::with_potential(&psi, grid, cosmology).1;
                (psi, potential)
            }
        };
        Snapshot { grid, a: coarse.a, psi, potential }
    }
}

/// E = ψ·exp(iβV).
fn envelope(snapshot: &Snapshot<f32>, cosmology: &Cosmology) -> Wave {
    let mut envelope = snapshot.psi.clone();
    simd::rotate(&mut envelope, &snapshot.potential, cosmology.carrier(snapshot.a));
    envelope
}

/// δ on a grid of side `n`, from ∇²V of point samples.
pub fn fine_contrast(samples: &Snapshot<f32>, n: usize, cosmology: &Cosmology) -> Vec<f32> {
    Fft3::new(n).inverse_real(implied_contrast(&samples.potential, samples.grid, cosmology).resized(n, Nyquist::Drop))
}

/// ψ = √(1 + δ)·exp(iθ).
pub(super) fn wave(contrast: &[f32], phase: &[f32]) -> Wave {
    let mut psi: Wave = contrast.par_iter().with_min_len(1 << 14).map(|&delta| amplitude(delta).into()).collect();
    simd::rotate(&mut psi, phase, 1.0);
    psi
}

/// |ψ| for a contrast that may have been estimated below −1.
fn amplitude(contrast: f32) -> f32 {
    (1.0 + contrast).max(0.0).sqrt()
}

fn unit(z: Complex<f32>) -> Complex<f32> {
    if z.norm_sqr() > 0.0 { z / z.norm_sqr().sqrt() } else { Complex::ONE }
}

/// The modes of the δ that Poisson's equation gives for `potential`.
pub fn implied_contrast(potential: &[f32], grid: Grid, cosmology: &Cosmology) -> Modes<f32> {
    let scale = -grid.fundamental().powi(2) / cosmology.poisson();
    Fft3::new(grid.n).forward_real(potential).scaled(|mode| scale * Modes::<f32>::square(mode) as f64)
}

/// An estimate of ψ and V at the coarse nodes themselves.
///
/// V is smooth, so the window divides out of it, and gives |ψ|. Averaging cancels much of ψ, but
/// cancels a guess with the right V alike, so what is left between the two corrects the guess's phase.
pub fn point_samples<'a>(coarse: &'a Snapshot<f32>, how: Coarsening, cosmology: &Cosmology) -> Cow<'a, Snapshot<f32>> {
    /// Where less of the density than this survives, the phase is mostly left as it was.
    const FLOOR: f32 = 0.01;
    if how.method == Downsample::Sample {
        return Cow::Borrowed(coarse);
    }
    let &Snapshot { grid, a, .. } = coarse;
    let mut fft = Fft3::new(how.coarse);
    let modes = fft.forward_real(&coarse.potential).filtered(|k| how.window(k).inv());
    let potential = fft.inverse_real(modes.resized(grid.n, Nyquist::Drop));
    let mut samples = Snapshot { grid, a, psi: Vec::new(), potential };
    let [contrast, fine] = [grid.n, how.fine].map(|n| fine_contrast(&samples, n, cosmology));
    let mut phase =
        expected(&contrast.iter().map(|delta| (1.0 + delta).max(0.0)).collect::<Vec<_>>(), &samples, cosmology);
    // The first round is smoothed, so that it also gives a phase where nothing survives.
    for (width, floor) in [(0.2 * grid.n as f64, 0.0), (f64::INFINITY, FLOOR), (f64::INFINITY, FLOOR)] {
        let guess = how.apply_to(&wave(&fine, &resample_real(&phase, grid.n, how.fine)));
        let overlaps = izip!(&coarse.psi, guess).map(|(z, guess)| z * guess.conj());
        let turns: Wave = overlaps.map(|z| if floor > 0.0 { unit(z + floor) } else { z }).collect();
        let at_nodes = fft.forward(&turns).filtered(|k| how.shift(-k) * (-(k as f64 / width).powi(2)).exp());
        let turns = fft.inverse(at_nodes.resized(grid.n, Nyquist::Drop));
        // Relative to their mean, so that no turn wraps.
        let global = turns.iter().sum::<Complex<f32>>().arg();
        izip!(&mut phase, turns).for_each(|(phase, turn)| *phase += global + (turn * Complex::cis(-global)).arg());
    }
    // A trace of density keeps the phase in voids.
    samples.psi = wave(&contrast.iter().map(|delta| delta.max(1e-6 - 1.0)).collect::<Vec<_>>(), &phase);
    Cow::Owned(samples)
}
