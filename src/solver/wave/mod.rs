//! The wave solver. It integrates the equations of [`Clock`] by unitary splitting, on a grid that grows as needed.
//!
//! [`step_size`] chooses each step and its grid, [`splitting`] divides it into kicks and drifts, and a
//! [`Stepper`] carries those out on the CPU or a GPU. [`error_monitor`] says when to estimate the grid's error.

mod drift;
mod error_monitor;
mod forecast;
#[cfg(feature = "gpu")]
mod gpu;
mod kernels;
mod patch;
mod splitting;
mod step_size;
mod stepper;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::forecast::{FORECAST_SIDE, Forecast};
use super::settings::SimulationSettings;
use super::{InitialState, SavedSolver, SavedState, Solver, SolverFactory, SolverSetup, SolverStatus};
use crate::analysis::{self, Diagnostics, MAX_INHERITED_ERROR, ModeProfile, NoiseFloor, Resolution, SolverHistory};
use crate::cosmology::Clock;
use crate::error::{Error, Result};
use crate::field::{Complex, Device, Fft3, Field, Nyquist, Real, Snapshot, Values};
use error_monitor::ErrorMonitor;
use forecast::{InitialFlow, side_to_resolve};
pub(super) use patch::{Patch, PatchClock, PausedPatch};
use splitting::{LEAPFROG, Splitting};
use step_size::{StepConditions, StepControl};
use stepper::{CpuStepper, Stepper};

/// A step of more than this Δ ln a can take a field that has not reached the edge of its grid past the limit.
const LONG_STEP_DLNA: f64 = 0.15;

pub(crate) struct WaveSolver<T> {
    control: StepControl,
    fixed_steps: Option<u64>,
    stepper: Box<dyn Stepper<T>>,
    state: WaveState,
    /// The ψ and the resolution that were measured at a snapshot's time, kept so that the snapshot need not compute
    /// them again.
    checked_field: Option<(Vec<Complex<T>>, Resolution)>,
}

/// The solver's state apart from ψ. Together with ψ it makes a restart point.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
struct WaveState {
    /// The current time, which is saved separately in [`SavedState::time`].
    #[serde(skip)]
    time: f64,
    /// The side of the grid in use.
    side: usize,
    /// The number of kick–drift pairs so far. A leapfrog step has one, and a fourth-order step has six.
    steps: u64,
    /// The last time at which the grid's error was within its limit, or zero if it never was.
    resolved_until: f64,
    unresolved: bool,
    /// The kick, as ∫a dτ, that has not been applied yet. It merges with the first kick of the next step.
    pending_kick: f64,
    /// The expected energy: K + aW at the start, plus ∫W da since.
    energy: f64,
    max_potential: f64,
    /// The mass at the last drift. The next drift rescales it to 1, because rounding adds mass steadily, and the
    /// stronger gravity would become the largest error in f32.
    mass: f64,
    /// The product of all the masses that were divided out.
    renormalised: f64,
    #[serde(default, rename = "watch")]
    error_monitor: ErrorMonitor,
    #[serde(default)]
    noise: NoiseFloor,
    /// As in [`SolverStatus`].
    #[serde(default)]
    is_worth_keeping: bool,
}

impl WaveState {
    /// The state and the ψ of a restart point.
    fn with_psi<T: Real>(SavedSolver { state, arrays }: &SavedSolver) -> Result<(Self, &[Complex<T>])> {
        let state = Self { time: state.time, ..state.variables()? };
        let psi = arrays.first().map(Values::as_complex).filter(|psi| psi.len() == state.side.pow(3));
        Ok((state, psi.ok_or_else(|| Error::failed("it has no ψ on its grid"))?))
    }
}

impl<T: Real> WaveSolver<T> {
    /// Starts from `psi`, on the full grid at this `time`.
    pub(crate) fn new(psi: Vec<Complex<T>>, time: f64, clock: Arc<dyn Clock>, settings: &SimulationSettings) -> Self {
        let (mut solver, reaches_edge) = Self::new_unchecked(psi, time, clock, settings);
        solver.check_resolution(reaches_edge, true);
        solver
    }

