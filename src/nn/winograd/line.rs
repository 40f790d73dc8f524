//! A [`Line`] is the unit that the kernels work on: sixteen channels, which fill one cache line and one to four SIMD
//! registers.

use bytemuck::{Pod, Zeroable};
use fearless_simd::f32x16;

use crate::field::simd::*;

pub(crate) const LANES: usize = 16;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub(crate) struct Line(pub [f32; LANES]);

impl Line {
    pub(crate) const ZERO: Self = Self([0.0; LANES]);

    /// Loads the first sixteen `values`, with zeros for any that are missing.
    #[inline(always)]
    pub(crate) fn read<S: Simd>(simd: S, values: &[f32]) -> f32x16<S> {
        match values.first_chunk::<LANES>() {
            Some(values) => f32x16::simd_from(simd, *values),
            None => Self::padded(values).load(simd),
        }
    }

    /// Pads `values` with zeros. If this were inlined, the compiler would also move whole lines one value at a time.
    #[inline(never)]
    fn padded(values: &[f32]) -> Self {
        Self(std::array::from_fn(|lane| values.get(lane).copied().unwrap_or(0.0)))
    }

    #[inline(always)]
    pub(crate) fn load<S: Simd>(&self, simd: S) -> f32x16<S> {
        f32x16::simd_from(simd, self.0)
    }
}

impl<S: Simd> From<f32x16<S>> for Line {
    #[inline(always)]
    fn from(vector: f32x16<S>) -> Self {
        Self(vector.into())
    }
}

/// Prefetches `count` lines from `values[start]` into the L2 cache. The addresses need not be valid.
#[inline(always)]
pub(crate) fn prefetch<T>(values: *const T, start: usize, count: usize) {
    let first = values.wrapping_add(start).cast::<Line>();
    for line in (0..count).map(|line| first.wrapping_add(line)) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch never faults, and changes nothing that a program can read.
        unsafe {
            std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(line.cast())
        };
        #[cfg(not(target_arch = "x86_64"))]
        let _ = line;
    }
}
