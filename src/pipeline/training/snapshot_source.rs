//! Gives the loader what each sample is made from. It comes from the solver or the store, through the replay buffer.

use std::sync::Arc;

use itertools::Itertools;
use tokio::sync::mpsc;

use super::PlannedModel;
use crate::augment::{Crop, subsample};
use crate::dataset::SnapshotReader;
use crate::error::{Error, Result};
use crate::field::{Field, Grid, Snapshot};
use crate::model::{AnyNetwork, Extremes, RefineNetwork, Scaling, Split, SplitPart, Task, TrainSettings, cheap_run};
use crate::pipeline::context::Context;
use crate::pipeline::monitor::StageProgress;
use crate::pipeline::simulate::RunUpdate;
use crate::pipeline::stage_times::Activity;
use crate::pipeline::threads::{Movable, compute};
use crate::simulation::{Case, Run, RunList};
use crate::solver::smoothed_density;
use crate::train::{ReplayBuffer, ReplayKey, SampleChoice, SampleSource, SnapshotKey};

pub(super) struct SnapshotSource<'a> {
    pub context: &'a Context<'a>,
    runs: &'a RunList,
    reader: &'a SnapshotReader,
    /// The settings of the models that are fed.
    trainings: Vec<TrainSettings>,
    split: Split,
    updates: mpsc::Receiver<RunUpdate>,
    replay: ReplayBuffer,
    /// For each run that has ended, the number of its resolved snapshots.
    ended: Vec<Option<u32>>,
    /// How many of those are training runs.
    pub ended_training_runs: usize,
    pub stage: Arc<StageProgress>,
}

pub(super) fn no_training_snapshots() -> Error {
    let problem = "every training run became unresolved before its first snapshot";
    let fix = "unresolved snapshots are never trained on; use a finer grid or earlier snapshots; `psistream plan` says how far a grid holds";
    Error::setting("simulation.grid", problem, fix)
}

impl<'a> SnapshotSource<'a> {
    pub(super) fn new(
        context: &'a Context<'a>,
        runs: &'a RunList,
        reader: &'a SnapshotReader,
        models: &[&mut PlannedModel],
        updates: mpsc::Receiver<RunUpdate>,
    ) -> Self {
        let grid = runs.case(0).grid();
        let needs = models.iter().map(|model| (model.card.train.replay_side(grid), model.schedule.replay_bytes));
        Self {
            context,
            runs,
            reader,
            trainings: models.iter().map(|model| model.card.train.clone()).collect(),
            split: models[0].schedule.split.clone(),
            updates,
            // Models that need snapshots on the same grid share them.
            replay: ReplayBuffer::new(needs.into_grouping_map().max().into_values().sum()),
            ended: vec![None; runs.len()],
            ended_training_runs: 0,
            stage: StageProgress::new("load", "batches", 0, 0).into(),
        }
    }

    /// Shows the loader as a stage that has `done` of its `total` batches.
    pub(super) fn add_stage(&mut self, done: usize, total: usize, rereads_runs: bool) {
        let advice = match rereads_runs {
            true => "raise `train.replay_mib`, so that fewer snapshots are read or simulated again",
            false => "give it more cores with `--threads`",
        };
        let stage = StageProgress::new("load", "batches", done, total).unsteady().timed(Activity::Busy, advice);
        self.stage = self.context.monitor.add(stage);
    }

    /// The indices of the snapshots in `part` of a run, which has none until it has ended.
    pub(super) fn snapshots(&self, part: SplitPart, run: usize) -> impl Iterator<Item = usize> {
        self.split.snapshots(part, self.runs, run, self.ended[run].unwrap_or(0) as usize)
    }

    /// Fits the paper's scaling to the first and last training snapshots of the first of the `training` runs that has
    /// any.
    pub(super) async fn fit_scaling(&mut self, training: &[usize]) -> Result<Scaling> {
        for &run in training {
            self.wait_for(run).await?;
            let Some((first, last)) = self.snapshots(SplitPart::Training, run).minmax().into_option() else { continue };
            let is_evolution = self.trainings[0].task == Task::Evolution;
            let fit = move |reader: &SnapshotReader, run: &Run| {
                let start = is_evolution.then(|| Ok(Extremes::of(&reader.dataset.initial_wave(run)?)));
                let all = [first, last].into_iter().map(|index| extremes(reader, run, index)).chain(start);
                all.process_results(|all| Scaling::fit(all))
            };
            return self.with_reader(run, fit).await;
        }
        Err(no_training_snapshots())
    }

