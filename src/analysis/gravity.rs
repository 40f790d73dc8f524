//! What follows from the density: its power spectrum, its potential and their energy.

use rayon::prelude::*;

use crate::cosmology::Cosmology;
use crate::field::{Complex, Fft3, Grid, Modes, Real, signed, simd, sum_cells, widen};

/// P(k) = L³⟨|δ̂|²⟩ in a shell one fundamental wide, centred on a multiple of it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Shell {
    /// The mean wavenumber of the shell's modes, in h/Mpc.
    pub k: f64,
    pub power: f64,
    pub modes: u64,
}

pub struct Gravity {
    pub mean_contrast: f64,
    pub max_density: f64,
    /// W = ⟨V|ψ|²⟩/2.
    pub energy: f64,
    pub spectrum: Vec<Shell>,
}

/// δ = |ψ|² − 1, and its largest value.
pub fn contrast<T: Real>(psi: &[Complex<T>]) -> (Vec<T>, f64) {
    const PART: usize = 1 << 14;
    let mut delta = bytemuck::zeroed_vec(psi.len());
    let parts = psi.par_chunks(PART).zip(delta.par_chunks_mut(PART));
    let largest = parts.map(|(psi, delta)| simd::contrast(psi, delta)).reduce(|| -1.0, f64::max);
    (delta, largest)
}

/// The power spectrum of a real field, and Σ|δ̂|²/k² with k in fundamentals.
pub(super) fn shells<T: Real>(modes: &Modes<T>, grid: Grid) -> (Vec<Shell>, f64) {
    // Shells end below Nyquist; one more bin takes the corners, which still count towards W.
    let n = grid.n;
    let corners = grid.n / 2;
    let bins = modes.histogram(corners + 1, |bins, kx, kz, weight, row| {
        for (y, &z) in row.iter().enumerate() {
            let square = (kx * kx + kz * kz + signed(y, n).pow(2)) as f64;
            let k = square.sqrt();
            let power = weight * widen(z).norm_sqr();
            let bin = &mut bins[((k + 0.5) as usize).min(corners)];
            *bin = [bin[0] + weight, bin[1] + weight * k, bin[2] + power, bin[3] + power / square];
        }
    });
    let shell = |&[modes, k, power, _]: &[f64; 4]| Shell {
        k: k / modes * grid.fundamental(),
        power: power / modes * grid.box_size.powi(3),
        modes: modes as u64,
    };
    (bins[1..corners].iter().map(shell).collect(), bins[1..].iter().map(|bin| bin[3]).sum())
}

impl Gravity {
    /// The measurements, and the modes of δ.
    pub fn of<T: Real>(psi: &[Complex<T>], grid: Grid, cosmology: &Cosmology) -> (Self, Modes<T>) {
        let (delta, largest) = contrast(psi);
        let mean_contrast = sum_cells(grid, |cell| [delta[cell].wide()])[0] / grid.cells() as f64;
        let modes = Fft3::new(grid.n).forward_real(&delta);
        let (spectrum, binding) = shells(&modes, grid);
        let gravity = Self {
            mean_contrast,
            max_density: 1.0 + largest,
            energy: -0.5 * cosmology.poisson() * binding / grid.fundamental().powi(2),
            spectrum,
        };
        (gravity, modes)
    }

    /// The measurements, and V.
    pub fn with_potential<T: Real>(psi: &[Complex<T>], grid: Grid, cosmology: &Cosmology) -> (Self, Vec<T>) {
        let (gravity, modes) = Self::of(psi, grid, cosmology);
        (gravity, Fft3::new(grid.n).inverse_real(modes.inverse_laplacian(grid, cosmology.poisson())))
    }
}
