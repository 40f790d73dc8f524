//! The first convolution of the paper's networks, over the fields and the embedded scale factor.

use std::f64::consts::PI;

use burn::prelude::*;

use crate::nn::{Activation, Kernel, Layer, LayerBuilder, Weights};

const OCTAVES: i32 = 8;
const CONDITION_CHANNELS: usize = 64;

pub(crate) struct Stem {
    hidden: Layer,
    out: Layer,
    conv: Layer,
}

/// Embeds a scale factor as the sines and cosines of 2ʲπs, where s is ln a, mapped so that `first` gives −1 and `last`
/// gives 1.
pub(crate) fn embed(a: f64, [first, last]: [f64; 2]) -> Vec<f32> {
    let s = 2.0 * (a / first).ln() / (last / first).ln() - 1.0;
    let angles = (0..OCTAVES).map(|j| 2f64.powi(j) * PI * s);
    angles.clone().map(f64::sin).chain(angles.map(f64::cos)).map(|value| value as f32).collect()
}

impl Stem {
    /// The embedded scale factor is followed by this number of `conditions`.
    pub(crate) fn new(builder: &mut LayerBuilder, width: usize, conditions: usize, activation: Activation) -> Self {
        Self {
            hidden: builder.linear("stem.hidden", [2 * OCTAVES as usize + conditions, 128], Activation::LEAKY),
            out: builder.linear("stem.out", [128, CONDITION_CHANNELS], Activation::LEAKY),
            conv: builder.layer("stem.conv", Kernel::Same, [3 + CONDITION_CHANNELS, width], activation),
        }
    }

    /// The condition is the same at every node, so it is folded into the taps of one channel for
    /// each sample. That channel is one in its own sample, and zero in the others and the padding.
    pub(crate) fn forward(&self, weights: &Weights, fields: Tensor<5>, embedded: Tensor<5>) -> Tensor<5> {
        let [batch, x, y, z, _] = fields.dims();
        let taps = weights[self.conv.weight].clone();
        let condition =
            self.out.forward(weights, self.hidden.forward(weights, embedded)).reshape([batch, CONDITION_CHANNELS]);
        let (constants, taps) = if batch < CONDITION_CHANNELS {
            // Burn's matrix product may round to TF32 on a GPU, which would hide a physics loss's small step in a.
            let condition_taps = taps.clone().narrow(1, 3, CONDITION_CHANNELS).unsqueeze_dim::<4>(1);
            let folded =
                (condition.reshape([1, batch, CONDITION_CHANNELS, 1]) * condition_taps).sum_dim(2).squeeze_dim(2);
            (Tensor::eye(batch, &fields.device()), Tensor::cat(vec![taps.narrow(1, 0, 3), folded], 1))
        } else {
            (condition, taps)
        };
        let count = constants.dims()[1];
        let constants = constants.reshape([batch, 1, 1, 1, count]).expand([batch, x, y, z, count]);
        self.conv.forward_with(taps, weights, Tensor::cat(vec![fields, constants], 4), None)
    }
}
