//! The Schrödinger–Poisson equations, by unitary splitting on a growing grid.
//!
//! ```text
//! i ∂ψ/∂τ = −(λ/2)∇²ψ + (a/λ)Vψ        ∇²V = (3/2) Ωm H₀² (|ψ|² − 1)
//! ```
//!
//! `control` chooses each step and its grid, `splitting` divides it into kicks and drifts, and
//! `stepper` carries those out, or `gpu` in its place. `watch` says when to estimate the grid's error.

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
mod watch;

use serde::{Deserialize, Serialize};

use crate::analysis::{self, Diagnostics, History, Noise, Reach, Resolution};
use crate::cosmology::Cosmology;
use crate::field::{Complex, Device, Fft3, Nyquist, Real, Snapshot};
use control::{Conditions, Control};
pub use forecast::{Flow, Forecast, side_to_reach};
pub use settings::{ListOr, MAX_GRID, Simulation};
use splitting::{LEAPFROG, Splitting};
use stepper::{Stepper, Stepping};
use watch::Watch;

pub struct Solver<T> {
    control: Control,
    fixed_steps: Option<u64>,
    stepper: Box<dyn Stepping<T>>,
    state: State,
    /// ψ as it was judged at a snapshot's time, which that snapshot then need not make again.
    judged: Option<(Vec<Complex<T>>, Resolution)>,
}

/// All that the solver knows besides ψ. With ψ it makes a restart point.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct State {
    pub a: f64,
    /// The side of the grid in use.
    pub side: usize,
    /// Kick–drift pairs so far: one for a leapfrog step, and six for one of fourth order.
    pub steps: u64,
    /// The last scale factor at which the grid's error was within its limit; zero if it never was.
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
    #[serde(default)]
    watch: Watch,
    #[serde(default)]
    noise: Noise,
}

impl State {
    pub fn is_finite(&self) -> bool {
        (self.mass + self.energy).is_finite()
    }
}

impl<T: Real> Solver<T> {
    /// Starts from `psi`, on the full grid at scale factor `a`.
    pub fn new(psi: Vec<Complex<T>>, a: f64, cosmology: Cosmology, settings: &Simulation) -> Self {
        let (mut solver, is_crowded) = Self::unjudged(psi, a, cosmology, settings);
        solver.judge(is_crowded, true);
        solver
    }

    /// Also says whether the first grid is [crowded](Self::is_crowded).
    fn unjudged(psi: Vec<Complex<T>>, a: f64, cosmology: Cosmology, settings: &Simulation) -> (Self, bool) {
        let control = Control::new(cosmology, settings);
        let full = control.full;
        let mut modes = Fft3::new(full.n).forward(&psi);
        let variance = analysis::variance(&psi);
        drop(psi);
        let reach = Reach::of(&modes);
        let varying_mass = reach.share(|mode| mode > 0);
        // A field that starts with a phase alone soon has a contrast too.
        let variance = variance.max(1e-3 * varying_mass).max(T::EPSILON.powi(2));
        let grows = settings.grow_grid && settings.steps.is_none();
        let side = if grows { control.first_side::<T>(&reach) } else { full.n };
        if side < full.n {
            modes = modes.resized(side, Nyquist::Drop);
        }
        let mut stepper = Stepper::from_modes(modes, full.box_size, cosmology);
        let state = State {
            a,
            side,
            energy: reach.kinetic_energy(full, &cosmology) + a * stepper.potential().binding,
            max_potential: stepper.field(0.0).1,
            mass: 1.0,
            renormalised: 1.0,
            noise: Noise { truncation: 0.0, rounding: T::EPSILON.powi(2) / variance, cells: side.pow(3) as f64 },
            ..State::default()
        };
        let mut solver = Self { control, fixed_steps: settings.steps, stepper: Box::new(stepper), state, judged: None };
        if side == full.n {
            solver.state.watch.note(a, reach.edge_mass(side), side, solver.stepper.potential().max_density);
        }
        let is_crowded = solver.is_crowded(reach.edge_mass(side), varying_mass);
        (solver, is_crowded)
    }

    /// Goes on from a [`Self::restart_point`], exactly as the first solver would have.
    pub fn resume(psi: &[Complex<T>], state: State, cosmology: Cosmology, settings: &Simulation) -> Self {
        let control = Control::new(cosmology, settings);
        let stepper = Stepper::from_field(psi, state.steps, control.full.with_side(state.side), cosmology);
        Self { control, fixed_steps: settings.steps, stepper: Box::new(stepper), state, judged: None }
    }

