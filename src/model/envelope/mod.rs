//! The envelope networks: periodic convolutions on a small grid, which correct a physical prior.
//!
//! A task gives the prior's δ and phase, and turns the network's output into corrections to both, on a grid twice as
//! fine as the network's. Training compares them with the truth there. A prediction interpolates them to the full grid,
//! rescales ψ to unit mass and solves for V, so mass, Poisson's equation and periodicity hold by construction.

mod evolution;
mod super_resolution;

use burn::prelude::*;
use itertools::{Itertools, izip};

use super::conditions::Conditions;
use super::encoding::Encoding;
use super::network::{Example, Network, NetworkInput, PredictionRequest, WaveNetwork, WaveTensors, interleave, stack};
use super::physics_loss::potential;
use super::settings::{Task, TrainSettings};
use crate::analysis::phase::unwrapped_phase;
use crate::field::{Complex, Snapshot};
use crate::nn::{Filter, GatedStack, ParameterList, Weights, mean, tensor};

/// The prior's δ and phase, on some grid.
struct Prior {
    contrast: Vec<f32>,
    phase: Vec<f32>,
}

/// The parts of an envelope network that depend on its task.
trait EnvelopeTask: Send + Sync {
    /// The numbers of input and output channels.
    fn widths(&self) -> [usize; 2];

    /// Returns the network's input, with an empty `base`, and the prior on a grid of `prior_side`.
    fn prepare(&self, request: PredictionRequest, prior_side: usize) -> (NetworkInput, Prior);

    /// Turns the network's `output` into the corrections to the prior's δ and phase. Each is `[batch, x, y, z]`, on a
    /// grid twice as fine as the network's.
    fn corrections(&self, output: Tensor<5>, batch: &[&NetworkInput]) -> [Tensor<4>; 2];
}

pub(crate) struct EnvelopeNetwork {
    layers: GatedStack,
    factor: usize,
    conditions: Conditions,
    task: Box<dyn EnvelopeTask>,
}

impl EnvelopeNetwork {
    pub(crate) fn new(train: &TrainSettings, encoding: &Encoding) -> Self {
        let &Encoding { ref conditions, normalises_amplitude, .. } = encoding;
        let task: Box<dyn EnvelopeTask> = if train.task == Task::Evolution {
            Box::new(evolution::Evolution { factor: train.factor, normalises_amplitude })
        } else {
            Box::new(super_resolution::SuperResolution(train.downsample))
        };
        let [inputs, outputs] = task.widths();
        let layers = GatedStack::new([inputs + conditions.len(), outputs], train.channels, train.blocks);
        Self { layers, factor: train.factor, conditions: conditions.clone(), task }
    }

    fn corrections(&self, weights: &Weights, batch: &[&NetworkInput]) -> [Tensor<4>; 2] {
        let with_conditions = |input: &&NetworkInput| {
            let conditions = self.conditions.encode(input.grid, &input.cosmology);
            let mut channels = Vec::with_capacity(input.channels.len() + conditions.len() * input.side.pow(3));
            for node in input.channels.chunks(self.task.widths()[0]) {
                channels.extend(node);
                channels.extend(&conditions);
            }
            channels
        };
        let inputs: Vec<Vec<f32>> = batch.iter().map(with_conditions).collect();
        let input = stack(inputs.iter().map(Vec::as_slice), batch[0].side, &weights.device());
        self.task.corrections(self.layers.forward(weights, input), batch)
    }
}

/// Returns the scalar at `index` of each input, as `[batch, 1, 1, 1]`.
fn batch_scalar(batch: &[&NetworkInput], index: usize, device: &Device) -> Tensor<4> {
    tensor(batch.iter().map(|input| input.scalars[index]).collect(), [batch.len(), 1, 1, 1], device)
}

fn rms(field: &[f32]) -> f32 {
    (field.iter().map(|x| x * x).sum::<f32>() / field.len() as f32).sqrt().max(1e-12)
}

