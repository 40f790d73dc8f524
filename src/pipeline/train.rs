//! The trainer and evaluation stages.

use std::sync::Arc;
use std::time::Instant;

use tokio::sync::mpsc;

use super::Delivery;
use super::context::{Context, Lent, compute, on_disk};
use super::feed::{Batch, Feed};
use super::library::Library;
use crate::catalog::EvaluationRow;
use crate::dataset::Outcome;
use crate::error::{Error, Result};
use crate::learn::{Evaluator, ModelFolder, Schedule, Split, Train, Trainer};

/// Trains the model unless that is done.
pub async fn learn(
    context: &Context,
    train: &Train,
    library: &Library<'_>,
    (split, schedule): (&Split, &Schedule),
    model: &ModelFolder,
    inbox: mpsc::Receiver<Delivery>,
) -> Result<()> {
    if model.is_trained()? {
        return Ok(());
    }
    let (settings, folder) = (train.clone(), model.clone());
    let trainer = compute(move || Trainer::new(&settings, folder)).await?;
    let (batches, queue) = mpsc::channel(2);
    let feed = Feed::new(context, train, library, split, inbox).run(schedule, trainer.steps_done(), batches);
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
    let (mut saved, mut recent_loss) = (Instant::now(), None);
    while let Ok(Some(batch)) = context.unless_stopped(batches.recv()).await {
        let step = move |trainer: &mut Trainer| {
            let loss = trainer.step(&batch.examples)?;
            batch.validation.map_or(Ok(()), |examples| trainer.validate(&examples)).map(|()| loss)
        };
        let loss = trainer.compute(step).await?;
        if recent_loss.is_none() {
            tracing::info!("training has begun");
        }
        let recent_loss = recent_loss.insert(0.95 * recent_loss.unwrap_or(loss) + 0.05 * loss);
        stage.set_note(format!("error {:.2} of the prior's", (0.5 * *recent_loss).exp()));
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

/// Scores every held-out snapshot, unless that is done.
pub async fn evaluate(
    context: &Context,
    train: &Train,
    library: &Library<'_>,
    split: &Split,
    outcomes: &[Outcome],
    model: &ModelFolder,
) -> Result<Vec<EvaluationRow>> {
    let mut rows = model.scores()?;
    let total = split.held_out.iter().map(|&run| outcomes[run].snapshots).sum();
    if !rows.is_empty() || total == 0 {
        return Ok(rows);
    }
    let stage = context.progress.add("evaluate", "snapshots", 0, total);
    let evaluator = Arc::new(Evaluator::load(train, model)?);
    for &run in &split.held_out {
        let score = async |snapshot, fine: Arc<_>| {
            let (evaluator, run) = (evaluator.clone(), library.runs[run].clone());
            rows.extend(compute(move || evaluator.score(&run, snapshot, &fine)).await?);
            stage.advance();
            Ok(())
        };
        library.each(run, 0..outcomes[run].snapshots, score).await?;
    }
    let model = model.clone();
    on_disk(move || model.save(&rows).map(|()| rows)).await
}
