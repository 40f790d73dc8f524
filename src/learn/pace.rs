//! The speed of training on this machine's cores, for `psistream plan`.

use std::sync::Arc;
use std::time::Instant;

use burn::prelude::*;
use itertools::Itertools;

use super::envelope::Envelope;
use super::lesson::{Lesson, Material};
use super::network::Network;
use super::paper::{Paper, Scaling};
use super::settings::{Architecture, Task, Train};
use crate::augment::Symmetry;
use crate::cosmology::Cosmology;
use crate::field::{Complex, Grid, Snapshot};

/// About how long a step takes for snapshots of side `n`, from timing a small one.
pub fn step_seconds(train: &Train, n: usize) -> f64 {
    let n = train.crop.unwrap_or(n);
    let is_paper = train.network == Architecture::Paper;
    let side = n.min(if is_paper || train.has_physics() { 32 } else { 16 * train.factor });
    let small = Train { channels: train.channels.min(32), batch: train.batch.min(2), crop: None, ..train.clone() };
    let network: Arc<dyn Network> = match is_paper {
        true => Arc::new(Paper::new(&small, Scaling::fit([]), [0.1, 0.2], 1.0)),
        false => Arc::new(Envelope::new(&small)),
    };
    let grid = Grid::new(side, 1.0);
    let weights = network.layout().draw(0, &Device::flex());
    let truth =
        Arc::new(Snapshot { grid, a: 0.1, psi: vec![Complex::ONE; grid.cells()], potential: vec![0.0; grid.cells()] });
    let start = (train.task == Task::Evolution).then(|| Arc::new(Snapshot { a: 0.01, ..(*truth).clone() }));
    let moment = train.has_physics().then_some(0.1);
    let material = Material { truth, start, cosmology: Cosmology::default(), symmetry: Symmetry::IDENTITY, moment };
    let lesson = Lesson::with(&small, network, side);
    let time = |_| {
        let began = Instant::now();
        let batch = (0..small.batch).map(|_| lesson.sample(&material)).collect_vec();
        lesson.balanced(train.alpha(train.steps), &weights, &batch);
        began.elapsed().as_secs_f64()
    };
    let ratio = |full: usize, small: usize| full as f64 / small as f64;
    let scale =
        ratio(n, side).powi(3) * ratio(train.channels, small.channels).powf(1.5) * ratio(train.batch, small.batch);
    (0..3).map(time).fold(f64::INFINITY, f64::min) * scale
}
