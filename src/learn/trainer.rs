//! Optimiser steps, the choice of the best weights, and checkpoints to resume from.

use std::sync::Arc;
use std::time::Instant;

use burn::prelude::*;
use itertools::{Itertools, izip};
use serde::{Deserialize, Serialize};

use super::card::MODEL_FORMAT;
use super::envelope::Envelope;
use super::folder::ModelFolder;
use super::lesson::{Lesson, Material, Sample};
use super::network::Network;
use super::ops::{self, Adam, norm};
use super::paper::{Paper, Scaling};
use super::physics::Residual;
use super::settings::{Architecture, Loss, Task, Train};
use super::weights::Weights;
use crate::augment::Symmetry;
use crate::bundle::Bundle;
use crate::catalog::TrainingRow;
use crate::cosmology::Cosmology;
use crate::error::{At, Error, Result};
use crate::field::{Complex, Grid, Snapshot};

/// A data loss this many times the first one, or one, has diverged even if it is finite.
const RUNAWAY: f64 = 1e6;

pub struct Trainer {
    lesson: Lesson,
    folder: ModelFolder,
    weights: Weights,
    moments: [Weights; 2],
    /// The weights with the least validation loss so far.
    best: Option<Weights>,
    progress: Progress,
    history: Vec<TrainingRow>,
}

#[derive(Serialize, Deserialize)]
struct Progress {
    format: u32,
    steps: usize,
    /// The step and the validation loss of the best weights.
    best: Option<(usize, f64)>,
}

impl Lesson {
    fn loss(&self, kind: Loss, weights: &Weights, batch: &[Sample]) -> Tensor<1> {
        if kind == Loss::Data {
            return self.network.data_loss(weights, &batch.iter().map(|sample| &sample.example).collect_vec());
        }
        let inputs = batch.iter().flat_map(|sample| &sample.pair).flatten().collect_vec();
        let (answers, frees_phase) =
            (self.network.answers(weights, &inputs), self.train.network == Architecture::Envelope);
        let residuals = izip!(inputs.chunks(2), answers.chunks(2)).map(|(inputs, pair)| {
            Residual { form: self.train.physics, cosmology: &inputs[0].cosmology, frees_phase }
                .between(&pair[0], &pair[1])
        });
        Tensor::cat(residuals.collect(), 0).mean()
    }

    /// A loss and its gradient. Each loss has a graph of its own, since Burn goes back through one only once.
    fn slope(&self, kind: Loss, weights: &Weights, batch: &[Sample]) -> (f64, Vec<Tensor<3>>) {
        let leaves = weights.tracked();
        let loss = self.loss(kind, &leaves, batch);
        let mut gradients = loss.backward();
        let take = |leaf: &Tensor<3>| leaf.grad_remove(&mut gradients).expect("every parameter is used");
        (loss.into_scalar(), leaves.0.iter().map(take).collect())
    }

    /// Both losses, and the gradient of data + α·w·physics, where w gives the two the same norm.
    fn balanced(&self, alpha: f64, weights: &Weights, batch: &[Sample]) -> (f64, Option<f64>, Vec<Tensor<3>>) {
        let (data_loss, data) = self.slope(Loss::Data, weights, batch);
        if alpha == 0.0 {
            return (data_loss, None, data);
        }
        let (physics_loss, physics) = self.slope(Loss::Physics, weights, batch);
        let weight = alpha * norm(&data) / (norm(&physics) + 1e-30);
        (data_loss, Some(physics_loss), izip!(data, physics).map(|(data, physics)| data + physics * weight).collect())
    }
}

