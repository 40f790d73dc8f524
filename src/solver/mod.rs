//! Time stepping. Every solver is behind one trait, [`Solver`], which `simulation` drives.
//!
//! To add a solver, write a module beside [`wave`] with a [`Solver`] and its [`SolverFactory`], and add it to
//! [`SolverKind`].

mod forecast;
mod settings;
mod wave;

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::analysis::Diagnostics;
use crate::cosmology::{Clock, Cosmology};
use crate::error::Result;
use crate::field::{Device, Field, Grid, Modes, Precision, Snapshot, Values};
pub(crate) use forecast::{FORECAST_SIDE, Forecast};
pub use settings::MAX_GRID;
pub(crate) use settings::{ListOr, SimulationSettings};
pub(crate) use wave::leapfrog_step;

/// The list of solvers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum SolverKind {
    #[default]
    Wave,
}

impl SolverKind {
    pub(crate) fn factory(self) -> &'static dyn SolverFactory {
        match self {
            Self::Wave => &wave::WaveFactory,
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
    pub variables: serde_json::Map<String, serde_json::Value>,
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

/// A run's initial conditions, in the forms that solvers ask for.
pub(crate) trait InitialState {
    /// ψ on the full grid.
    fn wavefunction(&self, precision: Precision) -> Result<Values>;

    /// The modes of the linear δ that fit on `grid`. A start that was not drawn from a spectrum has none.
    fn linear_contrast(&self, grid: Grid) -> Option<Modes<f32>>;
}

/// Starts the runs of one kind of solver, and estimates their cost.
pub(crate) trait SolverFactory {
    /// The fields in the solver's snapshots. If ψ is among them, every field that is derived from it can be stored too.
    fn fields(&self) -> &'static [Field];

    /// Refuses a device on which the solver cannot make this run.
    fn check_device(&self, settings: &SimulationSettings, device: Device) -> Result<()>;

    /// Starts a run. The `device` must have passed [`Self::check_device`].
    fn start(&self, setup: &SolverSetup, initial: &dyn InitialState, device: Device) -> Result<Box<dyn Solver>>;

    /// Resumes a run. It fails if `saved` is not what this kind of solver saves.
    fn resume(&self, setup: &SolverSetup, saved: SavedSolver, device: Device) -> Result<Box<dyn Solver>>;

    fn forecast(&self, setup: &SolverSetup, initial: &dyn InitialState) -> Result<Forecast>;

    /// A side that should resolve the last snapshot, for a run that its own grid resolved up to `resolved_until`.
    fn side_needed(&self, setup: &SolverSetup, initial: Option<&dyn InitialState>, resolved_until: f64) -> usize;

    /// A run's peak memory, in real numbers for each cell of the full grid.
    fn peak_reals_per_cell(&self, setup: &SolverSetup) -> usize;
}
