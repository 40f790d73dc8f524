//! The two networks of the Cosmo-SPINN paper. Both map scaled (Re ψ, Im ψ, V) and a scale factor
//! to the same three fields, with zero padding.

mod bodies;
mod scaling;
mod stem;

use burn::prelude::*;

use super::layers::Builder;
use super::network::{Example, Fields, Input, Network, Question, stack};
use super::ops::{Activation, Padding, mean};
use super::settings::{MOST_VALUES, Task, Train};
use super::weights::{Layout, Weights};
use crate::field::{Snapshot, trilinear};
use bodies::Body;
pub use scaling::{Extremes, Scaling};
use stem::Stem;

/// Coarse nodes that an answer depends on, to each side.
const REACH: usize = 11;

pub struct Paper {
    layout: Layout,
    stem: Stem,
    body: Body,
    channels: usize,
    scaling: Scaling,
    /// The scale factors at which the condition is −1 and 1.
    range: [f64; 2],
    /// Multiplies the network's output.
    gain: f32,
}

impl Paper {
    pub fn new(train: &Train, scaling: Scaling, range: [f64; 2], gain: f32) -> Self {
        let builder = &mut Builder::new(Padding::Zeros);
        let c = train.channels;
        let (stem, body) = match train.task {
            Task::SuperResolution => {
                (Stem::new(builder, c, Activation::NONE), Body::super_resolution(builder, c, train.factor))
            }
            Task::Evolution => (Stem::new(builder, c, Activation::LEAKY), Body::evolution(builder, c)),
        };
        Self { layout: std::mem::take(&mut builder.layout), stem, body, channels: c, scaling, range, gain }
    }

    /// The scaled answers.
    fn forward(&self, weights: &Weights, batch: &[&Input], most_values: usize) -> Tensor<5> {
        let device = &weights.device();
        let Input { side, grid, .. } = batch[0];
        let fields = stack(batch.iter().map(|input| &input.channels[..]), *side, device);
        let embedded = stack(batch.iter().map(|input| &input.numbers[..]), 1, device);
        let run = |fields| self.body.forward(weights, self.stem.forward(weights, fields, embedded.clone()));
        let factor = grid.n / side;
        let output = if factor > 1 && !device.is_autodiff() && grid.cells() * self.channels > most_values {
            let whole = ((most_values / self.channels) as f64).cbrt() as usize / factor;
            in_pieces(fields, 1, whole.saturating_sub(2 * REACH).max(8), factor, &run)
        } else {
            run(fields)
        };
        let output = if self.gain == 1.0 { output } else { output * self.gain };
        output + stack(batch.iter().map(|input| &input.base[..]), grid.n, device)
    }
}

/// Cuts this and the later axes into pieces of so many coarse nodes, each with all that it depends on.
fn in_pieces(
    fields: Tensor<5>,
    axis: usize,
    core: usize,
    factor: usize,
    run: &impl Fn(Tensor<5>) -> Tensor<5>,
) -> Tensor<5> {
    if axis == 4 {
        return run(fields);
    }
    let side = fields.dims()[axis];
    let piece = |first: usize| {
        let from = first.saturating_sub(REACH);
        let end = side.min(first + core);
        let output =
            in_pieces(fields.clone().narrow(axis, from, side.min(end + REACH) - from), axis + 1, core, factor, run);
        output.narrow(axis, factor * (first - from), factor * (end - first))
    };
    Tensor::cat((0..side).step_by(core).map(piece).collect(), axis)
}

impl Network for Paper {
    fn layout(&self) -> &Layout {
        &self.layout
    }

    fn input(&self, Question { source, a, grid, cosmology }: Question) -> Input {
        let channels = self.scaling.scale(source);
        let side = source.grid.n;
        // PyTorch's interpolation: centred on cells, and clamped at the faces.
        let position = |i| ((i as f64 + 0.5) * side as f64 / grid.n as f64 - 0.5).clamp(0.0, side as f64 - 1.0);
        let base = if side == grid.n { channels.clone() } else { trilinear(&channels, side, grid.n, position) };
        Input { grid, a, cosmology: *cosmology, channels, side, numbers: stem::embed(a, self.range), base }
    }

    fn truth_side(&self, n: usize) -> usize {
        n
    }

    fn example(&self, question: Question, truth: &Snapshot<f32>) -> Example {
        Example { input: self.input(question), target: self.scaling.scale(truth) }
    }

    /// The mean squared error of the scaled fields.
    fn data_loss(&self, weights: &Weights, batch: &[&Example]) -> Tensor<1> {
        let output =
            self.forward(weights, &batch.iter().map(|example| &example.input).collect::<Vec<_>>(), MOST_VALUES);
        let target = stack(batch.iter().map(|example| &example.target[..]), output.dims()[1], &output.device());
        mean((output - target).square().flatten(3, 4)).mean()
    }

    fn answers(&self, weights: &Weights, batch: &[&Input]) -> Vec<Fields> {
        let output = self.forward(weights, batch, MOST_VALUES);
        batch.iter().enumerate().map(|(i, input)| self.scaling.unscale(output.clone().narrow(0, i, 1), input)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cosmology::Cosmology;
    use crate::field::Grid;
    use crate::learn::ops::tests::{gap, noise};
    use crate::learn::ops::values;

    fn network(train: Train) -> Paper {
        Paper::new(&train, Scaling::fit([]), [0.1, 0.2], 1.0)
    }

    fn input(side: usize, factor: usize, a: f64) -> Input {
        let grid = Grid::new(side * factor, 1.0);
        let channels = values(noise([side, side, side, 3], 0));
        let numbers = stem::embed(a, [0.1, 0.2]);
        let base = vec![0.0; 3 * grid.cells()];
        Input { grid, a, cosmology: Cosmology::default(), channels, side, numbers, base }
    }

    #[test]
    fn the_parameter_counts_are_the_papers() {
        let count = |task| network(Train { task, channels: 64, ..Train::default() }).layout.count();
        assert_eq!([Task::SuperResolution, Task::Evolution].map(count), [1_978_755, 17_500_803]);
    }

    #[test]
    fn an_answer_in_pieces_is_the_whole_answer() {
        let network = network(Train { channels: 3, factor: 2, ..Train::default() });
        let weights = network.layout.draw(1, &Device::flex());
        let input = input(24, 2, 0.15);
        let [whole, pieces] = [MOST_VALUES, 0].map(|most| values(network.forward(&weights, &[&input], most)));
        assert!(whole != pieces && gap(&pieces, &whole) < 1e-4);
    }

    #[test]
    fn folding_the_condition_into_the_taps_changes_nothing() {
        let network = network(Train { channels: 3, factor: 2, ..Train::default() });
        let weights = network.layout.draw(1, &Device::flex());
        let inputs: Vec<_> = (0..64).map(|i| input(3, 2, 0.1 + 1e-3 * f64::from(i))).collect();
        let inputs: Vec<_> = inputs.iter().collect();
        let [folded, broadcast] = [3, 64].map(|count| values(network.forward(&weights, &inputs[..count], MOST_VALUES)));
        assert!(gap(&folded, &broadcast[..folded.len()]) < 1e-4);
    }
}