/// About how long a step takes for snapshots of side `n`, from timing a small one.
pub fn step_seconds(train: &Train, n: usize) -> f64 {
    let (n, is_paper) = (train.crop.unwrap_or(n), train.network == Architecture::Paper);
    let side = n.min(if is_paper || train.has_physics() { 32 } else { 16 * train.factor });
    let small = Train { channels: train.channels.min(32), batch: train.batch.min(2), crop: None, ..train.clone() };
    let network: Arc<dyn Network> = match is_paper {
        true => Arc::new(Paper::new(&small, Scaling::fit([]), [0.1, 0.2], 1.0)),
        false => Arc::new(Envelope::new(&small)),
    };
    let (grid, weights) = (Grid::new(side, 1.0), network.layout().draw(0, &Device::flex()));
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

impl Trainer {
    /// Goes on from the folder's checkpoint, if it has one.
    pub fn new(lesson: Lesson, folder: ModelFolder, device: crate::device::Device) -> Result<Self> {
        let (network, device, path) = (lesson.network.clone(), &ops::on(device), folder.checkpoint());
        let weights = network.layout().draw(lesson.train.seed, device);
        let mut trainer = Self {
            moments: [weights.zeros_like(), weights.zeros_like()],
            weights,
            best: None,
            progress: Progress { format: MODEL_FORMAT, steps: 0, best: None },
            history: Vec::new(),
            lesson,
            folder,
        };
        let saved =
            Bundle::<Progress>::read(&path).inspect_err(|error| tracing::warn!("{error}; training starts again"));
        if let Ok(Some(Bundle { header, parts })) = saved {
            let mut parts = parts.iter().map(|part| network.layout().load(part, device).at(&path));
            let (weights, first, second) = parts.next_tuple().ok_or("it is incomplete").at(&path)?;
            (trainer.weights, trainer.moments, trainer.best) = (weights?, [first?, second?], parts.next().transpose()?);
            // The table is written first, so it may be ahead.
            trainer.history = trainer.folder.history()?;
            trainer.history.truncate(header.steps);
            trainer.progress = header;
        }
        Ok(trainer)
    }

    pub fn steps_done(&self) -> usize {
        self.progress.steps
    }

    /// Returns the batch's losses before the step.
    pub fn step(&mut self, batch: &[Sample]) -> Result<TrainingRow> {
        let (began, train, step) = (Instant::now(), &self.lesson.train, self.progress.steps);
        let (data_loss, physics_loss, gradients) = self.lesson.balanced(train.alpha(step), &self.weights, batch);
        let gradient_norm = norm(&gradients);
        let bound = RUNAWAY * self.history.first().map_or(f64::MAX / RUNAWAY, |first| first.data_loss.max(1.0));
        if !(data_loss < bound && gradient_norm.is_finite()) {
            return Err(self.diverged());
        }
        let adam = Adam::new(step + 1, train.rate(step), (train.clip / gradient_norm).min(1.0));
        // Taken, so that the update finds them unshared.
        let [first, second] = self.moments.each_mut().map(|moments| std::mem::take(&mut moments.0));
        for (weights, first, second, gradient) in izip!(std::mem::take(&mut self.weights.0), first, second, gradients) {
            let (weights, moments) = adam.update(weights, [first, second], gradient);
            self.weights.0.push(weights);
            izip!(&mut self.moments, moments).for_each(|(all, moment)| all.0.push(moment));
        }
        // The next step may run on another thread, and a GPU keeps a queue for each.
        self.weights.device().sync().map_err(|error| Error::Failed(format!("the device failed: {error}")))?;
        self.progress.steps += 1;
        let row = TrainingRow {
            step: self.progress.steps as i64,
            data_loss,
            physics_loss,
            validation_loss: None,
            validation_physics_loss: None,
            learning_rate: train.rate(step),
            gradient_norm,
            seconds: began.elapsed().as_secs_f64(),
        };
        self.history.push(row.clone());
        Ok(row)
    }

    /// Leaves the last checkpoint as it is, and saves the curves and the best weights beside it.
    fn diverged(&self) -> Error {
        let saved = self.folder.save(&self.history).and_then(|()| match self.best.as_ref().zip(self.progress.best) {
            Some((best, (step, _))) => {
                let path = self.folder.save_last_good(&self.lesson.network.layout().save(best))?;
                Ok(format!("; the weights of step {step} are in {}", path.display()))
            }
            None => Ok(String::new()),
        });
        let (step, fix) = (self.progress.steps + 1, "lower `train.learning_rate`, or `train.clip`");
        saved.map_or_else(
            |error| error,
            |kept| Error::Failed(format!("training diverged at step {step}{kept}\n  fix: {fix}")),
        )
    }

    /// Keeps the present weights if they do best on `samples`.
    pub fn validate(&mut self, samples: &[Sample]) {
        let mean = |kind| {
            let losses = samples.chunks(1).map(|one| self.lesson.loss(kind, &self.weights, one).into_scalar::<f64>());
            losses.sum::<f64>() / samples.len() as f64
        };
        let (data, physics) = (mean(Loss::Data), self.lesson.train.has_physics().then(|| mean(Loss::Physics)));
        if let Some(row) = self.history.last_mut() {
            (row.validation_loss, row.validation_physics_loss) = (Some(data), physics);
        }
        let loss = physics.filter(|_| self.lesson.train.keep_best == Loss::Physics).unwrap_or(data);
        // Weights that a physics loss has not yet touched are not the ones that were asked for.
        let counts = physics.is_none() || self.progress.steps > self.lesson.train.physics_start;
        if counts && loss < self.progress.best.map_or(f64::INFINITY, |(_, best)| best) {
            (self.best, self.progress.best) = (Some(self.weights.clone()), Some((self.progress.steps, loss)));
        }
    }

    pub fn checkpoint(&self) -> Result<()> {
        self.folder.save(&self.history)?;
        let all = [&self.weights].into_iter().chain(&self.moments).chain(&self.best);
        let parts = all.map(|weights| self.lesson.network.layout().save(weights)).collect_vec();
        Bundle::write(&self.folder.checkpoint(), &self.progress, &parts.iter().map(Vec::as_slice).collect_vec())
    }

    /// Saves the best weights, or the last where there was nothing to validate on.
    pub fn finish(&self) -> Result<()> {
        let weights = self.best.as_ref().unwrap_or(&self.weights);
        if !norm(&weights.0).is_finite() {
            return Err(self.diverged());
        }
        self.folder.save(&self.history)?;
        self.folder.save_weights(&self.lesson.network.layout().save(weights))
    }
}
