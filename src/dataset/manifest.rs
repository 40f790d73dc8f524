//! `dataset.json`: the runs that a folder holds or will hold, and what may be added to them.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;

use itertools::Itertools;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Dataset, FORMAT_VERSION};
use crate::error::{At, Error, Result};
use crate::initial::Realization;
use crate::simulation::{Case, Run, RunKey};
use crate::storage::checksum;
use crate::storage::checksum::Checksum;

const FILE: &str = "dataset.json";
/// The key of the times in [`Case::physics`].
const TIMES: &str = "simulation.scale_factors";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Manifest {
    pub psistream_format: u32,
    pub cases: Vec<CaseRuns>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct CaseRuns {
    pub case: Case,
    pub runs: Vec<RunKey>,
}

impl Manifest {
    pub(crate) fn new(cases: Vec<CaseRuns>) -> Self {
        Self { psistream_format: FORMAT_VERSION, cases }
    }

    /// Checks the settings, and the ids that become paths, since a dataset may come from someone else.
    fn validate(&self) -> Result<(), String> {
        for CaseRuns { case, runs } in &self.cases {
            case.validate().map_err(|error| error.to_string().lines().take(1).collect::<String>())?;
            if let Some(id) = runs.iter().map(|run| &run.id).chain(&case.id).find(|id| !is_plain_name(id)) {
                return Err(format!("{id:?} is no id"));
            }
        }
        Ok(())
    }

    /// All the runs, sorted by seed and then by id, however the pipeline file listed them.
    pub(crate) fn runs(&self) -> Vec<Run> {
        let mut runs = self.cases.iter().flat_map(CaseRuns::to_runs).collect_vec();
        runs.sort_by(|a, b| (a.realization.seed, &a.id).cmp(&(b.realization.seed, &b.id)));
        runs
    }

    /// The runs that `planned` lists, with their cases as this manifest has them.
    pub(crate) fn runs_of(&self, planned: &Self) -> Vec<Run> {
        let listed: HashSet<_> = planned.cases.iter().flat_map(|entry| &entry.runs).map(|run| &run.id).collect();
        self.runs().into_iter().filter(|run| listed.contains(&run.id)).collect()
    }

    /// Refuses cases that could not be compared with each other.
    pub(crate) fn check(&self) -> Result<()> {
        let mut physics = HashMap::new();
        let mut tables = HashMap::new();
        for CaseRuns { case, .. } in &self.cases {
            let Some(initial) = &case.settings.initial else { continue };
            if let Some(twin) = physics.insert(format!("{:?}", case.physics()), &case.name) {
                let problem = format!(
                    "the cases {twin:?} and {:?} have the same settings, so their runs would count twice",
                    case.name
                );
                return Err(Error::input(problem, "give each set of settings once in a folder"));
            }
            let Some(table) = &initial.spectrum else { continue };
            let first: &Case = tables.entry(&case.input_sha256).or_insert(case);
            let has_cold_table = |case: &Case| {
                case.settings
                    .initial
                    .as_ref()
                    .and_then(|initial| initial.spectrum.as_ref())
                    .is_some_and(|table| table.fuzzy_cutoff)
            };
            let a = first.settings.cosmology;
            let b = case.settings.cosmology;
            let fixed_by_table = [
                (
                    "axion_mass_ev",
                    a.axion_mass_ev != b.axion_mass_ev && !(has_cold_table(first) && has_cold_table(case)),
                ),
                ("omega_m", a.omega_m != b.omega_m),
                ("omega_b", a.omega_b != b.omega_b),
                ("h", a.h != b.h),
                ("n_s", a.n_s != b.n_s && !table.is_transfer()),
            ];
            if let Some((name, _)) = fixed_by_table.into_iter().find(|&(_, differs)| differs) {
                let problem = format!(
                    "it varies over one fixed table, {}, so the initial spectrum would not follow",
                    table.file.display()
                );
                let fix = "list a [[case]] for each value with its own table, or use the built-in spectrum; for the \
                           mass, a cold table with `fuzzy_cutoff = true` also follows";
                return Err(Error::setting(&format!("cosmology.{name}"), problem, fix));
            }
        }
        match self.cases.iter().flat_map(|entry| &entry.runs).map(|run| run.id.to_lowercase()).duplicates().next() {
            Some(id) => Err(Error::input(
                format!("two runs would be named {id}"),
                "give the cases, or their files, different names",
            )),
            None => Ok(()),
        }
    }

    /// Adds the seeds, cases and later snapshots of `planned`. Any other difference is an error that names the setting.
    pub(crate) fn extend(&mut self, planned: &Self) -> Result<(), String> {
        let known: HashMap<_, _> =
            self.cases.iter().enumerate().map(|(index, entry)| (entry.case.name.clone(), index)).collect();
        for entry in &planned.cases {
            let name = &entry.case.name;

            if let Some(&index) = known.get(name) {
                let existing = &mut self.cases[index];
                check_extends(&existing.case, &entry.case)?;
                existing.check_seeds(entry)?;
                existing.case.times = entry.case.times.clone();
                let parent = existing.case.parent().map(PathBuf::from);
                existing.case.settings = entry.case.settings.clone();
                // The parent is often given by `--set`, which the command that resumes may lack.
                if let Some(initial) = &mut existing.case.settings.initial {
                    initial.dataset = initial.dataset.take().or(parent);
                }
                existing.runs =
                    existing.runs.iter().chain(&entry.runs).unique_by(|run| &run.id).cloned().sorted().collect();
            } else {
                self.check_new_case(&entry.case)?;
                if self.cases.iter().any(|existing| existing.case.spectrum_revision != entry.case.spectrum_revision) {
                    return Err(format!("\n  an earlier version read their table in another way than {name:?} would"));
                }
                self.cases.push(entry.clone());
            }
        }
        Ok(())
    }

    /// Refuses a case that differs from the folder's others in a setting that is not swept.
    fn check_new_case(&self, case: &Case) -> Result<(), String> {
        let Some(first) = self.cases.first().map(|entry| &entry.case) else { return Ok(()) };
        let mut free = first.swept.iter().chain(&case.swept).map(String::as_str).collect_vec();
        // The others may have been given later times, or be about to be. But a case that differs from one of them only
        // in its times would count its runs twice.
        let is_twin = |other: &CaseRuns| check_same_physics(other.case.physics(), case.physics(), &[TIMES]).is_ok();
        let starts_alike = first.times.iter().zip(&case.times).all(|(a, b)| a == b);
        if first.times != case.times && starts_alike && !self.cases.iter().any(is_twin) {
            free.push(TIMES);
        }
        check_same_physics(first.physics(), case.physics(), &free)
    }
}

impl CaseRuns {
    pub(super) fn to_runs(&self) -> Vec<Run> {
        let case = Arc::new(self.case.clone());
        let run = |key: &RunKey| Run {
            id: key.id.clone(),
            realization: Realization { seed: key.seed, inverted: key.inverted },
            case: case.clone(),
        };
        self.runs.iter().map(run).collect()
    }
    /// Refuses to change the seed of a run that comes from a file. The seed decides the split, so a run can have only
    /// one, and so can the realization in a file.
    fn check_seeds(&self, planned: &Self) -> Result<(), String> {
        if self.case.is_drawn_from_spectrum() || self.case.settings.prediction.is_some() {
            return Ok(());
        }
        let (Some(existing), Some(planned)) = (self.runs.first(), planned.runs.first()) else { return Ok(()) };
        // Format 1 gave seed 0 to every file that had none.
        let is_unseeded = |run: &RunKey| run.id == planned.id && run.seed == 0 && self.case.settings.initial.is_some();
        match self.runs.contains(planned) || self.runs.iter().any(is_unseeded) {
            true => Ok(()),
            false => Err(format!(
                "\n  {} has seed {} there, and would be {} with seed {} here",
                existing.id, existing.seed, planned.id, planned.seed
            )),
        }
    }
}

/// Fails unless `planned` is the `existing` case, perhaps with later times added.
pub(super) fn check_extends(existing: &Case, planned: &Case) -> Result<(), String> {
    let free = if planned.times.starts_with(&existing.times) { &[TIMES][..] } else { &[] };
    check_same_physics(existing.physics(), planned.physics(), free)
}

/// Fails with a line for each setting that differs, apart from the `free` ones.
pub(super) fn check_same_physics(
    existing: BTreeMap<String, Value>,
    planned: BTreeMap<String, Value>,
    free: &[&str],
) -> Result<(), String> {
    let overlaps = |a: &str, b: &str| a.split('.').zip(b.split('.')).all(|(a, b)| a == b);
    let show = |value: Option<&Value>| value.map_or("unset".into(), |value| format!("{:.120}", value.to_string()));
    let differences =
        existing.keys().merge(planned.keys()).dedup().filter(|&key| existing.get(key) != planned.get(key));
    let differences = differences.filter(|key| !free.iter().any(|free| overlaps(free, key)));
    let lines = differences
        .map(|key| format!("\n  {key} is {} there, and {} here", show(existing.get(key)), show(planned.get(key))))
        .join("");
    if lines.is_empty() { Ok(()) } else { Err(lines) }
}

impl Dataset {
    /// Reads the manifest, or returns `None` if the folder has none.
    pub(crate) fn try_manifest(&self) -> Result<Option<Manifest>> {
        #[derive(Deserialize)]
        struct Version {
            psistream_format: u32,
        }
        let path = self.root.join(FILE);
        let Some(bytes) = path.read()? else { return Ok(None) };
        let format = serde_json::from_slice(&bytes).ok().map(|version: Version| version.psistream_format);
        if format.is_none() && checksum::check(&bytes) == Checksum::Absent {
            let problem = format!("{path} is damaged, or not psistream's");
            return Err(Error::input(problem, "restore it, or use another folder"));
        }
        let read = checksum::parse_json(&bytes, format, FORMAT_VERSION, path.path());
        let fix = "restore it; or move it elsewhere and repeat each command that made the folder, which keep the runs \
                   unless version 0.1.0 made them";
        read.and_then(|manifest: Manifest| manifest.validate().at(&path).map(|()| Some(manifest)))
            .map_err(|error| error.with_fix(fix))
    }

    pub(crate) fn save_manifest(&self, manifest: &Manifest) -> Result<()> {
        self.root.join(FILE).write_if_changed(&checksum::fill_in(checksum::json(manifest).to_string()))
    }

    pub(crate) fn has_manifest(&self) -> bool {
        self.root.join(FILE).exists()
    }

    /// The manifest of a folder that must have runs, and not only a model.
    pub(crate) fn manifest_with_runs(&self) -> Result<Manifest> {
        let no_runs = || Error::input(format!("{} has no runs of its own", self.root), "give the folder of a dataset");
        Some(self.manifest()?)
            .filter(|manifest| manifest.cases.iter().any(|entry| !entry.runs.is_empty()))
            .ok_or_else(no_runs)
    }

    pub(crate) fn manifest(&self) -> Result<Manifest> {
        let manifest = if self.root.is_file() { None } else { self.try_manifest()? };
        manifest.ok_or_else(|| {
            let problem = format!("{} is not a psistream folder: it has no {FILE}", self.root);
            Error::input(problem, "give the output folder of `psistream run` or `psistream import`")
        })
    }
}

/// Whether `name` is safe as a file name on any system, and in a shell.
pub(crate) fn is_plain_name(name: &str) -> bool {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "._+-".contains(c);
    name.len() <= 200 && name.starts_with(|c: char| c.is_ascii_alphanumeric()) && name.chars().all(allowed)
}
