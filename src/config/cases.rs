//! Resolves each variant of a pipeline into a case and its runs.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::document::Document;
use super::sweep::Variant;
use super::{MAX_RUNS, PipelineFile, SOLVER_DEFAULTS, sample, zoom};
use crate::cosmology::Spectrum;
use crate::dataset::{CaseRuns, copy_path};
use crate::error::{Error, Result};
use crate::exchange::{Labels, numpy};
use crate::initial::{InitialSettings, Method};
use crate::simulation::{Case, CaseSettings, Design, corners};
use crate::solver::SimulationSettings;

/// What a case starts from, as the pipeline file gives it.
pub(super) enum CaseStart {
    Spectrum(Spectrum),
    /// Each run has its own spectrum, from these settings.
    Sampled(InitialSettings),
    File(PathBuf),
}

/// Gathers the cases of a pipeline.
pub(super) struct CaseResolver<'a> {
    document: &'a Document,
    design: Option<Arc<Design>>,
    pub entries: Vec<CaseRuns>,
    /// What each case starts from, keyed by its name.
    pub starts: HashMap<String, CaseStart>,
    /// The path of each input file, keyed by the path of its copy in the output folder.
    pub inputs: BTreeMap<PathBuf, PathBuf>,
    /// The first seed, if the seeds have no end.
    pub endless_from: Option<u64>,
    /// The `initial.method` of the particle runs that leave it out.
    default_method: Option<Method>,
    run_count: usize,
}

impl<'a> CaseResolver<'a> {
    pub(super) fn new(document: &'a Document) -> Result<Self> {
        let (design, file) = sample::read(document)?.unzip();
        let mut inputs = BTreeMap::new();
        if let Some(file) = file.flatten() {
            let folder = format!("tables/{:.16}", crate::hash::sha256_of_file(&file)?);
            inputs.insert(Path::new(&folder).join(file.file_name().unwrap_or_default()), file);
        }
        Ok(Self {
            document,
            design: design.map(Arc::new),
            entries: Vec::new(),
            starts: HashMap::new(),
            inputs,
            endless_from: None,
            default_method: None,
            run_count: 0,
        })
    }

    /// Adds the case of `variant`, if anything is simulated. A sampled one is checked at each corner of its design.
    ///
    /// Returns the document as the variant has it at the first corner, and the variant there.
    pub(super) fn add(&mut self, variant: &Variant) -> Result<(PipelineFile, Variant)> {
        let ranges = self.design.as_ref().map(|design| design.ranges.clone()).unwrap_or_default();
        if let Some(setting) = variant.settings.iter().find(|setting| ranges.keys().any(|p| p.key() == setting.key)) {
            return Err(Error::setting(&setting.origin, "[sample] sets it too", "set it in one place"));
        }
        let is_from_file = self.design.as_ref().is_some_and(|design| design.points.is_some());
        let mut first = None;
        for corner in corners(&ranges).map(|point| variant.at(&point, is_from_file)) {
            let resolved = self.resolve(variant, &corner).map_err(|error| corner.locate(error))?;
            first.get_or_insert((resolved, corner));
        }
        let ((pipeline, case), corner) = first.expect("there is at least one corner");
        let Some((entry, start)) = case else { return Ok((pipeline, corner)) };
        let endless_from = pipeline.simulation.as_ref().and_then(SimulationSettings::endless_from);
        if std::mem::replace(&mut self.endless_from, endless_from) != endless_from && !self.entries.is_empty() {
            let problem = "endless seeds must be the same in every case";
            return Err(Error::setting("simulation.seeds", problem, "give them once, under [simulation]"));
        }
        self.run_count += entry.runs.len();
        if self.run_count > MAX_RUNS {
            let problem = format!("the seeds and the sweep make more than {MAX_RUNS} runs");
            return Err(Error::setting("simulation.seeds", problem, "divide the ensemble between pipelines"));
        }
        self.starts.insert(entry.case.name.clone(), start);
        self.entries.push(entry);
        Ok((pipeline, corner))
    }

    fn resolve(
        &mut self,
        variant: &Variant,
        corner: &Variant,
    ) -> Result<(PipelineFile, Option<(CaseRuns, CaseStart)>)> {
        let is_given = |key: &str| self.document.has(key) || variant.sets(key);
        let mut pipeline: PipelineFile = self.document.parse(&corner.settings)?;
        pipeline.apply_solver_defaults(is_given);
        let case = pipeline.resolve_case(variant, self.design.as_ref(), &mut self.inputs)?;
        let has_particles = case.as_ref().is_some_and(|(entry, _)| !entry.case.solver().has_wave_effects());
        // Default starts that differ would pass for an effect of what is varied.
        let method = pipeline.initial.method;
        if has_particles && !is_given("initial.method") && *self.default_method.get_or_insert(method) != method {
            let problem = "its default depends on the box and the particle's mass, and differs between these cases";
            let fix = "give one for all: \"particles\" for 2LPT, or \"field\" for the waves' start";
            return Err(Error::setting("initial.method", problem, fix));
        }
        Ok((pipeline, case))
    }
}

/// The seeds of a sampled `pipeline`. With a file of points, they are by default all that it has.
fn sampled_seeds(design: &Design, pipeline: &PipelineFile) -> Result<Vec<u64>> {
    if pipeline.zoom.is_some() || pipeline.initial.file.is_some() {
        let problem = "a zoom follows one halo, and `initial.file` holds one universe";
        return Err(Error::setting("sample", problem, "remove [sample], or use [sweep]"));
    }
    let simulation = pipeline.simulation.as_ref().expect("there is something to simulate");
    let seeds = simulation.seeds()?;
    let Some(points) = &design.points else { return Ok(seeds) };
    let fix = "leave `seeds` out to take every row; without a `seed` column, the rows are seeds 0, 1, 2 and so on";
    match seeds.iter().find(|seed| !points.contains_key(seed)) {
        _ if simulation.endless_from().is_some() => {
            Err(Error::setting("simulation.seeds", "`sample.file` has an end", fix))
        }
        Some(seed) => Err(Error::setting("simulation.seeds", format!("`sample.file` has no row for seed {seed}"), fix)),
        None if seeds.is_empty() => Ok(points.keys().copied().collect()),
        None => Ok(seeds),
    }
}

impl PipelineFile {
    /// Validates one variant, and returns its runs and what they start from, or `None` if nothing is simulated. It
    /// adds the case's input file to `inputs`.
    fn resolve_case(
        &mut self,
        variant: &Variant,
        design: Option<&Arc<Design>>,
        inputs: &mut BTreeMap<PathBuf, PathBuf>,
    ) -> Result<Option<(CaseRuns, CaseStart)>> {
        self.store.validate(self.simulation.as_ref().map(|simulation| simulation.precision).unwrap_or_default())?;
        let Self { cosmology, simulation: Some(simulation), initial, store, .. } = &*self else { return Ok(None) };
        cosmology.validate()?;
        initial.validate()?;
        simulation.validate(initial.scale_factor())?;
        let seeds = match design {
            Some(design) => sampled_seeds(design, self)?,
            None => simulation.seeds()?,
        };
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
            design: design.cloned(),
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
                case = case.with_blocks();
                (
                    if design.is_some() { CaseStart::Sampled(initial.clone()) } else { CaseStart::Spectrum(spectrum) },
                    None,
                )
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
