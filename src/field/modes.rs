//! The Fourier modes of a field.

use rayon::prelude::*;

use super::Complex;
use super::grid::{Grid, signed_wavenumber};
use super::real::{Real, complex, widen};
use super::transpose::Strided;

/// Modes indexed `[kx, kz, ky]`. A real field keeps only `kz ≥ 0`.
///
/// Between its passes the solver also uses this type for fields that are transformed along only some axes, or none.
#[derive(Clone)]
pub(crate) struct Modes<T> {
    side: usize,
    /// The number of `kz` values that are stored.
    rows: usize,
    data: Vec<Complex<T>>,
}

/// What resizing does with the Nyquist planes of the smaller grid.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Nyquist {
    /// Drops them, which keeps a real field real, and the cube's symmetries exact.
    Drop,
    /// Keeps them, which conserves the mass of a wavefunction exactly.
    Keep,
}

impl<T: Real> Modes<T> {
    /// The modes of a complex field of zeros.
    pub(crate) fn complex(side: usize) -> Self {
        Self::zeros(side, side)
    }

    /// The modes of a real field of zeros.
    pub(crate) fn real(side: usize) -> Self {
        Self::zeros(side, side / 2 + 1)
    }

    fn zeros(side: usize, rows: usize) -> Self {
        let mut modes = Self { side, rows, data: Vec::new() };
        modes.data = bytemuck::zeroed_vec(side * modes.stride());
        modes
    }

    pub(crate) fn side(&self) -> usize {
        self.side
    }

    pub(super) fn plane_len(&self) -> usize {
        self.rows * self.side
    }

    /// The distance between planes. It is an odd number of cache lines, because otherwise a whole column would fall in
    /// one cache set.
    fn stride(&self) -> usize {
        self.plane_len().next_multiple_of(16) + 40
    }

    /// The planes, for reading only.
    pub(super) fn strided(&self) -> Strided<T> {
        Strided { start: self.data.as_ptr().cast_mut(), stride: self.stride() }
    }

    pub(super) fn strided_mut(&mut self) -> Strided<T> {
        Strided { start: self.data.as_mut_ptr(), stride: self.stride() }
    }

    pub(crate) fn planes(&self) -> impl IndexedParallelIterator<Item = &[Complex<T>]> {
        let len = self.plane_len();
        self.data.par_chunks_exact(self.stride()).map(move |plane| &plane[..len])
    }

    pub(crate) fn planes_mut(&mut self) -> impl IndexedParallelIterator<Item = &mut [Complex<T>]> {
        let len = self.plane_len();
        let stride = self.stride();
        self.data.par_chunks_exact_mut(stride).map(move |plane| &mut plane[..len])
    }

    /// Returns the values without the padding between planes.
    pub(super) fn into_contiguous(mut self) -> Vec<Complex<T>> {
        let len = self.plane_len();
        let stride = self.stride();
        for x in 1..self.side {
            self.data.copy_within(x * stride..x * stride + len, x * len);
        }
        self.data.truncate(self.side * len);
        self.data
    }

    /// Copies the values, without the padding between planes.
    pub(crate) fn to_contiguous(&self) -> Vec<Complex<T>> {
        let mut values = bytemuck::zeroed_vec(self.side * self.plane_len());
        let planes = values.par_chunks_exact_mut(self.plane_len()).zip(self.planes());
        planes.for_each(|(copy, plane)| copy.copy_from_slice(plane));
        values
    }

    /// Undoes [`Self::to_contiguous`]. Returns `None` unless there are as many `values` as these modes have.
    pub(crate) fn filled_from(mut self, values: &[Complex<T>]) -> Option<Self> {
        let len = self.plane_len();
        (values.len() == self.side * len).then(|| {
            self.planes_mut().zip(values.par_chunks_exact(len)).for_each(|(plane, saved)| plane.copy_from_slice(saved));
            self
        })
    }

    /// The modes multiplied by `scale`, in the precision `U`.
    pub(crate) fn converted<U: Real>(&self, scale: f64) -> Modes<U> {
        let data = self.data.par_iter().with_min_len(1 << 14).map(|&z| complex(widen(z) * scale)).collect();
        Modes { side: self.side, rows: self.rows, data }
    }

