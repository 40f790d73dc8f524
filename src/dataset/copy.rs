//! Copies runs from one dataset into another, and checks every byte on the way.

use std::collections::BTreeMap;
use std::path::PathBuf;

use itertools::Itertools;

use super::block::Block;
use super::claims::ClaimTarget;
use super::commit::RunRows;
use super::halos::HaloTables;
use super::manifest::{CaseRuns, Manifest};
use super::{Dataset, Publication};
use crate::catalog::{RunRow, SpectrumRow};
use crate::error::{Error, Result};
use crate::simulation::{Case, Run, RunList};

impl Dataset {
    /// The manifest of a copy of this dataset's `runs`, and where the inputs of its cases are, as in
    /// [`Additions`](super::Additions).
    pub(crate) fn manifest_of_copy(&self, runs: &RunList) -> Result<(Manifest, BTreeMap<PathBuf, PathBuf>)> {
        let source = self.manifest()?;
        let entry = |(case, positions): (&Case, Vec<usize>)| CaseRuns {
            case: case.clone(),
            runs: positions.into_iter().map(|position| runs.key(position).clone()).collect(),
        };
        let mut manifest = Manifest::new(runs.by_case().into_iter().map(entry).collect());
        let is_whole = source.cases.iter().map(|entry| entry.runs.len()).sum::<usize>() == runs.len();
        manifest.publication = if is_whole { source.publication } else { source.publication.map(Publication::of_part) };
        self.update_spectrum_revisions(&mut manifest);
        let mut inputs = BTreeMap::new();
        for CaseRuns { case, .. } in &mut manifest.cases {
            if case.id.is_none() {
                *case = case.clone().with_id();
            }
            if let Some(input) = case.input() {
                inputs.insert(input.clone(), self.root.join(input).local_copy()?);
            }
            if let Some(parent) = case.settings.initial.as_mut().and_then(|initial| initial.dataset.as_mut()) {
                *parent = crate::paths::resolved(self.root.join(&parent).path());
            }
        }
        Ok((manifest, inputs))
    }

    /// Writes the finished run `original` of `source` here, as `copy`.
    pub(crate) fn copy_run(&self, source: &Self, original: &Run, copy: &Run) -> Result<()> {
        self.check_not_moved()?;
        let busy = || Error::Failed(format!("another process is writing {}", copy.id));
        let claim = self.try_claim(ClaimTarget::Run(&copy.id))?.ok_or_else(busy)?;
        self.clear_if_damaged(&Block::of(copy))?;
        self.copy_spectrum(source, &original.case, &copy.case)?;
        let mut snapshots = source.snapshots(original)?;
        if copy.case.settings.store.keep_snapshots {
            self.create_group(copy)?;
            for row in &mut snapshots {
                row.checksum = Some(self.group(copy).write(row.snapshot as usize, &source.read(original, row)?)?);
            }
        }
        let parent = copy.case.parent().map(|path| path.display().to_string());
        let rows = source.rows::<RunRow>(original)?.into_iter().map(|row| RunRow { parent: parent.clone(), ..row });
        let rows = rows.collect_vec();
        if let Some(time) = rows.first().and_then(|row| row.last_resolved) {
            let state = source.last_resolved(original, time).map_err(|error| source.damaged(error))?;
            state.save(&self.last_resolved_file(copy), copy)?;
        }
        let halos = HaloTables::read(source, original, &snapshots)?;
        let rows = RunRows::default().with(source.rows::<SpectrumRow>(original)?)?.with(snapshots)?.with(rows)?;
        self.queue_rows(copy, halos.add_to(rows)?, claim.into())?;
        self.remove_leftovers(copy)
    }
}
