//! Turns a pipeline file into a validated [`Plan`], before anything is allocated.

mod alternative;
mod bundled;
mod cases;
mod cost;
mod document;
mod import;
mod resources;
mod sample;
#[cfg(test)]
mod schemas;
mod sweep;
mod training;
mod zoom;

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use itertools::Itertools;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::analysis::HaloSettings;
use crate::cosmology::Cosmology;
use crate::dataset::{Manifest, Parents, Publication};
use crate::error::{Error, Result};
use crate::exchange::numpy;
use crate::field::{Devices, Field};
use crate::initial::{InitialConditions, InitialSettings, Method};
use crate::model::TrainSettings;
use crate::simulation::{Case, Origin, Range, Run, RunList};
use crate::solver::{SimulationSettings, ZoomSettings};
use crate::storage::Location;
use crate::store::StoreSettings;
pub use alternative::SolverAdvice;
pub(crate) use alternative::{alternative_solver, fits_in_memory};
pub use bundled::{BUNDLED_PIPELINES, BundledPipeline, write_bundled_pipeline};
use cases::{CaseResolver, CaseStart};
pub use cost::{CaseScales, Cost, RunCost, TotalCost};
use document::Document;
use import::ImportSettings;
pub(crate) use resources::{check_disk, check_fits, concurrency, queue_bytes, run_memory};
use sweep::Variant;

/// The limit on a pipeline's runs. More would not fit in one manifest, or in most file systems' quotas.
const MAX_RUNS: usize = 1_000_000;

/// The settings whose defaults depend on the solver.
const SOLVER_DEFAULTS: [&str; 2] = ["store.fields", "initial.method"];

/// A psistream pipeline.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(title = "Pipeline")]
struct PipelineFile {
    /// The version that wrote this file, in an output folder's copy. It is not read.
    psistream_version: Option<String>,
    #[serde(default)]
    cosmology: Cosmology,
    simulation: Option<SimulationSettings>,
    #[serde(default)]
    initial: InitialSettings,
    #[serde(default)]
    store: StoreSettings,
    zoom: Option<ZoomSettings>,
    halos: Option<HaloSettings>,
    /// Every combination is run, as in `"cosmology.axion_mass_ev" = [1.5e-22, 2.5e-22]`.
    #[serde(default, skip_serializing_if = "toml::Table::is_empty")]
    #[schemars(with = "BTreeMap<String, serde_json::Value>")]
    sweep: toml::Table,
    /// Settings that go together: each `[[case]]` has a `name`, and keys such as `simulation.grid = 64`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(with = "Vec<BTreeMap<String, serde_json::Value>>")]
    case: Vec<toml::Table>,
    /// Each seed draws its own values, as in `"cosmology.sigma8" = { from = 0.6, to = 1.0 }`, or takes a row of
    /// `file = "points.csv"`.
    #[serde(default, skip_serializing_if = "toml::Table::is_empty")]
    #[schemars(with = "BTreeMap<String, SampleEntry>")]
    sample: toml::Table,
    train: Option<TrainSettings>,
    publish: Option<Publication>,
    report: Option<Report>,
}

/// A range, or the path of a CSV file.
#[derive(JsonSchema)]
#[schemars(untagged)]
#[expect(dead_code, reason = "it only describes the table to editors")]
enum SampleEntry {
    Range(Range),
    File(PathBuf),
    Table(BTreeMap<String, Range>),
}

/// An empty `[report]` table ends the pipeline with `report.html`.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Report {}

/// Where a pipeline's TOML is.
#[derive(Clone, Debug)]
pub(crate) enum PipelineSource {
    File(PathBuf),
    Text(String),
}

/// All that a pipeline file asks for.
pub(crate) struct Plan {
    /// The runs to simulate; none when training from a dataset.
    pub manifest: Manifest,
    pub runs: RunList,
    /// Whether training decides how many runs there are.
    pub is_endless: bool,
    /// What each case starts from, keyed by the case's name.
    starts: HashMap<String, CaseStart>,
    /// The datasets that `initial.dataset` names. Their paths are absolute here.
    parents: Parents,
    /// The path of each input file, keyed by the path of its copy in the output folder.
    pub inputs: BTreeMap<PathBuf, PathBuf>,
    pub halos: Option<HaloSettings>,
    /// The settings of each model to train. All have the same task, split and source of runs.
    pub trainings: Vec<TrainSettings>,
    pub has_report: bool,
    /// The devices to compute on. They come from the command line, and not from the file.
    pub devices: Devices,
    pub restart_seconds: f64,
    /// The file with every setting resolved.
    record: toml::Table,
    document: Document,
}

