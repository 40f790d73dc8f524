//! `model/`: the card, the weights and the checkpoint, and how they are kept consistent.

use std::fs;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::card::{Card, MODEL_FORMAT};
use super::settings::{Architecture, Train};
use super::tables::ModelTables;
use crate::dataset::{Dataset, Run};
use crate::error::{At, Error, Result};
use crate::seal;
use crate::{durable, hash};

const CURRENT: &str = "model";
const CARD: &str = "model.json";
const CARD_FIX: &str = "restore it; or move its folder elsewhere, and the pipeline's `run` command trains a new model";

#[derive(Clone)]
pub struct ModelFolder {
    pub output: Dataset,
    /// `model/` in the output folder, or an earlier model beside it.
    pub path: PathBuf,
}

impl ModelFolder {
    pub fn at(output: &Dataset) -> Self {
        Self { output: output.clone(), path: output.path.join(CURRENT) }
    }

    /// That of an output folder, or `path` itself if it is a model's folder.
    pub fn find(path: &Path) -> Self {
        if !path.join(CARD).exists() {
            return Self::at(&Dataset::at(path));
        }
        let path = path.canonicalize().unwrap_or_else(|_| path.into());
        Self { output: Dataset::at(&path.with_file_name("")), path }
    }

    /// The current model and the earlier ones, as far as they are there.
    pub fn all(output: &Dataset) -> Vec<Self> {
        let is_model = |name: &str| name.strip_prefix("model-").is_some_and(|number| number.parse::<u32>().is_ok());
        let entries = output.path.read_dir().into_iter().flatten().flatten();
        let earlier = entries.filter(|entry| entry.file_name().to_str().is_some_and(is_model));
        let earlier = earlier.map(|entry| Self { output: output.clone(), path: entry.path() });
        [Self::at(output)].into_iter().chain(earlier).filter(Self::exists).collect()
    }

    /// Whether its tables are those of the output folder's catalog.
    pub fn is_current(&self) -> bool {
        self.path.ends_with(CURRENT) && self.output.has_manifest()
    }

    /// Whether training has at least begun here.
    pub fn exists(&self) -> bool {
        self.path.exists()
    }

    /// Opens the model that `train` makes of `runs`, and returns its card as far as it has been filled in. Any
    /// other model is moved aside, with its tables. The caller holds the claim on the model.
    pub fn open(output: &Dataset, train: &Train, runs: &[Run]) -> Result<(Self, Card)> {
        let folder = Self::at(output);
        let card = Card::new(train, runs, &output.path);
        match folder.try_card()? {
            Some(held) if held.is_made_by(train, runs) => {
                folder.migrate()?;
                let card = folder.update_card(|held| held.refresh(card))?;
                return Ok((folder, card));
            }
            Some(held) if folder.is_trained(&held) => {
                folder.tables(&held).mend_history()?;
                folder.move_aside()?;
            }
            _ => folder.move_aside()?,
        }
        folder.save_card(&card)?;
        Ok((folder, card))
    }

    fn move_aside(&self) -> Result<()> {
        let tables = self.unowned_tables();
        let is_used = [self.card_path(), self.weights(), self.checkpoint()].iter().any(|path| path.exists());
        if !is_used && tables.files()?.is_empty() {
            return Ok(());
        }
        fs::create_dir_all(&self.path).at(&self.path)?;
        tables.move_into_folder()?;
        let aside = (1..).map(|n| self.output.path.join(format!("model-{n}"))).find(|path| !path.exists());
        let aside = aside.expect("some name is free");
        fs::rename(&self.path, &aside).at(&aside)?;
        tracing::warn!("the settings or the runs have changed, so the earlier model is now in {}", aside.display());
        Ok(())
    }

    /// Brings a model of format 1 up to date. Its weights stay as they are, and its card is written last.
    pub fn migrate(&self) -> Result<()> {
        let Some(old) = self.try_card()?.filter(|card| card.format < MODEL_FORMAT) else { return Ok(()) };
        let weights_sha256 = durable::read(&self.weights())?.map(|bytes| hash::of(&bytes));
        let mut card = old.clone();
        (card.format, card.weights_sha256) = (MODEL_FORMAT, weights_sha256);
        self.tables(&old).migrate(&self.tables(&card))?;
        self.save_card(&card)
    }

    pub fn tables(&self, card: &Card) -> ModelTables {
        ModelTables::new(self, card.id())
    }

    /// For listing them where the card may be damaged or gone.
    pub fn unowned_tables(&self) -> ModelTables {
        ModelTables::new(self, None)
    }

