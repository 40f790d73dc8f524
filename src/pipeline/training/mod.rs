//! Runs a pipeline with `[train]`: its runs are simulated or read from a dataset, loaded into batches, trained on and
//! scored. The models of a sweep are trained side by side, from one loader.

mod evaluation;
mod follow;
mod loader;
mod snapshot_source;
mod steps;
mod sweep;
mod time_left;

use itertools::{Itertools, izip};
use tokio::sync::mpsc;

use super::context::Context;
use super::job::Job;
use super::simulate;
use super::summary::Summary;
use super::threads::{block_on, on_pool};
use crate::dataset::{ClaimTarget, Dataset, RunOutcome, SnapshotReader};
use crate::error::{Error, Result};
use crate::evaluate::{MeanScores, save_model_tables};
use crate::model::{InputRange, ModelCard, ModelFolder, ParentModel, Task, TrainSettings, cheap_run};
use crate::simulation::RunList;
use crate::storage::Claim;
use crate::train::SampleSchedule;
use evaluation::Evaluator;
pub use evaluation::{EvaluateOptions, Evaluation, Timing};

/// Fewer runs than this are not worth a warning that most of them go unused.
const MANY_RUNS: usize = 200;

/// One of the pipeline's models.
struct PlannedModel {
    folder: ModelFolder,
    card: ModelCard,
    schedule: SampleSchedule,
    /// The model that `train.start_from` names.
    parent: Option<ParentModel>,
}

/// `train` is the first model's settings, and has the source of runs that all share.
pub(crate) fn run(context: &Context, train: &TrainSettings) -> Result<Summary> {
    let job = match &train.dataset {
        Some(path) => follow::job(context, path, train)?,
        None => Job::of_planned_runs(context, None)?,
    };
    let plan_model = |train| plan_model(context, train, &job.runs);
    let (cards, schedules, parents): (Vec<_>, Vec<_>, Vec<_>) =
        context.plan.trainings.iter().map(plan_model).process_results(|planned| planned.multiunzip())?;
    let job = job.create_folder(context)?;
    let _claim = claim_model(&context.output)?;
    let opened = ModelFolder::open_all(&context.output, cards, &job.runs)?;
    let mut models = izip!(opened, schedules, parents)
        .map(|((folder, card), schedule, parent)| PlannedModel { folder, card, schedule, parent })
        .collect_vec();
    save_model_tables(&context.output)?;
    let finished = finish_models(context, train, &job, &mut models);
    // A model that was stopped, or has diverged, is listed too.
    let saved = save_model_tables(&context.output);
    finished.and_then(|summary| saved.map(|()| summary))
}

/// Checks that `runs` can be trained on with the settings `train`. Nothing is written.
fn plan_model(
    context: &Context,
    train: &TrainSettings,
    runs: &RunList,
) -> Result<(ModelCard, SampleSchedule, Option<ParentModel>)> {
    let mut schedule = SampleSchedule::new(train, runs)?;
    let parent = train.start_from.as_ref().map(|path| ParentModel::find(path, &context.plan.trainings)).transpose()?;
    let mut card = ModelCard::new(train, runs, context.output.root.path());
    if let Some(parent) = &parent {
        if card.encoding.conditions.names().any(|name| !parent.card.encoding.conditions.names().contains(&name)) {
            tracing::warn!(
                "the model of `train.start_from` lacks an input for some sampled setting, and so will this one"
            );
        }
        card = card.starting_from(&parent.card, runs)?;
    }
    schedule.inherited_steps = card.inherited_steps();
    if train.reuse.is_none() && schedule.training.len() > (train.steps * train.batch).max(MANY_RUNS) {
        tracing::warn!(
            "training waits for all {} of its runs, and draws fewer samples than that; it takes only the runs that it \
             needs with `train.reuse`, or with `seeds = {{ from = 0 }}`",
            schedule.training.len()
        );
    }
    Ok((card, schedule, parent))
}

