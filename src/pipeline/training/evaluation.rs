//! Scores a model on every snapshot that it has not seen, at the end of a pipeline or by itself.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use itertools::Itertools;

use crate::catalog::EvaluationRow;
use crate::dataset::{Dataset, RunOutcome, SnapshotReader};
use crate::error::{Error, Result};
use crate::evaluate::{HeldOutRuns, HeldOutWave, MeanScores, ScoredSnapshot, held_out_runs, score_refined};
use crate::field::{Device, Devices, Snapshot};
use crate::model::{EvaluationRows, Model, ModelCard, ModelFolder, Split, SplitPart, Task};
use crate::pipeline::monitor::{Monitor, StageProgress};
use crate::pipeline::threads::on_pool;
use crate::simulation::{Case, RunList, seconds_to_reach};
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
    /// Whether the scores were saved. They are not for a read-only folder, or for a model outside its output folder.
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
    let mut held_out = held_out_runs(&model.card, &runs, &outcomes);
    for case in runs.select(held_out.iter().map(|&(run, _)| run)).distinct_cases() {
        check_case(&model, &case, extrapolate)?;
        case.check_device(devices.solver)?;
    }
    if !extrapolate {
        keep_trained_times(&mut held_out, &model, &runs);
    }
    if snapshot_count(&held_out) == 0 {
        let problem = format!("{} has no resolved snapshot to score that the model has not seen", dataset.root);
        return Err(Error::input(problem, "give `--dataset` with other seeds, at the model's scale factors"));
    }
    let reader = SnapshotReader { dataset, device: devices.solver, stop: monitor.stop.clone() };
    let evaluator = Evaluator { reader, runs: &runs, outcomes: &outcomes, monitor };
    let rows = evaluator.score(&[(&model, held_out)], &name)?.remove(0);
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
fn runs_to_score(model: &Model, folder: &ModelFolder, options: &EvaluateOptions) -> Result<(Dataset, RunList, String)> {
    let output = &folder.output.root;
    let dataset = Dataset::new(options.dataset.as_ref().map_or_else(|| model.card.dataset(output), Location::new));
    if options.dataset.is_none() && !dataset.has_manifest() {
        let problem = format!("the model's dataset is not at {}", dataset.root);
        return Err(Error::input(problem, "give its folder, or another, with `--dataset`"));
    }
    let all = dataset.manifest()?.into_runs();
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
    model.card.encoding.conditions.check(&case.cosmology())?;
    model.check_fits_device(case.grid().side)?;
    if extrapolate { Ok(()) } else { model.check_within_training_range(case.grid(), &case.cosmology(), case.start()) }
}

/// Drops the snapshots outside the scale factors that the model was trained on.
fn keep_trained_times(held_out: &mut HeldOutRuns, model: &Model, runs: &RunList) {
    let total = snapshot_count(held_out);
    for (run, indices) in held_out.iter_mut() {
        indices.retain(|&index| model.check_scale_factor(runs.case(*run).times[index]).is_ok());
    }
    if let skipped @ 1.. = total - snapshot_count(held_out) {
        tracing::warn!("{skipped} snapshots lie outside the model's scale factors; --extrapolate scores them too");
    }
}

fn snapshot_count(held_out: &HeldOutRuns) -> usize {
    held_out.iter().map(|(_, indices)| indices.len()).sum()
}

/// Reads snapshots one at a time, and scores some models and their baselines on each.
pub(crate) struct Evaluator<'a> {
    pub reader: SnapshotReader,
    pub runs: &'a RunList,
    pub outcomes: &'a [RunOutcome],
    pub monitor: &'a Monitor,
}

/// For each snapshot of one run, by its index, the positions of the models to score on it.
type ModelsBySnapshot = BTreeMap<usize, Vec<usize>>;

