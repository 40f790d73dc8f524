//! Scores a model on every snapshot that it has not seen, at the end of a pipeline or by itself.

use std::path::PathBuf;
use std::sync::Arc;

use itertools::Itertools;

use crate::catalog::EvaluationRow;
use crate::dataset::{Dataset, RunOutcome, SnapshotReader};
use crate::error::{Error, Result};
use crate::evaluate::{HeldOutRuns, HeldOutWave, MeanScores, ScoredSnapshot, held_out_runs, score_refined};
use crate::field::Devices;
use crate::model::{EvaluationRows, Model, ModelFolder, ModelTables, Split, SplitPart, Task};
use crate::pipeline::monitor::{Monitor, StageProgress};
use crate::pipeline::threads::on_pool;
use crate::simulation::{Case, Run, seconds_to_reach};
use crate::storage::Location;

/// What to score a model on.
#[derive(Clone, Debug, Default)]
pub struct EvaluateOptions {
    /// A dataset in place of the model's own. Its scores are named after its folder, and kept apart.
    pub dataset: Option<PathBuf>,
    /// Allows a scale factor, box, grid or cosmology outside the training set.
    pub extrapolate: bool,
    /// Where the model runs, and where runs are simulated again.
    pub devices: Devices,
    /// Shows the progress, and stops the call.
    pub monitor: Monitor,
}

/// What scoring a model found.
#[derive(Clone, Debug)]
pub struct Evaluation {
    /// The mean errors of the model and the baselines.
    pub mean_scores: MeanScores,
    /// The model's speed beside the solver's.
    pub timing: Option<Timing>,
    /// Whether the scores were saved. They are not for a read-only folder, or for an earlier model, whose tables are
    /// not in the catalog.
    pub is_saved: bool,
}

/// The seconds that the model and the solver take to make one snapshot.
#[derive(Clone, Debug)]
pub struct Timing {
    /// The snapshot's run.
    pub run_id: String,
    /// Its scale factor.
    pub a: f64,
    /// The model's seconds.
    pub model: f64,
    /// The solver's seconds, starting from the seed. It is `None` if the initial conditions cannot be made here.
    pub solver: Option<f64>,
}

/// Scores the model in `folder` on the dataset that `options` name. If `saves` is true, the scores are saved in
/// `folder`.
pub(crate) fn score_dataset(folder: &ModelFolder, options: &EvaluateOptions, saves: bool) -> Result<Evaluation> {
    let &EvaluateOptions { extrapolate, devices, ref monitor, .. } = options;
    let model = Model::load(folder, devices.trainer)?;
    let (dataset, runs, name) = runs_to_score(&model, folder, options)?;
    let outcomes = dataset.finished_outcomes(&runs)?;
    // The model's own held-out cases were planned as a test of extrapolation, so they are always allowed.
    let extrapolate = extrapolate || name.is_empty();
    for case in runs.iter().map(|run| &run.case).unique_by(|case| &case.name) {
        check_case(&model, case, extrapolate)?;
        case.check_device(devices.solver)?;
    }
    let mut held_out = held_out_runs(&model.card, &runs, &outcomes);
    if !extrapolate {
        keep_trained_times(&mut held_out, &model, &runs);
    }
    if snapshot_count(&held_out) == 0 {
        let problem = format!("{} has no resolved snapshot to score that the model has not seen", dataset.root);
        return Err(Error::input(problem, "give `--dataset` with other seeds, at the model's scale factors"));
    }
    let reader = SnapshotReader { dataset, device: devices.solver, stop: monitor.stop.clone() };
    let evaluator = Evaluator { model: &model, reader, runs: &runs, outcomes: &outcomes, monitor };
    let rows = evaluator.score(&held_out, &name)?;
    if saves {
        folder.tables(&model.card).save_evaluation(&name, &rows)?;
    }
    let timing = evaluator.time_against_solver(&rows.scores)?;
    Ok(Evaluation {
        mean_scores: MeanScores::new(&model.card, &runs, &outcomes, &rows.scores),
        timing,
        is_saved: saves,
    })
}

/// The dataset, its runs to score, and its name in the tables, which is empty for the model's own runs.
fn runs_to_score(
    model: &Model,
    folder: &ModelFolder,
    options: &EvaluateOptions,
) -> Result<(Dataset, Vec<Run>, String)> {
    let output = &folder.output.root;
    let dataset = Dataset::new(options.dataset.as_ref().map_or_else(|| model.card.dataset(output), Location::new));
    if options.dataset.is_none() && !dataset.has_manifest() {
        let problem = format!("the model's dataset is not at {}", dataset.root);
        return Err(Error::input(problem, "give its folder, or another, with `--dataset`"));
    }
    let all = dataset.manifest()?.runs();
    let model_runs = model.card.select_model_runs(&all);
    if let Some(runs) = model_runs.filter(|runs| options.dataset.is_none() || runs.len() == all.len()) {
        return Ok((dataset, runs, String::new()));
    }
    let name = crate::paths::relative(dataset.root.path(), output.path()).display().to_string();
    Ok((dataset, all, name))
}

fn check_case(model: &Model, case: &Case, extrapolate: bool) -> Result<()> {
    let train = &model.card.train;
    let refusal = |error| match error {
        Error::Setting { problem, fix, .. } => {
            Error::input(format!("that dataset cannot be scored on: {problem}"), fix)
        }
        other => other,
    };
    train.check_is_truth(case).map_err(refusal)?;
    if train.task == Task::Refine {
        model.card.settings_for(case.grid()).check_holds_refined(case.grid()).map_err(refusal)?;
        model.check_fits_device(model.refined_grid(case).side)?;
        return if extrapolate { Ok(()) } else { model.check_refines(case) };
    }
    train.check_grid(case.grid().side)?;
    model.check_fits_device(case.grid().side)?;
    if extrapolate { Ok(()) } else { model.check_within_training_range(case.grid(), &case.cosmology(), case.start()) }
}

