//! Warm starts: finds the model that `train.start_from` names, and takes its architecture.

use std::path::Path;

use serde_json::Value;

use super::card::{ModelCard, settings_affecting_weights};
use super::folder::ModelFolder;
use super::settings::TrainSettings;
use crate::error::{Error, Result};
use crate::paths;

const KEY: &str = "train.start_from";
/// The settings that the weights' shapes and meaning follow from.
const ARCHITECTURE: [&str; 6] = ["task", "network", "factor", "downsample", "channels", "blocks"];

/// A trained model that another starts from.
pub(crate) struct ParentModel {
    /// Its card, which has the hash of the weights even in format 1.
    pub card: ModelCard,
    pub weights: Vec<u8>,
}

impl ParentModel {
    /// Reads the model at `path`.
    ///
    /// That may be the output folder itself, to train its model for longer. If the model there is such a continuation,
    /// and is unfinished or one of the pipeline's own `trainings`, the parent is the earlier model that it started from.
    pub(crate) fn find(path: &Path, trainings: &[TrainSettings]) -> Result<Self> {
        let mut folder = ModelFolder::find(path);
        let card = begun_card(&folder)?;
        let names_itself =
            |start: &Path| paths::resolved(folder.output.root.join(start).path()) == paths::resolved(path);
        let is_own = |train| settings_affecting_weights(train) == settings_affecting_weights(&card.train);
        let is_continuation = card.train.start_from.as_deref().is_some_and(names_itself);
        if is_continuation && (!folder.is_trained(&card) || trainings.iter().any(is_own)) {
            let is_parent = |other: &ModelFolder| {
                other.read_trained().is_ok_and(|parent| parent.card.weights_sha256.as_deref() == card.parent_sha256())
            };
            let problem = format!("the model that {} started from is no longer beside it", folder.location);
            let lost = Error::setting(KEY, problem, "restore it, or give another model");
            folder = ModelFolder::all(&folder.output).into_iter().find(is_parent).ok_or(lost)?;
        }
        tracing::debug!(parent = %folder.location, "found the first weights");
        folder.read_trained().map_err(|error| error.in_setting(KEY))
    }
}

impl ModelFolder {
    fn read_trained(&self) -> Result<ParentModel> {
        let mut card = self.card()?;
        let weights = self.read_weights(&card)?;
        card.weights_sha256 = Some(crate::hash::sha256(&weights));
        Ok(ParentModel { card, weights })
    }
}

fn begun_card(folder: &ModelFolder) -> Result<ModelCard> {
    let fix = "give the output folder of a pipeline with [train], or a model's own folder, such as its model-1";
    folder.try_card()?.ok_or_else(|| Error::setting(KEY, format!("there is no model in {}", folder.location), fix))
}

impl TrainSettings {
    /// Takes the architecture of the model that `start_from` names, if there is one. A setting that `is_given` must
    /// agree with it.
    pub(crate) fn inherit_architecture(&mut self, is_given: impl Fn(&str) -> bool) -> Result<()> {
        let Some(path) = &self.start_from else { return Ok(()) };
        let parent = begun_card(&ModelFolder::find(path))?.train;
        let [mut own, theirs]: [Value; 2] = [&*self, &parent].map(|train| serde_json::json!(train));
        for name in ARCHITECTURE {
            let key = format!("train.{name}");
            if is_given(&key) && own[name] != theirs[name] {
                let problem = format!("it is {} here, and {} in the model of `start_from`", own[name], theirs[name]);
                return Err(Error::setting(&key, problem, "remove it, and that model's value is taken"));
            }
            own[name] = theirs[name].clone();
        }
        *self = serde_json::from_value(own).map_err(Error::failed)?;
        self.cells_per_mpc_h = self.cells_per_mpc_h.or(parent.cells_per_mpc_h);
        Ok(())
    }
}
