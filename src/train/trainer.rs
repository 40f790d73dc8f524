//! Takes optimiser steps, keeps the best weights, and saves checkpoints to resume from.

use std::time::Instant;

use itertools::{Itertools, izip};
use serde::{Deserialize, Serialize};

use super::objective::Objective;
use super::samples::Sample;
use crate::catalog::{TrainingRow, WRONG_OWNER};
use crate::error::{At, Error, Result};
use crate::field::Device;
use crate::model::{LossKind, MODEL_FORMAT, ModelCard, ModelFolder, ModelTables, ParentModel};
use crate::nn::{self, Adam, Weights, norm};
use crate::storage::StateFile;

/// Training has diverged if the data loss, even a finite one, reaches this many times the larger of 1 and the first
/// step's loss.
const DIVERGENCE_FACTOR: f64 = 1e6;

pub(crate) struct Trainer {
    objective: Objective,
    folder: ModelFolder,
    tables: ModelTables,
    weights: Weights,
    moments: [Weights; 2],
    /// The weights with the least validation loss so far.
    best: Option<Weights>,
    progress: CheckpointHeader,
    history: Vec<TrainingRow>,
    has_diverged: bool,
}

#[derive(Serialize, Deserialize)]
struct CheckpointHeader {
    format: u32,
    steps: usize,
    /// The step and the validation loss of the best weights.
    best: Option<(usize, f64)>,
    /// The model's id, which format 1 lacks.
    model: Option<String>,
}

impl Trainer {
    /// Starts training from the `parent`'s weights or from random ones, or resumes it from the folder's checkpoint.
    pub(crate) fn new(
        card: &ModelCard,
        folder: ModelFolder,
        parent: Option<&ParentModel>,
        device: Device,
    ) -> Result<Self> {
        let objective = Objective { train: card.train.clone(), network: card.network() };
        let network = objective.network.clone();
        let device = &nn::burn_device(device);
        let path = folder.checkpoint();
        let weights = match parent {
            Some(parent) => network.parameters().load(&parent.weights, device).map_err(|problem| {
                Error::setting("train.start_from", problem, "give a model that psistream trained")
            })?,
            None => network.parameters().draw(objective.train.seed, device),
        };
        let mut trainer = Self {
            moments: [weights.zeros_like(), weights.zeros_like()],
            weights,
            best: None,
            progress: CheckpointHeader {
                format: MODEL_FORMAT,
                steps: 0,
                best: None,
                model: card.id().map(String::from),
            },
            tables: folder.tables(card),
            history: Vec::new(),
            has_diverged: false,
            objective,
            folder,
        };
        // The training table is written before the checkpoint, so it may have more steps.
        let mut history = trainer.tables.best_history();
        let usable = |saved: Option<StateFile<CheckpointHeader>>| match &saved {
            Some(StateFile { header, .. }) if header.model.is_some() && header.model != trainer.progress.model => {
                Err(WRONG_OWNER).at(&path)
            }
            Some(StateFile { header, .. }) if history.len() < header.steps => {
                Err("its training table is lost").at(&path)
            }
            _ => Ok(saved),
        };
        let saved = StateFile::read(&path)
            .and_then(usable)
            .inspect_err(|error| tracing::warn!("{error}; training starts again"));
        if let Ok(Some(StateFile { header, parts })) = saved {
            let mut parts = parts.iter().map(|part| network.parameters().load(part, device).at(&path));
            let (weights, first, second) = parts.next_tuple().ok_or("it is incomplete").at(&path)?;
            trainer.weights = weights?;
            trainer.moments = [first?, second?];
            trainer.best = parts.next().transpose()?;
            history.truncate(header.steps);
            trainer.history = history;
            trainer.progress.steps = header.steps;
            trainer.progress.best = header.best;
        }
        Ok(trainer)
    }

    pub(crate) fn steps_done(&self) -> usize {
        self.progress.steps
    }

    /// Whether a step has failed because training diverged. The card then says so too.
    pub(crate) fn has_diverged(&self) -> bool {
        self.has_diverged
    }

