//! A wave in a moving patch, among particles for the rest of the box.
//!
//! The wave takes its own short steps under its short-range gravity. All other gravity goes through the box's mesh, in
//! the *long kicks* of a kick–drift–kick scheme. Their mean pull on the wave goes into the velocity of the patch.

mod fit;
mod gravity;
mod limits;

use std::array::from_fn;

use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::refit::Layers;
use super::split::Split;
use crate::analysis::{Diagnostics, MAX_INHERITED_ERROR, enclosing_sphere, normalise, range};
use crate::error::{Error, Result};
use crate::field::{Complex, Grid, Lattice, Nyquist, Particles, Real, Snapshot, Values, resample, squared_moduli};
use crate::solver::particle_mesh::{Footprint, MeasuredMesh, Mesh, MeshPoisson};
use crate::solver::wave::{Patch, PatchClock, PausedPatch};
use crate::solver::{Limit, SavedSolver, SavedState, SolverSetup, SolverStatus};

/// The largest Δ ln a between long kicks.
pub(super) const LONG_STEP_DLNA: f64 = 0.01;

/// A centre, from the patch's corner, and a radius.
type Sphere = ([f64; 3], f64);

/// The patch's wave, while a long kick has it.
struct Wave<T> {
    psi: Vec<Complex<T>>,
    grid: Grid,
    /// |ψ|², whose mean is 1.
    density: Vec<f32>,
}

impl<T: Real> Wave<T> {
    fn new(psi: Vec<Complex<T>>, grid: Grid) -> Self {
        Self { density: squared_moduli(&psi), psi, grid }
    }
}

pub(super) struct Coupled<T> {
    /// It is `None` only during a long kick.
    patch: Option<Patch<T>>,
    particles: Particles<T>,
    /// For each particle, the mass that it has given to the wave. Such a particle still moves with that matter, and
    /// gets the mass back if the patch leaves it out.
    wave_mass: Vec<T>,
    /// For each particle, the mass that it has got back.
    shed_mass: Vec<T>,
    mesh: Mesh<T>,
    poisson: MeshPoisson<T>,
    state: CoupledState,
}

/// The state apart from the patch's solver and the particles. Positions are those at the last long kick.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct CoupledState {
    /// The position of the patch's first node. It is not wrapped into the box.
    corner: [f64; 3],
    /// The length of the patch's side.
    size: f64,
    /// The patch's dx/dτ.
    velocity: [f64; 3],
    /// As in [`PatchClock`].
    mean_density: f64,
    last_kick: f64,
    /// The time of the next long kick. It is `None` at a snapshot, where the last one only closed its step.
    next_kick: Option<f64>,
    /// The particles' share of the mass in the halo, if there is one yet.
    particle_share: Option<f64>,
    /// A limit that a long kick found to have been passed, and the last long kick before that.
    passed: Option<(Limit, f64)>,
    /// Whether the patch has shed any of the region.
    has_shed: bool,
    /// The distance from the halo within which it never does.
    kept_radius: f64,
    /// The largest estimate of the grid's error so far. An error stays when the cells become finer.
    max_grid_error: f64,
}

impl CoupledState {
    fn clock(&self, mesh: Grid, setup: &SolverSetup) -> PatchClock {
        PatchClock { of_box: setup.clock.clone(), mean_density: self.mean_density, gravity_range: mesh.spacing() }
    }

    fn lattice(&self, side: usize) -> Lattice {
        Lattice { corner: self.corner, grid: Grid::new(side, self.size) }
    }
}

impl<T: Real> Coupled<T> {
    pub(super) fn new(
        Split { particles, wave_mass, lattice, mut psi, velocity }: Split<T>,
        a: f64,
        kept_radius: f64,
        setup: &SolverSetup,
    ) -> Self {
        let state = CoupledState {
            corner: lattice.corner,
            size: lattice.grid.box_size,
            velocity,
            mean_density: normalise(&mut psi, lattice.grid),
            last_kick: a,
            next_kick: None,
            particle_share: None,
            passed: None,
            has_shed: false,
            kept_radius,
            max_grid_error: 0.0,
        };
        let patch = PausedPatch::new(a).resume(&psi, lattice.grid, state.clock(particles.grid, setup), setup.settings);
        let shed_mass = bytemuck::zeroed_vec(wave_mass.len());
        Self::of_parts(patch, particles, [wave_mass, shed_mass], state, setup)
    }

