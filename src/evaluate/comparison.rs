//! Gathers what a folder says of each of its models, and sets them side by side.

use itertools::Itertools;
use serde_json::{Map, Value, json};

use super::means::{MeanScores, table_cell};
use crate::catalog::TrainingRow;
use crate::dataset::Dataset;
use crate::error::Result;
use crate::model::{ModelCard, ModelFolder};

/// One model of a folder, with its training table and its mean scores on its own held-out runs.
pub(crate) struct ModelRecord {
    pub folder: ModelFolder,
    pub card: ModelCard,
    pub history: Vec<TrainingRow>,
    pub scores: MeanScores,
}

impl ModelRecord {
    /// Returns `None` if training has not begun in `folder`.
    pub(crate) fn read(folder: &ModelFolder) -> Result<Option<Self>> {
        let Some(card) = folder.try_card()? else { return Ok(None) };
        let tables = folder.tables(&card);
        let scores = MeanScores::of_saved(&card, &folder.output.root, &tables.held_out_scores()?)?;
        Ok(Some(Self { folder: folder.clone(), history: tables.best_history(), card, scores }))
    }

    /// Every model of `output`, with the current one first.
    pub(crate) fn all(output: &Dataset) -> Vec<Self> {
        of_each_model(output, Self::read).into_iter().flatten().collect()
    }

    pub(crate) fn status(&self) -> &'static str {
        match self.card.diverged_at {
            _ if self.folder.is_trained(&self.card) => "trained",
            Some(_) => "diverged",
            None => "unfinished",
        }
    }

    /// The data loss on the validation snapshots of the weights that were kept, or are the best so far.
    pub(crate) fn validation_loss(&self) -> Option<f64> {
        let competing = self.history.iter().filter_map(|row| Some((self.card.train.selection_loss(row)?, row)));
        competing.min_by(|a, b| a.0.total_cmp(&b.0))?.1.validation_loss
    }

    /// Each `[train]` setting that has a value, by its key.
    pub(crate) fn settings(&self) -> Map<String, Value> {
        let mut settings = json!(self.card.train);
        settings["learning_rate"] = self.card.train.peak_learning_rate().into();
        settings
            .as_object()
            .into_iter()
            .flatten()
            .filter(|entry| !entry.1.is_null())
            .map(|(key, value)| (key.clone(), value.clone()))
            .collect()
    }
}

/// Reads something of each model of `output`. One that is damaged is left out, since it must not hide the others.
pub(super) fn of_each_model<T>(output: &Dataset, read: impl Fn(&ModelFolder) -> Result<T>) -> Vec<T> {
    let read = |folder: &ModelFolder| {
        read(folder).inspect_err(|error| tracing::warn!("{} is left out, since {error}", folder.location)).ok()
    };
    ModelFolder::all(output).iter().filter_map(read).collect()
}

/// One model among several.
#[derive(Clone, Debug)]
pub struct ComparedModel {
    /// The name of its folder, which is `model` for the current one.
    pub name: String,
    /// The settings in which the models differ, with its values, such as `learning_rate = 0.001`.
    pub settings: String,
    /// `trained`, `unfinished` or `diverged`.
    pub status: &'static str,
    /// The data loss of its weights on the validation snapshots.
    pub validation_loss: Option<f64>,
    /// Its mean density error on its held-out snapshots.
    pub density_error: Option<f64>,
}

impl ComparedModel {
    /// Its validation loss and its density error, each with three digits or as a dash.
    pub fn cells(&self) -> [String; 2] {
        [self.validation_loss, self.density_error].map(table_cell)
    }
}

pub(crate) fn compare(records: &[ModelRecord]) -> Vec<ComparedModel> {
    let settings = records.iter().map(ModelRecord::settings).collect_vec();
    let keys = settings.iter().flat_map(Map::keys).unique();
    let differing = keys.filter(|&key| !settings.iter().map(|own| own.get(key)).all_equal()).collect_vec();
    let describe = |(record, own): (&ModelRecord, &Map<String, Value>)| ComparedModel {
        name: record.folder.name(),
        settings: differing.iter().filter_map(|&key| Some(format!("{key} = {}", own.get(key)?))).join(", "),
        status: record.status(),
        validation_loss: record.validation_loss(),
        density_error: record.scores.of_model("density"),
    };
    records.iter().zip(&settings).map(describe).collect()
}
