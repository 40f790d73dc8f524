//! The Fourier modes of a field, and resampling through them.

use rayon::prelude::*;

use super::transpose::Strided;
use super::{Complex, Fft3, Grid, Real, signed};

/// Modes indexed `[kx, kz, ky]`. A real field keeps only `kz ≥ 0`.
///
/// The solver also keeps fields here between its passes, transformed along some axes or none.
#[derive(Clone)]
pub struct Modes<T> {
    n: usize,
    rows: usize,
    data: Vec<Complex<T>>,
}

/// What resizing does with the Nyquist planes of the smaller grid.
#[derive(Clone, Copy, PartialEq)]
pub enum Nyquist {
    /// Keeps a real field real, and the cube's symmetries exact.
    Drop,
    /// Keeps the mass of a wavefunction exactly.
    Keep,
}

impl<T: Real> Modes<T> {
    /// The modes of a complex field of zeros.
    pub fn complex(n: usize) -> Self {
        Self::zeros(n, n)
    }

    /// The modes of a real field of zeros.
    pub fn real(n: usize) -> Self {
        Self::zeros(n, n / 2 + 1)
    }

    fn zeros(n: usize, rows: usize) -> Self {
        let mut modes = Self { n, rows, data: Vec::new() };
        modes.data = bytemuck::zeroed_vec(n * modes.stride());
        modes
    }

    pub fn side(&self) -> usize {
        self.n
    }

    pub(super) fn plane_len(&self) -> usize {
        self.rows * self.n
    }

    /// Planes lie an odd number of cache lines apart, or a column would fall in one cache set.
    fn stride(&self) -> usize {
        self.plane_len().next_multiple_of(16) + 40
    }

    pub(super) fn strided(&mut self) -> Strided<T> {
        Strided { start: self.data.as_mut_ptr(), stride: self.stride() }
    }

    pub fn planes(&self) -> impl IndexedParallelIterator<Item = &[Complex<T>]> {
        let len = self.plane_len();
        self.data.par_chunks_exact(self.stride()).map(move |plane| &plane[..len])
    }

    pub fn planes_mut(&mut self) -> impl IndexedParallelIterator<Item = &mut [Complex<T>]> {
        let len = self.plane_len();
        let stride = self.stride();
        self.data.par_chunks_exact_mut(stride).map(move |plane| &mut plane[..len])
    }

    pub(super) fn into_contiguous(mut self) -> Vec<Complex<T>> {
        let len = self.plane_len();
        let stride = self.stride();
        for x in 1..self.n {
            self.data.copy_within(x * stride..x * stride + len, x * len);
        }
        self.data.truncate(self.n * len);
        self.data
    }

    /// Replaces each mode by `new([kx, ky, kz], old)`, with wavenumbers in fundamentals.
    pub fn update(&mut self, new: impl Fn([i64; 3], Complex<T>) -> Complex<T> + Sync) {
        let n = self.n;
        self.planes_mut().enumerate().for_each(|(x, plane)| {
            for (z, row) in plane.chunks_exact_mut(n).enumerate() {
                for (y, value) in row.iter_mut().enumerate() {
                    *value = new([x, y, z].map(|index| signed(index, n)), *value);
                }
            }
        });
    }

    /// Multiplies each mode by a real `factor([kx, ky, kz])`.
    pub fn scaled(mut self, factor: impl Fn([i64; 3]) -> f64 + Sync) -> Self {
        self.update(|mode, z| z * T::of(factor(mode)));
        self
    }

    /// Multiplies each mode by `gain(kx)·gain(ky)·gain(kz)`.
    pub fn filtered(mut self, gain: impl Fn(i64) -> Complex<f64>) -> Self {
        let half = self.n as i64 / 2;
        let gains: Vec<Complex<T>> = (-half..half).map(|k| super::complex(gain(k))).collect();
        self.update(|mode, z| mode.iter().fold(z, |z, k| z * gains[(k + half) as usize]));
        self
    }

    pub fn plus(mut self, other: &Self) -> Self {
        self.data.iter_mut().zip(&other.data).for_each(|(sum, term)| *sum += *term);
        self
    }

    /// `scale·∇⁻²` of the field, with mean zero.
    pub fn inverse_laplacian(self, grid: Grid, scale: f64) -> Self {
        let scale = -scale / grid.fundamental().powi(2);
        self.scaled(|mode| match Self::square(mode) {
            0 => 0.0,
            square => scale / square as f64,
        })
    }

