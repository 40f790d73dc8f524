//! The layers of the paper's networks that follow the stem, up to the last 1×1×1 convolution.

use burn::prelude::*;

use crate::nn::{Activation, Kernel, Layer, LayerBuilder, ResidualBlock, Weights};

enum Module {
    Layer(Layer),
    Block(ResidualBlock),
}

/// Modules that run in order, named `name.0`, `name.1` and so on.
pub(crate) struct Sequence(Vec<Module>);

impl Sequence {
    /// Builds a module for each stage, which is a kernel and its output width. `Kernel::Same` stands for a whole
    /// residual block.
    fn new(builder: &mut LayerBuilder, name: &str, mut width: usize, stages: &[(Kernel, usize)]) -> Self {
        let stage = |(index, &(kernel, to)): (usize, &(Kernel, usize))| {
            let name = format!("{name}.{index}");
            let widths = [std::mem::replace(&mut width, to), to];
            match kernel {
                Kernel::Same => Module::Block(builder.block(&name, widths)),
                _ => Module::Layer(builder.layer(&name, kernel, widths, Activation::NONE)),
            }
        };
        Self(stages.iter().enumerate().map(stage).collect())
    }

    fn forward(&self, weights: &Weights, input: Tensor<5>) -> Tensor<5> {
        self.0.iter().fold(input, |x, stage| match stage {
            Module::Layer(layer) => layer.forward(weights, x),
            Module::Block(block) => block.forward(weights, x),
        })
    }
}

pub(crate) enum Body {
    SuperResolution(Sequence),
    Evolution { fine: ResidualBlock, middle: Sequence, coarse: Sequence, rise: Sequence, head: Sequence },
}

impl Body {
    /// Builds two residual blocks on each grid, from the coarse one to the fine one.
    pub(crate) fn super_resolution(builder: &mut LayerBuilder, channels: usize, factor: usize) -> Self {
        let doubling = [(Kernel::Double, channels), (Kernel::Same, channels), (Kernel::Same, channels)];
        let stages = [&doubling[1..], &doubling.repeat(factor.ilog2() as usize), &[(Kernel::Point, 3)]].concat();
        Self::SuperResolution(Sequence::new(builder, "body", channels, &stages))
    }

    /// A U-Net with three levels.
    pub(crate) fn evolution(builder: &mut LayerBuilder, channels: usize) -> Self {
        use Kernel::{Double, Halve, Point, Same};
        let deepest = (Same, 4 * channels);
        Self::Evolution {
            fine: builder.block("fine", [channels, channels]),
            middle: Sequence::new(builder, "middle", channels, &[(Halve, 2 * channels), (Same, 2 * channels)]),
            coarse: Sequence::new(
                builder,
                "coarse",
                2 * channels,
                &[(Halve, 4 * channels), deepest, deepest, deepest, (Double, 2 * channels)],
            ),
            rise: Sequence::new(builder, "rise", 4 * channels, &[(Same, 2 * channels), (Double, channels)]),
            head: Sequence::new(builder, "head", 2 * channels, &[(Same, channels), (Same, channels), (Point, 3)]),
        }
    }

    pub(crate) fn forward(&self, weights: &Weights, input: Tensor<5>) -> Tensor<5> {
        match self {
            Self::SuperResolution(stages) => stages.forward(weights, input),
            Self::Evolution { fine, middle, coarse, rise, head } => {
                let fine = fine.forward(weights, input);
                let middle = middle.forward(weights, fine.clone());
                let upsampled =
                    rise.forward(weights, Tensor::cat(vec![coarse.forward(weights, middle.clone()), middle], 4));
                head.forward(weights, Tensor::cat(vec![upsampled, fine], 4))
            }
        }
    }
}
