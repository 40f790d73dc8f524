//! Chooses the snapshots that a model is scored on, and averages its scores.

use itertools::Itertools;

use crate::catalog::EvaluationRow;
use crate::dataset::{Dataset, RunOutcome};
use crate::error::Result;
use crate::model::{Architecture, ModelCard, Split, Task};
use crate::simulation::RunList;
use crate::storage::Location;

/// The position of each held-out run, with the indices of its snapshots to score.
pub(crate) type HeldOutRuns = Vec<(usize, Vec<usize>)>;

/// Lists the runs that have snapshots that the model has not seen. Only resolved snapshots are scored, so a run that
/// stopped before all of its unseen snapshots is listed with none.
pub(crate) fn held_out_runs(card: &ModelCard, runs: &RunList, outcomes: &[RunOutcome]) -> HeldOutRuns {
    let split = Split::new(&card.train);
    let to_score = |position: usize| {
        let case = runs.case(position);
        let is_unseen = |&index: &usize| !card.has_seen(runs.key(position).seed, case.times[index]);
        let mut planned = (split.first_target(case)..case.times.len()).filter(is_unseen).peekable();
        let is_resolved = |&index: &usize| index < outcomes[position].resolved_snapshots(case);
        planned.peek().is_some().then(|| (position, planned.filter(is_resolved).collect()))
    };
    (0..runs.len()).filter_map(to_score).collect()
}

/// The dataset that the `evaluation` table calls `name`, and its runs. There are no runs if the dataset is gone or
/// has been remade, since a model may be passed on without it.
pub(crate) fn scored_runs(card: &ModelCard, output: &Location, name: &str) -> Result<(Dataset, RunList)> {
    let dataset = Dataset::new(if name.is_empty() { card.dataset(output) } else { output.join(name) });
    let runs = dataset.try_manifest()?.map(|manifest| manifest.into_runs()).unwrap_or_default();
    let runs = if name.is_empty() { card.select_model_runs(&runs).unwrap_or_default() } else { runs };
    Ok((dataset, runs))
}

/// The mean errors of a model and its baselines.
///
/// The runs that become unresolved are those with the most power, so no mean includes a scale factor that some
/// held-out run did not reach. Refine is the exception, since its runs are meant to go on for as long as they can.
#[derive(Clone, Debug)]
pub struct MeanScores {
    /// The scored folder, relative to the model's. It is empty for the model's own runs.
    pub dataset: String,
    /// How many runs were held out.
    pub runs: usize,
    /// How many snapshots the means are over.
    pub snapshots: usize,
    /// What each method's means are of. The first is the density error.
    pub columns: Vec<ScoreColumn>,
    /// The model and each baseline, by rising density error.
    pub methods: Vec<MethodMeans>,
    /// How many scored snapshots the means leave out.
    pub left_out: usize,
    is_generative: bool,
}

/// A column of the `evaluation` table that is averaged.
#[derive(Clone, Copy, Debug)]
pub struct ScoreColumn {
    /// One word, for a narrow table.
    pub short_name: &'static str,
    /// A few words, for a wide one.
    pub title: &'static str,
    value: fn(&EvaluationRow) -> Option<f64>,
}

impl ScoreColumn {
    fn of_task(task: Task) -> Vec<Self> {
        let column = |short_name, title, value: fn(&EvaluationRow) -> Option<f64>| Self { short_name, title, value };
        let density = column("density", "density error", |row| Some(row.density_error));
        let power = column("power", "power error", |row| Some(row.power_error));
        if task == Task::Refine {
            return vec![
                density,
                column("voids", "error in voids", |row| row.void_error),
                column("filaments", "error in filaments", |row| row.filament_error),
                column("halos", "error in halos", |row| row.halo_error),
                power,
                column("seconds", "seconds from the seed", |row| row.seconds),
            ];
        }
        vec![
            density,
            column("psi", "ψ error", |row| row.psi_error),
            power,
            column("mass", "mass error", |row| Some(row.mass_error)),
            column("sp", "sp residual", |row| row.sp_residual),
            column("kdk", "kdk residual", |row| row.kdk_residual),
        ]
    }
}

