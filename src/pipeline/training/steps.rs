//! The trainer's stage: an optimiser step for each batch of each model, and checkpoints.

use std::cell::Cell;
use std::time::{Duration, Instant};

use futures::future::join_all;
use tokio::sync::mpsc;
use tracing::{Instrument, info_span};

use super::PlannedModel;
use super::loader::{Batch, Feed, load_batches};
use super::snapshot_source::SnapshotSource;
use super::time_left::TimeLeft;
use crate::dataset::SnapshotReader;
use crate::error::{Error, Result};
use crate::field::Device;
use crate::model::{Architecture, ModelCard, ModelFolder, PhysicsLoss, TrainSettings};
use crate::pipeline::context::Context;
use crate::pipeline::monitor::StageProgress;
use crate::pipeline::simulate::RunUpdate;
use crate::pipeline::stage_times::Activity;
use crate::pipeline::threads::{Movable, compute};
use crate::simulation::RunList;
use crate::train::{Trainer, step_seconds};

/// The training table is saved this often, so that queries and reports show a live curve.
const HISTORY_INTERVAL: Duration = Duration::from_secs(2);
/// A long table is saved less often: at this many times what saving it takes.
const HISTORY_INTERVAL_PER_COST: u32 = 50;

/// Runs the loader and a trainer for each of the `models` that is not trained already.
pub(super) async fn train(
    context: &Context<'_>,
    models: &mut [PlannedModel],
    runs: &RunList,
    reader: &SnapshotReader,
    updates: mpsc::Receiver<RunUpdate>,
) -> Result<()> {
    let is_sweep = models.len() > 1;
    let mut unfinished = Vec::new();
    for model in models {
        let card = model.card.clone();
        let is_trained =
            Movable::new(model.folder.clone()).on_disk(move |folder| tidy_if_trained(folder, &card)).await?;
        // A model would only diverge again, and in a sweep it would do so at the cost of a simulation.
        if !(is_trained || is_sweep && model.card.diverged_at.is_some()) {
            unfinished.push(model);
        }
    }
    if unfinished.is_empty() {
        return Ok(());
    }
    let mut trainers = Vec::new();
    let mut source = SnapshotSource::new(context, runs, reader, &unfinished, updates);
    for model in &mut unfinished {
        trainers.push(start_trainer(context, model, &mut source).await?);
    }
    let done = trainers.iter().map(|trainer| trainer.steps_done()).sum();
    let total = unfinished.iter().map(|model| model.card.train.steps).sum();
    let advice = match context.plan.devices.trainer {
        Device::Cpu => "train on a GPU with `--device`",
        _ => "lower `train.channels`",
    };
    source.add_stage(done, total, unfinished.iter().any(|model| model.schedule.rereads_runs()));
    let stage = context.monitor.add(StageProgress::new("train", "steps", done, total).timed(Activity::Starved, advice));
    let stage =
        TrainStage { context, progress: &stage, is_sweep, seconds_left: &vec![Cell::new(0.0); unfinished.len()] };
    let mut feeds = Vec::new();
    let mut stepping = Vec::new();
    for (index, (model, trainer)) in unfinished.iter().zip(trainers).enumerate() {
        let (to_trainer, batches) = mpsc::channel(2);
        feeds.push(Feed::new(model, trainer.steps_done(), to_trainer));
        stepping.push(context.guard(stage.take_steps(index, model, trainer, batches)).instrument(info_span!("train")));
    }
    let loading = context.guard(load_batches(source, feeds)).instrument(info_span!("load"));
    let (loaded, trained) = tokio::join!(loading, join_all(stepping));
    stage.progress.end();
    loaded.and(trained.into_iter().collect()).ok_or(Error::Stopped)
}

/// Returns whether the model is trained. If so, it repairs what a crash or damage has left in its folder.
fn tidy_if_trained(folder: &ModelFolder, card: &ModelCard) -> Result<bool> {
    let is_trained = folder.is_trained(card);
    if is_trained {
        folder.remove_checkpoint()?;
        folder.tables(card).repair_history()?;
    }
    Ok(is_trained)
}

async fn start_trainer(
    context: &Context<'_>,
    model: &mut PlannedModel,
    source: &mut SnapshotSource<'_>,
) -> Result<Movable<Trainer>> {
    let mut folder = Movable::new(model.folder.clone());
    if model.card.train.network == Architecture::Paper && model.card.encoding.scaling.is_none() {
        let scaling = source.fit_scaling(&model.schedule.training).await?;
        model.card =
            folder.on_disk(move |folder| folder.update_card(|card| card.encoding.scaling = Some(scaling))).await?;
    }
    let device = context.plan.devices.trainer;
    let card = model.card.clone();
    let parent = model.parent.take();
    folder.compute(move |folder| Trainer::new(&card, folder.clone(), parent.as_ref(), device)).await.map(Movable::new)
}

