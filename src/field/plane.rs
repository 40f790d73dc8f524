//! Transforms one `x` plane along both of its axes, while the plane is in cache.
//!
//! Each transform transposes the plane once, so `[y, z]` becomes `[kz, ky]` and back. No transform is normalised.

use std::f64::consts::TAU;
use std::sync::Arc;

use bytemuck::{cast_slice, cast_slice_mut};
use itertools::izip;
use rustfft::{Fft, FftPlanner};

use super::real::{Real, complex};
use super::simd::*;
use super::totals::PassTotals;
use super::transpose::{gather_columns, prefetch, transpose};
use super::{Complex, Direction, split};

/// The number of rows that are transformed and then transposed while they are still in the L1 cache.
pub(crate) const BAND_ROWS: usize = 8;
/// How many numbers ahead of the transform a plane is prefetched.
const PREFETCH_DISTANCE: usize = 1024;

/// One thread's plans and scratch space.
pub(crate) struct PlaneFft<T> {
    /// The length of a line.
    n: usize,
    /// The forward and inverse plans of length `n`.
    full: [Arc<dyn Fft<T>>; 2],
    /// The forward and inverse plans of length `n/2`. A real line is transformed as half as many complex numbers.
    half: [Arc<dyn Fft<T>>; 2],
    /// `−i·exp(−2πik/n)` for `k ≤ n/4`.
    twiddles: Vec<Complex<f64>>,
    transposed: Vec<Complex<T>>,
    /// The modes of a few lines, and the change to those lines.
    increment: [Vec<Complex<T>>; 2],
    scratch: Vec<Complex<T>>,
}

impl<T: Real> PlaneFft<T> {
    pub(super) fn new(n: usize) -> Self {
        let mut planner = FftPlanner::new();
        let mut plan = |len| [planner.plan_fft_forward(len), planner.plan_fft_inverse(len)];
        let full = plan(n);
        let half = plan(n / 2);
        let scratch_len = |fft: &Arc<dyn Fft<T>>| {
            let out_of_place = fft.get_outofplace_scratch_len().max(fft.get_immutable_scratch_len());
            fft.get_inplace_scratch_len().max(out_of_place)
        };
        let scratch = full.iter().chain(&half).map(scratch_len).fold(0, usize::max);
        let twiddle = |k| Complex::cis(-TAU * (0.25 + k as f64 / n as f64));
        Self {
            n,
            full,
            half,
            twiddles: (0..=n / 4).map(twiddle).collect(),
            transposed: bytemuck::zeroed_vec(n * n),
            increment: [(); 2].map(|()| bytemuck::zeroed_vec(BAND_ROWS * n)),
            scratch: bytemuck::zeroed_vec(scratch),
        }
    }

    /// Transforms consecutive lines of length `n`.
    pub(crate) fn lines(&mut self, lines: &mut [Complex<T>], direction: Direction) {
        self.full[direction as usize].process_with_scratch(lines, &mut self.scratch);
    }

    /// Computes F⁻¹[filter(F lines)] for at most [`BAND_ROWS`] lines, and leaves it in `self.increment[1]`.
    fn increment(&mut self, lines: &[Complex<T>], filter: impl FnOnce(&mut [Complex<T>]) -> PassTotals) -> PassTotals {
        let [modes, change] = self.increment.each_mut().map(|buffer| &mut buffer[..lines.len()]);
        self.full[0].process_immutable_with_scratch(lines, modes, &mut self.scratch);
        let totals = filter(modes);
        self.full[1].process_outofplace_with_scratch(modes, change, &mut self.scratch);
        totals
    }