    /// Starts as [`Self::new`] does, without checking the resolution. It also returns whether the field [reaches the
    /// edge](Self::reaches_edge) of the first grid.
    fn new_unchecked(
        psi: Vec<Complex<T>>,
        time: f64,
        clock: Arc<dyn Clock>,
        settings: &SimulationSettings,
    ) -> (Self, bool) {
        let control = StepControl::new(clock.clone(), settings);
        let full = control.full;
        let mut modes = Fft3::new(full.side).forward(&psi);
        let variance = analysis::variance(&psi);
        drop(psi);
        let profile = ModeProfile::of(&modes);
        let varying_mass = profile.share(|mode| mode > 0);
        // A field that starts with a phase alone soon has a contrast too.
        let variance = variance.max(1e-3 * varying_mass).max(T::EPSILON.powi(2));
        let grows = settings.grow_grid && settings.steps.is_none();
        let side = if grows { control.first_side::<T>(&profile) } else { full.side };
        if side < full.side {
            modes = modes.resized(side, Nyquist::Drop);
        }
        let mut stepper = CpuStepper::from_modes(modes, full.box_size, clock.clone());
        let state = WaveState {
            time,
            side,
            energy: profile.kinetic_energy(full, &*clock)
                + clock.scale_factor(time) * stepper.potential_diagnostics().binding,
            max_potential: stepper.copy_psi(0.0).1,
            mass: 1.0,
            renormalised: 1.0,
            noise: NoiseFloor::of_rounding::<T>(variance, side),
            ..WaveState::default()
        };
        let mut solver =
            Self { control, fixed_steps: settings.steps, stepper: Box::new(stepper), state, checked_field: None };
        if side == full.side {
            solver.state.error_monitor.note_edge_mass(
                time,
                profile.edge_mass(side),
                side,
                solver.stepper.potential_diagnostics().max_density,
            );
        }
        let reaches_edge = solver.reaches_edge(profile.edge_mass(side), varying_mass);
        (solver, reaches_edge)
    }

    /// Restores a solver, which goes on exactly as the saved one would have.
    fn resume(saved: SavedSolver, clock: Arc<dyn Clock>, settings: &SimulationSettings) -> Result<Self> {
        let (state, psi) = WaveState::with_psi::<T>(&saved)?;
        let grid = settings.full_grid().with_side(state.side);
        let stepper = Box::new(CpuStepper::from_field(psi, state.steps, grid, clock.clone()));
        Ok(Self {
            control: StepControl::new(clock, settings),
            fixed_steps: settings.steps,
            stepper,
            state,
            checked_field: None,
        })
    }

    /// Moves ψ to `device`, where it stays between snapshots. The device must have passed [`Device::check`].
    pub(crate) fn on_device(self, device: Device) -> Self {
        #[cfg(feature = "gpu")]
        if let Some(gpu) = device.gpu() {
            let mut solver = self;
            let psi = solver.stepper.copy_psi(0.0).0;
            let WaveState { side, steps, .. } = solver.state;
            let psi = crate::field::gpu::GpuField::upload(&gpu.client(), psi, side);
            let grid = solver.control.full.with_side(side);
            solver.stepper = Box::new(gpu::GpuStepper::new(psi, steps, grid, solver.control.clock.clone()));
            return solver;
        }
        assert_eq!(device, Device::Cpu);
        self
    }

    /// Whether the field's modes have reached the edge of the grid in use. A grid smaller than the full one must then
    /// grow, so on such a grid this also records the threshold in the noise floor.
    fn reaches_edge(&mut self, edge_mass: f64, varying_mass: f64) -> bool {
        let WaveState { side, noise, .. } = &mut self.state;
        let threshold = self.control.growth_threshold::<T>(varying_mass, *side);
        if *side < self.control.full.side {
            noise.truncation = noise.truncation.max((threshold / varying_mass).min(1.0));
        }
        edge_mass > threshold
    }

    /// Brings `resolved_until` up to date. An estimate of the grid's error may be put off until it is due, but never at
    /// a snapshot.
    fn check_resolution(&mut self, reaches_edge: bool, is_snapshot: bool) {
        let WaveState { time, steps, side, pending_kick, error_monitor, unresolved, .. } = self.state;
        if unresolved {
            return;
        }
        if !reaches_edge || side < self.control.full.side {
            self.state.resolved_until = time;
            self.state.error_monitor.record_headroom(time);
        } else if is_snapshot || error_monitor.is_due(time, steps) {
            let psi = self.stepper.copy_psi(pending_kick).0;
            let resolution = Resolution::measure(&psi, self.control.full);
            let failed_at = self.state.error_monitor.record_estimate(time, steps, resolution.grid_error);
            self.checked_field = is_snapshot.then_some((psi, resolution));
            self.state.unresolved = failed_at.is_some();
            self.state.resolved_until = failed_at.unwrap_or(time).max(self.state.resolved_until);
        }
    }

