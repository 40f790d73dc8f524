//! The deterministic network's output: the smoothed density, on the cheap run's grid.

use burn::prelude::*;

use super::{Output, flux, without_margin};
use crate::nn::mean;

/// The displacement, in cells, that a unit output stands for. Adam's first steps would overshoot with a larger one.
const CELLS_PER_OUTPUT: f32 = 0.02;
/// The weight of the relative error in the loss.
const RELATIVE_WEIGHT: f32 = 0.3;

pub(super) struct Deterministic;

impl Output for Deterministic {
    fn widths(&self) -> [usize; 2] {
        [0, flux::CHANNELS]
    }

    fn draws(&self) -> usize {
        1
    }

    fn reach(&self) -> usize {
        1
    }

    fn density(&self, cheap: Tensor<4>, output: Tensor<5>, margin: usize) -> Tensor<4> {
        without_margin(flux::moved(&cheap, &output, CELLS_PER_OUTPUT), margin)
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
