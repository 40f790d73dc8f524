//! The two networks of the Cosmo-SPINN paper. Both map scaled (Re ψ, Im ψ, V) and a scale factor
//! to the same three fields, with zero padding.

mod bodies;

mod stem;

use burn::prelude::*;

use super::network::{Example, Network, NetworkInput, PredictionRequest, WaveTensors, stack};
use super::scaling::Scaling;
use super::settings::{MAX_LAYER_VALUES, Task, TrainSettings};
use crate::field::{Snapshot, trilinear};
use crate::nn::{Activation, LayerBuilder, Padding, ParameterList, Weights, mean};
use bodies::Body;
use stem::Stem;

/// Coarse nodes that an answer depends on, to each side.
const REACH: usize = 11;

pub(crate) struct PaperNetwork {
    parameters: ParameterList,
    stem: Stem,
    body: Body,
    channels: usize,
    scaling: Scaling,
    /// The scale factors at which the condition is −1 and 1.
    range: [f64; 2],
    /// Multiplies the network's output.
    gain: f32,
}

impl PaperNetwork {
    pub(crate) fn new(train: &TrainSettings, scaling: Scaling, range: [f64; 2], gain: f32) -> Self {
        let builder = &mut LayerBuilder::new(Padding::Zeros);
        let c = train.channels;
        let (stem, body) = match train.task {
            Task::SuperResolution => {
                (Stem::new(builder, c, Activation::NONE), Body::super_resolution(builder, c, train.factor))
            }
            Task::Evolution => (Stem::new(builder, c, Activation::LEAKY), Body::evolution(builder, c)),
        };
        Self { parameters: std::mem::take(&mut builder.parameters), stem, body, channels: c, scaling, range, gain }
    }

    /// Undoes the scaling of one sample's `[1, x, y, z, 3]`.
    fn unscale(&self, channels: Tensor<5>, input: &NetworkInput) -> WaveTensors {
        let [re, im, potential] = [0, 1, 2].map(|field| {
            let y = channels.clone().narrow(4, field, 1).squeeze_dim::<4>(4);
            let half = self.scaling.sigma[field] / 2.0;
            (y * half + (half + self.scaling.mu[field])).sinh()
        });
        WaveTensors { grid: input.grid, a: input.a, psi: Tensor::cat(vec![re, im], 0), potential }
    }

    /// The scaled predictions.
    fn forward(&self, weights: &Weights, batch: &[&NetworkInput], most_values: usize) -> Tensor<5> {
        let device = &weights.device();
        let NetworkInput { side, grid, .. } = batch[0];
        let fields = stack(batch.iter().map(|input| &input.channels[..]), *side, device);
        let embedded = stack(batch.iter().map(|input| &input.numbers[..]), 1, device);
        let run = |fields| self.body.forward(weights, self.stem.forward(weights, fields, embedded.clone()));
        let factor = grid.side / side;
        let output = if factor > 1 && !device.is_autodiff() && grid.cells() * self.channels > most_values {
            let whole = ((most_values / self.channels) as f64).cbrt() as usize / factor;
            in_pieces(fields, 1, whole.saturating_sub(2 * REACH).max(8), factor, &run)
        } else {
            run(fields)
        };
        let output = if self.gain == 1.0 { output } else { output * self.gain };
        output + stack(batch.iter().map(|input| &input.base[..]), grid.side, device)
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

impl Network for PaperNetwork {
    fn parameters(&self) -> &ParameterList {
        &self.parameters
    }

    fn input(&self, PredictionRequest { source, a, grid, cosmology }: PredictionRequest) -> NetworkInput {
        let channels = self.scaling.scale(source);
        let side = source.grid.side;
        // PyTorch's interpolation: centred on cells, and clamped at the faces.
        let position = |i| ((i as f64 + 0.5) * side as f64 / grid.side as f64 - 0.5).clamp(0.0, side as f64 - 1.0);
        let base = if side == grid.side { channels.clone() } else { trilinear(&channels, side, grid.side, position) };
        NetworkInput { grid, a, cosmology: *cosmology, channels, side, numbers: stem::embed(a, self.range), base }
    }

    fn truth_side(&self, side: usize) -> usize {
        side
    }

    fn example(&self, request: PredictionRequest, truth: &Snapshot) -> Example {
        Example { input: self.input(request), target: self.scaling.scale(truth) }
    }

    /// The mean squared error of the scaled fields.
    fn data_loss(&self, weights: &Weights, batch: &[&Example]) -> Tensor<1> {
        let output =
            self.forward(weights, &batch.iter().map(|example| &example.input).collect::<Vec<_>>(), MAX_LAYER_VALUES);
        let target = stack(batch.iter().map(|example| &example.target[..]), output.dims()[1], &output.device());
        mean((output - target).square().flatten(3, 4)).mean()
    }

    fn predict(&self, weights: &Weights, batch: &[&NetworkInput]) -> Vec<WaveTensors> {
        let output = self.forward(weights, batch, MAX_LAYER_VALUES);
        batch.iter().enumerate().map(|(i, input)| self.unscale(output.clone().narrow(0, i, 1), input)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cosmology::Cosmology;
    use crate::field::Grid;
    use crate::nn::tests::{gap, noise};
    use crate::nn::values;

    fn network(train: TrainSettings) -> PaperNetwork {
        PaperNetwork::new(&train, Scaling::fit([]), [0.1, 0.2], 1.0)
    }

    fn input(side: usize, factor: usize, a: f64) -> NetworkInput {
        let grid = Grid::new(side * factor, 1.0);
        let channels = values(noise([side, side, side, 3], 0));
        let numbers = stem::embed(a, [0.1, 0.2]);
        let base = vec![0.0; 3 * grid.cells()];
        NetworkInput { grid, a, cosmology: Cosmology::default(), channels, side, numbers, base }
    }

    #[test]
    fn the_parameter_counts_are_the_papers() {
        let count = |task| network(TrainSettings { task, channels: 64, ..TrainSettings::default() }).parameters.count();
        assert_eq!([Task::SuperResolution, Task::Evolution].map(count), [1_978_755, 17_500_803]);
    }

    #[test]
    fn an_answer_in_pieces_is_the_whole_answer() {
        let network = network(TrainSettings { channels: 3, factor: 2, ..TrainSettings::default() });
        let weights = network.parameters.draw(1, &Device::flex());
        let input = input(24, 2, 0.15);
        let [whole, pieces] = [MAX_LAYER_VALUES, 0].map(|most| values(network.forward(&weights, &[&input], most)));
        assert!(whole != pieces && gap(&pieces, &whole) < 1e-4);
    }

    #[test]
    fn folding_the_condition_into_the_taps_changes_nothing() {
        let network = network(TrainSettings { channels: 3, factor: 2, ..TrainSettings::default() });
        let weights = network.parameters.draw(1, &Device::flex());
        let inputs: Vec<_> = (0..64).map(|i| input(3, 2, 0.1 + 1e-3 * f64::from(i))).collect();
        let inputs: Vec<_> = inputs.iter().collect();
        let [folded, broadcast] =
            [3, 64].map(|count| values(network.forward(&weights, &inputs[..count], MAX_LAYER_VALUES)));
        assert!(gap(&folded, &broadcast[..folded.len()]) < 1e-4);
    }
}
