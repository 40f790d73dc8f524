//! The trainer's stage.

use std::time::Instant;

use tokio::sync::mpsc;

use super::Delivery;
use super::context::{Context, Lent, compute};
use super::feed::{Batch, Feed};
use super::library::Library;
use crate::error::{Error, Result};
use crate::learn::{Architecture, Card, ModelFolder, Schedule, Train, Trainer};

/// Trains the model unless that is done.
pub async fn learn(
    context: &Context,
    train: &Train,
    library: &Library<'_>,
    schedule: &Schedule,
    (model, mut card): (&ModelFolder, Card),
    inbox: mpsc::Receiver<Delivery>,
) -> Result<()> {
    if model.is_trained(&card) {
        model.remove_checkpoint()?;
        return model.tables(&card).mend_history();
    }
    let mut feed = Feed::new(context, train, library, schedule, inbox);
    if train.network == Architecture::Paper && card.scaling.is_none() {
        let scaling = feed.scaling().await?;
        card = model.update_card(|card| card.scaling = Some(scaling))?;
    }
    let own = card.clone();
    let folder = model.clone();
    let device = context.plan.devices.trainer;
    let trainer = compute(move || Trainer::new(&own, folder, device)).await?;
    let (batches, queue) = mpsc::channel(2);
    let feed = feed.run(&card, trainer.steps_done(), batches);
    let (fed, trained) =
        tokio::join!(context.guard(feed), context.guard(steps(context, train, Lent::new(trainer), queue)));
    fed.and(trained).ok_or(Error::Stopped)
}

async fn steps(
    context: &Context,
    train: &Train,
    mut trainer: Lent<Trainer>,
    mut batches: mpsc::Receiver<Batch>,
) -> Result<()> {
    let stage = context.progress.add("train", "steps", trainer.steps_done(), train.steps);
    let mut saved = Instant::now();
    let mut recent_loss = None;
    while let Ok(Some(batch)) = context.unless_stopped(batches.recv()).await {
        let step = move |trainer: &mut Trainer| {
            let row = trainer.step(&batch.samples)?;
            batch.validation.iter().for_each(|samples| trainer.validate(samples));
            Ok(row)
        };
        let row = trainer.compute(step).await?;
        if recent_loss.is_none() {
            tracing::info!("training has begun");
        }
        let loss = recent_loss.insert(0.95 * recent_loss.unwrap_or(row.data_loss) + 0.05 * row.data_loss);
        let physics = row.physics_loss.map_or(String::new(), |loss| format!(", physics {loss:.2e}"));
        stage.set_note(format!("loss {loss:.2e}{physics}"));
        stage.advance();
        if saved.elapsed().as_secs_f64() > context.plan.restart_seconds {
            trainer.on_disk(|trainer| trainer.checkpoint()).await?;
            saved = Instant::now();
        }
    }
    match trainer.steps_done() {
        0 => Err(Error::Stopped),
        done if done < train.steps => trainer.on_disk(|trainer| trainer.checkpoint()).await.and(Err(Error::Stopped)),
        _ => trainer.on_disk(|trainer| trainer.finish()).await,
    }
}
