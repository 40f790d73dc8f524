//! The pipelines that the binary carries, for `psistream init`.

use std::path::PathBuf;

use itertools::Itertools;

use crate::error::{Error, Result};
use crate::storage::Location;

/// An example pipeline that the library carries.
pub struct BundledPipeline {
    /// The stem of its file, such as `quickstart`.
    pub name: &'static str,
    text: &'static str,
}

macro_rules! bundle {
    ($($name:literal)*) => {
        &[$(BundledPipeline { name: $name, text: include_str!(concat!("../../pipelines/", $name, ".toml")) }),*]
    };
}

/// Every example pipeline.
pub const BUNDLED_PIPELINES: &[BundledPipeline] = bundle! {
    "quickstart" "ensemble" "from-disk" "mass-sweep" "large-box" "first-halo" "cold-twin" "zoom"
    "super-resolution" "evolution" "paper-task"
    "paper-super-resolution-data" "paper-super-resolution-sp" "paper-super-resolution-kdk"
    "paper-super-resolution-small" "paper-evolution-one" "paper-evolution-many" "paper-evolution-small"
};

/// The path and the contents of the spectrum table that some bundled pipelines read.
const SPECTRUM_TABLE: (&str, &str) = (
    "data/axioncamb_m2.5e-22_matterpower_z127.dat",
    include_str!("../../data/axioncamb_m2.5e-22_matterpower_z127.dat"),
);

impl BundledPipeline {
    /// The file's first line.
    pub fn summary(&self) -> &'static str {
        self.text.lines().next().unwrap_or_default().trim_start_matches("# ")
    }
}

/// Writes a bundled pipeline, and the table that it needs, into the current folder. Returns their paths.
pub fn write_bundled_pipeline(name: &str) -> Result<Vec<PathBuf>> {
    let Some(bundled) = BUNDLED_PIPELINES.iter().find(|bundled| bundled.name == name) else {
        let names = BUNDLED_PIPELINES.iter().map(|bundled| bundled.name).join(", ");
        return Err(Error::input(format!("no bundled pipeline is called {name:?}"), format!("use one of {names}")));
    };
    // In the repository, pipelines lie one folder below `data` and `out`.
    let mut files = vec![(PathBuf::from(format!("{name}.toml")), bundled.text.replace("\"../", "\""))];
    if bundled.text.contains(SPECTRUM_TABLE.0) {
        files.push((SPECTRUM_TABLE.0.into(), SPECTRUM_TABLE.1.into()));
    }
    let mut transaction = Location::new(".").begin();
    for (path, text) in &files {
        let file = Location::new(path);
        match file.read()? {
            None => transaction.write(&file, text.as_bytes())?,
            Some(existing) if existing == text.as_bytes() => {}
            Some(_) => {
                return Err(Error::input(
                    format!("{} already exists, and differs", path.display()),
                    "move it, or use another folder",
                ));
            }
        }
    }
    transaction.finish()?;
    Ok(files.into_iter().map(|(path, _)| path).collect())
}
