//! Measures the density: its power spectrum, its potential, and its potential energy.

use rayon::prelude::*;

use crate::cosmology::Clock;
use crate::field::{Complex, Fft3, Grid, Modes, Real, Snapshot, signed_wavenumber, simd, sum_cells, widen};

/// P(k) = L³⟨|δ̂|²⟩ in a shell one fundamental wide, centred on a multiple of it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Shell {
    /// The mean wavenumber of the shell's modes, in h/Mpc.
    pub k: f64,
    pub power: f64,
    pub modes: u64,
}

pub(crate) struct DensityStatistics {
    pub mean_contrast: f64,
    pub max_density: f64,
    /// The potential energy W = ⟨V|ψ|²⟩/2.
    pub energy: f64,
    pub spectrum: Vec<Shell>,
}

/// Returns δ = |ψ|² − 1, and its largest value.
pub(crate) fn contrast<T: Real>(psi: &[Complex<T>]) -> (Vec<T>, f64) {
    const CHUNK: usize = 1 << 14;
    let mut delta = bytemuck::zeroed_vec(psi.len());
    let parts = psi.par_chunks(CHUNK).zip(delta.par_chunks_mut(CHUNK));
    let largest = parts.map(|(psi, delta)| simd::contrast(psi, delta)).reduce(|| -1.0, f64::max);
    (delta, largest)
}

/// Returns the power spectrum of a real field, and Σ|δ̂|²/k² with k in fundamentals.
pub(crate) fn shells<T: Real>(modes: &Modes<T>, grid: Grid) -> (Vec<Shell>, f64) {
    // The shells end below Nyquist. One more bin takes the corners of the cube, which still count towards W. Each bin
    // sums the number of modes, k, |δ̂|² and |δ̂|²/k².
    let side = grid.side;
    let corner_bin = grid.side / 2;
    let bins = modes.histogram(corner_bin + 1, |bins, kx, kz, weight, row| {
        for (y, &z) in row.iter().enumerate() {
            let square = (kx * kx + kz * kz + signed_wavenumber(y, side).pow(2)) as f64;
            let k = square.sqrt();
            let power = weight * widen(z).norm_sqr();
            let bin = &mut bins[((k + 0.5) as usize).min(corner_bin)];
            *bin = [bin[0] + weight, bin[1] + weight * k, bin[2] + power, bin[3] + power / square];
        }
    });
    let shell = |&[modes, k, power, _]: &[f64; 4]| Shell {
        k: k / modes * grid.fundamental(),
        power: power / modes * grid.box_size.powi(3),
        modes: modes as u64,
    };
    (bins[1..corner_bin].iter().map(shell).collect(), bins[1..].iter().map(|bin| bin[3]).sum())
}

impl DensityStatistics {
    /// Measures the density of `psi`, and also returns the modes of δ.
    pub(crate) fn of<T: Real>(psi: &[Complex<T>], grid: Grid, clock: &dyn Clock) -> (Self, Modes<T>) {
        let (delta, largest) = contrast(psi);
        let modes = Fft3::new(grid.side).forward_real(&delta);
        (Self::of_modes(&delta, largest, &modes, grid, clock), modes)
    }

    /// Measures δ from its values, whose `largest` is known, and from its `modes` on `grid`.
    pub(crate) fn of_modes<T: Real>(
        delta: &[T],
        largest: f64,
        modes: &Modes<T>,
        grid: Grid,
        clock: &dyn Clock,
    ) -> Self {
        let sums: Vec<f64> =
            delta.par_chunks(1 << 14).map(|part| part.iter().map(|delta| delta.wide()).sum()).collect();
        let (spectrum, power_over_k2) = shells(modes, grid);
        Self {
            mean_contrast: sums.iter().sum::<f64>() / delta.len() as f64,
            max_density: 1.0 + largest,
            energy: -0.5 * clock.poisson_coefficient() * power_over_k2 / grid.fundamental().powi(2),
            spectrum,
        }
    }

    /// Measures the density of `psi`, and also returns the potential V.
    pub(crate) fn with_potential<T: Real>(psi: &[Complex<T>], grid: Grid, clock: &dyn Clock) -> (Self, Vec<T>) {
        let (statistics, modes) = Self::of(psi, grid, clock);
        (statistics, Fft3::new(grid.side).inverse_real(modes.inverse_laplacian(grid, clock.poisson_coefficient())))
    }
}

/// The minimum and the maximum of a field whose mean is zero.
pub(crate) fn range<T: Real>(values: &[T]) -> [f64; 2] {
    values.par_chunks(1 << 14).map(simd::range).reduce(|| [0.0; 2], |a, b| [a[0].min(b[0]), a[1].max(b[1])])
}

/// The variance ⟨δ²⟩ of the density contrast.
pub(crate) fn variance<T: Real>(psi: &[Complex<T>]) -> f64 {
    let parts: Vec<_> = psi.par_chunks(1 << 14).map(|part| simd::density_sums(part, part)[0]).collect();
    parts.iter().sum::<f64>() / psi.len() as f64
}

/// Solves for V, and returns the snapshot of ψ and V.
pub(crate) fn wave_snapshot<T: Real>(psi: Vec<Complex<T>>, grid: Grid, time: f64, clock: &dyn Clock) -> Snapshot {
    let potential = DensityStatistics::with_potential(&psi, grid, clock).1;
    Snapshot::wave(grid, time, psi, potential)
}

/// Rescales ψ so that ⟨|ψ|²⟩ = 1, and returns the mean that it had.
pub(crate) fn normalise<T: Real>(psi: &mut [Complex<T>], grid: Grid) -> f64 {
    let mean = sum_cells(grid, |cell| [widen(psi[cell]).norm_sqr()])[0] / grid.cells() as f64;
    let scale = mean.sqrt().recip();
    psi.par_iter_mut().for_each(|z| *z = crate::field::complex(widen(*z) * scale));
    mean
}
