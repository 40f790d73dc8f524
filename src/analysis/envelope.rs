//! Interpolating a coarse snapshot, with and without physics.
//!
//! Bulk flows wind the phase of ψ, and linear theory ties that phase to V. So the envelope
//! E = ψ·exp(iβV) is smooth where ψ is not, and a coarse grid holds it.

use rayon::prelude::*;

use crate::cosmology::Cosmology;
use crate::field::{
    Complex, Fft3, Grid, Modes, Nyquist, Real, Snapshot, complex, resample, resample_real, simd, widen,
};

/// A way to bring point samples to a finer grid without training.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Baseline {
    Trilinear,
    Fourier,
    /// Fourier interpolation of E and V.
    Carrier,
    /// The carrier's phase, with δ from ∇²V, which aliases less.
    Poisson,
}

impl Baseline {
    pub const ALL: [Self; 4] = [Self::Trilinear, Self::Fourier, Self::Carrier, Self::Poisson];

    pub fn name(self) -> &'static str {
        match self {
            Self::Trilinear => "trilinear",
            Self::Fourier => "fourier",
            Self::Carrier => "carrier",
            Self::Poisson => "poisson",
        }
    }

    pub fn interpolate<T: Real>(self, coarse: &Snapshot<T>, n: usize, cosmology: &Cosmology) -> Vec<Complex<T>> {
        match self {
            Self::Trilinear => trilinear(coarse, n),
            Self::Fourier => resample(&coarse.psi, coarse.grid.n, n, Nyquist::Drop),
            Self::Carrier => carrier(coarse, n, cosmology),
            Self::Poisson => Prior::new(coarse, n, cosmology).into_psi(),
        }
    }
}

/// E = ψ·exp(iβV).
pub fn envelope<T: Real>(snapshot: &Snapshot<T>, cosmology: &Cosmology) -> Vec<Complex<T>> {
    let mut envelope = snapshot.psi.clone();
    simd::rotate(&mut envelope, &snapshot.potential, cosmology.carrier(snapshot.a));
    envelope
}

fn carrier<T: Real>(coarse: &Snapshot<T>, n: usize, cosmology: &Cosmology) -> Vec<Complex<T>> {
    let mut psi = resample(&envelope(coarse, cosmology), coarse.grid.n, n, Nyquist::Drop);
    simd::rotate(&mut psi, &resample_real(&coarse.potential, coarse.grid.n, n), -cosmology.carrier(coarse.a));
    psi
}

/// Periodic, with coarse node `i` on fine node `i·factor`.
fn trilinear<T: Real>(coarse: &Snapshot<T>, n: usize) -> Vec<Complex<T>> {
    let (fine, side) = (coarse.grid.with_side(n), coarse.grid.n);
    let factor = n / side;
    let value = |cell| {
        let ends = fine.node(cell).map(|i| {
            let along = (i % factor) as f64 / factor as f64;
            [(i / factor, 1.0 - along), ((i / factor + 1) % side, along)]
        });
        let corners = itertools::iproduct!(ends[0], ends[1], ends[2]);
        complex(corners.map(|(x, y, z)| widen(coarse.psi[coarse.grid.cell([x.0, y.0, z.0])]) * (x.1 * y.1 * z.1)).sum())
    };
    (0..fine.cells()).into_par_iter().map(value).collect()
}

/// The `poisson` baseline in its two parts, which the envelope networks correct.
pub struct Prior<T> {
    pub contrast: Vec<T>,
    /// Has the phase of ψ; its modulus is not used.
    pub phase: Vec<Complex<T>>,
}

impl<T: Real> Prior<T> {
    pub fn new(coarse: &Snapshot<T>, n: usize, cosmology: &Cosmology) -> Self {
        let contrast = implied_contrast(&coarse.potential, coarse.grid, cosmology).resized(n, Nyquist::Drop);
        Self { contrast: Fft3::new(n).inverse_real(contrast), phase: carrier(coarse, n, cosmology) }
    }

    pub fn into_psi(mut self) -> Vec<Complex<T>> {
        self.phase.par_iter_mut().zip(&self.contrast).for_each(|(z, delta)| {
            let (density, norm) = ((1.0 + delta.wide()).max(0.0), widen(*z).norm_sqr());
            *z = complex(if norm > 0.0 { widen(*z) * (density / norm).sqrt() } else { density.sqrt().into() });
        });
        self.phase
    }
}

/// The modes of the δ that Poisson's equation gives for `potential`.
pub fn implied_contrast<T: Real>(potential: &[T], grid: Grid, cosmology: &Cosmology) -> Modes<T> {
    let scale = -grid.fundamental().powi(2) / cosmology.poisson();
    Fft3::new(grid.n).forward_real(potential).scaled(|mode| scale * Modes::<T>::square(mode) as f64)
}
