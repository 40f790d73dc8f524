//! Reads and writes the folder `model/`, and keeps its card, weights and checkpoint consistent.

use std::path::Path;

use itertools::Itertools;
use serde::Deserialize;

use super::card::{MODEL_FORMAT, ModelCard};
use super::settings::{Architecture, Task};
use super::tables::ModelTables;
use crate::dataset::Dataset;
use crate::error::{At, Error, Result};
use crate::hash;
use crate::simulation::RunList;
use crate::storage::{Location, checksum};

const CURRENT_FOLDER: &str = "model";
const CARD_FILE: &str = "model.json";
const CARD_FIX: &str = "restore it; or move its folder elsewhere, and the pipeline's `run` command trains a new model";

#[derive(Clone)]
pub(crate) struct ModelFolder {
    pub output: Dataset,
    /// `model/` in the output folder, or an earlier model beside it.
    pub location: Location,
}

impl ModelFolder {
    /// The folder of the current model in `output`.
    pub(crate) fn current(output: &Dataset) -> Self {
        Self::named(output, CURRENT_FOLDER)
    }

    fn named(output: &Dataset, name: impl AsRef<Path>) -> Self {
        Self { output: output.clone(), location: output.root.join(name) }
    }

    /// Finds the model of the output folder at `path`, or takes `path` itself if it is a model's folder.
    pub(crate) fn find(path: &Path) -> Self {
        let location = Location::new(path);
        if !location.join(CARD_FILE).exists() {
            return Self::current(&Dataset::new(location));
        }
        let path = crate::paths::resolved(path);
        Self::named(&Dataset::new(Location::new(path.with_file_name(""))), path.file_name().unwrap_or_default())
    }

    /// Lists the folders of the current model and of the earlier ones, where they exist.
    pub(crate) fn all(output: &Dataset) -> Vec<Self> {
        let numbered = |name: String| Some((name.strip_prefix("model-")?.parse::<u32>().ok()?, name));
        let names = output.root.list().into_iter().flatten().filter_map(numbered).sorted();
        let earlier = names.map(|(_, name)| Self::named(output, name));
        [Self::current(output)].into_iter().chain(earlier).filter(Self::exists).collect()
    }

    /// Whether this is an output folder's current model, whose tables are in that folder's catalog.
    pub(crate) fn is_current(&self) -> bool {
        self.location.path().ends_with(CURRENT_FOLDER) && self.output.has_manifest()
    }

    /// Whether this is any of an output folder's models, and not one that lies by itself.
    pub(crate) fn is_in_output(&self) -> bool {
        self.output.has_manifest() && Self::all(&self.output).iter().any(|other| other.name() == self.name())
    }

    /// Whether training has at least begun here.
    pub(crate) fn exists(&self) -> bool {
        self.location.exists()
    }

    /// Its folder's name, such as `model-1`.
    pub(crate) fn name(&self) -> String {
        self.location.path().file_name().unwrap_or_default().display().to_string()
    }

    /// Finds or begins the model of each of the `new` cards, which were made from `runs`, and returns their folders
    /// and their cards as far as those have been filled in. One of them becomes the current model, and any other is
    /// moved aside. The caller holds the claim on the model.
    pub(crate) fn open_all(output: &Dataset, new: Vec<ModelCard>, runs: &RunList) -> Result<Vec<(Self, ModelCard)>> {
        let current = Self::current(output);
        // An earlier model that is damaged is no obstacle, but the current one is.
        let current_card = current.try_card()?;
        let stored = Self::all(output).into_iter().filter_map(|folder| Some((folder.try_card().ok()??, folder)));
        let stored = stored.collect_vec();
        let find =
            |new| stored.iter().find(|(card, _)| card.is_same_model(new, runs)).map(|(_, folder)| folder.clone());
        let mut folders = new.iter().map(find).collect_vec();
        if !folders.iter().flatten().any(Self::is_current) {
            let aside = match folders[0].take() {
                Some(earlier) => earlier.swap_with_current()?,
                None => current.move_aside(current_card.as_ref())?,
            };
            folders[0] = Some(current);
            if let Some(Self { location, .. }) = aside {
                tracing::warn!("the settings or the runs have changed, so the earlier model is now in {location}");
            }
        }
        let open = |(folder, new): (Option<Self>, ModelCard)| {
            let folder = folder.unwrap_or_else(|| Self::first_free(output));
            if folder.try_card()?.is_none() {
                return folder.save_card(&new).map(|()| (folder, new));
            }
            folder.tables_of_any_model().move_into_catalog()?;
            folder.migrate()?;
            folder.update_card(|stored| stored.refresh(new)).map(|card| (folder, card))
        };
        folders.into_iter().zip(new).map(open).collect()
    }

