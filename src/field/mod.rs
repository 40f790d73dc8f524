//! Fields on a periodic cube, and their Fourier transforms.
//!
//! A field is a flat slice indexed `[x, y, z]`, with node `i` at `i·Δx`. Its [`Modes`] are
//! `FFT / N³`, so that mode zero is the mean and the inverse transform is a plain sum.

mod coarsen;
mod device;
mod fft;
#[cfg(feature = "gpu")]
pub mod gpu;
mod grid;
mod linear;
mod modes;
mod plane;
mod real;
pub mod simd;
mod transpose;

pub use coarsen::{Coarsening, Downsample};
pub use device::{Device, Devices};
pub use fft::{Fft3, Sweep, Tally};
pub use grid::{Grid, is_edge, signed};
pub use linear::trilinear;
pub use modes::{Modes, Nyquist, resample, resample_real};
pub use num_complex::Complex;
pub use real::{Precision, Real, complex, widen};
pub use rustfft::FftDirection as Direction;

/// The wavefunction and its potential at one scale factor.
#[derive(Clone, Debug, PartialEq)]
pub struct Snapshot<T> {
    pub grid: Grid,
    pub a: f64,
    /// ψ, with ⟨|ψ|²⟩ = 1.
    pub psi: Vec<Complex<T>>,
    /// V in (km/s)², with mean zero.
    pub potential: Vec<T>,
}

impl<T> Snapshot<T> {
    /// The size of a snapshot on `grid`, in memory and on disk.
    pub fn bytes(grid: Grid) -> usize {
        3 * size_of::<T>() * grid.cells()
    }
}

/// Σ `term(i)` over the cells of `grid`, in parallel, and in an order that no thread count changes.
pub fn sum_cells<const N: usize>(grid: Grid, term: impl Fn(usize) -> [f64; N] + Sync) -> [f64; N] {
    use rayon::prelude::*;
    let add = |sum: [f64; N], term: [f64; N]| std::array::from_fn(|i| sum[i] + term[i]);
    let area = grid.n * grid.n;
    let plane = |x| (x * area..(x + 1) * area).map(&term).fold([0.0; N], add);
    let planes: Vec<_> = (0..grid.n).into_par_iter().map(plane).collect();
    planes.into_iter().fold([0.0; N], add)
}

#[cfg(test)]
pub(crate) mod testing {
    use super::*;
    use rand::RngExt;

    pub fn noise<T: Real>(len: usize, seed: u64) -> Vec<Complex<T>> {
        let mut random = crate::random::keyed(&[seed]);
        let mut draw = || T::of(random.random_range(-1.0..1.0));
        (0..len).map(|_| Complex::new(draw(), draw())).collect()
    }

    /// The largest distance between matching cells.
    pub fn distance<T: Real, U: Real>(a: &[Complex<T>], b: &[Complex<U>]) -> f64 {
        assert_eq!(a.len(), b.len());
        let gaps = a.iter().zip(b).map(|(&a, &b)| (widen(a) - widen(b)).norm());
        gaps.max_by(f64::total_cmp).unwrap()
    }
}
