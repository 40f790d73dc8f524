//! Chooses the snapshots that each training step sees. The choice follows from the plan alone, so streaming, resuming
//! and training from disk give the same weights.

use itertools::Itertools;
use rand::RngExt;

use super::replay::SnapshotKey;
use crate::augment::Augmentation;
use crate::error::{Error, Result};
use crate::model::{Split, SplitPart, Task, TrainSettings};
use crate::random;
use crate::simulation::{Case, RunList, split_key};

/// The fewest runs that a batch is drawn from, once that many have been admitted.
const MIN_WINDOW: usize = 4;
/// The most runs that a batch is drawn from with a `train.reuse`.
const MAX_STREAM_WINDOW: usize = 32;
/// The runs beyond that window that the replay buffer then holds, which are those ahead of it and the validation runs.
const STREAM_SPARE_RUNS: usize = 64;
/// The number of samples drawn from one snapshot in one pass over a dataset that the replay buffer cannot hold.
const SAMPLES_PER_SNAPSHOT: usize = 32;
/// The first key of the random stream for samples, which sets it apart from the stream for initial weights.
const SAMPLES_STREAM: u64 = 1;

/// One sample of a batch.
#[derive(Clone, Copy)]
pub(crate) struct SampleChoice {
    pub key: SnapshotKey,
    pub augmentation: Augmentation,
    /// From 0 to 1: where in the range of scale factors the physics loss is taken or, for refine, where in the box the
    /// sample lies.
    pub position: f64,
}

/// Training runs are admitted one by one, and batches are drawn from a window of the latest. If the replay buffer holds
/// every run, all are admitted within a fifth of the steps. If not, the window slides round the dataset until training
/// ends. With a `train.reuse` it slides at the pace that this sets, and may end before the last run.
#[derive(Clone)]
pub(crate) struct SampleSchedule {
    train: TrainSettings,
    pub split: Split,
    /// The positions of the training runs that are admitted.
    pub training: Vec<usize>,
    /// The positions of the validation runs that are simulated by the time of the first validation, and of at least the
    /// first few.
    pub validation: Vec<usize>,
    side: usize,
    /// The number of latest runs that a batch is drawn from.
    window: usize,
    /// The number of times that a run is admitted, over all runs and all passes.
    admissions: usize,
    /// The number of steps over which the admissions are spread.
    pub admission_steps: usize,
    /// The most bytes that the replay buffer should hold.
    pub replay_bytes: usize,
    /// How many runs beyond the window the buffer has room for.
    pub spare_runs: usize,
    /// The steps of the model's ancestors, whose samples are not drawn again.
    pub inherited_steps: usize,
}

impl SampleSchedule {
    /// Checks that `runs` can be trained on with these settings, and plans the schedule.
    pub(crate) fn new(train: &TrainSettings, runs: &RunList) -> Result<Self> {
        runs.cases().flat_map(Case::corners).try_for_each(|case| train.check_case(&case, runs.case(0)))?;
        let split = Split::new(train);
        split.check(runs)?;
        let grid = runs.case(0).grid();
        let mut training = split.runs(SplitPart::Training, runs);
        let snapshots = runs.cases().map(|case| split.training_snapshots(case)).fold(1, usize::max);
        let needed = train.runs_needed(snapshots);
        training.truncate(needed.unwrap_or(usize::MAX));
        let count = training.len();
        let snapshots_per_run = snapshots + usize::from(train.task == Task::Evolution);
        let run_bytes = snapshots_per_run
            * runs.cases().flat_map(Case::corners).map(|case| train.replay_bytes(case.grid())).fold(0, usize::max);
        let runs_in_buffer = (train.replay_mib << 20).checked_div(run_bytes).unwrap_or(count);
        if runs_in_buffer < count.min(2 * MIN_WINDOW) && !runs.case(0).settings.store.keep_snapshots {
            let problem = "snapshots are not kept, and the replay buffer is too small to mix runs";
            let needed = (count.min(2 * MIN_WINDOW) * run_bytes).div_ceil(1 << 20);
            let fix = format!("raise it to {needed} or more, or keep the snapshots");
            return Err(Error::setting("train.replay_mib", problem, fix));
        }
        // The window takes half of the buffer, since runs also arrive a little before they are admitted.
        let sliding_window = (runs_in_buffer / 2).max(MIN_WINDOW).min(count);
        let (window, admissions, admission_steps) = if let Some(needed) = needed {
            // The last runs are in the window for only a few steps, so it is short beside the whole stream.
            ((needed / 4).clamp(MIN_WINDOW, MAX_STREAM_WINDOW).min(sliding_window), needed, train.steps)
        } else if runs_in_buffer >= count {
            (count, count, train.steps.div_ceil(5))
        } else {
            let passes = (train.steps * train.batch / (count * snapshots * SAMPLES_PER_SNAPSHOT)).max(1);
            (sliding_window, passes * count, train.steps)
        };
        let is_stream = needed.is_some_and(|needed| needed == count);
        let runs_held = if is_stream { runs_in_buffer.min(window + STREAM_SPARE_RUNS) } else { runs_in_buffer };
        let first_unadmitted_run = training
            .get((admissions * train.steps.div_ceil(5)).div_ceil(admission_steps))
            .copied()
            .unwrap_or(runs.len());
        let mut validation = split.runs(SplitPart::Validation, runs);
        validation.truncate(validation.partition_point(|&run| run < first_unadmitted_run).max(MIN_WINDOW));
        Ok(Self {
            train: train.clone(),
            split,
            training,
            validation,
            side: grid.side,
            window,
            admissions,
            admission_steps,
            replay_bytes: if runs_held < runs_in_buffer { runs_held * run_bytes } else { train.replay_mib << 20 },
            spare_runs: runs_held.saturating_sub(window),
            inherited_steps: 0,
        })
    }