    fn of_parts(
        patch: Patch<T>,
        particles: Particles<T>,
        [wave_mass, shed_mass]: [Vec<T>; 2],
        state: CoupledState,
        setup: &SolverSetup,
    ) -> Self {
        let poisson = MeshPoisson::new(particles.grid, setup.clock.poisson_coefficient());
        Self { patch: Some(patch), mesh: Mesh::new(particles.grid), poisson, particles, wave_mass, shed_mass, state }
    }

    pub(super) fn save(&mut self) -> Result<SavedSolver> {
        let SavedSolver { state, mut arrays } = self.patch_mut().save()?;
        arrays.extend(self.particles.to_arrays(1.0));
        arrays.extend([&self.wave_mass, &self.shed_mass].map(|masses| Values::of(masses.clone())));
        Ok(SavedSolver { state: state.within(&self.state), arrays })
    }

    pub(super) fn resume(
        SavedSolver { state, mut arrays }: SavedSolver,
        mesh: Grid,
        setup: &SolverSetup,
    ) -> Result<Self> {
        let (own, state): (CoupledState, SavedState) = state.parts()?;
        let mut last_masses = || arrays.pop().map(Values::into_vec).filter(|masses| masses.len() == mesh.cells());
        let masses = last_masses().zip(last_masses()).map(|(shed, in_wave)| [in_wave, shed]);
        let particles = Particles::from_arrays(arrays.split_off(arrays.len().min(1)), mesh);
        let (particles, masses) =
            particles.zip(masses).ok_or_else(|| Error::failed("it has no particles on its mesh"))?;
        let patch = Patch::restore(SavedSolver { state, arrays }, own.size, own.clock(mesh, setup), setup.settings)?;
        Ok(Self::of_parts(patch, particles, masses, own, setup))
    }

    fn patch_mut(&mut self) -> &mut Patch<T> {
        self.patch.as_mut().expect("a long kick puts it back")
    }

    pub(super) fn status(&self) -> SolverStatus {
        let status = self.patch.as_ref().expect("a long kick puts it back").status();
        match self.state.passed {
            Some((limit, resolved_until)) => SolverStatus { unresolved: true, limit, resolved_until, ..status },
            None => status,
        }
    }

    /// Takes one step of the wave, and any long kick that is due before or after it.
    pub(super) fn step_towards(&mut self, target: f64, setup: &SolverSetup) {
        let next_kick =
            self.state.next_kick.unwrap_or_else(|| self.begin_long_step(self.state.last_kick, 0.0, target, setup));
        self.patch_mut().step_towards(next_kick, next_kick == target);
        if self.status().time < next_kick {
            return;
        }
        let dtau = setup.clock.tau(self.state.last_kick, next_kick);
        self.particles.drift(dtau);
        self.state.corner = from_fn(|axis| self.state.corner[axis] + dtau * self.state.velocity[axis]);
        let closing_kick = 0.5 * next_kick * dtau;
        if next_kick == target {
            self.long_kick(closing_kick, setup);
            self.state.next_kick = None;
        } else {
            self.begin_long_step(next_kick, closing_kick, target, setup);
        }
    }

    /// Chooses the end of the long step from `a`, and returns it. Its first kick merges with the `closing_kick` of the
    /// step before.
    fn begin_long_step(&mut self, a: f64, closing_kick: f64, target: f64, setup: &SolverSetup) -> f64 {
        let count = ((target / a).ln() * setup.settings.accuracy / LONG_STEP_DLNA).ceil();
        let end = if count <= 1.0 { target } else { a * (target / a).powf(count.recip()) };
        self.long_kick(closing_kick + 0.5 * a * setup.clock.tau(a, end), setup);
        self.state.next_kick = Some(end);
        end
    }

