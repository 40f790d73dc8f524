//! The networks that refine a cheap particle run into the wave's density.
//!
//! Particles are right on large scales, and the wave differs from them only where quantum pressure acts or streams
//! interfere. So the network is local, and sees no bulk motion. It is trained on small cubes from small boxes, and
//! takes a large box in tiles. An [`Output`] turns its last layer into a density, and has the loss.

mod deterministic;
mod features;
mod flux;
mod generative;
#[cfg(test)]
mod tests;
mod tiles;

use burn::prelude::*;
use rayon::prelude::*;

use super::memory::SAMPLE_SIDE;
use super::network::{Example, Network, NetworkInput, stack};
use super::settings::{Architecture, TrainSettings};
use crate::augment::Crop;
use crate::cosmology::Cosmology;
use crate::dataset::SnapshotReader;
use crate::error::Result;
use crate::field::{Field, Grid, Snapshot};
use crate::nn::{GatedStack, ParameterList, Weights};
use crate::simulation::{MeasuredSnapshot, Run};
use crate::solver::SolverKind;

/// The loss leaves out this many nodes at each face of a sample. They are fewer than the network could see, so that a
/// sample is mostly of use, and the network learns to do without its farthest nodes.
const SAMPLE_MARGIN: usize = 4;
/// The side of the part of a sample that the loss is taken on.
const SAMPLE_CORE: usize = SAMPLE_SIDE - 2 * SAMPLE_MARGIN;

/// The parts of a network for refine that depend on whether it is generative.
trait Output: Send + Sync {
    /// The numbers of input channels of noise, and of output channels.
    fn widths(&self) -> [usize; 2];

    /// The number of draws of each sample that [`Self::loss`] takes.
    fn draws(&self) -> usize;

    /// The number of nodes, to each side, whose outputs a cell's density depends on.
    fn reach(&self) -> usize;

    /// Corrects the `cheap` density by the network's `output`, and leaves out the cube's `margin`. The result is
    /// `[batch, x, y, z]`, with all of a cell's [fine nodes](RefineNetwork::fine_node) in turn along z.
    fn density(&self, cheap: Tensor<4>, output: Tensor<5>, margin: usize) -> Tensor<4>;

    /// `density` has all the samples' first draws, and then their second ones.
    fn loss(&self, density: Tensor<4>, truth: Tensor<4>) -> Tensor<1>;
}

pub(crate) struct RefineNetwork {
    layers: GatedStack,
    output: Box<dyn Output>,
    /// How many times finer its density is than the cheap run.
    pub factor: usize,
}

/// Makes the particle run of the universe of `run`, on a grid of this `side`, straight to the scale factor `a`.
pub(crate) fn cheap_run(reader: &SnapshotReader, run: &Run, side: usize, a: f64) -> Result<MeasuredSnapshot> {
    reader.simulate_with(run, SolverKind::ParticleMesh, side, a)
}

/// Leaves out the `margin` at each face of `[batch, x, y, z, ..]`.
fn without_margin<const D: usize>(cube: Tensor<D>, margin: usize) -> Tensor<D> {
    let core = margin..cube.dims()[1] - margin;
    if margin == 0 { cube } else { cube.slice(s![.., core.clone(), core.clone(), core]) }
}

impl RefineNetwork {
    pub(crate) fn new(train: &TrainSettings) -> Self {
        let output: Box<dyn Output> = if train.network == Architecture::Generative {
            Box::new(generative::Generative { factor: train.factor })
        } else {
            Box::new(deterministic::Deterministic)
        };
        let [noise, outputs] = output.widths();
        let layers = GatedStack::new([features::CHANNELS + noise, outputs], train.channels, train.blocks);
        Self { layers, output, factor: train.refined_factor() }
    }

