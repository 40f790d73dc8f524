//! Which snapshots are trained on, which pick the checkpoint, and which are kept for the scores.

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
        let by_time = if count == 1 && noun == "seeds" { ", or set `split = \"time\"`" } else { "" };
        if self.runs(SplitPart::Training, runs).is_empty() {
            let fix = format!("add {noun}, or lower `holdout` and `validation`{by_time}");
            return Err(Error::setting(
                "train.holdout",
                format!("none of the {count} {noun} is left to train on"),
                fix,
            ));
        }
        if self.runs(SplitPart::HeldOut, runs).is_empty() && self.train.holdout > 0.0 {
            let fix = format!("add {noun}, raise `holdout`, or set `holdout = 0` to train without scores{by_time}");
            return Err(Error::setting("train.holdout", format!("none of the {count} {noun} is held out"), fix));
        }
        Ok(())
    }

    /// The positions of the runs that have snapshots in `part`.
    pub(crate) fn runs(&self, part: SplitPart, runs: &[Run]) -> Vec<usize> {
        runs.iter().positions(|run| self.snapshots(part, run, usize::MAX).next().is_some()).collect()
    }

    /// Those in `part`, of the first so many that a run has `made`.
    pub(crate) fn snapshots(&self, part: SplitPart, run: &Run, made: usize) -> impl Iterator<Item = usize> {
        let first = self.first_target(&run.case);
        let count = run.case.times.len();
        let of_run = (self.train.split == SplitBy::Seed).then(|| self.part_of(run.split_key()));
        let end = if of_run.is_some_and(|own| own != part) { 0 } else { count.min(made) };
        // Both ends are supervised, so that no held-out snapshot is an extrapolation.
        let by_time = move |index| match index == first || index + 1 == count {
            true => SplitPart::Training,
            false => self.part_of(split_key(index as u64)),
        };
        (first..end).filter(move |&index| of_run.is_some() || by_time(index) == part)
    }

    /// Evolution does not learn the start from itself.
    pub(crate) fn first_target(&self, case: &Case) -> usize {
        usize::from(self.train.task == Task::Evolution && case.stores_start())
    }

    fn part_of(&self, key: f64) -> SplitPart {
        match key - self.train.holdout {
            ..0.0 => SplitPart::HeldOut,
            rest if rest < self.train.validation => SplitPart::Validation,
            _ => SplitPart::Training,
        }
    }
}
