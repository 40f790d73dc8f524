//! A wave that fills only a part of the box. It falls to zero at the rim of a cube, so [`WaveSolver`] can step that
//! cube as a periodic box of its own, under the short-range part of the wave's gravity.

use std::sync::Arc;

use super::step_size::StepControl;
use super::stepper::{CpuStepper, Stepper};
use super::{WaveSolver, WaveState};
use crate::analysis::Resolution;
use crate::cosmology::{Axes, Clock};
use crate::error::Result;
use crate::field::{Complex, Grid, Real};
use crate::solver::{SavedSolver, SimulationSettings, Solver, SolverStatus};

/// The edge mass at which a patch's grid grows. It is a share of the wave's own mass, most of which is in its peak.
const GROWTH_THRESHOLD: f64 = 1e-6;

/// What a patch's equations need beside those of the box.
#[derive(Clone)]
pub(crate) struct PatchClock {
    pub of_box: Arc<dyn Clock>,
    /// The patch's mean density over the box's. The patch's ψ has ⟨|ψ|²⟩ = 1.
    pub mean_density: f64,
    pub gravity_range: f64,
}

impl Clock for PatchClock {
    fn poisson_coefficient(&self) -> f64 {
        self.mean_density * self.of_box.poisson_coefficient()
    }

    fn gravity_range(&self) -> Option<f64> {
        Some(self.gravity_range)
    }

    fn axes(&self) -> Axes {
        self.of_box.axes()
    }

    fn hbar_over_m(&self) -> f64 {
        self.of_box.hbar_over_m()
    }

    fn tau(&self, from: f64, to: f64) -> f64 {
        self.of_box.tau(from, to)
    }

    fn advance(&self, time: f64, dtau: f64) -> f64 {
        self.of_box.advance(time, dtau)
    }

    fn scale_factor(&self, time: f64) -> f64 {
        self.of_box.scale_factor(time)
    }

    fn dlna_dtau(&self, time: f64) -> f64 {
        self.of_box.dlna_dtau(time)
    }

    fn tau_to_expand(&self, time: f64, dlna: f64) -> f64 {
        self.of_box.tau_to_expand(time, dlna)
    }
}

pub(crate) struct Patch<T>(WaveSolver<T>);

/// A patch whose ψ has been taken out, to be changed.
pub(crate) struct PausedPatch(WaveState);

impl PausedPatch {
    /// A patch that has taken no step yet.
    pub(crate) fn new(time: f64) -> Self {
        Self(WaveState { time, resolved_until: time, mass: 1.0, renormalised: 1.0, ..WaveState::default() })
    }

    /// Forgets the grid's error, since its cells have become finer.
    pub(crate) fn with_finer_cells(mut self) -> Self {
        self.0.error_monitor.record_headroom(self.0.time);
        self
    }

    /// Goes on with `psi`, which is on `grid`. That may grow to the side in `settings`.
    pub(crate) fn resume<T: Real>(
        self,
        psi: &[Complex<T>],
        grid: Grid,
        clock: PatchClock,
        settings: &SimulationSettings,
    ) -> Patch<T> {
        let clock = Arc::new(clock);
        let stepper: Box<dyn Stepper<T>> = Box::new(CpuStepper::from_field(psi, self.0.steps, grid, clock.clone()));
        let control = StepControl {
            full: grid.with_side(settings.grid),
            fixed_growth_threshold: Some(GROWTH_THRESHOLD),
            ..StepControl::new(clock, settings)
        };
        let state = WaveState { side: grid.side, ..self.0 };
        Patch(WaveSolver { control, fixed_steps: None, stepper, state, checked_field: None })
    }
}

impl<T: Real> Patch<T> {
    /// Restores a patch of side `size`, which goes on exactly as the saved one would have.
    pub(crate) fn restore(
        saved: SavedSolver,
        size: f64,
        clock: PatchClock,
        settings: &SimulationSettings,
    ) -> Result<Self> {
        let (state, psi) = WaveState::with_psi::<T>(&saved)?;
        let grid = Grid::new(state.side, size);
        Ok(PausedPatch(state).resume(psi, grid, clock, settings))
    }

    pub(crate) fn save(&mut self) -> Result<SavedSolver> {
        self.0.save()
    }

    /// The grid in use.
    pub(crate) fn grid(&self) -> Grid {
        self.0.control.full.with_side(self.0.state.side)
    }

    pub(crate) fn status(&self) -> SolverStatus {
        SolverStatus { is_worth_keeping: false, ..self.0.status() }
    }

    /// The last estimate of the grid's error. It is zero while the grid has headroom, or can still grow.
    pub(crate) fn grid_error(&self) -> f64 {
        self.0.state.error_monitor.last_estimate()
    }

    /// Takes one step towards `target`, which may be the time of a snapshot.
    pub(crate) fn step_towards(&mut self, target: f64, is_snapshot: bool) {
        self.0.step_to(target, is_snapshot);
        self.0.checked_field = None;
    }

    /// Returns ψ on the grid in use, and frees the rest.
    pub(crate) fn pause(mut self) -> (PausedPatch, Vec<Complex<T>>) {
        let psi = self.0.stepper.copy_psi(self.0.state.pending_kick).0;
        (PausedPatch(WaveState { pending_kick: 0.0, ..self.0.state }), psi)
    }

    /// ψ on the largest grid, and how well the grid in use resolves it.
    pub(crate) fn full_field(&mut self) -> (Vec<Complex<T>>, Resolution) {
        self.0.full_field()
    }
}
