//! Convolutions of `[batch, x, y, z, channels]`, with bias, skip and activation fused in.

use burn::backend::TensorMetadata;
use burn::prelude::*;
use itertools::izip;
use rayon::prelude::*;

use super::autodiff;
use super::autodiff::{Buffer, Operator, from_values};
use super::winograd::{Kernel, Padding, Pass};
use crate::field::simd::Level;

/// A leaky ReLU, given by its slope below zero.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Activation(pub(super) f32);

impl Activation {
    pub(crate) const NONE: Self = Self(1.0);
    pub(crate) const LEAKY: Self = Self(0.2);
    pub(crate) const RELU: Self = Self(0.0);
}

/// The least precision with which a convolution may multiply. Sums are always in f32.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Arithmetic {
    F32,
    /// Factors with ten bits of mantissa, on a device that has tensor cores for them.
    Tf32,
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
    #[cfg_attr(not(feature = "gpu"), expect(unused_variables))]
    pub(crate) fn apply(
        self,
        arithmetic: Arithmetic,
        input: Tensor<5>,
        weights: Tensor<3>,
        bias: Tensor<3>,
        skip: Option<Tensor<5>>,
    ) -> Tensor<5> {
        let [taps, in_channels, out_channels] = weights.dims();
        assert!(
            taps == self.kernel.side().pow(3) && in_channels == input.dims()[4] && bias.dims() == [1, 1, out_channels]
        );
        assert!(skip.iter().all(|skip| skip.dims() == self.kernel.output(input.dims(), out_channels)));
        let is_odd = input.dims()[1..4].iter().any(|side| side % 2 == 1);
        assert!(!(is_odd && self.kernel == Kernel::Halve && self.padding == Padding::Periodic));
        #[cfg(feature = "gpu")]
        if !autodiff::is_on_cpu(&input) {
            return self.on_gpu(arithmetic, input, weights, bias, skip);
        }
        self.winograd(Level::new(), input, weights, bias, skip)
    }

    /// Runs the CPU kernel with the SIMD instructions of `level`.
    pub(super) fn winograd(
        self,
        level: Level,
        input: Tensor<5>,
        weights: Tensor<3>,
        bias: Tensor<3>,
        skip: Option<Tensor<5>>,
    ) -> Tensor<5> {
        // An operator has a fixed number of inputs, so the bias stands in for a missing skip.
        let operator = Winograd { layer: self, level, has_skip: skip.is_some() };
        let skip = skip.map_or_else(|| bias.clone().into(), Into::into);
        autodiff::apply(operator, [input.into(), weights.into(), bias.into(), skip])
    }

    /// Computes the same convolution with Burn's operations.
    #[cfg(test)]
    pub(super) fn plain(
        self,
        input: Tensor<5>,
        weights: Tensor<3>,
        bias: Tensor<3>,
        skip: Option<Tensor<5>>,
    ) -> Tensor<5> {
        use burn::tensor::activation::leaky_relu;
        use burn::tensor::module::{conv_transpose3d, conv3d};
        use burn::tensor::ops::{ConvOptions, ConvTransposeOptions};

        let side = self.kernel.side();
        let [_, in_channels, out_channels] = weights.dims();
        let weights = weights.reshape([side, side, side, in_channels, out_channels]);
        let bias = Some(bias.reshape([out_channels]));
        let wrap = |x: Tensor<5>, axis: usize| {
            let len = x.dims()[axis];
            Tensor::cat(vec![x.clone().narrow(axis, len - 1, 1), x.clone(), x.narrow(axis, 0, 1)], axis)
        };
        let is_wrapped = self.padding == Padding::Periodic && self.kernel != Kernel::Point;
        let input = if is_wrapped { [1, 2, 3].into_iter().fold(input, wrap) } else { input }.permute([0, 4, 1, 2, 3]);
        let output = if self.kernel == Kernel::Double {
            let options = ConvTransposeOptions::new([2; 3], [if is_wrapped { 3 } else { 1 }; 3], [0; 3], [1; 3], 1);
            conv_transpose3d(input, weights.permute([3, 4, 0, 1, 2]), bias, options)
        } else {
            let stride = 1 + usize::from(self.kernel == Kernel::Halve);
            let padding = if is_wrapped { 0 } else { side / 2 };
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

/// The CPU kernel as an operator on the input, the weights, the bias and the skip.
#[derive(Debug)]
struct Winograd {
    layer: Convolution,
    level: Level,
    has_skip: bool,
}

impl Winograd {
    /// Returns a forward pass with no bias, skip or activation, whose fields the callers override.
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
            negative_slope: 1.0,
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
        let shape = kernel.output(input.shape().dims(), weights.shape()[2]);
        let bias = Some(bias.storage());
        let skip = self.has_skip.then(|| skip.storage());
        let pass = Pass { bias, skip, negative_slope: activation.0, ..self.pass(&input, &weights, shape) };
        let output = from_values(pass.run().0, shape);
        (output.clone(), (input, weights, (activation != Activation::NONE).then_some(output)))
    }

    fn backward(
        &self,
        (input, weights, output): Self::Saved,
        mut gradient: Buffer,
        needs_gradient: [bool; 4],
        accumulated: Option<Buffer>,
    ) -> [Option<Buffer>; 4] {
        let channels = gradient.shape()[4];
        let bias_gradient = activation_backward(&mut gradient, output, self.layer.activation.0);
        let pass = Pass {
            is_backward: true,
            skip: accumulated.as_ref().map(Buffer::storage),
            wants_target: needs_gradient[0],
            layer_input: needs_gradient[1].then(|| input.storage()),
            ..self.pass(&gradient, &weights, input.shape().dims())
        };
        let (input_gradient, weight_gradient) = pass.run();
        [
            needs_gradient[0].then(|| from_values(input_gradient, input.shape().dims::<5>())),
            needs_gradient[1].then(|| from_values(weight_gradient, weights.shape().dims::<3>())),
            Some(from_values(bias_gradient, [1, 1, channels])),
            self.has_skip.then_some(gradient),
        ]
    }
}

/// Backpropagates `gradient` through the activation, in place. Returns its sum over nodes, which is the gradient of the
/// bias. `output` is `None` if there is no activation.
fn activation_backward(gradient: &mut Buffer, output: Option<Buffer>, negative_slope: f32) -> Vec<f32> {
    let channels = gradient.shape()[4];
    let chunk_len = channels * (1usize << 14).div_ceil(channels);
    let sum = |chunk: &[f32]| {
        let mut sums = vec![0.0; channels];
        chunk.chunks_exact(channels).for_each(|node| izip!(&mut sums, node).for_each(|(sum, term)| *sum += term));
        sums
    };
    let mask_and_sum = |(gradient, output): (&mut [f32], &[f32])| {
        izip!(&mut *gradient, output)
            .for_each(|(gradient, &y)| *gradient *= if y > 0.0 { 1.0 } else { negative_slope });
        sum(gradient)
    };
    let chunk_sums: Vec<_> = match output {
        Some(output) => gradient
            .storage_mut()
            .par_chunks_mut(chunk_len)
            .zip(output.storage().par_chunks(chunk_len))
            .map(mask_and_sum)
            .collect(),
        None => gradient.storage().par_chunks(chunk_len).map(sum).collect(),
    };
    (0..channels).map(|channel| chunk_sums.iter().map(|sums| f64::from(sums[channel])).sum::<f64>() as f32).collect()
}
