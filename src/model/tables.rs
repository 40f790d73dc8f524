//! Reads and writes a model's tables in the catalog: its training history, its scores on each dataset, and copies of
//! the rows of a dataset that it was trained from.

use itertools::Itertools;
use serde::Serialize;

use crate::catalog::{
    EvaluationPdfRow, EvaluationRow, EvaluationSpectrumRow, Row, RunRow, SnapshotRow, TRAINING_DATASET, TableFile,
    TrainingRow,
};
use crate::dataset::Dataset;
use crate::error::{Error, Result};
use crate::simulation::RunList;
use crate::storage::Location;

/// The name of the part that holds the training history, and the scores on the model's own runs.
const MODEL_PART: &str = "model";
/// Scores on another dataset are in a part whose name is this prefix and a hash of the dataset's name.
const OTHER_PART_PREFIX: &str = "other-";
const RUN_AGAIN: &str = "the pipeline's `run` command restores it, and does not train again";
/// The three tables of an evaluation, with the table of scores first.
const EVALUATION_TABLES: [&str; 3] = [EvaluationRow::TABLE, EvaluationSpectrumRow::TABLE, EvaluationPdfRow::TABLE];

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
    /// Whether the tables are in the output folder's catalog. An earlier model's tables are in that model's folder.
    pub is_current: bool,
    /// The model's id, which each file is written with and checked against. With `None`, any id is accepted.
    pub owner: Option<String>,
}

/// The name of the part that holds the scores on `dataset`, which is empty for the model's own runs.
fn part_of(dataset: &str) -> String {
    if dataset.is_empty() {
        MODEL_PART.into()
    } else {
        format!("{OTHER_PART_PREFIX}{:.16}", crate::hash::sha256(dataset.as_bytes()))
    }
}

fn is_evaluation_part(part: &str) -> bool {
    let is_hash = |hash: &str| hash.len() == 16 && hash.bytes().all(|digit| digit.is_ascii_hexdigit());
    part == MODEL_PART || part.strip_prefix(OTHER_PART_PREFIX).is_some_and(is_hash)
}

impl ModelTables {
    /// Where a file lies once its model has been moved aside.
    fn location_in_folder(&self, table: &str, part: &str) -> Location {
        self.folder.join(if part == MODEL_PART {
            format!("{table}.parquet")
        } else {
            format!("{table}.{part}.parquet")
        })
    }

    fn file_in_folder(&self, table: &'static str, part: &str) -> TableFile {
        TableFile { table, location: self.location_in_folder(table, part), owner: self.owner.clone() }
    }

    fn file(&self, table: &'static str, part: &str) -> TableFile {
        if self.is_current {
            self.output.catalog.file(table, part, self.owner.as_deref())
        } else {
            self.file_in_folder(table, part)
        }
    }

    /// Lists the table and the part of each file that exists.
    fn parts(&self) -> Result<Vec<(&'static str, String)>> {
        let mut parts = vec![(TrainingRow::TABLE, MODEL_PART.to_string())];
        parts.extend([RunRow::TABLE, SnapshotRow::TABLE].map(|table| (table, TRAINING_DATASET.into())));
        for table in EVALUATION_TABLES {
            let found = match self.is_current {
                true => self.output.catalog.parts(table)?,
                false => self.parts_in_folder(table)?,
            };
            parts.extend(found.into_iter().filter(|part| is_evaluation_part(part)).map(|part| (table, part)));
        }
        parts.retain(|(table, part)| self.file(table, part).location.exists());
        Ok(parts)
    }

    /// The parts of `table` that lie in the model's own folder.
    fn parts_in_folder(&self, table: &str) -> Result<Vec<String>> {
        let part = |name: &String| match name.strip_prefix(table)?.strip_suffix(".parquet")? {
            "" => Some(MODEL_PART.into()),
            rest => rest.strip_prefix('.').map(String::from),
        };
        Ok(self.folder.list()?.iter().filter_map(part).sorted().collect())
    }

    pub(crate) fn files(&self) -> Result<Vec<TableFile>> {
        Ok(self.parts()?.iter().map(|(table, part)| self.file(table, part)).collect())
    }