    /// Moves ψ to a `device` that has passed its check, where it stays between snapshots.
    pub fn on(self, device: Device) -> Self {
        #[cfg(feature = "gpu")]
        if let Some(gpu) = device.gpu() {
            let Control { full, cosmology, .. } = self.control;
            let mut solver = self;
            let psi = solver.stepper.field(0.0).0;
            let grid = full.with_side(solver.state.side);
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
        let is_crowded = self.step(splitting, left / count);
        if count == 1.0 {
            self.state.a = target;
        }
        self.judge(is_crowded, count == 1.0);
    }

    /// Whether the field has reached the edge of the grid in use. A smaller grid than the full one then grows.
    fn is_crowded(&mut self, edge_mass: f64, varying_mass: f64) -> bool {
        let State { side, noise, .. } = &mut self.state;
        let threshold = self.control.growth_threshold::<T>(varying_mass, *side);
        if *side < self.control.full.n {
            noise.truncation = noise.truncation.max((threshold / varying_mass).min(1.0));
        }
        edge_mass > threshold
    }

    /// Brings `resolved_until` up to date. At a snapshot that is never put off.
    fn judge(&mut self, is_crowded: bool, is_snapshot: bool) {
        let State { a, steps, side, pending_kick, watch, unresolved, .. } = self.state;
        if unresolved {
            return;
        }
        if !is_crowded || side < self.control.full.n {
            self.state.resolved_until = a;
            self.state.watch.record_room(a);
        } else if is_snapshot || watch.is_due(a, steps) {
            let psi = self.stepper.field(pending_kick).0;
            let resolution = Resolution::measure(&psi, self.control.full);
            let failed_at = self.state.watch.record(a, steps, resolution.grid_error);
            self.judged = is_snapshot.then_some((psi, resolution));
            self.state.unresolved = failed_at.is_some();
            self.state.resolved_until = failed_at.unwrap_or(a).max(self.state.resolved_until);
        }
    }

    /// Returns whether the last drift found the grid [crowded](Self::is_crowded).
    fn step(&mut self, splitting: &Splitting, dtau: f64) -> bool {
        let start = self.state.a;
        let mut kicked = 0.0;
        let mut is_crowded = false;
        self.judged = None;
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
            // Kicks set the momenta, so the edge mass belongs to the time that they have reached.
            kicked += kick * dtau;
            if state.side == self.control.full.n && !state.unresolved {
                let a = self.control.cosmology.advance(start, kicked);
                state.watch.note(a, seen.edge_mass, state.side, self.stepper.potential().max_density);
            }
            state.a = self.control.cosmology.advance(state.a, drift * dtau);
            is_crowded = self.is_crowded(seen.edge_mass, seen.varying_mass);
            if is_crowded && self.state.side < self.control.full.n {
                self.state.side = self.control.next_side(self.state.side);
                self.stepper.grow(self.state.side);
            } else {
                self.stepper.settle();
            }
        }
        self.defer_kick(splitting.kicks[splitting.drifts.len()] * dtau);
        is_crowded
    }

    /// The kicks' weights also integrate W da, to the order of the splitting.
    fn defer_kick(&mut self, dtau: f64) {
        let a = self.state.a;
        self.state.pending_kick += a * dtau;
        self.state.energy += self.stepper.potential().binding * a * self.control.cosmology.expansion_rate(a) * dtau;
    }

    /// The present state on the full grid. Taking it changes no later step.
    pub fn snapshot(&mut self) -> (Snapshot<T>, Diagnostics) {
        let Control { full, cosmology, .. } = self.control;
        let State { a, side, steps, pending_kick, energy, renormalised, noise, .. } = self.state;
        let (psi, resolution) = self.judged.take().unwrap_or_else(|| {
            let psi = self.stepper.field(pending_kick).0;
            let modes = Fft3::new(side).forward(&psi);
            let finer = (side < full.n).then(|| modes.resized(full.n, Nyquist::Keep));
            let resolution = Resolution::of(&psi, modes, full.with_side(side));
            (finer.map_or(psi, |modes| Fft3::new(full.n).inverse(modes)), resolution)
        });
        analysis::observe(psi, full, a, &cosmology, resolution, Some(History { energy, renormalised, steps, noise }))
    }
}

/// `snapshot` after one kick–drift–kick step over a small `gap` in a.
pub fn moment_later(snapshot: &Snapshot<f32>, gap: f64, cosmology: &Cosmology) -> Snapshot<f32> {
    let settings =
        Simulation { steps: Some(1), ..Simulation::new(snapshot.grid.box_size, snapshot.grid.n, Vec::new()) };
    let mut solver = Solver::unjudged(snapshot.psi.clone(), snapshot.a, *cosmology, &settings).0;
    solver.step(&LEAPFROG, cosmology.tau(snapshot.a, snapshot.a + gap));
    let psi = solver.stepper.field(solver.state.pending_kick).0;
    analysis::complete(psi, snapshot.grid, snapshot.a + gap, cosmology)
}
