//! Portable vector helpers. A kernel is written once, and `dispatch!` picks its instruction set
//! at run time. Everything here is inlined so that it takes on the caller's instruction set.

use std::f64::consts::PI;

pub(crate) use fearless_simd::prelude::*;
pub(crate) use fearless_simd::{Level, dispatch};

use super::Complex;
use super::real::Real;

/// The widest vector of `T` that the instruction set `S` has.
pub(crate) type Vector<T, S> = <T as SimdFloatElement>::Native<S>;

/// A range of positions in a slice that fills one vector. The last range of a slice may be shorter.
#[derive(Clone, Copy)]
pub(crate) struct Lanes<S> {
    simd: S,
    start: usize,
    len: usize,
}

impl<S: Simd> Lanes<S> {
    /// Loads the values at these positions. Lanes past the end of the slice read as zero.
    #[inline(always)]
    pub(crate) fn load<T: Real>(self, from: &[T]) -> Vector<T, S> {
        let mut vector = Vector::<T, S>::splat(self.simd, T::zero());
        vector.as_mut_slice()[..self.len].copy_from_slice(&from[self.start..][..self.len]);
        vector
    }

    /// A vector with `value` at these positions, and zero in any lane past them.
    #[inline(always)]
    fn fill<T: Real>(self, value: T) -> Vector<T, S> {
        let mut vector = Vector::<T, S>::splat(self.simd, T::zero());
        vector.as_mut_slice()[..self.len].fill(value);
        vector
    }

    #[inline(always)]
    pub(crate) fn store<T: Real>(self, vector: Vector<T, S>, to: &mut [T]) {
        to[self.start..][..self.len].copy_from_slice(&vector.as_slice()[..self.len]);
    }

    /// The real and the imaginary parts of the complex numbers at these positions.
    #[inline(always)]
    pub(crate) fn load_parts<T: Real>(self, from: &[Complex<T>]) -> (Vector<T, S>, Vector<T, S>) {
        let ((low, high), from) = (self.halves::<T>(), bytemuck::cast_slice::<_, T>(from));
        low.load(from).deinterleave(high.load(from))
    }

    #[inline(always)]
    pub(crate) fn store_parts<T: Real>(self, re: Vector<T, S>, im: Vector<T, S>, to: &mut [Complex<T>]) {
        let ((low, high), to) = (self.halves::<T>(), bytemuck::cast_slice_mut::<_, T>(to));
        let (first, second) = re.interleave(im);
        low.store(first, to);
        high.store(second, to);
    }

    /// The two ranges of reals that hold the complex numbers at these positions.
    #[inline(always)]
    fn halves<T: Real>(self) -> (Self, Self) {
        let start = 2 * self.start;
        let len = (2 * self.len).min(Vector::<T, S>::LEN);
        let high = Self { start: start + len, len: 2 * self.len - len, ..self };
        (Self { start, len, ..self }, high)
    }
}

/// Splits `0..len` into ranges that each fill a vector of `T`, and calls `body` on each.
#[inline(always)]
pub(crate) fn for_lanes<T: Real, S: Simd>(simd: S, len: usize, mut body: impl FnMut(Lanes<S>)) {
    let width = Vector::<T, S>::LEN;
    for index in 0..len / width {
        body(Lanes { simd, start: index * width, len: width });
    }
    let remainder = len % width;
    if remainder > 0 {
        body(Lanes { simd, start: len - remainder, len: remainder });
    }
}

/// The vector `(even, odd, even, odd, …)`, which holds one complex number in every pair of lanes.
#[inline(always)]
pub(crate) fn pairs<T: Real, S: Simd>(simd: S, even: T, odd: T) -> Vector<T, S> {
    Vector::<T, S>::splat(simd, even).zip_low(Vector::<T, S>::splat(simd, odd))
}

/// Multiplies interleaved complex numbers by factors given as `(re, re, …)` and `(−im, im, …)`.
#[inline(always)]
pub(crate) fn complex_mul<T: Real, S: Simd>(
    simd: S,
    z: Vector<T, S>,
    re: Vector<T, S>,
    im: Vector<T, S>,
) -> Vector<T, S> {
    swap_parts::<T, S>(simd, z).mul_add(im, z * re)
}

/// Swaps the real and the imaginary part of each interleaved complex number.
#[inline(always)]
pub(crate) fn swap_parts<T: Real, S: Simd>(simd: S, z: Vector<T, S>) -> Vector<T, S> {
    let partner = <Vector<T, S> as SimdBase<S>>::ByteVector::from_fn(
        simd,
        #[inline(always)]
        |byte| ((byte ^ size_of::<T>()) % 16) as u8,
    );
    z.swizzle_dyn_within_blocks(partner)
}

