//! The loader stage, which builds each step's batch for each model.

use std::sync::Arc;

use itertools::Either;
use rayon::prelude::*;
use tokio::sync::mpsc::error::SendError;
use tokio::sync::mpsc::{self, Permit};

use super::PlannedModel;
use super::snapshot_source::{SnapshotSource, no_training_snapshots};
use crate::error::Result;
use crate::model::{ModelCard, SplitPart};
use crate::pipeline::stage_times::Activity;
use crate::pipeline::threads::compute;
use crate::train::{Sample, SampleBuilder, SampleChoice, SampleSchedule, SnapshotKey};

/// The samples of one optimiser step, and the validation set if validation follows that step.
pub(crate) struct Batch {
    pub samples: Vec<Sample>,
    pub validation: Option<Arc<[Sample]>>,
}

/// The loader's side of one model's trainer.
pub(super) struct Feed<'a> {
    card: &'a ModelCard,
    schedule: &'a SampleSchedule,
    builder: SampleBuilder,
    /// The step that the next batch is for.
    step: usize,
    validation_set: Option<Arc<[Sample]>>,
    to_trainer: mpsc::Sender<Batch>,
}

/// Sends each of the `feeds` the batches of its remaining steps.
pub(super) async fn load_batches(mut source: SnapshotSource<'_>, mut feeds: Vec<Feed<'_>>) -> Result<()> {
    // The model that is least far through the runs goes first, so that all use a run while it is in memory.
    let order = |feed: &Feed| (feed.schedule.admitted(feed.step), (feed.step << 32) / feed.card.train.steps);
    loop {
        feeds.retain(|feed| {
            let steps_left = feed.card.train.steps - feed.step;
            if feed.to_trainer.is_closed() {
                source.stage.skip(steps_left);
            }
            steps_left > 0 && !feed.to_trainer.is_closed()
        });
        let Some(feed) = feeds.iter_mut().min_by_key(|feed| order(feed)) else { break };
        feed.send_batch(&mut source).await?;
    }
    source.stage.end();
    Ok(())
}

impl<'a> Feed<'a> {
    pub(super) fn new(model: &'a PlannedModel, first_step: usize, to_trainer: mpsc::Sender<Batch>) -> Self {
        let PlannedModel { card, schedule, .. } = model;
        let builder = SampleBuilder::new(&card.train, card.network(), card.grid);
        Self { card, schedule, builder, step: first_step, validation_set: None, to_trainer }
    }

    async fn send_batch(&mut self, source: &mut SnapshotSource<'_>) -> Result<()> {
        let train = &self.card.train;
        let choices = self.training_choices(source).await?;
        let samples = self.samples(source, &choices, train.physics_weight_at(self.step) > 0.0).await?;
        let validates = self.schedule.validates_after(self.step);
        if validates && self.validation_set.is_none() {
            let choices = self.validation_choices(source).await?;
            self.validation_set = Some(self.samples(source, &choices, train.has_physics()).await?.into());
        }
        let validation = self.validation_set.clone().filter(|set| validates && !set.is_empty());
        // It fails if the trainer has ended, and needs no more batches.
        if let Ok(room) = self.wait_for_trainer(source).await? {
            room.send(Batch { samples, validation });
        }
        self.step += 1;
        source.stage.advance();
        Ok(())
    }

    /// Waits until the trainer has room for a batch. Meanwhile it lets the solver get a few runs ahead, since the two
    /// would otherwise take turns.
    async fn wait_for_trainer(
        &self,
        source: &mut SnapshotSource<'_>,
    ) -> Result<Result<Permit<'_, Batch>, SendError<()>>> {
        let lead = (self.schedule.spare_runs / 2).min(2 * rayon::current_num_threads());
        let stage = source.stage.clone();
        let monitor = &source.context.monitor;
        loop {
            let has_room = source.ended_training_runs < self.schedule.admitted(self.step) + lead;
            let next = async {
                tokio::select! {
                    biased;
                    room = self.to_trainer.reserve() => Either::Left(room),
                    update = source.next_update(), if has_room => Either::Right(update),
                }
            };
            match stage.during(Activity::Blocked, monitor.unless_stopped(next)).await? {
                Either::Left(room) => return Ok(room),
                Either::Right(update) => source.receive(update).await?,
            }
        }
    }

    async fn training_choices(&self, source: &mut SnapshotSource<'_>) -> Result<Vec<SampleChoice>> {
        let Self { schedule, step, .. } = *self;
        for extra in 0..schedule.training.len() {
            for run in schedule.runs(step, extra) {
                source.wait_for(run).await?;
            }
            let snapshots = |run| source.snapshots(SplitPart::Training, run);
            if let Some(choices) = schedule.batch(step, schedule.runs(step, extra), snapshots) {
                return Ok(choices);
            }
        }
        Err(no_training_snapshots())
    }

    async fn validation_choices(&self, source: &mut SnapshotSource<'_>) -> Result<Vec<SampleChoice>> {
        let mut keys = Vec::new();
        for &run in &self.schedule.validation {
            source.wait_for(run).await?;
            keys.extend(source.snapshots(SplitPart::Validation, run).map(|snapshot| SnapshotKey { run, snapshot }));
        }
        Ok(self.schedule.validation_set(&keys, self.builder.validation_size()))
    }

    /// Builds the chosen samples, with inputs for the physics loss too if `has_physics`.
    async fn samples(
        &self,
        source: &mut SnapshotSource<'_>,
        choices: &[SampleChoice],
        has_physics: bool,
    ) -> Result<Vec<Sample>> {
        let physics_range = has_physics.then_some(self.card.scale_factors);
        let mut samples = Vec::new();
        // Samples are built a few at a time, so that a large batch does not hold snapshots beyond the replay buffer's
        // bound.
        for choices in choices.chunks(rayon::current_num_threads().max(4)) {
            let mut sources = Vec::new();
            for &choice in choices {
                sources.push(source.sample(&self.card.train, &self.builder.network, choice, physics_range).await?);
            }
            let builder = self.builder.clone();
            let build = move || Ok(sources.par_iter().map(|source| builder.build(source)).collect::<Vec<_>>());
            samples.extend(compute(build).await?);
        }
        Ok(samples)
    }
}