    /// The derivative of a real field along `axis`.
    pub fn derivative(mut self, grid: Grid, axis: usize) -> Self {
        let nyquist = -(self.n as i64) / 2;
        self.update(|mode, z| {
            let k = if mode[axis] == nyquist { 0.0 } else { mode[axis] as f64 * grid.fundamental() };
            Complex::new(-z.im, z.re) * T::of(k)
        });
        self
    }

    /// `|k|²` in fundamentals.
    pub fn square([x, y, z]: [i64; 3]) -> usize {
        (x * x + y * y + z * z) as usize
    }

    /// Sums over all modes into `bins` totals. `add(totals, kx, kz, weight, row)` takes one row
    /// along `ky`; `weight` is 2 where the row also stands for its mirror image.
    pub fn histogram<const N: usize>(
        &self,
        bins: usize,
        add: impl Fn(&mut [[f64; N]], i64, i64, f64, &[Complex<T>]) + Sync,
    ) -> Vec<[f64; N]> {
        let n = self.n;
        let plane = |(x, plane): (usize, &[Complex<T>])| {
            let mut totals = vec![[0.0; N]; bins];
            for (z, row) in plane.chunks_exact(n).enumerate() {
                let mirrored = self.rows < n && z != 0 && 2 * z != n;
                add(&mut totals, signed(x, n), signed(z, n), if mirrored { 2.0 } else { 1.0 }, row);
            }
            totals
        };
        let planes: Vec<_> = self.planes().enumerate().map(plane).collect();
        let total = |bin: usize| std::array::from_fn(|i| planes.iter().map(|plane| plane[bin][i]).sum());
        (0..bins).map(total).collect()
    }

    /// The same modes on a grid of side `n`: truncated, or padded with zeros.
    pub fn resized(&self, n: usize, nyquist: Nyquist) -> Self {
        let is_real = self.rows < self.n;
        let mut resized = if is_real { Self::real(n) } else { Self::complex(n) };
        let positive = n.min(self.n) / 2;
        let negative = positive - usize::from(nyquist == Nyquist::Drop);
        let source = |index: usize| {
            let from_end = || (n - index <= negative).then(|| self.n - (n - index));
            (index < positive).then_some(index).or_else(from_end)
        };
        resized.planes_mut().enumerate().for_each(|(x, plane)| {
            let Some(x) = source(x) else { return };
            for (z, row) in plane.chunks_exact_mut(n).enumerate() {
                let Some(z) = source(z) else { continue };
                let old = &self.data[x * self.stride() + z * self.n..][..self.n];
                row[..positive].copy_from_slice(&old[..positive]);
                row[n - negative..].copy_from_slice(&old[self.n - negative..]);
            }
        });
        resized
    }
}

/// Fourier interpolation, or truncation, from side `from` to side `to`.
pub fn resample<T: Real>(field: &[Complex<T>], from: usize, to: usize, nyquist: Nyquist) -> Vec<Complex<T>> {
    let modes = Fft3::new(from).forward(field).resized(to, nyquist);
    Fft3::new(to).inverse(modes)
}

pub fn resample_real<T: Real>(field: &[T], from: usize, to: usize) -> Vec<T> {
    let modes = Fft3::new(from).forward_real(field).resized(to, Nyquist::Drop);
    Fft3::new(to).inverse_real(modes)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::field::testing::{distance, noise};

    fn wave(n: usize) -> Vec<Complex<f64>> {
        let value = |cell| {
            let [x, y, z] = Grid::new(n, 1.0).node(cell).map(|i| std::f64::consts::TAU * i as f64 / n as f64);
            Complex::cis(2.0 * x - y + z) + 0.5 * Complex::cis(2.0 * (y - z))
        };
        (0..n.pow(3)).map(value).collect()
    }

    #[test]
    fn resampling_is_exact_for_a_field_that_both_grids_hold() {
        for (from, to) in [(6, 20), (20, 6), (8, 8)] {
            assert!(distance(&resample(&wave(from), from, to, Nyquist::Drop), &wave(to)) < 1e-13);
            let real = |n| wave(n).iter().map(|z| z.re).collect::<Vec<_>>();
            let resampled = resample_real(&real(from), from, to);
            assert!(resampled.iter().zip(real(to)).all(|(a, b)| (a - b).abs() < 1e-13));
        }
    }

    #[test]
    fn keeping_nyquist_loses_nothing() {
        let field = noise::<f64>(6 * 6 * 6, 0);
        let there = resample(&field, 6, 10, Nyquist::Keep);
        assert!(distance(&resample(&there, 10, 6, Nyquist::Keep), &field) < 1e-14);
    }
}
