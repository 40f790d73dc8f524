//! Time stepping. Every solver is behind one trait, [`Solver`], which `simulation` drives.
//!
//! To add a solver, write a module beside [`wave`] with a [`Solver`] and its [`SolverFactory`], and add it to
//! [`SolverKind`].

mod carrier;
mod error_ratio;
mod forecast;
mod particle_mesh;
mod poisson;
mod settings;
mod wave;
mod zoom;

use std::sync::Arc;

use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::analysis::{Diagnostics, NoiseFloor};
use crate::cosmology::{Clock, Cosmology};
use crate::error::{Error, Result};
use crate::field::{CarrierWave, Device, Field, Grid, Modes, Precision, Snapshot, Values};
pub(crate) use forecast::{FORECAST_SIDE, Forecast, NO_SIDE};
pub(crate) use particle_mesh::{smoothed_density, spline_window};
pub use settings::MAX_GRID;
pub(crate) use settings::{ListOr, SimulationSettings};
pub(crate) use wave::leapfrog_step;
pub(crate) use zoom::ZoomSettings;

/// The solvers of a whole box. A `[zoom]` table chooses [`zoom`], which joins all three.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum SolverKind {
    /// Steps ψ itself, on a grid that must resolve its fastest flow.
    #[default]
    Wave,
    /// Steps an envelope and a carrier phase, on a grid that must resolve only the density. It is for large boxes
    /// before collapse.
    Carrier,
    /// Steps particles, which have no wave effects. It runs to any time in any box.
    ParticleMesh,
}

impl SolverKind {
    pub(crate) const ALL: [Self; 3] = [Self::Wave, Self::Carrier, Self::ParticleMesh];

    pub(crate) fn factory(self) -> &'static dyn SolverFactory {
        match self {
            Self::Wave => &wave::WaveFactory,
            Self::Carrier => &carrier::CarrierFactory,
            Self::ParticleMesh => &particle_mesh::ParticleMeshFactory,
        }
    }
}

impl SimulationSettings {
    /// The solver that these settings choose, together with any `[zoom]` table.
    pub(crate) fn factory(&self, zoom: Option<&ZoomSettings>) -> &'static dyn SolverFactory {
        if zoom.is_some() { &zoom::ZoomFactory } else { self.solver.factory() }
    }
}

/// One run in progress. Only [`Self::step_towards`] affects later steps: taking a snapshot or saving does not.
pub(crate) trait Solver: Send {
    /// Takes one step, of a size that the solver chooses. The last one lands exactly on `target`.
    fn step_towards(&mut self, target: f64) -> Result<()>;

    fn status(&self) -> SolverStatus;

    /// The present state, on the full grid.
    fn snapshot(&mut self) -> Result<(Snapshot, Diagnostics)>;

    /// Saves everything that [`SolverFactory::resume`] needs to take exactly the same steps.
    fn save(&mut self) -> Result<SavedSolver>;
}

/// What a run can exceed, which makes it unresolved.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Limit {
    /// Flows or peaks are too fine for the grid.
    #[default]
    Grid,
    /// A zoom's wave has reached the rim of its patch.
    Rim,
    /// Particles make up over 1% of the mass in a zoom's halo.
    Particles,
}

impl Limit {
    /// The limit with this name. Without one, it is the grid's.
    pub(crate) fn named(name: Option<&str>) -> Self {
        [Self::Rim, Self::Particles].into_iter().find(|limit| Some(limit.name()) == name).unwrap_or_default()
    }

    /// Its name in the `runs` table.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Grid => "grid",
            Self::Rim => "rim",
            Self::Particles => "particles",
        }
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct SolverStatus {
    pub time: f64,
    pub steps: u64,
    /// The last time at which the grid's error was within its limit, or zero if it never was.
    pub resolved_until: f64,
    /// Whether the grid's error has passed its limit. Once set, it stays set.
    pub unresolved: bool,
    /// The limit that was passed, if the run is unresolved.
    pub limit: Limit,
    /// Whether a finer grid could go on from the present state, and perhaps from no later one.
    pub is_worth_keeping: bool,
    pub is_finite: bool,
}

/// The state from which a solver can resume.
pub(crate) struct SavedSolver {
    pub state: SavedState,
    /// The solver's arrays, in the run's precision.
    pub arrays: Vec<Values>,
}

/// The part of a [`SavedSolver`] that is stored as JSON.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct SavedState {
    #[serde(rename = "a")]
    pub time: f64,
    /// The solver's other variables. Only the kind of solver that saved them reads them.
    #[serde(flatten)]
    variables: serde_json::Map<String, serde_json::Value>,
}

impl SavedState {
    fn new(time: f64, variables: &impl Serialize) -> Self {
        let serde_json::Value::Object(variables) = serde_json::json!(variables) else { unreachable!("it is a struct") };
        Self { time, variables }
    }