/// The Taylor coefficients `±πⁿ/n!`: even `n` make cos(πr), and odd `n` make sin(πr).
const TAYLOR: [f64; 24] = {
    let mut terms = [1.0; 24];
    let mut n = 1;
    while n < terms.len() {
        terms[n] = terms[n - 1] * PI / n as f64 * if n % 2 == 0 { -1.0 } else { 1.0 };
        n += 1;
    }
    terms
};

/// Returns the sine and the versine, 1 − cos, of `2π·turns`. They are computed from the half angle, which needs no
/// choice of quadrant.
#[inline(always)]
fn sine_versine<T: Real, S: Simd>(simd: S, turns: Vector<T, S>) -> (Vector<T, S>, Vector<T, S>) {
    let terms = if size_of::<T>() == 4 { 7 } else { 12 };
    let r = turns - turns.round_ties_even();
    let r2 = r * r;
    let mut sin = Vector::<T, S>::splat(simd, T::of(TAYLOR[2 * terms - 1]));
    let mut cos = Vector::<T, S>::splat(simd, T::of(TAYLOR[2 * terms - 2]));
    for n in (0..terms - 1).rev() {
        sin = sin.mul_add(r2, Vector::<T, S>::splat(simd, T::of(TAYLOR[2 * n + 1])));
        cos = cos.mul_add(r2, Vector::<T, S>::splat(simd, T::of(TAYLOR[2 * n])));
    }
    sin *= r;
    let twice = sin + sin;
    (twice * cos, twice * sin)
}

/// `ψ ← ψ·exp(i·strength·angle)`. Returns the largest `|angle|`.
pub(crate) fn rotate_phase<T: Real>(psi: &mut [Complex<T>], angle: &[T], strength: f64) -> f64 {
    rotate_with_offset(psi, angle, strength, 0.0)
}

/// Does what [`rotate_phase`] does to a whole field, in parallel.
pub(crate) fn rotate_field<T: Real>(psi: &mut [Complex<T>], angle: &[T], strength: f64) {
    use rayon::prelude::*;
    psi.par_chunks_mut(1 << 14).zip(angle.par_chunks(1 << 14)).for_each(|(psi, angle)| {
        rotate_phase(psi, angle, strength);
    });
}

/// `ψ ← ψ·exp(i·(strength·angle + phase))`. Returns the largest `|angle|`.
pub(crate) fn rotate_with_offset<T: Real>(psi: &mut [Complex<T>], angle: &[T], strength: f64, phase: f64) -> f64 {
    dispatch!(Level::new(), simd => rotate_with(simd, psi, angle, strength, phase))
}

#[inline(always)]
fn rotate_with<T: Real, S: Simd>(simd: S, psi: &mut [Complex<T>], angle: &[T], strength: f64, phase: f64) -> f64 {
    let turns = Vector::<T, S>::splat(simd, T::of(strength / (2.0 * PI)));
    let offset = Vector::<T, S>::splat(simd, T::of(phase / (2.0 * PI)));
    let mut largest = Vector::<T, S>::splat(simd, T::zero());
    for_lanes::<T, S>(
        simd,
        psi.len(),
        #[inline(always)]
        |lanes| {
            let angle = lanes.load(angle);
            largest = largest.max(angle.abs());
            let (sine, versine) = sine_versine::<T, S>(simd, angle.mul_add(turns, offset));
            let (re, im) = lanes.load_parts(psi);
            // The rotation is added as a change to ψ. The cosine of a small angle would round to 1, and multiplying by
            // it would add mass at each step.
            lanes.store_parts(re - re.mul_add(versine, im * sine), im + re.mul_sub(sine, im * versine), psi);
        },
    );
    largest.reduce_max().wide()
}

/// `δ = |ψ|² − 1`. Returns the largest δ.
pub(crate) fn contrast<T: Real>(psi: &[Complex<T>], delta: &mut [T]) -> f64 {
    dispatch!(Level::new(), simd => contrast_with(simd, psi, delta))
}

#[inline(always)]
fn contrast_with<T: Real, S: Simd>(simd: S, psi: &[Complex<T>], delta: &mut [T]) -> f64 {
    let one = Vector::<T, S>::splat(simd, T::one());
    let mut largest = -one;
    for_lanes::<T, S>(
        simd,
        psi.len(),
        #[inline(always)]
        |lanes| {
            let (re, im) = lanes.load_parts(psi);
            let value = re.mul_add(re, im.mul_sub(im, one));
            largest = largest.max(value);
            lanes.store(value, delta);
        },
    );
    largest.reduce_max().wide()
}

