//! From a pipeline file to a validated [`Plan`], before anything is allocated.

mod bundled;
mod cost;
mod document;
mod resources;
mod schemas;
mod sweep;

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::cosmology::Cosmology;
use crate::dataset::{Case, Entry, Import, Labels, Manifest, Run, SPECTRUM_REVISION, Settings, Source, copy_path};
use crate::error::{Error, Result};
use crate::field::Devices;
use crate::initial::Initial;
use crate::learn::{Schedule, Train};
use crate::solver::Simulation;
use crate::store::{Storage, numpy};
pub use bundled::{BUNDLED, init};
pub use cost::{CaseScales, Cost, RunCost};
use document::Document;
pub use resources::{check_fits, queue_bytes, side_by_side};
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
    /// By the name of the case, for forecasts.
    sources: HashMap<String, Source>,
    /// Where each input file is, by the path of its copy in the output folder.
    pub inputs: BTreeMap<PathBuf, PathBuf>,
    pub train: Option<Train>,
    pub reports: bool,
    /// From the command line, and not from the file.
    pub devices: Devices,
    pub restart_seconds: f64,
    /// The file with every setting resolved.
    record: toml::Table,
    document: Document,
}

impl Plan {
    /// `overrides` are `table.key=value`, with paths relative to the current folder.
    /// Unless `cases` is empty, only those are run.
    pub fn load(path: &Path, overrides: &[String], cases: &[String]) -> Result<Self> {
        let document = Document::read::<Pipeline>(path, overrides)?;
        Self::resolve(document.clone(), cases).map_err(|error| document.locate(error))
    }

    fn resolve(document: Document, cases: &[String]) -> Result<Self> {
        let mut entries = Vec::new();
        let mut sources = HashMap::new();
        let mut first = None;
        let mut count = 0;
        let mut inputs = BTreeMap::new();
        let mut variants = sweep::variants(&document)?;
        if !cases.is_empty() {
            variants = sweep::select(variants, cases, &document)?;
        }
        for variant in &variants {
            let mut pipeline: Pipeline = document.parse(&variant.settings).map_err(|error| variant.blame(error))?;
            if let Some((entry, source)) = pipeline.case(variant, &mut inputs).map_err(|error| variant.blame(error))? {
                count += entry.runs.len();
                if count > MAX_RUNS {
                    let problem = format!("the seeds and the sweep make more than {MAX_RUNS} runs");
                    return Err(Error::setting("simulation.seeds", problem, "divide the ensemble between pipelines"));
                }
                sources.insert(entry.case.name.clone(), source);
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
        if !cases.is_empty() {
            record.remove("sweep");
            record.insert("case".into(), variants.iter().map(Variant::to_case).collect::<Vec<_>>().into());
        }
        record.retain(|key, _| !runs.is_empty() || !matches!(key, "cosmology" | "initial"));
        let Pipeline { train, store, report, .. } = pipeline;
        Ok(Self {
            manifest,
            runs,
            sources,
            inputs,
            train,
            reports: report.is_some(),
            devices: Devices::default(),
            restart_seconds: store.restart_seconds,
            record,
            document,
        })
    }

    fn source(&self, run: &Run) -> &Source {
        &self.sources[&run.case.name]
    }

    /// The file with every setting resolved, as it is kept in `output`. It names the copies of its inputs there.
    pub fn record(&self, output: &Path) -> Result<String> {
        let copies: HashMap<_, _> = self.inputs.iter().map(|(copy, original)| (original.as_path(), copy)).collect();
        let mut record = self.record.clone();
        document::map_paths(&mut record, &|path| {
            let path = Path::new(path);
            Ok(copies.get(path).map_or_else(|| crate::paths::relative(path, output), |&copy| copy.clone()))
        })?;
        Ok(record.to_string())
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

    /// Adds the case's input file to `inputs`.
    fn case(&mut self, variant: &Variant, inputs: &mut BTreeMap<PathBuf, PathBuf>) -> Result<Option<(Entry, Source)>> {
        self.store.validate(self.simulation.as_ref().map(|simulation| simulation.precision).unwrap_or_default())?;
        let Self { cosmology, simulation: Some(simulation), initial, store, .. } = &*self else { return Ok(None) };
        cosmology.validate()?;
        initial.validate()?;
        simulation.validate(initial.scale_factor())?;
        let seeds = simulation.seeds()?;
        let mut case = Case {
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
            sigma8: None,
            input_sha256: None,
            spectrum_revision: SPECTRUM_REVISION,
            id: None,
        };
        let (source, file_seed) = match &initial.file {
            Some(file) => {
                let labels = check_wavefunction(file, &case, &seeds)?;
                case.sigma8 = labels.get("sigma8");
                case.settings.cosmology = labels.shaping(*cosmology);
                case.settings.cosmology.validate()?;
                (Source::File(file.clone()), labels.seed)
            }
            None if seeds.is_empty() => {
                let fix = "add `seeds = { from = 0, count = 16 }`, or a list";
                return Err(Error::setting("simulation.seeds", "no seeds are given", fix));
            }
            None => {
                let spectrum = initial.checked_spectrum(*cosmology, simulation.full_grid())?;
                case.sigma8 = cosmology.sigma8.or_else(|| spectrum.sigma8());
                (Source::for_forecast(&spectrum, &case), None)
            }
        };
        if let Some(original) = case.settings.initial.as_mut().and_then(Initial::input_mut) {
            let hash = crate::hash::of_file(original)?;
            let copy = copy_path(initial, &hash).expect("a file that was read has a name");
            inputs.insert(copy.clone(), std::mem::replace(original, copy));
            case.input_sha256 = Some(hash);
        }
        let runs = if seeds.is_empty() { vec![case.file_run_key(file_seed)] } else { case.run_keys(&seeds) };
        Ok(Some((Entry { runs, case: case.with_id() }, source)))
    }
}

/// The labels of `initial.file`, if it suits the case.
fn check_wavefunction(file: &Path, case: &Case, seeds: &[u64]) -> Result<Labels> {
    const KEY: &str = "initial.file";
    let Settings { cosmology, simulation, .. } = &case.settings;
    if seeds.len() > 1 {
        let problem = "a wavefunction from a file makes one run";
        return Err(Error::setting("simulation.seeds", problem, "remove `seeds`, or `initial.file`"));
    }
    let n = numpy::inspect(file).map_err(|error| error.blaming(KEY))?.n;
    if n != simulation.grid {
        let problem = format!("{} holds {n}³ values, but `simulation.grid` is {}", file.display(), simulation.grid);
        return Err(Error::setting(KEY, problem, format!("set `grid = {n}`, or give another file")));
    }
    let labels = Labels::read_agreeing(file, case.start(), simulation.box_mpc_h, cosmology, seeds.first().copied())
        .map_err(|error| error.blaming(KEY))?;
    if labels.is_unresolved {
        let problem = format!("{} was exported after its run became unresolved", file.display());
        return Err(Error::setting(KEY, problem, "give an earlier snapshot, or one from a finer grid"));
    }
    Ok(labels)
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
