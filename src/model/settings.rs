//! The settings of the `[train]` table, their checks, and the schedules that follow from them.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::augment::{DownsampleMethod, Downsampling};
use crate::catalog::TrainingRow;
use crate::error::{Error, Result, check_range};
use crate::field::{Field, Grid};
use crate::simulation::{Case, CaseSettings};

/// The largest Δa that one kick–drift–kick step spans with negligible error.
pub(crate) const MAX_PHYSICS_GAP: f64 = 1e-4;

/// What to learn, and how.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct TrainSettings {
    /// What the network predicts, as in `task = "super-resolution"`.
    pub task: Task,
    /// The kind of network, as in `network = "paper"`. Left out, it is "deterministic" for refine, and otherwise
    /// "envelope".
    pub network: Architecture,
    /// The full grid's side over that of the coarse input or the cheap run, or of the grid that an envelope network
    /// for evolution works on, as in `factor = 4`.
    pub factor: usize,
    /// For refine, the cheap run's cells in one Mpc/h, as in `cells_per_mpc_h = 64`. The wave runs may then have
    /// several grids and boxes. Left out, the cheap run's side is theirs over `factor`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cells_per_mpc_h: Option<f64>,
    /// How the coarse fields are made, as in `downsample = "sample"`.
    pub downsample: DownsampleMethod,
    /// The network's width, as in `channels = 32`.
    pub channels: usize,
    /// The residual blocks of any network but the paper's, as in `blocks = 3`.
    pub blocks: usize,
    /// The loss added to the data loss, as in `physics = "sp"`.
    pub physics: PhysicsLoss,
    /// The norm of the physics loss's gradient over the data loss's, as in `physics_weight = 0.02`.
    pub physics_weight: f64,
    /// Steps on the data loss alone, as in `physics_start = 500`.
    pub physics_start: usize,
    /// Steps over which the physics weight then rises from zero, as in `physics_ramp = 1000`.
    pub physics_ramp: usize,
    /// The Δa between the two predictions that a physics loss compares, as in `physics_gap = 1e-5`.
    pub physics_gap: f64,
    /// Samples in each step, as in `batch = 2`.
    pub batch: usize,
    /// Optimiser steps, as in `steps = 2000`.
    pub steps: usize,
    /// The peak of Adam's learning rate, as in `learning_rate = 0.001`. Left out, it is 0.0003 for
    /// the paper's networks and 0.001 for the others.
    pub learning_rate: Option<f64>,
    /// How the learning rate changes, as in `schedule = "constant"`.
    pub schedule: LearningRateSchedule,
    /// The largest norm of a step's gradient, as in `clip = 1.0`.
    pub clip: f64,
    /// Whether each sample is turned, mirrored, shifted and given a phase, as in `augment = false`.
    pub augment: bool,
    /// Trains the paper's super-resolution network on sub-cubes of this fine side, as in `crop = 32`.
    pub crop: Option<usize>,
    /// Whether whole seeds or single snapshots are held out, as in `split = "time"`.
    pub split: SplitBy,
    /// The share kept for the final scores, as in `holdout = 0.2`.
    pub holdout: f64,
    /// The share that picks the checkpoint, as in `validation = 0.1`.
    pub validation: f64,
    /// The validation loss that picks it, as in `keep_best = "physics"`.
    pub keep_best: LossKind,
    /// Seeds the first weights and the order of samples, as in `seed = 0`.
    pub seed: u64,
    /// Memory for recent snapshots in MiB, as in `replay_mib = 1024`.
    pub replay_mib: usize,
    /// How many samples are drawn from each snapshot, on average, as in `reuse = 4`. Training then takes one run after
    /// another, and only as many as it needs. Left out, it is 4 for endless seeds; otherwise every run is used.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reuse: Option<f64>,
    /// A trained model whose weights are the first ones, as in `start_from = "../out/first"`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub start_from: Option<PathBuf>,
    /// A folder to train from in place of `[simulation]`, as in `dataset = "../out/ensemble"`.
    pub dataset: Option<PathBuf>,
    /// Chooses some runs of `dataset`, as in `runs = "SELECT run_id FROM runs WHERE sigma8 > 0.7"`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub runs: Option<String>,
    /// How long to wait for runs of `dataset` while nothing is writing it, as in `wait_seconds = 3600`.
    pub wait_seconds: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Task {
    /// From coarse ψ and V to fine ones.
    SuperResolution,
    /// From the initial conditions to ψ and V at a later scale factor.
    Evolution,
    /// From a cheap particle run to the wave's density.
    Refine,
}

