//! Scores a model that predicts ψ and V beside its prior and the baselines, one held-out snapshot at a time.

use std::sync::Arc;
use std::time::Instant;

use itertools::izip;

use super::rows::ScoredSnapshot;
use crate::analysis::linear::LinearModes;
use crate::analysis::{Scorer, psi_error};
use crate::field::{Snapshot, squared_moduli};
use crate::memory;
use crate::model::{
    Architecture, EvaluationRows, Interpolation, Model, PhysicsLoss, PhysicsResidual, PredictionRequest, Task,
    WaveTensors,
};
use crate::solver::leapfrog_step;

/// One held-out snapshot, and what the methods may use to estimate it.
pub(crate) struct HeldOutWave {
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

impl HeldOutWave {
    /// Scores the model and each baseline on this snapshot.
    pub(crate) fn score(&self, model: &Model, scored: &ScoredSnapshot) -> EvaluationRows {
        let train = &model.card.train;
        let cosmology = &scored.run.case.cosmology();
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
        let true_density = squared_moduli(truth.psi());
        let scorer = Scorer::new(&true_density, truth.grid);
        let evaluate = |method: Method, estimate: &Snapshot, seconds: Option<f64>| {
            let pair = [estimate, &self.estimate(method, model, later)]
                .map(|fields| WaveTensors::of(fields, &model.weights.device()));
            let residual = |form| {
                PhysicsResidual { form, cosmology, ignores_global_phase: true }
                    .between(&pair[0], &pair[1])
                    .into_scalar()
            };
            let mut rows = scored.rows(&scorer, method.name(), &squared_moduli(estimate.psi()), seconds);
            let row = &mut rows.scores[0];
            row.psi_error = Some(psi_error(estimate.psi(), truth.psi(), truth.grid));
            row.sp_residual = Some(residual(PhysicsLoss::Sp));
            row.kdk_residual = Some(residual(PhysicsLoss::Kdk));
            rows
        };
        // The model is timed alone. The methods are then scored a few at a time, which bounds their memory.
        let began = Instant::now();
        let prediction = model.predict(now);
        let seconds = began.elapsed().as_secs_f64();
        let score = |&method: &Method| match method {
            Method::Model => evaluate(method, &prediction, Some(seconds)),
            _ => evaluate(method, &self.estimate(method, model, now), None),
        };
        let mut evaluation = scored.truth_rows(&true_density);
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