impl Network for EnvelopeNetwork {
    fn parameters(&self) -> &ParameterList {
        &self.layers.parameters
    }

    /// The loss is the mean of the square roots of the RMS density error and the RMS ψ error. The errors of single
    /// seeds lie orders of magnitude apart; with the root, the hardest seeds count most, and the others still count.
    fn data_loss(&self, weights: &Weights, batch: &[&Example]) -> Tensor<1> {
        let [contrast, phase] = self.corrections(weights, &batch.iter().map(|example| &example.input).collect_vec());
        let side = contrast.dims()[1];
        let device = &weights.device();
        let [target_contrast, target_phase, true_contrast, weight] = [0, 1, 2, 3].map(|part| {
            let parts = batch.iter().map(|example| &example.target[part * side.pow(3)..][..side.pow(3)]);
            stack(parts, side, device).squeeze_dim::<4>(4)
        });
        let squared_error = (contrast - target_contrast).square();
        let density = true_contrast.clone() + 1.0;
        let phase_error = phase - target_phase;
        // Remove the global phase that fits best.
        let phase_error = phase_error.clone() - mean(phase_error.detach() * density.clone()) / mean(density.clone());
        let density_error = mean(squared_error.clone()) / (mean(true_contrast.square()) + 1e-20);
        let psi_error = mean(squared_error * weight + phase_error.square() * density);
        let [density_error, psi_error] = [density_error, psi_error].map(|square| (square + 1e-14).powf_scalar(0.25));
        (density_error + psi_error).mean() / 2.0
    }
}

impl WaveNetwork for EnvelopeNetwork {
    fn input(&self, request: PredictionRequest) -> NetworkInput {
        let (input, Prior { contrast, phase }) = self.task.prepare(request, request.grid.side);
        NetworkInput { base: [contrast, phase].concat(), ..input }
    }

    fn truth_side(&self, side: usize) -> usize {
        2 * side / self.factor
    }

    /// The target holds the corrections to δ and to the phase, then the true δ, then the weight of
    /// a squared error of δ in that of ψ.
    fn example(&self, request: PredictionRequest, truth: &Snapshot) -> Example {
        let (input, prior) = self.task.prepare(request, truth.grid.side);
        let density = || truth.psi().iter().map(Complex::norm_sqr);
        let target = izip!(density(), &prior.contrast)
            .map(|(density, prior)| density - 1.0 - prior)
            .chain(izip!(unwrapped_phase(truth, request.cosmology), &prior.phase).map(|(phase, prior)| phase - prior))
            .chain(density().map(|density| density - 1.0))
            .chain(density().map(|density| 0.25 / density.max(0.01)));
        Example { input, target: target.collect() }
    }

    fn predict(&self, weights: &Weights, batch: &[&NetworkInput]) -> Vec<WaveTensors> {
        let corrections = self.corrections(weights, batch);
        let device = &weights.device();
        let prediction = |(sample, input): (usize, &&NetworkInput)| {
            let &NetworkInput { grid, a, .. } = *input;
            let side = input.grid.side;
            let [contrast, phase] = [0, 1].map(|part| {
                let base =
                    tensor(input.base[part * grid.cells()..][..grid.cells()].to_vec(), [1, side, side, side], device);
                base + Filter::to(side).apply(corrections[part].clone().narrow(0, sample, 1))
            });
            let contrast = contrast.clamp_min(1e-6 - 1.0);
            let excess = mean(contrast.clone());
            let contrast = (contrast - excess.clone()) / (excess + 1.0);
            let amplitude = (contrast.clone() + 1.0).clamp_min(1e-12).sqrt();
            let psi = Tensor::cat(vec![phase.clone().cos() * amplitude.clone(), phase.sin() * amplitude], 0);
            WaveTensors { grid, a, psi, potential: potential(contrast, grid, &input.cosmology) }
        };
        batch.iter().enumerate().map(prediction).collect()
    }
}
