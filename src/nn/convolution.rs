//! Convolutions of `[batch, x, y, z, channels]`, with bias, skip and activation fused in.

use burn::backend::TensorMetadata;
use burn::prelude::*;
use burn::tensor::activation::leaky_relu;
use burn::tensor::module::{conv_transpose3d, conv3d};
use burn::tensor::ops::{ConvOptions, ConvTransposeOptions};
use itertools::izip;
use rayon::prelude::*;

use super::autodiff;
use super::autodiff::{Buffer, Operator, from_values};
use super::winograd::{Kernel, Padding, Pass};
use crate::field::simd::Level;

/// By its slope below zero.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Activation(f32);

impl Activation {
    pub(crate) const NONE: Self = Self(1.0);
    pub(crate) const LEAKY: Self = Self(0.2);
    pub(crate) const RELU: Self = Self(0.0);
}

/// `activation(weights ∗ input + bias + skip)`, for weights `[taps, inputs, outputs]` and a bias
/// `[1, 1, outputs]`. A periodic volume can be halved only if its sides are even.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Convolution {
    pub kernel: Kernel,
    pub padding: Padding,
    pub activation: Activation,
}

impl Convolution {
    pub(crate) fn apply(
        self,
        input: Tensor<5>,
        weights: Tensor<3>,
        bias: Tensor<3>,
        skip: Option<Tensor<5>>,
    ) -> Tensor<5> {
        match autodiff::is_on_cpu(&input) {
            true => self.winograd(Level::new(), input, weights, bias, skip),
            false => self.plain(input, weights, bias, skip),
        }
    }

    pub(super) fn winograd(
        self,
        level: Level,
        input: Tensor<5>,
        weights: Tensor<3>,
        bias: Tensor<3>,
        skip: Option<Tensor<5>>,
    ) -> Tensor<5> {
        let is_odd = input.dims()[1..4].iter().any(|side| side % 2 == 1);
        assert!(!(is_odd && self.kernel == Kernel::Halve && self.padding == Padding::Periodic));
        // An operator has a fixed number of inputs, so the bias stands in for a missing skip.
        let operator = Winograd { layer: self, level, has_skip: skip.is_some() };
        let skip = skip.map_or_else(|| bias.clone().into(), Into::into);
        autodiff::apply(operator, [input.into(), weights.into(), bias.into(), skip])
    }

    pub(super) fn plain(
        self,
        input: Tensor<5>,
        weights: Tensor<3>,
        bias: Tensor<3>,
        skip: Option<Tensor<5>>,
    ) -> Tensor<5> {
        let side = self.kernel.side();
        let [_, from, to] = weights.dims();
        let weights = weights.reshape([side, side, side, from, to]);
        let bias = Some(bias.reshape([to]));
        let wrap = |x: Tensor<5>, axis: usize| {
            let len = x.dims()[axis];
            Tensor::cat(vec![x.clone().narrow(axis, len - 1, 1), x.clone(), x.narrow(axis, 0, 1)], axis)
        };
        let wraps = self.padding == Padding::Periodic && self.kernel != Kernel::Point;
        let input = if wraps { [1, 2, 3].into_iter().fold(input, wrap) } else { input }.permute([0, 4, 1, 2, 3]);
        let output = if self.kernel == Kernel::Double {
            let options = ConvTransposeOptions::new([2; 3], [if wraps { 3 } else { 1 }; 3], [0; 3], [1; 3], 1);
            conv_transpose3d(input, weights.permute([3, 4, 0, 1, 2]), bias, options)
        } else {
            let stride = 1 + usize::from(self.kernel == Kernel::Halve);
            let padding = if wraps { 0 } else { side / 2 };
            conv3d(
                input,
                weights.permute([4, 3, 0, 1, 2]),
                bias,
                ConvOptions::new([stride; 3], [padding; 3], [1; 3], 1),
            )
        };
        let sum = skip.into_iter().fold(output.permute([0, 2, 3, 4, 1]), Tensor::add);
        if self.activation == Activation::NONE { sum } else { leaky_relu(sum, self.activation.0.into()) }
    }
}