    fn variables<V: DeserializeOwned>(&self) -> Result<V> {
        serde_json::from_value(self.variables.clone().into()).map_err(Error::failed)
    }

    /// The state of a solver that holds the solver of this one, and has these `variables` of its own.
    fn within(self, variables: &impl Serialize) -> Self {
        let mut outer = Self::new(self.time, variables);
        outer.variables.insert("inner".into(), self.variables.into());
        outer
    }

    /// Undoes [`Self::within`].
    fn parts<V: DeserializeOwned>(mut self) -> Result<(V, Self)> {
        let inner =
            serde_json::from_value(self.variables.remove("inner").unwrap_or_default()).map_err(Error::failed)?;
        Ok((self.variables()?, Self { time: self.time, variables: inner }))
    }
}

/// What a solver is asked to do.
#[derive(Clone)]
pub(crate) struct SolverSetup<'a> {
    pub settings: &'a SimulationSettings,
    pub zoom: Option<&'a ZoomSettings>,
    /// The fields that are stored.
    pub fields: &'a [Field],
    pub clock: Arc<dyn Clock>,
    /// The cosmology whose linear theory the forecasts and the particles' steps follow. It is
    /// [cold](Cosmology::cold) if the spectrum is.
    pub cosmology: Cosmology,
    /// The time of the initial conditions.
    pub start: f64,
    /// The times of the snapshots.
    pub times: &'a [f64],
}

impl SolverSetup<'_> {
    /// The time of the last snapshot.
    fn end(&self) -> f64 {
        self.times[self.times.len() - 1]
    }
}

/// A run's initial conditions, in the forms that solvers ask for.
pub(crate) trait InitialState {
    /// ψ on the full grid.
    fn wavefunction(&self, precision: Precision) -> Result<Values>;

    /// ψ as an envelope and a carrier phase. It is on a grid of this `side` if it is drawn from a spectrum, and
    /// otherwise on its own.
    fn carrier_wave(&self, side: usize, precision: Precision) -> Result<CarrierWave>;

    /// The [arrays](crate::field::Particles::into_arrays) of one particle for each node of a grid of this `side`.
    fn particles(&self, side: usize, precision: Precision) -> Result<Vec<Values>>;

    /// The noise that an earlier solver has left in the state's spectrum.
    fn noise(&self) -> NoiseFloor {
        NoiseFloor::NONE
    }

    /// The modes of the linear δ that fit on `grid`. A start that was not drawn from a spectrum has none.
    fn linear_contrast(&self, grid: Grid) -> Option<Modes<f32>>;
}

/// Starts the runs of one kind of solver, and estimates their cost.
pub(crate) trait SolverFactory {
    /// The solver's name in a pipeline file and in the `runs` table.
    fn name(&self) -> &'static str;

    /// Whether it solves the Schrödinger equation.
    fn has_wave_effects(&self) -> bool {
        true
    }

    /// The fields that are stored by default. If they fix ψ, every field that is derived from it can be stored too.
    fn fields(&self) -> &'static [Field];

    /// The other fields that it can give.
    fn optional_fields(&self) -> &'static [Field] {
        &[]
    }

    /// Refuses a device on which the solver cannot make this run.
    fn check_device(&self, settings: &SimulationSettings, device: Device) -> Result<()>;

    /// Starts a run. The `device` must have passed [`Self::check_device`].
    fn start(&self, setup: &SolverSetup, initial: &dyn InitialState, device: Device) -> Result<Box<dyn Solver>>;

    /// Resumes a run. It fails if `saved` is not what this kind of solver saves.
    fn resume(&self, setup: &SolverSetup, saved: SavedSolver, device: Device) -> Result<Box<dyn Solver>>;

    fn forecast(&self, setup: &SolverSetup, initial: &dyn InitialState) -> Result<Forecast>;

    /// The side of the grid on which a forecast draws the initial conditions.
    fn forecast_side(&self, setup: &SolverSetup) -> usize;

    /// A side that should resolve the last snapshot, for a run that its own grid resolved up to `resolved_until`.
    fn side_needed(&self, setup: &SolverSetup, initial: Option<&dyn InitialState>, resolved_until: f64) -> usize;

    /// The size of a [`SavedSolver`], in real numbers for each cell.
    fn saved_reals_per_cell(&self) -> usize;

    /// A run's peak memory, in real numbers for each cell of the full grid.
    fn peak_reals_per_cell(&self, setup: &SolverSetup) -> usize;
}

/// Refuses any other `device` for a solver that runs only on the CPU.
fn only_on_cpu(solver: &dyn SolverFactory, device: Device) -> Result<()> {
    if device == Device::Cpu {
        return Ok(());
    }
    let problem = format!("the {} solver runs only on the CPU, and not on {}", solver.name(), device.name());
    Err(Error::setting("simulation.solver", problem, "use `--device cpu`, or `solver = \"wave\"` on the whole box"))
}
