//! `dataset.json`: the runs that a folder holds or will hold, and what may be added to them.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use itertools::Itertools;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Case, Claim, Dataset, FORMAT_VERSION, Run, RunKey};
use crate::catalog::{RunRow, SpectrumRow};
use crate::durable::{self, Commit};
use crate::error::{At, Error, Result};
use crate::initial::Realization;

const FILE: &str = "dataset.json";
/// Claims that are not on runs start with a character that no run id can.
const WRITERS: &str = "_writers";
const ELSEWHERE: &str = "give another folder with `--out`; nothing was changed";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Manifest {
    psistream_format: u32,
    pub cases: Vec<Entry>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Entry {
    pub case: Case,
    pub runs: Vec<RunKey>,
}

impl Manifest {
    pub fn new(cases: Vec<Entry>) -> Self {
        Self { psistream_format: FORMAT_VERSION, cases }
    }

    /// By seed and then by id, however the pipeline file listed them.
    pub fn runs(&self) -> Vec<Run> {
        let of_case = |entry: &Entry| {
            let case = Arc::new(entry.case.clone());
            let run = |key: &RunKey| Run {
                id: key.id.clone(),
                realization: Realization { seed: key.seed, inverted: key.inverted },
                case: case.clone(),
            };
            entry.runs.iter().map(run).collect_vec()
        };
        let mut runs = self.cases.iter().flat_map(of_case).collect_vec();
        runs.sort_by(|a, b| (a.realization.seed, &a.id).cmp(&(b.realization.seed, &b.id)));
        runs
    }

    /// Refuses cases that could not be compared with each other.
    pub fn check(&self) -> Result<()> {
        let (mut physics, mut tables) = (HashMap::new(), HashMap::new());
        for Entry { case, .. } in &self.cases {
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
            let cold = |case: &Case| {
                case.settings
                    .initial
                    .as_ref()
                    .and_then(|initial| initial.spectrum.as_ref())
                    .is_some_and(|table| table.fuzzy_cutoff)
            };
            let (a, b) = (first.settings.cosmology, case.settings.cosmology);
            let fixed = [
                ("axion_mass_ev", a.axion_mass_ev != b.axion_mass_ev && !(cold(first) && cold(case))),
                ("omega_m", a.omega_m != b.omega_m),
                ("omega_b", a.omega_b != b.omega_b),
                ("h", a.h != b.h),
                ("n_s", a.n_s != b.n_s && !table.is_transfer()),
            ];
            if let Some((name, _)) = fixed.into_iter().find(|&(_, differs)| differs) {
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

    /// Adds seeds and cases. Anything else that differs is an error that names it.
    fn extend(&mut self, planned: &Self) -> Result<(), String> {
        let known: HashMap<_, _> =
            self.cases.iter().enumerate().map(|(index, entry)| (entry.case.name.clone(), index)).collect();
        for entry in &planned.cases {
            let (name, swept) = (&entry.case.name, &entry.case.swept);
            if let Some(&index) = known.get(name) {
                let held = &mut self.cases[index];
                compare(held.case.physics(), entry.case.physics(), &[])?;
                held.case.settings.simulation.allow_unresolved = entry.case.settings.simulation.allow_unresolved;
                held.runs = held.runs.iter().chain(&entry.runs).cloned().sorted().dedup().collect();
            } else {
                if let Some(first) = self.cases.first() {
                    compare(first.case.physics(), entry.case.physics(), &[&first.case.swept[..], swept].concat())?;
                }
                self.cases.push(entry.clone());
            }
        }
        Ok(())
    }
}

fn compare(held: BTreeMap<String, Value>, planned: BTreeMap<String, Value>, swept: &[String]) -> Result<(), String> {
    let overlaps = |a: &str, b: &str| a.split('.').zip(b.split('.')).all(|(a, b)| a == b);
    let show = |value: Option<&Value>| value.map_or("unset".into(), |value| format!("{:.120}", value.to_string()));
    let differences = held.keys().merge(planned.keys()).dedup().filter(|&key| held.get(key) != planned.get(key));
    let differences = differences.filter(|key| !swept.iter().any(|swept| overlaps(swept, key)));
    let lines = differences
        .map(|key| format!("\n  {key} is {} there, and {} here", show(held.get(key)), show(planned.get(key))))
        .join("");
    if lines.is_empty() { Ok(()) } else { Err(lines) }
}

impl Dataset {
    /// `None` if the folder has none.
    pub fn try_manifest(&self) -> Result<Option<Manifest>> {
        #[derive(Deserialize)]
        struct Version {
            psistream_format: u32,
        }
        let path = self.path.join(FILE);
        let Some(bytes) = durable::read(&path)? else { return Ok(None) };
        let Ok(Version { psistream_format }) = serde_json::from_slice(&bytes) else {
            return Err(Error::input(
                format!("{} is damaged, or not psistream's", path.display()),
                "restore it, or use another folder",
            ));
        };
        if psistream_format > FORMAT_VERSION {
            let problem = format!(
                "{} has format {psistream_format}, and this version reads up to {FORMAT_VERSION}",
                path.display()
            );
            return Err(Error::input(problem, "upgrade psistream"));
        }
        let manifest: Manifest = serde_json::from_slice(&bytes).at(&path)?;
        // Ids become paths, and a dataset may come from someone else.
        match manifest.cases.iter().flat_map(|entry| &entry.runs).find(|run| !is_plain_name(&run.id)) {
            Some(run) => Err(format!("{:?} is no run id", run.id)).at(&path),
            None => Ok(Some(manifest)),
        }
    }

    pub fn manifest(&self) -> Result<Manifest> {
        self.try_manifest()?.ok_or_else(|| {
            let problem = format!("{} is not a psistream folder: it has no {FILE}", self.path.display());
            Error::input(problem, "give the output folder of `psistream run` or `psistream import`")
        })
    }

    /// The folder's manifest with `planned` added, if that is allowed. Nothing is written.
    pub fn extended(&self, planned: &Manifest) -> Result<Manifest> {
        let folder = self.path.display();
        if self.path.is_file() {
            return Err(Error::input(format!("{folder} is a file"), ELSEWHERE));
        }
        // Listed first: another process writes the manifest before anything else.
        let entries = durable::unless_absent(self.path.read_dir()).at(&self.path)?.into_iter().flatten().flatten();
        let foreign = entries
            .map(|entry| entry.file_name())
            .find(|name| !name.as_encoded_bytes().starts_with(b".") && name != "lost+found");
        let mut manifest = match (self.try_manifest()?, foreign) {
            (Some(manifest), _) => manifest,
            (None, None) => Manifest::new(Vec::new()),
            (None, Some(name)) => {
                return Err(Error::input(format!("{folder} holds {name:?}, and is not a psistream folder"), ELSEWHERE));
            }
        };
        if !planned.cases.is_empty() && !Claim::is_shared(self, WRITERS) {
            self.forget_unstarted(&mut manifest);
        }
        manifest
            .extend(planned)
            .map_err(|lines| Error::input(format!("{folder} holds runs with other settings:{lines}"), ELSEWHERE))?;
        manifest.check()?;
        Ok(manifest)
    }

    /// Runs that an earlier command listed but never began must not bind the next: it may be the
    /// very command that corrects their settings.
    fn forget_unstarted(&self, manifest: &mut Manifest) {
        let has_begun = |run: &&Run| {
            self.catalog.path::<RunRow>(&run.id).exists()
                || self.catalog.path::<SpectrumRow>(&run.id).exists()
                || self.restart_path(run).exists()
                || self.group(run).has_first_shard()
        };
        let runs = manifest.runs();
        let begun: HashSet<_> = runs.iter().filter(has_begun).map(|run| &run.id).collect();
        manifest.cases.iter_mut().for_each(|entry| entry.runs.retain(|run| begun.contains(&run.id)));
        manifest.cases.retain(|entry| !entry.runs.is_empty());
    }

    /// Creates or extends the folder, and puts `record` in it as `pipeline.toml`. While the result
    /// is held, no other process can take the planned runs off the list.
    ///
    /// Taking the claim writes to the folder, so call [`Self::extended`] first to refuse a foreign one.
    pub fn adopt(&self, planned: &Manifest, record: Option<&str>) -> Result<Claim> {
        let _claim = Claim::wait(self, "_manifest")?;
        let manifest = serde_json::to_string(&self.extended(planned)?).at(&self.path)?;
        let mut commit = Commit::default();
        for (name, text) in [(FILE, Some(&*manifest)), ("pipeline.toml", record)] {
            let path = self.path.join(name);
            let held = durable::read(&path)?;
            if let Some(text) = text.filter(|text| held.as_deref() != Some(text.as_bytes())) {
                commit.write(&path, text.as_bytes())?;
            }
        }
        // The manifest comes first, since a folder with anything else and no manifest is foreign.
        commit.finish()?;
        let tables = planned.cases.iter().filter_map(|entry| self.table_copy(&entry.case));
        for (table, copy) in tables.unique_by(|(_, copy)| copy.clone()) {
            let bytes = std::fs::read(table).at(table)?;
            if durable::read(&copy)?.as_ref() != Some(&bytes) {
                durable::write(&copy, &bytes)?;
            }
        }
        Claim::share(self, WRITERS)
    }
}

/// Whether `name` is safe as a file name on any system, and in a shell.
pub fn is_plain_name(name: &str) -> bool {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "._+-".contains(c);
    name.len() <= 200 && name.starts_with(|c: char| c.is_ascii_alphanumeric()) && name.chars().all(allowed)
}