    /// The present ψ on the full grid, and how well the grid in use resolves it.
    fn full_field(&mut self) -> (Vec<Complex<T>>, Resolution) {
        let full = self.control.full;
        let WaveState { side, pending_kick, .. } = self.state;
        self.checked_field.take().unwrap_or_else(|| {
            let psi = self.stepper.copy_psi(pending_kick).0;
            let modes = Fft3::new(side).forward(&psi);
            let finer = (side < full.side).then(|| modes.resized(full.side, Nyquist::Keep));
            let resolution = Resolution::of(&psi, modes, full.with_side(side));
            (finer.map_or(psi, |modes| Fft3::new(full.side).inverse(modes)), resolution)
        })
    }

    /// Takes one step towards `target`, which may be the time of a snapshot.
    fn step_to(&mut self, target: f64, is_snapshot: bool) {
        let WaveState { time, side, max_potential, steps, .. } = self.state;
        let dtau_left = self.control.clock.tau(time, target);
        let (splitting, step_count) = match self.fixed_steps {
            Some(total) => (&LEAPFROG, total.saturating_sub(steps).max(1) as f64),
            None => self.control.choose_step(
                dtau_left,
                &StepConditions {
                    time,
                    side,
                    max_potential,
                    max_density: self.stepper.potential_diagnostics().max_density,
                },
            ),
        };
        let reaches_edge = self.step(splitting, dtau_left / step_count);
        if step_count == 1.0 {
            self.state.time = target;
        }
        self.check_resolution(reaches_edge, is_snapshot && step_count == 1.0);
        let is_long_step = (self.state.time / time).ln() > LONG_STEP_DLNA;
        let WaveState { time, side, unresolved, error_monitor, .. } = self.state;
        let full_side = self.control.full.side;
        let may_fail = (reaches_edge && side == full_side) || (is_long_step && 2 * side >= full_side);
        self.state.is_worth_keeping = may_fail && !unresolved && error_monitor.is_under(MAX_INHERITED_ERROR, time);
    }

    /// Takes one step of length `dtau`. Returns whether the field [reached the edge](Self::reaches_edge) of the grid at
    /// the last drift.
    fn step(&mut self, splitting: &Splitting, dtau: f64) -> bool {
        let start = self.state.time;
        let mut kicked_dtau = 0.0;
        let mut reaches_edge = false;
        self.checked_field = None;
        for (kick, drift) in splitting.kicks.iter().zip(splitting.drifts) {
            self.defer_kick(kick * dtau);
            let state = &mut self.state;
            let diagnostics = self.stepper.kick_and_drift(
                std::mem::take(&mut state.pending_kick),
                drift * dtau,
                state.mass.sqrt().recip(),
            );
            state.renormalised *= state.mass;
            state.mass = diagnostics.mass;
            state.steps += 1;
            state.max_potential = diagnostics.max_potential;
            // Kicks set the momenta, so the edge mass belongs to the time that they have reached.
            kicked_dtau += kick * dtau;
            if state.side == self.control.full.side && !state.unresolved {
                let time = self.control.clock.advance(start, kicked_dtau);
                state.error_monitor.note_edge_mass(
                    time,
                    diagnostics.edge_mass,
                    state.side,
                    self.stepper.potential_diagnostics().max_density,
                );
            }
            state.time = self.control.clock.advance(state.time, drift * dtau);
            reaches_edge = self.reaches_edge(diagnostics.edge_mass, diagnostics.varying_mass);
            if reaches_edge && self.state.side < self.control.full.side {
                self.state.side = self.control.next_side(self.state.side);
                self.stepper.grow(self.state.side);
            } else {
                self.stepper.solve_potential();
            }
        }
        self.defer_kick(splitting.kicks[splitting.drifts.len()] * dtau);
        reaches_edge
    }

    /// Adds a kick of length `dtau` to the pending one. The kicks' weights also integrate W da, to the order of the
    /// splitting.
    fn defer_kick(&mut self, dtau: f64) {
        let clock = &self.control.clock;
        let a = clock.scale_factor(self.state.time);
        self.state.pending_kick += a * dtau;
        self.state.energy += self.stepper.potential_diagnostics().binding * a * clock.dlna_dtau(self.state.time) * dtau;
    }
}

