//! A model's files in the catalog: its training, its scores on each dataset, and the runs that it borrows.

use itertools::Itertools;
use serde::Serialize;

use crate::catalog::{
    EvaluationPdfRow, EvaluationRow, EvaluationSpectrumRow, Row, RunRow, SnapshotRow, TRAINING_DATASET, TableFile,
    TrainingRow,
};
use crate::dataset::Dataset;
use crate::error::{Error, Result};
use crate::simulation::Run;
use crate::storage::Location;

/// The part that holds the training, and the scores on the model's own runs.
const OWN: &str = "model";
/// Scores on another dataset are in a part of this name and a hash of the dataset's.
const OTHER: &str = "other-";
const RUN_AGAIN: &str = "the pipeline's `run` command restores it, and does not train again";
/// The scores come first.
const EVALUATIONS: [&str; 3] = [EvaluationRow::TABLE, EvaluationSpectrumRow::TABLE, EvaluationPdfRow::TABLE];

/// The rows of the three evaluation tables.
#[derive(Default)]
pub(crate) struct EvaluationRows {
    pub scores: Vec<EvaluationRow>,
    pub spectra: Vec<EvaluationSpectrumRow>,
    pub pdf: Vec<EvaluationPdfRow>,
}

impl EvaluationRows {
    pub(crate) fn extend(&mut self, other: Self) {
        self.scores.extend(other.scores);
        self.spectra.extend(other.spectra);
        self.pdf.extend(other.pdf);
    }
}

#[derive(Clone)]
pub(crate) struct ModelTables {
    pub output: Dataset,
    /// The model's own folder.
    pub folder: Location,
    /// Whether its tables are in the output folder's catalog. Those of an earlier model are in its own folder.
    pub is_current: bool,
    pub owner: Option<String>,
}

fn part_of(dataset: &str) -> String {
    if dataset.is_empty() { OWN.into() } else { format!("{OTHER}{:.16}", crate::hash::of(dataset.as_bytes())) }
}

fn is_evaluation(part: &str) -> bool {
    let is_hash = |hash: &str| hash.len() == 16 && hash.bytes().all(|digit| digit.is_ascii_hexdigit());
    part == OWN || part.strip_prefix(OTHER).is_some_and(is_hash)
}

impl ModelTables {
    /// Where a file lies once its model has been moved aside.
    fn location_in_folder(&self, table: &str, part: &str) -> Location {
        self.folder.join(if part == OWN { format!("{table}.parquet") } else { format!("{table}.{part}.parquet") })
    }

    fn file_in_folder(&self, table: &'static str, part: &str) -> TableFile {
        TableFile { table, location: self.location_in_folder(table, part), owner: self.owner.clone(), run_id: None }
    }

    fn file(&self, table: &'static str, part: &str) -> TableFile {
        if self.is_current {
            self.output.catalog.file(table, part, self.owner.as_deref())
        } else {
            self.file_in_folder(table, part)
        }
    }

    /// Each table and part that is there.
    fn parts(&self) -> Result<Vec<(&'static str, String)>> {
        let mut parts = vec![(TrainingRow::TABLE, OWN.to_string())];
        parts.extend([RunRow::TABLE, SnapshotRow::TABLE].map(|table| (table, TRAINING_DATASET.into())));
        for table in EVALUATIONS {
            let found = match self.is_current {
                true => self.output.catalog.parts(table)?,
                false => vec![OWN.into()],
            };
            parts.extend(found.into_iter().filter(|part| is_evaluation(part)).map(|part| (table, part)));
        }
        parts.retain(|(table, part)| self.file(table, part).location.exists());
        Ok(parts)
    }

    pub(crate) fn files(&self) -> Result<Vec<TableFile>> {
        Ok(self.parts()?.iter().map(|(table, part)| self.file(table, part)).collect())
    }

    pub(crate) fn move_into_folder(&self) -> Result<()> {
        self.parts()?
            .iter()
            .try_for_each(|(table, part)| self.file(table, part).location.rename(&self.location_in_folder(table, part)))
    }

    fn save<R: Row + Serialize + Clone>(&self, file: &TableFile, rows: &[R]) -> Result<()> {
        self.output.check_not_moved()?;
        file.write(rows.iter().cloned())
    }

    /// Only training again could remake that table, so the model's folder holds a second copy.
    fn histories(&self) -> [TableFile; 2] {
        [self.file_in_folder(TrainingRow::TABLE, OWN), self.file(TrainingRow::TABLE, OWN)]
    }

    pub(crate) fn save_history(&self, rows: &[TrainingRow]) -> Result<()> {
        self.histories().iter().try_for_each(|file| self.save(file, rows))
    }

    /// From the longer of the copies that are sound; empty if none is.
    pub(crate) fn best_history(&self) -> Vec<TrainingRow> {
        self.histories().iter().filter_map(|file| file.read().ok()).max_by_key(Vec::len).unwrap_or_default()
    }

    pub(crate) fn history(&self) -> Result<Vec<TrainingRow>> {
        self.file(TrainingRow::TABLE, OWN).read().map_err(|error| error.with_fix(RUN_AGAIN))
    }

    /// Writes a copy of the training table that is damaged or missing from the other.
    pub(crate) fn repair_history(&self) -> Result<()> {
        let rows = self.best_history();
        if rows.is_empty() {
            tracing::warn!("both copies of the training table are lost; to train again, remove the model's weights");
            return Ok(());
        }
        let is_whole = |file: &TableFile| file.read::<TrainingRow>().is_ok_and(|own| own.len() == rows.len());
        self.histories().iter().filter(|file| !is_whole(file)).try_for_each(|file| self.save(file, &rows))
    }

