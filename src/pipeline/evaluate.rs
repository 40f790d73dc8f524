//! The evaluation stage: every snapshot that the model has not seen.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use itertools::Itertools;
use tokio_util::sync::CancellationToken;

use super::Progress;
use super::context::{compute, on_disk};
use super::library::Library;
use crate::catalog::EvaluationRow;
use crate::dataset::{Case, Dataset, Outcome, Producer, Run};
use crate::error::{Error, Result};
use crate::field::{Device, Devices};
use crate::learn::{Evaluation, Exam, Exams, Marks, Model, ModelFolder, ModelTables, Part, Split, Task, unseen};

/// The seconds that the model and the solver take to make one snapshot.
pub struct Race {
    pub run_id: String,
    pub a: f64,
    pub model: f64,
    /// `None` if the initial conditions cannot be made here.
    pub solver: Option<f64>,
}

/// What `psistream evaluate` found.
pub struct Evaluated {
    pub marks: Marks,
    pub race: Option<Race>,
    /// False for a read-only folder, and for an earlier model, whose tables are not in the catalog.
    pub is_saved: bool,
}

/// `psistream evaluate`: scores the model in `output` on its own runs, or on `other`. Scores on any runs
/// but its own are named after their folder, and kept apart.
pub async fn evaluate(
    output: &Path,
    other: Option<&Path>,
    extrapolates: bool,
    devices: Devices,
    progress: &Progress,
    stop: CancellationToken,
) -> Result<Evaluated> {
    let folder = ModelFolder::find(output);
    let is_saved = folder.exists() && folder.is_current() && crate::paths::is_writable(&folder.output.path);
    let _claim = is_saved.then(|| super::claim_model(&folder.output)).transpose()?;
    if is_saved {
        folder.migrate()?;
    }
    let model = Arc::new(Model::load(&folder, devices.trainer)?);
    let dataset = Dataset::at(&other.map_or_else(|| model.card.dataset(&folder.output.path), Path::to_path_buf));
    if other.is_none() && !dataset.has_manifest() {
        let problem = format!("the model's dataset is no longer at {}", dataset.path.display());
        return Err(Error::input(problem, "give its folder, or another, with `--dataset`"));
    }
    let all = dataset.manifest()?.runs();
    let own = model.card.own_runs(&all).filter(|own| other.is_none() || own.len() == all.len());
    let name = match own {
        Some(_) => String::new(),
        None => crate::paths::relative(&dataset.path, &folder.output.path).display().to_string(),
    };
    let runs = own.unwrap_or(all);
    let outcomes = dataset.survey(&runs)?;
    if let Some(run) = outcomes.iter().position(Option::is_none) {
        let problem = format!("{} in {} is unfinished or damaged", runs[run].id, dataset.path.display());
        return Err(Error::input(problem, "finish the dataset with its `run` command"));
    }
    for case in runs.iter().map(|run| &run.case).unique_by(|case| &case.name) {
        // Its own held-out cases were planned as a test of how far it reaches.
        check_case(&model, case, extrapolates || name.is_empty())?;
    }
    for simulation in runs.iter().map(|run| &run.case.settings.simulation).dedup() {
        devices.solver.check(simulation.grid, simulation.precision)?;
    }
    let library = Library { stop, device: devices.solver, dataset, runs: &runs };
    let outcomes = outcomes.into_iter().flatten().collect_vec();
    let mut exams = unseen(&model.card, &runs, &outcomes);
    if !name.is_empty() && !extrapolates {
        let total = count(&exams);
        let is_learnt =
            |run: usize, index: usize| model.check_scale_factor(runs[run].case.scale_factors[index]).is_ok();
        exams.iter_mut().for_each(|(run, snapshots)| snapshots.retain(|&index| is_learnt(*run, index)));
        if total > count(&exams) {
            let skipped = total - count(&exams);
            tracing::warn!("{skipped} snapshots lie outside the model's scale factors; --extrapolate scores them too");
        }
    }
    if count(&exams) == 0 {
        let problem =
            format!("{} has no resolved snapshot to score that the model has not seen", library.dataset.path.display());
        return Err(Error::input(problem, "give `--dataset` with other seeds, at the model's scale factors"));
    }
    let evaluation = score(&model, &library, &exams, &name, progress).await?;
    let rows = if is_saved { save(folder.tables(&model.card), name, evaluation).await? } else { evaluation.scores };
    let race = race(&library, &rows).await?;
    Ok(Evaluated { marks: Marks::new(&model.card, &runs, &outcomes, &rows), race, is_saved })
}

