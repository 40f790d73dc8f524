//! Resolves `[train]` into the models to train, and endless seeds into the runs that those models take.

use itertools::Itertools;

use super::document::Document;
use super::sweep::{self, Variant};
use super::{MAX_RUNS, PipelineFile, without_training};
use crate::dataset::CaseRuns;
use crate::error::{Error, Result};
use crate::model::{Architecture, Split, SplitBy, Task, TrainSettings};

/// The `train.reuse` of endless seeds.
const DEFAULT_REUSE: f64 = 4.0;

/// The settings of each model. The document is read as the variant `base` of its runs has it.
pub(super) fn resolve(document: &Document, base: &Variant, is_endless: bool) -> Result<Vec<TrainSettings>> {
    let of_variant = |variant: &Variant| {
        let pipeline: PipelineFile = document.parse(&[&base.settings[..], &variant.settings].concat())?;
        let is_given = |key: &str| document.has(key) || variant.sets(key);
        pipeline.train.map(|train| with_defaults(train, is_given, is_endless)).transpose()
    };
    let variants = sweep::training_variants(document)?;
    let located = variants.iter().map(|variant| of_variant(variant).map_err(|error| variant.locate(error)));
    let trainings: Vec<_> = located.flatten_ok().try_collect()?;
    if trainings.iter().array_combinations().any(|[a, b]| a == b) {
        return Err(Error::setting("sweep", "two of its models have the same settings", "give each value once"));
    }
    if trainings.len() > 1 && trainings[0].validation == 0.0 {
        let problem = "a sweep's best model is chosen on the validation runs, and there are none";
        return Err(Error::setting("train.validation", problem, "give a share such as 0.1"));
    }
    Ok(trainings)
}

fn with_defaults(mut train: TrainSettings, is_given: impl Fn(&str) -> bool, is_endless: bool) -> Result<TrainSettings> {
    if !cfg!(feature = "train") {
        return Err(without_training());
    }
    if train.task == Task::Refine && !is_given("train.network") {
        train.network = Architecture::Deterministic;
    }
    train.inherit_architecture(is_given)?;
    train.reuse = train.reuse.or(is_endless.then_some(DEFAULT_REUSE));
    train.validate()?;
    Ok(TrainSettings { learning_rate: Some(train.peak_learning_rate()), ..train })
}

/// Gives each of the `cases` the seeds from `first` on that the `trainings` take. Each has the runs of one seed so far.
pub(super) fn draw_endless_seeds(cases: &mut [CaseRuns], first: u64, trainings: &[TrainSettings]) -> Result<()> {
    const KEY: &str = "simulation.seeds";
    let Some(train) = trainings.first() else {
        let problem = "with no `count`, training decides how many seeds there are, and nothing is trained";
        return Err(Error::setting(KEY, problem, "add a `count`, or a [train] table"));
    };
    if train.split == SplitBy::Time || cases.iter().any(|entry| !entry.case.is_drawn_from_spectrum()) {
        let problem = "endless seeds go with neither `split = \"time\"` nor `initial.file`";
        return Err(Error::setting(KEY, problem, "add a `count`"));
    }
    let split = Split::new(train);
    let runs_per_seed: usize = cases.iter().map(|entry| entry.runs.len()).sum();
    let snapshots = cases.iter().map(|entry| split.training_snapshots(&entry.case)).fold(1, usize::max);
    let needed = trainings.iter().filter_map(|train| train.runs_needed(snapshots)).fold(1, usize::max);
    if needed + split.stream_seeds(first, 0).len() * runs_per_seed > MAX_RUNS {
        let problem = format!("training would take {needed} runs, and the limit is {MAX_RUNS} in all");
        return Err(Error::setting("train.reuse", problem, "raise it, or take more snapshots of each run"));
    }
    let seeds = split.stream_seeds(first, needed.div_ceil(runs_per_seed));
    cases.iter_mut().for_each(|entry| entry.runs = entry.case.run_keys(&seeds));
    Ok(())
}
