//! The Schrödinger–Poisson equations, by unitary splitting on a growing grid.
//!
//! ```text
//! i ∂ψ/∂τ = −(λ/2)∇²ψ + (a/λ)Vψ        ∇²V = (3/2) Ωm H₀² (|ψ|² − 1)
//! ```
//!
//! `control` chooses each step and its grid, `splitting` divides it into kicks and drifts, and
//! `stepper` carries those out, or `gpu` in its place.

mod control;
mod forecast;
#[cfg(feature = "gpu")]
mod gpu;
mod kernels;
mod settings;
mod splitting;
mod stepper;
#[cfg(test)]
mod tests;

use serde::{Deserialize, Serialize};

use crate::analysis::{self, Diagnostics, History, Reach, UNRESOLVED_EDGE_MASS};
use crate::cosmology::Cosmology;
use crate::field::{Complex, Device, Fft3, Grid, Nyquist, Real, Snapshot};
use control::{Conditions, Control};
pub use forecast::{Flow, Forecast};
pub use settings::{ListOr, Simulation};
use splitting::{LEAPFROG, Splitting};
use stepper::{Stepper, Stepping};

pub struct Solver<T> {
    control: Control,
    fixed_steps: Option<u64>,
    stepper: Box<dyn Stepping<T>>,
    state: State,
}

/// All that the solver knows besides ψ. With ψ it makes a restart point.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct State {
    pub a: f64,
    /// The side of the grid in use.
    pub side: usize,
    /// Kick–drift pairs so far: one for a leapfrog step, and six for one of fourth order.
    pub steps: u64,
    /// The last scale factor at which the full grid was seen to hold the field.
    pub resolved_until: f64,
    pub unresolved: bool,
    /// ∫a dτ that is still to be kicked. It merges with the first kick of the next step.
    pending_kick: f64,
    /// K + aW at the start, plus ∫W da since.
    energy: f64,
    max_potential: f64,
    /// The mass at the last drift. The next one takes it back to 1, because rounding adds mass
    /// steadily, and the stronger gravity would become the largest error in f32.
    mass: f64,
    /// The product of all the masses that were divided out.
    renormalised: f64,
}

impl State {
    pub fn is_finite(&self) -> bool {
        (self.mass + self.energy).is_finite()
    }
}

impl<T: Real> Solver<T> {
    /// Starts from `psi`, on the full grid at scale factor `a`.
    pub fn new(psi: Vec<Complex<T>>, a: f64, cosmology: Cosmology, settings: &Simulation) -> Self {
        let control = Control::new(cosmology, settings);
        let full = control.full;
        let mut modes = Fft3::new(full.n).forward(&psi);
        drop(psi);
        let reach = Reach::of(&modes);
        let grows = settings.grow_grid && settings.steps.is_none();
        let side = if grows { control.first_side::<T>(&reach) } else { full.n };
        if side < full.n {
            modes = modes.resized(side, Nyquist::Drop);
        }
        let mut stepper = Stepper::from_modes(modes, full.box_size, cosmology);
        let state = State {
            a,
            side,
            resolved_until: a,
            unresolved: reach.edge_mass(full.n) > UNRESOLVED_EDGE_MASS,
            energy: reach.kinetic_energy(full, &cosmology) + a * stepper.potential().binding,
            max_potential: stepper.field(0.0).1,
            mass: 1.0,
            renormalised: 1.0,
            ..State::default()
        };
        Self { control, fixed_steps: settings.steps, stepper: Box::new(stepper), state }
    }

    /// Goes on from a [`Self::restart_point`], exactly as the first solver would have.
    pub fn resume(psi: &[Complex<T>], state: State, cosmology: Cosmology, settings: &Simulation) -> Self {
        let control = Control::new(cosmology, settings);
        let stepper = Stepper::from_field(psi, control.full.with_side(state.side), cosmology);
        Self { control, fixed_steps: settings.steps, stepper: Box::new(stepper), state }
    }

    /// Moves ψ to a `device` that has passed its check, where it stays between snapshots.
    pub fn on(self, device: Device) -> Self {
        #[cfg(feature = "gpu")]
        if let Some(gpu) = device.gpu() {
            let (Control { full, cosmology, .. }, mut solver) = (self.control, self);
            let (psi, grid) = (solver.stepper.field(0.0).0, full.with_side(solver.state.side));
            solver.stepper = Box::new(gpu::GpuStepper::new(&gpu, &psi, grid, cosmology));
            return solver;
        }
        assert_eq!(device, Device::Cpu);
        self
    }