impl Evaluator<'_> {
    /// Scores trained `models` on their own held-out snapshots at the end of a pipeline, and saves the scores. A model
    /// that has them already is passed over.
    pub(crate) fn score_held_out_runs<'m>(
        &self,
        models: impl Iterator<Item = (&'m ModelFolder, &'m ModelCard)>,
        device: Device,
    ) -> Result<()> {
        let (mut tables, mut loaded, mut held_out) = (Vec::new(), Vec::new(), Vec::new());
        for (folder, card) in models {
            // Loading checks the weights, so it is done in any case.
            let model = on_pool(|| Model::load(folder, device))?;
            let snapshots = held_out_runs(card, self.runs, self.outcomes);
            if snapshot_count(&snapshots) > 0 && !folder.tables(card).has_held_out_evaluation() {
                tables.push(folder.tables(card));
                loaded.push(model);
                held_out.push(snapshots);
            }
        }
        let rows = self.score(&loaded.iter().zip(held_out).collect_vec(), "")?;
        tables.iter().zip(&rows).try_for_each(|(tables, rows)| tables.save_evaluation("", rows))
    }

    /// The mean density error on the validation snapshots of the model in each of `folders`, if there are any.
    pub(crate) fn validation_errors<'m>(
        &self,
        folders: impl Iterator<Item = &'m ModelFolder>,
        device: Device,
    ) -> Result<Vec<Option<f64>>> {
        /// This many runs tell the models apart.
        const MAX_RUNS: usize = 16;
        let models: Vec<_> = folders.map(|folder| on_pool(|| Model::load(folder, device))).try_collect()?;
        let validation = |model: &Model| {
            let split = Split::new(&model.card.train);
            let snapshots =
                |run| (run, split.snapshots(SplitPart::Validation, self.runs, run, self.resolved(run)).collect());
            split.runs(SplitPart::Validation, self.runs).into_iter().take(MAX_RUNS).map(snapshots).collect()
        };
        let mean = |rows: &EvaluationRows| {
            let errors =
                rows.scores.iter().filter(|row| row.method == "model").map(|row| row.density_error).collect_vec();
            (!errors.is_empty()).then(|| errors.iter().sum::<f64>() / errors.len() as f64)
        };
        Ok(self
            .score(&models.iter().map(|model| (model, validation(model))).collect_vec(), "")?
            .iter()
            .map(mean)
            .collect())
    }

    fn resolved(&self, run: usize) -> usize {
        self.outcomes[run].resolved_snapshots(self.runs.case(run))
    }

    /// Scores each model on its snapshots. A snapshot is read or simulated once for all of them.
    fn score(&self, models: &[(&Model, HeldOutRuns)], dataset_name: &str) -> Result<Vec<EvaluationRows>> {
        let mut by_run = BTreeMap::<usize, ModelsBySnapshot>::new();
        for (model, (_, held_out)) in models.iter().enumerate() {
            for (run, &index) in held_out.iter().flat_map(|(run, indices)| std::iter::repeat(*run).zip(indices)) {
                by_run.entry(run).or_default().entry(index).or_default().push(model);
            }
        }
        let mut rows = models.iter().map(|_| EvaluationRows::default()).collect_vec();
        if by_run.is_empty() {
            return Ok(rows);
        }
        let _span = tracing::info_span!("evaluate").entered();
        let snapshots = by_run.values().map(BTreeMap::len).sum();
        let stage = self.monitor.add(StageProgress::new("evaluate", "snapshots", 0, snapshots));
        for (&position, wanted) in &by_run {
            let run = self.runs.get(position);
            let _span = tracing::info_span!("run", id = run.id).entered();
            on_pool(|| {
                let is_evolution = models[0].0.card.train.task == Task::Evolution;
                let start = is_evolution.then(|| self.reader.dataset.initial_wave(&run).map(Arc::new)).transpose()?;
                let snapshots = self.reader.snapshots(&run, wanted.keys().copied().collect())?;
                for ((&index, users), stored) in wanted.iter().zip(snapshots) {
                    for (&user, stored) in users.iter().zip(std::iter::repeat_n(stored?, users.len())) {
                        let model = models[user].0;
                        let scored = ScoredSnapshot::new(&model.card, dataset_name, &run, index);
                        rows[user].extend(self.score_snapshot(model, position, &scored, stored, start.clone())?);
                    }
                    stage.advance();
                    self.monitor.check_not_stopping()?;
                }
                Ok(())
            })?;
        }
        Ok(rows)
    }

    /// Scores one `model` on one snapshot of the run at `position`, whose `start` evolution needs.
    fn score_snapshot(
        &self,
        model: &Model,
        position: usize,
        scored: &ScoredSnapshot,
        stored: Snapshot,
        start: Option<Arc<Snapshot>>,
    ) -> Result<EvaluationRows> {
        if model.card.train.task == Task::Refine {
            return score_refined(model, &self.reader, scored, stored);
        }
        let run = scored.run;
        let read = |index| self.reader.snapshot(run, index).map(|stored| Arc::new(run.case.wave_for_networks(stored)));
        // A scored run of the model's own has snapshots that it was trained on when the hold-out is by time.
        let was_seen = |&index: &usize| {
            scored.dataset.is_empty() && model.card.has_seen(run.realization.seed, run.case.times[index])
        };
        let split = Split::new(&model.card.train);
        let supervised =
            split.snapshots(SplitPart::Training, self.runs, position, self.resolved(position)).filter(was_seen);
        let neighbours = match supervised.tuple_windows().find(|&(_, after)| after > scored.index) {
            Some((before, after)) => Some([read(before)?, read(after)?]),
            None => None,
        };
        let truth = Arc::new(run.case.wave_for_networks(stored));
        Ok(HeldOutWave { truth, start, neighbours }.score(model, scored))
    }

    /// Times the solver on the last snapshot of the first scored run.
    fn time_against_solver(&self, rows: &[EvaluationRow]) -> Result<Option<Timing>> {
        let Some(row) = rows.iter().rfind(|row| row.run_id == rows[0].run_id && row.method == "model") else {
            return Ok(None);
        };
        let run = &self.runs.find(row.bare_run_id(), &self.reader.dataset.root)?;
        let time = |initial| {
            on_pool(|| seconds_to_reach(run, &initial, row.a, self.reader.device, || self.monitor.is_stopping()))
        };
        let solver = self.reader.dataset.initial_conditions(&run.case).ok().map(time).transpose()?;
        Ok(Some(Timing { run_id: row.run_id.clone(), a: row.a, model: row.seconds.unwrap_or_default(), solver }))
    }
}
