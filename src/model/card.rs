//! The model card, `model.json`, which holds all that is needed to use the weights, and says what they were trained on.

use std::collections::{BTreeSet, HashSet};
use std::path::Path;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::input_range::InputRange;
use super::scaling::Scaling;
use super::settings::{SplitBy, Task, TrainSettings};
use super::split::{Split, SplitPart};
use crate::dataset::RunOutcome;
use crate::field::Grid;
use crate::initial::InitialSettings;
use crate::simulation::{Case, Run};
use crate::storage::Location;

/// The version of `model.json`, the weights and the checkpoint.
pub(crate) const MODEL_FORMAT: u32 = 2;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ModelCard {
    pub format: u32,
    psistream_version: String,
    /// The settings of the training, with `dataset` relative to the output folder.
    pub train: TrainSettings,
    /// The side of the predictions' grid.
    pub grid: usize,
    pub cases: Vec<Case>,
    /// The first and the last scale factor that training was planned on.
    pub scale_factors: [f64; 2],
    /// The last scale factor that [enough](Self::min_share_reached) training runs reached, or zero if there is none. It
    /// is null until the runs have ended.
    pub reached: Option<f64>,
    /// For refine, the range of the cheap runs that were trained on, once the runs have ended.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub input_range: Option<InputRange>,
    /// For the paper's networks, the scaling of the fields, which is fitted to the first training run.
    pub scaling: Option<Scaling>,
    /// For the paper's networks, the scale factors at which the condition s is −1 and 1.
    pub condition_range: [f64; 2],
    /// What the paper's networks multiply their output by.
    pub output_gain: f32,
    training_seeds: Vec<u64>,
    validation_seeds: Vec<u64>,
    held_out_seeds: Vec<u64>,
    /// With hold-out by time, the scale factors of the training and validation snapshots.
    seen_scale_factors: Vec<f64>,
    /// The id that ties the tables and the checkpoint to this model. It is computed once, from the settings and the
    /// runs. It is never compared with a recomputed one, which adding a setting to psistream would change.
    fingerprint: String,
    /// The names of the cases that had a snapshot to train on. Null until the runs have ended, and in format 1.
    trained_cases: Option<BTreeSet<String>>,
    /// The hash of the runs' ids. It is null in format 1.
    runs_sha256: Option<String>,
    /// The hash of the weights' file. It is null until training has ended, and in format 1.
    pub weights_sha256: Option<String>,
}

/// Returns `train` without the settings that have no bearing on the weights, and with its learning rate filled in.
fn settings_affecting_weights(train: &TrainSettings) -> TrainSettings {
    TrainSettings { dataset: None, wait_seconds: 0.0, learning_rate: Some(train.peak_learning_rate()), ..train.clone() }
}

fn runs_sha256(runs: &[Run]) -> String {
    crate::hash::sha256(runs.iter().map(|run| &run.id).join(" ").as_bytes())
}

/// Whether the case `other` has the same runs as the case that is `recorded` in the card.
fn is_same_case(recorded: &Case, other: &Case) -> bool {
    let has_same_spectrum = match recorded.id.as_ref().zip(other.id.as_ref()) {
        Some((recorded, other)) => recorded == other,
        // A migrated dataset keeps its revision where the table is moved in time, and a remade one does not.
        None => {
            let has_other_redshift = |initial: &InitialSettings| {
                initial.spectrum.as_ref().is_some_and(|table| table.redshift != initial.redshift)
            };
            recorded.spectrum_revision == other.spectrum_revision
                || !recorded.settings.initial.iter().any(has_other_redshift)
        }
    };
    recorded.name == other.name && recorded.physics() == other.physics() && has_same_spectrum
}

fn cases_of(runs: &[Run]) -> impl Iterator<Item = &Case> {
    runs.iter().map(|run| &*run.case).unique_by(|case| &case.name)
}

