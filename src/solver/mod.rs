//! Time stepping. Every solver is behind one trait, [`Solver`], which `simulation` drives.
//!
//! To add a solver, write a module beside [`wave`] with a [`Solver`] and its [`SolverFactory`], and add it to
//! [`SolverKind`].

mod carrier;
mod error_ratio;
mod forecast;
mod settings;
mod wave;

use std::sync::Arc;

use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::analysis::{Diagnostics, NoiseFloor};
use crate::cosmology::{Clock, Cosmology};
use crate::error::{Error, Result};
use crate::field::{CarrierWave, Device, Field, Grid, Modes, Precision, Snapshot, Values};
pub(crate) use forecast::{FORECAST_SIDE, Forecast, NO_SIDE};
pub use settings::MAX_GRID;
pub(crate) use settings::{ListOr, SimulationSettings};
pub(crate) use wave::leapfrog_step;

/// The list of solvers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum SolverKind {
    /// Steps ψ itself, on a grid that must resolve its fastest flow.
    #[default]
    Wave,
    /// Steps an envelope and a carrier phase, on a grid that must resolve only the density. It is for large boxes
    /// before collapse.
    Carrier,
}

impl SolverKind {
    pub(crate) const ALL: [Self; 2] = [Self::Wave, Self::Carrier];

    pub(crate) fn factory(self) -> &'static dyn SolverFactory {
        match self {
            Self::Wave => &wave::WaveFactory,
            Self::Carrier => &carrier::CarrierFactory,
        }
    }

    /// The solver's name in a pipeline file.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Wave => "wave",
            Self::Carrier => "carrier",
        }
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

#[derive(Clone, Copy, Debug)]
pub(crate) struct SolverStatus {
    pub time: f64,
    pub steps: u64,
    /// The last time at which the grid's error was within its limit, or zero if it never was.
    pub resolved_until: f64,
    /// Whether the grid's error has passed its limit. Once set, it stays set.
    pub unresolved: bool,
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
}

/// What a solver is asked to do.
pub(crate) struct SolverSetup<'a> {
    pub settings: &'a SimulationSettings,
    pub clock: Arc<dyn Clock>,
    /// The cosmology whose linear theory the forecasts follow.
    pub cosmology: &'a Cosmology,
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

    /// ψ as an envelope and a carrier phase, on the full grid or a smaller one.
    fn carrier_wave(&self, precision: Precision) -> Result<CarrierWave>;

    /// The noise that an earlier solver has left in the state's spectrum.
    fn noise(&self) -> NoiseFloor {
        NoiseFloor::NONE
    }

    /// The modes of the linear δ that fit on `grid`. A start that was not drawn from a spectrum has none.
    fn linear_contrast(&self, grid: Grid) -> Option<Modes<f32>>;
}

/// Starts the runs of one kind of solver, and estimates their cost.
pub(crate) trait SolverFactory {
    /// The fields that are stored by default. If they fix ψ, every field that is derived from it can be stored too.
    fn fields(&self) -> &'static [Field];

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
