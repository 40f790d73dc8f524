//! Turns a pipeline file into a validated [`Plan`], before anything is allocated.

mod alternative;
mod bundled;
mod cost;
mod document;
mod import;
mod resources;
#[cfg(test)]
mod schemas;
mod sweep;
mod zoom;

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use itertools::Itertools;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::analysis::HaloSettings;
use crate::cosmology::{Cosmology, Spectrum};
use crate::dataset::{CaseRuns, Manifest, Parents, copy_path};
use crate::error::{Error, Result};
use crate::exchange::{Labels, numpy};
use crate::field::{Devices, Field};
use crate::initial::{InitialConditions, InitialSettings, Method};
use crate::model::{Architecture, Task, TrainSettings};
use crate::simulation::{Case, CaseSettings, Origin, Run};
use crate::solver::{SimulationSettings, ZoomSettings};
use crate::storage::Location;
use crate::store::StoreSettings;
pub use alternative::SolverAdvice;
pub(crate) use alternative::{alternative_solver, fits_in_memory};
pub use bundled::{BUNDLED_PIPELINES, BundledPipeline, write_bundled_pipeline};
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
    train: Option<TrainSettings>,
    report: Option<Report>,
}

/// An empty `[report]` table ends the pipeline with `report.html`.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Report {}

