//! The multiplication that a drift makes in Fourier space, on a few lines at a time.

use bytemuck::cast_slice_mut;

use crate::field::simd::*;
use crate::field::{Complex, PassTotals, Real, is_edge, signed_wavenumber};

/// The [drift](super::drift) along one axis, as the change that it makes.
pub(crate) struct DriftKernel<T> {
    /// The factors divided by the side, laid out for [`complex_mul`].
    re: Vec<T>,
    im: Vec<T>,
    /// A mask that is 1 for both parts of every mode but the constant one.
    varying: Vec<T>,
    /// A mask that is 1 for both parts of every mode beyond 3/4 of Nyquist.
    edge: Vec<T>,
}

impl<T: Real> DriftKernel<T> {
    pub(crate) fn new(side: usize) -> Self {
        Self {
            re: vec![T::zero(); 2 * side],
            im: vec![T::zero(); 2 * side],
            varying: (0..2 * side).map(|i| (i >= 2).into()).collect(),
            edge: (0..2 * side).map(|i| is_edge(signed_wavenumber(i / 2, side), side).into()).collect(),
        }
    }

    /// Sets the factors from the `change` in the mode of each wavenumber.
    pub(crate) fn set(&mut self, change: impl Fn(i64) -> Complex<f64>) {
        let side = self.re.len() / 2;
        for i in 0..side {
            let change = change(signed_wavenumber(i, side)) / side as f64;
            self.re[2 * i..][..2].fill(T::of(change.re));
            self.im[2 * i..][..2].copy_from_slice(&[T::of(-change.im), T::of(change.im)]);
        }
    }

    /// Turns the modes of some lines into the modes of their change. Returns three shares of the box's mass in these
    /// lines: the mass that varies along this axis, the mass at its edge, and the total.
    pub(crate) fn apply(&self, lines: &mut [Complex<T>]) -> PassTotals {
        dispatch!(Level::new(), simd => self.apply_with(simd, cast_slice_mut(lines)))
    }

    #[inline(always)]
    fn apply_with<S: Simd>(&self, simd: S, lines: &mut [T]) -> PassTotals {
        let len = self.re.len();
        let zero = Vector::<T, S>::splat(simd, T::zero());
        let mut varying = zero;
        let mut edge = zero;
        let mut total = zero;
        let count = lines.len() / len;
        for_lanes::<T, S>(
            simd,
            len,
            #[inline(always)]
            |lanes| {
                let re = lanes.load(&self.re);
                let im = lanes.load(&self.im);
                let mut mass = zero;
                for line in 0..count {
                    let line = &mut lines[line * len..];
                    let z = lanes.load(line);
                    mass = z.mul_add(z, mass);
                    lanes.store(complex_mul::<T, S>(simd, z, re, im), line);
                }
                varying = mass.mul_add(lanes.load(&self.varying), varying);
                edge = mass.mul_add(lanes.load(&self.edge), edge);
                total += mass;
            },
        );
        let scale = 1.0 / (len / 2).pow(4) as f64;
        let sums = [varying.reduce_sum(), edge.reduce_sum(), total.reduce_sum()];
        PassTotals::of_sums(sums.map(|sum| sum.wide() * scale))
    }
}
