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
use crate::error::{At, Error, Result};
use crate::field::{Device, Devices};
use crate::learn::{Evaluation, Exam, Exams, Marks, Model, ModelFolder, Part, Split, Task, unseen};

/// The seconds that the model and the solver take to make one snapshot.
pub struct Race {
    pub run_id: String,
    pub a: f64,
    pub model: f64,
    /// `None` if the initial conditions cannot be made here.
    pub solver: Option<f64>,
}

/// `psistream evaluate`: scores the model in `output` on its own dataset, or on `other`.
pub async fn evaluate(
    output: &Path,
    other: Option<&Path>,
    extrapolates: bool,
    devices: Devices,
    progress: &Progress,
    stop: CancellationToken,
) -> Result<(Marks, Option<Race>)> {
    let folder = ModelFolder::at(output);
    let model = Arc::new(Model::load(&folder, devices.trainer)?);
    let _claim = super::claim_model(&Dataset::at(output))?;
    let own = model.card.train.dataset.as_deref().unwrap_or(output);
    let (dataset, name) = match other.filter(|other| other.canonicalize().ok() != own.canonicalize().ok()) {
        Some(other) => (Dataset::at(other), std::path::absolute(other).at(other)?.display().to_string()),
        None => (Dataset::at(own), String::new()),
    };
    let runs = dataset.manifest()?.runs();
    let outcomes = dataset.survey(&runs)?;
    if let Some(run) = outcomes.iter().position(Option::is_none) {
        let problem = format!("{} in {} is unfinished or damaged", runs[run].id, dataset.path.display());
        return Err(Error::input(problem, "finish the dataset with its `run` command"));
    }
    for case in runs.iter().map(|run| &run.case).unique_by(|case| &case.name) {
        check_case(&model, case, extrapolates)?;
    }
    for simulation in runs.iter().map(|run| &run.case.settings.simulation).dedup() {
        devices.solver.check(simulation.grid, simulation.precision)?;
    }
    let (library, outcomes) =
        (Library { stop, device: devices.solver, dataset, runs: &runs }, outcomes.into_iter().flatten().collect_vec());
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
            format!("{} has no snapshot to score that the model has not seen", library.dataset.path.display());
        return Err(Error::input(problem, "give `--dataset` with other seeds, at the model's scale factors"));
    }
    let rows = score(&model, &folder, &library, &exams, &name, progress).await?;
    let race = race(&library, &rows).await?;
    Ok((Marks::new(&model.card, &runs, &outcomes, &rows), race))
}

fn check_case(model: &Model, case: &Case, extrapolates: bool) -> Result<()> {
    let (grid, cosmology) = (case.settings.simulation.full_grid(), case.cosmology());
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
    let (exams, mut rows) = (unseen(&model.card, library.runs, outcomes), folder.rows::<EvaluationRow>()?);
    if count(&exams) > 0 && rows.first().is_none_or(|row| !row.dataset.is_empty()) {
        rows = score(&model, folder, library, &exams, "", progress).await?;
    }
    rows.retain(|row| row.dataset.is_empty());
    Ok(Marks::new(&model.card, library.runs, outcomes, &rows))
}

fn count(exams: &Exams) -> usize {
    exams.iter().map(|(_, snapshots)| snapshots.len()).sum()
}

async fn score(
    model: &Arc<Model>,
    folder: &ModelFolder,
    library: &Library<'_>,
    exams: &Exams,
    dataset: &str,
    progress: &Progress,
) -> Result<Vec<EvaluationRow>> {
    let (stage, split) = (progress.add("evaluate", "snapshots", 0, count(exams)), Split::new(&model.card.train));
    let mut all = Evaluation::default();
    for (position, snapshots) in exams.iter().filter(|(_, snapshots)| !snapshots.is_empty()) {
        let (run, is_evolution) = (&library.runs[*position], model.card.train.task == Task::Evolution);
        let start = if is_evolution { Some(library.start(*position).await?) } else { None };
        let made = if dataset.is_empty() { library.dataset.snapshots(run)?.len() } else { 0 };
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
            let (model, dataset) = (model.clone(), dataset.to_string());
            all.extend(compute(move || Ok(exam.score(&model, &dataset))).await?);
            stage.advance();
            Ok(())
        };
        library.each(*position, snapshots.iter().copied(), score).await?;
    }
    let folder = folder.clone();
    on_disk(move || folder.save_evaluation(&all).map(|()| all.scores)).await
}

/// On the last snapshot of the first scored run. The solver starts from the seed, and goes straight there.
async fn race(library: &Library<'_>, rows: &[EvaluationRow]) -> Result<Option<Race>> {
    let Some(row) = rows.iter().rfind(|row| row.run_id == rows[0].run_id && row.seconds.is_some()) else {
        return Ok(None);
    };
    let (a, position) = (row.a, library.runs.iter().position(|run| run.id == row.run_id).unwrap_or(0));
    let device = library.device;
    let solve = move |dataset: &Dataset, run: &Run| {
        let Ok(source) = dataset.source(&run.case) else { return Ok(None) };
        let run = Run { case: Arc::new(Case { scale_factors: vec![a], ..(*run.case).clone() }), ..run.clone() };
        let began = Instant::now();
        let mut producer = Producer::new(run, &source, None, device)?;
        producer.advance(0, Duration::MAX)?;
        Ok(producer.take(0)?.map(|_| began.elapsed().as_secs_f64()))
    };
    let solver = library.with(position, solve).await?;
    Ok(Some(Race { run_id: row.run_id.clone(), a, model: row.seconds.unwrap_or_default(), solver }))
}
