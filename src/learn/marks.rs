//! Which snapshots a model is scored on, and the means of its scores.

use itertools::Itertools;

use super::card::Card;
use super::split::Split;
use crate::catalog::EvaluationRow;
use crate::dataset::{Outcome, Run};

/// Runs by their positions, each with its snapshots to score.
pub type Exams = Vec<(usize, Vec<usize>)>;

/// Only resolved snapshots are scored. A run that stopped before any of its unseen snapshots is listed too.
pub fn unseen(card: &Card, runs: &[Run], outcomes: &[Outcome]) -> Exams {
    let split = Split::new(&card.train);
    let of_run = |(position, run): (usize, &Run)| {
        let is_unseen = |&index: &usize| !card.has_seen(run.realization.seed, run.case.scale_factors[index]);
        let mut planned = (split.first_target(&run.case)..run.case.scale_factors.len()).filter(is_unseen).peekable();
        planned
            .peek()
            .is_some()
            .then(|| (position, planned.filter(|&index| index < outcomes[position].resolved_snapshots(run)).collect()))
    };
    runs.iter().enumerate().filter_map(of_run).collect()
}

/// The runs that go unresolved are those with the most power, so no mean here includes a scale
/// factor that some held-out run did not reach.
pub struct Marks {
    /// As in the `evaluation` table: empty for the model's own runs.
    pub dataset: String,
    pub runs: usize,
    pub snapshots: usize,
    /// By rising density error.
    pub methods: Vec<MethodMeans>,
    /// Scored snapshots that the means leave out.
    pub left_out: usize,
}

pub struct MethodMeans {
    pub method: String,
    /// The density, ψ, power and mass errors, and the `sp` and `kdk` residuals.
    pub means: [f64; 6],
}

impl Marks {
    /// A sentence that says so, if a method with no training has a lower density error than the model.
    pub fn shortcoming(&self) -> Option<String> {
        let best = self.methods.first()?;
        let model = self.methods.iter().find(|means| means.method == "model")?;
        (best.means[0] < model.means[0]).then(|| {
            format!(
                "The model is worse than the `{}` baseline, which needs no training: its density error is {:.2e}, against {:.2e}.",
                best.method, model.means[0], best.means[0]
            )
        })
    }

    pub fn new(card: &Card, runs: &[Run], outcomes: &[Outcome], rows: &[EvaluationRow]) -> Self {
        let exams = unseen(card, runs, outcomes);
        let first_missing = |(run, _): &(usize, _)| {
            runs[*run].case.scale_factors.get(outcomes[*run].resolved_snapshots(&runs[*run])).copied()
        };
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
            dataset: rows.first().map(|row| row.dataset.clone()).unwrap_or_default(),
            runs: exams.len(),
            snapshots: snapshots(&counted),
            methods: methods
                .sorted_by(|a, b| a.means[0].total_cmp(&b.means[0]).then(a.method.cmp(&b.method)))
                .collect(),
            left_out: snapshots(&left_out),
        }
    }
}
