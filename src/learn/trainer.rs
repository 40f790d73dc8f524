//! Optimiser steps, the choice of the best weights, and checkpoints to resume from.

use std::time::Instant;

use burn::grad_clipping::GradientClippingConfig;
use burn::optim::{AdamConfig, GradientsParams, ModuleOptimizer};
use burn::prelude::*;
use burn::tensor::Bytes;
use serde::{Deserialize, Serialize};

use super::example::{Example, OUTPUTS};
use super::folder::{MODEL_FORMAT, ModelFolder};
use super::network::{Network, stack};
use super::settings::Train;
use crate::augment::Symmetry;
use crate::bundle::Bundle;
use crate::catalog::TrainingRow;
use crate::cosmology::Cosmology;
use crate::error::{At, Error, Result};
use crate::field::{Complex, Grid, Snapshot};

pub struct Trainer {
    train: Train,
    folder: ModelFolder,
    network: Network,
    optimiser: ModuleOptimizer,
    /// The weights with the least validation loss so far; empty before the first validation.
    best: Vec<u8>,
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

/// The log of each field's squared error over the prior's, averaged. Single seeds lie orders of
/// magnitude apart, and the log lets each count alike.
fn data_loss(network: &Network, batch: &[Example]) -> Tensor<1> {
    let output = network.forward(batch.iter().map(|example| &example.input));
    let target =
        stack(batch.iter().map(|example| &example.target[..]), OUTPUTS, batch[0].input.grid.n, &output.device());
    let log_error = |error: Tensor<5>| (error.reshape([2 * batch.len() as i64, -1]).square().mean_dim(1) + 1e-8).log();
    (log_error(output - target.clone()) - log_error(target)).mean()
}

/// About how long a step takes for snapshots of side `n`, from timing a small one.
pub fn step_seconds(train: &Train, n: usize) -> f64 {
    let (side, channels) = (n / train.factor, train.channels.min(32));
    let grid = Grid::new(2 * side.clamp(4, 16).next_multiple_of(2), 1.0);
    let uniform = Snapshot { grid, a: 0.1, psi: vec![Complex::ONE; grid.cells()], potential: vec![0.0; grid.cells()] };
    let batch = vec![Example::new(&uniform, &Symmetry::IDENTITY, 2, &Cosmology::default()); train.batch.min(2)];
    let network = Network::new(channels, 0);
    let time = |_| {
        let began = Instant::now();
        drop(data_loss(&network, &batch).backward());
        began.elapsed().as_secs_f64()
    };
    let scale = (2.0 * side as f64 / grid.n as f64).powi(3) * (train.channels as f64 / channels as f64).powf(1.7);
    (0..3).map(time).fold(f64::INFINITY, f64::min) * scale * train.batch as f64 / batch.len() as f64
}

impl Trainer {
    /// Goes on from the folder's checkpoint, if it has one.
    pub fn new(train: &Train, folder: ModelFolder) -> Result<Self> {
        let mut trainer = Self {
            train: train.clone(),
            network: Network::new(train.channels, train.seed),
            optimiser: AdamConfig::new()
                .with_beta_2(0.99)
                .with_epsilon(1e-8)
                .with_grad_clipping(Some(GradientClippingConfig::Norm(1.0)))
                .init(),
            best: Vec::new(),
            progress: Progress { format: MODEL_FORMAT, steps: 0, best: None },
            history: Vec::new(),
            folder,
        };
        let path = trainer.folder.checkpoint();
        let saved =
            Bundle::<Progress>::read(&path).inspect_err(|error| tracing::warn!("{error}; training starts again"));
        if let Ok(Some(Bundle { header, parts })) = saved {
            let [weights, moments, best]: [Vec<u8>; 3] = parts.try_into().map_err(|_| "it is incomplete").at(&path)?;
            trainer.network.load_safetensors(weights).at(&path)?;
            trainer.optimiser = trainer.optimiser.from_bytes(Bytes::from_bytes_vec(moments)).at(&path)?;
            // The table is written first, so it may be ahead.
            trainer.history = trainer.folder.history()?;
            trainer.history.truncate(header.steps);
            (trainer.best, trainer.progress) = (best, header);
        }
        Ok(trainer)
    }

    pub fn steps_done(&self) -> usize {
        self.progress.steps
    }

    /// A short linear rise, then half a cosine down to zero.
    fn learning_rate(&self) -> f64 {
        let share = (self.progress.steps as f64 + 0.5) / self.train.steps as f64;
        self.train.learning_rate * (share / 0.03).min(1.0) * (0.5 * std::f64::consts::PI * share).cos().powi(2)
    }

    /// Returns the batch's loss before the step.
    pub fn step(&mut self, batch: &[Example]) -> Result<f64> {
        let (began, learning_rate) = (Instant::now(), self.learning_rate());
        let loss = data_loss(&self.network, batch);
        let value: f64 = loss.clone().into_scalar();
        if !value.is_finite() {
            let step = self.progress.steps + 1;
            return Err(Error::Failed(format!("training diverged at step {step}\n  fix: lower `train.learning_rate`")));
        }
        let gradients = GradientsParams::from_grads(loss.backward(), &self.network);
        self.network = self.optimiser.step(learning_rate, self.network.clone(), gradients);
        self.progress.steps += 1;
        self.history.push(TrainingRow {
            step: self.progress.steps as i64,
            data_loss: value,
            physics_loss: None,
            validation_loss: None,
            learning_rate,
            seconds: began.elapsed().as_secs_f64(),
        });
        Ok(value)
    }

    /// Keeps the present weights if they do best on `examples`.
    pub fn validate(&mut self, examples: &[Example]) -> Result<()> {
        let network = self.network.valid();
        let losses = examples.chunks(1).map(|example| data_loss(&network, example).into_scalar::<f64>());
        let loss = losses.sum::<f64>() / examples.len() as f64;
        if let Some(row) = self.history.last_mut() {
            row.validation_loss = Some(loss);
        }
        if loss < self.progress.best.map_or(f64::INFINITY, |(_, best)| best) {
            self.best = self.weights()?;
            self.progress.best = Some((self.progress.steps, loss));
        }
        Ok(())
    }

    fn weights(&self) -> Result<Vec<u8>> {
        self.network.to_safetensors().map_err(Error::Failed)
    }

    pub fn checkpoint(&self) -> Result<()> {
        let path = self.folder.checkpoint();
        self.folder.save(&self.history)?;
        Bundle::write(&path, &self.progress, &[&self.weights()?, &self.optimiser.into_bytes().at(&path)?, &self.best])
    }

    /// Saves the best weights, or the last where there was nothing to validate on.
    pub fn finish(&self) -> Result<()> {
        self.folder.save(&self.history)?;
        self.folder.save_weights(&if self.best.is_empty() { self.weights()? } else { self.best.clone() })
    }
}
