//! The `[publish]` table, which says who made a dataset and how it may be used.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

/// What the dataset card, `README.md` in the output folder, says beside its contents.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Publication {
    /// The dataset's name, as in `title = "Fuzzy boxes across masses"`.
    pub title: Option<String>,
    /// A few sentences on it, as in `description = "Training data for super-resolution."`.
    pub description: Option<String>,
    /// A list of names, each in quotes, as in `authors = ["The name of your group"]`.
    pub authors: Vec<String>,
    /// Its licence, best as an SPDX identifier, as in `licence = "CC-BY-4.0"`. The key may be spelt `license`.
    #[serde(alias = "license")]
    pub licence: Option<String>,
    /// Its DOI, as in `doi = "10.5281/zenodo.0000000"`.
    pub doi: Option<String>,
    /// The DOI of the dataset that this one is a part of. `psistream copy` sets it.
    pub part_of: Option<String>,
}

impl Publication {
    /// Checks the DOIs, and takes off the `doi:` or the resolver's address that they are often copied with.
    pub(crate) fn validate(&mut self) -> Result<()> {
        for (key, doi) in [("publish.doi", &mut self.doi), ("publish.part_of", &mut self.part_of)] {
            let Some(doi) = doi else { continue };
            let bare = doi.find("10.").map(|start| doi[start..].trim());
            match bare.filter(|bare| bare.contains('/') && !bare.contains(char::is_whitespace)) {
                Some(bare) => *doi = bare.into(),
                None => {
                    return Err(Error::setting(
                        key,
                        format!("{doi:?} is no DOI"),
                        "give one like 10.5281/zenodo.0000000",
                    ));
                }
            }
        }
        Ok(())
    }

    /// The publication of a part of this dataset, which the DOI does not name.
    pub(crate) fn of_part(self) -> Self {
        Self { doi: None, part_of: self.doi.or(self.part_of), ..self }
    }
}