impl ModelCard {
    /// Makes the card of an untrained model in the output folder `output`.
    pub(crate) fn new(train: &TrainSettings, runs: &[Run], output: &Path) -> Self {
        let split = Split::new(train);
        let seeds = |part| split.runs(part, runs).iter().map(|&run| runs[run].realization.seed).dedup().collect_vec();
        let first_run_of_each_case = runs.iter().unique_by(|run| &run.case.name).collect_vec();
        let cases = first_run_of_each_case.iter().map(|run| (*run.case).clone()).collect_vec();
        let trained =
            split.runs(SplitPart::Training, runs).into_iter().map(|run| &runs[run].case).unique_by(|case| &case.name);
        let targets = trained.flat_map(|case| &case.times[split.first_target(case)..]);
        let (&first, &last) = targets.minmax().into_option().expect("the split was checked");
        let seen = itertools::iproduct!(&first_run_of_each_case, [SplitPart::Training, SplitPart::Validation])
            .filter(|_| train.split == SplitBy::Time)
            .flat_map(|(run, part)| split.snapshots(part, run, usize::MAX).map(|index| run.case.times[index]));
        let identity = serde_json::json!((
            settings_affecting_weights(train),
            cases.iter().map(|case| &case.id).collect_vec(),
            runs_sha256(runs)
        ));
        // The embedding has period 2 in s, so the two ends of the data must not lie at ±1.
        let margin = if first < last { (last / first).powf(0.05) } else { std::f64::consts::E };
        let training_seeds = seeds(SplitPart::Training);
        Self {
            format: MODEL_FORMAT,
            psistream_version: crate::VERSION.into(),
            train: TrainSettings {
                dataset: train.dataset.as_ref().map(|path| crate::paths::relative(path, output)),
                ..train.clone()
            },
            grid: cases[0].settings.simulation.grid,
            scale_factors: [first, last],
            reached: None,
            input_range: None,
            condition_range: [first / margin, last * margin],
            scaling: None,
            output_gain: if train.task == Task::Evolution && training_seeds.len() == 1 { 0.1 } else { 1.0 },
            training_seeds,
            validation_seeds: seeds(SplitPart::Validation),
            held_out_seeds: seeds(SplitPart::HeldOut),
            seen_scale_factors: seen.sorted_by(f64::total_cmp).dedup().collect(),
            fingerprint: crate::hash::sha256(identity.to_string().as_bytes()),
            trained_cases: None,
            runs_sha256: Some(runs_sha256(runs)),
            weights_sha256: None,
            cases,
        }
    }

    /// The model's id. It is `None` in format 1, whose tables and checkpoint name no model.
    pub(crate) fn id(&self) -> Option<&str> {
        (self.format > 1).then_some(&self.fingerprint)
    }

    /// Whether this is the model that `train` makes of `runs`. Both sets of settings were read with this version's
    /// defaults, so an added setting is harmless if its default is what earlier versions did.
    pub(crate) fn is_made_by(&self, train: &TrainSettings, runs: &[Run]) -> bool {
        settings_affecting_weights(&self.train) == settings_affecting_weights(train) && self.has_runs(runs)
    }

    /// Copies the dataset's path, which may have moved, and what format 1 lacks, from a new card of the same model.
    pub(crate) fn refresh(&mut self, new: Self) {
        self.train.dataset = new.train.dataset;
        if self.runs_sha256.is_none() {
            self.cases = new.cases;
            self.runs_sha256 = new.runs_sha256;
        }
    }

    /// The path of the dataset that the model was trained on, if the model is in the output folder `output`.
    pub(crate) fn dataset(&self, output: &Location) -> Location {
        self.train.dataset.as_ref().map_or_else(|| output.clone(), |path| output.join(path))
    }

    fn seeds(&self) -> HashSet<u64> {
        [&self.training_seeds, &self.validation_seeds, &self.held_out_seeds].into_iter().flatten().copied().collect()
    }

    /// Whether these are the very runs that the model was made with.
    pub(crate) fn has_runs(&self, runs: &[Run]) -> bool {
        let cases = cases_of(runs).collect_vec();
        let has_same_ids = match &self.runs_sha256 {
            Some(recorded) => *recorded == runs_sha256(runs),
            None => {
                let is_paired = self.cases.iter().flat_map(|case| &case.settings.initial).any(|initial| initial.paired);
                is_paired == runs.iter().any(|run| run.realization.inverted)
            }
        };
        has_same_ids
            && self.seeds() == runs.iter().map(|run| run.realization.seed).collect()
            && self.cases.len() == cases.len()
            && self.cases.iter().zip(cases).all(|(recorded, other)| is_same_case(recorded, other))
    }