    /// Takes one optimiser step. The row that it returns has the batch's losses before the step.
    pub(crate) fn step(&mut self, batch: &[Sample]) -> Result<TrainingRow> {
        let began = Instant::now();
        let train = &self.objective.train;
        let step = self.progress.steps;
        let (data_loss, physics_loss, gradients) =
            self.objective.balanced_gradient(train.physics_weight_at(step), &self.weights, batch);
        let gradient_norm = norm(&gradients);
        let bound = DIVERGENCE_FACTOR
            * self.history.first().map_or(f64::MAX / DIVERGENCE_FACTOR, |first| first.data_loss.max(1.0));
        if !(data_loss < bound && gradient_norm.is_finite()) {
            return Err(self.divergence_error());
        }
        let adam = Adam::new(step + 1, train.learning_rate_at(step), (train.clip / gradient_norm).min(1.0));
        // The tensors are moved out, so that they are unshared and Adam updates them in place.
        let [first, second] = self.moments.each_mut().map(|moments| std::mem::take(&mut moments.tensors));
        for (weights, first, second, gradient) in
            izip!(std::mem::take(&mut self.weights.tensors), first, second, gradients)
        {
            let (weights, moments) = adam.update(weights, [first, second], gradient);
            self.weights.tensors.push(weights);
            izip!(&mut self.moments, moments).for_each(|(all, moment)| all.tensors.push(moment));
        }
        // Waiting for a GPU puts its time, and any failure, in this step.
        self.weights.device().sync().map_err(|error| Error::Failed(format!("the device failed: {error}")))?;
        self.progress.steps += 1;
        let row = TrainingRow {
            step: self.progress.steps as i64,
            data_loss,
            physics_loss,
            validation_loss: None,
            validation_physics_loss: None,
            learning_rate: train.learning_rate_at(step),
            gradient_norm,
            seconds: began.elapsed().as_secs_f64(),
        };
        self.history.push(row.clone());
        Ok(row)
    }

    /// Returns the error for a training that diverged. It leaves the last checkpoint as it is, and saves the training
    /// history and the best weights beside it.
    fn divergence_error(&mut self) -> Error {
        let step = self.progress.steps + 1;
        let recorded = self.folder.update_card(|card| card.diverged_at = Some(step));
        let saved = recorded.and_then(|_| self.tables.save_history(&self.history)).and_then(|()| {
            match self.best.as_ref().zip(self.progress.best) {
                Some((best, (step, _))) => {
                    let path = self.folder.save_last_good(&self.objective.network.parameters().save(best))?;
                    Ok(format!("; the weights of step {step} are in {path}"))
                }
                None => Ok(String::new()),
            }
        });
        self.has_diverged = saved.is_ok();
        let fix = "lower `train.learning_rate`, or `train.clip`";
        saved.map_or_else(
            |error| error,
            |kept| Error::Failed(format!("training diverged at step {step}{kept}\n  fix: {fix}")),
        )
    }

    /// Records the validation losses on `samples`, and keeps the present weights if they are the best so far.
    pub(crate) fn validate(&mut self, samples: &[Sample]) {
        let mean = |kind| {
            let losses =
                samples.chunks(1).map(|one| self.objective.loss(kind, &self.weights, one).into_scalar::<f64>());
            losses.sum::<f64>() / samples.len() as f64
        };
        let data = mean(LossKind::Data);
        let physics = self.objective.train.has_physics().then(|| mean(LossKind::Physics));
        tracing::debug!(step = self.progress.steps, data_loss = data, physics_loss = physics, "validated");
        let row = self.history.last_mut().expect("a step has been taken");
        row.validation_loss = Some(data);
        row.validation_physics_loss = physics;
        let best = self.progress.best.map_or(f64::INFINITY, |(_, best)| best);
        if let Some(loss) = self.objective.train.selection_loss(row).filter(|&loss| loss < best) {
            self.best = Some(self.weights.clone());
            self.progress.best = Some((self.progress.steps, loss));
        }
    }

    /// Brings the training table that queries read up to date.
    pub(crate) fn show_history(&self) -> Result<()> {
        self.tables.show_history(&self.history)
    }

    pub(crate) fn checkpoint(&self) -> Result<()> {
        tracing::debug!(step = self.progress.steps, "saving a checkpoint");
        self.tables.save_history(&self.history)?;
        let all = [&self.weights].into_iter().chain(&self.moments).chain(&self.best);
        let parts = all.map(|weights| self.objective.network.parameters().save(weights)).collect_vec();
        StateFile::write(&self.folder.checkpoint(), &self.progress, &parts.iter().map(Vec::as_slice).collect_vec())
    }

    /// Saves the best weights, or the last where there was nothing to validate on.
    pub(crate) fn finish(&mut self) -> Result<()> {
        let weights = self.best.as_ref().unwrap_or(&self.weights);
        if !norm(&weights.tensors).is_finite() {
            return Err(self.divergence_error());
        }
        self.tables.save_history(&self.history)?;
        self.folder.save_weights(&self.objective.network.parameters().save(weights))
    }
}