    /// Receives updates only until `run` has ended. Later updates wait in the channel, which holds the solver back.
    pub(super) async fn wait_for(&mut self, run: usize) -> Result<()> {
        while self.ended[run].is_none() {
            let update = self.stage.during(Activity::Starved, self.context.monitor.unless_stopped(self.updates.recv()));
            let update = update.await?.ok_or(Error::Stopped)?;
            self.receive(update).await?;
        }
        Ok(())
    }

    /// Waits for the next update, which is for ever once all the runs have ended.
    pub(super) async fn next_update(&mut self) -> RunUpdate {
        match self.updates.recv().await {
            Some(update) => update,
            None => std::future::pending().await,
        }
    }

    pub(super) async fn receive(&mut self, update: RunUpdate) -> Result<()> {
        let to_train_on = |run: usize, count| self.split.snapshots(SplitPart::Training, self.runs, run, count);
        match update {
            RunUpdate::Ended { run, resolved_snapshots } => {
                self.ended_training_runs += to_train_on(run, usize::MAX).take(1).count();
                self.ended[run] = Some(resolved_snapshots as u32);
            }
            RunUpdate::Snapshot { run, index, snapshot, _permit } => {
                if to_train_on(run, index + 1).contains(&index) {
                    self.add_truth(SnapshotKey { run, snapshot: index }, snapshot).await?;
                }
            }
        }
        Ok(())
    }

    /// What a sample for a model with the settings `train` is made from. It is for the physics loss too if
    /// `physics_range` gives that loss's scale factors.
    pub(super) async fn sample(
        &mut self,
        train: &TrainSettings,
        network: &AnyNetwork,
        SampleChoice { key, augmentation, position }: SampleChoice,
        physics_range: Option<[f64; 2]>,
    ) -> Result<SampleSource> {
        let case = self.runs.get(key.run).case;
        let side = train.replay_side(case.grid());
        let (truth, input) = match (network, augmentation.crop) {
            (AnyNetwork::Refine(network), _) => self.pair_of_cubes(train, network, key, side, position).await?,
            (_, Some(crop)) => (self.read_crop(key, crop).await?.keep(&Field::WAVE).into(), None),
            _ if train.task == Task::Evolution => {
                (self.truth(key, side).await?, Some(self.start(key.run, side).await?))
            }
            _ => (self.truth(key, side).await?, None),
        };
        Ok(SampleSource {
            truth,
            input,
            cosmology: case.cosmology(),
            augmentation,
            physics_a: physics_range.map(|[first, last]| first + position * (last - first)),
            noise_seed: position.to_bits(),
        })
    }

    /// Cuts the same place from the true density and from the cheap run, which has this `side`.
    async fn pair_of_cubes(
        &mut self,
        train: &TrainSettings,
        network: &Arc<RefineNetwork>,
        key: SnapshotKey,
        side: usize,
        position: f64,
    ) -> Result<(Arc<Snapshot>, Option<Arc<Snapshot>>)> {
        let cheap = self.cheap(key, side).await?;
        let network = network.clone();
        let choose = move || {
            let [in_cheap, in_truth] = network.crops(&cheap, position);
            Ok((in_cheap.of(&cheap), in_truth))
        };
        let (input, crop) = compute(choose).await?;
        let truth = if train.reads_crops() {
            self.read_crop(key, crop).await?
        } else {
            let whole = self.truth(key, side).await?;
            compute(move || Ok(crop.of(&whole))).await?
        };
        Ok((truth.into(), Some(input.into())))
    }

    async fn read_crop(&self, key: SnapshotKey, crop: Crop) -> Result<Snapshot> {
        self.with_reader(key.run, move |reader, run| {
            reader.dataset.read_crop(run, &reader.row(run, key.snapshot)?, crop)
        })
        .await
    }

    /// Returns what the replay buffer has under `key` and `side`. If it has nothing, it takes what `make` gives for the
    /// `run`.
    async fn replayed(
        &mut self,
        (key, side): (ReplayKey, usize),
        run: usize,
        make: impl FnOnce(&SnapshotReader, &Run) -> Result<Snapshot> + Send + 'static,
    ) -> Result<Arc<Snapshot>> {
        if let Some(cached) = self.replay.get(key, side) {
            return Ok(cached);
        }
        let made = self.with_reader(run, make).await?;
        Ok(self.replay.insert(key, made))
    }