    /// Computes F⁻¹[filter(F lines)] for at most [`BAND_ROWS`] lines. `next` gets the result, and makes from it as many
    /// new lines, which are filtered in the same way. Returns that second result.
    pub(crate) fn filter_twice(
        &mut self,
        lines: &[Complex<T>],
        filter: impl Fn(&mut [Complex<T>]),
        next: impl FnOnce(&mut [Complex<T>]),
    ) -> &[Complex<T>] {
        let [forward, inverse] = &self.full;
        let filtered = &mut self.increment[0][..lines.len()];
        forward.process_immutable_with_scratch(lines, filtered, &mut self.scratch);
        filter(filtered);
        inverse.process_with_scratch(filtered, &mut self.scratch);
        next(filtered);
        forward.process_with_scratch(filtered, &mut self.scratch);
        filter(filtered);
        inverse.process_with_scratch(filtered, &mut self.scratch);
        filtered
    }

    /// Gives `visit` the same few columns of two planes as consecutive lines, until it has had them all. Those of
    /// `updated` are written back.
    pub(crate) fn for_columns(
        &mut self,
        read: &[Complex<T>],
        updated: &mut [Complex<T>],
        mut visit: impl FnMut(&mut Self, &[Complex<T>], &mut [Complex<T>]),
    ) {
        let n = self.n;
        let mut bands = std::mem::take(&mut self.transposed);
        // Two bands must fit in the space of one plane.
        let band_columns = BAND_ROWS.min(n / 2);
        for first in (0..n).step_by(band_columns) {
            let [read_lines, updated_lines] = split(&mut bands, [band_columns.min(n - first) * n; 2]);
            gather_columns(&read[first..], n, read_lines);
            gather_columns(&updated[first..], n, updated_lines);
            visit(self, read_lines, updated_lines);
            transpose(updated_lines, n, &mut updated[first..], n);
        }
        self.transposed = bands;
    }

    /// Adds F⁻¹[filter(F lines)] to a few consecutive lines.
    pub(super) fn add_filtered_lines(
        &mut self,
        lines: &mut [Complex<T>],
        filter: impl FnOnce(&mut [Complex<T>]) -> PassTotals,
    ) -> PassTotals {
        let totals = self.increment(lines, filter);
        add(lines, None, &self.increment[1]);
        totals
    }

    /// Adds F⁻¹[filter(F lines)] along one axis, and then along the other. The plane ends transposed.
    pub(crate) fn add_filtered(
        &mut self,
        plane: &mut [Complex<T>],
        filter: impl Fn(&mut [Complex<T>]) -> PassTotals,
    ) -> PassTotals {
        let n = self.n;
        let mut transposed = std::mem::take(&mut self.transposed);
        let mut totals = PassTotals::default();
        for (index, band) in plane.chunks_mut(BAND_ROWS * n).enumerate() {
            totals = totals.merge(&self.add_filtered_lines(band, &filter));
            transpose(band, n, &mut transposed[BAND_ROWS * index..], n);
        }
        for (band, lines) in plane.chunks_mut(BAND_ROWS * n).zip(transposed.chunks(BAND_ROWS * n)) {
            totals = totals.merge(&self.increment(lines, &filter));
            add(band, Some(lines), &self.increment[1]);
        }
        self.transposed = transposed;
        totals
    }

    pub(crate) fn transpose(&mut self, plane: &mut [Complex<T>]) {
        transpose(plane, self.n, &mut self.transposed, self.n);
        plane.copy_from_slice(&self.transposed);
    }

    pub(crate) fn transform(&mut self, plane: &mut [Complex<T>], direction: Direction) {
        let n = self.n;
        let fft = &self.full[direction as usize];
        for (index, band) in plane.chunks_mut(BAND_ROWS * n).enumerate() {
            for line in band.chunks_mut(2 * n) {
                prefetch(line.as_ptr().wrapping_add(PREFETCH_DISTANCE), 2 * n);
                fft.process_with_scratch(line, &mut self.scratch);
            }
            transpose(band, n, &mut self.transposed[BAND_ROWS * index..], n);
        }
        fft.process_outofplace_with_scratch(&mut self.transposed, plane, &mut self.scratch);
    }

