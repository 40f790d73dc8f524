//! The generative network's output: one draw of the density on the full grid, from white noise among its inputs.
//!
//! It moves mass between cells, and then shares each cell's mass among its fine nodes. So a draw conserves mass as
//! the deterministic network does.
//!
//! Its loss is the energy score of two draws. That is least when the draws have the truth's own distribution, so they
//! agree where the cheap run decides the density, and differ where it does not.

use burn::prelude::*;
use itertools::iproduct;

use super::{Output, flux, without_margin};
use crate::nn::{mean, tensor};

const NOISE_CHANNELS: usize = 4;
/// The displacement, in cells, that a unit output stands for.
const CELLS_PER_OUTPUT: f32 = 0.03;
/// The change of ln ρ that a unit output stands for.
const LOG_PER_OUTPUT: f32 = 0.3;
/// The weight of the distance between the two draws. At 1 the score is unbiased, but leaves one draw free to stray
/// wherever the other meets the truth.
const SPREAD_WEIGHT: f32 = 0.97;
/// The weight of the score of ln ρ in the loss.
const LOG_WEIGHT: f32 = 3.0;
/// A cell's density is bent away from zero once it falls to this share of the particles', so it is never negative.
const FLOOR_SHARE: f32 = 0.05;
/// The largest change of ln ρ from one cell to the next that is carried into the cells.
const MAX_SLOPE: f32 = 3.0;

pub(super) struct Generative {
    pub factor: usize,
}

/// The energy score of each sample, from a `quantity` that has two draws of each and then their truths.
fn energy_score(quantity: Tensor<4>, norm: impl Fn(Tensor<4>) -> Tensor<4>) -> Tensor<4> {
    let samples = quantity.dims()[0] / 3;
    let [first, second, truth] = [0, 1, 2].map(|part| quantity.clone().narrow(0, part * samples, samples));
    let errors = norm(first.clone() - truth.clone()) + norm(second.clone() - truth);
    (errors - norm(first - second) * SPREAD_WEIGHT) / 2.0
}

fn rms(field: Tensor<4>) -> Tensor<4> {
    (mean(field.square()) + 1e-12).sqrt()
}

impl Generative {
    /// The change of ln ρ from each cell's centre to its fine nodes, by a parabola through its neighbours along each
    /// axis. It is `[batch, x, y, z, node]`, without the `margin`.
    fn smooth_variation(&self, cells: Tensor<4>, margin: usize) -> Tensor<5> {
        let logarithm = cells.log();
        let step =
            |axis, shift| (logarithm.clone().roll_dim(shift, axis) - logarithm.clone()).clamp(-MAX_SLOPE, MAX_SLOPE);
        let neighbours = || iproduct!(1..4usize, [-1, 1]);
        let steps: Tensor<5> =
            Tensor::stack(neighbours().map(|(axis, shift)| without_margin(step(axis, shift), margin)).collect(), 4);
        let [batch, x, y, z, count] = steps.dims();
        let factor = self.factor;
        let weight = |((axis, shift), node): ((usize, i32), usize)| {
            let offset = ((node / factor.pow(3 - axis as u32) % factor) as f32 + 0.5) / factor as f32 - 0.5;
            0.5 * offset * (offset - shift as f32)
        };
        let weights = iproduct!(neighbours(), 0..factor.pow(3)).map(weight).collect();
        let weights = tensor(weights, [count, factor.pow(3)], &steps.device());
        steps.reshape([batch * x * y * z, count]).matmul(weights).reshape([batch, x, y, z, factor.pow(3)])
    }

    /// The mean over each cell's fine nodes.
    fn cell_means(&self, density: Tensor<4>) -> Tensor<4> {
        let [batch, side, ..] = density.dims();
        density.reshape([batch, side, side, side, self.factor.pow(3)]).mean_dim(4).squeeze_dim(4)
    }
}

impl Output for Generative {
    fn widths(&self) -> [usize; 2] {
        [NOISE_CHANNELS, flux::CHANNELS + self.factor.pow(3)]
    }

    fn draws(&self) -> usize {
        2
    }

    fn reach(&self) -> usize {
        2
    }

    /// After the displacements, a cell has one channel for each of its fine nodes, which corrects the logarithm there.
    fn density(&self, cheap: Tensor<4>, output: Tensor<5>, margin: usize) -> Tensor<4> {
        let moved = flux::moved(&cheap, &output, CELLS_PER_OUTPUT);
        let cells = (moved.clone() + (moved.square() + (cheap * FLOOR_SHARE).square() + 1e-8).sqrt()) / 2.0;
        let nodes = self.factor.pow(3);
        let correction = without_margin(output, margin).narrow(4, flux::CHANNELS, nodes) * LOG_PER_OUTPUT;
        let shares = (self.smooth_variation(cells.clone().detach().clamp_min(1e-4), margin) + correction)
            .clamp(-20.0, 20.0)
            .exp();
        let scale = without_margin(cells, margin).unsqueeze_dim::<5>(4) / shares.clone().mean_dim(4);
        (shares * scale).flatten(3, 4)
    }

    /// The scores of ln ρ, which voids set, and of ρ and its mean in each cell, which halos set. Each is relative, and
    /// the sum is in percent.
    fn loss(&self, density: Tensor<4>, truth: Tensor<4>) -> Tensor<1> {
        let all = Tensor::cat(vec![density, truth.clone()], 0);
        let of_logarithm = energy_score((all.clone() + 0.01).log(), |gap| mean(gap.abs()));
        let of_density = energy_score(all.clone(), rms) + energy_score(self.cell_means(all), rms);
        (of_logarithm * LOG_WEIGHT + of_density / rms(truth)).mean() * 100.0
    }
}
