//! Splits the snapshots into a training set, a validation set that picks the checkpoint, and a held-out set for the
//! scores.

use itertools::Itertools;

use super::settings::{SplitBy, Task, TrainSettings};
use crate::error::{Error, Result};
use crate::simulation::{Case, Run, split_key};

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
    pub(crate) fn check(&self, runs: &[Run]) -> Result<()> {
        if runs.iter().any(|run| self.first_target(&run.case) == run.case.times.len()) {
            let problem = "evolution needs a snapshot after the start, and some run has none";
            return Err(Error::setting("train.task", problem, "add a later scale factor"));
        }
        let (count, noun) = match self.train.split {
            SplitBy::Seed => (runs.iter().map(|run| run.realization.seed).dedup().count(), "seeds"),
            SplitBy::Time => (runs[0].case.times.len(), "snapshots"),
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
    pub(crate) fn runs(&self, part: SplitPart, runs: &[Run]) -> Vec<usize> {
        runs.iter().positions(|run| self.snapshots(part, run, usize::MAX).next().is_some()).collect()
    }

    /// Yields the indices of the snapshots of `run` that are in `part`, among its first `available` snapshots.
    pub(crate) fn snapshots(&self, part: SplitPart, run: &Run, available: usize) -> impl Iterator<Item = usize> {
        let first = self.first_target(&run.case);
        let count = run.case.times.len();
        let run_part = (self.train.split == SplitBy::Seed).then(|| self.part_of(run.split_key()));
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
