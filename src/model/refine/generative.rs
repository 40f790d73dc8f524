//! The generative network's output: one draw of the density on the full grid, from white noise among its inputs.
//!
//! Its loss is the continuous ranked probability score (CRPS) of two draws. That is least when the draws have the
//! truth's own distribution, so they are sharp where the cheap run decides the density, and differ where it does not.

use burn::prelude::*;

use super::features::log_density;
use super::{Output, without_margin};
use crate::field::trilinear;
use crate::model::network::stack;
use crate::nn::mean;

const NOISE_CHANNELS: usize = 4;
/// The change of the density's logarithm that a unit output stands for.
const LOG_PER_OUTPUT: f32 = 0.15;
/// The weight of the distance between the two draws. At 1 the score is unbiased, but leaves one draw free to stray
/// wherever the other meets the truth.
const SPREAD_WEIGHT: f32 = 0.97;
/// The weight of the squared density's score in the loss.
const SQUARE_WEIGHT: f32 = 0.2;

pub(super) struct Generative {
    pub factor: usize,
}

/// The score of each sample, from a quantity that has two draws of each and then their truths.
fn crps(quantity: Tensor<4>) -> Tensor<4> {
    let samples = quantity.dims()[0] / 3;
    let [first, second, truth] = [0, 1, 2].map(|part| quantity.clone().narrow(0, part * samples, samples));
    let errors = (first.clone() - truth.clone()).abs() + (second.clone() - truth).abs();
    mean(errors - (first - second).abs() * SPREAD_WEIGHT) / 2.0
}

impl Output for Generative {
    fn widths(&self) -> [usize; 2] {
        [NOISE_CHANNELS, self.factor.pow(3)]
    }

    fn draws(&self) -> usize {
        2
    }

    /// The logarithm of the density, interpolated to the fine nodes.
    fn base(&self, density: Vec<f32>, side: usize, margin: usize) -> Vec<f32> {
        let logarithm: Vec<_> = density.into_iter().map(log_density).collect();
        let position = |node| margin as f64 - 0.5 + node as f64 / self.factor as f64;
        trilinear(&logarithm, side, self.factor * (side - 2 * margin), position)
    }

    /// Each cell has one channel for each of its fine nodes, which corrects the logarithm there.
    fn density(&self, output: Tensor<5>, bases: &[&[f32]], margin: usize) -> Tensor<4> {
        let factor = self.factor;
        let output = without_margin(output, margin);
        let [batch, side, ..] = output.dims();
        let fine = factor * side;
        let correction = output
            .reshape([batch, side, side, side, factor, factor, factor])
            .permute([0, 1, 4, 2, 5, 3, 6])
            .reshape([batch, fine, fine, fine]);
        let base = stack(bases.iter().copied(), fine, &correction.device()).squeeze_dim::<4>(4);
        (base + correction * LOG_PER_OUTPUT).clamp_max(12.0).exp()
    }

    /// The scores of ln ρ, which voids set, of ρ, and of ρ², which halos set. Each is relative, and the sum is in
    /// percent.
    fn loss(&self, density: Tensor<4>, truth: Tensor<4>) -> Tensor<1> {
        let all = Tensor::cat(vec![density, truth.clone()], 0);
        let of_logarithm = crps((all.clone() + 0.01).log());
        let of_density = crps(all.clone()) / mean(truth.clone());
        let of_square = crps(all.square()) / mean(truth.square());
        (of_logarithm + of_density + of_square * SQUARE_WEIGHT).mean() * 100.0
    }
}
