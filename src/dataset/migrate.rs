//! Migrates datasets of format 1. Every command reads them as they are, and `run` and `import` bring them up to date.
//!
//! Format 2 adds an id for each case, the spectrum that it starts from, checksums on the manifest and the
//! tables, and nullable columns. No snapshot and no value in a table changes, and each run keeps its own files.

use rayon::prelude::*;
use serde::Serialize;

use super::block::Block;
use super::manifest::{CaseRuns, Manifest};
use super::{Dataset, FORMAT_VERSION};
use crate::catalog::{Row, RunRow, SnapshotRow, SpectrumRow, WRONG_OWNER};
use crate::error::{At, Result};
use crate::simulation::{Case, RestartPoint, Run, SPECTRUM_REVISION};

impl Dataset {
    /// Checks that a run of format 1 belongs to its case. The case has no id, so only the settings in the run's row
    /// can tell.
    pub(crate) fn check_settings_of_format_1(&self, run: &Run) -> Result<()> {
        if run.case.id.is_some() {
            return Ok(());
        }
        let file = self.table::<RunRow>(run);
        let Some(RunRow { settings, input_sha256, .. }) = file.read()?.pop() else { return Ok(()) };
        let recorded =
            Case { settings: serde_json::from_str(&settings).at(&file.location)?, input_sha256, ..(*run.case).clone() };
        let is_same_case = recorded.physics() == run.case.physics() && recorded.has_scale_factors(&run.case.times);
        if is_same_case { Ok(()) } else { Err(WRONG_OWNER).at(&file.location) }
    }

    /// Moves each case with no id to the current revision of the spectrum, if that does not change its spectrum.
    pub(crate) fn update_spectrum_revisions(&self, manifest: &mut Manifest) {
        for CaseRuns { case, .. } in manifest.cases.iter_mut().filter(|entry| entry.case.id.is_none()) {
            let revised = Case { spectrum_revision: SPECTRUM_REVISION, ..case.clone() };
            let has_table = case.settings.initial.as_ref().is_some_and(|initial| initial.spectrum.is_some());
            let is_same = || Some(self.derive_spectrum(case).ok()?.is_close_to(&self.derive_spectrum(&revised).ok()?));
            if !has_table || is_same() == Some(true) {
                *case = revised;
            }
        }
    }

    /// Migrates the folder to the current format. Each step can be repeated, and the manifest is written last, so a
    /// crash leaves a folder of format 1.
    pub(crate) fn migrate(&self, manifest: &mut Manifest) -> Result<()> {
        if manifest.psistream_format == FORMAT_VERSION {
            return Ok(());
        }
        tracing::info!("bringing {} from format 1 to format {FORMAT_VERSION}", self.root);
        let before = manifest.runs();
        for CaseRuns { case, .. } in manifest.cases.iter_mut().filter(|entry| entry.case.id.is_none()) {
            *case = case.clone().with_id();
            if case.is_drawn_from_spectrum() {
                self.ensure_spectrum(case)?;
            }
        }
        let after = manifest.runs();
        (0..after.len()).into_par_iter().try_for_each(|run| self.migrate_run(&before.get(run), &after.get(run)))?;
        manifest.psistream_format = FORMAT_VERSION;
        self.save_manifest(manifest)
    }

    /// Rewrites one run's files. A file that is damaged or belongs to another case is left as it is, for `verify` to
    /// report.
    fn migrate_run(&self, old: &Run, new: &Run) -> Result<()> {
        // An I/O error does not show that a file is damaged, so it stops the migration.
        self.block_files(&Block::of(old)).iter().try_for_each(|file| file.location.read().map(drop))?;
        if old.case.id.is_some() || self.check_settings_of_format_1(old).is_err() {
            return Ok(());
        }
        self.rewrite::<SpectrumRow>(old, new)?;
        self.rewrite::<SnapshotRow>(old, new)?;
        self.rewrite::<RunRow>(old, new)?;
        let file = self.restart_file(old);
        RestartPoint::load_if_sound(&file, old).map_or(Ok(()), |restart| restart.save(&file, new))
    }

    fn rewrite<R: Row + Serialize>(&self, old: &Run, new: &Run) -> Result<()> {
        match self.rows::<R>(old) {
            Ok(rows) if self.table::<R>(old).location.exists() => self.table::<R>(new).write(&rows),
            _ => Ok(()),
        }
    }
}

impl Case {
    /// Whether the case's settings give these scale factors, or the first of them, since later ones may be being added.
    fn has_scale_factors(&self, scale_factors: &[f64]) -> bool {
        self.settings
            .simulation
            .scale_factors(self.start())
            .is_ok_and(|from_settings| scale_factors.starts_with(&from_settings))
    }
}
