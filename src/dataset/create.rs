//! Creates an output folder, or adds to one, before any run is written.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use itertools::Itertools;

use super::Dataset;
use super::block::Block;
use super::claims::ClaimTarget;
use super::manifest::{CaseRuns, Manifest, check_extends};
use crate::catalog::{Row, RunRow, SnapshotRow, SpectrumRow, TRAINING_DATASET};
use crate::error::{Error, Result};
use crate::simulation::{Case, Run, RunKey};
use crate::storage::{ClaimKind, checksum};

/// The file that records the last pipeline that ran in the folder.
pub(crate) const PIPELINE_RECORD: &str = "pipeline.toml";
const USE_ANOTHER_FOLDER: &str = "give another folder with `--out`; nothing was changed";

/// What a command adds to a folder.
pub(crate) struct Additions<'a> {
    pub manifest: &'a Manifest,
    /// The path of each original input file, keyed by the path of its copy in the folder.
    pub inputs: &'a BTreeMap<PathBuf, PathBuf>,
    /// The text to save as [`PIPELINE_RECORD`].
    pub record: Option<&'a str>,
}

impl Dataset {
    /// The folder's manifest with `planned` added, if that is allowed. Nothing is written.
    pub(crate) fn manifest_with(&self, planned: &Manifest) -> Result<Manifest> {
        let folder = &self.root;
        if self.root.is_file() {
            return Err(Error::input(format!("{folder} is a file"), USE_ANOTHER_FOLDER));
        }
        // The folder is listed before the manifest is read, since another process writes the manifest before any
        // other file.
        let other_entry = self.root.list()?.into_iter().find(|name| !name.starts_with('.') && name != "lost+found");
        let stored = self.try_manifest()?;
        let is_remade = stored.is_none();
        let mut manifest = match (stored, other_entry) {
            (Some(manifest), _) => manifest,
            (None, Some(name)) if !self.has_lost_its_manifest() => {
                return Err(Error::input(
                    format!("{folder} holds {name:?}, and is not a psistream folder"),
                    USE_ANOTHER_FOLDER,
                ));
            }
            (None, _) => Manifest::new(Vec::new()),
        };
        let is_in_use = self.has_writers();
        // This version migrates a folder before it takes the writers' claim, so a writer of format 1 is an earlier
        // version.
        if is_in_use && manifest.psistream_format == 1 && self.manifest()?.psistream_format == 1 {
            let problem = format!("an earlier version of psistream is writing {folder}");
            return Err(Error::input(problem, "let it end, or stop it; nothing was changed"));
        }
        if !planned.cases.is_empty() && !is_in_use {
            self.forget_unstarted(&mut manifest, planned);
            self.forget_unreached_times(&mut manifest, planned);
        }
        self.update_spectrum_revisions(&mut manifest);
        manifest.extend(planned).map_err(|lines| {
            let hint = if lines.contains("scale_factors") {
                "keep the times that have snapshots and add only later ones, or "
            } else {
                ""
            };
            Error::input(
                format!("{folder} holds runs with other settings:{lines}"),
                format!("{hint}{USE_ANOTHER_FOLDER}"),
            )
        })?;
        let parts = if is_remade { self.catalog.parts(RunRow::TABLE)? } else { Vec::new() };
        for entry in &mut manifest.cases {
            entry.case.adopt_blocks(&parts);
            let parent = entry.case.settings.initial.as_mut().and_then(|initial| initial.dataset.as_mut());
            if let Some(path) = parent.filter(|path| path.is_absolute()) {
                *path = crate::paths::relative(path, folder.path());
                if path == Path::new(".") {
                    let fix =
                        "give a new folder with `--out`; to add later times to this one, leave `initial.dataset` out";
                    return Err(Error::input(format!("{folder} cannot be its own `initial.dataset`"), fix));
                }
            }
        }
        manifest.check()?;
        Ok(manifest)
    }

    /// Whether a folder with no manifest still has psistream's tables. A new manifest is safe there, since each run's
    /// files name the case that they belong to.
    fn has_lost_its_manifest(&self) -> bool {
        let has_table = |table| self.catalog.parts(table).is_ok_and(|parts| !parts.is_empty());
        has_table(RunRow::TABLE) && has_table(SnapshotRow::TABLE)
    }

