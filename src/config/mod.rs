//! From a pipeline file to a validated [`Plan`], before anything is allocated.

mod bundled;
mod cost;
mod document;
mod resources;
mod schemas;
mod sweep;

use std::collections::{BTreeMap, HashMap};
use std::path::Path;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::cosmology::Cosmology;
use crate::dataset::{Case, Entry, Import, Labels, Manifest, Run, Settings, Source};
use crate::error::{Error, Result};
use crate::field::Devices;
use crate::initial::Initial;
use crate::learn::{Schedule, Train};
use crate::solver::Simulation;
use crate::store::{Storage, numpy};
pub use bundled::{BUNDLED, init};
pub use cost::{CaseScales, Cost, RunCost};
use document::Document;
pub use resources::{check_fits, memory_limit, queue_bytes, side_by_side};
pub use schemas::schemas;
use sweep::Variant;

/// More would not fit in one manifest, or in most file systems' quotas.
const MAX_RUNS: usize = 1_000_000;

/// A psistream pipeline.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Pipeline {
    /// The version that wrote this file, in an output folder's copy. It is not read.
    psistream_version: Option<String>,
    #[serde(default)]
    cosmology: Cosmology,
    simulation: Option<Simulation>,
    #[serde(default)]
    initial: Initial,
    #[serde(default)]
    store: Storage,
    /// Every combination is run, as in `"cosmology.axion_mass_ev" = [1.5e-22, 2.5e-22]`.
    #[serde(default, skip_serializing_if = "toml::Table::is_empty")]
    #[schemars(with = "BTreeMap<String, serde_json::Value>")]
    sweep: toml::Table,
    /// Settings that go together: each `[[case]]` has a `name`, and keys such as `simulation.grid = 64`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(with = "Vec<BTreeMap<String, serde_json::Value>>")]
    case: Vec<toml::Table>,
    train: Option<Train>,
    report: Option<Report>,
}

/// An empty `[report]` table ends the pipeline with `report.html`.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Report {}

/// All that a pipeline file asks for.
pub struct Plan {
    /// The runs to simulate; none when training from a dataset.
    pub manifest: Manifest,
    pub runs: Vec<Run>,
    /// By the name of the case.
    sources: HashMap<String, Arc<Source>>,
    pub train: Option<Train>,
    pub reports: bool,
    /// From the command line, and not from the file.
    pub devices: Devices,
    pub restart_seconds: f64,
    /// The file with every setting resolved.
    pub record: String,
    document: Document,
}

impl Plan {
    /// `overrides` are `table.key=value`, with paths relative to the current folder.
    pub fn load(path: &Path, overrides: &[String]) -> Result<Self> {
        let document = Document::read::<Pipeline>(path, overrides)?;
        Self::resolve(document.clone()).map_err(|error| document.locate(error))
    }

    fn resolve(document: Document) -> Result<Self> {
        let (mut entries, mut sources, mut first, mut count) = (Vec::new(), HashMap::new(), None, 0);
        for variant in sweep::variants(&document)? {
            let mut pipeline: Pipeline = document.parse(&variant.settings).map_err(|error| variant.blame(error))?;
            if let Some((entry, source)) = pipeline.case(&variant).map_err(|error| variant.blame(error))? {
                count += entry.runs.len();
                if count > MAX_RUNS {
                    let problem = format!("the seeds and the sweep make more than {MAX_RUNS} runs");
                    return Err(Error::setting("simulation.seeds", problem, "divide the ensemble between pipelines"));
                }
                sources.insert(entry.case.name.clone(), Arc::new(source));
                entries.push(entry);
            }
            first.get_or_insert((pipeline, variant));
        }
        let (mut pipeline, variant) = first.expect("there is at least one variant");
        let manifest = Manifest::new(entries);
        manifest.check()?;
        let runs = manifest.runs();
        pipeline.check_purpose(&document)?;
        if let Some(train) = &mut pipeline.train {
            train.validate()?;
            train.learning_rate = Some(train.peak_rate());
            if train.dataset.is_none() {
                Schedule::new(train, &runs)?;
            }
        }
        pipeline.psistream_version = Some(crate::VERSION.into());
        let mut record = toml::Table::try_from(&pipeline).map_err(|error| Error::Failed(error.to_string()))?;
        document.restore(&mut record, &variant.settings);
        record.retain(|key, _| !runs.is_empty() || !matches!(key, "cosmology" | "initial"));
        let Pipeline { train, store, report, .. } = pipeline;
        Ok(Self {
            manifest,
            runs,
            sources,
            train,
            reports: report.is_some(),
            devices: Devices::default(),
            restart_seconds: store.restart_seconds,
            record: record.to_string(),
            document,
        })
    }