impl Task {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::SuperResolution => "super-resolution",
            Self::Evolution => "evolution",
            Self::Refine => "refine",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Architecture {
    /// Periodic convolutions that correct a physical prior for the envelope.
    Envelope,
    /// The Cosmo-SPINN paper's networks, which work on Re ψ, Im ψ and V.
    Paper,
    /// For refine: one estimate of the density, smoothed to the cheap run's grid.
    Deterministic,
    /// For refine: random draws of the density on the full grid.
    Generative,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum PhysicsLoss {
    /// The data loss alone.
    None,
    /// The residuals of Schrödinger's and Poisson's equations.
    Sp,
    /// The distance from one kick–drift–kick step.
    Kdk,
    /// The paper's form of `sp`, with a forward difference.
    SpFirstOrder,
    /// The paper's form of `kdk`, with each exponential cut after its linear term.
    KdkFirstOrder,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum LearningRateSchedule {
    /// A short linear rise, then half a cosine down to zero.
    Cosine,
    Constant,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum SplitBy {
    Seed,
    /// Every run is trained on, at some of its scale factors.
    Time,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum LossKind {
    Data,
    Physics,
}

impl Default for TrainSettings {
    fn default() -> Self {
        Self {
            task: Task::SuperResolution,
            network: Architecture::Envelope,
            factor: 4,
            cells_per_mpc_h: None,
            downsample: DownsampleMethod::default(),
            channels: 32,
            blocks: 3,
            physics: PhysicsLoss::None,
            physics_weight: 0.3,
            physics_start: 0,
            physics_ramp: 0,
            physics_gap: 1e-5,
            batch: 2,
            steps: 2000,
            learning_rate: None,
            schedule: LearningRateSchedule::Cosine,
            clip: 1.0,
            augment: true,
            crop: None,
            split: SplitBy::Seed,
            holdout: 0.2,
            validation: 0.1,
            keep_best: LossKind::Data,
            seed: 0,
            replay_mib: 1024,
            reuse: None,
            start_from: None,
            dataset: None,
            runs: None,
            wait_seconds: 30.0,
        }
    }
}

fn require(holds: bool, key: &str, problem: impl ToString, fix: &str) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::setting(key, problem.to_string(), fix)) }
}

impl TrainSettings {
    pub(crate) fn has_physics(&self) -> bool {
        self.physics != PhysicsLoss::None
    }

    pub(crate) fn peak_learning_rate(&self) -> f64 {
        self.learning_rate.unwrap_or(if self.network == Architecture::Paper { 3e-4 } else { 1e-3 })
    }

    /// The learning rate of `step`, counted from 0.
    pub(crate) fn learning_rate_at(&self, step: usize) -> f64 {
        let progress = (step as f64 + 0.5) / self.steps as f64;
        self.peak_learning_rate()
            * match self.schedule {
                LearningRateSchedule::Cosine => {
                    (progress / 0.03).min(1.0) * (std::f64::consts::FRAC_PI_2 * progress).cos().powi(2)
                }
                LearningRateSchedule::Constant => 1.0,
            }
    }

    /// The physics weight α of `step`, counted from 0.
    pub(crate) fn physics_weight_at(&self, step: usize) -> f64 {
        let physics_steps = (step + 1).saturating_sub(self.physics_start) * usize::from(self.has_physics());
        self.physics_weight * (physics_steps as f64 / self.physics_ramp.max(1) as f64).min(1.0)
    }

    /// With a `reuse`, the number of runs that training takes if each has this many `snapshots` to train on.
    pub(crate) fn runs_needed(&self, snapshots: usize) -> Option<usize> {
        self.reuse.map(|reuse| ((self.steps * self.batch) as f64 / (reuse * snapshots as f64)).ceil() as usize)
    }

    /// The validation loss by which the weights after a step compete to be kept, if they do.
    pub(crate) fn selection_loss(&self, row: &TrainingRow) -> Option<f64> {
        // With a physics loss, weights from before it starts are not the ones that the user asked for.
        let is_eligible = !self.has_physics() || row.step as usize > self.physics_start;
        let loss = if self.keep_best == LossKind::Physics { row.validation_physics_loss } else { row.validation_loss };
        loss.filter(|loss| is_eligible && loss.is_finite())
    }

    /// The downsampling from a fine grid of this `side`.
    pub(crate) fn downsampling(&self, side: usize) -> Downsampling {
        Downsampling { method: self.downsample, fine: side, coarse: side / self.factor }
    }

    pub(crate) fn validate(&self) -> Result<()> {
        let found = format!("expected 2, 4 or 8, found {}", self.factor);
        require([2, 4, 8].contains(&self.factor), "train.factor", found, "use one of those")?;
        check_range("train.channels", self.channels, 1..=1024, "give a width such as 32")?;
        check_range("train.blocks", self.blocks, 0..=64, "give a count such as 3")?;
        check_range("train.batch", self.batch, 1..=4096, "give a batch such as 2")?;
        check_range("train.steps", self.steps, 1..=10_000_000, "give a count such as 2000")?;
        check_range("train.learning_rate", self.peak_learning_rate(), 1e-9..=1.0, "give a rate such as 0.001")?;
        check_range("train.clip", self.clip, 1e-9..=1e30, "give a norm such as 1.0")?;
        check_range("train.physics_weight", self.physics_weight, 1e-9..=1e3, "give a weight such as 0.3")?;
        let gap_fix = "give a gap such as 1e-5: rounding spoils a smaller one, and the time step a larger";
        check_range("train.physics_gap", self.physics_gap, 1e-6..=MAX_PHYSICS_GAP, gap_fix)?;
        check_range("train.holdout", self.holdout, 0.0..=0.9, "give a share such as 0.2")?;
        check_range("train.validation", self.validation, 0.0..=0.95 - self.holdout, "leave some seeds to train on")?;
        check_range("train.replay_mib", self.replay_mib, 1..=1 << 24, "give MiB, such as 1024")?;
        check_range("train.wait_seconds", self.wait_seconds, 0.0..=1e9, "give seconds, such as 3600")?;
        check_range("train.reuse", self.reuse.unwrap_or(1.0), 0.01..=1e9, "give a number of samples, such as 4")?;
        let problem = "it chooses among the runs of a stored dataset, and none is given";
        require(self.runs.is_none() || self.dataset.is_some(), "train.runs", problem, "add `train.dataset`")?;
        if self.has_physics() {
            check_range("train.physics_start", self.physics_start, 0..=self.steps - 1, "start before the last step")?;
        }
        self.check_refine()?;
        let has_loss = self.keep_best == LossKind::Data || self.has_physics();
        require(has_loss, "train.keep_best", "there is no physics loss to pick by", "set `physics`, or remove this")?;
        let downsamples = self.task == Task::SuperResolution || self.downsample == DownsampleMethod::Sample;
        require(downsamples, "train.downsample", "only super-resolution downsamples its input", "remove this setting")?;
        let Some(crop) = self.crop else { return Ok(()) };
        let is_local = self.task == Task::SuperResolution && self.network == Architecture::Paper;
        let problem = "only the paper's super-resolution network takes this setting";
        require(is_local, "train.crop", problem, "remove `crop`, or set `network = \"paper\"`")?;
        let is_spectral = self.has_physics() || self.downsample == DownsampleMethod::Spectral;
        let problem = "physics losses and spectral downsampling need the whole periodic volume";
        require(!is_spectral, "train.crop", problem, "remove `crop`, or those settings")?;
        let problem = format!("expected a multiple of the factor, {}, found {crop}", self.factor);
        require(crop > 0 && crop.is_multiple_of(self.factor), "train.crop", problem, "give a side such as 32")
    }

    /// Refuses the settings that do not go with refining, or only go with it.
    fn check_refine(&self) -> Result<()> {
        let refines = matches!(self.network, Architecture::Deterministic | Architecture::Generative);
        if self.task != Task::Refine {
            let fix = "use \"envelope\" or \"paper\", or set `task = \"refine\"`";
            require(
                self.cells_per_mpc_h.is_none(),
                "train.cells_per_mpc_h",
                "only refine has a cheap run",
                "remove it",
            )?;
            return require(!refines, "train.network", "this network only refines", fix);
        }
        require(refines, "train.network", "this network does not refine", "use \"deterministic\" or \"generative\"")?;
        if let Some(cells) = self.cells_per_mpc_h {
            check_range("train.cells_per_mpc_h", cells, 1e-3..=1e6, "give a number such as 64")?;
        }
        let problem = "a physics loss needs ψ, and refine predicts only the density";
        require(!self.has_physics(), "train.physics", problem, "remove this setting")?;
        require(self.split == SplitBy::Seed, "train.split", "refine is scored on other seeds", "remove this setting")
    }

    /// For refine, the side of the cheap run for a wave run on `grid`.
    pub(crate) fn cheap_side(&self, grid: Grid) -> usize {
        let side = |cells: f64| Grid::next_valid_side(((cells * grid.box_size).round() as usize).max(4));
        self.cells_per_mpc_h.map_or(grid.side / self.factor, side)
    }

    /// Whether the runs should all reach their last snapshot. Refine learns from each for as long as its grid holds.
    pub(crate) fn needs_whole_runs(&self) -> bool {
        self.task != Task::Refine
    }

    /// Whether each sample's truth is read from the store, as a sub-cube.
    pub(crate) fn reads_crops(&self) -> bool {
        self.crop.is_some() || self.network == Architecture::Generative
    }

    /// Refuses a case that this network cannot be trained on together with the case `first`.
    pub(crate) fn check_case(&self, case: &Case, first: &Case) -> Result<()> {
        let side = case.settings.simulation.grid;
        let store = &case.settings.store;
        if self.cells_per_mpc_h.is_some() {
            self.check_holds_refined(case.grid())?;
        } else {
            let first_side = first.settings.simulation.grid;
            let problem = format!("the runs have grids of {first_side} and {side}, and a model has one");
            let or_cells = if self.task == Task::Refine { ", or set `train.cells_per_mpc_h`" } else { "" };
            require(side == first_side, "train", problem, &format!("train on runs of one grid{or_cells}"))?;
            self.check_grid(side)?;
        }
        let problem = format!("expected at most the grid's side, {side}");
        require(self.crop.unwrap_or(0) <= side, "train.crop", problem, "give a smaller side")?;
        self.check_is_truth(case)?;
        let readers = [
            ("train.dataset", self.dataset.is_some()),
            ("train.crop", self.crop.is_some()),
            ("train.network", self.network == Architecture::Generative),
            ("train.split", self.split == SplitBy::Time),
        ];
        readers.into_iter().try_for_each(|(key, reads)| {
            let fix = "simulate without `store.keep_snapshots = false`";
            require(store.keep_snapshots || !reads, key, "this reads snapshots back, and the runs keep none", fix)
        })
    }

    /// Refuses a case whose runs cannot be the truth for this task.
    pub(crate) fn check_is_truth(&self, case: &Case) -> Result<()> {
        let CaseSettings { zoom, prediction, store, .. } = &case.settings;
        let problem = "the networks take whole boxes, and not a zoom's patch";
        require(zoom.is_none(), "train", problem, "use runs without [zoom]")?;
        require(prediction.is_none(), "train", "the runs are a model's predictions", "use simulated runs")?;
        let solver = case.solver();
        if self.task != Task::Refine {
            let problem = format!("the networks take `psi`, and the {} solver has none", solver.name());
            require(Field::PSI.follows_from(solver.fields()), "train", problem, "use runs of the wave solver")?;
            return require(
                store.has_psi_and_potential(),
                "store.fields",
                "the runs lack `psi` or `potential`",
                "store both",
            );
        }
        let fix = "use runs of the wave solver; the particle runs are made from their seeds";
        require(solver.has_wave_effects(), "train", "refine learns a wave's density, and these are particles", fix)?;
        let problem = "refine makes each cheap run from a seed, and these runs come from files";
        require(case.is_drawn_from_spectrum(), "train", problem, "use runs that are drawn from a spectrum")?;
        require(case.stores_density(), "store.fields", "the runs lack a density", "store `density` or `psi`")
    }

    /// Refuses waves on a `grid` that cannot be the truth for the refined density.
    pub(crate) fn check_holds_refined(&self, grid: Grid) -> Result<()> {
        let side = self.cheap_side(grid) * self.refined_factor();
        let (holds, relation) = match self.network {
            Architecture::Generative => (grid.side == side, "of"),
            _ => (grid.side > side, "finer than"),
        };
        let problem =
            format!("the model predicts {} Mpc/h on {side}³, and the waves are on {}³", grid.box_size, grid.side);
        require(holds, "train.cells_per_mpc_h", problem, &format!("use waves on a grid {relation} {side}"))
    }

    /// Refuses a full grid that the network's own grids do not divide.
    pub(crate) fn check_grid(&self, side: usize) -> Result<()> {
        if (self.task, self.network) == (Task::Evolution, Architecture::Paper) {
            let problem = format!("the U-Net halves its grid twice, and {side} is no multiple of 4");
            return require(side.is_multiple_of(4), "train.network", problem, "use a grid such as 64");
        }
        let problem =
            format!("expected the grid over the factor to be even and at least 4, found {side}/{}", self.factor);
        let divides = side.is_multiple_of(2 * self.factor) && side >= 4 * self.factor;
        require(divides, "train.factor", problem, "use a smaller factor, or a grid such as 64")
    }
}
