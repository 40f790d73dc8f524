//! The [`Network`] trait that every architecture implements, and its inputs and outputs.

use burn::prelude::*;

use crate::cosmology::Cosmology;
use crate::field::{Complex, Grid, Snapshot};
use crate::nn::{ParameterList, Weights, tensor, values};

/// Asks for the fields at `a` on `grid`, from a coarse snapshot or from initial conditions.
#[derive(Clone, Copy)]
pub(crate) struct PredictionRequest<'a> {
    pub source: &'a Snapshot,
    pub a: f64,
    pub grid: Grid,
    pub cosmology: &'a Cosmology,
}

/// A [`PredictionRequest`], encoded for one network.
pub(crate) struct NetworkInput {
    /// The grid of the prediction.
    pub grid: Grid,
    pub a: f64,
    pub cosmology: Cosmology,
    /// The input fields, as `[side, side, side, channels]`.
    pub channels: Vec<f32>,
    /// The side of the grid that `channels` are on.
    pub side: usize,
    /// Values that hold for the whole volume.
    pub scalars: Vec<f32>,
    /// The fields that the network's output corrects, on the prediction's grid.
    pub base: Vec<f32>,
}

/// An input and the target that the data loss compares its output with. Each network has its own layout of `target`.
pub(crate) struct Example {
    pub input: NetworkInput,
    pub target: Vec<f32>,
}

/// The layers and the scaling, without the weights.
pub(crate) trait Network: Send + Sync {
    fn parameters(&self) -> &ParameterList;

    fn data_loss(&self, weights: &Weights, batch: &[&Example]) -> Tensor<1>;
}

/// A network that predicts ψ and V, to which a physics loss can be applied.
pub(crate) trait WaveNetwork: Network {
    /// Encodes `request` as an input for [`Self::predict`].
    fn input(&self, request: PredictionRequest) -> NetworkInput;

    /// The side of the point samples of the truth that training needs, for a prediction of this `side`.
    fn truth_side(&self, side: usize) -> usize;

    /// Encodes `request` for [`Network::data_loss`]. `truth` is on a grid of [`Self::truth_side`].
    fn example(&self, request: PredictionRequest, truth: &Snapshot) -> Example;

    fn predict(&self, weights: &Weights, batch: &[&NetworkInput]) -> Vec<WaveTensors>;
}

/// A snapshot as tensors.
#[derive(Clone)]
pub(crate) struct WaveTensors {
    pub grid: Grid,
    pub a: f64,
    /// `[2, x, y, z]`: the real and the imaginary part.
    pub psi: Tensor<4>,
    /// `[1, x, y, z]`.
    pub potential: Tensor<4>,
}

impl WaveTensors {
    pub(crate) fn of(snapshot: &Snapshot, device: &Device) -> Self {
        let psi = snapshot.psi();
        let side = snapshot.grid.side;
        let parts = psi.iter().map(|z| z.re).chain(psi.iter().map(|z| z.im)).collect();
        let potential = tensor(snapshot.potential().to_vec(), [1, side, side, side], device);
        Self { grid: snapshot.grid, a: snapshot.time, psi: tensor(parts, [2, side, side, side], device), potential }
    }

    pub(crate) fn into_snapshot(self) -> Snapshot {
        let parts = values(self.psi);
        let (re, im) = parts.split_at(self.grid.cells());
        let psi = re.iter().zip(im).map(|(&re, &im)| Complex::new(re, im)).collect();
        Snapshot::wave(self.grid, self.a, psi, values(self.potential))
    }
}

/// Stacks `samples` into a tensor of `[samples, side, side, side, channels]`.
pub(crate) fn stack<'a>(samples: impl IntoIterator<Item = &'a [f32]>, side: usize, device: &Device) -> Tensor<5> {
    let samples: Vec<_> = samples.into_iter().collect();
    tensor(samples.concat(), [samples.len(), side, side, side, samples[0].len() / side.pow(3)], device)
}

/// Returns `[x, y, z, channel]`, with a channel for each of `fields` and then a uniform one for each of `constants`.
pub(crate) fn interleave(fields: &[impl AsRef<[f32]>], constants: &[f32]) -> Vec<f32> {
    let fields: Vec<_> = fields.iter().map(AsRef::as_ref).collect();
    let mut channels = Vec::with_capacity(fields[0].len() * (fields.len() + constants.len()));
    for cell in 0..fields[0].len() {
        channels.extend(fields.iter().map(|field| field[cell]));
        channels.extend(constants);
    }
    channels
}