    /// Drops from `manifest` the runs that an earlier command listed but never began. They must not constrain this
    /// command, which may be the one that corrects their settings. If any run has begun, the cases that are planned
    /// again stay listed, and so keep the same revision of the spectrum.
    fn forget_unstarted(&self, manifest: &mut Manifest, planned: &Manifest) {
        let planned_ids = planned.run_ids();
        let planned: HashMap<_, _> = planned.cases.iter().map(|entry| (&entry.case.name, &entry.case)).collect();
        let is_planned =
            |case: &Case| planned.get(&case.name).is_some_and(|planned| check_extends(case, planned).is_ok());
        let mut has_any_begun = false;
        for CaseRuns { case, runs } in &mut manifest.cases {
            // A run that is planned again as it was need not be looked up. One whose point has changed must be.
            let is_unchanged = is_planned(case) && planned[&case.name].design == case.design;
            let case = Arc::new(case.clone());
            let has_begun = |key: &RunKey| self.has_begun(&Run::new(&case, key));
            let is_bound = runs.iter().any(has_begun);
            runs.retain(|key| {
                let is_kept_anyway = is_unchanged && case.is_drawn_from_spectrum() && planned_ids.contains(&*key.id);
                is_bound && (is_kept_anyway || has_begun(key))
            });
            has_any_begun |= is_bound;
        }
        manifest.cases.retain(|entry| !entry.runs.is_empty() || (has_any_begun && is_planned(&entry.case)));
    }

    /// Replaces the last times of a case by those of `planned`, if no run has a snapshot at any of them.
    fn forget_unreached_times(&self, manifest: &mut Manifest, planned: &Manifest) {
        let planned: HashMap<_, _> = planned.cases.iter().map(|entry| (&entry.case.name, &entry.case.times)).collect();
        for entry in manifest.cases.iter_mut().filter(|entry| entry.case.id.is_some()) {
            let Some(&times) = planned.get(&entry.case.name) else { continue };
            let shared = entry.case.times.iter().zip(times).take_while(|(a, b)| a == b).count();
            let case = Arc::new(entry.case.clone());
            let has_no_more = |key| self.snapshots(&Run::new(&case, key)).is_ok_and(|rows| rows.len() <= shared);
            if shared < entry.case.times.len() && entry.runs.iter().all(has_no_more) {
                entry.case.times = times.clone();
            }
        }
    }

    fn has_begun(&self, run: &Run) -> bool {
        // A commit writes `spectra` before `snapshots` and `runs`. Rows that cannot be read may be this run's.
        let has_rows = || {
            !self.rows::<RunRow>(run).is_ok_and(|rows| rows.is_empty())
                || !self.rows::<SpectrumRow>(run).is_ok_and(|rows| rows.is_empty())
        };
        let block = Block::of(run);
        self.block_files(&block).iter().any(|file| file.location.exists()) && (!block.is_shared || has_rows())
            || self.restart_file(run).exists()
            || self.damage_note(run).exists()
            || self.group(run).has_first_shard()
    }

    /// Creates or extends the folder, migrates it to the current format, and returns its manifest. From then on, no
    /// other process can remove the planned runs from the manifest.
    ///
    /// Taking the claim writes to the folder, so call [`Self::manifest_with`] first to refuse a foreign one.
    pub(crate) fn create_or_extend(&self, additions: &Additions, is_stopping: &dyn Fn() -> bool) -> Result<Manifest> {
        let _claim = self.wait_for_claim(ClaimTarget::Manifest, ClaimKind::Exclusive, is_stopping)?;
        let mut manifest = self.manifest_with(additions.manifest)?;
        // The manifest is written first, since a folder with other files and no manifest is refused. A manifest of
        // format 1 is saved later by its migration, which needs the inputs.
        if manifest.psistream_format == super::FORMAT_VERSION {
            self.save_manifest(&manifest)?;
        }
        for case in additions.manifest.cases.iter().map(|entry| &entry.case).unique_by(|case| case.input()) {
            self.copy_input(case, additions.inputs)?;
        }
        self.copy_other_inputs(additions)?;
        self.migrate(&mut manifest)?;
        manifest.cases.iter().try_for_each(|entry| self.repair_spectrum(entry))?;
        if let Some(record) = additions.record {
            self.root.join(PIPELINE_RECORD).write_if_changed(&checksum::text(record))?;
        }
        if !manifest.cases.is_empty() {
            self.remove_copied_rows(&manifest)?;
        }
        let _ = self.writers_claim.set(self.wait_for_claim(ClaimTarget::Writers, ClaimKind::Shared, is_stopping)?);
        Ok(manifest)
    }

    /// Removes the rows that were copied from a model's training dataset, since they would be counted among the
    /// folder's own runs.
    fn remove_copied_rows(&self, manifest: &Manifest) -> Result<()> {
        if manifest.cases.iter().flat_map(|entry| &entry.runs).any(|run| run.id == TRAINING_DATASET) {
            return Ok(());
        }
        let remove = |table| self.catalog.file(table, TRAINING_DATASET, None).location.remove();
        [RunRow::TABLE, SnapshotRow::TABLE].into_iter().try_for_each(remove)
    }
}
