//! Scores a model beside its prior and the baselines, one held-out snapshot at a time.

use std::sync::Arc;
use std::time::Instant;

use itertools::izip;

use crate::analysis::linear::LinearModes;
use crate::analysis::{Scorer, density_pdf};
use crate::catalog::{EvaluationPdfRow, EvaluationRow, EvaluationSpectrumRow};
use crate::field::Snapshot;
use crate::memory;
use crate::model::{
    Architecture, EvaluationRows, Interpolation, Model, PhysicsLoss, PhysicsResidual, PredictionRequest, Task,
    WaveTensors,
};
use crate::simulation::Run;
use crate::solver::leapfrog_step;

/// One held-out snapshot, and what the methods may use to estimate it.
pub(crate) struct HeldOutSnapshot {
    pub run: Run,
    pub snapshot: usize,
    pub truth: Arc<Snapshot>,
    /// The initial conditions, for evolution.
    pub start: Option<Arc<Snapshot>>,
    /// With hold-out by time, the training snapshots before and after this one.
    pub neighbours: Option<[Arc<Snapshot>; 2]>,
}

#[derive(Clone, Copy)]
enum Method {
    Model,
    /// The envelope network for evolution, before training.
    Prior,
    Interpolation(Interpolation),
    /// Linear perturbation theory.
    Linear,
    /// Linear interpolation in a, between the neighbouring training snapshots.
    Time,
}

impl Method {
    fn name(self) -> &'static str {
        match self {
            Self::Model => "model",
            Self::Prior => "prior",
            Self::Interpolation(baseline) => baseline.name(),
            Self::Linear => "linear",
            Self::Time => "time",
        }
    }
}

impl HeldOutSnapshot {
    /// Scores the model and each baseline on this snapshot. `dataset` is empty for the model's own runs.
    pub(crate) fn score(&self, model: &Model, dataset: &str) -> EvaluationRows {
        let train = &model.card.train;
        let cosmology = &self.run.case.settings.cosmology;
        let truth = &*self.truth;
        let mut methods = vec![Method::Model];
        let sources = match (train.task, &self.start) {
            (Task::Evolution, Some(start)) => {
                methods.push(Method::Linear);
                methods.extend((train.network == Architecture::Envelope).then_some(Method::Prior));
                [start.clone(), start.clone()]
            }
            _ => {
                methods.extend(Interpolation::ALL.map(Method::Interpolation));
                let later = leapfrog_step(truth, train.physics_gap, Arc::new(*cosmology));
                [truth, &later].map(|fine| Arc::new(train.downsampling(truth.grid.side).apply(fine)))
            }
        };
        methods.extend(self.neighbours.iter().map(|_| Method::Time));
        let [now, later] = [(0, truth.time), (1, truth.time + train.physics_gap)].map(|(index, a)| PredictionRequest {
            source: &sources[index],
            a,
            grid: truth.grid,
            cosmology,
        });
        // A join to the model's own runs must not match another run of the same name.
        let shares_a_name = !dataset.is_empty() && model.card.has_different_run_with_id(&self.run);
        let run_id = &if shares_a_name { format!("{dataset}/{}", self.run.id) } else { self.run.id.clone() };
        let snapshot = self.snapshot as i64;
        let scorer = Scorer::new(truth, cosmology);
        let pdf = |method: &str, psi: &[_]| {
            let row = |(density, share)| EvaluationPdfRow {
                method: method.into(),
                dataset: Some(dataset.into()),
                run_id: run_id.clone(),
                snapshot,
                density,
                share,
            };
            density_pdf(psi).into_iter().map(row).collect()
        };
        let evaluate = |method: Method, estimate: &Snapshot, seconds: Option<f64>| {
            let pair = [estimate, &self.estimate(method, model, later)]
                .map(|fields| WaveTensors::of(fields, &model.weights.device()));
            let residual = |form| {
                PhysicsResidual { form, cosmology, ignores_global_phase: true }
                    .between(&pair[0], &pair[1])
                    .into_scalar()
            };
            let scores = scorer.score(estimate.psi());
            let method = method.name();
            let shells = scores.shells.iter().map(|shell| EvaluationSpectrumRow {
                method: method.into(),
                dataset: Some(dataset.into()),
                run_id: run_id.clone(),
                snapshot,
                k: shell.k,
                power_ratio: shell.power_ratio,
                correlation: shell.correlation,
            });
            let row = EvaluationRow {
                method: method.into(),
                dataset: dataset.into(),
                run_id: run_id.clone(),
                snapshot,
                a: truth.time,
                density_error: scores.density_error,
                psi_error: scores.psi_error,
                power_error: scores.power_error,
                mass_error: scores.mass_error,
                sp_residual: residual(PhysicsLoss::Sp),
                kdk_residual: residual(PhysicsLoss::Kdk),
                seconds,
            };
            EvaluationRows { scores: vec![row], spectra: shells.collect(), pdf: pdf(method, estimate.psi()) }
        };
        // The model is timed alone. The methods are then scored a few at a time, which bounds their memory.
        let began = Instant::now();
        let prediction = model.predict(now);
        let seconds = began.elapsed().as_secs_f64();
        let score = |&method: &Method| match method {
            Method::Model => evaluate(method, &prediction, Some(seconds)),
            _ => evaluate(method, &self.estimate(method, model, now), None),
        };
        let mut evaluation = EvaluationRows { pdf: pdf("truth", truth.psi()), ..EvaluationRows::default() };
        memory::par_map_bounded(&methods, truth.grid.concurrency().max(2), score)
            .for_each(|rows| evaluation.extend(rows));
        evaluation
    }

    fn estimate(&self, method: Method, model: &Model, request: PredictionRequest) -> Snapshot {
        let PredictionRequest { source, a, grid, cosmology } = request;
        match method {
            Method::Model => model.predict(request),
            Method::Prior => model.predict_with(&model.weights.zeros_like(), request),
            Method::Interpolation(baseline) => {
                baseline.interpolate(source, model.card.train.downsampling(grid.side), cosmology)
            }
            Method::Linear => LinearModes::snapshot(source, a, cosmology),
            Method::Time => {
                let [before, after] = self.neighbours.as_ref().expect("the method is listed only with them");
                let fraction = ((a - before.time) / (after.time - before.time)) as f32;
                let psi = izip!(before.psi(), after.psi()).map(|(z0, z1)| z0 + (z1 - z0) * fraction).collect();
                let potential =
                    izip!(before.potential(), after.potential()).map(|(v0, v1)| v0 + (v1 - v0) * fraction).collect();
                Snapshot::wave(grid, a, psi, potential)
            }
        }
    }
}