    /// Whether runs leave the replay buffer, and are needed again later.
    pub(crate) fn rereads_runs(&self) -> bool {
        self.admissions > self.training.len() && self.window + self.spare_runs < self.training.len()
    }

    /// How many admissions there have been by `step`, counted from 0.
    pub(crate) fn admitted(&self, step: usize) -> usize {
        (self.admissions * (step + 1)).div_ceil(self.admission_steps).min(self.admissions)
    }

    /// Yields the runs that `step`, counted from 0, draws from, and then `extra` later runs. Those stand in where all
    /// the others stopped before their first snapshot.
    pub(crate) fn runs(&self, step: usize, extra: usize) -> impl Iterator<Item = usize> {
        let admitted = self.admitted(step);
        (admitted.saturating_sub(self.window)..admitted + extra)
            .map(|admission| self.training[admission % self.training.len()])
    }

    /// Draws the samples of `step`, given its [`Self::runs`] and the training `snapshots` of each. Returns `None` if
    /// they have no snapshots.
    pub(crate) fn batch<S: Iterator<Item = usize>>(
        &self,
        step: usize,
        runs: impl Iterator<Item = usize>,
        snapshots: impl Fn(usize) -> S,
    ) -> Option<Vec<SampleChoice>> {
        let runs = runs.filter(|&run| snapshots(run).next().is_some()).collect_vec();
        let step = self.inherited_steps + step;
        let draw = |sample: usize| {
            let mut random = random::keyed(&[SAMPLES_STREAM, self.train.seed, step as u64, sample as u64]);
            let run = runs[random.random_range(0..runs.len())];
            let snapshots = snapshots(run).collect_vec();
            let mut index = random.random_range(0..snapshots.len());
            if self.train.task == Task::Refine {
                // The last snapshots of a run have its halos, which are the hardest to learn.
                index = index.max(random.random_range(0..snapshots.len()));
            }
            let key = SnapshotKey { run, snapshot: snapshots[index] };
            let augmentation = Augmentation::draw(&mut random, self.side, self.train.augment, self.train.crop);
            SampleChoice { key, augmentation, position: random.random() }
        };
        (!runs.is_empty()).then(|| (0..self.train.batch).map(draw).collect())
    }

    /// Chooses at most `max_count` of the validation snapshots `keys`, spread evenly over their runs and scale factors.
    pub(crate) fn validation_set(&self, keys: &[SnapshotKey], max_count: usize) -> Vec<SampleChoice> {
        let count = keys.len().min(max_count);
        let choice = |sample: usize| {
            // An even stride could land on the same snapshot of every run.
            let position = (sample as f64 + split_key(sample as u64)) / count as f64;
            let key = keys[if count == keys.len() { sample } else { (position * keys.len() as f64) as usize }];
            SampleChoice { key, augmentation: Augmentation::none(self.train.crop), position }
        };
        (0..count).map(choice).collect()
    }

    /// Whether the validation losses are taken after `step`: at each tenth, from a fifth of the way on.
    pub(crate) fn validates_after(&self, step: usize) -> bool {
        let done = step + 1;
        let steps = self.train.steps;
        5 * done >= steps && (steps - done).is_multiple_of(steps.div_ceil(10))
    }
}
