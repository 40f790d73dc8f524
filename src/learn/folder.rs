//! `model/` and the tables that belong to it.

use std::fs;
use std::path::{Path, PathBuf};

use serde::Serialize;

use super::card::{Card, MODEL_FORMAT};
use super::evaluate::Evaluation;
use super::settings::Architecture;
use crate::catalog::{Catalog, EvaluationPdfRow, EvaluationRow, EvaluationSpectrumRow, Row, TrainingRow};
use crate::durable;
use crate::error::{At, Error, Result};

/// The one file that each of the model's tables has.
const PART: &str = "model";

#[derive(Clone)]
pub struct ModelFolder {
    path: PathBuf,
    catalog: Catalog,
}

impl ModelFolder {
    pub fn at(output: &Path) -> Self {
        Self { path: output.join("model"), catalog: Catalog::of(output) }
    }

    /// Checks the tables, and that the weights are a whole safetensors file.
    pub fn verify(&self) -> Result<()> {
        let whole = |bytes: Vec<u8>| safetensors::SafeTensors::deserialize(&bytes).map(drop).at(&self.weights());
        durable::read(&self.weights())?.map_or(Ok(()), whole).map_err(remove_it)?;
        self.rows::<EvaluationSpectrumRow>().and(self.rows::<EvaluationPdfRow>())?;
        self.history().and(self.rows::<EvaluationRow>()).map(drop)
    }

    /// The caller holds the claim on the model. One with another card is moved aside, with its
    /// tables. Returns the card as far as it has been filled in.
    pub fn open(output: &Path, card: Card) -> Result<(Self, Card)> {
        let folder = Self::at(output);
        let held = durable::read(&folder.card_path())?.and_then(|bytes| serde_json::from_slice::<Card>(&bytes).ok());
        if let Some(mut held) = held.filter(|held| held.fingerprint == card.fingerprint) {
            if held.train.dataset != card.train.dataset {
                held.train.dataset = card.train.dataset;
                folder.save_card(&held)?;
            }
            return Ok((folder, held));
        }
        let tables = [
            folder.table::<TrainingRow>(),
            folder.table::<EvaluationRow>(),
            folder.table::<EvaluationSpectrumRow>(),
            folder.table::<EvaluationPdfRow>(),
        ];
        let files = [folder.card_path(), folder.weights(), folder.checkpoint()];
        if files.iter().chain(tables.iter().map(|(_, path)| path)).any(|path| path.exists()) {
            fs::create_dir_all(&folder.path).at(&folder.path)?;
            for (table, from) in tables {
                durable::unless_absent(fs::rename(&from, folder.path.join(format!("{table}.parquet")))).at(&from)?;
            }
            let aside = (1..).map(|n| output.join(format!("model-{n}"))).find(|path| !path.exists());
            let aside = aside.expect("some name is free");
            fs::rename(&folder.path, &aside).at(&aside)?;
            tracing::warn!("the settings or the runs have changed, so the earlier model is now in {}", aside.display());
        }
        folder.save_card(&card)?;
        Ok((folder, card))
    }

    fn table<R: Row>(&self) -> (&'static str, PathBuf) {
        (R::TABLE, self.catalog.path::<R>(PART))
    }

    fn card_path(&self) -> PathBuf {
        self.path.join("model.json")
    }

    /// Whether training has at least begun here.
    pub fn exists(&self) -> bool {
        self.path.exists()
    }

    /// That of a model whose training has ended.
    pub(super) fn card(&self) -> Result<Card> {
        let path = self.card_path();
        let unfinished = || {
            let problem = format!("{} holds no trained model", self.path.display());
            Error::input(problem, "give the output folder of a pipeline with [train], and `run` it to its end")
        };
        let bytes = durable::read(&path)?.filter(|_| self.weights().exists()).ok_or_else(unfinished)?;
        let value: serde_json::Value = serde_json::from_slice(&bytes).at(&path)?;
        if value["format"].as_u64() > Some(MODEL_FORMAT.into()) {
            return Err(Error::input(format!("{} is from a later psistream", path.display()), "upgrade psistream"));
        }
        let card: Card = serde_json::from_value(value).at(&path)?;
        card.train.validate().at(&path)?;
        let is_scaled = card.scaling.is_some() || card.train.network == Architecture::Envelope;
        if card.reached.is_some() && is_scaled && !card.cases.is_empty() { Ok(card) } else { Err(unfinished()) }
    }

    pub fn save_card(&self, card: &Card) -> Result<()> {
        durable::write(&self.card_path(), &serde_json::to_vec_pretty(card).at(&self.card_path())?)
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

    pub(super) fn save_last_good(&self, bytes: &[u8]) -> Result<PathBuf> {
        let path = self.path.join("last-good.safetensors");
        durable::write(&path, bytes).map(|()| path)
    }

    pub(super) fn history(&self) -> Result<Vec<TrainingRow>> {
        self.rows()
    }

    /// Empty until that table has been written.
    pub fn rows<R: Row>(&self) -> Result<Vec<R>> {
        self.catalog.read(PART).map_err(remove_it)
    }

    pub(super) fn save<R: Row + Serialize + Clone>(&self, rows: &[R]) -> Result<()> {
        self.catalog.write(PART, rows.iter().cloned())
    }

    /// The scores go first and come last, so they never stand beside another evaluation's spectra.
    pub fn save_evaluation(&self, Evaluation { scores, spectra, pdf }: &Evaluation) -> Result<()> {
        durable::remove(&self.table::<EvaluationRow>().1)?;
        self.save(spectra).and_then(|()| self.save(pdf)).and_then(|()| self.save(scores))
    }
}

fn remove_it(error: Error) -> Error {
    Error::Failed(format!("{error}\n  fix: remove that file, and run the same command again"))
}
