//! Splits the snapshots into a training set, a validation set that picks the checkpoint, and a held-out set for the
//! scores.

use itertools::Itertools;

use super::settings::{SplitBy, Task, TrainSettings};
use crate::error::{Error, Result};
use crate::simulation::{Case, RunList, split_key};

/// With the default shares, this many seeds have about 16 that are held out and 8 for validation.
const STREAM_HEAD: u64 = 80;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum SplitPart {
    Training,
    Validation,
    HeldOut,
}

#[derive(Clone, Debug)]
pub(crate) struct Split {
    train: TrainSettings,
}

impl Split {
    pub(crate) fn new(train: &TrainSettings) -> Self {
        Self { train: train.clone() }
    }

    /// Refuses runs that leave nothing to train on, or nothing to score.
    pub(crate) fn check(&self, runs: &RunList) -> Result<()> {
        if runs.cases().any(|case| self.first_target(case) == case.times.len()) {
            let problem = "evolution needs a snapshot after the start, and some run has none";
            return Err(Error::setting("train.task", problem, "add a later scale factor"));
        }
        let (count, noun) = match self.train.split {
            SplitBy::Seed => (runs.keys().map(|key| key.seed).dedup().count(), "seeds"),
            SplitBy::Time => (runs.case(0).times.len(), "snapshots"),
        };
        let time_split_hint = if count == 1 && noun == "seeds" { ", or set `split = \"time\"`" } else { "" };
        if self.runs(SplitPart::Training, runs).is_empty() {
            let fix = format!("add {noun}, or lower `holdout` and `validation`{time_split_hint}");
            return Err(Error::setting(
                "train.holdout",
                format!("none of the {count} {noun} is left to train on"),
                fix,
            ));
        }
        if self.runs(SplitPart::HeldOut, runs).is_empty() && self.train.holdout > 0.0 {
            let fix =
                format!("add {noun}, raise `holdout`, or set `holdout = 0` to train without scores{time_split_hint}");
            return Err(Error::setting("train.holdout", format!("none of the {count} {noun} is held out"), fix));
        }
        Ok(())
    }

    /// The positions of the runs that have snapshots in `part`.
    pub(crate) fn runs(&self, part: SplitPart, runs: &RunList) -> Vec<usize> {
        (0..runs.len()).filter(|&run| self.snapshots(part, runs, run, usize::MAX).next().is_some()).collect()
    }

    /// The most snapshots that one run of `case` has to train on.
    pub(crate) fn training_snapshots(&self, case: &Case) -> usize {
        let seed_part = (self.train.split == SplitBy::Seed).then_some(SplitPart::Training);
        self.snapshots_of_case(SplitPart::Training, case, seed_part, usize::MAX).count()
    }

    /// The seeds of an endless stream from the seed `first`, with `training_seeds` to train on. Its validation and
    /// held-out seeds are those among the first [`STREAM_HEAD`], and the later ones are passed over.
    pub(crate) fn stream_seeds(&self, first: u64, training_seeds: usize) -> Vec<u64> {
        let is_training = |&seed: &u64| self.part_of(split_key(seed)) == SplitPart::Training;
        let fixed = (first..first + STREAM_HEAD).filter(|seed| !is_training(seed));
        fixed.merge((first..).filter(is_training).take(training_seeds)).collect()
    }

    /// Yields the indices of the snapshots that are in `part`, among the first `available` of the run at `position`.
    pub(crate) fn snapshots(
        &self,
        part: SplitPart,
        runs: &RunList,
        position: usize,
        available: usize,
    ) -> impl Iterator<Item = usize> + use<'_> {
        let run_part = (self.train.split == SplitBy::Seed).then(|| self.part_of(split_key(runs.key(position).seed)));
        self.snapshots_of_case(part, runs.case(position), run_part, available)
    }

    /// `run_part` is the part that the whole run is in, unless the split is by time.
    fn snapshots_of_case(
        &self,
        part: SplitPart,
        case: &Case,
        run_part: Option<SplitPart>,
        available: usize,
    ) -> impl Iterator<Item = usize> + use<'_> {
        let first = self.first_target(case);
        let count = case.times.len();
        let end = if run_part.is_some_and(|run_part| run_part != part) { 0 } else { count.min(available) };
        // The first and the last snapshot are always trained on, so that no held-out snapshot is an extrapolation.
        let part_by_time = move |index| match index == first || index + 1 == count {
            true => SplitPart::Training,
            false => self.part_of(split_key(index as u64)),
        };
        (first..end).filter(move |&index| run_part.is_some() || part_by_time(index) == part)
    }

    /// The index of the first snapshot that can be a target. For evolution, the initial conditions are the input, and
    /// so never a target.
    pub(crate) fn first_target(&self, case: &Case) -> usize {
        usize::from(self.train.task == Task::Evolution && case.stores_start())
    }

    /// The part that a [`split_key`], which lies in [0, 1), falls into.
    fn part_of(&self, key: f64) -> SplitPart {
        match key - self.train.holdout {
            ..0.0 => SplitPart::HeldOut,
            above_holdout if above_holdout < self.train.validation => SplitPart::Validation,
            _ => SplitPart::Training,
        }
    }
}
