//! Making an output folder, or adding to one, before any run is written.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::PathBuf;

use itertools::Itertools;

use super::{Case, Claim, Dataset, Manifest, Run};
use crate::catalog::{Row, RunRow, SnapshotRow, TRAINING_DATASET};
use crate::error::{At, Error, Result};
use crate::{durable, seal};

/// The last pipeline that ran in the folder.
pub const RECORD: &str = "pipeline.toml";
/// Claims that are not on runs start with a character that no run id can.
const WRITERS: &str = "_writers";
const ELSEWHERE: &str = "give another folder with `--out`; nothing was changed";

/// What a command brings to a folder.
pub struct Additions<'a> {
    pub manifest: &'a Manifest,
    /// Where each case's input file is now, by the path of its copy in the folder.
    pub inputs: &'a BTreeMap<PathBuf, PathBuf>,
    pub record: Option<&'a str>,
}

impl Dataset {
    /// The folder's manifest with `planned` added, if that is allowed. Nothing is written.
    pub fn extended(&self, planned: &Manifest) -> Result<Manifest> {
        let folder = self.path.display();
        if self.path.is_file() {
            return Err(Error::input(format!("{folder} is a file"), ELSEWHERE));
        }
        // Listed first: another process writes the manifest before anything else.
        let entries = durable::unless_absent(self.path.read_dir()).at(&self.path)?.into_iter().flatten().flatten();
        let foreign = entries
            .map(|entry| entry.file_name())
            .find(|name| !name.as_encoded_bytes().starts_with(b".") && name != "lost+found");
        let mut manifest = match (self.try_manifest()?, foreign) {
            (Some(manifest), _) => manifest,
            (None, Some(name)) if !self.has_lost_its_manifest() => {
                return Err(Error::input(format!("{folder} holds {name:?}, and is not a psistream folder"), ELSEWHERE));
            }
            (None, _) => Manifest::new(Vec::new()),
        };
        let is_in_use = Claim::is_shared(self, WRITERS);
        // This version migrates a folder before it takes that claim.
        if is_in_use && manifest.psistream_format == 1 && self.manifest()?.psistream_format == 1 {
            let problem = format!("an earlier version of psistream is writing {folder}");
            return Err(Error::input(problem, "let it end, or stop it; nothing was changed"));
        }
        if !planned.cases.is_empty() && !is_in_use {
            self.forget_unstarted(&mut manifest, planned);
        }
        self.review_revisions(&mut manifest);
        manifest
            .extend(planned)
            .map_err(|lines| Error::input(format!("{folder} holds runs with other settings:{lines}"), ELSEWHERE))?;
        manifest.check()?;
        Ok(manifest)
    }

    /// A new manifest is safe there, since each run's files name the case that they belong to.
    fn has_lost_its_manifest(&self) -> bool {
        let has_table = |table| self.catalog.parts(table).is_ok_and(|parts| !parts.is_empty());
        has_table(RunRow::TABLE) && has_table(SnapshotRow::TABLE)
    }

    /// Runs that an earlier command listed but never began must not bind the next: it may be the
    /// very command that corrects their settings. Cases that are planned again stay beside those that have begun,
    /// and so keep the same revision of the spectrum.
    fn forget_unstarted(&self, manifest: &mut Manifest, planned: &Manifest) {
        let runs = manifest.runs();
        let begun: HashSet<_> = runs.iter().filter(|run| self.has_begun(run)).map(|run| &run.id).collect();
        manifest.cases.iter_mut().for_each(|entry| entry.runs.retain(|run| begun.contains(&run.id)));
        let planned: HashMap<_, _> = planned.cases.iter().map(|entry| (&entry.case.name, &entry.case)).collect();
        let is_planned =
            |case: &Case| planned.get(&case.name).is_some_and(|planned| planned.physics() == case.physics());
        manifest.cases.retain(|entry| !entry.runs.is_empty() || (!begun.is_empty() && is_planned(&entry.case)));
    }

    fn has_begun(&self, run: &Run) -> bool {
        self.tables(run).iter().any(|file| file.path.exists())
            || self.restart_path(run).exists()
            || self.group(run).has_first_shard()
    }

    /// Creates or extends the folder, brings it to today's format, and returns its manifest. From then
    /// on, no other process can take the planned runs off the list.
    ///
    /// Taking the claim writes to the folder, so call [`Self::extended`] first to refuse a foreign one.
    pub fn adopt(&self, additions: &Additions, is_stopping: &dyn Fn() -> bool) -> Result<Manifest> {
        let _claim = Claim::wait(self, "_manifest", is_stopping)?;
        let mut manifest = self.extended(additions.manifest)?;
        // The manifest comes first, since a folder with anything else and no manifest is foreign. One of
        // format 1 is saved by its migration, which needs the inputs.
        if manifest.psistream_format == super::FORMAT_VERSION {
            self.save_manifest(&manifest)?;
        }
        for case in additions.manifest.cases.iter().map(|entry| &entry.case).unique_by(|case| case.input()) {
            self.copy_input(case, additions.inputs)?;
        }
        self.migrate(&mut manifest)?;
        manifest.cases.iter().try_for_each(|entry| self.mend_spectrum(entry))?;
        if let Some(record) = additions.record {
            durable::update(&self.path.join(RECORD), &seal::text(record))?;
        }
        if !manifest.cases.is_empty() {
            self.drop_borrowed_rows(&manifest)?;
        }
        let _ = self.lease.set(Claim::share(self, WRITERS, is_stopping)?);
        Ok(manifest)
    }

    /// Those of a model's dataset would be counted among the folder's own runs.
    fn drop_borrowed_rows(&self, manifest: &Manifest) -> Result<()> {
        if manifest.cases.iter().flat_map(|entry| &entry.runs).any(|run| run.id == TRAINING_DATASET) {
            return Ok(());
        }
        let remove = |table| durable::remove(&self.catalog.file(table, TRAINING_DATASET, None).path);
        [RunRow::TABLE, SnapshotRow::TABLE].into_iter().try_for_each(remove)
    }
}
