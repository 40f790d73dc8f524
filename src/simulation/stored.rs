//! Starts a solver from a state that an earlier run stored, which may be another solver's, on a coarser grid.

use serde::{Deserialize, Serialize};

use super::case::Run;
use super::start::factor;
use crate::analysis::{Diagnostics, ModeProfile, NoiseFloor, variance};
use crate::error::Result;
use crate::field::{
    CarrierWave, Device, Fft3, Field, Grid, Lattice, Modes, Nyquist, Precision, Snapshot, Values, resample,
};
use crate::solver::{InitialState, SavedSolver, Solver, SolverSetup};

/// A state that a run can go on from. It is read only when it is needed.
pub(crate) struct StoredState {
    pub time: f64,
    /// Gives a snapshot that [has a wavefunction](Snapshot::has_wavefunction), and what the run inherits with it.
    pub read: Box<dyn FnOnce() -> Result<(Snapshot, Inherited)> + Send>,
}

/// What a run takes over from the stored state that its solver started from. It is all zero for initial conditions.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Inherited {
    /// The time of that state.
    pub time: Option<f64>,
    /// Whether that state is the run's own, and not its parent's.
    pub is_own: bool,
    pub steps: u64,
    pub resolved_until: f64,
    pub unresolved: bool,
    pub mass_error: f64,
    pub energy_error: f64,
    pub grid_error: f64,
}

impl Inherited {
    /// Adds the errors that were made before the solver started. Their signs are not stored, so the sums are bounds.
    pub(super) fn add_errors(&self, diagnostics: &mut Diagnostics) {
        diagnostics.mass_error += self.mass_error;
        diagnostics.energy_error = diagnostics.energy_error.map(|error| error + self.energy_error);
        diagnostics.grid_error = diagnostics.grid_error.map(|error| error.max(self.grid_error));
    }
}

struct StoredStart<'a> {
    run: &'a Run,
    snapshot: Snapshot,
}

impl InitialState for StoredStart<'_> {
    fn wavefunction(&self, precision: Precision) -> Result<Values> {
        let Self { run, snapshot } = self;
        let grid = run.case.grid();
        let side = snapshot.grid.side;
        Ok(with_precision!(precision, T => Values::of_complex::<T>(match snapshot.has(Field::PSI) {
            true if side == grid.side => snapshot.envelope().clone().into_complex(),
            true => resample(&snapshot.envelope().clone().into_complex(), side, grid.side, Nyquist::Keep),
            false => Lattice { corner: [0.0; 3], grid }.psi(snapshot),
        })))
    }

    fn carrier_wave(&self, _: usize, _: Precision) -> Result<CarrierWave> {
        let Self { run, snapshot } = self;
        Ok(match snapshot.has(Field::PSI) {
            true => factor(snapshot.envelope().clone(), snapshot.grid, snapshot.time, &run.case.settings.cosmology),
            false => CarrierWave::of_snapshot(snapshot),
        })
    }

    fn particles(&self, _: usize, _: Precision) -> Result<Vec<Values>> {
        unreachable!("a solver with particles does not go on from stored states")
    }

    fn noise(&self) -> NoiseFloor {
        let Self { run, snapshot } = self;
        let side = snapshot.grid.side;
        with_precision!(snapshot.precision(), T => {
            let envelope = snapshot.envelope().as_complex::<T>();
            // The rounding of the initial conditions has grown with δ, which is about as a.
            let first_variance = variance(envelope) * (run.case.start() / snapshot.time).powi(2);
            let mut noise = NoiseFloor::of_rounding::<T>(first_variance, side);
            if side < run.case.grid().side {
                let profile = ModeProfile::of(&Fft3::new(side).forward(envelope));
                noise.truncation = (profile.edge_mass(side) / profile.share(|mode| mode > 0)).min(1.0);
            }
            if run.case.settings.simulation.grow_grid { noise.at_least(NoiseFloor::default()) } else { noise }
        })
    }

    fn linear_contrast(&self, _: Grid) -> Option<Modes<f32>> {
        None
    }
}

impl Run {
    pub(super) fn start_from(&self, state: StoredState, device: Device) -> Result<(Box<dyn Solver>, Inherited)> {
        let (snapshot, inherited) = (state.read)()?;
        let snapshot = snapshot.keep(&[Field::PSI, Field::ENVELOPE, Field::CARRIER_PHASE]);
        tracing::debug!(time = state.time, side = snapshot.grid.side, "started from a stored state");
        let setup = SolverSetup { start: state.time, ..self.case.solver_setup() };
        let solver = self.case.solver().start(&setup, &StoredStart { run: self, snapshot }, device)?;
        Ok((solver, Inherited { time: Some(state.time), ..inherited }))
    }

    /// The snapshot of a state that this run's solver saved.
    pub(crate) fn snapshot_of(&self, saved: SavedSolver, inherited: &Inherited) -> Result<(Snapshot, Diagnostics)> {
        let (snapshot, mut diagnostics) =
            self.case.solver().resume(&self.case.solver_setup(), saved, Device::Cpu)?.snapshot()?;
        inherited.add_errors(&mut diagnostics);
        Ok((snapshot, diagnostics))
    }
}