/// How many times longer a step takes with the physics loss than without. It matters only if that loss starts late.
async fn physics_cost(card: &ModelCard, steps_done: usize) -> Result<f64> {
    let ModelCard { train, grid, .. } = card.clone();
    if !train.has_physics() || train.physics_start <= steps_done {
        return Ok(1.0);
    }
    let plain = TrainSettings { physics: PhysicsLoss::None, ..train.clone() };
    compute(move || Ok(step_seconds(&train, grid) / step_seconds(&plain, grid))).await
}

/// What the trainers of all the models share.
struct TrainStage<'a> {
    context: &'a Context<'a>,
    progress: &'a StageProgress,
    is_sweep: bool,
    /// Each model's estimate. They train side by side, so the stage ends with the last.
    seconds_left: &'a [Cell<f64>],
}

impl TrainStage<'_> {
    async fn take_steps(
        &self,
        index: usize,
        model: &PlannedModel,
        mut trainer: Movable<Trainer>,
        mut batches: mpsc::Receiver<Batch>,
    ) -> Result<()> {
        let Self { context, progress, .. } = *self;
        let train = &model.card.train;
        let physics_cost = physics_cost(&model.card, trainer.steps_done()).await?;
        let mut time_left = TimeLeft::new(train, model.schedule.admission_steps, physics_cost);
        let mut last_saved = Instant::now();
        let mut history_due = Instant::now() + HISTORY_INTERVAL / 2;
        let mut recent_loss = None;
        while let Ok(Some(batch)) = context.monitor.unless_stopped(batches.recv()).await {
            let step = move |trainer: &mut Trainer| {
                let row = trainer.step(&batch.samples)?;
                batch.validation.iter().for_each(|samples| trainer.validate(samples));
                Ok(row)
            };
            let row = match progress.busy(trainer.compute(step)).await {
                Err(error) => return self.leave_if_diverged(index, model, &trainer, error),
                Ok(row) => row,
            };
            if recent_loss.is_none() && index == 0 {
                tracing::info!("training has begun");
            }
            tracing::trace!(step = row.step, data_loss = row.data_loss, physics_loss = row.physics_loss, "took a step");
            let loss = recent_loss.insert(0.95 * recent_loss.unwrap_or(row.data_loss) + 0.05 * row.data_loss);
            let physics = row.physics_loss.map_or(String::new(), |loss| format!(", physics {loss:.2e}"));
            progress.set_note(match self.seconds_left.len() {
                1 => format!("loss {loss:.2e}{physics}"),
                models => format!("over {models} models"),
            });
            progress.advance();
            if let Some(seconds) = time_left.after_step(trainer.steps_done(), row.seconds) {
                self.seconds_left[index].set(seconds);
                progress.set_time_left(self.seconds_left.iter().map(Cell::get).fold(0.0, f64::max));
            }
            let now = Instant::now();
            if last_saved.elapsed().as_secs_f64() > context.plan.restart_seconds {
                progress.busy(trainer.on_disk(|trainer| trainer.checkpoint())).await?;
                last_saved = Instant::now();
            } else if now > history_due {
                progress.busy(trainer.on_disk(|trainer| trainer.show_history())).await?;
                history_due = now + HISTORY_INTERVAL.max(HISTORY_INTERVAL_PER_COST * now.elapsed());
            }
        }
        match trainer.steps_done() {
            0 => Err(Error::Stopped),
            done if done < train.steps => {
                trainer.on_disk(|trainer| trainer.checkpoint()).await.and(Err(Error::Stopped))
            }
            _ => {
                let saved = progress.busy(trainer.on_disk(|trainer| trainer.finish())).await;
                saved.or_else(|error| self.leave_if_diverged(index, model, &trainer, error))
            }
        }
    }

    /// Lets the other models of a sweep go on if this one's `error` is that it diverged. Any other error is returned.
    fn leave_if_diverged(
        &self,
        index: usize,
        model: &PlannedModel,
        trainer: &Movable<Trainer>,
        error: Error,
    ) -> Result<()> {
        let Some(trainer) = trainer.get().filter(|trainer| self.is_sweep && trainer.has_diverged()) else {
            return Err(error);
        };
        tracing::warn!(
            "one model of the sweep leaves it, since its training diverged after {} steps",
            trainer.steps_done()
        );
        self.progress.skip(model.card.train.steps - trainer.steps_done());
        self.seconds_left[index].set(0.0);
        Ok(())
    }
}
