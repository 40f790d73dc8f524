//! The stage that replaces the solver when runs come from a dataset, which other processes may still be writing.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::mpsc;
use tracing::Instrument;

use crate::dataset::{ClaimTarget, Dataset, RunOutcome};
use crate::error::{Error, Result};
use crate::pipeline::context::Context;
use crate::pipeline::job::Job;
use crate::pipeline::monitor::StageProgress;
use crate::pipeline::simulate::RunUpdate;
use crate::pipeline::threads::on_disk;
use crate::simulation::Run;
use crate::storage::Location;

const POLL: Duration = Duration::from_millis(200);

/// Returns the job of training on the dataset at `path`. It waits up to `wait_seconds` for the dataset's manifest.
pub(crate) fn job(context: &Context, path: &Path, wait_seconds: f64) -> Result<Job> {
    let dataset = Dataset::new(Location::new(path));
    let began = Instant::now();
    if wait_seconds > 0.0 && dataset.try_manifest()?.is_none() {
        tracing::info!("waiting up to {wait_seconds} s for a dataset to appear in {}", dataset.root);
    }
    while dataset.try_manifest()?.is_none() && began.elapsed().as_secs_f64() < wait_seconds {
        context.monitor.check_not_stopping()?;
        std::thread::sleep(POLL);
    }
    let runs = dataset.manifest().map_err(|error| error.in_setting("train.dataset"))?.runs();
    if runs.is_empty() {
        return Err(Error::setting(
            "train.dataset",
            format!("{} holds no runs", dataset.root),
            "give the folder of a simulation",
        ));
    }
    Job::of_stored_runs(context, dataset, runs)
}

/// Waits for each run in turn to end, and tells the loader. Returns the runs' outcomes.
pub(crate) async fn announce_runs(
    context: &Context<'_>,
    job: &Job,
    wait_seconds: f64,
    to_loader: mpsc::Sender<RunUpdate>,
) -> Result<Vec<RunOutcome>> {
    let stage = context.monitor.add(StageProgress::new(
        "dataset",
        "runs",
        job.outcomes.iter().flatten().count(),
        job.runs.len(),
    ));
    let runs: Arc<[Run]> = job.runs.as_slice().into();
    let mut outcomes = Vec::new();
    for (position, run) in job.runs.iter().enumerate() {
        let outcome = match job.outcomes[position] {
            Some(outcome) => outcome,
            None => {
                let waiting = wait_for_run(context, &job.dataset, &runs, position, wait_seconds);
                waiting.instrument(tracing::info_span!("follow", id = run.id)).await.inspect(|_| stage.advance())?
            }
        };
        outcomes.push(outcome);
        let ended = RunUpdate::Ended { run: position, resolved_snapshots: outcome.resolved_snapshots(run) };
        // A failed send means that the loader has ended, and needs no more updates.
        let _ = context.monitor.unless_stopped(to_loader.send(ended)).await?;
    }
    Ok(outcomes)
}

/// Waits for the run at `position` to end. It fails once no process has worked on that run or a later one for
/// `wait_seconds`.
async fn wait_for_run(
    context: &Context<'_>,
    dataset: &Dataset,
    runs: &Arc<[Run]>,
    position: usize,
    wait_seconds: f64,
) -> Result<RunOutcome> {
    let mut last_activity = Instant::now();
    loop {
        let poll = on_disk({
            let dataset = dataset.clone();
            let runs = runs.clone();
            move || {
                let outcome = dataset.outcome_if_undamaged(&runs[position])?;
                let is_active = outcome.is_none()
                    && runs[position..].iter().any(|run| dataset.is_claimed(ClaimTarget::Run(&run.id)));
                Ok((outcome, is_active))
            }
        });
        match poll.await? {
            (Some(outcome), _) => return Ok(outcome),
            (None, true) => last_activity = Instant::now(),
            (None, false) if last_activity.elapsed().as_secs_f64() < wait_seconds => {}
            (None, false) => {
                return Err(Error::Failed(format!(
                    "{} in {} is unfinished or damaged, and nothing has worked on the dataset for {wait_seconds} s\n  \
                     fix: finish it with the dataset's `run` command, which also drops unstarted runs that it no longer \
                     lists, or raise `train.wait_seconds`",
                    runs[position].id, dataset.root
                )));
            }
        }
        context.monitor.unless_stopped(tokio::time::sleep(POLL)).await?;
    }
}
