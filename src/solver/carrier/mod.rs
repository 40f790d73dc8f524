//! The carrier solver, for large boxes before collapse. It writes ψ = E·exp(iS), and integrates
//!
//! ```text
//! ∂S/∂τ = −(λ/2)|∇S|² − (a/λ)V + (λ/2)∇²S
//! ∂E/∂τ = i(λ/2)∇²E − (λ/2)[∇S·∇E + ∇·(E∇S)] − i(λ/2)(∇²S)E
//! ```
//!
//! The carrier phase S follows the flow of cold matter, with a viscosity that keeps it smooth. The envelope E takes up
//! the quantum pressure and undoes the viscosity, so ψ obeys the Schrödinger equation exactly. The grid must then
//! resolve only the density, however fast the flow is. The time is the scale factor, so the box must expand.
//!
//! [`step_size`] chooses each step and its grid, and a [`Stepper`] takes the stages of [`runge_kutta`].

mod forecast;
mod grid_errors;
mod kernels;
mod runge_kutta;
mod step_size;
mod stepper;
#[cfg(test)]
mod tests;

use serde::{Deserialize, Serialize};

use super::error_ratio::Ratio;
use super::forecast::Forecast;
use super::settings::SimulationSettings;
use super::{InitialState, SavedSolver, SavedState, Solver, SolverFactory, SolverSetup, SolverStatus, only_on_cpu};
use crate::analysis::{
    self, Diagnostics, MAX_GRID_ERROR, MAX_INHERITED_ERROR, ModeProfile, NoiseFloor, Resolution, SolverHistory,
};
use crate::error::{Error, Result};
use crate::field::{CarrierWave, Device, Fft3, Field, Modes, Nyquist, Real, Snapshot, Values};
use forecast::InitialPeak;
use grid_errors::{GridErrors, MARGINS, MAX_ERROR_GROWTH};
use step_size::{StepConditions, StepControl};
use stepper::{Measurement, Stepper, phase_scale};

/// A pancake of this density is a step or two from crossing.
const MAX_ONE_STREAM_DENSITY: f64 = 6.0;
const FIELDS: [Field; 4] = [Field::POTENTIAL, Field::DENSITY, Field::ENVELOPE, Field::CARRIER_PHASE];

pub(crate) struct CarrierSolver<T> {
    control: StepControl,
    fixed_steps: Option<u64>,
    stepper: Stepper<T>,
    state: CarrierState,
}

/// The solver's state apart from its fields. Together with them it makes a restart point.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct CarrierState {
    /// The current scale factor, which is saved separately in [`SavedState::time`].
    #[serde(skip)]
    a: f64,
    /// The side of the grid in use.
    side: usize,
    steps: u64,
    /// The last time at which the grid's error was within its limit, or zero if it never was.
    resolved_until: f64,
    unresolved: bool,
    /// The estimates after the last step.
    errors: GridErrors,
    /// The largest such estimate so far. An error stays when the grid grows.
    max_grid_error: f64,
    /// The side of the grid for the next step.
    next_side: usize,
    /// The expected energy: K + aW at the start, plus ∫W da since.
    energy: f64,
    /// As in the last [`Measurement`].
    scaled_speed: f64,
    max_density: f64,
    departure: f64,
    noise: NoiseFloor,
}

impl<T: Real> CarrierSolver<T> {
    /// Starts from `wave`, which may be on any grid, and whose spectrum has this `noise` already.
    pub(super) fn new(wave: CarrierWave, noise: NoiseFloor, setup: &SolverSetup) -> Self {
        let &SolverSetup { settings, start: a, .. } = setup;
        let control = StepControl::new(setup.clock.clone(), settings);
        let CarrierWave { envelope, phase } = wave;
        let envelope = envelope.into_complex::<T>();
        let variance = analysis::variance(&envelope);
        let modes = Fft3::new(phase.side()).forward(&envelope);
        drop(envelope);
        let mut side = match settings.grow_grid && settings.steps.is_none() {
            true => {
                control.first_side::<T>([ModeProfile::of(&modes), ModeProfile::of(&phase)], variance, noise.truncation)
            }
            false => control.full.side,
        };
        // One narrow peak may need a finer grid than the box as a whole does.
        let (mut stepper, errors) = loop {
            let mut stepper = Self::stepper_on(side, &modes, &phase, setup);
            let errors = stepper.estimate_errors();
            match control.next_side::<T>(side, errors) {
                next if next == side => break (stepper, errors),
                next => side = next,
            }
        };
        drop((modes, phase));
        let measurement = stepper.measure(a);
        let state = CarrierState {
            a,
            side,
            errors,
            energy: measurement.kinetic + a * measurement.binding,
            noise: NoiseFloor::of_rounding::<T>(variance, side).at_least(noise),
            ..CarrierState::default()
        };
        let mut solver = Self { control, fixed_steps: settings.steps, stepper, state };
        solver.record(measurement, errors, None);
        solver
    }