/// The mean errors of one method.
#[derive(Clone, Debug)]
pub struct MethodMeans {
    /// `model`, or the name of a baseline.
    pub method: String,
    /// The mean of each of [`MeanScores::columns`], over the snapshots that have a value there.
    pub means: Vec<Option<f64>>,
}

impl MethodMeans {
    /// The mean of ‖ρ − ρ_true‖ / ‖δ_true‖.
    pub fn density_error(&self) -> f64 {
        self.means[0].unwrap_or(f64::NAN)
    }

    /// Each mean with three digits, or a dash where there is none.
    pub fn cells(&self) -> impl Iterator<Item = String> {
        self.means.iter().copied().map(table_cell)
    }
}

pub(super) fn table_cell(value: Option<f64>) -> String {
    value.map_or("-".into(), |value| format!("{value:.2e}"))
}

impl MeanScores {
    /// Returns a warning if a baseline, which needs no training, has a lower density error than the model. A generative
    /// model gets none, since a draw with the right detail is further from the truth than a blur is.
    pub fn baseline_warning(&self) -> Option<String> {
        let best = self.methods.first().filter(|_| !self.is_generative)?;
        let model = self.methods.iter().find(|means| means.method == "model")?;
        (best.density_error() < model.density_error()).then(|| {
            format!(
                "The model is worse than the baseline \"{}\", which needs no training: its density error is {:.2e}, against {:.2e}. \
                 More steps or a lower factor in [train] may help.",
                best.method, model.density_error(), best.density_error()
            )
        })
    }

    /// The model's own mean in the column with this short name.
    pub(crate) fn of_model(&self, short_name: &str) -> Option<f64> {
        let column = self.columns.iter().position(|column| column.short_name == short_name)?;
        self.methods.iter().find(|means| means.method == "model")?.means[column]
    }

    /// The means of the `rows` that the model of `card` has saved in the folder `output`, for any one dataset.
    pub(crate) fn of_saved(card: &ModelCard, output: &Location, rows: &[EvaluationRow]) -> Result<Self> {
        let Some(first) = rows.first() else { return Ok(Self::new(card, &RunList::default(), &[], rows)) };
        let (dataset, runs) = scored_runs(card, output, &first.dataset)?;
        let (finished, outcomes) = dataset.finished_runs(&runs)?;
        Ok(Self::new(card, &finished, &outcomes, rows))
    }

    pub(crate) fn new(card: &ModelCard, runs: &RunList, outcomes: &[RunOutcome], rows: &[EvaluationRow]) -> Self {
        let held_out = held_out_runs(card, runs, outcomes);
        let first_missing = |(run, _): &(usize, _)| {
            runs.case(*run).times.get(outcomes[*run].resolved_snapshots(runs.case(*run))).copied()
        };
        let first_unreached_a = held_out.iter().filter_map(first_missing).fold(f64::INFINITY, f64::min);
        let (counted, left_out): (Vec<_>, Vec<_>) =
            rows.iter().partition(|row| row.a < first_unreached_a || !card.train.needs_whole_runs());
        let columns = ScoreColumn::of_task(card.train.task);
        let means = |(method, rows): (&String, Vec<&&EvaluationRow>)| {
            let mean = |column: &ScoreColumn| {
                let values = rows.iter().filter_map(|row| (column.value)(row)).collect_vec();
                (!values.is_empty()).then(|| values.iter().sum::<f64>() / values.len() as f64)
            };
            MethodMeans { method: method.clone(), means: columns.iter().map(mean).collect() }
        };
        let methods = counted.iter().into_group_map_by(|row| &row.method).into_iter().map(means);
        let snapshots = |rows: &[&EvaluationRow]| rows.iter().filter(|row| row.method == "model").count();
        Self {
            dataset: rows.first().map(|row| row.dataset.clone()).unwrap_or_default(),
            runs: held_out.len(),
            snapshots: snapshots(&counted),
            methods: methods
                .sorted_by(|a, b| a.density_error().total_cmp(&b.density_error()).then(a.method.cmp(&b.method)))
                .collect(),
            left_out: snapshots(&left_out),
            columns,
            is_generative: card.train.network == Architecture::Generative,
        }
    }
}
