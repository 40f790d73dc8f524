//! The model card, `model.json`, which holds all that is needed to use the weights, and says what they were trained on.

use std::collections::{BTreeSet, HashSet};
use std::path::{Path, PathBuf};

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::conditions::Conditions;
use super::encoding::Encoding;
use super::input_range::InputRange;
use super::settings::{Architecture, SplitBy, Task, TrainSettings};
use super::split::{Split, SplitPart};
use crate::dataset::RunOutcome;
use crate::error::{Error, Result};
use crate::field::Grid;
use crate::initial::InitialSettings;
use crate::simulation::{Case, Design, Parameter, Range, Ranges, Run, RunKey, RunList, corners};
use crate::storage::Location;

/// The version of `model.json`, the weights and the checkpoint.
pub(crate) const MODEL_FORMAT: u32 = 2;
/// Some of thousands of seeds are always too hard for the grid. A model is trusted up to the time that all but this
/// share of its runs reached.
pub(crate) const MAX_STOPPED_SHARE: f64 = 0.05;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ModelCard {
    pub format: u32,
    psistream_version: String,
    /// The settings of the training, with `dataset` and `start_from` relative to the output folder.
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
    #[serde(flatten)]
    pub encoding: Encoding,
    /// The range of each sampled setting that was trained on, once the runs have ended.
    #[serde(default, skip_serializing_if = "Ranges::is_empty")]
    sampled_ranges: Ranges,
    /// The model that it started from, then the one that that started from, and so on.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    ancestors: Vec<Ancestor>,
    /// The runs that `train.runs` chose.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    run_ids: Option<BTreeSet<String>>,
    /// The step at which its training diverged, if it did.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub diverged_at: Option<usize>,
    /// The mean density error on the validation snapshots, if the losses of its sweep could not be compared.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub validation_error: Option<f64>,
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

/// What a model remembers of one that it descends from.
#[derive(Clone, Serialize, Deserialize)]
struct Ancestor {
    weights_sha256: String,
    steps: usize,
    /// Its training and validation seeds, sorted.
    seen_seeds: Vec<u64>,
    /// With hold-out by time, the scale factors that it saw. Otherwise this is empty.
    seen_scale_factors: Vec<f64>,
}

/// Returns `train` with its learning rate filled in, and without the settings that have no bearing on the weights or
/// that only say where the runs and the first weights are.
pub(super) fn settings_affecting_weights(train: &TrainSettings) -> TrainSettings {
    let learning_rate = Some(train.peak_learning_rate());
    TrainSettings { dataset: None, runs: None, start_from: None, wait_seconds: 0.0, learning_rate, ..train.clone() }
}

/// The hash of the runs' ids, and of the points of those that take them from a file.
fn runs_sha256(runs: &RunList) -> String {
    let describe = |position: usize| {
        let key = runs.key(position);
        let listed = runs.case(position).design.as_ref().filter(|design| design.points.is_some());
        listed.map_or_else(|| key.id.clone(), |design| format!("{} {:?}", key.id, design.point(key.seed)))
    };
    crate::hash::sha256((0..runs.len()).map(describe).join(" ").as_bytes())
}

/// Whether `a` is among the sorted scale factors `seen`, or there are none, since whole runs were seen.
fn is_seen_time(seen: &[f64], a: f64) -> bool {
    let next = seen.get(seen.partition_point(|&seen| seen < a * (1.0 - 1e-9)));
    seen.is_empty() || next.is_some_and(|&seen| seen < a * (1.0 + 1e-9))
}

/// The case as a card records it, which is without any list of points.
fn without_points(case: &Case) -> Case {
    let emptied =
        |design: &Design| Design { ranges: design.ranges.clone(), points: design.points.as_ref().map(|_| [].into()) };
    Case { design: case.design.as_deref().map(|design| emptied(design).into()), ..case.clone() }
}

/// The range of each sampled setting over `runs`. It reaches a few times their spacing beyond them, as far as their
/// design does, so that a whole design is accepted to its ends and a part of one is not.
fn sampled_ranges(runs: &RunList) -> Ranges {
    const SPACINGS: f64 = 5.0;
    let Some(design) = runs.cases().find_map(|case| case.design.as_ref()) else { return Ranges::new() };
    let seeds = runs.keys().map(|key| key.seed).dedup().filter(|&seed| design.has_point(seed)).collect_vec();
    let extremes =
        seeds.iter().flat_map(|&seed| design.point(seed)).into_grouping_map().minmax_by(|_, a, b| a.total_cmp(b));
    let widen = |(parameter, extremes): (Parameter, itertools::MinMaxResult<f64>)| {
        let range = design.ranges[&parameter];
        let (least, greatest) = extremes.into_option()?;
        let margin = (SPACINGS / seeds.len() as f64).min(0.5) * (range.share(greatest) - range.share(least));
        let from = range.at(range.share(least) - margin).max(range.from);
        let to = range.at(range.share(greatest) + margin).min(range.to);
        Some((parameter, Range { from, to, ..range }))
    };
    extremes.into_iter().filter_map(widen).collect()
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

impl ModelCard {
    /// Makes the card of an untrained model in the output folder `output`.
    pub(crate) fn new(train: &TrainSettings, runs: &RunList, output: &Path) -> Self {
        let split = Split::new(train);
        let seeds = |part| split.runs(part, runs).iter().map(|&run| runs.key(run).seed).dedup().collect_vec();
        let cases = runs.cases().map(without_points).collect_vec();
        let trained = runs.select(split.runs(SplitPart::Training, runs));
        let targets = trained.cases().flat_map(|case| &case.times[split.first_target(case)..]);
        let (&first, &last) = targets.minmax().into_option().expect("the split was checked");
        let first_runs = runs.by_case().into_iter().map(|(case, positions)| (case, positions[0]));
        let seen = itertools::iproduct!(first_runs, [SplitPart::Training, SplitPart::Validation])
            .filter(|_| train.split == SplitBy::Time)
            .flat_map(|((case, run), part)| {
                split.snapshots(part, runs, run, usize::MAX).map(|index| case.times[index])
            });
        let runs_sha256 = runs_sha256(runs);
        let identity = serde_json::json!((
            settings_affecting_weights(train),
            cases.iter().map(|case| &case.id).collect_vec(),
            &runs_sha256
        ));
        let relative = |path: &Option<PathBuf>| path.as_ref().map(|path| crate::paths::relative(path, output));
        // The embedding has period 2 in s, so the two ends of the data must not lie at ±1.
        let margin = if first < last { (last / first).powf(0.05) } else { std::f64::consts::E };
        let training_seeds = seeds(SplitPart::Training);
        Self {
            format: MODEL_FORMAT,
            psistream_version: crate::VERSION.into(),
            train: TrainSettings {
                dataset: relative(&train.dataset),
                start_from: relative(&train.start_from),
                ..train.clone()
            },
            grid: cases[0].settings.simulation.grid,
            scale_factors: [first, last],
            reached: None,
            input_range: None,
            encoding: Encoding {
                scaling: None,
                condition_range: [first / margin, last * margin],
                output_gain: if train.task == Task::Evolution && training_seeds.len() == 1 { 0.1 } else { 1.0 },
                conditions: Conditions::new(train.task, &cases[0]),
                normalises_amplitude: (train.network, train.task) == (Architecture::Envelope, Task::Evolution),
            },
            sampled_ranges: Ranges::new(),
            ancestors: Vec::new(),
            run_ids: train.runs.as_ref().map(|_| runs.keys().map(|key| key.id.clone()).collect()),
            diverged_at: None,
            validation_error: None,
            training_seeds,
            validation_seeds: seeds(SplitPart::Validation),
            held_out_seeds: seeds(SplitPart::HeldOut),
            seen_scale_factors: seen.sorted_by(f64::total_cmp).dedup().collect(),
            fingerprint: crate::hash::sha256(identity.to_string().as_bytes()),
            trained_cases: None,
            runs_sha256: Some(runs_sha256),
            weights_sha256: None,
            cases,
        }
    }

    /// Makes this new card that of a model which starts from the weights of `parent`, and so encodes its inputs as
    /// that does. It refuses `runs` that would leave nothing to score.
    pub(crate) fn starting_from(self, parent: &Self, runs: &RunList) -> Result<Self> {
        let weights_sha256 = parent.weights_sha256.clone().expect("the parent is trained");
        let fingerprint = crate::hash::sha256_of_parts(&[self.fingerprint.as_bytes(), weights_sha256.as_bytes()]);
        let ancestor = Ancestor {
            weights_sha256,
            steps: parent.train.steps,
            seen_seeds: parent.training_seeds.iter().merge(&parent.validation_seeds).dedup().copied().collect(),
            seen_scale_factors: parent.seen_scale_factors.clone(),
        };
        let card = Self {
            ancestors: [ancestor].into_iter().chain(parent.ancestors.iter().cloned()).collect(),
            fingerprint,
            encoding: parent.encoding.clone(),
            ..self
        };
        let refusal = |problem: &str, fix| Err(Error::setting("train.start_from", problem, fix));
        let [first, last] = card.encoding.condition_range;
        if card.train.network == Architecture::Paper && card.scale_factors.iter().any(|a| !(first..last).contains(a)) {
            let problem = format!("its network can only tell scale factors from {first:.4} to {last:.4} apart");
            return refusal(&problem, "take snapshots in that range, or train from the start");
        }
        let split = Split::new(&card.train);
        let has_unseen = |run: usize| {
            let mut held_out = split.snapshots(SplitPart::HeldOut, runs, run, usize::MAX);
            held_out.any(|index| !card.has_seen(runs.key(run).seed, runs.case(run).times[index]))
        };
        if card.train.holdout > 0.0 && !(0..runs.len()).any(has_unseen) {
            let fix = "add seeds that it has not seen, or set `holdout = 0` to train without scores";
            return refusal("it, or a model that it started from, has seen every held-out seed", fix);
        }
        runs.cases().try_for_each(|case| card.encoding.conditions.check(&case.cosmology())).map(|()| card)
    }

    /// The hash of the weights that it started from, unless those were random.
    pub(crate) fn parent_sha256(&self) -> Option<&str> {
        self.ancestors.first().map(|parent| parent.weights_sha256.as_str())
    }

    /// The steps that its ancestors took in all.
    pub(crate) fn inherited_steps(&self) -> usize {
        self.ancestors.iter().map(|ancestor| ancestor.steps).sum()
    }

    /// The model's id. It is `None` in format 1, whose tables and checkpoint name no model.
    pub(crate) fn id(&self) -> Option<&str> {
        (self.format > 1).then_some(&self.fingerprint)
    }

    /// Whether this is the model whose `new` card was made from `runs`. Both sets of settings were read with this
    /// version's defaults, so an added setting is harmless if its default is what earlier versions did.
    pub(crate) fn is_same_model(&self, new: &Self, runs: &RunList) -> bool {
        settings_affecting_weights(&self.train) == settings_affecting_weights(&new.train)
            && self.parent_sha256() == new.parent_sha256()
            && self.has_runs(runs)
    }

    /// Copies the paths and the query, which may have changed, and what format 1 lacks, from a new card of the same model.
    pub(crate) fn refresh(&mut self, new: Self) {
        self.train.dataset = new.train.dataset;
        self.train.start_from = new.train.start_from;
        self.train.runs = new.train.runs;
        self.run_ids = new.run_ids;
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
    pub(crate) fn has_runs(&self, runs: &RunList) -> bool {
        let cases = runs.cases().collect_vec();
        let has_same_ids = match &self.runs_sha256 {
            Some(recorded) => *recorded == runs_sha256(runs),
            None => {
                let is_paired = self.cases.iter().flat_map(|case| &case.settings.initial).any(|initial| initial.paired);
                is_paired == runs.keys().any(|key| key.inverted)
            }
        };
        has_same_ids
            && self.seeds() == runs.keys().map(|key| key.seed).collect()
            && self.cases.len() == cases.len()
            && self.cases.iter().zip(cases).all(|(recorded, other)| is_same_case(recorded, other))
    }

    /// Picks the runs that the model was made with from the `runs` of a dataset that may have been extended. Returns
    /// `None` if some are missing.
    pub(crate) fn select_model_runs(&self, runs: &RunList) -> Option<RunList> {
        let seeds = self.seeds();
        let names = self.cases.iter().map(|case| &case.name).collect::<HashSet<_>>();
        let was_chosen = |key: &RunKey| self.run_ids.as_ref().is_none_or(|ids| ids.contains(&key.id));
        let listed =
            runs.filter(|case, key| seeds.contains(&key.seed) && names.contains(&case.name) && was_chosen(key));
        let unpaired = listed.filter(|_, key| !key.inverted);
        [listed, unpaired].into_iter().find(|runs| self.has_runs(runs))
    }

    /// Whether the model was made with a different run that has the same id as `run`.
    pub(crate) fn has_different_run_with_id(&self, run: &Run) -> bool {
        let lists = [&self.training_seeds, &self.validation_seeds, &self.held_out_seeds];
        let has_seed = !run.case.is_drawn_from_spectrum()
            || lists.iter().any(|seeds| seeds.binary_search(&run.realization.seed).is_ok());
        // Another file may give a seed another point.
        let may_differ = run.case.design.as_ref().is_some_and(|design| design.points.is_some());
        let differs = |recorded: &Case| may_differ || !is_same_case(recorded, &run.case);
        has_seed && self.cases.iter().any(|recorded| recorded.name == run.case.name && differs(recorded))
    }

    /// The cases that were trained on. A sampled one is given at each corner of the ranges that were trained on.
    pub(crate) fn trained_cases(&self) -> Vec<Case> {
        let is_trained = |case: &&Case| self.trained_cases.as_ref().is_none_or(|names| names.contains(&case.name));
        let cases = self.cases.iter().filter(is_trained);
        cases.flat_map(|case| corners(&self.sampled_ranges).map(|point| case.at(&point))).collect()
    }

    /// A scale factor counts as trained on if this share of the training runs reached it. The runs that become
    /// unresolved first have the most power, so later the model has seen a biased sample. For refine that is no fault,
    /// since it checks the power of its input cell by cell.
    pub(crate) fn min_share_reached(&self) -> f64 {
        if self.train.needs_whole_runs() { 1.0 - MAX_STOPPED_SHARE } else { 0.1 }
    }

    /// Records which cases and sampled values had a snapshot to train on, and the last scale factor that enough of the
    /// `training` runs reached.
    pub(crate) fn record_training_range(&mut self, runs: &RunList, training: &[usize], outcomes: &[RunOutcome]) {
        if self.reached.is_some() && self.trained_cases.is_some() {
            return;
        }
        let split = Split::new(&self.train);
        let resolved = |run: usize| outcomes[run].resolved_snapshots(runs.case(run));
        let has_data = |&run: &usize| split.snapshots(SplitPart::Training, runs, run, resolved(run)).next().is_some();
        let with_data = runs.select(training.iter().copied().filter(has_data));
        self.trained_cases = Some(with_data.cases().map(|case| case.name.clone()).collect());
        self.sampled_ranges = sampled_ranges(&with_data);
        let last_scale_factors =
            training.iter().map(|&run| runs.case(run).times[..resolved(run)].last().copied().unwrap_or(0.0));
        let last_scale_factors = last_scale_factors.sorted_by(|a, b| b.total_cmp(a)).collect_vec();
        self.reached = Some(
            last_scale_factors[(self.min_share_reached() * last_scale_factors.len() as f64 - 1e-9).ceil() as usize - 1],
        );
    }

    /// For refine, the settings that give a wave run of any dataset a cheap run with cells like the model's own.
    pub(crate) fn settings_for(&self, grid: Grid) -> TrainSettings {
        let cells = |grid: Grid| self.train.cheap_side(grid) as f64 / grid.box_size;
        let (fewest, most) = self
            .cases
            .iter()
            .flat_map(Case::corners)
            .map(|case| cells(case.grid()))
            .minmax()
            .into_option()
            .expect("it has a case");
        let cells_per_mpc_h = self.train.cells_per_mpc_h.or(Some(cells(grid).clamp(fewest, most)));
        TrainSettings { cells_per_mpc_h, ..self.train.clone() }
    }

    /// Whether training or the choice of checkpoint, here or in an ancestor, looked at this seed or, with hold-out by
    /// time, at this snapshot of it.
    pub(crate) fn has_seen(&self, seed: u64, a: f64) -> bool {
        let own = [&self.training_seeds, &self.validation_seeds].map(|seeds| (seeds, &self.seen_scale_factors));
        let inherited = self.ancestors.iter().map(|ancestor| (&ancestor.seen_seeds, &ancestor.seen_scale_factors));
        own.into_iter()
            .chain(inherited)
            .any(|(seeds, times)| seeds.binary_search(&seed).is_ok() && is_seen_time(times, a))
    }
}