    pub fn restart_point(&mut self) -> (Vec<Complex<T>>, State) {
        (self.stepper.field(0.0).0, self.state.clone())
    }

    pub fn state(&self) -> &State {
        &self.state
    }

    /// Takes one step. The last one lands exactly on `target`.
    pub fn step_towards(&mut self, target: f64) {
        let State { a, side, max_potential, steps, .. } = self.state;
        let left = self.control.cosmology.tau(a, target);
        let (splitting, count) = match self.fixed_steps {
            Some(total) => (&LEAPFROG, total.saturating_sub(steps).max(1) as f64),
            None => self.control.divide(
                left,
                &Conditions { a, side, max_potential, max_density: self.stepper.potential().max_density },
            ),
        };
        self.step(splitting, left / count);
        if count == 1.0 {
            self.state.a = target;
        }
    }

    fn step(&mut self, splitting: &Splitting, dtau: f64) {
        let (start, mut kicked) = (self.state.a, 0.0);
        for (kick, drift) in splitting.kicks.iter().zip(splitting.drifts) {
            self.defer_kick(kick * dtau);
            let state = &mut self.state;
            let seen = self.stepper.kick_and_drift(
                std::mem::take(&mut state.pending_kick),
                drift * dtau,
                state.mass.sqrt().recip(),
            );
            state.renormalised *= std::mem::replace(&mut state.mass, seen.mass);
            state.steps += 1;
            state.max_potential = seen.max_potential;
            let is_full = state.side == self.control.full.n;
            state.unresolved |= is_full && seen.edge_mass > UNRESOLVED_EDGE_MASS;
            // Kicks set the momenta, so the edge mass belongs to the time that they have reached.
            kicked += kick * dtau;
            if !state.unresolved {
                state.resolved_until = self.control.cosmology.advance(start, kicked).max(state.resolved_until);
            }
            state.a = self.control.cosmology.advance(state.a, drift * dtau);
            if !is_full && seen.edge_mass > self.control.growth_threshold::<T>(seen.varying_mass) {
                state.side = self.control.next_side(state.side);
                self.stepper.grow(state.side);
            } else {
                self.stepper.settle();
            }
        }
        self.defer_kick(splitting.kicks[splitting.drifts.len()] * dtau);
    }

    /// The kicks' weights also integrate W da, to the order of the splitting.
    fn defer_kick(&mut self, dtau: f64) {
        let a = self.state.a;
        self.state.pending_kick += a * dtau;
        self.state.energy += self.stepper.potential().binding * a * self.control.cosmology.expansion_rate(a) * dtau;
    }

    /// The present state on the full grid. Taking it changes no later step.
    pub fn snapshot(&mut self) -> (Snapshot<T>, Diagnostics) {
        let (Control { full, cosmology, .. }, state) = (self.control, &mut self.state);
        let (mut psi, mut reach) = (self.stepper.field(state.pending_kick).0, None);
        if state.side < full.n {
            let modes = Fft3::new(state.side).forward(&std::mem::take(&mut psi));
            reach = Some(Reach::of(&modes));
            psi = Fft3::new(full.n).inverse(modes.resized(full.n, Nyquist::Keep));
        }
        let history = History { energy: state.energy, renormalised: state.renormalised };
        let (snapshot, diagnostics) = analysis::observe(psi, full, state.a, &cosmology, reach, Some(history));
        state.unresolved |= diagnostics.edge_mass > UNRESOLVED_EDGE_MASS;
        if !state.unresolved {
            state.resolved_until = state.a;
        }
        (snapshot, diagnostics)
    }
}

/// `snapshot` after one kick–drift–kick step over a small `gap` in a.
pub fn moment_later(snapshot: &Snapshot<f32>, gap: f64, cosmology: &Cosmology) -> Snapshot<f32> {
    let settings =
        Simulation { steps: Some(1), ..Simulation::new(snapshot.grid.box_size, snapshot.grid.n, Vec::new()) };
    let mut solver = Solver::new(snapshot.psi.clone(), snapshot.a, *cosmology, &settings);
    solver.step_towards(snapshot.a + gap);
    solver.snapshot().0
}

/// A side that should hold to `end` a run which `side` held to `resolved_until`. The fastest
/// flows need a side that grows about as a^1.5, and somewhat faster once halos form.
pub fn side_to_reach(side: usize, resolved_until: f64, end: f64) -> usize {
    Grid::next_valid_side((1.1 * side as f64 * (end / resolved_until).powf(1.6)).min(1e6).ceil() as usize)
}
