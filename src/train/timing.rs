//! Measures the speed of training on this machine's cores, for `psistream plan`.

use std::sync::Arc;
use std::time::Instant;

use burn::prelude::*;
use itertools::Itertools;

use super::objective::Objective;
use super::samples::{SampleBuilder, SampleSource};
use crate::augment::Augmentation;
use crate::cosmology::Cosmology;
use crate::field::{Complex, Grid, Snapshot};
use crate::model::{Architecture, Scaling, Task, TrainSettings, build_network};

/// Estimates the seconds that a step takes on a grid of `grid_side`, by timing a small step and scaling it up.
pub(crate) fn step_seconds(train: &TrainSettings, grid_side: usize) -> f64 {
    let grid_side = train.crop.unwrap_or(grid_side);
    let is_paper = train.network == Architecture::Paper;
    let side = grid_side.min(if is_paper || train.has_physics() { 32 } else { 16 * train.factor });
    let small =
        TrainSettings { channels: train.channels.min(32), batch: train.batch.min(2), crop: None, ..train.clone() };
    let network = build_network(&small, Some(Scaling::fit([])), [0.1, 0.2], 1.0);
    let grid = Grid::new(side, 1.0);
    let weights = network.parameters().draw(0, &Device::flex());
    let truth = Arc::new(Snapshot::wave::<f32>(grid, 0.1, vec![Complex::ONE; grid.cells()], vec![0.0; grid.cells()]));
    let start = (train.task == Task::Evolution).then(|| Arc::new(Snapshot { time: 0.01, ..(*truth).clone() }));
    let physics_a = train.has_physics().then_some(0.1);
    let source = SampleSource {
        truth,
        start,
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
