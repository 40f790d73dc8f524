//! `model/` and the two tables that belong to it.

use std::fs;
use std::path::{Path, PathBuf};

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::schedule::Split;
use super::settings::Train;
use crate::catalog::{Catalog, EvaluationRow, Row, TrainingRow};
use crate::dataset::{Case, Run};
use crate::durable;
use crate::error::{At, Error, Result};

/// The version of `model.json`, the weights and the checkpoint.
pub const MODEL_FORMAT: u32 = 1;
/// The one file that each of the model's tables has.
const PART: &str = "model";

/// `model.json`: what the weights are, and what they were trained on.
#[derive(Serialize, Deserialize)]
pub struct Card {
    format: u32,
    psistream_version: String,
    train: Train,
    cases: Vec<Case>,
    training_seeds: Vec<u64>,
    validation_seeds: Vec<u64>,
    held_out_seeds: Vec<u64>,
    /// Of everything that decides the weights and the scores.
    fingerprint: String,
}

impl Card {
    pub fn new(train: &Train, runs: &[Run], split: &Split) -> Self {
        let seeds = |part: &[usize]| part.iter().map(|&run| runs[run].realization.seed).dedup().collect();
        let cases = runs.iter().map(|run| &*run.case).unique_by(|case| &case.name).cloned().collect_vec();
        let decisive = serde_json::json!((
            Train { dataset: None, wait_seconds: 0.0, ..train.clone() },
            cases.iter().map(|case| (case.physics(), case.settings.simulation.allow_unresolved)).collect_vec(),
            runs.iter().map(|run| &run.id).collect_vec(),
        ));
        Self {
            format: MODEL_FORMAT,
            psistream_version: crate::VERSION.into(),
            train: train.clone(),
            cases,
            training_seeds: seeds(&split.training),
            validation_seeds: seeds(&split.validation),
            held_out_seeds: seeds(&split.held_out),
            fingerprint: crate::hash::of(decisive.to_string().as_bytes()),
        }
    }
}

#[derive(Clone)]
pub struct ModelFolder {
    path: PathBuf,
    catalog: Catalog,
}

impl ModelFolder {
    fn at(output: &Path) -> Self {
        Self { path: output.join("model"), catalog: Catalog::of(output) }
    }

    /// Checks the tables, and that the weights are a whole safetensors file.
    pub fn verify(output: &Path) -> Result<()> {
        let folder = Self::at(output);
        let whole = |bytes: Vec<u8>| safetensors::SafeTensors::deserialize(&bytes).map(drop).at(&folder.weights());
        durable::read(&folder.weights())?.map_or(Ok(()), whole).map_err(remove_it)?;
        folder.history().and(folder.scores()).map(drop)
    }

    /// The caller holds the claim on the model. One with another card is moved aside, with its tables.
    pub fn open(output: &Path, card: &Card) -> Result<Self> {
        let folder = Self::at(output);
        let card_path = folder.path.join("model.json");
        let held =
            durable::read(&card_path)?.and_then(|bytes| serde_json::from_slice::<serde_json::Value>(&bytes).ok());
        if held.as_ref().is_some_and(|held| held["fingerprint"] == card.fingerprint) {
            return Ok(folder);
        }
        let tables = [
            (TrainingRow::TABLE, folder.catalog.path::<TrainingRow>(PART)),
            (EvaluationRow::TABLE, folder.catalog.path::<EvaluationRow>(PART)),
        ];
        let traces =
            [&card_path, &folder.weights(), &folder.checkpoint(), &tables[0].1, &tables[1].1].map(|path| path.exists());
        if traces.contains(&true) {
            fs::create_dir_all(&folder.path).at(&folder.path)?;
            for (table, from) in tables {
                durable::unless_absent(fs::rename(&from, folder.path.join(format!("{table}.parquet")))).at(&from)?;
            }
            let aside = (1..)
                .map(|n| output.join(format!("model-{n}")))
                .find(|path| !path.exists())
                .expect("some name is free");
            fs::rename(&folder.path, &aside).at(&aside)?;
            tracing::warn!("the settings or the runs have changed, so the earlier model is now in {}", aside.display());
        }
        durable::write(&card_path, &serde_json::to_vec_pretty(card).at(&card_path)?)?;
        Ok(folder)
    }

    pub fn is_trained(&self) -> Result<bool> {
        let is_trained = self.weights().exists();
        if is_trained {
            // A crash just after the weights were saved leaves it.
            durable::remove(&self.checkpoint())?;
        }
        Ok(is_trained)
    }

    /// It is there once training has ended.
    pub fn weights(&self) -> PathBuf {
        self.path.join("weights.safetensors")
    }

    pub(super) fn checkpoint(&self) -> PathBuf {
        self.path.join("checkpoint.state")
    }

    pub(super) fn save_weights(&self, bytes: &[u8]) -> Result<()> {
        durable::write(&self.weights(), bytes)?;
        durable::remove(&self.checkpoint())
    }

    pub(super) fn history(&self) -> Result<Vec<TrainingRow>> {
        self.catalog.read(PART).map_err(remove_it)
    }

    /// Empty until the model has been scored.
    pub fn scores(&self) -> Result<Vec<EvaluationRow>> {
        self.catalog.read(PART).map_err(remove_it)
    }

    pub fn save<R: Row + Serialize + Clone>(&self, rows: &[R]) -> Result<()> {
        self.catalog.write(PART, rows.iter().cloned())
    }
}

fn remove_it(error: Error) -> Error {
    Error::Failed(format!("{error}\n  fix: remove that file, and run the same command again"))
}
