//! Turns one method's density into its rows of the evaluation tables.

use crate::analysis::{Scorer, density_pdf};
use crate::catalog::{EvaluationPdfRow, EvaluationRow, EvaluationSpectrumRow};
use crate::model::{EvaluationRows, ModelCard};
use crate::simulation::Run;

/// A held-out snapshot, as the tables name it.
pub(crate) struct ScoredSnapshot<'a> {
    pub run: &'a Run,
    pub index: usize,
    /// It is empty for the model's own runs.
    pub dataset: &'a str,
    run_id: String,
}

impl<'a> ScoredSnapshot<'a> {
    pub(crate) fn new(card: &ModelCard, dataset: &'a str, run: &'a Run, index: usize) -> Self {
        // A join to the model's own runs must not match another run of the same name.
        let shares_a_name = !dataset.is_empty() && card.has_different_run_with_id(run);
        let run_id = if shares_a_name { format!("{dataset}/{}", run.id) } else { run.id.clone() };
        Self { run, index, dataset, run_id }
    }

    /// The rows of the true density's distribution.
    pub(super) fn truth_rows(&self, density: &[f32]) -> EvaluationRows {
        EvaluationRows { pdf: self.pdf("truth", density), ..EvaluationRows::default() }
    }

    fn pdf(&self, method: &str, density: &[f32]) -> Vec<EvaluationPdfRow> {
        let row = |(density, share)| EvaluationPdfRow {
            method: method.into(),
            dataset: Some(self.dataset.into()),
            run_id: self.run_id.clone(),
            snapshot: self.index as i64,
            density,
            share,
        };
        density_pdf(density).into_iter().map(row).collect()
    }

    /// The rows of one method. The errors that need ψ are left null.
    pub(super) fn rows(&self, scorer: &Scorer, method: &str, density: &[f32], seconds: Option<f64>) -> EvaluationRows {
        let scores = scorer.score(density);
        let snapshot = self.index as i64;
        let shells = scores.shells.iter().map(|shell| EvaluationSpectrumRow {
            method: method.into(),
            dataset: Some(self.dataset.into()),
            run_id: self.run_id.clone(),
            snapshot,
            k: shell.k,
            power_ratio: shell.power_ratio,
            correlation: shell.correlation,
        });
        let [void_error, filament_error, halo_error] = scores.errors_by_density;
        let row = EvaluationRow {
            method: method.into(),
            dataset: self.dataset.into(),
            run_id: self.run_id.clone(),
            snapshot,
            a: self.run.case.times[self.index],
            density_error: scores.density_error,
            psi_error: None,
            power_error: scores.power_error,
            mass_error: scores.mass_error,
            sp_residual: None,
            kdk_residual: None,
            seconds,
            void_error,
            filament_error,
            halo_error,
        };
        EvaluationRows { scores: vec![row], spectra: shells.collect(), pdf: self.pdf(method, density) }
    }
}
