//! The loader stage, which builds each step's batch from snapshots that arrive from the solver or are read from the
//! store.

use std::sync::Arc;

use itertools::Itertools;
use rayon::prelude::*;
use tokio::sync::mpsc;

use crate::augment::{Crop, subsample};
use crate::dataset::SnapshotReader;
use crate::error::{Error, Result};
use crate::field::{Field, Snapshot};
use crate::model::{
    AnyNetwork, Extremes, ModelCard, RefineNetwork, Scaling, SplitPart, Task, TrainSettings, cheap_run,
};
use crate::pipeline::context::Context;
use crate::pipeline::simulate::RunUpdate;
use crate::pipeline::threads::{Movable, compute};
use crate::simulation::{Case, Run};
use crate::solver::smoothed_density;
use crate::train::{
    ReplayBuffer, ReplayKey, Sample, SampleBuilder, SampleChoice, SampleSchedule, SampleSource, SnapshotKey,
};

/// The samples of one optimiser step, and the validation set if validation follows that step.
pub(crate) struct Batch {
    pub samples: Vec<Sample>,
    pub validation: Option<Arc<[Sample]>>,
}

#[derive(Clone)]
struct EndedRun {
    resolved_snapshots: usize,
    training_snapshots: Vec<usize>,
}

pub(crate) struct BatchLoader<'a> {
    context: &'a Context<'a>,
    train: &'a TrainSettings,
    runs: &'a [Run],
    reader: &'a SnapshotReader,
    schedule: &'a SampleSchedule,
    updates: mpsc::Receiver<RunUpdate>,
    replay: ReplayBuffer,
    ended: Vec<Option<EndedRun>>,
}

fn no_training_snapshots() -> Error {
    let problem = "every training run became unresolved before its first snapshot";
    let fix = "unresolved snapshots are never trained on; use a finer grid or earlier snapshots; `psistream plan` says how far a grid holds";
    Error::setting("simulation.grid", problem, fix)
}

impl<'a> BatchLoader<'a> {
    pub(crate) fn new(
        context: &'a Context<'a>,
        train: &'a TrainSettings,
        runs: &'a [Run],
        reader: &'a SnapshotReader,
        schedule: &'a SampleSchedule,
        updates: mpsc::Receiver<RunUpdate>,
    ) -> Self {
        let replay = ReplayBuffer::new(train.replay_mib << 20);
        Self { context, train, runs, reader, schedule, updates, replay, ended: vec![None; runs.len()] }
    }

    /// Fits the paper's scaling to the first and last training snapshots of the first training run that has any.
    pub(crate) async fn fit_scaling(&mut self) -> Result<Scaling> {
        for &run in &self.schedule.training {
            let ends = self.wait_for(run).await?.training_snapshots.iter().copied().minmax().into_option();
            let Some((first, last)) = ends else { continue };
            let is_evolution = self.train.task == Task::Evolution;
            let fit = move |reader: &SnapshotReader, run: &Run| {
                let start = is_evolution.then(|| Ok(Extremes::of(&reader.dataset.initial_wave(run)?)));
                let all = [first, last].into_iter().map(|index| extremes(reader, run, index)).chain(start);
                all.process_results(|all| Scaling::fit(all))
            };
            return self.with_reader(run, fit).await;
        }
        Err(no_training_snapshots())
    }

    /// Sends the batch of each step from `first_step` on.
    pub(crate) async fn run(
        mut self,
        card: &ModelCard,
        first_step: usize,
        to_trainer: mpsc::Sender<Batch>,
    ) -> Result<()> {
        let builder = SampleBuilder::new(self.train, card.network(), card.grid);
        let physics_range = |has_physics: bool| has_physics.then_some(card.scale_factors);
        let mut validation_set = None;
        for step in first_step..self.train.steps {
            let choices = self.training_choices(step).await?;
            let samples =
                self.samples(&builder, &choices, physics_range(self.train.physics_weight_at(step) > 0.0)).await?;
            let validates = self.schedule.validates_after(step);
            if validates && validation_set.is_none() {
                let choices = self.validation_choices(builder.validation_size()).await?;
                let samples = self.samples(&builder, &choices, physics_range(self.train.has_physics())).await?;
                validation_set = Some(Arc::<[_]>::from(samples));
            }
            let validation = validation_set.clone().filter(|set| validates && !set.is_empty());
            let sent = self.context.monitor.unless_stopped(to_trainer.send(Batch { samples, validation })).await?;
            sent.map_err(|_| Error::Stopped)?;
        }
        Ok(())
    }

