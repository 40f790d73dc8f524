//! A convolution on a GPU, as an operator that launches the kernels of [`implicit_gemm`].

use burn::backend::{Cube, TensorMetadata};
use burn::prelude::Tensor;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::{BufferArg, CubeCount, CubeDim};

use super::implicit_gemm::{self, EpilogueLaunch, Gather, SidesLaunch, StepsLaunch, WARP_SIDE};
use super::tile::{THREADS, TILE_QUADS, WARPS, has_tensor_cores};
use super::{empty, to_buffer};
use crate::field::gpu::buffer_arg;
use crate::nn::autodiff::{self, Operator};
use crate::nn::convolution::{Activation, Convolution};
use crate::nn::{Arithmetic, Kernel};

/// The weights' gradient is summed in enough parts to give this many warps work.
const WANTED_WARPS: usize = 4096;
/// A part has at least this many steps, so that storing its sums costs little beside computing them.
const MIN_STEPS_PER_PART: usize = 32;
/// About this many threads sum the bias's gradient.
const BIAS_THREADS: usize = 1 << 18;

impl Convolution {
    /// The kernels take channels four at a time, so other widths are padded with zeros.
    pub(in crate::nn) fn on_gpu(
        self,
        arithmetic: Arithmetic,
        input: Tensor<5>,
        weights: Tensor<3>,
        bias: Tensor<3>,
        skip: Option<Tensor<5>>,
    ) -> Tensor<5> {
        let out_channels = weights.dims()[2];
        let operator = ImplicitGemm { layer: self, arithmetic, has_skip: skip.is_some() };
        let (weights, bias) = (pad_to_quads(pad_to_quads(weights, 1), 2), pad_to_quads(bias, 2));
        let skip = skip.map_or_else(|| bias.clone().into(), |skip| pad_to_quads(skip, 4).into());
        let output: Tensor<5> =
            autodiff::apply(operator, [pad_to_quads(input, 4).into(), weights.into(), bias.into(), skip]);
        if out_channels.is_multiple_of(4) { output } else { output.narrow(4, 0, out_channels) }
    }
}

fn pad_to_quads<const D: usize>(tensor: Tensor<D>, axis: usize) -> Tensor<D> {
    let mut shape = tensor.dims();
    shape[axis] = shape[axis].next_multiple_of(4) - shape[axis];
    if shape[axis] == 0 {
        return tensor;
    }
    let zeros = Tensor::zeros(shape, &tensor.device());
    Tensor::cat(vec![tensor, zeros], axis)
}

fn quads(buffer: &CubeTensor) -> BufferArg {
    buffer_arg::<[f32; 4]>(&buffer.handle)
}

fn sides(volume: &CubeTensor) -> SidesLaunch {
    let [_, x, y, z, _] = volume.shape().dims();
    SidesLaunch::new(x, y, z)
}

/// Swaps the input and the output channels of weights.
fn transposed(weights: CubeTensor) -> CubeTensor {
    to_buffer(Tensor::<3>::from_primitive::<Cube>(weights).swap_dims(1, 2))
}

/// Rearranges weights so that each quad holds two output channels for each of two input channels.
fn packed(weights: &CubeTensor) -> CubeTensor {
    let [taps, inputs, outputs] = weights.shape().dims();
    let weights = Tensor::<3>::from_primitive::<Cube>(weights.clone());
    to_buffer(weights.reshape([taps * inputs / 2, 2, outputs / 4, 2, 2]).swap_dims(1, 3))
}

/// Sums `[parts, len]` over its parts.
fn sum_parts(parts: CubeTensor, shape: [usize; 3]) -> CubeTensor {
    to_buffer(Tensor::<2>::from_primitive::<Cube>(parts).sum_dim(0).reshape(shape))
}

/// The operator on the input, the weights, the bias and the skip.
#[derive(Debug)]
struct ImplicitGemm {
    layer: Convolution,
    arithmetic: Arithmetic,
    has_skip: bool,
}

impl ImplicitGemm {
    fn gather(&self, is_transposed: bool, source: &CubeTensor, target: &CubeTensor) -> Gather {
        Gather {
            kernel: self.layer.kernel,
            padding: self.layer.padding,
            is_transposed,
            source_quads: source.shape()[4] / 4,
            target_quads: target.shape()[4] / 4,
            arithmetic: if has_tensor_cores(&source.client) { self.arithmetic } else { Arithmetic::F32 },
        }
    }

    /// Computes `activation(weights ∗ source + bias + skip)`, which has the given `shape`.
    fn convolve(
        &self,
        is_transposed: bool,
        [source, weights]: [&CubeTensor; 2],
        [bias, skip]: [Option<&CubeTensor>; 2],
        activation: Activation,
        shape: [usize; 5],
    ) -> CubeTensor {
        let target = empty(source, shape);
        let gather = self.gather(is_transposed, source, &target);
        let [batch, x, y, z, _] = shape;
        let [x, y, z] =
            [(x, WARPS), (y, WARP_SIDE), (z, WARP_SIDE)].map(|(side, nodes)| side.div_ceil(gather.phases() * nodes));
        let blocks = [z * gather.phases().pow(3) * gather.target_quads.div_ceil(TILE_QUADS), y, x * batch];
        let [bias_arg, skip_arg] = [bias, skip].map(|term| quads(term.unwrap_or(weights)));
        let epilogue =
            EpilogueLaunch::new(bias_arg, skip_arg, bias.is_some().into(), skip.is_some().into(), activation.0);
        // SAFETY: `Convolution::apply` has checked that the shapes agree, and the kernel keeps within them.
        unsafe {
            implicit_gemm::convolve::launch_unchecked(
                &source.client,
                CubeCount::Static(blocks[0] as u32, blocks[1] as u32, blocks[2] as u32),
                CubeDim::new_1d(THREADS as u32),
                quads(source),
                sides(source),
                quads(&packed(weights)),
                epilogue,
                quads(&target),
                sides(&target),
                batch,
                gather,
            );
        }
        target
    }