#[derive(Debug)]
struct Winograd {
    layer: Convolution,
    level: Level,
    has_skip: bool,
}

impl Winograd {
    fn pass<'a>(&self, source: &'a Buffer, weights: &'a Buffer, target_shape: [usize; 5]) -> Pass<'a> {
        Pass {
            level: self.level,
            kernel: self.layer.kernel,
            padding: self.layer.padding,
            is_backward: false,
            source: source.storage(),
            source_shape: source.shape().dims(),
            target_shape,
            weights: weights.storage(),
            bias: None,
            skip: None,
            slope: 1.0,
            wants_target: true,
            layer_input: None,
        }
    }
}

impl Operator<4> for Winograd {
    /// The input, the weights and, where it is needed for the activation's slope, the output.
    type Saved = (Buffer, Buffer, Option<Buffer>);
    const ACCUMULATES: bool = true;

    fn forward(&self, [input, weights, bias, skip]: [Buffer; 4]) -> (Buffer, Self::Saved) {
        let Convolution { kernel, activation, .. } = self.layer;
        let [taps, from, to] = weights.shape().dims();
        let shape = kernel.output(input.shape().dims(), to);
        assert!(taps == kernel.side().pow(3) && from == input.shape()[4] && bias.shape().num_elements() == to);
        assert!(!self.has_skip || skip.shape().dims() == shape);
        let bias = Some(bias.storage());
        let skip = self.has_skip.then(|| skip.storage());
        let pass = Pass { bias, skip, slope: activation.0, ..self.pass(&input, &weights, shape) };
        let output = from_values(pass.run().0, shape);
        (output.clone(), (input, weights, (activation != Activation::NONE).then_some(output)))
    }

    fn backward(
        &self,
        (input, weights, output): Self::Saved,
        mut gradient: Buffer,
        wanted: [bool; 4],
        earlier: Option<Buffer>,
    ) -> [Option<Buffer>; 4] {
        let channels = gradient.shape()[4];
        let of_bias = before_activation(&mut gradient, output, self.layer.activation.0);
        let pass = Pass {
            is_backward: true,
            skip: earlier.as_ref().map(Buffer::storage),
            wants_target: wanted[0],
            layer_input: wanted[1].then(|| input.storage()),
            ..self.pass(&gradient, &weights, input.shape().dims())
        };
        let (of_input, of_weights) = pass.run();
        [
            wanted[0].then(|| from_values(of_input, input.shape().dims::<5>())),
            wanted[1].then(|| from_values(of_weights, weights.shape().dims::<3>())),
            Some(from_values(of_bias, [1, 1, channels])),
            self.has_skip.then_some(gradient),
        ]
    }
}

/// Takes `gradient` back through the activation, and returns its sum over nodes.
fn before_activation(gradient: &mut Buffer, output: Option<Buffer>, slope: f32) -> Vec<f32> {
    let channels = gradient.shape()[4];
    let part = channels * (1usize << 14).div_ceil(channels);
    let sum = |part: &[f32]| {
        let mut sums = vec![0.0; channels];
        part.chunks_exact(channels).for_each(|node| izip!(&mut sums, node).for_each(|(sum, term)| *sum += term));
        sums
    };
    let gate = |(gradient, output): (&mut [f32], &[f32])| {
        izip!(&mut *gradient, output).for_each(|(gradient, &y)| *gradient *= if y > 0.0 { 1.0 } else { slope });
        sum(gradient)
    };
    let parts: Vec<_> = match output {
        Some(output) => {
            gradient.storage_mut().par_chunks_mut(part).zip(output.storage().par_chunks(part)).map(gate).collect()
        }
        None => gradient.storage().par_chunks(part).map(sum).collect(),
    };
    (0..channels).map(|channel| parts.iter().map(|sums| f64::from(sums[channel])).sum::<f64>() as f32).collect()
}
