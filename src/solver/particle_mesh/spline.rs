//! The piecewise cubic spline (PCS) that shares a point between four nodes on each axis.
//!
//! With fewer nodes, as in cloud-in-cell, particles that are still near their lattice feel a force whose error is of
//! the order of (kΔx)² and that no filter removes. Over many e-folds of growth it changes P(k) by several percent.

use std::array::from_fn;
use std::f64::consts::PI;

use crate::field::Real;
use crate::field::simd::*;

pub(super) const NODES: usize = 4;

/// Six times the weight of each node, as the coefficients of f³, f², f and 1. The point lies the share f of a cell past
/// the second node.
const POLYNOMIALS: [[f64; NODES]; 4] =
    [[-1.0, 3.0, -3.0, 1.0], [3.0, -6.0, 3.0, 0.0], [-3.0, 0.0, 3.0, 0.0], [1.0, 4.0, 1.0, 0.0]];

/// The weights of the four nodes.
pub(super) fn weights(f: f64) -> [f64; NODES] {
    let [a, b, c, d] = POLYNOMIALS;
    from_fn(|i| (((a[i] * f + b[i]) * f + c[i]) * f + d[i]) / 6.0)
}

/// The same polynomials, with a node in each lane of a vector.
pub(super) struct VectorSpline<T: Real, S: Simd> {
    weights: [T::Four<S>; 4],
    slopes: [T::Four<S>; 3],
}

impl<T: Real, S: Simd> VectorSpline<T, S> {
    #[inline(always)]
    pub(super) fn new(simd: S) -> Self {
        let [a, b, c, d] = POLYNOMIALS;
        let vector =
            |row: [f64; NODES], scale: f64| T::Four::from_slice(simd, &row.map(|entry| T::of(entry * scale / 6.0)));
        Self {
            weights: [vector(a, 1.0), vector(b, 1.0), vector(c, 1.0), vector(d, 1.0)],
            slopes: [vector(a, 3.0), vector(b, 2.0), vector(c, 1.0)],
        }
    }

    #[inline(always)]
    pub(super) fn weights(&self, f: T) -> T::Four<S> {
        let [a, b, c, d] = self.weights;
        a.mul_add(f, b).mul_add(f, c).mul_add(f, d)
    }

    /// The derivatives of the weights.
    #[inline(always)]
    pub(super) fn slopes(&self, f: T) -> T::Four<S> {
        let [a, b, c] = self.slopes;
        a.mul_add(f, b).mul_add(f, c)
    }
}

/// The factor W by which the spline multiplies a mode with this number of `turns` in a cell, along one axis.
pub(crate) fn window(turns: f64) -> f64 {
    if turns == 0.0 { 1.0 } else { ((PI * turns).sin() / (PI * turns)).powi(NODES as i32) }
}

/// The factor that undoes the windows of a deposit and of a force, along one axis. It is Hockney and Eastwood's optimal
/// W²/(ΣW²)², with the sum over aliases, since 1/W² would amplify those.
pub(super) fn influence(turns: f64) -> f64 {
    let with_aliases: f64 = (-3..=3).map(|alias| window(turns + f64::from(alias)).powi(2)).sum();
    (window(turns) / with_aliases).powi(2)
}