fn check_case(model: &Model, case: &Case, extrapolates: bool) -> Result<()> {
    let grid = case.settings.simulation.full_grid();
    let cosmology = case.cosmology();
    if !case.settings.store.has_wavefunction() {
        return Err(Error::input("that dataset lacks `psi` or `potential`", "give one that stores both"));
    }
    model.card.train.check_grid(grid.n)?;
    if extrapolates { Ok(()) } else { model.check_setting(grid, &cosmology, case.start()) }
}

/// The end of `psistream run`: scores the held-out snapshots, unless that is done.
pub(super) async fn finish(
    folder: &ModelFolder,
    device: Device,
    library: &Library<'_>,
    outcomes: &[Outcome],
    progress: &Progress,
) -> Result<Marks> {
    let own = folder.clone();
    let model = Arc::new(compute(move || Model::load(&own, device)).await?);
    let exams = unseen(&model.card, library.runs, outcomes);
    let tables = folder.tables(&model.card);
    let rows = if count(&exams) > 0 && !tables.has_own_evaluation() {
        save(tables, String::new(), score(&model, library, &exams, "", progress).await?).await?
    } else {
        tables.own_scores()?
    };
    Ok(Marks::new(&model.card, library.runs, outcomes, &rows))
}

async fn save(tables: ModelTables, dataset: String, evaluation: Evaluation) -> Result<Vec<EvaluationRow>> {
    on_disk(move || tables.save_evaluation(&dataset, &evaluation).map(|()| evaluation.scores)).await
}

fn count(exams: &Exams) -> usize {
    exams.iter().map(|(_, snapshots)| snapshots.len()).sum()
}

async fn score(
    model: &Arc<Model>,
    library: &Library<'_>,
    exams: &Exams,
    dataset: &str,
    progress: &Progress,
) -> Result<Evaluation> {
    let stage = progress.add("evaluate", "snapshots", 0, count(exams));
    let split = Split::new(&model.card.train);
    let mut all = Evaluation::default();
    for (position, snapshots) in exams.iter().filter(|(_, snapshots)| !snapshots.is_empty()) {
        let run = &library.runs[*position];
        let is_evolution = model.card.train.task == Task::Evolution;
        let start = if is_evolution { Some(library.start(*position).await?) } else { None };
        let outcome = library.dataset.finished(run)?.filter(|_| dataset.is_empty());
        let made = outcome.map_or(0, |outcome| outcome.resolved_snapshots(run));
        let was_seen = |&index: &usize| model.card.has_seen(run.realization.seed, run.case.scale_factors[index]);
        let supervised = split.snapshots(Part::Training, run, made).filter(was_seen).collect_vec();
        let score = async |snapshot, truth| {
            let neighbours = match supervised.iter().tuple_windows().find(|&(_, &after)| after > snapshot) {
                Some((&before, &after)) => {
                    Some([library.one(*position, before).await?, library.one(*position, after).await?])
                }
                None => None,
            };
            let exam = Exam { run: run.clone(), snapshot, truth, start: start.clone(), neighbours };
            let model = model.clone();
            let dataset = dataset.to_string();
            all.extend(compute(move || Ok(exam.score(&model, &dataset))).await?);
            stage.advance();
            Ok(())
        };
        library.each(*position, snapshots.iter().copied(), score).await?;
    }
    Ok(all)
}

/// On the last snapshot of the first scored run. The solver starts from the seed, and goes straight there.
async fn race(library: &Library<'_>, rows: &[EvaluationRow]) -> Result<Option<Race>> {
    let Some(row) = rows.iter().rfind(|row| row.run_id == rows[0].run_id && row.seconds.is_some()) else {
        return Ok(None);
    };
    let a = row.a;
    let position = library.runs.iter().position(|run| run.id == row.bare_run_id()).unwrap_or(0);
    let device = library.device;
    let solve = move |dataset: &Dataset, run: &Run| {
        let Ok(source) = dataset.source(&run.case) else { return Ok(None) };
        let run = Run { case: Arc::new(Case { scale_factors: vec![a], ..(*run.case).clone() }), ..run.clone() };
        let began = Instant::now();
        let mut producer = Producer::new(run, &source, None, device)?.owing(1);
        producer.advance(0, Duration::MAX)?;
        producer.take(0).map(|_| Some(began.elapsed().as_secs_f64()))
    };
    let solver = library.with(position, solve).await?;
    Ok(Some(Race { run_id: row.run_id.clone(), a, model: row.seconds.unwrap_or_default(), solver }))
}