    /// Picks the runs that the model was made with from the `runs` of a dataset that may have been extended. Returns
    /// `None` if some are missing.
    pub(crate) fn select_model_runs(&self, runs: &[Run]) -> Option<Vec<Run>> {
        let seeds = self.seeds();
        let names = self.cases.iter().map(|case| &case.name).collect::<HashSet<_>>();
        let is_listed = |run: &&Run| seeds.contains(&run.realization.seed) && names.contains(&run.case.name);
        let listed = runs.iter().filter(is_listed).cloned().collect_vec();
        let unpaired = listed.iter().filter(|run| !run.realization.inverted).cloned().collect_vec();
        [listed, unpaired].into_iter().find(|runs| self.has_runs(runs))
    }

    /// Whether the model was made with a different run that has the same id as `run`.
    pub(crate) fn has_different_run_with_id(&self, run: &Run) -> bool {
        let lists = [&self.training_seeds, &self.validation_seeds, &self.held_out_seeds];
        let has_seed = !run.case.is_drawn_from_spectrum()
            || lists.iter().any(|seeds| seeds.binary_search(&run.realization.seed).is_ok());
        has_seed
            && self.cases.iter().any(|recorded| recorded.name == run.case.name && !is_same_case(recorded, &run.case))
    }

    pub(crate) fn trained_cases(&self) -> impl Iterator<Item = &Case> {
        self.cases.iter().filter(|case| self.trained_cases.as_ref().is_none_or(|names| names.contains(&case.name)))
    }

    /// A scale factor counts as trained on if this share of the training runs reached it. The runs that become
    /// unresolved first have the most power, so later the model has seen a biased sample. For refine that is no fault,
    /// since it checks the power of its input cell by cell.
    pub(crate) fn min_share_reached(&self) -> f64 {
        if self.train.needs_whole_runs() { 0.95 } else { 0.1 }
    }

    /// Records which cases had a snapshot to train on, and the last scale factor that enough training runs reached.
    pub(crate) fn record_training_range(&mut self, runs: &[Run], outcomes: &[RunOutcome]) {
        if self.reached.is_some() && self.trained_cases.is_some() {
            return;
        }
        let split = Split::new(&self.train);
        let training = split.runs(SplitPart::Training, runs);
        let resolved = |run: usize| outcomes[run].resolved_snapshots(&runs[run]);
        let has_data =
            |&&run: &&usize| split.snapshots(SplitPart::Training, &runs[run], resolved(run)).next().is_some();
        self.trained_cases = Some(training.iter().filter(has_data).map(|&run| runs[run].case.name.clone()).collect());
        let last_scale_factors =
            training.iter().map(|&run| runs[run].case.times[..resolved(run)].last().copied().unwrap_or(0.0));
        let last_scale_factors = last_scale_factors.sorted_by(|a, b| b.total_cmp(a)).collect_vec();
        self.reached = Some(
            last_scale_factors[(self.min_share_reached() * last_scale_factors.len() as f64 - 1e-9).ceil() as usize - 1],
        );
    }

    /// For refine, the settings that give a wave run of any dataset a cheap run with cells like the model's own.
    pub(crate) fn settings_for(&self, grid: Grid) -> TrainSettings {
        let cells = |grid: Grid| self.train.cheap_side(grid) as f64 / grid.box_size;
        let (fewest, most) =
            self.cases.iter().map(|case| cells(case.grid())).minmax().into_option().expect("it has a case");
        let cells_per_mpc_h = self.train.cells_per_mpc_h.or(Some(cells(grid).clamp(fewest, most)));
        TrainSettings { cells_per_mpc_h, ..self.train.clone() }
    }

    /// Whether training or the choice of checkpoint looked at this seed or, with hold-out by time,
    /// at this snapshot of it.
    pub(crate) fn has_seen(&self, seed: u64, a: f64) -> bool {
        let is_known =
            [&self.training_seeds, &self.validation_seeds].iter().any(|seeds| seeds.binary_search(&seed).is_ok());
        let next =
            self.seen_scale_factors.get(self.seen_scale_factors.partition_point(|&seen| seen < a * (1.0 - 1e-9)));
        is_known && (self.train.split == SplitBy::Seed || next.is_some_and(|&seen| seen < a * (1.0 + 1e-9)))
    }
}
