//! Defines a case, which is one set of settings, and a run, which is a case with a seed.

use std::collections::BTreeMap;
use std::num::NonZeroU64;
use std::path::Path;
use std::sync::Arc;

use itertools::Itertools;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::design::{self, Design, Parameter, Point, Range, corners, kronecker};
use crate::analysis::{HaloFinder, HaloSettings, LinearPower, wave_snapshot};
use crate::cosmology::{Clock, Cosmology, Spectrum};
use crate::error::{Error, Result};
use crate::field::{Device, Field, Grid, Snapshot};
use crate::initial::{InitialConditions, InitialSettings, InitialSpectrum, Method, Realization};
use crate::solver::{ListOr, SimulationSettings, SolverFactory, SolverKind, SolverSetup, ZoomSettings};
use crate::store::StoreSettings;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct CaseSettings {
    pub cosmology: Cosmology,
    pub simulation: SimulationSettings,
    /// `None` for imported and predicted runs.
    pub initial: Option<InitialSettings>,
    pub store: StoreSettings,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub zoom: Option<ZoomSettings>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub prediction: Option<Prediction>,
}

/// How a model made the runs of a case.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Prediction {
    pub weights_sha256: String,
    pub task: String,
    /// The seed of a generative model's draw.
    pub draw: Option<u64>,
    /// How many times finer that draw is than its cheap run.
    pub draw_factor: Option<usize>,
    /// Whether inputs outside the training set were allowed.
    pub extrapolate: bool,
}

impl CaseSettings {
    /// The settings of a whole box, with the default `[store]`.
    pub(crate) fn new(cosmology: Cosmology, simulation: SimulationSettings, initial: Option<InitialSettings>) -> Self {
        Self { cosmology, simulation, initial, store: StoreSettings::default(), zoom: None, prediction: None }
    }
}

/// The revision of how settings become an initial spectrum. It rises whenever the same settings come to give another
/// spectrum. In revision 1, a table was in Mpc/h whatever its header said, and grew as cold matter does.
pub(crate) const SPECTRUM_REVISION: u32 = 2;

/// One point of a sweep, or the whole of a pipeline that has none.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Case {
    /// The case's name, which is empty without a sweep.
    pub name: String,
    /// The dotted keys that the sweep or the listed case sets.
    pub swept: Vec<String>,
    pub settings: CaseSettings,
    /// The times of the snapshots, in ascending order.
    #[serde(rename = "scale_factors")]
    pub times: Vec<f64>,
    /// The σ8 of the initial spectrum, where it is known.
    pub sigma8: Option<f64>,
    pub input_sha256: Option<String>,
    #[serde(default = "first_revision")]
    pub spectrum_revision: u32,
    /// The id that ties each run's files to this case. It is a hash of [`Self::physics`] that is made once and then
    /// stored, so that a new setting cannot change it. It is `None` in format 1.
    pub id: Option<String>,
    /// The settings that each seed draws for itself. Only the case of a [`Run`] has their values.
    #[serde(default, skip_serializing_if = "Option::is_none", with = "design::shared")]
    pub design: Option<Arc<Design>>,
    /// How many consecutive seeds share one file of each table. With `None`, as in format 1, each run has its own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub seeds_per_block: Option<NonZeroU64>,
}

fn first_revision() -> u32 {
    1
}

/// A run as the manifest lists it under its case.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct RunKey {
    pub seed: u64,
    pub id: String,
    pub inverted: bool,
}

#[derive(Clone, Debug)]
pub(crate) struct Run {
    pub id: String,
    pub realization: Realization,
    pub case: Arc<Case>,
}

/// A number in [0, 1) that places a seed in the train/test split. It depends on the seed alone. Multiples of the
/// golden ratio spread any range of consecutive seeds evenly.
pub(crate) fn split_key(seed: u64) -> f64 {
    kronecker(seed, 0x9e37_79b9_7f4a_7c15)
}