    fn first_free(output: &Dataset) -> Self {
        let mut folders = (1..).map(|number| Self::named(output, format!("model-{number}")));
        folders.find(|folder| !folder.exists()).expect("some name is free")
    }

    /// Moves any model that is here, with its tables, to the first free folder `model-<number>`, and returns that.
    fn move_aside(&self, card: Option<&ModelCard>) -> Result<Option<Self>> {
        let tables = self.tables_of_any_model();
        let has_files = [self.card_file(), self.weights(), self.checkpoint()].iter().any(|path| path.exists());
        if !has_files && tables.files()?.is_empty() {
            return Ok(None);
        }
        if let Some(card) = card.filter(|card| self.is_trained(card)) {
            self.tables(card).repair_history()?;
        }
        tables.move_into_folder()?;
        let aside = Self::first_free(&self.output);
        self.location.rename(&aside.location).map(|()| Some(aside))
    }

    /// Makes this model the current one. Any model that was current takes this folder, which is then returned.
    pub(crate) fn swap_with_current(self) -> Result<Option<Self>> {
        self.output.check_not_moved()?;
        let current = Self::current(&self.output);
        let aside = current.move_aside(current.try_card()?.as_ref())?;
        self.location.rename(&current.location)?;
        current.tables_of_any_model().move_into_catalog()?;
        if let Some(card) = current.try_card()?.filter(|card| current.is_trained(card)) {
            current.tables(&card).repair_history()?;
        }
        aside.map(|aside| aside.location.rename(&self.location).map(|()| self)).transpose()
    }

    /// Brings a model of format 1 up to date. Its weights stay as they are, and its card is written last.
    pub(crate) fn migrate(&self) -> Result<()> {
        let Some(old) = self.try_card()?.filter(|card| card.format < MODEL_FORMAT) else { return Ok(()) };
        let weights_sha256 = self.weights().read()?.map(|bytes| hash::sha256(&bytes));
        let mut card = old.clone();
        card.format = MODEL_FORMAT;
        card.weights_sha256 = weights_sha256;
        self.tables(&old).migrate(&self.tables(&card))?;
        self.save_card(&card)
    }

    fn tables_owned_by(&self, owner: Option<&str>) -> ModelTables {
        ModelTables {
            output: self.output.clone(),
            folder: self.location.clone(),
            is_current: self.is_current(),
            owner: owner.map(String::from),
        }
    }

    pub(crate) fn tables(&self, card: &ModelCard) -> ModelTables {
        self.tables_owned_by(card.id())
    }

    /// The model's tables, with no check of which model wrote them. It is for listing them where the card may be
    /// damaged or gone.
    pub(crate) fn tables_of_any_model(&self) -> ModelTables {
        self.tables_owned_by(None)
    }

    /// The tables of the model whose card is here. Without a card, they are the [`Self::tables_of_any_model`].
    pub(crate) fn current_tables(&self) -> Result<ModelTables> {
        Ok(self.tables_owned_by(self.try_card()?.as_ref().and_then(ModelCard::id)))
    }

    /// Checks the card, the weights and the tables, and returns an error for each one that is damaged.
    pub(crate) fn verify(&self) -> Vec<Error> {
        let card = match self.try_card() {
            Ok(Some(card)) => card,
            Ok(None) if self.weights().exists() => {
                return vec![Error::file(self.card_file(), "it is missing").with_fix(CARD_FIX)];
            }
            Ok(None) => return Vec::new(),
            Err(error) => return vec![error],
        };
        let is_trained = self.is_trained(&card);
        let is_lost = card.weights_sha256.is_some() && card.reached.is_some() && !self.checkpoint().exists();
        let weights = (is_trained || is_lost).then(|| self.read_weights(&card).err()).flatten();
        weights.into_iter().chain(self.tables(&card).verify(is_trained)).collect()
    }

    fn card_file(&self) -> Location {
        self.location.join(CARD_FILE)
    }

