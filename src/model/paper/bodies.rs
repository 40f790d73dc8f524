//! The layers between the stem and the last 1×1×1 convolution.

use burn::prelude::*;

use crate::nn::{Activation, Kernel, Layer, LayerBuilder, ResidualBlock, Weights};

enum Module {
    Layer(Layer),
    Block(ResidualBlock),
}

/// Stages in order, named `name.0`, `name.1` and so on.
pub(crate) struct Sequence(Vec<Module>);

impl Sequence {
    /// Each stage is a kernel and the width that it leads to, with `Same` for a whole block.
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
    /// Two blocks on each grid, from the coarse one to the fine one.
    pub(crate) fn super_resolution(builder: &mut LayerBuilder, c: usize, factor: usize) -> Self {
        let doubling = [(Kernel::Double, c), (Kernel::Same, c), (Kernel::Same, c)];
        let stages = [&doubling[1..], &doubling.repeat(factor.ilog2() as usize), &[(Kernel::Point, 3)]].concat();
        Self::SuperResolution(Sequence::new(builder, "body", c, &stages))
    }

    /// A U-Net with three levels.
    pub(crate) fn evolution(builder: &mut LayerBuilder, c: usize) -> Self {
        use Kernel::{Double, Halve, Point, Same};
        let deepest = (Same, 4 * c);
        Self::Evolution {
            fine: builder.block("fine", [c, c]),
            middle: Sequence::new(builder, "middle", c, &[(Halve, 2 * c), (Same, 2 * c)]),
            coarse: Sequence::new(
                builder,
                "coarse",
                2 * c,
                &[(Halve, 4 * c), deepest, deepest, deepest, (Double, 2 * c)],
            ),
            rise: Sequence::new(builder, "rise", 4 * c, &[(Same, 2 * c), (Double, c)]),
            head: Sequence::new(builder, "head", 2 * c, &[(Same, c), (Same, c), (Point, 3)]),
        }
    }

    pub(crate) fn forward(&self, weights: &Weights, input: Tensor<5>) -> Tensor<5> {
        match self {
            Self::SuperResolution(stages) => stages.forward(weights, input),
            Self::Evolution { fine, middle, coarse, rise, head } => {
                let fine = fine.forward(weights, input);
                let middle = middle.forward(weights, fine.clone());
                let risen =
                    rise.forward(weights, Tensor::cat(vec![coarse.forward(weights, middle.clone()), middle], 4));
                head.forward(weights, Tensor::cat(vec![risen, fine], 4))
            }
        }
    }
}