    pub(crate) fn move_into_folder(&self) -> Result<()> {
        self.parts()?
            .iter()
            .try_for_each(|(table, part)| self.file(table, part).location.rename(&self.location_in_folder(table, part)))
    }

    /// Moves the scores of a model that has become the current one from its folder into the catalog. Its training table
    /// is [copied](Self::repair_history) there, and the rows of its dataset are copied afresh.
    pub(crate) fn move_into_catalog(&self) -> Result<()> {
        let in_folder = Self { is_current: false, ..self.clone() };
        for (table, part) in in_folder.parts()?.into_iter().filter(|_| self.is_current) {
            let file = self.location_in_folder(table, &part);
            if EVALUATION_TABLES.contains(&table) {
                file.rename(&self.file(table, &part).location)?;
            } else if part == TRAINING_DATASET {
                file.remove()?;
            }
        }
        Ok(())
    }

    fn save<R: Row + Serialize>(&self, file: &TableFile, rows: &[R]) -> Result<()> {
        self.output.check_not_moved()?;
        file.write(rows)
    }

    /// The two copies of the training table. Only training again could remake it, so the model's folder holds a second
    /// copy.
    fn history_files(&self) -> [TableFile; 2] {
        [self.file_in_folder(TrainingRow::TABLE, MODEL_PART), self.file(TrainingRow::TABLE, MODEL_PART)]
    }

    pub(crate) fn save_history(&self, rows: &[TrainingRow]) -> Result<()> {
        self.history_files()[..1 + usize::from(self.is_current)].iter().try_for_each(|file| self.save(file, rows))
    }

    /// Saves only the copy of the training table that queries read. A checkpoint needs both.
    pub(crate) fn show_history(&self, rows: &[TrainingRow]) -> Result<()> {
        self.save(&self.file(TrainingRow::TABLE, MODEL_PART), rows)
    }

    /// Reads the longer of the training table's undamaged copies. The result is empty if neither can be read.
    pub(crate) fn best_history(&self) -> Vec<TrainingRow> {
        self.history_files().iter().filter_map(|file| file.read().ok()).max_by_key(Vec::len).unwrap_or_default()
    }

    pub(crate) fn history(&self) -> Result<Vec<TrainingRow>> {
        self.file(TrainingRow::TABLE, MODEL_PART).read().map_err(|error| error.with_fix(RUN_AGAIN))
    }

    /// Restores a damaged or missing copy of the training table from the other copy.
    pub(crate) fn repair_history(&self) -> Result<()> {
        let rows = self.best_history();
        if rows.is_empty() {
            tracing::warn!("both copies of the training table are lost; to train again, remove the model's weights");
            return Ok(());
        }
        let is_complete = |file: &TableFile| file.read::<TrainingRow>().is_ok_and(|copy| copy.len() == rows.len());
        self.history_files().iter().filter(|file| !is_complete(file)).try_for_each(|file| self.save(file, &rows))
    }

    /// The scores on the model's own runs; empty until it has been scored.
    pub(crate) fn held_out_scores(&self) -> Result<Vec<EvaluationRow>> {
        let mut rows: Vec<EvaluationRow> =
            self.file(EvaluationRow::TABLE, MODEL_PART).read().map_err(|error| error.with_fix(RUN_AGAIN))?;
        // In format 1, scores on another dataset were written to this same file.
        rows.retain(|row| row.dataset.is_empty());
        Ok(rows)
    }

    /// Whether the evaluation on the model's own runs exists, with all three tables undamaged.
    pub(crate) fn has_held_out_evaluation(&self) -> bool {
        let is_of_own_runs =
            |evaluation: EvaluationRows| evaluation.scores.first().is_some_and(|row| row.dataset.is_empty());
        EVALUATION_TABLES.iter().all(|table| self.file(table, MODEL_PART).location.exists())
            && self.evaluation(MODEL_PART).is_ok_and(is_of_own_runs)
    }

