//! The envelope network: residual blocks of periodic convolutions on the coarse grid.

use burn::module::{Module, Param, ParamId};
use burn::prelude::*;
use burn::store::{ModuleSnapshot, SafetensorsStore};
use burn::tensor::activation::relu;
use burn::tensor::module::conv3d;
use burn::tensor::ops::ConvOptions;
use rand::RngExt;

use super::example::{INPUTS, Input, OUTPUTS};
use crate::random;

const BLOCKS: usize = 2;
/// Sets this generator apart from that of the samples.
const WEIGHTS: u64 = 0;

#[derive(Module, Debug)]
pub struct Network {
    stem: Convolution,
    blocks: Vec<Block>,
    head: Convolution,
}

#[derive(Module, Debug)]
struct Block {
    first: Convolution,
    second: Convolution,
}

/// 3 × 3 × 3, with periodic padding.
#[derive(Module, Debug)]
struct Convolution {
    weight: Param<Tensor<5>>,
    bias: Param<Tensor<1>>,
}

impl Network {
    /// The head starts at zero, so the untrained network is exactly its prior.
    pub fn new(channels: usize, seed: u64) -> Self {
        let device = &Device::flex().autodiff();
        // Burn's own generator and parameter ids differ between processes, and a resume needs neither to.
        let mut layer = 0;
        let mut convolution = |from: usize, to: usize, gain: f32| {
            layer += 1;
            let mut random = random::keyed(&[WEIGHTS, seed, layer]);
            let bound = gain * (3.0 / (27 * from) as f32).sqrt();
            let weights: Vec<f32> = (0..27 * from * to).map(|_| bound * random.random_range(-1.0..1.0)).collect();
            let weight = Tensor::from_data(TensorData::new(weights, [to, from, 3, 3, 3]), device);
            Convolution {
                weight: Param::initialized(ParamId::from(2 * layer), weight.require_grad()),
                bias: Param::initialized(ParamId::from(2 * layer + 1), Tensor::zeros([to], device).require_grad()),
            }
        };
        Self {
            stem: convolution(INPUTS, channels, 1.0),
            blocks: (0..BLOCKS)
                .map(|_| Block {
                    first: convolution(channels, channels, 1.0),
                    second: convolution(channels, channels, 0.3),
                })
                .collect(),
            head: convolution(channels, OUTPUTS, 0.0),
        }
    }

    /// `[batch, OUTPUTS, x, y, z]`. The path past the blocks is linear, as most of de-aliasing is.
    pub fn forward<'a>(&self, inputs: impl IntoIterator<Item = &'a Input>) -> Tensor<5> {
        let inputs: Vec<_> = inputs.into_iter().collect();
        let input =
            stack(inputs.iter().map(|input| &input.channels[..]), INPUTS, inputs[0].grid.n, &self.stem.bias.device());
        let mut hidden = self.stem.forward(input);
        for block in &self.blocks {
            hidden = hidden.clone() + block.second.forward(relu(block.first.forward(hidden)));
        }
        self.head.forward(hidden)
    }

    pub fn to_safetensors(&self) -> Result<Vec<u8>, String> {
        // Without metadata, whose order would differ from one save to the next.
        let mut store = SafetensorsStore::from_bytes(None).clear_metadata();
        self.save_into(&mut store).and_then(|()| store.get_bytes()).map_err(|error| error.to_string())
    }

    pub fn load_safetensors(&mut self, bytes: Vec<u8>) -> Result<(), String> {
        self.load_from(&mut SafetensorsStore::from_bytes(Some(bytes))).map(drop).map_err(|error| error.to_string())
    }
}

impl Convolution {
    fn forward(&self, input: Tensor<5>) -> Tensor<5> {
        let wrap = |x: Tensor<5>, axis: usize| {
            let n = x.dims()[axis];
            Tensor::cat(vec![x.clone().narrow(axis, n - 1, 1), x.clone(), x.narrow(axis, 0, 1)], axis)
        };
        let padded = [4, 3, 2].into_iter().fold(input, wrap);
        conv3d(padded, self.weight.val(), Some(self.bias.val()), ConvOptions::new([1; 3], [0; 3], [1; 3], 1))
    }
}

/// `[batch, channels, n, n, n]`.
pub fn stack<'a>(samples: impl Iterator<Item = &'a [f32]>, channels: usize, n: usize, device: &Device) -> Tensor<5> {
    let samples: Vec<_> = samples.collect();
    Tensor::from_data(TensorData::new(samples.concat(), [samples.len(), channels, n, n, n]), device)
}
