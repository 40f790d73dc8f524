//! The two networks of the Cosmo-SPINN paper. Both map scaled (Re ψ, Im ψ, V) and a scale factor
//! to the same three fields, with zero padding.

mod bodies;
mod stem;

use burn::prelude::*;

use super::conditions::Conditions;
use super::encoding::Encoding;
use super::memory::MAX_LAYER_VALUES;
use super::network::{Example, Network, NetworkInput, PredictionRequest, WaveNetwork, WaveTensors, stack};
use super::scaling::Scaling;
use super::settings::{Task, TrainSettings};
use crate::field::{Snapshot, trilinear};
use crate::nn::{Activation, LayerBuilder, Padding, ParameterList, Weights, mean};
use bodies::Body;
use stem::Stem;

/// The radius of the receptive field: the number of coarse nodes, to each side, that an output depends on.
const RECEPTIVE_RADIUS: usize = 11;

pub(crate) struct PaperNetwork {
    parameters: ParameterList,
    stem: Stem,
    body: Body,
    channels: usize,
    conditions: Conditions,
    scaling: Scaling,
    /// The scale factors at which the condition is −1 and 1.
    condition_range: [f64; 2],
    /// Multiplies the network's output.
    output_gain: f32,
}

impl PaperNetwork {
    pub(crate) fn new(train: &TrainSettings, encoding: &Encoding) -> Self {
        let &Encoding { scaling, condition_range, output_gain, ref conditions, .. } = encoding;
        let builder = &mut LayerBuilder::new(Padding::Zeros);
        let channels = train.channels;
        let (stem, body) = if train.task == Task::Evolution {
            (Stem::new(builder, channels, conditions.len(), Activation::LEAKY), Body::evolution(builder, channels))
        } else {
            (
                Stem::new(builder, channels, conditions.len(), Activation::NONE),
                Body::super_resolution(builder, channels, train.factor),
            )
        };
        Self {
            parameters: std::mem::take(&mut builder.parameters),
            stem,
            body,
            channels,
            conditions: conditions.clone(),
            scaling: scaling.expect("it is fitted before the first step"),
            condition_range,
            output_gain,
        }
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

    /// Returns the scaled predictions. Outside training, super-resolution runs in pieces if one layer's output would
    /// hold more than `max_layer_values`.
    fn forward(&self, weights: &Weights, batch: &[&NetworkInput], max_layer_values: usize) -> Tensor<5> {
        let device = &weights.device();
        let NetworkInput { side, grid, .. } = batch[0];
        let fields = stack(batch.iter().map(|input| &input.channels[..]), *side, device);
        let embedded = stack(batch.iter().map(|input| &input.scalars[..]), 1, device);
        let run = |fields| self.body.forward(weights, self.stem.forward(weights, fields, embedded.clone()));
        let factor = grid.side / side;
        let output = if factor > 1 && !device.is_autodiff() && grid.cells() * self.channels > max_layer_values {
            let max_input_side = ((max_layer_values / self.channels) as f64).cbrt() as usize / factor;
            forward_in_pieces(fields, 1, max_input_side.saturating_sub(2 * RECEPTIVE_RADIUS).max(8), factor, &run)
        } else {
            run(fields)
        };
        let output = if self.output_gain == 1.0 { output } else { output * self.output_gain };
        output + stack(batch.iter().map(|input| &input.base[..]), grid.side, device)
    }
}

/// Applies `run` piece by piece, and joins the outputs. `axis` and the later axes are cut into pieces of `piece_side`
/// coarse nodes, and each piece is extended by its receptive field.
fn forward_in_pieces(
    fields: Tensor<5>,
    axis: usize,
    piece_side: usize,
    factor: usize,
    run: &impl Fn(Tensor<5>) -> Tensor<5>,
) -> Tensor<5> {
    if axis == 4 {
        return run(fields);
    }
    let side = fields.dims()[axis];
    let piece = |first: usize| {
        let from = first.saturating_sub(RECEPTIVE_RADIUS);
        let end = side.min(first + piece_side);
        let output = forward_in_pieces(
            fields.clone().narrow(axis, from, side.min(end + RECEPTIVE_RADIUS) - from),
            axis + 1,
            piece_side,
            factor,
            run,
        );
        output.narrow(axis, factor * (first - from), factor * (end - first))
    };
    Tensor::cat((0..side).step_by(piece_side).map(piece).collect(), axis)
}

impl Network for PaperNetwork {
    fn parameters(&self) -> &ParameterList {
        &self.parameters
    }

