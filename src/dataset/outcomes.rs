//! Reads from the catalog how far each run has come.

use std::collections::HashMap;

use itertools::Itertools;
use rayon::prelude::*;
use serde::Deserialize;

use super::block::Block;
use super::{DAMAGE_NOTES, Dataset};
use crate::catalog::{Row, RunRow, Status};
use crate::error::{At, Error, Result};
use crate::simulation::{Case, Run, RunList};
use crate::solver::Limit;

/// How far a run has come.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RunOutcome {
    pub status: Status,
    pub snapshots: usize,
    pub resolved_until: f64,
    /// The limit that an unresolved run passed.
    pub limit: Limit,
}

impl RunOutcome {
    /// The number of resolved snapshots of a run of `case`. They are its first ones, and no others are trained on or
    /// scored.
    pub(crate) fn resolved_snapshots(&self, case: &Case) -> usize {
        case.times.partition_point(|&a| a <= self.resolved_until).min(self.snapshots)
    }

    /// The size of the stored snapshots of `runs` with these `outcomes`, before any compression.
    pub(crate) fn stored_bytes(runs: &RunList, outcomes: &[Self]) -> usize {
        let kept = outcomes.iter().enumerate().filter(|&(run, _)| runs.case(run).settings.store.keep_snapshots);
        kept.map(|(run, outcome)| outcome.snapshots * runs.case(run).snapshot_bytes()).sum()
    }

    /// Whether a run of `case` has no work left.
    fn is_final(&self, case: &Case) -> bool {
        // A run that ended lacks a snapshot that it can make if the times of its case have changed since.
        let may_go_on = case.times.get(self.snapshots).is_some_and(|&next| {
            self.status == Status::Complete || next < self.resolved_until || case.settings.simulation.allow_unresolved
        });
        self.status != Status::Partial && !may_go_on
    }
}

#[derive(Deserialize)]
struct OutcomeColumns {
    run_id: String,
    status: String,
    snapshots: i64,
    resolved_until: f64,
    exceeded: Option<String>,
}

impl Row for OutcomeColumns {
    const TABLE: &str = RunRow::TABLE;
}

impl OutcomeColumns {
    fn outcome(&self) -> Result<RunOutcome, &'static str> {
        Ok(RunOutcome {
            status: Status::named(&self.status).ok_or("unknown status")?,
            snapshots: self.snapshots as usize,
            resolved_until: self.resolved_until,
            limit: Limit::named(self.exceeded.as_deref()),
        })
    }
}

impl Dataset {
    /// What the `runs` table says of a run, finished or not. It is `None` before the first commit.
    fn recorded_outcome(&self, run: &Run) -> Result<Option<RunOutcome>> {
        let row = self.rows::<OutcomeColumns>(run)?.pop();
        row.map(|row| row.outcome().at(self.table::<RunRow>(run).location)).transpose()
    }

    /// Whether the run was still resolved at the snapshot with this `index`.
    pub(crate) fn is_resolved(&self, run: &Run, index: usize) -> Result<bool> {
        Ok(self.recorded_outcome(run)?.is_some_and(|outcome| index < outcome.resolved_snapshots(&run.case)))
    }

    /// The outcome of a finished run, or `None` while the run has work left.
    pub(crate) fn outcome(&self, run: &Run) -> Result<Option<RunOutcome>> {
        self.check_settings_of_format_1(run).map_err(|error| self.damaged(error))?;
        Ok(self.recorded_outcome(run)?.filter(|outcome| outcome.is_final(&run.case)))
    }

    /// Like [`Self::outcome`], except that a run that `verify` found damaged counts as unfinished.
    pub(crate) fn outcome_if_undamaged(&self, run: &Run) -> Result<Option<RunOutcome>> {
        let is_damaged = self.damage_note(run).exists() || self.block_damage_note(&Block::of(run)).exists();
        if is_damaged { Ok(None) } else { self.outcome(run) }
    }

    /// The same as [`Self::outcome_if_undamaged`] for each of `runs`.
    pub(crate) fn outcomes(&self, runs: &RunList) -> Result<Vec<Option<RunOutcome>>> {
        let is_all_in_files = self.queue.is_empty() && self.root.join(DAMAGE_NOTES).list()?.is_empty();
        let of_block = |(block, positions): &(Block, Vec<usize>)| match block.is_shared && is_all_in_files {
            true => self.outcomes_in_file(block, runs, positions),
            false => positions.iter().map(|&position| self.outcome_if_undamaged(&runs.get(position))).collect(),
        };
        let blocks = Block::all(runs);
        let mut outcomes = vec![None; runs.len()];
        for ((_, positions), found) in blocks.iter().zip(blocks.par_iter().map(of_block).collect::<Result<Vec<_>>>()?) {
            positions.iter().zip(found).for_each(|(&position, outcome)| outcomes[position] = outcome);
        }
        Ok(outcomes)
    }

    /// The outcomes of the runs at `positions`, from one reading of their `block`.
    fn outcomes_in_file(&self, block: &Block, runs: &RunList, positions: &[usize]) -> Result<Vec<Option<RunOutcome>>> {
        let file = self.block_file(block, RunRow::TABLE);
        let rows = file.read::<OutcomeColumns>().map_err(|error| self.damaged(error))?;
        let rows: HashMap<_, _> = rows.iter().map(|row| (&row.run_id, row)).collect();
        let outcome = |&position: &usize| {
            let recorded = rows.get(&runs.key(position).id).map(|row| row.outcome().at(&file.location)).transpose()?;
            Ok(recorded.filter(|outcome| outcome.is_final(runs.case(position))))
        };
        positions.iter().map(outcome).collect()
    }

    /// Those of `runs` that have finished, and their outcomes.
    pub(crate) fn finished_runs(&self, runs: &RunList) -> Result<(RunList, Vec<RunOutcome>)> {
        let outcomes = self.outcomes(runs)?;
        Ok((runs.select(outcomes.iter().positions(Option::is_some)), outcomes.into_iter().flatten().collect()))
    }

    /// The outcomes of `runs`, which is an error unless they have all finished.
    pub(crate) fn finished_outcomes(&self, runs: &RunList) -> Result<Vec<RunOutcome>> {
        let outcomes = self.outcomes(runs)?.into_iter().zip(runs.keys());
        outcomes.map(|(outcome, key)| outcome.ok_or_else(|| self.unfinished_error(&key.id))).collect()
    }

    pub(super) fn unfinished_error(&self, run_id: &str) -> Error {
        let problem = format!("{run_id} in {} is unfinished or damaged", self.root);
        Error::input(problem, "finish that dataset with its `run` command")
    }
}
