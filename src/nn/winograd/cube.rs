//! Applies one matrix along all three axes of a small cube, in place.

use fearless_simd::f32x16;

use super::line::Line;
use super::scheme::Matrix;
use crate::field::simd::*;

/// A cube in a buffer of lines. Node `[x, y, z]` has `len` lines, starting at line `((x·side + y)·side + z)·stride`.
pub(crate) struct Cube<'a> {
    pub lines: &'a mut [Line],
    pub side: usize,
    pub stride: usize,
    pub len: usize,
}

/// Repeats a body for each row or column, so that the matrix's entries become constants.
macro_rules! unrolled {
    ($index:ident < $count:expr => $body:block) => {
        unrolled!($index < $count => $body; 0 1 2 3 4 5)
    };
    ($index:ident < $count:expr => $body:block; $($value:literal)*) => {
        $(let $index = $value; if $index < $count $body)*
    };
}

impl Cube<'_> {
    /// Transforms the values that `fill` gives for each row along z. Each plane is finished while
    /// it is in the nearest cache.
    #[inline(always)]
    pub(crate) fn expand<S: Simd>(
        &mut self,
        simd: S,
        matrix: &Matrix,
        mut fill: impl FnMut(usize, usize, &mut [Line]),
    ) {
        let (z_step, y_step, x_step) = self.steps();
        for x in 0..matrix.columns {
            for y in 0..matrix.columns {
                fill(x, y, &mut self.lines[x * x_step + y * y_step..]);
                self.combine(simd, matrix, x * x_step + y * y_step, z_step, 1);
            }
            self.combine(simd, matrix, x * x_step, y_step, self.side);
        }
        self.combine(simd, matrix, 0, x_step, self.side * self.side);
    }

    /// Transforms the whole cube, and hands `take` each row along z of the result.
    #[inline(always)]
    pub(crate) fn reduce<S: Simd>(&mut self, simd: S, matrix: &Matrix, mut take: impl FnMut(usize, usize, &[Line])) {
        let (z_step, y_step, x_step) = self.steps();
        self.combine(simd, matrix, 0, x_step, self.side * self.side);
        for x in 0..matrix.rows {
            self.combine(simd, matrix, x * x_step, y_step, self.side);
            for y in 0..matrix.rows {
                self.combine(simd, matrix, x * x_step + y * y_step, z_step, 1);
                take(x, y, &self.lines[x * x_step + y * y_step..]);
            }
        }
    }

    #[inline(always)]
    fn steps(&self) -> (usize, usize, usize) {
        (self.stride, self.side * self.stride, self.side * self.side * self.stride)
    }

    /// Multiplies by `matrix` along the axis with this `step`, for a number of consecutive `nodes` that start at line
    /// `first`.
    #[inline(always)]
    fn combine<S: Simd>(&mut self, simd: S, matrix: &Matrix, first: usize, step: usize, nodes: usize) {
        if matrix.rows * matrix.columns == 1 {
            return;
        }
        let (runs, len) = if self.len == self.stride { (1, nodes * self.len) } else { (nodes, self.len) };
        for run in 0..runs {
            let reach = (matrix.rows.max(matrix.columns) - 1) * step;
            let lines = self.lines[first + run * self.stride..][..reach + len].as_mut_ptr();
            for line in 0..len {
                let mut inputs = [Line::ZERO.load(simd); 6];
                unrolled!(column < matrix.columns => {
                    // SAFETY: the slice above ends `reach` lines after the last `line`.
                    inputs[column] = unsafe { &*lines.add(line + column * step) }.load(simd);
                });
                unrolled!(row < matrix.rows => {
                    let sum = dot(simd, &matrix.at[row], &inputs);
                    // SAFETY: as above.
                    unsafe { *lines.add(line + row * step) = sum.into() };
                });
            }
        }
    }
}

/// Returns the dot product, skipping zero factors. The sum starts from the last term, whose factor is most often one.
#[inline(always)]
fn dot<S: Simd>(simd: S, factors: &[f32; 6], inputs: &[f32x16<S>; 6]) -> f32x16<S> {
    let mut sum = None;
    unrolled!(from_end < 6 => {
        let factor = factors[5 - from_end];
        let input = inputs[5 - from_end];
        sum = match sum {
            _ if factor == 0.0 => sum,
            None => Some(input * factor),
            Some(sum) => Some(input.mul_add(f32x16::splat(simd, factor), sum)),
        };
    });
    sum.unwrap_or(Line::ZERO.load(simd))
}
