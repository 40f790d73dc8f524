//! `model.json`: all that is needed to use the weights, and what they were trained on.

use std::sync::Arc;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::envelope::Envelope;
use super::network::Network;
use super::paper::{Paper, Scaling};
use super::settings::{Architecture, SplitBy, Task, Train};
use super::split::{Part, Split};
use crate::dataset::{Case, Outcome, Run};

/// The version of `model.json`, the weights and the checkpoint.
pub const MODEL_FORMAT: u32 = 1;
/// A scale factor counts as learnt if this share of the training runs reached it.
const QUORUM: f64 = 0.95;

#[derive(Clone, Serialize, Deserialize)]
pub struct Card {
    pub(super) format: u32,
    psistream_version: String,
    pub train: Train,
    /// The side of the answers.
    pub grid: usize,
    pub cases: Vec<Case>,
    /// The first and the last that training was planned on.
    pub scale_factors: [f64; 2],
    /// The last that 95% of the training runs reached; zero if there is none. Null until they have ended.
    pub reached: Option<f64>,
    /// For the paper's networks, from the first training run.
    pub scaling: Option<Scaling>,
    /// For the paper's networks, the scale factors at which the condition s is −1 and 1.
    condition_range: [f64; 2],
    /// What the paper's networks multiply their output by.
    output_gain: f32,
    training_seeds: Vec<u64>,
    validation_seeds: Vec<u64>,
    held_out_seeds: Vec<u64>,
    /// With hold-out by time, those that were supervised or picked the checkpoint.
    seen_scale_factors: Vec<f64>,
    /// Of everything that decides the weights and the scores.
    pub(super) fingerprint: String,
}

impl Card {
    pub fn new(train: &Train, runs: &[Run]) -> Self {
        let split = Split::new(train);
        let seeds = |part| split.runs(part, runs).iter().map(|&run| runs[run].realization.seed).dedup().collect_vec();
        let of_each_case = runs.iter().unique_by(|run| &run.case.name).collect_vec();
        let cases = of_each_case.iter().map(|run| (*run.case).clone()).collect_vec();
        let targets = cases.iter().flat_map(|case| &case.scale_factors[split.first_target(case)..]);
        let (&first, &last) = targets.minmax().into_option().expect("the split was checked");
        let seen = itertools::iproduct!(&of_each_case, [Part::Training, Part::Validation])
            .filter(|_| train.split == SplitBy::Time)
            .flat_map(|(run, part)| split.snapshots(part, run, usize::MAX).map(|index| run.case.scale_factors[index]));
        let decisive = serde_json::json!((
            Train { dataset: None, wait_seconds: 0.0, learning_rate: Some(train.peak_rate()), ..train.clone() },
            cases.iter().map(|case| (case.physics(), case.settings.simulation.allow_unresolved)).collect_vec(),
            runs.iter().map(|run| &run.id).collect_vec(),
        ));
        // The embedding has period 2 in s, so the two ends of the data must not lie at ±1.
        let margin = if first < last { (last / first).powf(0.05) } else { std::f64::consts::E };
        let training_seeds = seeds(Part::Training);
        Self {
            format: MODEL_FORMAT,
            psistream_version: crate::VERSION.into(),
            train: train.clone(),
            grid: cases[0].settings.simulation.grid,
            scale_factors: [first, last],
            reached: None,
            condition_range: [first / margin, last * margin],
            scaling: None,
            output_gain: if train.task == Task::Evolution && training_seeds.len() == 1 { 0.1 } else { 1.0 },
            training_seeds,
            validation_seeds: seeds(Part::Validation),
            held_out_seeds: seeds(Part::HeldOut),
            seen_scale_factors: seen.sorted_by(f64::total_cmp).dedup().collect(),
            fingerprint: crate::hash::of(decisive.to_string().as_bytes()),
            cases,
        }
    }

    pub(super) fn network(&self) -> Arc<dyn Network> {
        match self.train.network {
            Architecture::Envelope => Arc::new(Envelope::new(&self.train)),
            Architecture::Paper => {
                let scaling = self.scaling.expect("it is fitted before the first step");
                Arc::new(Paper::new(&self.train, scaling, self.condition_range, self.output_gain))
            }
        }
    }

    /// Runs that fail first have the most power, so beyond this the model has seen a biased sample.
    pub fn record_reach(&mut self, runs: &[Run], outcomes: &[Outcome]) {
        let last = |run: usize| {
            let Outcome { snapshots, resolved_until, .. } = outcomes[run];
            let made = &runs[run].case.scale_factors[..snapshots];
            made.iter().copied().rfind(|&a| a <= resolved_until).unwrap_or(0.0)
        };
        let lasts = Split::new(&self.train).runs(Part::Training, runs).into_iter().map(last);
        let lasts = lasts.sorted_by(|a, b| b.total_cmp(a)).collect_vec();
        self.reached = Some(lasts[(QUORUM * lasts.len() as f64 - 1e-9).ceil() as usize - 1]);
    }

    /// Whether training or the choice of checkpoint looked at this seed or, with hold-out by time,
    /// at this snapshot of it.
    pub fn has_seen(&self, seed: u64, a: f64) -> bool {
        let is_known =
            [&self.training_seeds, &self.validation_seeds].iter().any(|seeds| seeds.binary_search(&seed).is_ok());
        let next =
            self.seen_scale_factors.get(self.seen_scale_factors.partition_point(|&seen| seen < a * (1.0 - 1e-9)));
        is_known && (self.train.split == SplitBy::Seed || next.is_some_and(|&seen| seen < a * (1.0 + 1e-9)))
    }
}
