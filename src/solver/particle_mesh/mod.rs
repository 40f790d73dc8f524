//! The particle-mesh solver. It has no wave effects, and so runs to any time in any box. One particle for each node
//! obeys
//!
//! ```text
//! dx/dτ = u        du/dτ = −a∇V
//! ```
//!
//! A [`Mesh`] takes their mass and gives their forces. A step is the drift–kick–drift of BullFrog (Rampf, List & Hahn
//! 2024), which follows first- and second-order growth exactly, however long it is.

mod dispersion;
mod footprint;
mod forecast;
mod measure;
mod mesh;
mod smoothing;
mod spline;
mod step_size;
#[cfg(test)]
mod tests;

use serde::{Deserialize, Serialize};

use super::forecast::Forecast;
use super::settings::SimulationSettings;
use super::{InitialState, SavedSolver, SavedState, Solver, SolverFactory, SolverSetup, SolverStatus, only_on_cpu};
use crate::analysis::{Diagnostics, range};
use crate::cosmology::{Clock, ColdGrowth, Cosmology};
use crate::error::{Error, Result};
use crate::field::{Device, Fft3, Field, Grid, Particles, Real, Snapshot, Values};
pub(super) use footprint::{Block, Footprint};
pub(super) use measure::MeasuredMesh;
pub(super) use mesh::{Mesh, MeshPoisson};
pub(crate) use smoothing::smoothed_density;
pub(crate) use spline::window as spline_window;
use step_size::StepControl;

pub(crate) struct ParticleSolver<T> {
    cosmology: Cosmology,
    control: StepControl,
    stores_particles: bool,
    stores_dispersion: bool,
    particles: Particles<T>,
    mesh: Mesh<T>,
    poisson: MeshPoisson<T>,
    state: ParticleState,
}

/// The solver's state apart from its particles. Together with them it makes a restart point.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
struct ParticleState {
    /// The current scale factor, which is saved separately in [`SavedState::time`].
    #[serde(skip)]
    a: f64,
    steps: u64,
    /// The peak of the last deposit.
    max_density: f64,
    /// The expected energy: K + aW at the start, plus ∫W da since.
    energy: f64,
}

impl<T: Real> ParticleSolver<T> {
    /// Starts with the particles of a grid of this `side`.
    pub(super) fn new(setup: &SolverSetup, initial: &dyn InitialState, side: usize) -> Result<Self> {
        let state = ParticleState { a: setup.start, ..ParticleState::default() };
        let grid = setup.settings.full_grid().with_side(side);
        let mut solver = Self::with_state(setup, initial.particles(side, T::PRECISION)?, grid, state)?;
        solver.mesh.deposit(&solver.particles);
        let totals = solver.poisson.solve(&mut solver.mesh, None);
        solver.state.max_density = totals.max_density;
        solver.state.energy = solver.particles.kinetic_energy() + setup.start * totals.binding;
        Ok(solver)
    }

    fn with_state(setup: &SolverSetup, arrays: Vec<Values>, grid: Grid, state: ParticleState) -> Result<Self> {
        Ok(Self {
            cosmology: setup.cosmology,
            control: StepControl::new(setup.settings),
            stores_particles: setup.fields.contains(&Field::PARTICLES),
            stores_dispersion: setup.fields.contains(&Field::DISPERSION),
            particles: Particles::from_arrays(arrays, grid)
                .ok_or_else(|| Error::failed("it has no particles on its grid"))?,
            mesh: Mesh::new(grid),
            poisson: MeshPoisson::new(grid, setup.clock.poisson_coefficient()),
            state,
        })
    }

    pub(super) fn into_particles(self) -> Particles<T> {
        self.particles
    }

    /// Takes one step, to the scale factor `end`. Its time variable is D, and its velocity is v = dx/dD.
    fn step(&mut self, end: f64) {
        let cosmology = &self.cosmology;
        let [from, to] = [self.state.a, end].map(|a| ColdGrowth::at(a, cosmology));
        let half = 0.5 * (to.first - from.first);
        let middle = from.first + half;
        // The kick v ← αv − (1 − α)∇∇⁻²δ/D keeps the linear mode for any α, and the second-order one for this α.
        let second_order_force = (from.second + from.second_slope * half) / middle - middle;
        let alpha = (to.second_slope - second_order_force) / (from.second_slope - second_order_force);
        self.particles.drift(half / from.first_rate);
        self.mesh.deposit(&self.particles);
        let totals = self.poisson.solve(&mut self.mesh, None);
        let strength = (1.0 - alpha) * to.first_rate / (middle * cosmology.poisson_coefficient());
        self.mesh.kick(&mut self.particles, alpha * to.first_rate / from.first_rate, strength);
        self.particles.drift(half / to.first_rate);

        // Within a step W grows about as D², whose mean is above its value at the middle.
        let mean_binding = totals.binding * (1.0 + (half / middle).powi(2) / 3.0);
        let ParticleState { a, steps, energy, .. } = self.state;
        self.state = ParticleState {
            a: end,
            steps: steps + 1,
            max_density: totals.max_density,
            energy: energy + mean_binding * (end - a),
        };
    }
}

