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
    "quickstart" "ensemble" "from-disk" "mass-sweep" "stream" "learning-rates" "large-box" "first-halo" "cold-twin" "zoom"
    "super-resolution" "evolution" "refine" "refine-large-box" "paper-task"
    "paper-super-resolution-data" "paper-super-resolution-sp" "paper-super-resolution-kdk"
    "paper-super-resolution-hour" "paper-super-resolution-small"
    "paper-evolution-one" "paper-evolution-many" "paper-evolution-hour" "paper-evolution-small"
};

macro_rules! embed {
    ($path:literal) => {
        ($path, include_bytes!(concat!("../../", $path)))
    };
}

const SPECTRUM_TABLE: (&str, &[u8]) = embed!("data/axioncamb_m2.5e-22_matterpower_z127.dat");
/// The paths and the contents of the files that come with a pipeline whose text has the first string.
const COMPANIONS: [(&str, (&str, &[u8])); 3] = [
    (SPECTRUM_TABLE.0, SPECTRUM_TABLE),
    ("predict models/refine", embed!("models/refine/model.json")),
    ("predict models/refine", embed!("models/refine/weights.safetensors")),
];

impl BundledPipeline {
    /// The file's first line.
    pub fn summary(&self) -> &'static str {
        self.text.lines().next().unwrap_or_default().trim_start_matches("# ")
    }
}

/// Writes a bundled pipeline, and any table or model that it needs, into the current folder. Returns their paths.
pub fn write_bundled_pipeline(name: &str) -> Result<Vec<PathBuf>> {
    let Some(bundled) = BUNDLED_PIPELINES.iter().find(|bundled| bundled.name == name) else {
        let names = BUNDLED_PIPELINES.iter().map(|bundled| bundled.name).join(", ");
        return Err(Error::input(format!("no bundled pipeline is called {name:?}"), format!("use one of {names}")));
    };
    // In the repository, pipelines lie one folder below `data` and `out`.
    let text = bundled.text.replace("\"../", "\"");
    let companions = COMPANIONS.iter().filter(|(mention, _)| text.contains(mention));
    let mut files = vec![(PathBuf::from(format!("{name}.toml")), text.as_bytes())];
    files.extend(companions.map(|&(_, (path, contents))| (path.into(), contents)));
    let mut transaction = Location::new(".").begin();
    for (path, contents) in &files {
        let file = Location::new(path);
        match file.read()? {
            None => transaction.write(&file, contents)?,
            Some(existing) if existing == *contents => {}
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