    pub fn source(&self, run: &Run) -> Arc<Source> {
        self.sources[&run.case.name].clone()
    }

    /// Adds the line of the setting that an error blames.
    pub fn locate(&self, error: Error) -> Error {
        self.document.locate(error)
    }
}

impl Pipeline {
    fn check_purpose(&self, document: &Document) -> Result<()> {
        let from_disk = self.train.as_ref().is_some_and(|train| train.dataset.is_some());
        let unused =
            ["simulation", "cosmology", "initial", "sweep", "case"].into_iter().find(|table| document.has(table));
        match (from_disk, unused) {
            (true, Some(table)) => {
                let problem = "it would have no effect, since the runs come from `train.dataset`";
                Err(Error::setting(table, problem, "remove one of the two"))
            }
            (false, _) if self.simulation.is_none() => {
                let fix = "add a [simulation] table, or `dataset` under [train]; `psistream init` lists examples";
                Err(Error::setting("simulation", "there is nothing to simulate or to train on", fix))
            }
            _ => Ok(()),
        }
    }

    fn case(&mut self, variant: &Variant) -> Result<Option<(Entry, Source)>> {
        self.store.validate(self.simulation.as_ref().map(|simulation| simulation.precision).unwrap_or_default())?;
        let Self { cosmology, simulation: Some(simulation), initial, store, .. } = &*self else { return Ok(None) };
        cosmology.validate()?;
        initial.validate()?;
        simulation.validate(initial.scale_factor())?;
        let (grid, seeds) = (simulation.full_grid(), simulation.seeds()?);
        let (source, sigma8) = match &initial.file {
            Some(_) if seeds.len() > 1 => {
                return Err(Error::setting(
                    "simulation.seeds",
                    "a wavefunction from a file makes one run",
                    "remove `seeds`, or `initial.file`",
                ));
            }
            None if seeds.is_empty() => {
                return Err(Error::setting(
                    "simulation.seeds",
                    "no seeds are given",
                    "add `seeds = { from = 0, count = 16 }`, or a list",
                ));
            }
            Some(file) => {
                let n = numpy::inspect(file).map_err(|error| error.blaming("initial.file"))?.n;
                if n != grid.n {
                    let problem = format!("{} holds {n}³ values, but `simulation.grid` is {}", file.display(), grid.n);
                    return Err(Error::setting(
                        "initial.file",
                        problem,
                        format!("set `grid = {n}`, or give another file"),
                    ));
                }
                Labels::check(file, initial.scale_factor(), grid.box_size)
                    .map_err(|error| error.blaming("initial.file"))?;
                (Source::File(file.clone()), None)
            }
            None => {
                let spectrum = initial.load_spectrum(*cosmology, grid)?;
                let sigma8 = cosmology.sigma8.or_else(|| spectrum.sigma8());
                if let Some(odd) = sigma8.filter(|sigma8| cosmology.sigma8.is_none() && !(0.1..3.0).contains(sigma8)) {
                    tracing::warn!(
                        "the table gives σ8 = {odd:.3e} today; is `initial.spectrum.redshift` the table's own?"
                    );
                }
                (Source::Spectrum(spectrum), sigma8)
            }
        };
        let case = Case {
            name: variant.name.clone(),
            swept: variant.settings.iter().map(|setting| setting.key.clone()).collect(),
            scale_factors: simulation.scale_factors(initial.scale_factor())?,
            settings: Settings {
                cosmology: *cosmology,
                // A run's record must not change when seeds are added beside it.
                simulation: Simulation { seeds: None, ..simulation.clone() },
                initial: Some(initial.clone()),
                store: store.clone(),
            },
            sigma8,
            input_sha256: initial.input().map(|file| crate::hash::of_file(file)).transpose()?,
        };
        Ok(Some((Entry { runs: case.run_keys(&seeds), case }, source)))
    }
}

/// Reads and checks the manifest of `psistream import`.
pub fn load_import(path: &Path) -> Result<(Import, Manifest)> {
    let document = Document::read::<Import>(path, &[])?;
    let load = || {
        let import: Import = document.parse(&[])?;
        let manifest = import.manifest()?;
        Ok((import, manifest))
    };
    load().map_err(|error| document.locate(error))
}