    /// Receives updates only until `run` has ended. Later updates wait in the channel, which holds the solver back.
    async fn wait_for(&mut self, run: usize) -> Result<&EndedRun> {
        while self.ended[run].is_none() {
            let to_train_on = |run: usize, snapshot_count| {
                self.schedule.split.snapshots(SplitPart::Training, &self.runs[run], snapshot_count)
            };
            match self.context.monitor.unless_stopped(self.updates.recv()).await?.ok_or(Error::Stopped)? {
                RunUpdate::Ended { run, resolved_snapshots } => {
                    let training_snapshots = to_train_on(run, resolved_snapshots).collect();
                    self.ended[run] = Some(EndedRun { resolved_snapshots, training_snapshots });
                }
                RunUpdate::Snapshot { run, index, snapshot, _permit } => {
                    if !self.train.reads_crops() && to_train_on(run, index + 1).contains(&index) {
                        self.add_truth(SnapshotKey { run, snapshot: index }, snapshot).await?;
                    }
                }
            }
        }
        Ok(self.ended[run].as_ref().expect("the loop has ended"))
    }

    async fn training_choices(&mut self, step: usize) -> Result<Vec<SampleChoice>> {
        for extra in 0..self.schedule.training.len() {
            for run in self.schedule.runs(step, extra) {
                self.wait_for(run).await?;
            }
            let window = self
                .schedule
                .runs(step, extra)
                .filter_map(|run| Some((run, &self.ended[run].as_ref()?.training_snapshots[..])));
            if let Some(choices) = self.schedule.batch(step, &window.collect_vec()) {
                return Ok(choices);
            }
        }
        Err(no_training_snapshots())
    }

    async fn validation_choices(&mut self, max_samples: usize) -> Result<Vec<SampleChoice>> {
        let mut keys = Vec::new();
        for &run in &self.schedule.validation {
            let resolved_snapshots = self.wait_for(run).await?.resolved_snapshots;
            let snapshots = self.schedule.split.snapshots(SplitPart::Validation, &self.runs[run], resolved_snapshots);
            keys.extend(snapshots.map(|snapshot| SnapshotKey { run, snapshot }));
        }
        Ok(self.schedule.validation_set(&keys, max_samples))
    }

    /// Builds the chosen samples. They also have inputs for the physics loss if `physics_range` gives its scale
    /// factors.
    async fn samples(
        &mut self,
        builder: &SampleBuilder,
        choices: &[SampleChoice],
        physics_range: Option<[f64; 2]>,
    ) -> Result<Vec<Sample>> {
        let mut samples = Vec::new();
        // Samples are built a few at a time, so that a large batch does not hold snapshots beyond the replay buffer's
        // bound.
        for choices in choices.chunks(rayon::current_num_threads().max(4)) {
            let mut sources = Vec::new();
            for &choice in choices {
                sources.push(self.source(&builder.network, choice, physics_range).await?);
            }
            let builder = builder.clone();
            samples.extend(
                compute(move || Ok(sources.par_iter().map(|source| builder.build(source)).collect::<Vec<_>>())).await?,
            );
        }
        Ok(samples)
    }

    async fn source(
        &mut self,
        network: &AnyNetwork,
        SampleChoice { key, augmentation, position }: SampleChoice,
        physics_range: Option<[f64; 2]>,
    ) -> Result<SampleSource> {
        let (truth, input) = match (network, augmentation.crop) {
            (AnyNetwork::Refine(network), _) => self.pair_of_cubes(network, key, position).await?,
            (_, Some(crop)) => (self.read_crop(key, crop).await?.keep(&Field::WAVE).into(), None),
            _ if self.train.task == Task::Evolution => (self.truth(key).await?, Some(self.start(key.run).await?)),
            _ => (self.truth(key).await?, None),
        };
        Ok(SampleSource {
            truth,
            input,
            cosmology: self.runs[key.run].case.settings.cosmology,
            augmentation,
            physics_a: physics_range.map(|[first, last]| first + position * (last - first)),
            noise_seed: position.to_bits(),
        })
    }

