//! The stage that replaces the solver when runs come from a dataset, which other processes may still be writing.

use std::path::Path;
use std::time::{Duration, Instant};

use tokio::sync::mpsc;
use tracing::Instrument;

use crate::dataset::{ClaimTarget, Dataset, RunOutcome};
use crate::error::{Error, Result};
use crate::model::TrainSettings;
use crate::pipeline::context::Context;
use crate::pipeline::job::Job;
use crate::pipeline::monitor::StageProgress;
use crate::pipeline::simulate::RunUpdate;
use crate::pipeline::stage_times::Activity;
use crate::pipeline::threads::on_disk;
use crate::simulation::RunList;
use crate::storage::Location;

const POLL: Duration = Duration::from_millis(200);

/// Returns the job of training on the dataset at `path`. It waits up to `train.wait_seconds` for its manifest.
pub(crate) fn job(context: &Context, path: &Path, train: &TrainSettings) -> Result<Job> {
    let wait_seconds = train.wait_seconds;
    let dataset = Dataset::new(Location::new(path));
    let began = Instant::now();
    if wait_seconds > 0.0 && dataset.try_manifest()?.is_none() {
        tracing::info!("waiting up to {wait_seconds} s for a dataset to appear in {}", dataset.root);
    }
    while dataset.try_manifest()?.is_none() && began.elapsed().as_secs_f64() < wait_seconds {
        context.monitor.check_not_stopping()?;
        std::thread::sleep(POLL);
    }
    let runs = dataset.manifest().map_err(|error| error.in_setting("train.dataset"))?.into_runs();
    if runs.is_empty() {
        return Err(Error::setting(
            "train.dataset",
            format!("{} holds no runs", dataset.root),
            "give the folder of a simulation",
        ));
    }
    let runs = match &train.runs {
        Some(sql) => chosen_runs(context, &dataset, &runs, sql).map_err(|error| error.in_setting("train.runs"))?,
        None => runs,
    };
    Job::of_stored_runs(context, dataset, runs)
}

/// The runs that `sql` chooses. It waits for any writers first, so that the choice does not depend on timing.
#[cfg(feature = "sql")]
fn chosen_runs(context: &Context, dataset: &Dataset, runs: &RunList, sql: &str) -> Result<RunList> {
    let mut has_waited = false;
    while dataset.root.is_writable() && dataset.has_writers() && dataset.outcomes(runs)?.iter().any(Option::is_none) {
        if !std::mem::replace(&mut has_waited, true) {
            tracing::info!("waiting for the runs in {} to end, since `train.runs` chooses among them", dataset.root);
        }
        context.monitor.check_not_stopping()?;
        std::thread::sleep(POLL);
    }
    crate::pipeline::copy::select_runs(dataset, runs, sql)
}

#[cfg(not(feature = "sql"))]
fn chosen_runs(_: &Context, _: &Dataset, _: &RunList, _: &str) -> Result<RunList> {
    Err(Error::input("this psistream was built without SQL", "build it with `--features sql`, or remove the setting"))
}

/// Waits for each run in turn to end, and tells the loader. Returns the runs' outcomes.
pub(crate) async fn announce_runs(
    context: &Context<'_>,
    job: &Job,
    wait_seconds: f64,
    to_loader: mpsc::Sender<RunUpdate>,
) -> Result<Vec<RunOutcome>> {
    let stage = context.monitor.add(
        StageProgress::new("dataset", "runs", job.outcomes.iter().flatten().count(), job.runs.len())
            .timed(Activity::Blocked, "write the dataset with more shards"),
    );
    let runs = &job.runs;
    let mut outcomes = Vec::new();
    for position in 0..runs.len() {
        let outcome = match job.outcomes[position] {
            Some(outcome) => outcome,
            None => {
                let waiting = stage.busy(wait_for_run(context, &job.dataset, runs, position, wait_seconds));
                waiting
                    .instrument(tracing::info_span!("follow", id = runs.key(position).id))
                    .await
                    .inspect(|_| stage.advance())?
            }
        };
        outcomes.push(outcome);
        let ended =
            RunUpdate::Ended { run: position, resolved_snapshots: outcome.resolved_snapshots(runs.case(position)) };
        // A failed send means that the loader has ended, and needs no more updates.
        let _ = context.monitor.unless_stopped(to_loader.send(ended)).await?;
    }
    stage.end();
    Ok(outcomes)
}

/// Waits for the run at `position` to end. It fails once no process has worked on that run or a later one for
/// `wait_seconds`.
async fn wait_for_run(
    context: &Context<'_>,
    dataset: &Dataset,
    runs: &RunList,
    position: usize,
    wait_seconds: f64,
) -> Result<RunOutcome> {
    let mut last_activity = Instant::now();
    loop {
        let poll = on_disk({
            let dataset = dataset.clone();
            let runs = runs.clone();
            move || {
                let outcome = dataset.outcome_if_undamaged(&runs.get(position))?;
                let is_active = outcome.is_none()
                    && runs.keys().skip(position).any(|key| dataset.is_claimed(ClaimTarget::Run(&key.id)));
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
                    runs.key(position).id,
                    dataset.root
                )));
            }
        }
        context.monitor.unless_stopped(tokio::time::sleep(POLL)).await?;
    }
}
