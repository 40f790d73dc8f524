//! The matrix product that mixes channels, in which most of training's time goes.

use fearless_simd::f32x16;

use super::line::{LANES, Line};
use crate::field::simd::*;

/// Entry `[i, j]` is `values[i·steps[0] + j·steps[1]]`.
#[derive(Clone, Copy)]
pub(crate) struct Strided<V> {
    pub values: V,
    pub steps: [usize; 2],
}

impl<V> Strided<V> {
    #[inline(always)]
    fn last(&self, rows: usize, columns: usize) -> usize {
        (rows - 1) * self.steps[0] + (columns - 1) * self.steps[1]
    }
}

/// `out = left·right`, or `out += left·right`. `right` has `depth` rows of so many `lines`.
pub(crate) struct Product<'a> {
    pub left: Strided<&'a [f32]>,
    pub right: Strided<&'a [Line]>,
    pub out: Strided<&'a mut [Line]>,
    pub rows: usize,
    pub depth: usize,
    pub lines: usize,
    pub adds: bool,
}

impl Product<'_> {
    /// Calls `meanwhile(done, of)` at even intervals. Each sum is taken in the order of `depth`.
    #[inline(always)]
    pub(crate) fn run<S: Simd>(mut self, simd: S, mut meanwhile: impl FnMut(usize, usize)) {
        assert!(self.left.last(self.rows, self.depth) < self.left.values.len());
        assert!(self.right.last(self.depth, self.lines) < self.right.values.len());
        // Twelve registers of sums, or twenty-four on NEON.
        let most = if Vector::<f32, S>::LEN == LANES { 12 } else { 6 };
        let mut done = 0;
        let of = self.lines * self.rows.div_ceil(most);
        for line in 0..self.lines {
            let mut row = 0;
            while row < self.rows {
                if done < of {
                    meanwhile(done, of);
                    done += 1;
                }
                row += match self.rows - row {
                    12.. if most == 12 => self.block::<S, 12>(simd, row, line),
                    6 | 7 | 9.. => self.block::<S, 6>(simd, row, line),
                    4.. => self.block::<S, 4>(simd, row, line),
                    _ => self.block::<S, 1>(simd, row, line),
                };
            }
        }
    }

    #[inline(always)]
    fn block<S: Simd, const ROWS: usize>(&mut self, simd: S, first: usize, line: usize) -> usize {
        let Self { left, right, out, .. } = self;
        let mut sums = [Line::ZERO.load(simd); ROWS];
        for k in 0..self.depth {
            // SAFETY: `run` checked the last entry of each operand, and keeps rows and lines in range.
            let factor = unsafe { right.values.get_unchecked(k * right.steps[0] + line * right.steps[1]) }.load(simd);
            for (row, sum) in sums.iter_mut().enumerate() {
                // SAFETY: as above.
                let value = unsafe { *left.values.get_unchecked((first + row) * left.steps[0] + k * left.steps[1]) };
                *sum = f32x16::splat(simd, value).mul_add(factor, *sum);
            }
        }
        for (row, sum) in sums.into_iter().enumerate() {
            let out = &mut out.values[(first + row) * out.steps[0] + line * out.steps[1]];
            *out = if self.adds { sum + out.load(simd) } else { sum }.into();
        }
        ROWS
    }
}