    /// Reads the card, or returns `None` if training has not begun.
    pub(crate) fn try_card(&self) -> Result<Option<ModelCard>> {
        let path = self.card_file();
        let Some(bytes) = path.read()? else { return Ok(None) };
        #[derive(Deserialize)]
        struct Version {
            format: u32,
        }
        let format = serde_json::from_slice(&bytes).ok().map(|version: Version| version.format);
        let card = checksum::parse_json::<ModelCard>(&bytes, format, MODEL_FORMAT, path.path());
        card.and_then(|card| card.train.validate().at(&path).map(|()| Some(card)))
            .map_err(|error| error.with_fix(CARD_FIX))
    }

    /// Reads the card, and fails unless training has ended.
    pub(crate) fn card(&self) -> Result<ModelCard> {
        let is_complete = |card: &ModelCard| {
            let is_scaled = card.encoding.scaling.is_some() || card.train.network != Architecture::Paper;
            let has_range = card.reached.is_some() && (card.input_range.is_some() || card.train.task != Task::Refine);
            self.is_trained(card) && has_range && is_scaled && !card.cases.is_empty()
        };
        self.try_card()?.filter(is_complete).ok_or_else(|| {
            let problem = format!("{} holds no trained model", self.location);
            Error::input(problem, "give the output folder of a pipeline with [train], and `run` it to its end")
        })
    }

    fn save_card(&self, card: &ModelCard) -> Result<()> {
        self.output.check_not_moved()?;
        let text = serde_json::to_string_pretty(&checksum::json(card)).at(self.card_file())?;
        self.card_file().write_if_changed(&checksum::fill_in(text + "\n"))
    }

    /// Changes the card on disk, and returns it.
    pub(crate) fn update_card(&self, change: impl FnOnce(&mut ModelCard)) -> Result<ModelCard> {
        self.output.check_not_moved()?;
        let mut card = self.try_card()?.ok_or("it is missing").at(self.card_file())?;
        change(&mut card);
        self.save_card(&card).map(|()| card)
    }

    /// Whether training has ended. Weights count only if the card has a hash for them, or is of format 1; otherwise
    /// they are another model's.
    pub(crate) fn is_trained(&self, card: &ModelCard) -> bool {
        self.weights().exists() && (card.weights_sha256.is_some() || card.format == 1)
    }

    /// The file of the weights, which exists once training has ended.
    pub(crate) fn weights(&self) -> Location {
        self.location.join("weights.safetensors")
    }

    pub(crate) fn read_weights(&self, card: &ModelCard) -> Result<Vec<u8>> {
        let path = self.weights();
        let fix = "restore it; or, once it is removed, the pipeline's `run` command trains the model again";
        let bytes = path
            .read()
            .and_then(|bytes| bytes.ok_or("it is missing").at(&path))
            .map_err(|error| error.with_fix(fix))?;
        let checked = match &card.weights_sha256 {
            Some(expected) if *expected != hash::sha256(&bytes) => Err(checksum::MISMATCH).at(&path),
            _ => safetensors::SafeTensors::deserialize(&bytes).map(drop).at(&path),
        };
        checked.map(|()| bytes).map_err(|error| error.with_fix(fix))
    }

    pub(crate) fn checkpoint(&self) -> Location {
        self.location.join("checkpoint.state")
    }

    /// Removes the checkpoint, which a crash just after the weights were saved can leave behind.
    pub(crate) fn remove_checkpoint(&self) -> Result<()> {
        self.checkpoint().remove()
    }

    /// Saves the final weights. The scores of any earlier weights are removed before the new weights are written.
    pub(crate) fn save_weights(&self, bytes: &[u8]) -> Result<()> {
        self.output.check_not_moved()?;
        self.weights().remove()?;
        let card = self.update_card(|card| {
            card.weights_sha256 = Some(hash::sha256(bytes));
            card.validation_error = None;
        })?;
        self.tables(&card).remove_evaluations()?;
        self.weights().write(bytes)?;
        self.remove_checkpoint()
    }

    /// Saves the best weights of a training that diverged, and returns where they are.
    pub(crate) fn save_last_good(&self, bytes: &[u8]) -> Result<Location> {
        let path = self.location.join("last-good.safetensors");
        path.write(bytes).map(|()| path)
    }
}