impl Run {
    /// The run `key` of `case`. If that is sampled, the run gets a copy with its own values.
    pub(crate) fn new(case: &Arc<Case>, key: &RunKey) -> Self {
        let case = case.design.as_ref().map_or_else(|| case.clone(), |design| case.at(&design.point(key.seed)).into());
        Self { id: key.id.clone(), realization: Realization { seed: key.seed, inverted: key.inverted }, case }
    }

    pub(crate) fn split_key(&self) -> f64 {
        split_key(self.realization.seed)
    }

    /// The run of the same universe by another `solver`, on a grid of this `side`, straight to one snapshot at `time`.
    /// It stores that solver's own fields, and goes on even if it is unresolved.
    pub(crate) fn with_solver(&self, solver: SolverKind, side: usize, time: f64) -> Self {
        let times = vec![time];
        let CaseSettings { cosmology, simulation, initial, .. } = &self.case.settings;
        let simulation = SimulationSettings {
            solver,
            allow_unresolved: true,
            ..SimulationSettings::new(simulation.box_mpc_h, side, times.clone())
        };
        let mut settings = CaseSettings::new(*cosmology, simulation, initial.clone());
        settings.store.fields = solver.factory().fields().into();
        Self { case: Arc::new(Case { settings, times, ..(*self.case).clone() }), ..self.clone() }
    }
}

impl Case {
    /// A case with no name, no id and no input file.
    pub(crate) fn new(settings: CaseSettings, times: Vec<f64>) -> Self {
        Self {
            name: String::new(),
            swept: Vec::new(),
            settings,
            times,
            sigma8: None,
            input_sha256: None,
            spectrum_revision: SPECTRUM_REVISION,
            id: None,
            design: None,
            seeds_per_block: None,
        }
    }

    /// The case with the values of `point`.
    pub(crate) fn at(&self, point: &Point) -> Self {
        let mut case = self.clone();
        let CaseSettings { cosmology, simulation, initial, .. } = &mut case.settings;
        for &(parameter, value) in point {
            match parameter {
                Parameter::AxionMassEv => cosmology.axion_mass_ev = value,
                Parameter::Sigma8 => (cosmology.sigma8, case.sigma8) = (Some(value), Some(value)),
                Parameter::OmegaM => cosmology.omega_m = value,
                Parameter::H => cosmology.h = value,
                Parameter::NS => cosmology.n_s = value,
                Parameter::OmegaB => cosmology.omega_b = value,
                Parameter::BoxMpcH => simulation.box_mpc_h = value,
                Parameter::Redshift => initial.iter_mut().for_each(|initial| initial.redshift = value),
            }
        }
        case
    }

    /// The case at each corner of its design, or else just the case itself.
    pub(crate) fn corners(&self) -> impl Iterator<Item = Self> {
        let ranges = self.design.as_ref().map(|design| design.ranges.clone()).unwrap_or_default();
        corners(&ranges).map(|point| self.at(&point))
    }

    /// The clock that the solver, the diagnostics and the store of its runs use.
    pub(crate) fn clock(&self) -> Arc<dyn Clock> {
        Arc::new(self.settings.cosmology)
    }

    pub(crate) fn grid(&self) -> Grid {
        self.settings.simulation.full_grid()
    }

    /// The time of the last snapshot.
    pub(crate) fn end(&self) -> f64 {
        self.times[self.times.len() - 1]
    }