    /// Cuts the same place from the true density and from the cheap run.
    async fn pair_of_cubes(
        &mut self,
        network: &Arc<RefineNetwork>,
        key: SnapshotKey,
        position: f64,
    ) -> Result<(Arc<Snapshot>, Option<Arc<Snapshot>>)> {
        let cheap = self.cheap(key).await?;
        let network = network.clone();
        let choose = move || {
            let [in_cheap, in_truth] = network.crops(&cheap, position);
            Ok((in_cheap.of(&cheap), in_truth))
        };
        let (input, crop) = compute(choose).await?;
        let truth = if self.train.reads_crops() {
            self.read_crop(key, crop).await?
        } else {
            let whole = self.truth(key).await?;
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

    /// Returns what the replay buffer has under `key`. If it has nothing, it takes what `make` gives for the `run`.
    async fn replayed(
        &mut self,
        key: ReplayKey,
        run: usize,
        make: impl FnOnce(&SnapshotReader, &Run) -> Result<Snapshot> + Send + 'static,
    ) -> Result<Arc<Snapshot>> {
        if let Some(cached) = self.replay.get(key) {
            return Ok(cached);
        }
        let made = self.with_reader(run, make).await?;
        Ok(self.replay.insert(key, made))
    }

    async fn start(&mut self, run: usize) -> Result<Arc<Snapshot>> {
        let side = self.replay_side(run);
        let read = move |reader: &SnapshotReader, run: &Run| Ok(subsample(&reader.dataset.initial_wave(run)?, side));
        self.replayed(ReplayKey::Start(run), run, read).await
    }

    async fn cheap(&mut self, key: SnapshotKey) -> Result<Arc<Snapshot>> {
        let side = self.replay_side(key.run);
        let simulate = move |reader: &SnapshotReader, run: &Run| {
            Ok(cheap_run(reader, run, side, run.case.times[key.snapshot])?.snapshot)
        };
        self.replayed(ReplayKey::Cheap(key), key.run, simulate).await
    }

    /// Returns a snapshot from the replay buffer, after reading it into the buffer if it is not there.
    async fn truth(&mut self, key: SnapshotKey) -> Result<Arc<Snapshot>> {
        if let Some(cached) = self.replay.get(ReplayKey::Truth(key)) {
            return Ok(cached);
        }
        let mut indices = vec![key.snapshot];
        let run = &self.runs[key.run];
        if !run.case.settings.store.keep_snapshots {
            // The run must be simulated again, so the other snapshots that it passes are kept too.
            let resolved = self.wait_for(key.run).await?.resolved_snapshots;
            let parts = [SplitPart::Training, SplitPart::Validation];
            indices =
                parts.map(|part| self.schedule.split.snapshots(part, run, resolved)).into_iter().kmerge().collect();
        }
        let to_read = indices.clone();
        let mut snapshots =
            Movable::new(self.with_reader(key.run, |reader, run| reader.snapshots(run, to_read)).await?);
        let mut wanted = None;
        for index in indices {
            let stored = snapshots.compute(|snapshots| snapshots.next().expect("there is one for each index")).await?;
            let kept = self.add_truth(SnapshotKey { snapshot: index, ..key }, stored).await?;
            wanted = wanted.or((index == key.snapshot).then_some(kept));
        }
        Ok(wanted.expect("it was among those that were read"))
    }

    /// Reduces a stored snapshot to what training uses, puts that into the replay buffer, and returns it.
    async fn add_truth(&mut self, key: SnapshotKey, stored: Snapshot) -> Result<Arc<Snapshot>> {
        let case = self.runs[key.run].case.clone();
        let task = self.train.task;
        let side = self.replay_side(key.run);
        let kept = compute(move || Ok(reduced(stored, &case, task, side))).await?;
        Ok(self.replay.insert(ReplayKey::Truth(key), kept))
    }

    fn replay_side(&self, run: usize) -> usize {
        self.train.replay_side(self.runs[run].case.grid())
    }

    /// Does `work` with the reader and one run, on the rayon pool.
    async fn with_reader<T: Send + 'static>(
        &self,
        run: usize,
        work: impl FnOnce(&SnapshotReader, &Run) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let reader = self.reader.clone();
        let run = self.runs[run].clone();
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