/// What a case starts from, as the pipeline file gives it.
enum CaseStart {
    Spectrum(Spectrum),
    File(PathBuf),
}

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
    pub runs: Vec<Run>,
    /// What each case starts from, keyed by the case's name.
    starts: HashMap<String, CaseStart>,
    /// The datasets that `initial.dataset` names. Their paths are absolute here.
    parents: Parents,
    /// The path of each input file, keyed by the path of its copy in the output folder.
    pub inputs: BTreeMap<PathBuf, PathBuf>,
    pub halos: Option<HaloSettings>,
    pub train: Option<TrainSettings>,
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
        let mut entries = Vec::new();
        let mut starts = HashMap::new();
        let mut first = None;
        let mut run_count = 0;
        let mut inputs = BTreeMap::new();
        let mut variants = sweep::variants(&document)?;
        if !cases.is_empty() {
            variants = sweep::select(variants, cases, &document)?;
        }
        for variant in &variants {
            let mut pipeline: PipelineFile =
                document.parse(&variant.settings).map_err(|error| variant.locate(error))?;
            pipeline.apply_solver_defaults(|key| document.has(key) || variant.sets(key));
            if let Some((entry, start)) =
                pipeline.resolve_case(variant, &mut inputs).map_err(|error| variant.locate(error))?
            {
                run_count += entry.runs.len();
                if run_count > MAX_RUNS {
                    let problem = format!("the seeds and the sweep make more than {MAX_RUNS} runs");
                    return Err(Error::setting("simulation.seeds", problem, "divide the ensemble between pipelines"));
                }
                starts.insert(entry.case.name.clone(), start);
                entries.push(entry);
            }
            first.get_or_insert((pipeline, variant));
        }
        let (mut pipeline, variant) = first.expect("there is at least one variant");
        let manifest = Manifest::new(entries);
        manifest.check()?;
        let runs = manifest.runs();
        let parents = Parents::default();
        parents.check(&Location::new("/"), &runs).map_err(|error| error.in_setting("initial.dataset"))?;
        pipeline.check_source_of_runs(&document)?;
        pipeline.halos.iter().try_for_each(HaloSettings::validate)?;
        if let Some(train) = &mut pipeline.train {
            if !cfg!(feature = "train") {
                return Err(without_training());
            }
            if train.task == Task::Refine && !document.has("train.network") {
                train.network = Architecture::Deterministic;
            }
            train.validate()?;
            train.learning_rate = Some(train.peak_learning_rate());
            #[cfg(feature = "train")]
            if train.dataset.is_none() {
                crate::train::SampleSchedule::new(train, &runs)?;
            }
        }
        if !document.has("initial.method") && !variants.iter().any(|variant| variant.sets("initial.method")) {
            check_one_default_start(&manifest)?;
        }
        pipeline.psistream_version = Some(crate::VERSION.into());
        pipeline.zoom = pipeline.zoom.take().map(|given| zoom::to_record(given, &manifest));
        let mut record = toml::Table::try_from(&pipeline).map_err(|error| Error::Failed(error.to_string()))?;
        document.restore(&mut record, &variant.settings);
        if !manifest.cases.iter().map(|entry| entry.case.solver().name()).all_equal() {
            // Each case takes the defaults of its own solver.
            for (table, name) in
                SOLVER_DEFAULTS.iter().filter(|key| !document.has(key)).filter_map(|key| key.split_once('.'))
            {
                record.get_mut(table).and_then(toml::Value::as_table_mut).and_then(|table| table.remove(name));
            }
        }
        if !cases.is_empty() {
            record.remove("sweep");
            record.insert("case".into(), variants.iter().map(Variant::to_case).collect::<Vec<_>>().into());
        }
        record.retain(|key, _| !runs.is_empty() || !matches!(key, "cosmology" | "initial"));
        let PipelineFile { halos, train, store, report, .. } = pipeline;
        Ok(Self {
            manifest,
            runs,
            starts,
            parents,
            inputs,
            halos,
            train,
            has_report: report.is_some(),
            devices: Devices::default(),
            restart_seconds: store.restart_seconds,
            record,
            document,
        })
    }

    /// The initial conditions of the runs of `case`, straight from the user's files.
    pub(crate) fn initial_conditions(&self, case: &Case) -> InitialConditions {
        match &self.starts[&case.name] {
            CaseStart::Spectrum(spectrum) => InitialConditions::Spectrum(case.tabulate(spectrum)),
            CaseStart::File(path) => numpy::initial_conditions(path.clone()),
        }
    }

    /// The states in `initial.dataset`, if that is set, that `run` is made from.
    pub(crate) fn origin(&self, run: &Run) -> Result<Origin> {
        self.parents.origin(&Location::new("/"), run)
    }

    /// Adds to the remedy of a job that does not fit the solver and the grid that should, if there are any.
    fn with_alternative(&self, error: Error) -> Error {
        let Error::Input { problem, fix } = error else { return error };
        let largest = self.runs.iter().map(|run| &run.case).max_by_key(|case| case.grid().side);
        let alternative = largest.filter(|_| self.train.is_none()).and_then(|case| {
            let runs = self.runs.iter().filter(|run| run.case.name == case.name).collect_vec();
            alternative_solver(&runs, &self.initial_conditions(case), case.grid().side)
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
        let unused = ["simulation", "cosmology", "initial", "zoom", "halos", "sweep", "case"]
            .into_iter()
            .find(|table| document.has(table));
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

    /// Validates one variant, and returns its runs and what they start from, or `None` if nothing is simulated. It
    /// adds the case's input file to `inputs`.
    fn resolve_case(
        &mut self,
        variant: &Variant,
        inputs: &mut BTreeMap<PathBuf, PathBuf>,
    ) -> Result<Option<(CaseRuns, CaseStart)>> {
        self.store.validate(self.simulation.as_ref().map(|simulation| simulation.precision).unwrap_or_default())?;
        let Self { cosmology, simulation: Some(simulation), initial, store, .. } = &*self else { return Ok(None) };
        cosmology.validate()?;
        initial.validate()?;
        simulation.validate(initial.scale_factor())?;
        let seeds = simulation.seeds()?;
        let settings = CaseSettings {
            cosmology: *cosmology,
            // A run's record must not change when seeds are added beside it.
            simulation: SimulationSettings { seeds: None, ..simulation.clone() },
            initial: Some(initial.clone()),
            store: store.clone(),
            zoom: self.zoom.clone(),
            prediction: None,
        };
        let mut case = Case {
            name: variant.name.clone(),
            swept: variant.settings.iter().map(|setting| setting.key.clone()).collect(),
            ..Case::new(settings, simulation.scale_factors(initial.scale_factor())?)
        };
        // A setting whose default follows from a swept one may differ between the cases too.
        if case.swept.iter().any(|key| key == "simulation.solver" || key.starts_with("zoom.")) {
            case.swept.extend(SOLVER_DEFAULTS.map(String::from));
        }
        if case.swept.iter().any(|key| key == "initial.spectrum.file") {
            case.swept.push("initial.spectrum".into());
        }
        if !case.swept.is_empty() && self.zoom.is_some() {
            case.swept.push("zoom".into());
        }
        case.check_start()?;
        case.check_stored_fields()?;
        let (start, file_seed) = match &initial.file {
            Some(file) => {
                let labels = check_wavefunction(file, &case, &seeds)?;
                case.sigma8 = labels.get("sigma8");
                case.settings.cosmology = labels.apply_to_cosmology(*cosmology);
                case.settings.cosmology.validate()?;
                (CaseStart::File(file.clone()), labels.seed)
            }
            None if seeds.is_empty() => {
                let fix = "add `seeds = { from = 0, count = 16 }`, or a list";
                return Err(Error::setting("simulation.seeds", "no seeds are given", fix));
            }
            None => {
                let spectrum = initial.checked_spectrum(*cosmology, simulation.full_grid())?;
                case.sigma8 = cosmology.sigma8.or_else(|| spectrum.sigma8());
                (CaseStart::Spectrum(spectrum), None)
            }
        };
        if let Some(original) = case.settings.initial.as_mut().and_then(InitialSettings::input_mut) {
            let hash = crate::hash::sha256_of_file(original)?;
            let copy = copy_path(initial, &hash).expect("a file that was read has a name");
            inputs.insert(copy.clone(), std::mem::replace(original, copy));
            case.input_sha256 = Some(hash);
        }
        let runs = if seeds.is_empty() { vec![case.file_run_key(file_seed)] } else { case.run_keys(&seeds) };
        case.settings.zoom = zoom::resolve(&case, &runs)?;
        Ok(Some((CaseRuns { runs, case: case.with_id() }, start)))
    }
}

/// Refuses particle runs whose default starts differ, since that would pass for an effect of what is swept.
fn check_one_default_start(manifest: &Manifest) -> Result<()> {
    let cases = manifest.cases.iter().map(|entry| &entry.case);
    let defaulted = cases.filter(|case| !case.solver().has_wave_effects());
    if defaulted.filter_map(|case| case.settings.initial.as_ref()).map(|initial| initial.method).all_equal() {
        return Ok(());
    }
    let problem = "its default depends on the box and the particle's mass, and differs between these cases";
    Err(Error::setting(
        "initial.method",
        problem,
        "give one for all: \"particles\" for 2LPT, or \"field\" for the waves' start",
    ))
}

pub(crate) fn without_training() -> Error {
    Error::setting(
        "train",
        "this psistream was built without training",
        "build it with `--features train`, or remove the table",
    )
}

/// Checks that `initial.file` suits the case, and returns its labels.
fn check_wavefunction(file: &Path, case: &Case, seeds: &[u64]) -> Result<Labels> {
    const KEY: &str = "initial.file";
    let CaseSettings { cosmology, simulation, .. } = &case.settings;
    if seeds.len() > 1 {
        let problem = "a wavefunction from a file makes one run";
        return Err(Error::setting("simulation.seeds", problem, "remove `seeds`, or `initial.file`"));
    }
    let side = numpy::inspect(file).map_err(|error| error.in_setting(KEY))?.side;
    // With a parent, the file is the one that its coarser grid started from.
    if side > simulation.grid || (side < simulation.grid && case.parent().is_none()) {
        let problem = format!("{} holds {side}³ values, but `simulation.grid` is {}", file.display(), simulation.grid);
        return Err(Error::setting(KEY, problem, format!("set `grid = {side}`, or give another file")));
    }
    let labels = Labels::read_checked(file, case.start(), simulation.box_mpc_h, cosmology, seeds.first().copied())
        .map_err(|error| error.in_setting(KEY))?;
    if labels.is_unresolved {
        let problem = format!("{} was exported after its run became unresolved", file.display());
        return Err(Error::setting(KEY, problem, "give an earlier snapshot, or one from a finer grid"));
    }
    Ok(labels)
}

/// Reads and checks the manifest of `psistream import`.
pub(crate) fn load_import(path: &Path) -> Result<(ImportSettings, Manifest)> {
    let document = Document::read::<ImportSettings>(path, &[])?;
    let load = || {
        let import: ImportSettings = document.parse(&[])?;
        let manifest = import.manifest()?;
        Ok((import, manifest))
    };
    load().map_err(|error| document.locate(error))
}
