//! The deterministic network's output: the mass that crosses each face of a cell. What one cell loses its neighbour
//! gains, so mass is conserved on every scale, and the longest modes stay the particles' own.

use burn::prelude::*;

use super::{Output, without_margin};
use crate::model::network::stack;
use crate::nn::mean;

/// The displacement, in cells, that a unit output stands for. Adam's first steps would overshoot with a larger one.
const CELLS_PER_OUTPUT: f32 = 0.02;
/// The weight of the relative error in the loss.
const RELATIVE_WEIGHT: f32 = 0.3;

pub(super) struct Deterministic;

impl Output for Deterministic {
    fn widths(&self) -> [usize; 2] {
        [0, 3]
    }

    fn draws(&self) -> usize {
        1
    }

    /// Rounding can leave an empty cell just below zero.
    fn base(&self, mut density: Vec<f32>, _: usize, _: usize) -> Vec<f32> {
        density.iter_mut().for_each(|density| *density = density.max(0.0));
        density
    }

    /// Each output displaces the geometric mean of the densities on the two sides of one face.
    fn density(&self, output: Tensor<5>, bases: &[&[f32]], margin: usize) -> Tensor<4> {
        let side = output.dims()[1];
        let cheap = stack(bases.iter().copied(), side, &output.device()).squeeze_dim::<4>(4);
        let move_along = |density, axis: usize| {
            let on_face = (cheap.clone() * shifted(cheap.clone(), axis, 1)).sqrt();
            let flux = output.clone().narrow(4, axis - 1, 1).squeeze_dim::<4>(4) * (on_face * CELLS_PER_OUTPUT);
            density + shifted(flux.clone(), axis, side - 1) - flux
        };
        without_margin((1..4).fold(cheap.clone(), move_along), margin)
    }

    /// The RMS error over the RMS density, which halos set, plus a share of the RMS relative error, which voids set.
    /// It is in percent, so the default clipping takes every gradient, and no one halo can throw the weights off.
    fn loss(&self, density: Tensor<4>, truth: Tensor<4>) -> Tensor<1> {
        let squared_error = (density - truth.clone()).square();
        let overall = mean(squared_error.clone()) / mean(truth.clone().square());
        let relative = mean(squared_error / (truth + 0.1).square());
        ((overall + 1e-12).sqrt() + (relative + 1e-12).sqrt() * RELATIVE_WEIGHT).mean() * 100.0
    }
}

/// Gives each node of a periodic cube the value that lies `offset` nodes further along `axis`.
fn shifted(cube: Tensor<4>, axis: usize, offset: usize) -> Tensor<4> {
    let side = cube.dims()[axis];
    Tensor::cat(vec![cube.clone().narrow(axis, offset, side - offset), cube.narrow(axis, 0, offset)], axis)
}
