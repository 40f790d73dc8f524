//! The matrix product that mixes channels, in which most of training's time goes.

use fearless_simd::f32x16;

use super::line::{LANES, Line};
use crate::field::simd::*;

/// A matrix whose entry `[i, j]` is `values[i·strides[0] + j·strides[1]]`.
#[derive(Clone, Copy)]
pub(crate) struct Strided<V> {
    pub values: V,
    pub strides: [usize; 2],
}

impl<V> Strided<V> {
    #[inline(always)]
    fn last_index(&self, rows: usize, columns: usize) -> usize {
        (rows - 1) * self.strides[0] + (columns - 1) * self.strides[1]
    }
}

/// `out = left·right`, or `out += left·right` if it `accumulates`. `left` is `rows` × `depth` values, and `right` is
/// `depth` × `lines` lines.
pub(crate) struct Product<'a> {
    pub left: Strided<&'a [f32]>,
    pub right: Strided<&'a [Line]>,
    pub out: Strided<&'a mut [Line]>,
    pub rows: usize,
    pub depth: usize,
    pub lines: usize,
    pub accumulates: bool,
}

impl Product<'_> {
    /// Computes the product, and calls `on_progress(done, total)` at even intervals. Each sum is taken in the order of
    /// `depth`.
    #[inline(always)]
    pub(crate) fn run<S: Simd>(mut self, simd: S, mut on_progress: impl FnMut(usize, usize)) {
        assert!(self.left.last_index(self.rows, self.depth) < self.left.values.len());
        assert!(self.right.last_index(self.depth, self.lines) < self.right.values.len());
        // The sums take twelve registers, or twenty-four on NEON.
        let max_rows = if Vector::<f32, S>::LEN == LANES { 12 } else { 6 };
        let mut done = 0;
        let total = self.lines * self.rows.div_ceil(max_rows);
        for line in 0..self.lines {
            let mut row = 0;
            while row < self.rows {
                if done < total {
                    on_progress(done, total);
                    done += 1;
                }
                row += match self.rows - row {
                    12.. if max_rows == 12 => self.block::<S, 12>(simd, row, line),
                    6 | 7 | 9.. => self.block::<S, 6>(simd, row, line),
                    4.. => self.block::<S, 4>(simd, row, line),
                    _ => self.block::<S, 1>(simd, row, line),
                };
            }
        }
    }

    /// Computes one `line` of `ROWS` rows, starting at row `first`, and returns `ROWS`.
    #[inline(always)]
    fn block<S: Simd, const ROWS: usize>(&mut self, simd: S, first: usize, line: usize) -> usize {
        let Self { left, right, out, .. } = self;
        let mut sums = [Line::ZERO.load(simd); ROWS];
        for k in 0..self.depth {
            // SAFETY: `run` checked the last entry of each operand, and keeps rows and lines in range.
            let factor =
                unsafe { right.values.get_unchecked(k * right.strides[0] + line * right.strides[1]) }.load(simd);
            for (row, sum) in sums.iter_mut().enumerate() {
                // SAFETY: as above.
                let value =
                    unsafe { *left.values.get_unchecked((first + row) * left.strides[0] + k * left.strides[1]) };
                *sum = f32x16::splat(simd, value).mul_add(factor, *sum);
            }
        }
        for (row, sum) in sums.into_iter().enumerate() {
            let out = &mut out.values[(first + row) * out.strides[0] + line * out.strides[1]];
            *out = if self.accumulates { sum + out.load(simd) } else { sum }.into();
        }
        ROWS
    }
}