    /// The scores on the model's own runs; empty until it has been scored.
    pub(crate) fn own_scores(&self) -> Result<Vec<EvaluationRow>> {
        let mut rows: Vec<EvaluationRow> =
            self.file(EvaluationRow::TABLE, OWN).read().map_err(|error| error.with_fix(RUN_AGAIN))?;
        // In format 1, scores on another dataset took their place.
        rows.retain(|row| row.dataset.is_empty());
        Ok(rows)
    }

    /// Whether those are there, in three sound tables.
    pub(crate) fn has_own_evaluation(&self) -> bool {
        let is_own = |all: EvaluationRows| all.scores.first().is_some_and(|row| row.dataset.is_empty());
        EVALUATIONS.iter().all(|table| self.file(table, OWN).location.exists())
            && self.evaluation(OWN).is_ok_and(is_own)
    }

    fn evaluation(&self, part: &str) -> Result<EvaluationRows> {
        let [scores, spectra, pdf] = EVALUATIONS.map(|table| self.file(table, part));
        let read = || Ok(EvaluationRows { scores: scores.read()?, spectra: spectra.read()?, pdf: pdf.read()? });
        read().map_err(|error: Error| error.with_fix(self.fix_for(part)))
    }

    /// One for each dataset that the model was scored on, with its own runs first.
    pub(crate) fn evaluations(&self) -> Result<Vec<EvaluationRows>> {
        let parts = self.parts()?.into_iter().filter(|(table, _)| *table == EvaluationRow::TABLE);
        parts.map(|(_, part)| self.evaluation(&part)).filter_ok(|all| !all.scores.is_empty()).collect()
    }

    /// Replaces the scores on that dataset. They go first and come last, so they never stand beside other spectra.
    pub(crate) fn save_evaluation(
        &self,
        dataset: &str,
        EvaluationRows { scores, spectra, pdf }: &EvaluationRows,
    ) -> Result<()> {
        self.output.check_not_moved()?;
        let files = EVALUATIONS.map(|table| self.file(table, &part_of(dataset)));
        files[0].location.remove()?;
        self.save(&files[1], spectra)?;
        self.save(&files[2], pdf)?;
        self.save(&files[0], scores)
    }

    pub(crate) fn remove_evaluations(&self) -> Result<()> {
        let mut files = self.files()?.into_iter().filter(|file| EVALUATIONS.contains(&file.table));
        files.try_for_each(|file| file.location.remove())
    }

    /// Copies what `dataset` says of its `runs`, so that the scores can be joined to it in a folder that has no runs.
    pub(crate) fn copy_dataset_rows(&self, dataset: &Dataset, runs: &[Run]) -> Result<()> {
        self.copy_rows::<RunRow>(dataset, runs)?;
        self.copy_rows::<SnapshotRow>(dataset, runs)
    }

    fn copy_rows<R: Row + Serialize + Clone>(&self, dataset: &Dataset, runs: &[Run]) -> Result<()> {
        let file = self.file(R::TABLE, TRAINING_DATASET);
        if file.location.exists() && file.check().is_ok() {
            return Ok(());
        }
        let rows: Vec<R> = runs.iter().map(|run| dataset.rows(run)).flatten_ok().try_collect()?;
        self.save(&file, &rows)
    }

    /// Writes the tables of format 1 again as those of `new`. Damaged ones are left, for `run` to remake.
    pub(crate) fn migrate(&self, new: &Self) -> Result<()> {
        let history = self.best_history();
        if !history.is_empty() {
            new.save_history(&history)?;
        }
        let Some(mut all) = self.evaluation(OWN).ok().filter(|all| !all.scores.is_empty()) else { return Ok(()) };
        let dataset = all.scores[0].dataset.clone();
        all.spectra.iter_mut().for_each(|row| row.dataset = Some(dataset.clone()));
        all.pdf.iter_mut().for_each(|row| row.dataset = Some(dataset.clone()));
        new.save_evaluation(&dataset, &all)?;
        if !dataset.is_empty() {
            EVALUATIONS.iter().try_for_each(|table| self.file(table, OWN).location.remove())?;
        }
        Ok(())
    }

    fn fix_for(&self, part: &str) -> &'static str {
        if !self.is_current {
            "restore it, or remove it; the earlier model's weights do not need it"
        } else if part.starts_with(OTHER) {
            "repeat the `evaluate --dataset` command that wrote it, or remove it"
        } else {
            RUN_AGAIN
        }
    }

    pub(crate) fn verify(&self, is_trained: bool) -> Vec<Error> {
        let parts = match self.parts() {
            Ok(parts) => parts,
            Err(error) => return vec![error],
        };
        let files = parts.iter().map(|(table, part)| (self.file(table, part), self.fix_for(part)));
        let files = files
            .chain([(self.file_in_folder(TrainingRow::TABLE, OWN), self.fix_for(OWN))])
            .unique_by(|(file, _)| file.location.to_string());
        let mut errors = files.filter_map(|(file, fix)| Some(file.check().err()?.with_fix(fix))).collect_vec();
        let history = self.file(TrainingRow::TABLE, OWN).location;
        if is_trained && self.is_current && !history.exists() {
            errors.push(Error::file(&history, "it is missing").with_fix(RUN_AGAIN));
        }
        errors
    }
}