    async fn start(&mut self, run: usize, side: usize) -> Result<Arc<Snapshot>> {
        let read = move |reader: &SnapshotReader, run: &Run| Ok(subsample(&reader.dataset.initial_wave(run)?, side));
        self.replayed((ReplayKey::Start(run), side), run, read).await
    }

    async fn cheap(&mut self, key: SnapshotKey, side: usize) -> Result<Arc<Snapshot>> {
        let simulate = move |reader: &SnapshotReader, run: &Run| {
            Ok(cheap_run(reader, run, side, run.case.times[key.snapshot])?.snapshot)
        };
        self.replayed((ReplayKey::Cheap(key), side), key.run, simulate).await
    }

    /// Returns a snapshot from the replay buffer, after reading it into the buffer if it is not there.
    async fn truth(&mut self, key: SnapshotKey, side: usize) -> Result<Arc<Snapshot>> {
        if let Some(cached) = self.replay.get(ReplayKey::Truth(key), side) {
            return Ok(cached);
        }
        let mut indices = vec![key.snapshot];
        if !self.runs.case(key.run).settings.store.keep_snapshots {
            // The run must be simulated again, so the other snapshots that it passes are kept too.
            let parts = [SplitPart::Training, SplitPart::Validation];
            indices = parts.map(|part| self.snapshots(part, key.run)).into_iter().kmerge().collect();
        }
        let to_read = indices.clone();
        let mut snapshots =
            Movable::new(self.with_reader(key.run, |reader, run| reader.snapshots(run, to_read)).await?);
        let mut wanted = None;
        for index in indices {
            let stored = snapshots.compute(|snapshots| snapshots.next().expect("there is one for each index")).await?;
            let mut kept = self.add_truth(SnapshotKey { snapshot: index, ..key }, stored).await?.into_iter();
            wanted = wanted.or(kept.find(|kept| index == key.snapshot && kept.grid.side == side));
        }
        Ok(wanted.expect("it was among those that were read"))
    }

    /// Reduces a stored snapshot to each grid that a model needs it on, and puts those into the replay buffer.
    async fn add_truth(&mut self, key: SnapshotKey, stored: Snapshot) -> Result<Vec<Arc<Snapshot>>> {
        let case = self.runs.get(key.run).case;
        let task = self.trainings[0].task;
        let sides = self.replay_sides(case.grid());
        let reduce = move || {
            let copies = std::iter::repeat_n(stored, sides.len());
            Ok(copies.zip(sides).map(|(stored, side)| reduced(stored, &case, task, side)).collect_vec())
        };
        Ok(compute(reduce).await?.into_iter().map(|kept| self.replay.insert(ReplayKey::Truth(key), kept)).collect())
    }

    fn replay_sides(&self, grid: Grid) -> Vec<usize> {
        self.trainings
            .iter()
            .filter(|train| !train.reads_crops())
            .map(|train| train.replay_side(grid))
            .unique()
            .collect()
    }

    /// Does `work` with the reader and one run, on the rayon pool.
    async fn with_reader<T: Send + 'static>(
        &self,
        run: usize,
        work: impl FnOnce(&SnapshotReader, &Run) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let reader = self.reader.clone();
        let run = self.runs.get(run);
        self.context.monitor.unless_stopped(compute(move || work(&reader, &run))).await?
    }
}

/// The density of a `stored` snapshot, smoothed to a grid of this `side`; or its ψ and V, sampled there.
fn reduced(stored: Snapshot, case: &Case, task: Task, side: usize) -> Snapshot {
    if task == Task::Refine {
        return smoothed_density(stored, side);
    }
    let wave = case.wave_for_networks(stored);
    if side == wave.grid.side { wave } else { subsample(&wave, side) }
}

/// A snapshot's extreme values. They come from the catalog if it has them, so that training on crops reads no whole
/// snapshot.
fn extremes(reader: &SnapshotReader, run: &Run, index: usize) -> Result<Extremes> {
    let row = reader.row(run, index)?;
    match row.min_potential.zip(row.max_potential) {
        Some(potential) => Ok(Extremes { max_density: row.max_density, potential: potential.into() }),
        None => Ok(Extremes::of(&run.case.wave_for_networks(reader.snapshot(run, index)?))),
    }
}
