//! Grids, the fields on them, and their Fourier transforms.
//!
//! A field on a [`Grid`] is a flat slice indexed `[x, y, z]`, with node `i` at `i·Δx`. [`Fft3`] turns it into
//! [`Modes`], which are `FFT / N³`, so that mode zero is the mean and the inverse transform is a plain sum.
//! A [`Snapshot`] is a time and a set of named arrays, and [`named`] lists every field that one can hold.

#[macro_use]
mod real;

mod carrier;
mod device;
mod drift;
mod fft;
mod flow;
#[cfg(feature = "gpu")]
pub(crate) mod gpu;
mod grid;
mod lattice;
mod modes;
mod named;
mod particles;
mod plane;
mod resample;
mod snapshot;
mod totals;
mod values;

pub(crate) mod simd;
mod transpose;
mod trilinear;

pub(crate) use carrier::CarrierWave;
pub use device::{Device, Devices};
pub(crate) use drift::FreeDrift;
pub(crate) use fft::{ColumnTransform, Columns, Fft3};
pub(crate) use grid::{Grid, is_edge, signed_wavenumber};
pub(crate) use lattice::Lattice;
pub(crate) use modes::{Modes, Nyquist};
pub(crate) use named::{ArrayKind, ArraySpec, Field};
pub use num_complex::Complex;
pub(crate) use particles::Particles;
pub(crate) use plane::{BAND_ROWS, PlaneFft, add};
pub(crate) use real::{Precision, Real, complex, widen};
pub(crate) use resample::{resample, resample_real};
pub(crate) use rustfft::FftDirection as Direction;
pub use snapshot::Array;
pub(crate) use snapshot::{Snapshot, squared_moduli};
pub(crate) use totals::PassTotals;
pub(crate) use trilinear::trilinear;
pub use values::Values;

/// Sums `term(cell)` over the cells of `grid`, in parallel. The order of the additions does not depend on the number of
/// threads.
pub(crate) fn sum_cells<const N: usize>(grid: Grid, term: impl Fn(usize) -> [f64; N] + Sync) -> [f64; N] {
    use rayon::prelude::*;
    let add = |sum: [f64; N], term: [f64; N]| std::array::from_fn(|i| sum[i] + term[i]);
    let area = grid.side * grid.side;
    let plane = |x| (x * area..(x + 1) * area).map(&term).fold([0.0; N], add);
    let planes: Vec<_> = (0..grid.side).into_par_iter().map(plane).collect();
    planes.into_iter().fold([0.0; N], add)
}

/// Divides the start of `scratch` into parts with these `lengths`.
pub(crate) fn split<V, const N: usize>(mut scratch: &mut [V], lengths: [usize; N]) -> [&mut [V]; N] {
    lengths.map(|len| scratch.split_off_mut(..len).expect("the scratch space is long enough"))
}

#[cfg(test)]
pub(crate) mod testing {
    use super::*;
    use rand::RngExt;

    pub(crate) fn noise<T: Real>(len: usize, seed: u64) -> Vec<Complex<T>> {
        let mut random = crate::random::keyed(&[seed]);
        let mut draw = || T::of(random.random_range(-1.0..1.0));
        (0..len).map(|_| Complex::new(draw(), draw())).collect()
    }

    /// The largest distance between matching cells.
    pub(crate) fn distance<T: Real, U: Real>(a: &[Complex<T>], b: &[Complex<U>]) -> f64 {
        assert_eq!(a.len(), b.len());
        let gaps = a.iter().zip(b).map(|(&a, &b)| (widen(a) - widen(b)).norm());
        gaps.max_by(f64::total_cmp).unwrap()
    }
}