/// The minimum and the maximum of `values`, widened if necessary to include zero.
pub(crate) fn range<T: Real>(values: &[T]) -> [f64; 2] {
    dispatch!(Level::new(), simd => range_with(simd, values))
}

#[inline(always)]
fn range_with<T: Real, S: Simd>(simd: S, values: &[T]) -> [f64; 2] {
    let zero = Vector::<T, S>::splat(simd, T::zero());
    let mut below = zero;
    let mut above = zero;
    for_lanes::<T, S>(
        simd,
        values.len(),
        #[inline(always)]
        |lanes| {
            let value = lanes.load(values);
            below = below.max(-value);
            above = above.max(value);
        },
    );
    [-below.reduce_max().wide(), above.reduce_max().wide()]
}

/// Returns Σδ², Σ|ψ|²|other|² and the largest |ψ|². It adds in the precision `T`, and is meant for some thousands of
/// cells at a time.
pub(crate) fn density_sums<T: Real>(psi: &[Complex<T>], other: &[Complex<T>]) -> [f64; 3] {
    dispatch!(Level::new(), simd => density_sums_with(simd, psi, other))
}

#[inline(always)]
fn density_sums_with<T: Real, S: Simd>(simd: S, psi: &[Complex<T>], other: &[Complex<T>]) -> [f64; 3] {
    let zero = Vector::<T, S>::splat(simd, T::zero());
    let mut squares = zero;
    let mut products = zero;
    let mut largest = zero;
    for_lanes::<T, S>(
        simd,
        psi.len(),
        #[inline(always)]
        |lanes| {
            let (re, im) = lanes.load_parts(psi);
            let (other_re, other_im) = lanes.load_parts(other);
            let density = re.mul_add(re, im * im);
            let delta = density - lanes.fill(T::one());
            squares = delta.mul_add(delta, squares);
            products = density.mul_add(other_re.mul_add(other_re, other_im * other_im), products);
            largest = largest.max(density);
        },
    );
    [squares.reduce_sum(), products.reduce_sum(), largest.reduce_max()].map(T::wide)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::field::real::widen;
    use crate::field::testing::{distance, noise};

    fn kernels_match_scalar_code<T: Real>(level: Level) {
        for len in [1, 3, 8, 21, 1000] {
            let start = noise::<T>(len, 1);
            let angle: Vec<T> = noise::<T>(len, 2).iter().map(|z| z.re).collect();
            let rotated = |(&z, v): (_, &T)| widen::<T>(z) * Complex::cis(9.0 * v.wide() + 0.5);
            let expected: Vec<_> = start.iter().zip(&angle).map(rotated).collect();
            let mut psi = start.clone();
            let largest = dispatch!(level, simd => rotate_with(simd, &mut psi, &angle, 9.0, 0.5));
            assert!(distance(&psi, &expected) < 20.0 * T::EPSILON);
            assert_eq!(largest, angle.iter().map(|v| v.wide().abs()).fold(0.0, f64::max));

            let wide = angle.iter().map(|v| v.wide());
            let expected = [wide.clone().fold(0.0, f64::min), wide.fold(0.0, f64::max)];
            assert_eq!(dispatch!(level, simd => range_with(simd, &angle)), expected);

            let densities = || start.iter().map(|&z| widen(z).norm_sqr());
            let expected = [
                densities().map(|density| (density - 1.0).powi(2)).sum(),
                densities().zip(&psi).map(|(density, &z)| density * widen(z).norm_sqr()).sum(),
                densities().fold(0.0, f64::max),
            ];
            let found = dispatch!(level, simd => density_sums_with(simd, &start, &psi));
            assert!(
                found.iter().zip(expected).all(|(found, expected)| (found / expected - 1.0).abs() < 100.0 * T::EPSILON)
            );

            let mut delta = vec![T::of(f64::NAN); len];
            dispatch!(level, simd => contrast_with(simd, &start, &mut delta));
            for (&z, delta) in start.iter().zip(delta) {
                assert!((widen(z).norm_sqr() - 1.0 - delta.wide()).abs() < 4.0 * T::EPSILON);
            }
        }
    }

    #[test]
    fn kernels_match_scalar_code_on_the_best_and_the_plainest_instructions() {
        for level in [Level::new(), Level::baseline()] {
            kernels_match_scalar_code::<f32>(level);
            kernels_match_scalar_code::<f64>(level);
        }
    }
}