    /// Those of the card that is here, if there is one.
    pub fn current_tables(&self) -> Result<ModelTables> {
        Ok(ModelTables::new(self, self.try_card()?.as_ref().and_then(Card::id)))
    }

    /// A line for each thing that is damaged.
    pub fn verify(&self) -> Vec<Error> {
        let card = match self.try_card() {
            Ok(Some(card)) => card,
            Ok(None) if self.weights().exists() => {
                return vec![Error::File { path: self.card_path(), cause: "it is missing".into() }.with_fix(CARD_FIX)];
            }
            Ok(None) => return Vec::new(),
            Err(error) => return vec![error],
        };
        let is_trained = self.is_trained(&card);
        let is_lost = card.weights_sha256.is_some() && card.reached.is_some() && !self.checkpoint().exists();
        let weights = (is_trained || is_lost).then(|| self.read_weights(&card).err()).flatten();
        weights.into_iter().chain(self.tables(&card).verify(is_trained)).collect()
    }

    fn card_path(&self) -> PathBuf {
        self.path.join(CARD)
    }

    /// `None` if training has not begun.
    pub fn try_card(&self) -> Result<Option<Card>> {
        let path = self.card_path();
        let Some(bytes) = durable::read(&path)? else { return Ok(None) };
        #[derive(Deserialize)]
        struct Version {
            format: u32,
        }
        let format = serde_json::from_slice(&bytes).ok().map(|version: Version| version.format);
        let card = seal::parse_json::<Card>(&bytes, format, MODEL_FORMAT, &path);
        card.and_then(|card| card.train.validate().at(&path).map(|()| Some(card)))
            .map_err(|error| error.with_fix(CARD_FIX))
    }

    /// That of a model whose training has ended.
    pub(super) fn card(&self) -> Result<Card> {
        let is_whole = |card: &Card| {
            let is_scaled = card.scaling.is_some() || card.train.network == Architecture::Envelope;
            self.is_trained(card) && card.reached.is_some() && is_scaled && !card.cases.is_empty()
        };
        self.try_card()?.filter(is_whole).ok_or_else(|| {
            let problem = format!("{} holds no trained model", self.path.display());
            Error::input(problem, "give the output folder of a pipeline with [train], and `run` it to its end")
        })
    }

    fn save_card(&self, card: &Card) -> Result<()> {
        self.output.check_lease()?;
        durable::update(&self.card_path(), &seal::seal(format!("{:#}\n", seal::json(card))))
    }

    /// Changes the card on disk, and returns it.
    pub fn update_card(&self, change: impl FnOnce(&mut Card)) -> Result<Card> {
        self.output.check_lease()?;
        let mut card = self.try_card()?.ok_or("it is missing").at(&self.card_path())?;
        change(&mut card);
        self.save_card(&card).map(|()| card)
    }

    /// Weights that the card does not name are another model's.
    pub fn is_trained(&self, card: &Card) -> bool {
        self.weights().exists() && (card.weights_sha256.is_some() || card.format == 1)
    }

    /// It is there once training has ended.
    pub fn weights(&self) -> PathBuf {
        self.path.join("weights.safetensors")
    }

    pub(super) fn read_weights(&self, card: &Card) -> Result<Vec<u8>> {
        let path = self.weights();
        let fix = "restore it; or, once it is removed, the pipeline's `run` command trains the model again";
        let bytes = fs::read(&path).at(&path).map_err(|error| error.with_fix(fix))?;
        let checked = match &card.weights_sha256 {
            Some(expected) if *expected != hash::of(&bytes) => Err(seal::BROKEN).at(&path),
            _ => safetensors::SafeTensors::deserialize(&bytes).map(drop).at(&path),
        };
        checked.map(|()| bytes).map_err(|error| error.with_fix(fix))
    }

    pub(super) fn checkpoint(&self) -> PathBuf {
        self.path.join("checkpoint.state")
    }

    /// A crash just after the weights were saved leaves it.
    pub fn remove_checkpoint(&self) -> Result<()> {
        durable::remove(&self.checkpoint())
    }

    /// Scores of earlier weights go first, and the weights come last.
    pub(super) fn save_weights(&self, bytes: &[u8]) -> Result<()> {
        self.output.check_lease()?;
        durable::remove(&self.weights())?;
        let card = self.update_card(|card| card.weights_sha256 = Some(hash::of(bytes)))?;
        self.tables(&card).remove_evaluations()?;
        durable::write(&self.weights(), bytes)?;
        self.remove_checkpoint()
    }

    pub(super) fn save_last_good(&self, bytes: &[u8]) -> Result<PathBuf> {
        let path = self.path.join("last-good.safetensors");
        durable::write(&path, bytes).map(|()| path)
    }
}