    /// Transforms `n × n` reals to the `(n/2 + 1) × n` modes with `kz ≥ 0`. It overwrites `real`.
    pub(crate) fn forward_real(&mut self, real: &mut [T], modes: &mut [Complex<T>]) {
        let n = self.n;
        let half = self.n / 2;
        let transposed = &mut self.transposed[..(half + 1) * n];
        for (index, band) in cast_slice_mut(real).chunks_mut(BAND_ROWS * half).enumerate() {
            self.half[0].process_with_scratch(band, &mut self.scratch);
            transpose(band, half, &mut transposed[BAND_ROWS * index..], n);
        }
        transposed.copy_within(..n, half * n);
        untangle(transposed, &self.twiddles, n, Direction::Forward);
        self.full[0].process_outofplace_with_scratch(transposed, modes, &mut self.scratch);
    }

    pub(crate) fn inverse_real(&mut self, modes: &[Complex<T>], real: &mut [T]) {
        let n = self.n;
        let half = self.n / 2;
        let transposed = &mut self.transposed[..(half + 1) * n];
        self.full[1].process_immutable_with_scratch(modes, transposed, &mut self.scratch);
        untangle(transposed, &self.twiddles, n, Direction::Inverse);
        let packed = cast_slice_mut(real);
        transpose(&transposed[..half * n], n, packed, half);
        self.half[1].process_with_scratch(packed, &mut self.scratch);
    }
}

/// Sets `sum ← base + change`, or `sum ← sum + change` if there is no `base`.
pub(crate) fn add<T: Real>(sum: &mut [Complex<T>], base: Option<&[Complex<T>]>, change: &[Complex<T>]) {
    let sum = cast_slice_mut::<_, T>(sum);
    let change = cast_slice::<_, T>(change);
    dispatch!(Level::new(), _simd => match base {
        Some(base) => izip!(sum, cast_slice::<_, T>(base), change).for_each(|(sum, &base, &change)| *sum = base + change),
        None => izip!(sum, change).for_each(|(sum, &change)| *sum += change),
    });
}

/// Converts between the transform of the packed line, even samples + i·odd samples, and the transform of the real line.
/// It pairs mode `k` with mode `n/2 − k`. After the transposition each of those is a whole row.
fn untangle<T: Real>(rows: &mut [Complex<T>], twiddles: &[Complex<f64>], n: usize, direction: Direction) {
    let scale = if direction == Direction::Forward { 0.5 } else { 1.0 };
    let mut rows = rows.chunks_exact_mut(n);
    dispatch!(Level::new(), simd => for &twiddle in twiddles {
        let twiddle = if direction == Direction::Forward { twiddle } else { twiddle.conj() };
        let low = rows.next().expect("a row for each twiddle");
        match rows.next_back() {
            Some(high) => butterfly(simd, cast_slice_mut::<_, T>(low), cast_slice_mut(high), T::of(scale), complex(twiddle * scale)),
            None => low.iter_mut().for_each(|z| *z = z.conj() * T::of(2.0 * scale)),
        }
    });
}

/// With `s = scale·(low + high*)` and `t = twiddle·(low − high*)`: `low ← s + t`, `high ← (s − t)*`.
#[inline(always)]
fn butterfly<T: Real, S: Simd>(simd: S, low: &mut [T], high: &mut [T], scale: T, twiddle: Complex<T>) {
    let conjugate = pairs(simd, T::one(), -T::one());
    let re = pairs(simd, twiddle.re, twiddle.re);
    let im = pairs(simd, -twiddle.im, twiddle.im);
    for_lanes::<T, S>(
        simd,
        low.len(),
        #[inline(always)]
        |lanes| {
            let a = lanes.load(low);
            let b = lanes.load(high) * conjugate;
            let s = (a + b) * scale;
            let t = complex_mul::<T, S>(simd, a - b, re, im);
            lanes.store(s + t, low);
            lanes.store((s - t) * conjugate, high);
        },
    );
}
