//! A reference version of [`Filter`] for its tests, which computes the Fourier transforms as direct sums.

use std::f64::consts::TAU;

use burn::prelude::*;
use itertools::{Itertools, iproduct};

use super::filter::Filter;
use super::tensor;
use crate::field::{Complex, Modes, signed_wavenumber};

impl Filter {
    /// Applies the filter, with each axis's transform written as a product with its DFT matrix.
    pub(super) fn plain(&self, fields: Tensor<4>) -> Tensor<4> {
        let side = fields.dims()[1];
        let device = fields.device();
        let smaller_side = side.min(self.side);
        let modes = (0..smaller_side)
            .map(|i| signed_wavenumber(i, smaller_side))
            .filter(|k| side == self.side || 2 * k != -(smaller_side as i64));
        let modes = modes.collect_vec();
        let wave = |k: i64, node: usize, side: usize| Complex::cis(TAU * (k * node as i64) as f64 / side as f64);
        let forward =
            iproduct!(0..side, &modes).map(|(node, &k)| wave(-k, node, side) * self.axis_gain(k) / side as f64);
        let inverse = iproduct!(&modes, 0..self.side).map(|(&k, node)| wave(k, node, self.side));
        let radial =
            iproduct!(&modes, &modes, &modes).map(|(&x, &y, &z)| self.radial_gain(Modes::<f32>::square([x, y, z])));
        let radial =
            tensor(radial.map(|gain| gain as f32).collect(), [1, modes.len(), modes.len(), modes.len()], &device);
        let parts = match self.is_complex {
            true => [0, 1].map(|part| fields.clone().narrow(0, part, 1)),
            false => [fields.clone(), fields.zeros_like()],
        };
        let filtered = along_axes(parts, forward.collect()).map(|part| part * radial.clone());
        let [re, im] = along_axes(filtered, inverse.collect());
        if self.is_complex { Tensor::cat(vec![re, im], 0) } else { re }
    }
}

/// Multiplies the last axis by a complex matrix, and brings the next axis last, three times.
fn along_axes(parts: [Tensor<4>; 2], matrix: Vec<Complex<f64>>) -> [Tensor<4>; 2] {
    let from = parts[0].dims()[3];
    let device = parts[0].device();
    let to = matrix.len() / from;
    let [cos, sin] = [|z: &Complex<f64>| z.re as f32, |z: &Complex<f64>| z.im as f32]
        .map(|part: fn(&Complex<f64>) -> f32| tensor(matrix.iter().map(part).collect(), [from, to], &device));
    (0..3).fold(parts, |parts, _| {
        let [count, x, y, _] = parts[0].dims();
        let [re, im] = parts.map(|part| part.reshape([count * x * y, from]));
        let real = re.clone().matmul(cos.clone()) - im.clone().matmul(sin.clone());
        [real, re.matmul(sin.clone()) + im.matmul(cos.clone())]
            .map(|part| part.reshape([count, x, y, to]).permute([0, 3, 1, 2]))
    })
}
