//! The `[train]` table.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::augment::Downsample;
use crate::dataset::Case;
use crate::error::{Error, Result, check_range};

/// What to learn, and how.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Train {
    /// What the network predicts, as in `task = "super-resolution"`.
    pub task: Task,
    /// The kind of network, as in `network = "envelope"`.
    pub network: Architecture,
    /// The fine grid's side over the coarse one's, as in `factor = 4`.
    pub factor: usize,
    /// How the coarse fields are made, as in `downsample = "sample"`.
    pub downsample: Downsample,
    /// The loss added to the data loss, as in `physics = "none"`.
    pub physics: Physics,
    /// The network's width, as in `channels = 32`.
    pub channels: usize,
    /// Samples in each step, as in `batch = 2`.
    pub batch: usize,
    /// Optimiser steps, as in `steps = 2000`.
    pub steps: usize,
    /// The peak of Adam's learning rate, as in `learning_rate = 0.003`.
    pub learning_rate: f64,
    /// The share of seeds kept for the final scores, as in `holdout = 0.2`.
    pub holdout: f64,
    /// The share of seeds that picks the checkpoint, as in `validation = 0.1`.
    pub validation: f64,
    /// Seeds the first weights and the order of samples, as in `seed = 0`.
    pub seed: u64,
    /// Memory for recent snapshots in MiB, as in `replay_mib = 1024`.
    pub replay_mib: usize,
    /// A folder to train from in place of `[simulation]`, as in `dataset = "../out/ensemble"`.
    pub dataset: Option<PathBuf>,
    /// How long to wait for runs of `dataset` while nothing is writing it, as in `wait_seconds = 3600`.
    pub wait_seconds: f64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Task {
    /// From coarse ψ and V to fine ones.
    #[default]
    SuperResolution,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Architecture {
    /// Periodic convolutions that correct a physical prior for the envelope.
    #[default]
    Envelope,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Physics {
    /// The data loss alone.
    #[default]
    None,
}

impl Default for Train {
    fn default() -> Self {
        Self {
            task: Task::default(),
            network: Architecture::default(),
            factor: 4,
            downsample: Downsample::default(),
            physics: Physics::default(),
            channels: 32,
            batch: 2,
            steps: 2000,
            learning_rate: 3e-3,
            holdout: 0.2,
            validation: 0.1,
            seed: 0,
            replay_mib: 1024,
            dataset: None,
            wait_seconds: 30.0,
        }
    }
}

impl Train {
    pub fn validate(&self) -> Result<()> {
        if ![2, 4, 8].contains(&self.factor) {
            return Err(Error::setting(
                "train.factor",
                format!("expected 2, 4 or 8, found {}", self.factor),
                "use one of those",
            ));
        }
        // Burn sums a wider layer's gradient in an order that depends on the threads.
        check_range("train.channels", self.channels, 1..=384, "give a width such as 32")?;
        check_range("train.batch", self.batch, 1..=4096, "give a batch such as 2")?;
        check_range("train.steps", self.steps, 1..=10_000_000, "give a count such as 2000")?;
        check_range("train.learning_rate", self.learning_rate, 1e-9..=1.0, "give a rate such as 0.003")?;
        check_range("train.holdout", self.holdout, 0.0..=0.9, "give a share such as 0.2")?;
        check_range("train.validation", self.validation, 0.0..=0.95 - self.holdout, "leave some seeds to train on")?;
        check_range("train.replay_mib", self.replay_mib, 1..=1 << 24, "give MiB, such as 1024")?;
        check_range("train.wait_seconds", self.wait_seconds, 0.0..=1e9, "give seconds, such as 3600")
    }

    /// Refuses a case that this network cannot learn from beside `first`.
    pub fn check_case(&self, case: &Case, first: &Case) -> Result<()> {
        let (n, store) = (case.settings.simulation.grid, &case.settings.store);
        if n != first.settings.simulation.grid {
            let problem =
                format!("the runs have grids of {} and {n}, and a model has one", first.settings.simulation.grid);
            return Err(Error::setting("train", problem, "train on runs of one grid"));
        }
        if !n.is_multiple_of(2 * self.factor) || n < 4 * self.factor {
            let problem =
                format!("expected the grid over the factor to be even and at least 4, found {n}/{}", self.factor);
            return Err(Error::setting("train.factor", problem, "use a smaller factor, or a grid such as 64"));
        }
        if !store.has_wavefunction() {
            return Err(Error::setting("store.fields", "training needs `psi` and `potential`", "store both"));
        }
        if self.dataset.is_some() && !store.keep_snapshots {
            return Err(Error::setting(
                "train.dataset",
                "that folder kept no snapshots",
                "make it again without `store.keep_snapshots = false`",
            ));
        }
        Ok(())
    }

    /// Memory that training needs on a grid of side `n`, apart from the replay buffer.
    pub fn memory(&self, n: usize) -> f64 {
        // Some forty activations and gradients of the network's width, and the fields being scored.
        let activations = 40 * size_of::<f32>() * self.batch * (self.channels + 16);
        activations as f64 * ((n / self.factor + 2) as f64).powi(3) + 64.0 * (n as f64).powi(3)
    }
}
