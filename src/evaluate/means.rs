//! Chooses the snapshots that a model is scored on, and averages its scores.

use itertools::Itertools;

use crate::catalog::EvaluationRow;
use crate::dataset::RunOutcome;
use crate::model::{ModelCard, Split};
use crate::simulation::Run;

/// The position of each held-out run, with the indices of its snapshots to score.
pub(crate) type HeldOutRuns = Vec<(usize, Vec<usize>)>;

/// Lists the runs that have snapshots that the model has not seen. Only resolved snapshots are scored, so a run that
/// stopped before all of its unseen snapshots is listed with none.
pub(crate) fn held_out_runs(card: &ModelCard, runs: &[Run], outcomes: &[RunOutcome]) -> HeldOutRuns {
    let split = Split::new(&card.train);
    let to_score = |(position, run): (usize, &Run)| {
        let is_unseen = |&index: &usize| !card.has_seen(run.realization.seed, run.case.times[index]);
        let mut planned = (split.first_target(&run.case)..run.case.times.len()).filter(is_unseen).peekable();
        let is_resolved = |&index: &usize| index < outcomes[position].resolved_snapshots(run);
        planned.peek().is_some().then(|| (position, planned.filter(is_resolved).collect()))
    };
    runs.iter().enumerate().filter_map(to_score).collect()
}

/// The mean errors of a model and its baselines.
///
/// The runs that become unresolved are those with the most power, so no mean includes a scale factor that some
/// held-out run did not reach.
#[derive(Clone, Debug)]
pub struct MeanScores {
    /// The scored folder, relative to the model's. It is empty for the model's own runs.
    pub dataset: String,
    /// How many runs were held out.
    pub runs: usize,
    /// How many snapshots the means are over.
    pub snapshots: usize,
    /// The model and each baseline, by rising density error.
    pub methods: Vec<MethodMeans>,
    /// How many scored snapshots the means leave out.
    pub left_out: usize,
}

/// The mean errors of one method.
#[derive(Clone, Debug)]
pub struct MethodMeans {
    /// `model`, or the name of a baseline.
    pub method: String,
    /// ‖|ψ|² − |ψ_true|²‖ / ‖δ_true‖.
    pub density_error: f64,
    /// ‖ψ − ψ_true‖ / ‖ψ_true‖, at the best global phase.
    pub psi_error: f64,
    /// The mean of |P/P_true − 1| over the shells that have power.
    pub power_error: f64,
    /// |⟨|ψ|²⟩ − 1|.
    pub mass_error: f64,
    /// The `sp` physics loss.
    pub sp_residual: f64,
    /// The `kdk` physics loss.
    pub kdk_residual: f64,
}

impl MethodMeans {
    /// The six means in the order of its fields, for a row of a table.
    pub fn columns(&self) -> [f64; 6] {
        [self.density_error, self.psi_error, self.power_error, self.mass_error, self.sp_residual, self.kdk_residual]
    }
}

impl MeanScores {
    /// Returns a warning if a baseline, which needs no training, has a lower density error than the model.
    pub fn baseline_warning(&self) -> Option<String> {
        let best = self.methods.first()?;
        let model = self.methods.iter().find(|means| means.method == "model")?;
        (best.density_error < model.density_error).then(|| {
            format!(
                "The model is worse than the `{}` baseline, which needs no training: its density error is {:.2e}, against {:.2e}.",
                best.method, model.density_error, best.density_error
            )
        })
    }

    pub(crate) fn new(card: &ModelCard, runs: &[Run], outcomes: &[RunOutcome], rows: &[EvaluationRow]) -> Self {
        let held_out = held_out_runs(card, runs, outcomes);
        let first_missing =
            |(run, _): &(usize, _)| runs[*run].case.times.get(outcomes[*run].resolved_snapshots(&runs[*run])).copied();
        let first_unreached_a = held_out.iter().filter_map(first_missing).fold(f64::INFINITY, f64::min);
        let (counted, left_out): (Vec<_>, Vec<_>) = rows.iter().partition(|row| row.a < first_unreached_a);
        let means = |(method, rows): (&String, Vec<&&EvaluationRow>)| {
            let mean =
                |column: fn(&EvaluationRow) -> f64| rows.iter().map(|row| column(row)).sum::<f64>() / rows.len() as f64;
            MethodMeans {
                method: method.clone(),
                density_error: mean(|row| row.density_error),
                psi_error: mean(|row| row.psi_error),
                power_error: mean(|row| row.power_error),
                mass_error: mean(|row| row.mass_error),
                sp_residual: mean(|row| row.sp_residual),
                kdk_residual: mean(|row| row.kdk_residual),
            }
        };
        let methods = counted.iter().into_group_map_by(|row| &row.method).into_iter().map(means);
        let snapshots = |rows: &[&EvaluationRow]| rows.iter().filter(|row| row.seconds.is_some()).count();
        Self {
            dataset: rows.first().map(|row| row.dataset.clone()).unwrap_or_default(),
            runs: held_out.len(),
            snapshots: snapshots(&counted),
            methods: methods
                .sorted_by(|a, b| a.density_error.total_cmp(&b.density_error).then(a.method.cmp(&b.method)))
                .collect(),
            left_out: snapshots(&left_out),
        }
    }
}
