//! A list of runs that takes a few dozen bytes for each.

use std::fmt::Display;
use std::sync::Arc;

use itertools::Itertools;

use super::case::{Case, Run, RunKey};
use crate::error::{Error, Result};

/// Runs, sorted by seed and then by id. A sampled run has settings of its own, so a [`Run`] is made only when it is
/// asked for. Clones and subsets share their memory.
#[derive(Clone, Default)]
pub(crate) struct RunList {
    cases: Arc<[(Arc<Case>, Vec<RunKey>)]>,
    /// For each run, the index of its case, and its own index there.
    order: Arc<[(u32, u32)]>,
}

impl RunList {
    pub(crate) fn new(cases: impl IntoIterator<Item = (Case, Vec<RunKey>)>) -> Self {
        let cases: Arc<[_]> = cases.into_iter().map(|(case, keys)| (Arc::new(case), keys)).collect();
        let indices =
            (0..).zip(&*cases).flat_map(|(case, (_, keys))| (0..keys.len() as u32).map(move |key| (case, key)));
        let order = indices.sorted_by_key(|&(case, key)| &cases[case as usize].1[key as usize]).collect();
        Self { cases, order }
    }

    pub(crate) fn len(&self) -> usize {
        self.order.len()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.order.is_empty()
    }

    pub(crate) fn key(&self, position: usize) -> &RunKey {
        let (case, key) = self.order[position];
        &self.cases[case as usize].1[key as usize]
    }

    /// The case of the run at `position`, without the values that the run samples.
    pub(crate) fn case(&self, position: usize) -> &Arc<Case> {
        &self.cases[self.order[position].0 as usize].0
    }

    pub(crate) fn get(&self, position: usize) -> Run {
        Run::new(self.case(position), self.key(position))
    }

    pub(crate) fn iter(&self) -> impl DoubleEndedIterator<Item = Run> + ExactSizeIterator {
        (0..self.len()).map(|position| self.get(position))
    }

    pub(crate) fn keys(&self) -> impl Iterator<Item = &RunKey> {
        (0..self.len()).map(|position| self.key(position))
    }

    /// The positions of each case's runs. The cases are in the order of their first runs.
    pub(crate) fn by_case(&self) -> Vec<(&Case, Vec<usize>)> {
        let groups = (0..self.len()).into_group_map_by(|&position| self.order[position].0).into_values();
        groups
            .sorted_by_key(|positions| positions[0])
            .map(|positions| (&**self.case(positions[0]), positions))
            .collect()
    }

    /// The cases that have a run here, in the order of their first runs.
    pub(crate) fn cases(&self) -> impl Iterator<Item = &Case> {
        self.order.iter().map(|&(case, _)| case).dedup().unique().map(|case| &*self.cases[case as usize].0)
    }

    /// The cases with the values that their runs have: one for each sampled run, and one for each case that is not
    /// sampled.
    pub(crate) fn distinct_cases(&self) -> impl Iterator<Item = Arc<Case>> {
        self.by_case().into_iter().flat_map(move |(case, positions)| {
            let count = if case.design.is_some() { positions.len() } else { 1 };
            positions.into_iter().take(count).map(move |position| self.get(position).case)
        })
    }

    /// The runs at these ascending `positions`.
    pub(crate) fn select(&self, positions: impl IntoIterator<Item = usize>) -> Self {
        Self { cases: self.cases.clone(), order: positions.into_iter().map(|position| self.order[position]).collect() }
    }

    pub(crate) fn filter(&self, keep: impl Fn(&Case, &RunKey) -> bool) -> Self {
        self.select((0..self.len()).filter(|&position| keep(self.case(position), self.key(position))))
    }

    /// Finds the position of the run with this `id`. The error names `owner` as the source of the runs.
    pub(crate) fn position(&self, id: &str, owner: impl Display) -> Result<usize> {
        self.keys().position(|key| key.id == id).ok_or_else(|| {
            let fix = match self.keys().take(3).map(|key| &key.id).join(", ") {
                none if none.is_empty() => "give one that has runs".into(),
                some => format!("give a `run_id` of the runs table, such as {some}"),
            };
            Error::input(format!("{owner} has no run {id:?}"), fix)
        })
    }

    pub(crate) fn find(&self, id: &str, owner: impl Display) -> Result<Run> {
        self.position(id, owner).map(|position| self.get(position))
    }
}