impl<T: Real> Solver for WaveSolver<T> {
    fn step_towards(&mut self, target: f64) -> Result<()> {
        self.step_to(target, true);
        Ok(())
    }

    fn status(&self) -> SolverStatus {
        let WaveState { time, steps, resolved_until, unresolved, is_worth_keeping, mass, energy, .. } = self.state;
        SolverStatus {
            time,
            steps,
            resolved_until,
            unresolved,
            is_worth_keeping,
            is_finite: (mass + energy).is_finite(),
            ..SolverStatus::default()
        }
    }

    fn snapshot(&mut self) -> Result<(Snapshot, Diagnostics)> {
        let full = self.control.full;
        let WaveState { time, steps, energy, renormalised, noise, .. } = self.state;
        let (psi, resolution) = self.full_field();
        let history = SolverHistory { energy, renormalised, steps, noise };
        Ok(analysis::measure_wave(psi, full, time, &*self.control.clock, resolution, Some(history)))
    }

    fn save(&mut self) -> Result<SavedSolver> {
        let psi = Values::of_complex(self.stepper.copy_psi(0.0).0);
        Ok(SavedSolver { state: SavedState::new(self.state.time, &self.state), arrays: vec![psi] })
    }
}

pub(crate) struct WaveFactory;

impl SolverFactory for WaveFactory {
    fn name(&self) -> &'static str {
        "wave"
    }

    fn fields(&self) -> &'static [Field] {
        &Field::WAVE
    }

    fn check_device(&self, settings: &SimulationSettings, device: Device) -> Result<()> {
        device.check(settings.grid, settings.precision)?;
        match device {
            Device::Cpu => Ok(()),
            gpu => gpu.check_memory("a run", settings.gpu_bytes(), "use a smaller grid, or f32"),
        }
    }

    fn start(&self, setup: &SolverSetup, initial: &dyn InitialState, device: Device) -> Result<Box<dyn Solver>> {
        let psi = initial.wavefunction(setup.settings.precision)?;
        with_precision!(setup.settings.precision, T => {
            let mut solver = WaveSolver::<T>::new(psi.into_complex(), setup.start, setup.clock.clone(), setup.settings);
            solver.state.noise = solver.state.noise.at_least(initial.noise());
            Ok(Box::new(solver.on_device(device)))
        })
    }

    fn resume(&self, setup: &SolverSetup, saved: SavedSolver, device: Device) -> Result<Box<dyn Solver>> {
        with_precision!(setup.settings.precision, T => {
            Ok(Box::new(WaveSolver::<T>::resume(saved, setup.clock.clone(), setup.settings)?.on_device(device)))
        })
    }

    fn forecast(&self, setup: &SolverSetup, initial: &dyn InitialState) -> Result<Forecast> {
        Ok(InitialFlow::of(setup, initial)?.forecast(setup))
    }

    fn forecast_side(&self, _: &SolverSetup) -> usize {
        FORECAST_SIDE
    }

    fn side_needed(&self, setup: &SolverSetup, initial: Option<&dyn InitialState>, resolved_until: f64) -> usize {
        let flow = initial.and_then(|initial| InitialFlow::of(setup, initial).ok());
        side_to_resolve(flow.as_ref(), setup, resolved_until)
    }

    fn saved_reals_per_cell(&self) -> usize {
        2
    }

    /// The solver holds ψ and V̂. A snapshot, or an estimate of the grid's error, needs somewhat more than as much
    /// again. An estimate may be made while an earlier snapshot is still being written, and while the last resolved
    /// state is kept.
    fn peak_reals_per_cell(&self, setup: &SolverSetup) -> usize {
        if setup.times.len() > 1 { 12 } else { 9 }
    }
}

/// Advances a snapshot of ψ and V by one kick–drift–kick step, over a small `gap` in time.
pub(crate) fn leapfrog_step(snapshot: &Snapshot, gap: f64, clock: Arc<dyn Clock>) -> Snapshot {
    let Snapshot { grid, time, .. } = *snapshot;
    let settings =
        SimulationSettings { steps: Some(1), ..SimulationSettings::new(grid.box_size, grid.side, Vec::new()) };
    let mut solver = WaveSolver::new_unchecked(snapshot.psi().to_vec(), time, clock.clone(), &settings).0;
    solver.step(&LEAPFROG, clock.tau(time, time + gap));
    let psi = solver.stepper.copy_psi(solver.state.pending_kick).0;
    analysis::wave_snapshot(psi, grid, time + gap, &*clock)
}