/// Makes or follows the runs, and trains, completes and scores the `models`.
fn finish_models(
    context: &Context,
    train: &TrainSettings,
    job: &Job,
    models: &mut Vec<PlannedModel>,
) -> Result<Summary> {
    let devices = context.plan.devices;
    let reader =
        SnapshotReader { dataset: job.dataset.clone(), device: devices.solver, stop: context.monitor.stop.clone() };
    let outcomes = block_on(context.disk_threads(), async || {
        let (to_loader, updates) = mpsc::channel(1);
        let runs = async {
            match train.dataset {
                Some(_) => follow::announce_runs(context, job, train.wait_seconds, to_loader).await,
                None => simulate::finish_runs(context, job, Some(to_loader)).await,
            }
        };
        let training = steps::train(context, models, &job.runs, &reader, updates);
        let (outcomes, trained) = tokio::join!(biased; context.guard(runs), context.guard(training));
        context.result(trained.and(outcomes))
    })?;

    for model in models.iter_mut() {
        model.complete_card(&reader, &job.runs, &outcomes)?;
    }
    let evaluator = Evaluator { reader, runs: &job.runs, outcomes: &outcomes, monitor: &context.monitor };
    let trained = models.iter().filter(|model| model.is_trained());
    evaluator.score_held_out_runs(trained.map(|model| (&model.folder, &model.card)), devices.trainer)?;
    let sweep = if models.len() > 1 { sweep::rank(models, &evaluator, devices.trainer)? } else { Vec::new() };

    let PlannedModel { folder, card, .. } = &models[0];
    let tables = folder.tables(card);
    if !job.output_has_runs {
        tables.copy_dataset_rows(&job.dataset, &job.runs)?;
    }
    let scores = MeanScores::new(card, &job.runs, &outcomes, &tables.held_out_scores()?);
    Ok(Summary { model: Some((folder.weights().path().into(), scores)), sweep, ..job.finish(context, &outcomes)? })
}

impl PlannedModel {
    fn is_trained(&self) -> bool {
        self.folder.is_trained(&self.card)
    }

    /// Records what the model was trained on, which is known only once the runs have ended.
    fn complete_card(&mut self, reader: &SnapshotReader, runs: &RunList, outcomes: &[RunOutcome]) -> Result<()> {
        let input_range = match self.card.input_range {
            None if self.card.train.task == Task::Refine => Some(on_pool(|| self.input_range(reader, runs, outcomes))?),
            recorded => recorded,
        };
        self.card = self.folder.update_card(|card| {
            card.record_training_range(runs, &self.schedule.training, outcomes);
            card.input_range = input_range;
        })?;
        Ok(())
    }

    /// The range of the cheap runs that were trained on. Each run's last snapshot has its extremes.
    fn input_range(&self, reader: &SnapshotReader, runs: &RunList, outcomes: &[RunOutcome]) -> Result<InputRange> {
        /// The range is one that a share of the runs cover, and this many runs tell it well enough.
        const MAX_RUNS: usize = 256;
        let of_run = |&position: &usize| {
            let run = runs.get(position);
            let &a = run.case.times[..outcomes[position].resolved_snapshots(&run.case)].last()?;
            let cheap = cheap_run(reader, &run, self.card.train.cheap_side(run.case.grid()), a);
            Some(cheap.map(|cheap| InputRange::of(&cheap.snapshot, &run.case.settings.cosmology)))
        };
        let ranges: Vec<_> = self.schedule.training.iter().filter_map(of_run).take(MAX_RUNS).try_collect()?;
        Ok(InputRange::shared_by(&ranges))
    }
}

/// `psistream evaluate`: scores the model in `folder`.
pub(crate) fn evaluate(folder: &ModelFolder, options: &EvaluateOptions) -> Result<Evaluation> {
    let saves = folder.is_in_output() && folder.output.root.is_writable();
    let _claim = saves.then(|| claim_model(&folder.output)).transpose()?;
    if saves {
        folder.migrate()?;
    }
    let evaluation = evaluation::score_dataset(folder, options, saves)?;
    if saves {
        save_model_tables(&folder.output)?;
    }
    Ok(evaluation)
}

fn claim_model(output: &Dataset) -> Result<Box<dyn Claim>> {
    let busy = || Error::Failed(format!("another process is training or evaluating in {}", output.root));
    output.try_claim(ClaimTarget::Model)?.ok_or_else(busy)
}
