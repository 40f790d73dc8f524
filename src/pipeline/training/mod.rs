//! Runs a pipeline with `[train]`: its runs are simulated or read from a dataset, loaded into batches, trained on and
//! scored.

mod evaluation;
mod follow;
mod loader;
mod steps;

use tokio::sync::mpsc;

use super::context::Context;
use super::job::Job;
use super::simulate;
use super::summary::Summary;
use super::threads::{block_on, on_pool};
use crate::dataset::{ClaimTarget, Dataset, RunOutcome, SnapshotReader};
use crate::error::{Error, Result};
use crate::model::{InputRange, Model, ModelFolder, Task, TrainSettings, cheap_run};
use crate::simulation::Run;
use crate::storage::Claim;
use crate::train::SampleSchedule;
use evaluation::Evaluator;
pub use evaluation::{EvaluateOptions, Evaluation, Timing};
use loader::BatchLoader;

pub(crate) fn run(context: &Context, train: &TrainSettings) -> Result<Summary> {
    let job = match &train.dataset {
        Some(path) => follow::job(context, path, train.wait_seconds)?,
        None => Job::of_planned_runs(context, None)?,
    };
    let schedule = SampleSchedule::new(train, &job.runs)?;
    let job = job.create_folder(context)?;
    let _claim = claim_model(&context.output)?;
    let (folder, card) = ModelFolder::open(&context.output, train, &job.runs)?;
    let devices = context.plan.devices;
    let reader =
        SnapshotReader { dataset: job.dataset.clone(), device: devices.solver, stop: context.monitor.stop.clone() };

    let outcomes = block_on(async || {
        let (to_loader, updates) = mpsc::channel(1);
        let runs = async {
            match train.dataset {
                Some(_) => follow::announce_runs(context, &job, train.wait_seconds, to_loader).await,
                None => simulate::finish_runs(context, &job, Some(to_loader)).await,
            }
        };
        let loader = BatchLoader::new(context, train, &job.runs, &reader, &schedule, updates);
        let (outcomes, trained) =
            tokio::join!(context.guard(runs), context.guard(steps::train(context, &folder, card.clone(), loader)));
        context.result(trained.and(outcomes))
    })?;

    let input_range = match card.input_range {
        None if train.task == Task::Refine => {
            Some(on_pool(|| input_range(train, &schedule, &reader, &job.runs, &outcomes))?)
        }
        recorded => recorded,
    };
    let card = folder.update_card(|card| {
        card.record_training_range(&job.runs, &outcomes);
        card.input_range = input_range;
    })?;
    if !job.output_has_runs {
        folder.tables(&card).copy_dataset_rows(&job.dataset, &job.runs)?;
    }
    let model = on_pool(|| Model::load(&folder, devices.trainer))?;
    let evaluator =
        Evaluator { model: &model, reader, runs: &job.runs, outcomes: &outcomes, monitor: &context.monitor };
    let scores = evaluator.score_held_out_runs(&folder.tables(&card))?;
    let summary = Summary::new(&job.runs, &outcomes, &job.dataset, Some(train));
    Ok(Summary { halos: job.finish_halos(context)?, model: Some((folder.weights().path().into(), scores)), ..summary })
}

/// The range of the cheap runs that were trained on. Each run's last snapshot has its extremes.
fn input_range(
    train: &TrainSettings,
    schedule: &SampleSchedule,
    reader: &SnapshotReader,
    runs: &[Run],
    outcomes: &[RunOutcome],
) -> Result<InputRange> {
    let of_run = |&position: &usize| {
        let run = &runs[position];
        let &a = run.case.times[..outcomes[position].resolved_snapshots(run)].last()?;
        let cheap = cheap_run(reader, run, train.cheap_side(run.case.grid()), a);
        Some(cheap.map(|cheap| InputRange::of(&cheap.snapshot, &run.case.settings.cosmology)))
    };
    Ok(InputRange::shared_by(&schedule.training.iter().filter_map(of_run).collect::<Result<Vec<_>>>()?))
}

/// `psistream evaluate`: scores the model in `folder`.
pub(crate) fn evaluate(folder: &ModelFolder, options: &EvaluateOptions) -> Result<Evaluation> {
    let saves = folder.exists() && folder.is_current() && folder.output.root.is_writable();
    let _claim = saves.then(|| claim_model(&folder.output)).transpose()?;
    if saves {
        folder.migrate()?;
    }
    evaluation::score_dataset(folder, options, saves)
}

fn claim_model(output: &Dataset) -> Result<Box<dyn Claim>> {
    let busy = || Error::Failed(format!("another process is training or evaluating in {}", output.root));
    output.try_claim(ClaimTarget::Model)?.ok_or_else(busy)
}