impl Plan {
    /// Reads and validates a pipeline. `overrides` are `table.key=value`, with paths relative to the current folder.
    /// If `cases` is not empty, only the cases with those names are run.
    pub(crate) fn load(source: PipelineSource, overrides: &[String], cases: &[String]) -> Result<Self> {
        let document = match source {
            PipelineSource::File(path) => Document::read::<PipelineFile>(&path, overrides),
            PipelineSource::Text(text) => Document::new::<PipelineFile>(Path::new("<text>"), text, overrides),
        }?;
        Self::resolve(document.clone(), cases).map_err(|error| document.locate(error))
    }

    fn resolve(document: Document, cases: &[String]) -> Result<Self> {
        let mut variants = sweep::variants(&document)?;
        if !cases.is_empty() {
            variants = sweep::select(variants, cases, &document)?;
        }
        let mut resolver = CaseResolver::new(&document)?;
        let mut first = None;
        for variant in &variants {
            let resolved = resolver.add(variant)?;
            first.get_or_insert(resolved);
        }
        let (mut pipeline, variant) = first.expect("there is at least one variant");
        let CaseResolver { mut entries, starts, inputs, endless_from, .. } = resolver;
        pipeline.check_source_of_runs(&document)?;
        pipeline.halos.iter().try_for_each(HaloSettings::validate)?;
        pipeline.publish.iter_mut().try_for_each(Publication::validate)?;
        let trainings = training::resolve(&document, &variant, endless_from.is_some())?;
        if let Some(first) = endless_from {
            training::draw_endless_seeds(&mut entries, first, &trainings)?;
        }
        let swept_training = sweep::swept(&document)?.training;
        for setting in variant.settings.iter().chain(&swept_training).filter(|setting| document.overrides(&setting.key))
        {
            tracing::warn!("--set {} has no effect where `{}` gives that setting", setting.key, setting.origin);
        }
        let manifest = Manifest { publication: pipeline.publish.clone(), ..Manifest::new(entries) };
        manifest.check()?;
        let runs = manifest.runs();
        let parents = Parents::default();
        parents.check(&Location::new("/"), &runs).map_err(|error| error.in_setting("initial.dataset"))?;
        #[cfg(feature = "train")]
        for train in trainings.iter().filter(|train| train.dataset.is_none()) {
            crate::train::SampleSchedule::new(train, &runs)?;
        }
        pipeline.train = trainings.first().cloned();
        let mut record = pipeline.record(&document, &variant, &manifest)?;
        if !cases.is_empty() {
            let of_models = swept_training.into_iter().map(|setting| (setting.key, setting.value));
            record.insert("sweep".into(), toml::Value::Table(of_models.collect()));
            record.retain(|key, value| key != "sweep" || value.as_table().is_some_and(|table| !table.is_empty()));
            record.insert("case".into(), variants.iter().map(Variant::to_case).collect::<Vec<_>>().into());
        }
        Ok(Self {
            manifest,
            runs,
            is_endless: endless_from.is_some(),
            starts,
            parents,
            inputs,
            halos: pipeline.halos,
            trainings,
            has_report: pipeline.report.is_some(),
            devices: Devices::default(),
            restart_seconds: pipeline.store.restart_seconds,
            record,
            document,
        })
    }

    /// The settings of the first model, if any is trained.
    pub(crate) fn train(&self) -> Option<&TrainSettings> {
        self.trainings.first()
    }

    /// The initial conditions of the runs of `case`, straight from the user's files.
    pub(crate) fn initial_conditions(&self, case: &Case) -> Result<InitialConditions> {
        Ok(match &self.starts[&case.name] {
            CaseStart::Spectrum(spectrum) => InitialConditions::Spectrum(case.tabulate(spectrum)),
            CaseStart::Sampled(initial) => {
                InitialConditions::Spectrum(case.tabulate(&initial.read_spectrum(case.settings.cosmology)?))
            }
            CaseStart::File(path) => numpy::initial_conditions(path.clone()),
        })
    }

    /// The states in `initial.dataset`, if that is set, that `run` is made from.
    pub(crate) fn origin(&self, run: &Run) -> Result<Origin> {
        self.parents.origin(&Location::new("/"), run)
    }

    /// Adds to the remedy of a job that does not fit the solver and the grid that should, if there are any.
    fn with_alternative(&self, error: Error) -> Error {
        let Error::Input { problem, fix } = error else { return error };
        let largest = self.runs.cases().max_by_key(|case| case.grid().side);
        let alternative = largest.filter(|_| self.trainings.is_empty()).and_then(|case| {
            let runs = self.runs.filter(|other, _| other.name == case.name);
            alternative_solver(runs.iter(), |case| self.initial_conditions(case), case.grid().side)
        });
        let advice =
            |SolverAdvice { solver, grid }| format!("`solver = \"{solver}\"` with `grid = {grid}` should do; or ");
        Error::input(problem, alternative.map(advice).unwrap_or_default() + &fix)
    }

