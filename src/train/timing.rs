//! Measures the speed of training on this machine's cores, for `psistream plan`.

use std::sync::Arc;
use std::time::Instant;

use burn::prelude::*;
use itertools::Itertools;

use super::objective::Objective;
use super::samples::{SampleBuilder, SampleSource};
use crate::augment::Augmentation;
use crate::cosmology::Cosmology;
use crate::field::{Complex, Field, Grid, Snapshot, Values};
use crate::model::{AnyNetwork, Architecture, Encoding, Task, TrainSettings};

/// The truth and the input of a sample from a uniform box of this `side`.
fn uniform_fields(network: &AnyNetwork, task: Task, side: usize) -> (Snapshot, Option<Snapshot>) {
    let uniform = |fields: &[Field], side: usize| {
        Snapshot::new(Grid::new(side, 1.0), 0.1, fields, fields.iter().map(|_| Values::F32(vec![1.0; side.pow(3)])))
    };
    if let AnyNetwork::Refine(network) = network {
        let [cheap, truth] = network.crops(&uniform(&Field::MOMENTS, 4), 0.0);
        return (uniform(&[Field::DENSITY], truth.side), Some(uniform(&Field::MOMENTS, cheap.side)));
    }
    let grid = Grid::new(side, 1.0);
    let wave = |a| Snapshot::wave::<f32>(grid, a, vec![Complex::ONE; grid.cells()], vec![0.0; grid.cells()]);
    (wave(0.1), (task == Task::Evolution).then(|| wave(0.01)))
}

/// Estimates the seconds that a step takes on a grid of `grid_side`, by timing a small step and scaling it up.
pub(crate) fn step_seconds(train: &TrainSettings, grid_side: usize) -> f64 {
    let grid_side = train.crop.unwrap_or(grid_side);
    let is_paper = train.network == Architecture::Paper;
    let largest_timed = if is_paper || train.has_physics() { 32 } else { 16 * train.factor };
    // A sample for refine has the same size on any grid.
    let side = if train.task == Task::Refine { grid_side } else { grid_side.min(largest_timed) };
    let small =
        TrainSettings { channels: train.channels.min(32), batch: train.batch.min(2), crop: None, ..train.clone() };
    let network = AnyNetwork::new(&small, &Encoding::arbitrary());
    let weights = network.parameters().draw(0, &Device::flex());
    let (truth, input) = uniform_fields(&network, train.task, side);
    let physics_a = train.has_physics().then_some(0.1);
    let source = SampleSource {
        truth: truth.into(),
        input: input.map(Arc::new),
        noise_seed: 0,
        cosmology: Cosmology::default(),
        augmentation: Augmentation::none(None),
        physics_a,
    };
    let builder = SampleBuilder::new(&small, network.clone(), side);
    let objective = Objective { train: small.clone(), network };
    let time = |_| {
        let began = Instant::now();
        let batch = (0..small.batch).map(|_| builder.build(&source)).collect_vec();
        objective.balanced_gradient(train.physics_weight_at(train.steps), &weights, &batch);
        began.elapsed().as_secs_f64()
    };
    let ratio = |full: usize, small: usize| full as f64 / small as f64;
    let scale = ratio(grid_side, side).powi(3)
        * ratio(train.channels, small.channels).powf(1.5)
        * ratio(train.batch, small.batch);
    (0..3).map(time).fold(f64::INFINITY, f64::min) * scale
}
