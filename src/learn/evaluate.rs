//! Scores a model beside its prior and the baselines, one held-out snapshot at a time.

use std::sync::Arc;
use std::time::Instant;

use itertools::izip;
use rayon::prelude::*;

use super::model::Model;
use super::network::{Fields, Question};
use super::physics::Residual;
use super::settings::{Architecture, Physics, Task};
use crate::analysis::envelope::Baseline;
use crate::analysis::linear::Linear;
use crate::analysis::{Truth, density_pdf};
use crate::catalog::{EvaluationPdfRow, EvaluationRow, EvaluationSpectrumRow};
use crate::dataset::Run;
use crate::field::Snapshot;
use crate::solver::moment_later;

/// One held-out snapshot, and what the methods may use to estimate it.
pub struct Exam {
    pub run: Run,
    pub snapshot: usize,
    pub truth: Arc<Snapshot<f32>>,
    /// The initial conditions, for evolution.
    pub start: Option<Arc<Snapshot<f32>>>,
    /// With hold-out by time, the supervised snapshots before and after.
    pub neighbours: Option<[Arc<Snapshot<f32>>; 2]>,
}

/// The rows of the three evaluation tables.
#[derive(Default)]
pub struct Evaluation {
    pub scores: Vec<EvaluationRow>,
    pub spectra: Vec<EvaluationSpectrumRow>,
    pub pdf: Vec<EvaluationPdfRow>,
}

impl Evaluation {
    pub fn extend(&mut self, other: Self) {
        self.scores.extend(other.scores);
        self.spectra.extend(other.spectra);
        self.pdf.extend(other.pdf);
    }
}

#[derive(Clone, Copy)]
enum Method {
    Model,
    /// The envelope network for evolution, before training.
    Prior,
    Interpolation(Baseline),
    Linear,
    /// Linear in a, between the supervised neighbours.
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

impl Exam {
    pub fn score(&self, model: &Model, dataset: &str) -> Evaluation {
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
                methods.extend(Baseline::ALL.map(Method::Interpolation));
                let later = moment_later(truth, train.physics_gap, cosmology);
                [truth, &later].map(|fine| Arc::new(train.coarsening(truth.grid.n).apply(fine)))
            }
        };
        methods.extend(self.neighbours.iter().map(|_| Method::Time));
        let [now, later] = [(0, truth.a), (1, truth.a + train.physics_gap)].map(|(index, a)| Question {
            source: &sources[index],
            a,
            grid: truth.grid,
            cosmology,
        });
        // A join to the model's own runs must not match another run of the same name.
        let is_namesake = !dataset.is_empty() && model.card.has_namesake(&self.run);
        let run_id = &if is_namesake { format!("{dataset}/{}", self.run.id) } else { self.run.id.clone() };
        let snapshot = self.snapshot as i64;
        let reference = Truth::new(truth, cosmology);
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
        let evaluate = |method: Method, estimate: &Snapshot<f32>, seconds: Option<f64>| {
            let pair = [estimate, &self.estimate(method, model, later)]
                .map(|fields| Fields::of(fields, &model.weights.device()));
            let residual =
                |form| Residual { form, cosmology, frees_phase: true }.between(&pair[0], &pair[1]).into_scalar();
            let scores = reference.score(&estimate.psi);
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
                a: truth.a,
                density_error: scores.density_error,
                psi_error: scores.psi_error,
                power_error: scores.power_error,
                mass_error: scores.mass_error,
                sp_residual: residual(Physics::Sp),
                kdk_residual: residual(Physics::Kdk),
                seconds,
            };
            Evaluation { scores: vec![row], spectra: shells.collect(), pdf: pdf(method, &estimate.psi) }
        };
        // The model is timed alone. The methods are then scored a few at a time, which bounds their memory.
        let began = Instant::now();
        let answer = model.answer(now);
        let seconds = began.elapsed().as_secs_f64();
        let score = |&method: &Method| match method {
            Method::Model => evaluate(method, &answer, Some(seconds)),
            _ => evaluate(method, &self.estimate(method, model, now), None),
        };
        let mut all = Evaluation { pdf: pdf("truth", &truth.psi), ..Evaluation::default() };
        for few in methods.chunks(truth.grid.side_by_side().max(2)) {
            few.par_iter().map(score).collect::<Vec<_>>().into_iter().for_each(|rows| all.extend(rows));
        }
        all
    }

    fn estimate(&self, method: Method, model: &Model, question: Question) -> Snapshot<f32> {
        let Question { source, a, grid, cosmology } = question;
        match method {
            Method::Model => model.answer(question),
            Method::Prior => model.answer_with(&model.weights.zeros_like(), question),
            Method::Interpolation(baseline) => {
                baseline.interpolate(source, model.card.train.coarsening(grid.n), cosmology)
            }
            Method::Linear => Linear::snapshot(source, a, cosmology),
            Method::Time => {
                let [before, after] = self.neighbours.as_ref().expect("the method is listed only with them");
                let along = ((a - before.a) / (after.a - before.a)) as f32;
                let psi = izip!(&before.psi, &after.psi).map(|(z0, z1)| z0 + (z1 - z0) * along).collect();
                let potential =
                    izip!(&before.potential, &after.potential).map(|(v0, v1)| v0 + (v1 - v0) * along).collect();
                Snapshot { grid, a, psi, potential }
            }
        }
    }
}