    /// A stepper on a grid of this `side`, from the modes of E and of S.
    fn stepper_on(side: usize, envelope: &Modes<T>, phase: &Modes<f64>, setup: &SolverSetup) -> Stepper<T> {
        let nyquist = if side < envelope.side() { Nyquist::Drop } else { Nyquist::Keep };
        let mut envelope = envelope.resized(side, nyquist);
        Fft3::new(side).inverse_in_place(&mut envelope);
        let scale = phase_scale(setup.start).recip();
        let phase = match side == phase.side() {
            true => phase.converted(scale),
            false => phase.resized(side, Nyquist::Drop).converted(scale),
        };
        Stepper::new(envelope, phase, setup.settings.box_mpc_h, setup.clock.clone())
    }

    /// Restores a solver, which goes on exactly as the saved one would have.
    pub(super) fn resume(saved: SavedSolver, setup: &SolverSetup) -> Result<Self> {
        let state = CarrierState { a: saved.state.time, ..saved.state.variables()? };
        let array = |index: usize, modes: Modes<T>| {
            let filled = saved.arrays.get(index).and_then(|values| modes.filled_from(values.as_complex()));
            filled.ok_or_else(|| Error::failed("it has no envelope and carrier phase on its grid"))
        };
        let envelope = array(0, Modes::complex(state.side))?;
        let phase = array(1, Modes::real(state.side))?;
        Ok(Self {
            control: StepControl::new(setup.clock.clone(), setup.settings),
            fixed_steps: setup.settings.steps,
            stepper: Stepper::new(envelope, phase, setup.settings.box_mpc_h, setup.clock.clone()),
            state,
        })
    }

    /// The present wave, on the grid in use.
    pub(super) fn wave(&self) -> CarrierWave {
        let envelope = Values::of_complex(self.stepper.envelope.to_contiguous());
        CarrierWave { envelope, phase: self.stepper.phase.converted(phase_scale(self.state.a)) }
    }

    /// Whether another step may let streams cross, or take the error past what another solver should inherit.
    pub(super) fn is_near_its_end(&self) -> bool {
        let CarrierState { side, errors, max_density, .. } = self.state;
        max_density > MAX_ONE_STREAM_DENSITY
            || (side == self.control.full.side && errors.max() > 0.5 * MAX_INHERITED_ERROR)
    }

    /// Brings the state up to date with the fields, after a step from the scale factor `from` or at the start.
    fn record(&mut self, measurement: Measurement, errors: GridErrors, from: Option<f64>) {
        let state = &mut self.state;
        let before = std::mem::replace(&mut state.errors, errors);
        tracing::trace!(side = state.side, in_box = errors.in_box, local = errors.local, "estimated the grid's error");
        state.max_grid_error = state.max_grid_error.max(errors.max());
        state.scaled_speed = measurement.scaled_speed;
        state.max_density = measurement.max_density;
        state.departure = measurement.departure;
        state.next_side = self.control.next_side::<T>(state.side, errors.extrapolated(before));
        if state.side < self.control.full.side {
            let truncation = (self.control.box_threshold::<T>() / MARGINS.flow).powi(2);
            state.noise.truncation = state.noise.truncation.max(truncation);
        }
        if !state.unresolved {
            let ratio = |time, errors: GridErrors| Ratio { time, ratio: (errors.max() / MAX_GRID_ERROR).max(1e-6) };
            state.unresolved = errors.max() > MAX_GRID_ERROR;
            state.resolved_until = match state.unresolved {
                true => from.map_or(0.0, |from| ratio(from, before).crossing(ratio(state.a, errors))),
                false => state.a,
            };
        }
    }
}

impl<T: Real> Solver for CarrierSolver<T> {
    fn step_towards(&mut self, target: f64) -> Result<()> {
        let CarrierState { side, next_side, errors, .. } = self.state;
        if next_side > side {
            self.stepper.resize(next_side);
            self.state.side = next_side;
            self.state.errors = errors.on_grid(side, next_side);
        }
        let CarrierState { a, side, steps, scaled_speed, max_density, departure, .. } = self.state;
        let step_count = match self.fixed_steps {
            Some(total) => total.saturating_sub(steps).max(1) as f64,
            None => self.control.steps_to(target, &StepConditions { a, side, scaled_speed, max_density, departure }),
        };
        self.state.a = if step_count == 1.0 { target } else { a * (target / a).powf(step_count.recip()) };
        let (measurement, energy_change) = self.stepper.step(a, self.state.a);
        self.state.steps += 1;
        self.state.energy += energy_change;
        let errors = self.stepper.estimate_errors();
        self.record(measurement, errors, Some(a));
        Ok(())
    }

