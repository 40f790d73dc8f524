//! Which runs are trained on, and which snapshot each step sees. All of it follows from the plan
//! alone, so streaming, resuming and training from disk give the same weights.

use std::ops::Range;

use itertools::Itertools;
use rand::RngExt;

use super::replay::Key;
use super::settings::Train;
use crate::augment::Symmetry;
use crate::dataset::Run;
use crate::error::{Error, Result};
use crate::field::Snapshot;
use crate::random;

/// The fewest runs that a batch is drawn from, once that many have been let in.
const LEAST_WINDOW: usize = 4;
/// Samples of one snapshot in one pass over a dataset that the replay buffer cannot hold.
const REUSE: usize = 32;
/// Sets this generator apart from that of the first weights.
const SAMPLES: u64 = 1;

/// Positions in the list of runs, by the split key of their seeds.
#[derive(Clone, Debug)]
pub struct Split {
    pub training: Vec<usize>,
    pub validation: Vec<usize>,
    pub held_out: Vec<usize>,
}

impl Split {
    pub fn new(runs: &[Run], train: &Train) -> Result<Self> {
        let within = |keys: Range<f64>| runs.iter().positions(|run| keys.contains(&run.split_key())).collect_vec();
        let reserved = train.holdout + train.validation;
        let split = Self {
            held_out: within(0.0..train.holdout),
            validation: within(train.holdout..reserved),
            training: within(reserved..1.0),
        };
        let seeds = runs.iter().map(|run| run.realization.seed).dedup().count();
        if split.training.is_empty() {
            let fix = "add seeds, or lower `holdout` and `validation`";
            return Err(Error::setting("train.holdout", format!("none of the {seeds} seeds is left to train on"), fix));
        }
        if split.held_out.is_empty() && train.holdout > 0.0 {
            let fix = "add seeds, raise `holdout`, or set `holdout = 0` to train without scores";
            return Err(Error::setting("train.holdout", format!("none of the {seeds} seeds is held out"), fix));
        }
        Ok(split)
    }
}

/// One sample of a batch.
#[derive(Clone, Copy)]
pub struct Draw {
    pub key: Key,
    pub symmetry: Symmetry,
}

/// Training runs are let in one by one, and batches are drawn from a window of the latest. If the
/// replay buffer holds them all, all are in after a fifth of the steps. If not, the window slides
/// round the dataset until training ends.
#[derive(Clone)]
pub struct Schedule {
    train: Train,
    training: Vec<usize>,
    side: usize,
    window: usize,
    /// How many runs are let in, counting each pass, and over how many steps.
    admissions: usize,
    ramp: usize,
}

impl Schedule {
    pub fn new(runs: &[Run], split: &Split, train: &Train) -> Result<Self> {
        let (grid, count) = (runs[0].case.settings.simulation.full_grid(), split.training.len());
        let snapshots = split.training.iter().map(|&run| runs[run].case.scale_factors.len()).max().unwrap_or(1);
        let run_bytes = snapshots * Snapshot::<f32>::bytes(grid);
        let fitting = (train.replay_mib << 20) / run_bytes;
        if fitting < count.min(2 * LEAST_WINDOW) && !runs[0].case.settings.store.keep_snapshots {
            let problem = "snapshots are not kept, and the replay buffer is too small to mix runs";
            let needed = (count.min(2 * LEAST_WINDOW) * run_bytes).div_ceil(1 << 20);
            return Err(Error::setting(
                "train.replay_mib",
                problem,
                format!("raise it to {needed} or more, or keep the snapshots"),
            ));
        }
        let (window, admissions, ramp) = if fitting >= count {
            (count, count, train.steps.div_ceil(5))
        } else {
            // Half of the buffer, since runs also arrive a little before their turn.
            let passes = (train.steps * train.batch / (count * snapshots * REUSE)).max(1);
            ((fitting / 2).max(LEAST_WINDOW).min(count), passes * count, train.steps)
        };
        Ok(Self { train: train.clone(), training: split.training.clone(), side: grid.n, window, admissions, ramp })
    }

    /// The runs that `step` draws from, counted from 0. `extra` later ones stand in where all the
    /// others stopped before their first snapshot.
    pub fn runs(&self, step: usize, extra: usize) -> impl Iterator<Item = usize> {
        let admitted = (self.admissions * (step + 1)).div_ceil(self.ramp).min(self.admissions);
        (admitted.saturating_sub(self.window)..admitted + extra).map(|turn| self.training[turn % self.training.len()])
    }

    /// The samples of `step`, from its [`Self::runs`] and how many snapshots each has; `None` if
    /// there are none.
    pub fn batch(&self, step: usize, runs: &[(usize, usize)]) -> Option<Vec<Draw>> {
        let runs = runs.iter().filter(|(_, snapshots)| *snapshots > 0).collect_vec();
        let draw = |sample: usize| {
            let mut random = random::keyed(&[SAMPLES, self.train.seed, step as u64, sample as u64]);
            let (run, snapshots) = *runs[random.random_range(0..runs.len())];
            let key = Key { run, snapshot: random.random_range(0..snapshots) };
            Draw { key, symmetry: Symmetry::draw(&mut random, self.side) }
        };
        (!runs.is_empty()).then(|| (0..self.train.batch).map(draw).collect())
    }

    /// Whether the validation loss is taken after `step`: ten times, and only once every run has
    /// been let in, since it must not wait for runs that training holds back.
    pub fn validates_after(&self, step: usize) -> bool {
        let done = step + 1;
        let all_admitted = self.admissions * done >= self.training.len() * self.ramp;
        all_admitted && (self.train.steps - done).is_multiple_of(self.train.steps.div_ceil(10))
    }
}