    /// Returns `[taps, source channels, target channels]`: for each tap, the sum over the target's nodes of the
    /// products with the source's nodes that they read.
    fn correlate(&self, source: &CubeTensor, target: &CubeTensor) -> CubeTensor {
        let gather = self.gather(false, source, target);
        let shape = [self.layer.kernel.side().pow(3), source.shape()[4], target.shape()[4]];
        let warps_per_part =
            shape[0] * gather.source_quads.div_ceil(TILE_QUADS) * gather.target_quads.div_ceil(TILE_QUADS);
        let [batch, x, y, z, _] = target.shape().dims();
        let steps = batch * x * y * z.div_ceil(WARP_SIDE);
        let per_part = steps.div_ceil((WANTED_WARPS / warps_per_part).max(1)).max(MIN_STEPS_PER_PART);
        let parts = steps.div_ceil(per_part);
        let sums = empty(source, [parts, shape.iter().product()]);
        // SAFETY: the volumes are a convolution's input and output, and only the warps of the `parts` store their sums.
        unsafe {
            implicit_gemm::correlate::launch_unchecked(
                &source.client,
                CubeCount::new_1d((parts * warps_per_part).div_ceil(WARPS) as u32),
                CubeDim::new_1d(THREADS as u32),
                quads(source),
                sides(source),
                quads(target),
                StepsLaunch::new(x, y, z.div_ceil(WARP_SIDE), z, steps, per_part),
                quads(&sums),
                gather,
            );
        }
        sum_parts(sums, shape)
    }

    /// Backpropagates `gradient` through the activation. Returns the result and its sum over nodes, which is the
    /// gradient of the bias. `output` is `None` if there is no activation.
    fn activation_backward(&self, gradient: CubeTensor, output: Option<CubeTensor>) -> (CubeTensor, CubeTensor) {
        let shape = gradient.shape().dims::<5>();
        let (len, node_quads) = (gradient.shape().num_elements() / 4, shape[4] / 4);
        let parts = BIAS_THREADS.min(len.div_ceil(16)).div_ceil(node_quads);
        let sums = empty(&gradient, [parts, shape[4]]);
        let result = empty(&gradient, if output.is_some() { shape } else { [1, 1, 1, 1, 4] });
        // SAFETY: the volumes that the kernel touches have `len` quads, and `sums` has one for each of its threads.
        unsafe {
            implicit_gemm::activation_backward::launch_unchecked(
                &gradient.client,
                CubeCount::new_1d((parts * node_quads).div_ceil(THREADS) as u32),
                CubeDim::new_1d(THREADS as u32),
                quads(&gradient),
                quads(output.as_ref().unwrap_or(&gradient)),
                quads(&result),
                quads(&sums),
                len,
                parts * node_quads,
                self.layer.activation.0,
                output.is_some(),
            );
        }
        (if output.is_some() { result } else { gradient }, sum_parts(sums, [1, 1, shape[4]]))
    }
}

impl Operator<4, Cube> for ImplicitGemm {
    /// The input, the weights and, where it is needed for the activation's slope, the output.
    type Saved = (CubeTensor, CubeTensor, Option<CubeTensor>);
    const ACCUMULATES: bool = true;

    fn forward(&self, [input, weights, bias, skip]: [CubeTensor; 4]) -> (CubeTensor, Self::Saved) {
        let Convolution { kernel, activation, .. } = self.layer;
        let shape = kernel.output(input.shape().dims(), weights.shape()[2]);
        let terms = [Some(&bias), self.has_skip.then_some(&skip)];
        let output = self.convolve(kernel == Kernel::Double, [&input, &weights], terms, activation, shape);
        (output.clone(), (input, weights, (activation != Activation::NONE).then_some(output)))
    }

    fn backward(
        &self,
        (input, weights, output): Self::Saved,
        gradient: CubeTensor,
        needs_gradient: [bool; 4],
        accumulated: Option<CubeTensor>,
    ) -> [Option<CubeTensor>; 4] {
        let doubles = self.layer.kernel == Kernel::Double;
        let (gradient, bias_gradient) = self.activation_backward(gradient, output);
        let input_gradient = needs_gradient[0].then(|| {
            let factors = [&gradient, &transposed(weights)];
            self.convolve(!doubles, factors, [None, accumulated.as_ref()], Activation::NONE, input.shape().dims())
        });
        let weight_gradient = needs_gradient[1].then(|| match doubles {
            true => transposed(self.correlate(&gradient, &input)),
            false => self.correlate(&input, &gradient),
        });
        [input_gradient, weight_gradient, Some(bias_gradient), self.has_skip.then_some(gradient)]
    }
}