    /// The cubes of the cheap run and of the truth that make one sample. `position`, from 0 to 1, chooses their centre
    /// among the cells, with dense ones the most likely, since halos fill little of a box and make most of the error.
    /// Both cubes are symmetric about that centre, so they stay aligned when they are mirrored.
    pub(crate) fn crops(&self, cheap: &Snapshot, position: f64) -> [Crop; 2] {
        let density = cheap.real(Field::DENSITY);
        let side = cheap.grid.side;
        let squares: Vec<f32> = density.par_chunks(1 << 14).map(|part| part.iter().map(|x| x * x).sum()).collect();
        let mean_square = squares.iter().sum::<f32>() / density.len() as f32;
        // The weights have a mean of 1.
        let weight = |density: f32| f64::from(0.13 + 0.435 * (density + density * density / mean_square));
        let mut remaining = position * density.len() as f64;
        let is_chosen = |&density: &f32| {
            remaining -= weight(density);
            remaining < 0.0
        };
        let centre = cheap.grid.node(density.iter().position(is_chosen).unwrap_or(0));
        let padded = SAMPLE_SIDE + 2 * features::RADIUS;
        let fine_centre = centre.map(|node| node * self.factor);
        let fine_core = self.factor * (SAMPLE_CORE - 1) + 2 * self.overhang() + 1;
        [
            Crop::around(centre, padded / 2, padded, side),
            Crop::around(fine_centre, self.factor * SAMPLE_CORE / 2 + self.overhang(), fine_core, self.factor * side),
        ]
    }

    /// The number of a cell's fine nodes that lie before its own node.
    pub(super) fn overhang(&self) -> usize {
        self.factor / 2
    }

    /// The fine node at this `index` of a density from [`Output::density`], on a cube of `cells` to a side.
    fn fine_node(&self, index: usize, cells: usize) -> [usize; 3] {
        let [cube, cell] = [cells, self.factor].map(|side| Grid::new(side, 1.0));
        let [outer, inner] = [cube.node(index / cell.cells()), cell.node(index % cell.cells())];
        std::array::from_fn(|axis| self.factor * outer[axis] + inner[axis])
    }

    /// Encodes the two cubes of [`Self::crops`]. `noise_seed` seeds a generative network's draws.
    pub(crate) fn example(
        &self,
        cheap: &Snapshot,
        truth: &Snapshot,
        cosmology: &Cosmology,
        noise_seed: u64,
    ) -> Example {
        let inner = Crop { corner: [features::RADIUS; 3], side: SAMPLE_SIDE };
        let keys: Vec<_> = (0..self.output.draws() as u64).map(|draw| vec![noise_seed, draw]).collect();
        let density = truth.real(Field::DENSITY);
        let target = |index| density[truth.grid.cell(self.fine_node(index, SAMPLE_CORE))];
        Example {
            input: self.input(cheap, inner, cosmology, &keys),
            target: (0..(self.factor * SAMPLE_CORE).pow(3)).map(target).collect(),
        }
    }

    /// Encodes one `cube` of `cheap`, once for each of the `noise_keys`.
    fn input(&self, cheap: &Snapshot, cube: Crop, cosmology: &Cosmology, noise_keys: &[Vec<u64>]) -> NetworkInput {
        let mut density = cube.of_values(cheap.real(Field::DENSITY), cheap.grid.side);
        // Rounding can leave an empty cell just below zero.
        density.iter_mut().for_each(|density| *density = density.max(0.0));
        NetworkInput {
            grid: cheap.grid,
            a: cheap.time,
            cosmology: *cosmology,
            channels: features::channels(cheap, cube, cosmology, self.output.widths()[0], noise_keys),
            side: cube.side,
            scalars: Vec::new(),
            base: density,
        }
    }

    /// The density of each of the `draws` of the inputs, in the order of [`Output::loss`].
    fn density(&self, weights: &Weights, batch: &[&NetworkInput], draws: usize, margin: usize) -> Tensor<4> {
        let samples = || itertools::iproduct!(0..draws, batch);
        let channels = samples()
            .map(|(draw, input)| input.channels.chunks(input.channels.len() / draws).nth(draw).unwrap_or_default());
        let device = &weights.device();
        let output = self.layers.forward(weights, stack(channels, batch[0].side, device));
        let cheap = stack(samples().map(|(_, input)| &input.base[..]), batch[0].side, device);
        self.output.density(cheap.squeeze_dim(4), output, margin)
    }
}

impl Network for RefineNetwork {
    fn parameters(&self) -> &ParameterList {
        &self.layers.parameters
    }

    fn data_loss(&self, weights: &Weights, batch: &[&Example]) -> Tensor<1> {
        let inputs: Vec<_> = batch.iter().map(|example| &example.input).collect();
        let density = self.density(weights, &inputs, self.output.draws(), SAMPLE_MARGIN);
        let truth = stack(batch.iter().map(|example| &example.target[..]), SAMPLE_CORE, &weights.device());
        self.output.loss(density, truth.flatten(3, 4))
    }
}