    /// The pipeline file with every setting resolved, as it is saved in `output`. It names the copies of its inputs
    /// there.
    pub(crate) fn resolved_toml(&self, output: &Path) -> Result<String> {
        let copies: HashMap<_, _> = self.inputs.iter().map(|(copy, original)| (original.as_path(), copy)).collect();
        let mut record = self.record.clone();
        document::map_paths(&mut record, &|path| {
            let path = Path::new(path);
            Ok(copies.get(path).map_or_else(|| crate::paths::relative(path, output), |&copy| copy.clone()))
        })?;
        Ok(record.to_string())
    }

    /// Adds to an error about a setting the line of the file that gives it.
    pub(crate) fn locate(&self, error: Error) -> Error {
        self.document.locate(error)
    }
}

impl PipelineFile {
    /// The file with every setting resolved. This is the `variant` of the document that the `manifest` begins with.
    fn record(&mut self, document: &Document, variant: &Variant, manifest: &Manifest) -> Result<toml::Table> {
        self.psistream_version = Some(crate::VERSION.into());
        self.zoom = self.zoom.take().map(|given| zoom::to_record(given, manifest));
        let mut record = toml::Table::try_from(&*self).map_err(Error::failed)?;
        document.restore(&mut record, &variant.settings);
        if !manifest.cases.iter().map(|entry| entry.case.solver().name()).all_equal() {
            // Each case takes the defaults of its own solver.
            for (table, name) in
                SOLVER_DEFAULTS.iter().filter(|key| !document.has(key)).filter_map(|key| key.split_once('.'))
            {
                record.get_mut(table).and_then(toml::Value::as_table_mut).and_then(|table| table.remove(name));
            }
        }
        if !sweep::swept(document)?.training.is_empty() {
            // Each model takes the defaults of its own network.
            record.insert("train".into(), document.table.get("train").cloned().unwrap_or(toml::Table::new().into()));
        }
        record.retain(|key, _| !manifest.cases.is_empty() || !matches!(key, "cosmology" | "initial"));
        Ok(record)
    }

    /// Sets the [`SOLVER_DEFAULTS`] to the solver's own, unless their dotted keys are given.
    fn apply_solver_defaults(&mut self, is_given: impl Fn(&str) -> bool) {
        let Some(simulation) = self.simulation.as_ref().filter(|_| self.cosmology.validate().is_ok()) else { return };
        let solver = simulation.factory(self.zoom.as_ref());
        if !is_given("store.fields") {
            self.store.fields = solver.fields().into();
        } else if self.zoom.is_some() && self.store.fields.contains(&Field::PSI) {
            self.store.fields.push(Field::PATCH);
        }
        if !solver.has_wave_effects() && !is_given("initial.method") && self.initial.file.is_none() {
            self.initial.method = Method::for_particles(simulation.box_mpc_h, &self.cosmology);
        }
    }

    /// Checks that the runs come from exactly one of `[simulation]` and `train.dataset`.
    fn check_source_of_runs(&self, document: &Document) -> Result<()> {
        let from_disk = self.train.as_ref().is_some_and(|train| train.dataset.is_some());
        let sweeps_runs = !sweep::swept(document)?.runs.is_empty();
        let unused = ["simulation", "cosmology", "initial", "zoom", "halos", "sample", "case", "publish"]
            .into_iter()
            .find(|table| document.has(table))
            .or(sweeps_runs.then_some("sweep"));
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
}

pub(crate) fn without_training() -> Error {
    Error::setting(
        "train",
        "this psistream was built without training",
        "build it with `--features train`, or remove the table",
    )
}

/// Reads and checks the manifest of `psistream import`.
pub(crate) fn load_import(path: &Path) -> Result<(ImportSettings, Manifest)> {
    if path.extension().is_some_and(|extension| extension == "npy" || extension == "npz") {
        let problem = format!("{} is an array, and `import` takes a manifest that lists such files", path.display());
        let fix = "write a TOML file with `box_mpc_h`, [cosmology], and a [[snapshot]] with each `file`, `run` and `a`";
        return Err(Error::input(problem, fix));
    }
    let document = Document::read::<ImportSettings>(path, &[])?;
    let load = || {
        let import: ImportSettings = document.parse(&[])?;
        let manifest = import.manifest()?;
        Ok((import, manifest))
    };
    load().map_err(|error| document.locate(error))
}
