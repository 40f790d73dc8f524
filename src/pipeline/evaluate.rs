//! The evaluation stage: every snapshot that the model has not seen, and their means.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use itertools::Itertools;
use tokio_util::sync::CancellationToken;

use super::Progress;
use super::context::{compute, on_disk};
use super::library::Library;
use crate::catalog::EvaluationRow;
use crate::dataset::{Case, Dataset, Outcome, Producer, Run, Source};
use crate::error::{At, Error, Result};
use crate::learn::{Evaluation, Exam, Model, ModelFolder, Part, Split, Task};

/// The runs that go unresolved are those with the most power, so no mean here includes a scale
/// factor that some held-out run did not reach.
#[derive(Default)]
pub struct Marks {
    pub runs: usize,
    pub snapshots: usize,
    /// By rising density error.
    pub methods: Vec<MethodMeans>,
    /// Scored snapshots that the means leave out.
    pub left_out: usize,
    pub race: Option<Race>,
}

pub struct MethodMeans {
    pub method: String,
    /// The density, ψ, power and mass errors, and the `sp` and `kdk` residuals.
    pub means: [f64; 6],
}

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
    progress: &Progress,
    stop: CancellationToken,
) -> Result<Marks> {
    let folder = ModelFolder::at(output);
    let model = Arc::new(Model::load(&folder)?);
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
    for case in runs.iter().map(|run| &run.case).unique_by(|case| &case.name).filter(|_| !name.is_empty()) {
        check_case(&model, case, extrapolates)?;
    }
    let (library, outcomes) = (Library { stop, dataset, runs: &runs }, outcomes.into_iter().flatten().collect_vec());
    let mut exams = unseen(&model, &runs, &outcomes);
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
    Ok(Marks { race, ..Marks::new(&runs, &outcomes, &exams, &rows) })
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
    library: &Library<'_>,
    outcomes: &[Outcome],
    progress: &Progress,
) -> Result<Marks> {
    let own = folder.clone();
    let model = Arc::new(compute(move || Model::load(&own)).await?);
    let (exams, mut rows) = (unseen(&model, library.runs, outcomes), folder.rows::<EvaluationRow>()?);
    if count(&exams) > 0 && rows.first().is_none_or(|row| !row.dataset.is_empty()) {
        rows = score(&model, folder, library, &exams, "", progress).await?;
    }
    rows.retain(|row| row.dataset.is_empty());
    Ok(Marks::new(library.runs, outcomes, &exams, &rows))
}

/// Runs by their positions, each with its snapshots to score.
type Exams = Vec<(usize, Vec<usize>)>;

fn count(exams: &Exams) -> usize {
    exams.iter().map(|(_, snapshots)| snapshots.len()).sum()
}

/// A run that stopped before any of its unseen snapshots is listed too.
fn unseen(model: &Model, runs: &[Run], outcomes: &[Outcome]) -> Exams {
    let split = Split::new(&model.card.train);
    let of_run = |(position, run): (usize, &Run)| {
        let is_unseen = |&index: &usize| !model.card.has_seen(run.realization.seed, run.case.scale_factors[index]);
        let mut planned = (split.first_target(&run.case)..run.case.scale_factors.len()).filter(is_unseen).peekable();
        planned
            .peek()
            .is_some()
            .then(|| (position, planned.filter(|&index| index < outcomes[position].snapshots).collect()))
    };
    runs.iter().enumerate().filter_map(of_run).collect()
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
        let supervised = split.snapshots(Part::Training, run, made).collect_vec();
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
    let solve = move |_: &Dataset, run: &Run| {
        let Ok(source) = Source::of(&run.case) else { return Ok(None) };
        let run = Run { case: Arc::new(Case { scale_factors: vec![a], ..(*run.case).clone() }), ..run.clone() };
        let began = Instant::now();
        let mut producer = Producer::new(run, &source, None)?;
        producer.advance(0, Duration::MAX)?;
        Ok(producer.take(0)?.map(|_| began.elapsed().as_secs_f64()))
    };
    let solver = library.with(position, solve).await?;
    Ok(Some(Race { run_id: row.run_id.clone(), a, model: row.seconds.unwrap_or_default(), solver }))
}

impl Marks {
    fn new(runs: &[Run], outcomes: &[Outcome], exams: &Exams, rows: &[EvaluationRow]) -> Self {
        let first_missing =
            |(run, _): &(usize, _)| runs[*run].case.scale_factors.get(outcomes[*run].snapshots).copied();
        let limit = exams.iter().filter_map(first_missing).fold(f64::INFINITY, f64::min);
        let (counted, left_out): (Vec<_>, Vec<_>) = rows.iter().partition(|row| row.a < limit);
        let means = |(method, rows): (&String, Vec<&&EvaluationRow>)| {
            let columns = |row: &EvaluationRow| {
                [row.density_error, row.psi_error, row.power_error, row.mass_error, row.sp_residual, row.kdk_residual]
            };
            let mean = |column| rows.iter().map(|row| columns(row)[column]).sum::<f64>() / rows.len() as f64;
            MethodMeans { method: method.clone(), means: std::array::from_fn(mean) }
        };
        let methods = counted.iter().into_group_map_by(|row| &row.method).into_iter().map(means);
        let snapshots = |rows: &[&EvaluationRow]| rows.iter().filter(|row| row.seconds.is_some()).count();
        Self {
            runs: exams.len(),
            snapshots: snapshots(&counted),
            methods: methods
                .sorted_by(|a, b| a.means[0].total_cmp(&b.means[0]).then(a.method.cmp(&b.method)))
                .collect(),
            left_out: snapshots(&left_out),
            race: None,
        }
    }
}