    pub(crate) fn solver(&self) -> &'static dyn SolverFactory {
        self.settings.simulation.factory(self.settings.zoom.as_ref())
    }

    /// The name of the solver, unless the runs were imported or predicted.
    pub(crate) fn solver_name(&self) -> Option<&'static str> {
        self.settings.initial.as_ref().map(|_| self.solver().name())
    }

    pub(crate) fn check_device(&self, device: Device) -> Result<()> {
        self.solver().check_device(&self.settings.simulation, device)
    }

    pub(crate) fn solver_setup(&self) -> SolverSetup<'_> {
        SolverSetup {
            settings: &self.settings.simulation,
            zoom: self.settings.zoom.as_ref(),
            fields: &self.settings.store.fields,
            clock: self.clock(),
            cosmology: self.cosmology_of_matter(),
            start: self.start(),
            times: &self.times,
        }
    }

    pub(crate) fn is_cold(&self) -> bool {
        self.settings.initial.as_ref().is_some_and(|initial| initial.cold)
    }

    /// The cosmology, which is [cold](Cosmology::cold) if the spectrum is.
    pub(super) fn cosmology_of_matter(&self) -> Cosmology {
        if self.is_cold() { self.settings.cosmology.cold() } else { self.settings.cosmology }
    }

    /// The settings that make a seed another universe in `other`. Whether its matter is cold is not among them.
    pub(crate) fn differences_in_universe(&self, other: &Self) -> Vec<String> {
        let [ours, theirs] = [self, other].map(Self::physics_of_run);
        let is_of_universe = |key: &&String| {
            let is_initial = key.starts_with("initial.") && !["initial.method", "initial.cold"].contains(&key.as_str());
            is_initial || key.starts_with("cosmology.") || *key == "simulation.box_mpc_h"
        };
        ours.keys()
            .merge(theirs.keys())
            .dedup()
            .filter(is_of_universe)
            .filter(|&key| ours.get(key) != theirs.get(key))
            .cloned()
            .collect()
    }

    /// The finder for a snapshot that the run may or may not have resolved. A core is fitted only in a wave that is
    /// resolved. That is not known of imported runs, whose cores are judged by their size alone. No model
    /// predicts a soliton.
    pub(crate) fn halo_finder(&self, settings: HaloSettings, is_resolved: bool) -> HaloFinder {
        let fits_cores = self.solver().has_wave_effects() && (is_resolved || self.settings.initial.is_none());
        let fits_cores = fits_cores && self.settings.prediction.is_none();
        let random_cells = self.settings.prediction.as_ref().and_then(|prediction| prediction.draw_factor).unwrap_or(1);
        HaloFinder { settings, cosmology: self.cosmology_of_matter(), fits_cores, random_cells }
    }

    /// Tabulates `spectrum` at the start time, on the modes of the grid and on those that any solver's forecast
    /// uses.
    pub(crate) fn tabulate(&self, spectrum: &Spectrum) -> InitialSpectrum {
        let grid = self.grid();
        let forecast_sides = SolverKind::ALL.map(|solver| solver.factory().forecast_side(&self.solver_setup()));
        let side = forecast_sides.into_iter().fold(grid.side, usize::max);
        InitialSpectrum::tabulate(spectrum.at_start(self.start()), grid.with_side(side))
    }

    /// What linear theory expects of its runs, if they are drawn from a spectrum.
    pub(crate) fn linear_power(&self, initial: &InitialConditions) -> Option<LinearPower> {
        let InitialConditions::Spectrum(spectrum) = initial else { return None };
        Some(LinearPower::new(spectrum.power(), self.grid(), self.cosmology_of_matter(), self.start()))
    }

    /// The dataset whose last states its runs go on from. In a manifest, the path is relative to the folder.
    pub(crate) fn parent(&self) -> Option<&Path> {
        self.settings.initial.as_ref()?.dataset.as_deref()
    }

    /// Returns ψ and V of a stored snapshot in single precision, as the networks take them. If the store rounds its
    /// values, V is solved for again, since ∇² would amplify its rounding error.
    pub(crate) fn wave_for_networks(&self, stored: Snapshot) -> Snapshot {
        if self.settings.store.mantissa_bits.is_none() {
            return stored.keep(&Field::WAVE).into_f32();
        }
        let Snapshot { grid, time, .. } = stored;
        let psi = stored.into_values(Field::PSI).expect("the fields were checked for");
        wave_snapshot(psi.into_complex::<f32>(), grid, time, &*self.clock())
    }

    pub(crate) fn with_id(self) -> Self {
        let identity = serde_json::json!((self.physics(), self.spectrum_revision)).to_string();
        Self { id: Some(crate::hash::sha256(identity.as_bytes())[..16].into()), ..self }
    }

    /// Puts the case's name, if it has one, before `suffix`.
    pub(crate) fn prefixed(&self, suffix: String) -> String {
        if self.name.is_empty() { suffix } else { format!("{}_{suffix}", self.name) }
    }

    /// The key of the one run that starts from a wavefunction file. Without a `seed`, the file's hash gives one.
    pub(crate) fn file_run_key(&self, seed: Option<u64>) -> RunKey {
        // 13 hexadecimal digits are 52 bits: too many to collide with a typed seed, and few enough for a float to
        // hold.
        let seed_from_hash = || u64::from_str_radix(self.input_sha256.as_ref()?.get(..13)?, 16).ok();
        RunKey {
            seed: seed.or_else(seed_from_hash).unwrap_or_default(),
            id: self.prefixed("file".into()),
            inverted: false,
        }
    }

    pub(crate) fn run_keys(&self, seeds: &[u64]) -> Vec<RunKey> {
        let paired = self.settings.initial.as_ref().is_some_and(|initial| initial.paired);
        let key = |(&seed, &inverted)| RunKey {
            seed,
            id: self.prefixed(format!("seed-{seed:04}{}", if inverted { "-inverted" } else { "" })),
            inverted,
        };
        itertools::iproduct!(seeds, &[false, true][..1 + usize::from(paired)]).map(key).collect()
    }

    /// The scale factor of the initial conditions. An imported run starts at its first snapshot.
    pub(crate) fn start(&self) -> f64 {
        self.settings.initial.as_ref().map_or(self.times[0], InitialSettings::scale_factor)
    }

    /// Whether its runs are drawn from a spectrum, and neither read from a file nor imported.
    pub(crate) fn is_drawn_from_spectrum(&self) -> bool {
        self.settings.initial.as_ref().is_some_and(|initial| initial.file.is_none())
    }

    /// Whether the stored fields give a density.
    pub(crate) fn stores_density(&self) -> bool {
        let fields = &self.settings.store.fields;
        [Field::PSI, Field::ENVELOPE, Field::DENSITY].iter().any(|field| fields.contains(field))
    }

    /// Whether its first wave is deposited from particles.
    pub(crate) fn starts_from_particles(&self) -> bool {
        self.solver().has_wave_effects()
            && self.settings.initial.as_ref().is_some_and(|initial| initial.method == Method::Particles)
    }

    /// Whether the first snapshot is the initial state.
    pub(crate) fn stores_start(&self) -> bool {
        self.times[0] <= self.start() * (1.0 + 1e-9)
    }

    /// The cosmology, with the σ8 of the initial spectrum where that is known.
    pub(crate) fn cosmology(&self) -> Cosmology {
        Cosmology { sigma8: self.sigma8, ..self.settings.cosmology }
    }

    /// The bytes in one stored snapshot, before any compression.
    pub(crate) fn snapshot_bytes(&self) -> usize {
        let CaseSettings { simulation, store, .. } = &self.settings;
        simulation.full_grid().cells() * simulation.precision.bytes() * store.reals_per_cell()
    }

    /// Refuses initial conditions that the solver cannot take.
    pub(crate) fn check_start(&self) -> Result<()> {
        if self.is_cold() && self.solver().has_wave_effects() {
            let problem = "a cold spectrum has no cutoff, so no wave resolves it";
            return Err(Error::setting("initial.cold", problem, "set `simulation.solver = \"particle-mesh\"`"));
        }
        if self.parent().is_some() && !Field::fix_wavefunction(|field| self.solver().fields().contains(&field)) {
            let problem = format!("the {} solver cannot go on from stored states", self.solver().name());
            return Err(Error::setting("initial.dataset", problem, "remove it"));
        }
        Ok(())
    }

    /// Refuses to store a field that the solver neither gives nor lets the store derive.
    pub(crate) fn check_stored_fields(&self) -> Result<()> {
        let fields = &self.settings.store.fields;
        if fields.contains(&Field::PATCH) && !fields.contains(&Field::PSI) {
            return Err(Error::setting(
                "store.fields",
                "`patch` only places a zoom's `psi`",
                "store that too, or neither",
            ));
        }
        let given = &[self.solver().fields(), self.solver().optional_fields()].concat();
        let Some(field) = self.settings.store.fields.iter().find(|field| !field.follows_from(given)) else {
            return Ok(());
        };
        let names = Field::all().filter(|field| field.follows_from(given)).map(|field| field.spec().name).join(", ");
        let hint = if *field == Field::PSI && given.contains(&Field::ENVELOPE) {
            "; `psistream export --grid N` then gives ψ"
        } else {
            ""
        };
        let problem = format!("the {} solver has no `{}`", self.solver().name(), field.spec().name);
        Err(Error::setting("store.fields", problem, format!("store only what it gives: {names}{hint}")))
    }

    /// Refuses settings that no pipeline could have given, as in a manifest that was edited.
    pub(crate) fn validate(&self) -> Result<()> {
        let CaseSettings { cosmology, simulation, initial, store, zoom, .. } = &self.settings;
        cosmology.validate()?;
        initial.iter().try_for_each(InitialSettings::validate)?;
        let listed = ListOr::List(self.times.clone());
        let start = initial.as_ref().map_or(1e-5, InitialSettings::scale_factor);
        SimulationSettings { scale_factors: Some(listed), redshifts: None, ..simulation.clone() }.validate(start)?;
        if let Some(zoom) = zoom {
            let mut validated = zoom.clone();
            validated.validate(simulation, cosmology, start, start)?;
            if validated != *zoom {
                return Err(Error::setting("zoom.mesh", "it is missing", "restore it"));
            }
        }
        store.clone().validate(simulation.precision)
    }

    /// Every setting that decides a run's stored values, by dotted key. An input file is represented by its hash.
    ///
    /// Two cases are compared by this map, after each has been read with the current defaults. So a new setting is
    /// harmless if its default is what earlier versions did.
    pub(crate) fn physics(&self) -> BTreeMap<String, Value> {
        let mut flat = self.physics_of_run();
        let Some(design) = &self.design else { return flat };
        for (parameter, Range { from, to, scale }) in &design.ranges {
            let range = format!(
                "sampled from {from:?} to {to:?}, on a {} scale",
                serde_json::json!(scale).as_str().unwrap_or_default()
            );
            flat.insert(
                parameter.key().into(),
                if design.points.is_some() { "sampled from a file".into() } else { range.into() },
            );
        }
        flat
    }

    /// The same as [`Self::physics`], but with the values that a sampled run has drawn in place of its design.
    pub(crate) fn physics_of_run(&self) -> BTreeMap<String, Value> {
        let mut flat = BTreeMap::new();
        flatten(String::new(), serde_json::json!(self.settings), &mut flat);
        let ignored = [
            "simulation.seeds",
            "simulation.scale_factors",
            "simulation.redshifts",
            "simulation.allow_unresolved",
            "initial.dataset",
            "initial.paired",
            "initial.spectrum.allow_unusual",
            "store.restart_seconds",
        ];
        flat.retain(|key, _| !ignored.iter().any(|prefix| key.starts_with(prefix)));
        if !self.is_drawn_from_spectrum() {
            flat.retain(|key, _| !["cosmology.omega_b", "cosmology.n_s"].contains(&key.as_str()));
        }
        flat.insert("simulation.scale_factors".into(), self.times.clone().into());
        if let Some(hash) = &self.input_sha256 {
            let key = flat.keys().find(|key| key.ends_with(".file")).map_or("input".into(), String::clone);
            flat.insert(key, format!("a file with SHA-256 {hash:.16}…").into());
        }
        flat
    }
}

fn flatten(key: String, value: Value, flat: &mut BTreeMap<String, Value>) {
    match value {
        Value::Object(table) => {
            for (name, value) in table {
                flatten(if key.is_empty() { name } else { format!("{key}.{name}") }, value, flat);
            }
        }
        Value::Null => {}
        value => drop(flat.insert(key, value)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_stretch_of_seeds_is_split_in_proportion() {
        for first in [0, 17, 1 << 40] {
            let held_out = (first..first + 50).filter(|&seed| split_key(seed) < 0.2).count();
            assert!((8..=12).contains(&held_out), "{held_out}");
        }
    }
}