    fn evaluation(&self, part: &str) -> Result<EvaluationRows> {
        let [scores, spectra, pdf] = EVALUATION_TABLES.map(|table| self.file(table, part));
        let read = || Ok(EvaluationRows { scores: scores.read()?, spectra: spectra.read()?, pdf: pdf.read()? });
        read().map_err(|error: Error| error.with_fix(self.fix_for(part)))
    }

    /// Reads the evaluation on each dataset that the model was scored on, with its own runs first.
    pub(crate) fn evaluations(&self) -> Result<Vec<EvaluationRows>> {
        let parts = self.parts()?.into_iter().filter(|(table, _)| *table == EvaluationRow::TABLE);
        parts.map(|(_, part)| self.evaluation(&part)).filter_ok(|evaluation| !evaluation.scores.is_empty()).collect()
    }

    /// Replaces the evaluation on `dataset`. The scores are removed first and written last, so that they never stand
    /// beside the spectra of another evaluation.
    pub(crate) fn save_evaluation(
        &self,
        dataset: &str,
        EvaluationRows { scores, spectra, pdf }: &EvaluationRows,
    ) -> Result<()> {
        self.output.check_not_moved()?;
        let [scores_file, spectra_file, pdf_file] = EVALUATION_TABLES.map(|table| self.file(table, &part_of(dataset)));
        scores_file.location.remove()?;
        self.save(&spectra_file, spectra)?;
        self.save(&pdf_file, pdf)?;
        self.save(&scores_file, scores)
    }

    pub(crate) fn remove_evaluations(&self) -> Result<()> {
        let mut files = self.files()?.into_iter().filter(|file| EVALUATION_TABLES.contains(&file.table));
        files.try_for_each(|file| file.location.remove())
    }

    /// Copies what `dataset` says of its `runs`, so that the scores can be joined to it in a folder that has no runs.
    pub(crate) fn copy_dataset_rows(&self, dataset: &Dataset, runs: &RunList) -> Result<()> {
        self.copy_rows::<RunRow>(dataset, runs)?;
        self.copy_rows::<SnapshotRow>(dataset, runs)
    }

    fn copy_rows<R: Row + Serialize>(&self, dataset: &Dataset, runs: &RunList) -> Result<()> {
        let file = self.file(R::TABLE, TRAINING_DATASET);
        if file.location.exists() && file.check().is_ok() {
            return Ok(());
        }
        let rows: Vec<R> = runs.iter().map(|run| dataset.rows(&run)).flatten_ok().try_collect()?;
        self.save(&file, &rows)
    }

    /// Rewrites tables of format 1 as the tables `new`. Damaged tables are left for the `run` command to remake.
    pub(crate) fn migrate(&self, new: &Self) -> Result<()> {
        let history = self.best_history();
        if !history.is_empty() {
            new.save_history(&history)?;
        }
        let Some(mut evaluation) = self.evaluation(MODEL_PART).ok().filter(|evaluation| !evaluation.scores.is_empty())
        else {
            return Ok(());
        };
        let dataset = evaluation.scores[0].dataset.clone();
        evaluation.spectra.iter_mut().for_each(|row| row.dataset = Some(dataset.clone()));
        evaluation.pdf.iter_mut().for_each(|row| row.dataset = Some(dataset.clone()));
        new.save_evaluation(&dataset, &evaluation)?;
        if !dataset.is_empty() {
            EVALUATION_TABLES.iter().try_for_each(|table| self.file(table, MODEL_PART).location.remove())?;
        }
        Ok(())
    }

    fn fix_for(&self, part: &str) -> &'static str {
        if !self.is_current {
            "restore it, or remove it; the earlier model's weights do not need it"
        } else if part.starts_with(OTHER_PART_PREFIX) {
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
            .chain([(self.file_in_folder(TrainingRow::TABLE, MODEL_PART), self.fix_for(MODEL_PART))])
            .unique_by(|(file, _)| file.location.to_string());
        let mut errors = files.filter_map(|(file, fix)| Some(file.check().err()?.with_fix(fix))).collect_vec();
        let history = self.file(TrainingRow::TABLE, MODEL_PART).location;
        if is_trained && self.is_current && !history.exists() {
            errors.push(Error::file(&history, "it is missing").with_fix(RUN_AGAIN));
        }
        errors
    }
}
