//! Complex arithmetic and short transforms, in one thread's registers.

use std::f64::consts::{PI, TAU};

use cubecl::intrinsic;
use cubecl::prelude::*;

/// A complex number, as its real and its imaginary part.
pub(super) type Pair<F> = Vector<F, Const<2>>;

/// A literal with all the digits of `F`. CubeCL's own `F::new` takes an `f32`.
#[cube]
fn literal<F: Float>(#[comptime] value: f64) -> F {
    intrinsic!(|scope| F::elem_type(scope).constant(value.into()).into())
}

#[cube]
pub(super) fn pair<F: Float>(re: F, im: F) -> Pair<F> {
    let mut z = Pair::<F>::empty();
    z.insert(0usize, re);
    z.insert(1usize, im);
    z
}

#[cube]
pub(super) fn re<F: Float>(z: Pair<F>) -> F {
    z.extract(0usize)
}

#[cube]
pub(super) fn im<F: Float>(z: Pair<F>) -> F {
    z.extract(1usize)
}

#[cube]
pub(super) fn norm_sqr<F: Float>(z: Pair<F>) -> F {
    re(z) * re(z) + im(z) * im(z)
}

#[cube]
pub(super) fn conj<F: Float>(z: Pair<F>) -> Pair<F> {
    pair(re(z), -im(z))
}

#[cube]
pub(super) fn times<F: Float>(a: Pair<F>, b: Pair<F>) -> Pair<F> {
    pair(re(a) * re(b) - im(a) * im(b), re(a) * im(b) + im(a) * re(b))
}

/// exp(2πi·turns), from the half angle. A GPU's own sine may be good to only three digits.
#[cube]
pub(super) fn cis_turns<F: Float>(turns: F, #[comptime] taylor_terms: usize) -> Pair<F> {
    let angle = (turns - (turns + F::new(0.5f32)).floor()) * literal::<F>(PI);
    let square = angle * angle;
    let mut sinc = literal::<F>(comptime![taylor_coefficient(2 * taylor_terms - 1)]);
    let mut cos = literal::<F>(comptime![taylor_coefficient(2 * taylor_terms - 2)]);
    #[unroll]
    for term in 1..taylor_terms {
        sinc = sinc * square + literal::<F>(comptime![taylor_coefficient(2 * (taylor_terms - term) - 1)]);
        cos = cos * square + literal::<F>(comptime![taylor_coefficient(2 * (taylor_terms - term) - 2)]);
    }
    let sin = sinc * angle;
    pair(F::from_int(1) - (sin + sin) * sin, (sin + sin) * cos)
}

/// The coefficient of this `power` in the series of the sine or the cosine.
fn taylor_coefficient(power: usize) -> f64 {
    (-1f64).powi(power as i32 / 2) / (1..=power).map(|factor| factor as f64).product::<f64>()
}

/// Replaces `values` by their discrete Fourier transform, without normalisation.
#[cube]
pub(super) fn transform<F: Float>(values: &mut Array<Pair<F>>, #[comptime] len: usize, #[comptime] inverse: bool) {
    let modes = modes_of::<F>(&*values, 0usize, 1usize, len, inverse);
    #[unroll]
    for k in 0..len {
        values[k] = modes[k];
    }
}

/// Cooley and Tukey's recursion, for the `len` values that lie `stride` apart from `first`. It is unrolled completely,
/// and the compiler shares the products that repeat.
#[cube]
fn modes_of<F: Float>(
    values: &Array<Pair<F>>,
    #[comptime] first: usize,
    #[comptime] stride: usize,
    #[comptime] len: usize,
    #[comptime] inverse: bool,
) -> Sequence<Pair<F>> {
    let mut modes = Sequence::new();
    if comptime![len == 1] {
        modes.push(values[first]);
    } else {
        let factor = comptime![(2..len).find(|&factor| len.is_multiple_of(factor)).unwrap_or(len)];
        let part_len = comptime![len / factor];
        let mut parts = Sequence::<Pair<F>>::new();
        #[unroll]
        for part in 0..factor {
            let start = comptime![first + part * stride];
            let part_modes = modes_of::<F>(values, start, comptime![stride * factor], part_len, inverse);
            #[unroll]
            for k in 0..part_len {
                parts.push(part_modes[k]);
            }
        }
        #[unroll]
        for k in 0..len {
            let mut sum = parts[comptime![k % part_len]];
            #[unroll]
            for part in 1..factor {
                let root = comptime![if inverse { part * k % len } else { (len - part * k % len) % len }];
                sum += times_root::<F>(parts[comptime![part * part_len + k % part_len]], root, len);
            }
            modes.push(sum);
        }
    }
    modes
}

/// z·exp(2πi·root/len). Half and quarter turns cost no product.
#[cube]
fn times_root<F: Float>(z: Pair<F>, #[comptime] root: usize, #[comptime] len: usize) -> Pair<F> {
    if comptime![root == 0] {
        z
    } else if comptime![len.is_multiple_of(2) && 2 * root >= len] {
        -times_root::<F>(z, comptime![root - len / 2], len)
    } else if comptime![4 * root == len] {
        pair(-im(z), re(z))
    } else {
        let angle = comptime![TAU * root as f64 / len as f64];
        times(z, pair(literal::<F>(comptime![angle.cos()]), literal::<F>(comptime![angle.sin()])))
    }
}
