//! `dataset.json`: the runs that a folder holds or will hold, and what may be added to them.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::PathBuf;

use itertools::Itertools;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Dataset, FORMAT_VERSION, Publication};
use crate::error::{At, Error, Result};
use crate::simulation::{Case, Design, RunKey, RunList};
use crate::storage::checksum;
use crate::storage::checksum::Checksum;

const FILE: &str = "dataset.json";
/// The key of the times in [`Case::physics`].
const TIMES: &str = "simulation.scale_factors";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Manifest {
    pub psistream_format: u32,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub publication: Option<Publication>,
    pub cases: Vec<CaseRuns>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct CaseRuns {
    pub case: Case,
    pub runs: Vec<RunKey>,
}

impl Manifest {
    pub(crate) fn new(cases: Vec<CaseRuns>) -> Self {
        Self { psistream_format: FORMAT_VERSION, publication: None, cases }
    }

    /// Checks the settings, and the ids that become paths, since a dataset may come from someone else.
    fn validate(&self) -> Result<(), String> {
        for CaseRuns { case, runs } in &self.cases {
            let checked = case.corners().try_for_each(|corner| corner.validate());
            checked.map_err(|error| error.to_string().lines().take(1).collect::<String>())?;
            let name = Some(&case.name).filter(|name| !name.is_empty());
            if let Some(id) = runs.iter().map(|run| &run.id).chain(&case.id).chain(name).find(|id| !is_plain_name(id)) {
                return Err(format!("{id:?} is no id"));
            }
            let Some(design) = &case.design else { continue };
            let is_complete = runs.iter().all(|run| design.has_point(run.seed));
            if !is_complete || design.ranges.values().any(|range| range.from > range.to) {
                return Err("its `design` does not give every run a point".into());
            }
        }
        Ok(())
    }

    /// All the runs, sorted by seed and then by id, however the pipeline file listed them.
    pub(crate) fn runs(&self) -> RunList {
        self.clone().into_runs()
    }

    pub(crate) fn into_runs(self) -> RunList {
        RunList::new(self.cases.into_iter().map(|entry| (entry.case, entry.runs)))
    }

    /// The runs that `planned` lists, with their cases as this manifest has them.
    pub(crate) fn runs_of(self, planned: &Self) -> RunList {
        let listed = planned.run_ids();
        self.into_runs().filter(|_, key| listed.contains(key.id.as_str()))
    }

    pub(super) fn run_ids(&self) -> HashSet<&str> {
        self.cases.iter().flat_map(|entry| &entry.runs).map(|run| run.id.as_str()).collect()
    }

    /// Refuses cases that could not be compared with each other.
    pub(crate) fn check<'a>(&'a self) -> Result<()> {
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
            if initial.spectrum.is_some() {
                let first: &Case = tables.entry(&case.input_sha256).or_insert(case);
                case.corners().try_for_each(|corner| check_table_follows(first, &corner))?;
            }
        }
        // Some file systems take names that differ only in case for the same.
        let folded = |id: &'a str| id.bytes().map(|byte| byte.to_ascii_lowercase());
        let ids = self.cases.iter().flat_map(|entry| &entry.runs).map(|run| run.id.as_str());
        let mut neighbours = ids.sorted_by(|a, b| folded(a).cmp(folded(b))).tuple_windows();
        match neighbours.find_map(|(a, b)| a.eq_ignore_ascii_case(b).then_some(a)) {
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
        self.publication = planned.publication.clone().or(self.publication.take());
        for entry in &planned.cases {
            let name = &entry.case.name;
            if let Some(&index) = known.get(name) {
                let existing = &mut self.cases[index];
                check_extends(&existing.case, &entry.case)?;
                existing.check_seeds(entry)?;
                existing.add_points(entry)?;
                existing.case.times = entry.case.times.clone();
                let parent = existing.case.parent().map(PathBuf::from);
                existing.case.settings = entry.case.settings.clone();
                // The parent is often given by `--set`, which the command that resumes may lack.
                if let Some(initial) = &mut existing.case.settings.initial {
                    initial.dataset = initial.dataset.take().or(parent);
                }
                let known: HashSet<_> = existing.runs.iter().map(|run| &run.id).collect();
                let added = entry.runs.iter().filter(|run| !known.contains(&run.id)).cloned().collect_vec();
                existing.runs.extend(added);
                existing.runs.sort();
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
    /// Adds the points that `planned` lists in a file, and refuses to change that of any run.
    fn add_points(&mut self, planned: &Self) -> Result<(), String> {
        let Some((own, new)) = self.case.design.as_ref().zip(planned.case.design.as_ref()) else { return Ok(()) };
        let is_changed = |seed| new.points.is_some() && new.has_point(seed) && new.point(seed) != own.point(seed);
        if let Some(run) = self.runs.iter().find(|run| is_changed(run.seed)) {
            let show =
                |design: &Design| design.point(run.seed).iter().map(|(_, value)| format!("{value:?}")).join(", ");
            return Err(format!("\n  the point of seed {} is {} there, and {} here", run.seed, show(own), show(new)));
        }
        self.case.design = Some(own.with_points_of(new));
        Ok(())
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

/// Refuses a `case` that has the same spectrum table as `first`, and a cosmology that the table does not follow.
fn check_table_follows(first: &Case, case: &Case) -> Result<()> {
    let [Some(first_table), Some(table)] = [first, case].map(|case| case.settings.initial.as_ref()?.spectrum.as_ref())
    else {
        return Ok(());
    };
    let a = first.settings.cosmology;
    let b = case.settings.cosmology;
    let fixed_by_table = [
        ("axion_mass_ev", a.axion_mass_ev != b.axion_mass_ev && !(first_table.fuzzy_cutoff && table.fuzzy_cutoff)),
        ("omega_m", a.omega_m != b.omega_m),
        ("omega_b", a.omega_b != b.omega_b),
        ("h", a.h != b.h),
        ("n_s", a.n_s != b.n_s && !table.is_transfer()),
    ];
    let Some((name, _)) = fixed_by_table.into_iter().find(|&(_, differs)| differs) else { return Ok(()) };
    let problem =
        format!("it varies over one fixed table, {}, so the initial spectrum would not follow", table.file.display());
    let fix = "list a [[case]] for each value with its own table, or use the built-in spectrum; for the mass, a cold \
               table with `fuzzy_cutoff = true` also follows";
    Err(Error::setting(&format!("cosmology.{name}"), problem, fix))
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
        let file = self.root.join(FILE);
        file.write_if_changed(&checksum::fill_in(serde_json::to_vec(&checksum::json(manifest)).at(&file)?))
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
