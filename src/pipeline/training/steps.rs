//! The trainer's stage: an optimiser step for each batch, and checkpoints.

use std::time::Instant;

use tokio::sync::mpsc;
use tracing::{Instrument, info_span};

use super::loader::{Batch, BatchLoader};
use crate::error::{Error, Result};
use crate::model::{Architecture, ModelCard, ModelFolder};
use crate::pipeline::context::Context;
use crate::pipeline::monitor::StageProgress;
use crate::pipeline::threads::Movable;
use crate::train::Trainer;

/// Runs the loader and the trainer together, unless the model is trained already.
pub(crate) async fn train(
    context: &Context<'_>,
    folder: &ModelFolder,
    mut card: ModelCard,
    mut loader: BatchLoader<'_>,
) -> Result<()> {
    let mut folder = Movable::new(folder.clone());
    let card_copy = card.clone();
    if folder.on_disk(move |folder| tidy_if_trained(folder, &card_copy)).await? {
        return Ok(());
    }
    if card.train.network == Architecture::Paper && card.scaling.is_none() {
        let scaling = loader.fit_scaling().await?;
        card = folder.on_disk(move |folder| folder.update_card(|card| card.scaling = Some(scaling))).await?;
    }
    let device = context.plan.devices.trainer;
    let card_copy = card.clone();
    let trainer = folder.compute(move |folder| Trainer::new(&card_copy, folder.clone(), device)).await?;
    let (to_trainer, batches) = mpsc::channel(2);
    let loading = loader.run(&card, trainer.steps_done(), to_trainer);
    let stepping = take_steps(context, card.train.steps, Movable::new(trainer), batches);
    let (loaded, trained) = tokio::join!(
        context.guard(loading).instrument(info_span!("load")),
        context.guard(stepping).instrument(info_span!("train")),
    );
    loaded.and(trained).ok_or(Error::Stopped)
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

async fn take_steps(
    context: &Context<'_>,
    steps: usize,
    mut trainer: Movable<Trainer>,
    mut batches: mpsc::Receiver<Batch>,
) -> Result<()> {
    let stage = context.monitor.add(StageProgress::new("train", "steps", trainer.steps_done(), steps));
    let mut last_saved = Instant::now();
    let mut recent_loss = None;
    while let Ok(Some(batch)) = context.monitor.unless_stopped(batches.recv()).await {
        let step = move |trainer: &mut Trainer| {
            let row = trainer.step(&batch.samples)?;
            batch.validation.iter().for_each(|samples| trainer.validate(samples));
            Ok(row)
        };
        let row = trainer.compute(step).await?;
        if recent_loss.is_none() {
            tracing::info!("training has begun");
        }
        tracing::trace!(step = row.step, data_loss = row.data_loss, physics_loss = row.physics_loss, "took a step");
        let loss = recent_loss.insert(0.95 * recent_loss.unwrap_or(row.data_loss) + 0.05 * row.data_loss);
        let physics = row.physics_loss.map_or(String::new(), |loss| format!(", physics {loss:.2e}"));
        stage.set_note(format!("loss {loss:.2e}{physics}"));
        stage.advance();
        if last_saved.elapsed().as_secs_f64() > context.plan.restart_seconds {
            trainer.on_disk(|trainer| trainer.checkpoint()).await?;
            last_saved = Instant::now();
        }
    }
    match trainer.steps_done() {
        0 => Err(Error::Stopped),
        done if done < steps => trainer.on_disk(|trainer| trainer.checkpoint()).await.and(Err(Error::Stopped)),
        _ => trainer.on_disk(|trainer| trainer.finish()).await,
    }
}