    /// The mean squared error of the scaled fields.
    fn data_loss(&self, weights: &Weights, batch: &[&Example]) -> Tensor<1> {
        let output =
            self.forward(weights, &batch.iter().map(|example| &example.input).collect::<Vec<_>>(), MAX_LAYER_VALUES);
        let target = stack(batch.iter().map(|example| &example.target[..]), output.dims()[1], &output.device());
        mean((output - target).square().flatten(3, 4)).mean()
    }
}

impl WaveNetwork for PaperNetwork {
    fn input(&self, PredictionRequest { source, a, grid, cosmology }: PredictionRequest) -> NetworkInput {
        let channels = self.scaling.scale(source);
        let side = source.grid.side;
        // This is PyTorch's interpolation, which is centred on cells and clamped at the faces.
        let position = |i| ((i as f64 + 0.5) * side as f64 / grid.side as f64 - 0.5).clamp(0.0, side as f64 - 1.0);
        let base = if side == grid.side { channels.clone() } else { trilinear(&channels, side, grid.side, position) };
        NetworkInput {
            grid,
            a,
            cosmology: *cosmology,
            channels,
            side,
            scalars: [stem::embed(a, self.condition_range), self.conditions.encode(grid, cosmology)].concat(),
            base,
        }
    }

    fn truth_side(&self, side: usize) -> usize {
        side
    }

    fn example(&self, request: PredictionRequest, truth: &Snapshot) -> Example {
        Example { input: self.input(request), target: self.scaling.scale(truth) }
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
    use crate::nn::tests::{noise, relative_error};
    use crate::nn::values;

    fn network(train: TrainSettings) -> PaperNetwork {
        PaperNetwork::new(&train, &Encoding::arbitrary())
    }

    fn input(side: usize, factor: usize, a: f64) -> NetworkInput {
        let grid = Grid::new(side * factor, 1.0);
        let channels = values(noise([side, side, side, 3], 0));
        let scalars = stem::embed(a, [0.1, 0.2]);
        let base = vec![0.0; 3 * grid.cells()];
        NetworkInput { grid, a, cosmology: Cosmology::default(), channels, side, scalars, base }
    }

    #[test]
    fn the_parameter_counts_are_the_papers() {
        let count = |task| network(TrainSettings { task, channels: 64, ..TrainSettings::default() }).parameters.count();
        assert_eq!([Task::SuperResolution, Task::Evolution].map(count), [1_978_755, 17_500_803]);
    }

    #[test]
    fn a_prediction_in_pieces_equals_the_whole_prediction() {
        let network = network(TrainSettings { channels: 3, factor: 2, ..TrainSettings::default() });
        let weights = network.parameters.draw(1, &Device::flex());
        let input = input(24, 2, 0.15);
        let [whole, pieces] =
            [MAX_LAYER_VALUES, 0].map(|max_values| values(network.forward(&weights, &[&input], max_values)));
        assert!(whole != pieces && relative_error(&pieces, &whole) < 1e-4);
    }

    #[test]
    fn folding_the_condition_into_the_taps_changes_nothing() {
        let network = network(TrainSettings { channels: 3, factor: 2, ..TrainSettings::default() });
        let weights = network.parameters.draw(1, &Device::flex());
        let inputs: Vec<_> = (0..64).map(|i| input(3, 2, 0.1 + 1e-3 * f64::from(i))).collect();
        let inputs: Vec<_> = inputs.iter().collect();
        let [folded, broadcast] =
            [3, 64].map(|count| values(network.forward(&weights, &inputs[..count], MAX_LAYER_VALUES)));
        assert!(relative_error(&folded, &broadcast[..folded.len()]) < 1e-4);
    }
}