/// Drops the snapshots outside the scale factors that the model was trained on.
fn keep_trained_times(held_out: &mut HeldOutRuns, model: &Model, runs: &[Run]) {
    let total = snapshot_count(held_out);
    for (run, indices) in held_out.iter_mut() {
        indices.retain(|&index| model.check_scale_factor(runs[*run].case.times[index]).is_ok());
    }
    if let skipped @ 1.. = total - snapshot_count(held_out) {
        tracing::warn!("{skipped} snapshots lie outside the model's scale factors; --extrapolate scores them too");
    }
}

fn snapshot_count(held_out: &HeldOutRuns) -> usize {
    held_out.iter().map(|(_, indices)| indices.len()).sum()
}

/// Reads held-out snapshots one at a time, and scores the model and the baselines on each.
pub(crate) struct Evaluator<'a> {
    pub model: &'a Model,
    pub reader: SnapshotReader,
    pub runs: &'a [Run],
    pub outcomes: &'a [RunOutcome],
    pub monitor: &'a Monitor,
}

impl Evaluator<'_> {
    /// Scores the model on its own held-out snapshots at the end of a pipeline, unless `tables` already has those
    /// scores.
    pub(crate) fn score_held_out_runs(&self, tables: &ModelTables) -> Result<MeanScores> {
        let held_out = held_out_runs(&self.model.card, self.runs, self.outcomes);
        let scores = if snapshot_count(&held_out) > 0 && !tables.has_held_out_evaluation() {
            let rows = self.score(&held_out, "")?;
            tables.save_evaluation("", &rows)?;
            rows.scores
        } else {
            tables.held_out_scores()?
        };
        Ok(MeanScores::new(&self.model.card, self.runs, self.outcomes, &scores))
    }

    fn score(&self, held_out: &HeldOutRuns, dataset_name: &str) -> Result<EvaluationRows> {
        let _span = tracing::info_span!("evaluate").entered();
        let stage = self.monitor.add(StageProgress::new("evaluate", "snapshots", 0, snapshot_count(held_out)));
        let mut rows = EvaluationRows::default();
        for (position, indices) in held_out.iter().filter(|(_, indices)| !indices.is_empty()) {
            let _span = tracing::info_span!("run", id = self.runs[*position].id).entered();
            rows.extend(on_pool(|| self.score_run(*position, indices, dataset_name, &stage))?);
        }
        Ok(rows)
    }

    fn score_run(
        &self,
        position: usize,
        indices: &[usize],
        dataset_name: &str,
        stage: &StageProgress,
    ) -> Result<EvaluationRows> {
        let run = &self.runs[position];
        let is_evolution = self.model.card.train.task == Task::Evolution;
        let start = is_evolution.then(|| self.reader.dataset.initial_wave(run).map(Arc::new)).transpose()?;
        let supervised = if dataset_name.is_empty() { self.supervised_snapshots(position) } else { Vec::new() };
        let read = |index| self.reader.snapshot(run, index).map(|stored| Arc::new(run.case.wave_for_networks(stored)));
        let mut rows = EvaluationRows::default();
        for (&index, stored) in indices.iter().zip(self.reader.snapshots(run, indices.into())?) {
            let scored = ScoredSnapshot::new(&self.model.card, dataset_name, run, index);
            if self.model.card.train.task == Task::Refine {
                rows.extend(score_refined(self.model, &self.reader, &scored, stored?)?);
            } else {
                let neighbours = match supervised.iter().tuple_windows().find(|&(_, &after)| after > index) {
                    Some((&before, &after)) => Some([read(before)?, read(after)?]),
                    None => None,
                };
                let truth = Arc::new(run.case.wave_for_networks(stored?));
                rows.extend(HeldOutWave { truth, start: start.clone(), neighbours }.score(self.model, &scored));
            }
            stage.advance();
            self.monitor.check_not_stopping()?;
        }
        Ok(rows)
    }

    /// The snapshots of one of the model's own runs that it was trained on. A scored run has some when the hold-out
    /// is by time.
    fn supervised_snapshots(&self, position: usize) -> Vec<usize> {
        let card = &self.model.card;
        let run = &self.runs[position];
        let was_seen = |&index: &usize| card.has_seen(run.realization.seed, run.case.times[index]);
        Split::new(&card.train)
            .snapshots(SplitPart::Training, run, self.outcomes[position].resolved_snapshots(run))
            .filter(was_seen)
            .collect()
    }

    /// Times the solver on the last snapshot of the first scored run.
    fn time_against_solver(&self, rows: &[EvaluationRow]) -> Result<Option<Timing>> {
        let Some(row) = rows.iter().rfind(|row| row.run_id == rows[0].run_id && row.method == "model") else {
            return Ok(None);
        };
        let run = self.runs.iter().find(|run| run.id == row.bare_run_id()).expect("the row is of one of the runs");
        let time = |initial| {
            on_pool(|| seconds_to_reach(run, &initial, row.a, self.reader.device, || self.monitor.is_stopping()))
        };
        let solver = self.reader.dataset.initial_conditions(&run.case).ok().map(time).transpose()?;
        Ok(Some(Timing { run_id: row.run_id.clone(), a: row.a, model: row.seconds.unwrap_or_default(), solver }))
    }
}