impl<T: Real> Solver for ParticleSolver<T> {
    fn step_towards(&mut self, target: f64) -> Result<()> {
        let ParticleState { a, steps, max_density, .. } = self.state;
        self.step(self.control.next_time(a, target, steps, max_density));
        Ok(())
    }

    fn status(&self) -> SolverStatus {
        let ParticleState { a, steps, energy, .. } = self.state;
        SolverStatus { time: a, steps, resolved_until: a, is_finite: energy.is_finite(), ..SolverStatus::default() }
    }

    fn snapshot(&mut self) -> Result<(Snapshot, Diagnostics)> {
        let ParticleState { a, energy, .. } = self.state;
        let grid = self.mesh.grid;
        self.mesh.deposit(&self.particles);
        let dispersion = self.stores_dispersion.then(|| dispersion::dispersion(&self.particles, &self.mesh, a));
        let MeasuredMesh { density, contrast, mut diagnostics } =
            MeasuredMesh::new(&self.mesh, grid.side, a, &self.cosmology);
        let potential = contrast.inverse_laplacian(grid, self.cosmology.poisson_coefficient());
        let potential = Fft3::new(grid.side).inverse_real(potential);
        let binding = a * self.poisson.solve(&mut self.mesh, None).binding;
        let energy_error = ((self.particles.kinetic_energy() + binding - energy) / binding).abs();
        diagnostics.energy_error = Some(energy_error).filter(|error| error.is_finite());
        diagnostics.potential_range = Some(range(&potential));
        let mut fields = vec![Field::POTENTIAL, Field::DENSITY];
        let mut arrays = vec![Values::of(potential), Values::of(density)];
        if self.stores_particles {
            fields.push(Field::PARTICLES);
            arrays.extend(self.particles.to_arrays(a.recip()));
        }
        if let Some(dispersion) = dispersion {
            fields.push(Field::DISPERSION);
            arrays.push(Values::of(dispersion));
        }
        Ok((Snapshot::new(grid, a, &fields, arrays), diagnostics))
    }

    fn save(&mut self) -> Result<SavedSolver> {
        Ok(SavedSolver { state: SavedState::new(self.state.a, &self.state), arrays: self.particles.to_arrays(1.0) })
    }
}

pub(crate) struct ParticleMeshFactory;

impl SolverFactory for ParticleMeshFactory {
    fn name(&self) -> &'static str {
        "particle-mesh"
    }

    fn has_wave_effects(&self) -> bool {
        false
    }

    fn fields(&self) -> &'static [Field] {
        &Field::MOMENTS
    }

    fn optional_fields(&self) -> &'static [Field] {
        &[Field::POTENTIAL, Field::PARTICLES]
    }

    fn check_device(&self, _: &SimulationSettings, device: Device) -> Result<()> {
        only_on_cpu(self, device)
    }

    fn start(&self, setup: &SolverSetup, initial: &dyn InitialState, _: Device) -> Result<Box<dyn Solver>> {
        let SimulationSettings { precision, grid, .. } = *setup.settings;
        with_precision!(precision, T => Ok(Box::new(ParticleSolver::<T>::new(setup, initial, grid)?)))
    }

    fn resume(&self, setup: &SolverSetup, saved: SavedSolver, _: Device) -> Result<Box<dyn Solver>> {
        let state = ParticleState { a: saved.state.time, ..saved.state.variables()? };
        with_precision!(setup.settings.precision, T => {
            Ok(Box::new(ParticleSolver::<T>::with_state(setup, saved.arrays, setup.settings.full_grid(), state)?))
        })
    }

    fn forecast(&self, setup: &SolverSetup, initial: &dyn InitialState) -> Result<Forecast> {
        Ok(forecast::forecast(setup, initial))
    }

    fn forecast_side(&self, setup: &SolverSetup) -> usize {
        forecast::side(setup)
    }

    fn side_needed(&self, setup: &SolverSetup, _: Option<&dyn InitialState>, _: f64) -> usize {
        setup.settings.grid
    }

    fn saved_reals_per_cell(&self) -> usize {
        7
    }

    /// The solver holds 9 reals, and a restart point takes 7 more. An earlier snapshot may still be being written.
    fn peak_reals_per_cell(&self, _: &SolverSetup) -> usize {
        17
    }
}