    /// Checks and refits the patch, and then kicks the wave and the particles. `kick` is ∫a dτ.
    fn long_kick(&mut self, kick: f64, setup: &SolverSetup) {
        let SolverStatus { time, unresolved, .. } = self.status();
        let hbar_over_m = setup.clock.hbar_over_m();
        let max_side = setup.settings.grid;
        let patch = self.patch.take().expect("a long kick puts it back");
        self.state.max_grid_error = self.state.max_grid_error.max(patch.grid_error());
        let needs_finer_cells = patch.grid_error() > MAX_INHERITED_ERROR;
        let grid = patch.grid();
        let (mut paused, psi) = patch.pause();
        let mut wave = Wave::new(psi, grid);

        let layers = Layers::of(&wave.density, grid.side);
        let overdensity = setup.cosmology.virial_overdensity(time);
        let halo = enclosing_sphere(&wave.density, grid, overdensity / self.state.mean_density);
        if let Some(limit) = self.passed_limit(&layers, halo, overdensity).filter(|_| !unresolved) {
            self.state.passed = Some((limit, self.state.last_kick));
        }
        let particle_share = self.state.particle_share;
        tracing::debug!(time, side = grid.side, size = grid.box_size, particle_share, "checked the patch");

        let shedding = self.shedding(&wave, &layers, halo, needs_finer_cells);
        self.state.has_shed |= shedding.is_some();
        if let Some(refit) = shedding.or_else(|| layers.better_patch(max_side)) {
            let (psi, grid) = self.refit(&refit, wave, hbar_over_m);
            wave = if needs_finer_cells && grid.side < max_side {
                paused = paused.with_finer_cells();
                Wave::new(resample(&psi, grid.side, max_side, Nyquist::Keep), grid.with_side(max_side))
            } else {
                Wave::new(psi, grid)
            };
        }

        let grid = wave.grid;
        let psi = self.kick_through_mesh(wave, kick, hbar_over_m);
        self.patch = Some(paused.resume(&psi, grid, self.state.clock(self.mesh.grid, setup), setup.settings));
        self.state.last_kick = time;
    }

    /// An estimate of the grid's error in the present wave.
    pub(super) fn measure_grid_error(&mut self) -> f64 {
        self.patch_mut().full_field().1.grid_error
    }

    /// The state at the end of a long step.
    pub(super) fn snapshot(&mut self, setup: &SolverSetup) -> (Snapshot, Diagnostics) {
        let CoupledState { corner, size, velocity, mean_density, last_kick: a, particle_share, .. } = self.state;
        let full = setup.settings.full_grid();
        let mesh = self.mesh.grid;
        let side_in_use = self.patch_mut().grid().side;
        let (mut psi, resolution) = self.patch_mut().full_field();
        psi.par_iter_mut().with_min_len(1 << 14).for_each(|psi| *psi *= T::of(mean_density.sqrt()));
        let in_patch = squared_moduli(&psi);
        let footprint = Footprint::new(self.state.lattice(full.side), mesh);
        self.mesh.deposit(&self.particles);
        footprint.add_to(&mut self.mesh, &footprint.deposit(&in_patch, 1.0));
        let max_density = range(&in_patch)[1];
        drop(in_patch);
        let MeasuredMesh { mut density, diagnostics, .. } =
            MeasuredMesh::new(&self.mesh, full.side, a, &setup.cosmology);
        if mesh.side < full.side {
            let whole_box = Footprint::new(Lattice { corner: [0.0; 3], grid: full }, mesh);
            let block = whole_box.read(&self.mesh);
            density = bytemuck::zeroed_vec(full.cells());
            density
                .par_chunks_mut(full.side.pow(2))
                .enumerate()
                .for_each(|(x, plane)| whole_box.sample_plane(&block, x, plane));
        }
        let edge_mass = Some(resolution.profile.edge_mass(side_in_use));
        let grid_error = Some(resolution.grid_error.max(self.state.max_grid_error));
        let diagnostics = Diagnostics { edge_mass, grid_error, max_density, particle_share, ..diagnostics };
        let numbers = |numbers: &[f64]| Values::of(numbers.iter().map(|&number| T::of(number)).collect());
        let arrays = [
            Values::of_complex(psi),
            Values::of(density),
            numbers(&corner.map(|corner| corner.rem_euclid(full.box_size))),
            numbers(&velocity.map(|velocity| velocity / a)),
            numbers(&[size]),
        ];
        (Snapshot::new(full, a, &super::FIELDS, arrays), diagnostics)
    }
}
