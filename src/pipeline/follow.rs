//! Takes the place of the solver when runs come from a dataset, which others may still be writing.

use std::path::Path;
use std::time::{Duration, Instant};

use tokio::sync::mpsc;

use super::Delivery;
use super::context::{Context, on_disk};
use super::library::Library;
use crate::dataset::{Claim, Dataset, Outcome, Run};
use crate::error::{Error, Result};

const POLL: Duration = Duration::from_millis(200);

/// The dataset and its runs, once its first writer has listed them.
pub async fn open(context: &Context, path: &Path, wait_seconds: f64) -> Result<(Dataset, Vec<Run>)> {
    let dataset = Dataset::at(path);
    let began = Instant::now();
    if wait_seconds > 0.0 && dataset.try_manifest()?.is_none() {
        tracing::info!("waiting up to {wait_seconds} s for a dataset to appear in {}", path.display());
    }
    while dataset.try_manifest()?.is_none() && began.elapsed().as_secs_f64() < wait_seconds {
        context.unless_stopped(tokio::time::sleep(POLL)).await?;
    }
    let runs = dataset.manifest().map_err(|error| error.blaming("train.dataset"))?.runs();
    if runs.is_empty() {
        return Err(Error::setting(
            "train.dataset",
            format!("{} holds no runs", path.display()),
            "give the folder of a simulation",
        ));
    }
    Ok((dataset, runs))
}

/// Announces each run in turn, when it has ended.
pub async fn all(
    context: &Context,
    library: &Library<'_>,
    known: Vec<Option<Outcome>>,
    wait_seconds: f64,
    feed: mpsc::Sender<Delivery>,
) -> Result<Vec<Outcome>> {
    let stage = context.progress.add("dataset", "runs", known.iter().flatten().count(), known.len());
    let mut outcomes = Vec::new();
    for (index, known) in known.into_iter().enumerate() {
        let outcome = match known {
            Some(outcome) => outcome,
            None => wait(context, &library.dataset, &library.runs[index..], wait_seconds)
                .await
                .inspect(|_| stage.advance())?,
        };
        outcomes.push(outcome);
        // The feed may have ended, and then needs no telling.
        let ended = Delivery::Ended { run: index, snapshots: outcome.resolved_snapshots(&library.runs[index]) };
        let _ = context.unless_stopped(feed.send(ended)).await?;
    }
    Ok(outcomes)
}

/// Waits for the first of `runs` for as long as someone works on one of them.
async fn wait(context: &Context, dataset: &Dataset, runs: &[Run], wait_seconds: f64) -> Result<Outcome> {
    let mut last_sign = Instant::now();
    loop {
        let own = dataset.clone();
        let run = runs[0].clone();
        if let Some(outcome) = on_disk(move || own.settled(&run)).await? {
            return Ok(outcome);
        }
        if runs.iter().any(|run| Claim::is_held(dataset, &run.id)) {
            last_sign = Instant::now();
        } else if last_sign.elapsed().as_secs_f64() >= wait_seconds {
            return Err(Error::Failed(format!(
                "{} in {} is unfinished or damaged, and nothing has worked on the dataset for {wait_seconds} s\n  \
                 fix: finish it with the dataset's `run` command, which also drops unstarted runs that it no longer \
                 lists, or raise `train.wait_seconds`",
                runs[0].id,
                dataset.path.display()
            )));
        }
        context.unless_stopped(tokio::time::sleep(POLL)).await?;
    }
}
