//! Convolution layers and residual blocks. They hold only the ids of their parameters, and the values are passed to
//! `forward` as [`Weights`].

use burn::prelude::*;

use super::convolution::{Activation, Convolution};
use super::gate::gate;
use super::weights::{Parameter, ParameterId, ParameterList, Weights};
use super::winograd::{Kernel, Padding};

pub(crate) struct Layer {
    operator: Convolution,
    pub weight: ParameterId,
    pub bias: ParameterId,
}

impl Layer {
    pub(crate) fn forward(&self, weights: &Weights, input: Tensor<5>) -> Tensor<5> {
        self.forward_with(weights[self.weight].clone(), weights, input, None)
    }

    /// Runs the layer with `taps` in place of its weight tensor, and with a `skip` that is added before the activation.
    pub(crate) fn forward_with(
        &self,
        taps: Tensor<3>,
        weights: &Weights,
        input: Tensor<5>,
        skip: Option<Tensor<5>>,
    ) -> Tensor<5> {
        self.operator.apply(weights.arithmetic, input, taps, weights[self.bias].clone(), skip)
    }
}

/// `relu(second(leaky(first x)) + skip x)`, where `skip` is 1×1×1 if the width changes.
pub(crate) struct ResidualBlock {
    first: Layer,
    second: Layer,
    skip: Option<Layer>,
}

impl ResidualBlock {
    pub(crate) fn forward(&self, weights: &Weights, input: Tensor<5>) -> Tensor<5> {
        let hidden = self.first.forward(weights, input.clone());
        let skip = self.skip.iter().fold(input, |input, skip| skip.forward(weights, input));
        self.second.forward_with(weights[self.second.weight].clone(), weights, hidden, Some(skip))
    }
}

/// `x + second(first x · g/√(1 + g²))`, with a 1×1×1 gate g. The equations consist of products of fields, and a gate
/// learns those far sooner than a ReLU does.
struct GatedBlock {
    first: Layer,
    gate: Layer,
    second: Layer,
}

impl GatedBlock {
    fn forward(&self, weights: &Weights, input: Tensor<5>) -> Tensor<5> {
        let gated = gate(self.first.forward(weights, input.clone()), self.gate.forward(weights, input.clone()));
        self.second.forward_with(weights[self.second.weight].clone(), weights, gated, Some(input))
    }
}

/// A periodic convolution, some gated blocks and another convolution. Its output is zero until it is trained.
pub(crate) struct GatedStack {
    pub parameters: ParameterList,
    stem: Layer,
    blocks: Vec<GatedBlock>,
    head: Layer,
}

impl GatedStack {
    pub(crate) fn new([in_channels, out_channels]: [usize; 2], channels: usize, blocks: usize) -> Self {
        let mut builder = LayerBuilder::new(Padding::Periodic);
        // The path past the blocks is linear, as most of a correction is.
        let stem = builder.layer("stem", Kernel::Same, [in_channels, channels], Activation::NONE);
        let blocks = (0..blocks).map(|i| builder.gated_block(&format!("blocks.{i}"), channels)).collect();
        builder.gain = 0.0;
        let head = builder.layer("head", Kernel::Same, [channels, out_channels], Activation::NONE);
        Self { parameters: builder.parameters, stem, blocks, head }
    }

    /// The number of nodes, to each side, that an output depends on.
    pub(crate) fn receptive_radius(&self) -> usize {
        2 + 2 * self.blocks.len()
    }

    pub(crate) fn forward(&self, weights: &Weights, input: Tensor<5>) -> Tensor<5> {
        let hidden = self.blocks.iter().fold(self.stem.forward(weights, input), |x, block| block.forward(weights, x));
        self.head.forward(weights, hidden)
    }
}

/// Builds layers and lists their parameters, with PyTorch's names, shapes and initialisation.
pub(crate) struct LayerBuilder {
    pub parameters: ParameterList,
    padding: Padding,
    /// Multiplies the initial values of the layers that are added next.
    pub gain: f32,
}

impl LayerBuilder {
    pub(crate) fn new(padding: Padding) -> Self {
        Self { parameters: ParameterList::default(), padding, gain: 1.0 }
    }

    pub(crate) fn layer(&mut self, name: &str, kernel: Kernel, widths: [usize; 2], activation: Activation) -> Layer {
        self.add(name, kernel, &[kernel.side(); 3], widths, activation)
    }

    /// A 1×1×1 convolution that is stored as a matrix.
    pub(crate) fn linear(&mut self, name: &str, widths: [usize; 2], activation: Activation) -> Layer {
        self.add(name, Kernel::Point, &[], widths, activation)
    }

    pub(crate) fn block(&mut self, name: &str, [in_channels, out_channels]: [usize; 2]) -> ResidualBlock {
        ResidualBlock {
            first: self.layer(&format!("{name}.first"), Kernel::Same, [in_channels, out_channels], Activation::LEAKY),
            second: self.layer(&format!("{name}.second"), Kernel::Same, [out_channels, out_channels], Activation::RELU),
            skip: (in_channels != out_channels).then(|| {
                self.layer(&format!("{name}.skip"), Kernel::Point, [in_channels, out_channels], Activation::NONE)
            }),
        }
    }

    fn gated_block(&mut self, name: &str, width: usize) -> GatedBlock {
        let [first, gate, second] = [("first", Kernel::Same), ("gate", Kernel::Point), ("second", Kernel::Same)]
            .map(|(part, kernel)| self.layer(&format!("{name}.{part}"), kernel, [width; 2], Activation::NONE));
        GatedBlock { first, gate, second }
    }

    fn add(
        &mut self,
        name: &str,
        kernel: Kernel,
        stored_kernel_shape: &[usize],
        [in_channels, out_channels]: [usize; 2],
        activation: Activation,
    ) -> Layer {
        let tap_count = kernel.side().pow(3);
        let inputs_first = kernel == Kernel::Double;
        let stored_widths = if inputs_first { [in_channels, out_channels] } else { [out_channels, in_channels] };
        let bound = self.gain / ((tap_count * stored_widths[1]) as f32).sqrt();
        let mut add = |part: &str, shape, stored_shape| {
            self.parameters.add(Parameter { name: format!("{name}.{part}"), shape, stored_shape, inputs_first, bound })
        };
        Layer {
            operator: Convolution { kernel, padding: self.padding, activation },
            weight: add(
                "weight",
                [tap_count, in_channels, out_channels],
                [&stored_widths, stored_kernel_shape].concat(),
            ),
            bias: add("bias", [1, 1, out_channels], vec![out_channels]),
        }
    }
}
