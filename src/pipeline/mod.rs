//! The stages of `psistream run`, and the bounded channels between them.
//!
//! ```text
//! solver ─▶ store ─▶ feed (replay, augment, downsample) ─▶ trainer ─▶ evaluation
//!             ▲ a stored dataset is followed into the same channel
//! ```
//!
//! The stages are futures that only wait. Computation goes to the rayon pool, and file writes to
//! tokio's blocking threads. A stage that fails records its cause and asks the others to stop.

mod advice;
mod context;
mod evaluate;
mod feed;
mod folder;
mod follow;
mod library;
mod pace;
mod progress;
mod simulate;
mod summary;
mod train;

use std::path::Path;
use std::sync::Arc;

use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use crate::config::{self, Plan};
use crate::dataset::{Additions, Claim, Dataset, Manifest, Outcome, SPECTRUM_REVISION};
use crate::error::{Error, Result};
use crate::learn::{ModelFolder, Schedule, Train};
pub use advice::{Advice, Rerun};
use context::Context;
pub use evaluate::{Evaluated, Race, evaluate};
pub use folder::{report, table_files, verify};
use library::Library;
pub use progress::{Progress, Stage};
pub use summary::{Presence, Summary};

/// This process's share of the runs: every `count`-th, from the `index`-th.
#[derive(Clone, Copy, Debug)]
pub struct Shard {
    pub index: usize,
    pub count: usize,
}

/// Does what `plan` describes, and goes on from whatever `output` already holds.
pub async fn run(
    plan: Plan,
    output: &Path,
    shard: Option<Shard>,
    progress: Progress,
    stop: CancellationToken,
) -> Result<Summary> {
    let context = Context::new(plan, Dataset::at(output), progress, stop);
    stages(&context, shard).await.map_err(|error| context.plan.locate(error))
}

async fn stages(context: &Context, shard: Option<Shard>) -> Result<Summary> {
    let plan = &context.plan;
    let output = &context.output;
    if shard.is_some() && plan.train.is_some() {
        let fix = "simulate in shards without [train], and train from that folder with `train.dataset`";
        return Err(Error::input("--shard divides simulations, and this pipeline trains", fix));
    }
    let Shard { index, count } = shard.unwrap_or(Shard { index: 0, count: 1 });
    // As the folder has them, since their cases may be older than the plan.
    let own_runs = |held: &Manifest| held.runs_of(&plan.manifest).into_iter().skip(index).step_by(count).collect();
    let (dataset, mut runs) = match plan.train.as_ref().and_then(|train| Some((train, train.dataset.as_ref()?))) {
        Some((train, path)) => follow::open(context, path, train.wait_seconds).await?,
        None => (output.clone(), Vec::new()),
    };
    // Everything that can refuse the job comes before the first write.
    let held = output.extended(&plan.manifest)?;
    let simulates = !plan.runs.is_empty();
    if simulates {
        runs = own_runs(&held);
    }
    let schedule = plan.train.as_ref().map(|train| Schedule::new(train, &runs)).transpose()?;
    let outcomes = dataset.survey(&runs)?;
    config::check_fits(plan, &runs, &outcomes, output)?;
    // Training beside its own dataset must leave that dataset's record alone.
    let has_cases = !held.cases.is_empty();
    if has_cases && crate::paths::relative(&dataset.path, &output.path) != Path::new(".") {
        let problem =
            format!("{} has runs of its own, which this model's scores would be joined to", output.path.display());
        return Err(Error::input(problem, "give a new folder with `--out`, or the dataset's own; nothing was changed"));
    }
    let record = (simulates || !has_cases).then(|| plan.record(&output.path)).transpose()?;
    let additions = Additions { manifest: &plan.manifest, inputs: &plan.inputs, record: record.as_deref() };
    let held = output.adopt(&additions, &|| context.is_stopping())?;
    if simulates {
        runs = own_runs(&held);
        if runs.iter().any(|run| run.case.spectrum_revision < SPECTRUM_REVISION) {
            tracing::warn!(
                "an earlier version read this folder's table in another way, and all its runs start from that \
                 spectrum, which is in initial/; a new --out takes the table as it is read today"
            );
        }
    }

    let (Some(train), Some(schedule)) = (&plan.train, schedule) else {
        let outcomes = context.guard(simulate::all(context, &runs, outcomes, None)).await;
        return Ok(Summary::new(&runs, &context.verdict(outcomes)?, output, None));
    };
    let _claim = claim_model(output)?;
    let (model, card) = ModelFolder::open(output, train, &runs)?;
    let library = Library { stop: context.stop.clone(), device: plan.devices.solver, dataset, runs: &runs };
    let (deliveries, inbox) = mpsc::channel(1);
    let (outcomes, trained) = tokio::join!(
        context.guard(supply(context, train, &library, outcomes, deliveries)),
        context.guard(train::learn(context, train, &library, &schedule, (&model, card), inbox)),
    );
    let (outcomes, ()) = context.verdict(outcomes.zip(trained))?;
    let card = model.update_card(|card| card.record_reach(&runs, &outcomes))?;
    if !has_cases {
        model.tables(&card).borrow_rows(&library.dataset, &runs)?;
    }
    let marks = evaluate::finish(&model, plan.devices.trainer, &library, &outcomes, &context.progress).await?;
    let summary = Summary::new(&runs, &outcomes, &library.dataset, Some(train));
    Ok(Summary { model: Some((model.weights(), marks)), ..summary })
}

fn claim_model(output: &Dataset) -> Result<Claim> {
    let busy = || Error::Failed(format!("another process is training or evaluating in {}", output.path.display()));
    Claim::take(output, "_model")?.ok_or_else(busy)
}

async fn supply(
    context: &Context,
    train: &Train,
    library: &Library<'_>,
    outcomes: Vec<Option<Outcome>>,
    to: mpsc::Sender<Delivery>,
) -> Result<Vec<Outcome>> {
    match train.dataset {
        Some(_) => follow::all(context, library, outcomes, train.wait_seconds, to).await,
        None => simulate::all(context, library.runs, outcomes, Some(to)).await,
    }
}

/// What the feed is told of a run, by its position in the list.
enum Delivery {
    /// The permit keeps the snapshot's bytes counted until the replay buffer has it.
    Snapshot(crate::learn::Key, Arc<crate::field::Snapshot<f32>>, tokio::sync::OwnedSemaphorePermit),
    Ended {
        run: usize,
        /// How many of its snapshots are resolved.
        snapshots: usize,
    },
}