    fn status(&self) -> SolverStatus {
        let CarrierState { a, steps, resolved_until, unresolved, errors, max_grid_error, energy, .. } = self.state;
        SolverStatus {
            time: a,
            steps,
            resolved_until,
            unresolved,
            is_worth_keeping: max_grid_error <= MAX_INHERITED_ERROR
                && MAX_ERROR_GROWTH * errors.max() > MAX_INHERITED_ERROR,
            is_finite: (errors.in_box + energy).is_finite(),
            ..SolverStatus::default()
        }
    }

    fn snapshot(&mut self) -> Result<(Snapshot, Diagnostics)> {
        let full = self.control.full;
        let CarrierState { a, side, steps, max_grid_error, energy, noise, .. } = self.state;
        let kinetic = self.stepper.measure(a).kinetic;
        self.stepper.free_workspace();
        let mut envelope = self.stepper.envelope.to_contiguous();
        let mut phase = self.stepper.phase.converted(phase_scale(a));
        let modes = Fft3::new(side).forward(&envelope);
        let resolution = Resolution { profile: ModeProfile::of(&modes), grid_error: max_grid_error };
        if side < full.side {
            envelope = Fft3::new(full.side).inverse(modes.resized(full.side, Nyquist::Keep));
            phase = phase.resized(full.side, Nyquist::Drop);
        }
        drop(modes);
        let (envelope, phase) = CarrierWave { envelope: Values::of_complex(envelope), phase }.into_nodes::<T>();
        let history = SolverHistory { energy, renormalised: 1.0, steps, noise };
        let clock = &*self.control.clock;
        let (potential, diagnostics) = analysis::measure(&envelope, kinetic, full, a, clock, resolution, Some(history));
        // The store derives the density.
        let fields = [Field::POTENTIAL, Field::ENVELOPE, Field::CARRIER_PHASE];
        let arrays = [Values::of(potential), Values::of_complex(envelope), Values::of(phase)];
        Ok((Snapshot::new(full, a, &fields, arrays), diagnostics))
    }

    fn save(&mut self) -> Result<SavedSolver> {
        let arrays =
            [&self.stepper.envelope, &self.stepper.phase].map(|field| Values::of_complex(field.to_contiguous()));
        Ok(SavedSolver { state: SavedState::new(self.state.a, &self.state), arrays: arrays.into() })
    }
}

pub(crate) struct CarrierFactory;

impl SolverFactory for CarrierFactory {
    fn name(&self) -> &'static str {
        "carrier"
    }

    fn fields(&self) -> &'static [Field] {
        &FIELDS
    }

    fn check_device(&self, _: &SimulationSettings, device: Device) -> Result<()> {
        only_on_cpu(self, device)
    }

    fn start(&self, setup: &SolverSetup, initial: &dyn InitialState, _: Device) -> Result<Box<dyn Solver>> {
        let wave = initial.carrier_wave(setup.settings.grid, setup.settings.precision)?;
        with_precision!(setup.settings.precision, T => Ok(Box::new(CarrierSolver::<T>::new(wave, initial.noise(), setup))))
    }

    fn resume(&self, setup: &SolverSetup, saved: SavedSolver, _: Device) -> Result<Box<dyn Solver>> {
        with_precision!(setup.settings.precision, T => Ok(Box::new(CarrierSolver::<T>::resume(saved, setup)?)))
    }

    fn forecast(&self, setup: &SolverSetup, initial: &dyn InitialState) -> Result<Forecast> {
        Ok(InitialPeak::of(setup, initial)?.forecast(setup))
    }

    fn forecast_side(&self, setup: &SolverSetup) -> usize {
        forecast::side(setup)
    }

    fn side_needed(&self, setup: &SolverSetup, initial: Option<&dyn InitialState>, resolved_until: f64) -> usize {
        forecast::side_to_resolve(setup, initial, resolved_until)
    }

    fn saved_reals_per_cell(&self) -> usize {
        3
    }

    /// The solver holds 3 reals, and 7 more during a step. Its last resolved state or a restart point takes 3, and so
    /// may an earlier snapshot that is still being written.
    fn peak_reals_per_cell(&self, setup: &SolverSetup) -> usize {
        if setup.times.len() > 1 { 18 } else { 14 }
    }
}