    /// Replaces each mode by `new([kx, ky, kz], old)`, with wavenumbers in fundamentals.
    pub(crate) fn update(&mut self, new: impl Fn([i64; 3], Complex<T>) -> Complex<T> + Sync) {
        let side = self.side;
        self.planes_mut().enumerate().for_each(|(x, plane)| {
            for (z, row) in plane.chunks_exact_mut(side).enumerate() {
                for (y, value) in row.iter_mut().enumerate() {
                    *value = new([x, y, z].map(|index| signed_wavenumber(index, side)), *value);
                }
            }
        });
    }

    /// Multiplies each mode by a real `factor([kx, ky, kz])`.
    pub(crate) fn scaled(mut self, factor: impl Fn([i64; 3]) -> f64 + Sync) -> Self {
        self.update(|mode, z| z * T::of(factor(mode)));
        self
    }

    /// Multiplies each mode by `gain(kx)·gain(ky)·gain(kz)`.
    pub(crate) fn filtered(mut self, gain: impl Fn(i64) -> Complex<f64>) -> Self {
        let half = self.side as i64 / 2;
        let gains: Vec<Complex<T>> = (-half..half).map(|k| complex(gain(k))).collect();
        self.update(|mode, z| mode.iter().fold(z, |z, k| z * gains[(k + half) as usize]));
        self
    }

    pub(crate) fn plus(mut self, other: &Self) -> Self {
        self.data.iter_mut().zip(&other.data).for_each(|(sum, term)| *sum += *term);
        self
    }

    /// Applies `scale·∇⁻²` to the field. The result has mean zero.
    pub(crate) fn inverse_laplacian(self, grid: Grid, scale: f64) -> Self {
        let scale = -scale / grid.fundamental().powi(2);
        self.scaled(|mode| match Self::square(mode) {
            0 => 0.0,
            square => scale / square as f64,
        })
    }

    /// The derivative of a real field along `axis`.
    pub(crate) fn derivative(mut self, grid: Grid, axis: usize) -> Self {
        let nyquist = -(self.side as i64) / 2;
        self.update(|mode, z| {
            let k = if mode[axis] == nyquist { 0.0 } else { mode[axis] as f64 * grid.fundamental() };
            Complex::new(-z.im, z.re) * T::of(k)
        });
        self
    }

    /// `|k|²` in fundamentals.
    pub(crate) fn square([x, y, z]: [i64; 3]) -> usize {
        (x * x + y * y + z * z) as usize
    }

    /// Sums over all modes into `bins` totals. `add(totals, kx, kz, weight, row)` is called for each row along `ky`.
    /// `weight` is 2 where the row also stands for its mirror image, and otherwise 1.
    pub(crate) fn histogram<const N: usize>(
        &self,
        bins: usize,
        add: impl Fn(&mut [[f64; N]], i64, i64, f64, &[Complex<T>]) + Sync,
    ) -> Vec<[f64; N]> {
        let side = self.side;
        let plane = |(x, plane): (usize, &[Complex<T>])| {
            let mut totals = vec![[0.0; N]; bins];
            for (z, row) in plane.chunks_exact(side).enumerate() {
                let mirrored = self.rows < side && z != 0 && 2 * z != side;
                add(
                    &mut totals,
                    signed_wavenumber(x, side),
                    signed_wavenumber(z, side),
                    if mirrored { 2.0 } else { 1.0 },
                    row,
                );
            }
            totals
        };
        let planes: Vec<_> = self.planes().enumerate().map(plane).collect();
        let total = |bin: usize| std::array::from_fn(|i| planes.iter().map(|plane| plane[bin][i]).sum());
        (0..bins).map(total).collect()
    }

    /// The same modes on a grid of this `side`: truncated, or padded with zeros.
    pub(crate) fn resized(&self, side: usize, nyquist: Nyquist) -> Self {
        let is_real = self.rows < self.side;
        let mut resized = if is_real { Self::real(side) } else { Self::complex(side) };
        let positive = side.min(self.side) / 2;
        let negative = positive - usize::from(nyquist == Nyquist::Drop);
        let source = |index: usize| {
            let from_end = || (side - index <= negative).then(|| self.side - (side - index));
            (index < positive).then_some(index).or_else(from_end)
        };
        resized.planes_mut().enumerate().for_each(|(x, plane)| {
            let Some(x) = source(x) else { return };
            for (z, row) in plane.chunks_exact_mut(side).enumerate() {
                let Some(z) = source(z) else { continue };
                let old = &self.data[x * self.stride() + z * self.side..][..self.side];
                row[..positive].copy_from_slice(&old[..positive]);
                row[side - negative..].copy_from_slice(&old[self.side - negative..]);
            }
        });
        resized
    }
}
