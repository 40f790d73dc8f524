//! Tiled transposition, which turns strided lines into the contiguous ones that rustfft takes.

use fearless_simd::{f64x2, f64x4};

use super::Complex;
use super::real::Real;
use super::simd::*;

/// Rows of complex numbers, `stride` apart.
#[derive(Clone, Copy)]
pub(crate) struct Strided<T> {
    pub start: *mut Complex<T>,
    pub stride: usize,
}

impl<T> Strided<T> {
    #[inline(always)]
    pub(crate) fn at(&self, row: usize, column: usize) -> *mut Complex<T> {
        self.start.wrapping_add(row * self.stride + column)
    }
}

/// Prefetches `len` numbers into this core's cache, ready to be written. On a chip whose cores share no cache, waiting
/// for them would take a third of a solver step.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]
pub(crate) fn prefetch<T>(start: *const Complex<T>, len: usize) {
    #[cfg(target_arch = "x86_64")]
    for offset in (0..len).step_by(64 / size_of::<Complex<T>>()) {
        // SAFETY: a prefetch never faults, and changes nothing that a program can read.
        unsafe {
            std::arch::asm!("prefetchw [{}]", in(reg) start.wrapping_add(offset), options(nostack, preserves_flags, readonly))
        };
    }
}

/// Sets `to[c·to_stride + r] = from[r·columns + c]`, for every row `r` of `from`.
pub(crate) fn transpose<T: Real>(from: &[Complex<T>], columns: usize, to: &mut [Complex<T>], to_stride: usize) {
    let rows = from.len() / columns;
    assert!((columns - 1) * to_stride + rows <= to.len());
    let from = Strided { start: from.as_ptr().cast_mut(), stride: columns };
    let to = Strided { start: to.as_mut_ptr(), stride: to_stride };
    // SAFETY: the two borrows are distinct, and the lengths above cover every position.
    unsafe { transpose_strided(from, to, rows, columns) }
}

/// Copies the first few columns of `from`, which has `n` rows of length `n`, into consecutive `lines`.
pub(crate) fn gather_columns<T: Real>(from: &[Complex<T>], n: usize, lines: &mut [Complex<T>]) {
    let columns = lines.len() / n;
    assert!((n - 1) * n + columns <= from.len());
    let from = Strided { start: from.as_ptr().cast_mut(), stride: n };
    let to = Strided { start: lines.as_mut_ptr(), stride: n };
    // SAFETY: the two borrows are distinct, and the lengths above cover every position.
    unsafe { transpose_strided(from, to, n, columns) }
}

/// Transposes `rows × columns` numbers from `from` into `to`.
///
/// # Safety
/// `from` must be readable for `rows × columns`, and `to` writable for `columns × rows`. Meanwhile nothing else may
/// write to `from`, or read or write `to`.
pub(crate) unsafe fn transpose_strided<T: Real>(from: Strided<T>, to: Strided<T>, rows: usize, columns: usize) {
    // SAFETY: the caller upholds the conditions above.
    dispatch!(Level::new(), simd => unsafe { transpose_tiles(simd, from, to, rows, columns) });
}

#[inline(always)]
unsafe fn transpose_tiles<T: Real, S: Simd>(simd: S, from: Strided<T>, to: Strided<T>, rows: usize, columns: usize) {
    let tiled_rows = rows & !3;
    let tiled_columns = columns & !3;
    // Eight rows fill a cache line of the target, so each line is written in one visit.
    for band in (0..tiled_rows).step_by(8) {
        for column in (0..tiled_columns).step_by(4) {
            // SAFETY: both tiles lie within `rows × columns`.
            unsafe {
                transpose_tile(simd, from, to, band, column);
                if band + 4 < tiled_rows {
                    transpose_tile(simd, from, to, band + 4, column);
                }
            }
        }
    }
    for row in if tiled_columns < columns { 0 } else { tiled_rows }..rows {
        for column in if row < tiled_rows { tiled_columns } else { 0 }..columns {
            // SAFETY: the position lies within `rows × columns`.
            unsafe { *to.at(column, row) = *from.at(row, column) };
        }
    }
}

#[inline(always)]
unsafe fn transpose_tile<T: Real, S: Simd>(simd: S, from: Strided<T>, to: Strided<T>, row: usize, column: usize) {
    // SAFETY: the caller keeps the 4 × 4 tile in bounds. A `Complex<f32>` is moved as the bits
    // of one f64, for which every pattern is valid.
    unsafe {
        if size_of::<Complex<T>>() == size_of::<f64>() {
            let is_even = f64x4::load_array(simd, [0.0, 1.0, 0.0, 1.0]).simd_eq(0.0);
            for column in [column, column + 2] {
                let load = |i| f64x2::load_array(simd, from.at(row + i, column).cast::<[f64; 2]>().read_unaligned());
                let a = load(0).combine(load(2));
                let b = load(1).combine(load(3));
                let crossed = a.slide_within_blocks::<1>(b);
                for (i, line) in [is_even.select(a, crossed), is_even.select(crossed, b)].into_iter().enumerate() {
                    to.at(column + i, row).cast::<[f64; 4]>().write_unaligned(line.to_array());
                }
            }
        } else {
            for i in 0..16 {
                *to.at(column + i / 4, row + i % 4) = *from.at(row + i % 4, column + i / 4);
            }
        }
    }
}
