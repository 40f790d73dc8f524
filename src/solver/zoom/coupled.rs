//! A wave in a moving patch, among particles for the rest of the box.
//!
//! The wave takes its own short steps under its short-range gravity. All other gravity goes through the box's mesh, in
//! the *long kicks* of a kick–drift–kick scheme. Their mean pull on the wave goes into the velocity of the patch.

use std::array::from_fn;

use itertools::izip;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::refit::{Layers, MAX_RIM_SHARE, Refit, remove_mean_flow};
use super::split::Split;
use crate::analysis::{Diagnostics, MAX_INHERITED_ERROR, enclosing_sphere, normalise, range};
use crate::error::{Error, Result};
use crate::field::{
    Complex, Grid, Lattice, Nyquist, Particles, Real, Snapshot, Values, resample, simd, squared_moduli, sum_cells,
};
use crate::solver::particle_mesh::{Block, Footprint, MeasuredMesh, Mesh, MeshPoisson};
use crate::solver::wave::{Patch, PatchClock, PausedPatch};
use crate::solver::{Limit, SavedSolver, SavedState, SolverSetup, SolverStatus};

/// The largest Δ ln a between long kicks.
pub(super) const LONG_STEP_DLNA: f64 = 0.01;
/// The largest share of a halo's mass that may be in particles.
const MAX_PARTICLE_SHARE: f64 = 0.01;
/// That share is measured once the halo has the mass of this many particles.
const MIN_HALO_PARTICLES: f64 = 20.0;
/// Shedding keeps the wave whole within this many of the halo's radii.
const KEPT_HALO_RADII: f64 = 2.0;
/// Until there is a halo, the sphere of this overdensity takes its place.
const FORMING_OVERDENSITY: f64 = 20.0;
/// Shedding also keeps it whole within this many of the mesh's cells, since the short-range gravity must die out in the patch.
const KEPT_MESH_CELLS: f64 = 2.0;

/// A centre, from the patch's corner, and a radius.
type Sphere = ([f64; 3], f64);

pub(super) struct Coupled<T> {
    /// It is `None` only during a long kick.
    patch: Option<Patch<T>>,
    particles: Particles<T>,
    /// For each particle, the mass that it has given to the wave. Such a particle still moves with that matter, and gets
    /// the mass back if the patch leaves it out.
    wave_mass: Vec<T>,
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
    /// A limit other than the grid's that has been passed, and the last long kick before that.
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
        Self::of_parts(patch, particles, wave_mass, state, setup)
    }

    fn of_parts(
        patch: Patch<T>,
        particles: Particles<T>,
        wave_mass: Vec<T>,
        state: CoupledState,
        setup: &SolverSetup,
    ) -> Self {
        let poisson = MeshPoisson::new(particles.grid, setup.clock.poisson_coefficient());
        Self { patch: Some(patch), mesh: Mesh::new(particles.grid), poisson, particles, wave_mass, state }
    }

    pub(super) fn save(&mut self) -> Result<SavedSolver> {
        let SavedSolver { state, mut arrays } = self.patch_mut().save()?;
        arrays.extend(self.particles.to_arrays(1.0));
        arrays.push(Values::of(self.wave_mass.clone()));
        Ok(SavedSolver { state: state.within(&self.state), arrays })
    }

    pub(super) fn resume(
        SavedSolver { state, mut arrays }: SavedSolver,
        mesh: Grid,
        setup: &SolverSetup,
    ) -> Result<Self> {
        let (own, state): (CoupledState, SavedState) = state.parts()?;
        let wave_mass = arrays.pop().map(Values::into_vec).filter(|masses| masses.len() == mesh.cells());
        let particles = Particles::from_arrays(arrays.split_off(arrays.len().min(1)), mesh);
        let (particles, wave_mass) =
            particles.zip(wave_mass).ok_or_else(|| Error::failed("it has no particles on its mesh"))?;
        let patch = Patch::restore(SavedSolver { state, arrays }, own.size, own.clock(mesh, setup), setup.settings)?;
        Ok(Self::of_parts(patch, particles, wave_mass, own, setup))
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
        let patch = self.patch.take().expect("a long kick puts it back");
        self.state.max_grid_error = self.state.max_grid_error.max(patch.grid_error());
        let needs_finer_cells = patch.grid_error() > MAX_INHERITED_ERROR;
        let mut grid = patch.grid();
        let (mut paused, mut psi) = patch.pause();
        let mut density = squared_moduli(&psi);
        let layers = Layers::of(&density, grid.side);
        let overdensity = setup.cosmology.virial_overdensity(time);
        let halo = enclosing_sphere(&density, grid, overdensity / self.state.mean_density);
        self.state.particle_share = halo.and_then(|halo| self.particle_share(halo, overdensity));
        let CoupledState { size, particle_share, last_kick, has_shed, .. } = self.state;
        tracing::debug!(
            time,
            side = grid.side,
            size,
            rim_share = layers.rim_share(),
            particle_share,
            "checked the patch"
        );
        if !unresolved && particle_share > Some(MAX_PARTICLE_SHARE) {
            // Particles that the patch has shed would still be a wave on a finer grid.
            self.state.passed = Some((if has_shed { Limit::Grid } else { Limit::Particles }, last_kick));
        } else if !unresolved && layers.rim_share() > MAX_RIM_SHARE {
            self.state.passed = Some((Limit::Rim, last_kick));
        }
        let forming_halo = || enclosing_sphere(&density, grid, FORMING_OVERDENSITY / self.state.mean_density);
        let shedding = halo
            .or_else(forming_halo)
            .and_then(|halo| self.shedding(halo, grid, needs_finer_cells, has_shed && layers.is_near_rim()));
        if let Some(refit) = shedding.or_else(|| layers.better_patch(setup.settings.grid)) {
            drop(density);
            (psi, grid) = self.refit(&refit, psi, grid, setup.clock.hbar_over_m());
            if needs_finer_cells && grid.side < setup.settings.grid {
                psi = resample(&psi, grid.side, setup.settings.grid, Nyquist::Keep);
                grid = grid.with_side(setup.settings.grid);
                paused = paused.with_finer_cells();
            }
            self.state.has_shed |= shedding.is_some();
            density = squared_moduli(&psi);
        }
        let footprint = Footprint::new(self.state.lattice(grid.side), self.mesh.grid);
        let wave_on_mesh = footprint.deposit(&density, self.state.mean_density);
        drop(density);
        let potential = self.solve_mesh(&footprint, &wave_on_mesh);
        self.mesh.kick(&mut self.particles, 1.0, kick);
        let gradient = footprint.mean_gradient(&potential, &wave_on_mesh);
        self.state.velocity = from_fn(|axis| self.state.velocity[axis] - kick * gradient[axis]);
        kick_wave(
            &mut psi,
            grid,
            &footprint,
            tidal_part(potential, gradient, &footprint),
            -kick / setup.clock.hbar_over_m(),
        );
        self.patch = Some(paused.resume(&psi, grid, self.state.clock(self.mesh.grid, setup), setup.settings));
        self.state.last_kick = time;
    }

    /// Leaves the potential of all the matter on the mesh. Returns the part of it that the wave does not solve for itself.
    fn solve_mesh(&mut self, footprint: &Footprint, wave: &Block) -> Block {
        let range = self.mesh.grid.spacing();
        self.mesh.clear();
        footprint.add_to(&mut self.mesh, wave);
        self.poisson.solve(&mut self.mesh, Some(range));
        let short_range = footprint.read(&self.mesh);
        self.mesh.deposit(&self.particles);
        footprint.add_to(&mut self.mesh, wave);
        self.poisson.solve(&mut self.mesh, None);
        izip!(footprint.read(&self.mesh), short_range).map(|(all, short_range)| all - short_range).collect()
    }

    /// How the patch should shed the wave that is far from its halo, if it should.
    fn shedding(
        &self,
        (centre, radius): Sphere,
        grid: Grid,
        needs_finer_cells: bool,
        is_near_rim: bool,
    ) -> Option<Refit> {
        let whole = 2.0
            * (KEPT_HALO_RADII * radius).max(KEPT_MESH_CELLS * self.mesh.grid.spacing()).max(self.state.kept_radius);
        let smaller = Refit::side_after_shedding(grid.side, whole / grid.spacing()).filter(|_| needs_finer_cells);
        let side = smaller.or(is_near_rim.then_some(grid.side))?;
        Some(Refit::shedding(centre.map(|centre| centre / grid.spacing()), side, grid.side))
    }

    /// Moves `psi` from `old` to the new patch, in the frame of what is left of it. Returns it with its grid.
    fn refit(&mut self, refit: &Refit, psi: Vec<Complex<T>>, old: Grid, hbar_over_m: f64) -> (Vec<Complex<T>>, Grid) {
        let mut psi = refit.apply(&{ psi });
        let grid = Grid::new(refit.side, refit.side as f64 * old.spacing());
        let mass_before = self.state.mean_density * old.box_size.powi(3);
        self.state.mean_density *= normalise(&mut psi, grid);
        self.give_to_particles(mass_before - self.state.mean_density * grid.box_size.powi(3), refit, old);
        let wave_vector = remove_mean_flow(&mut psi, grid);
        self.state.velocity = from_fn(|axis| self.state.velocity[axis] + hbar_over_m * wave_vector[axis]);
        self.state.corner = from_fn(|axis| self.state.corner[axis] + refit.corner[axis] as f64 * old.spacing());
        self.state.size = grid.box_size;
        (psi, grid)
    }

    /// Shares the `mass` that a refit takes from the wave among the particles that move with that part of it.
    fn give_to_particles(&mut self, mass: f64, refit: &Refit, old: Grid) {
        let mesh = self.particles.grid;
        let half = 0.5 * old.box_size;
        let left_out = |index: usize| {
            let position = self.particles.position(index);
            let in_patch = |axis: usize| mesh.nearest_image(position[axis] - self.state.corner[axis] - half) + half;
            let taper: f64 = (0..3).map(|axis| refit.taper(axis, in_patch(axis) / old.spacing())).product();
            (index, self.wave_mass[index].wide() * (1.0 - taper * taper))
        };
        let shares: Vec<_> = (0..mesh.cells())
            .into_par_iter()
            .filter(|&index| self.wave_mass[index] > T::zero())
            .map(left_out)
            .collect();
        let total: f64 = shares.iter().map(|share| share.1).sum();
        let scale = mass.max(0.0) / mesh.spacing().powi(3) / total.max(f64::MIN_POSITIVE);
        for (index, share) in shares {
            self.particles.mass[index] += T::of(share * scale);
            self.wave_mass[index] -= T::of(share);
        }
    }

    /// The particles' share of the mass in a sphere where the wave has this `overdensity`, unless the sphere is too
    /// light for whole particles to tell.
    fn particle_share(&self, (centre, radius): Sphere, overdensity: f64) -> Option<f64> {
        let centre = from_fn(|axis| self.state.corner[axis] + centre[axis]);
        let particles = &self.particles;
        let mass =
            |index| [if particles.is_within(index, centre, radius) { particles.mass[index].wide() } else { 0.0 }];
        let in_wave = overdensity * 4.0 / 3.0 * std::f64::consts::PI * (radius / particles.grid.spacing()).powi(3);
        (in_wave >= MIN_HALO_PARTICLES).then(|| {
            let [in_particles] = sum_cells(particles.grid, mass);
            in_particles / (in_particles + in_wave)
        })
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

/// What is left of `potential` without a uniform `gradient` and a constant, which only move the patch and turn its phase.
fn tidal_part(potential: Block, gradient: [f64; 3], footprint: &Footprint) -> Block {
    let uniform = |position: [f64; 3]| izip!(position, gradient).map(|(x, slope)| x * slope).sum::<f64>();
    let tidal: Block =
        izip!(potential, footprint.positions()).map(|(value, position)| value - uniform(position)).collect();
    let mean = tidal.iter().sum::<f64>() / tidal.len() as f64;
    tidal.iter().map(|value| value - mean).collect()
}

/// ψ ← ψ·exp(i·`strength`·V), where V is the spline of `potential`.
fn kick_wave<T: Real>(psi: &mut [Complex<T>], grid: Grid, footprint: &Footprint, potential: Block, strength: f64) {
    let area = grid.side * grid.side;
    psi.par_chunks_mut(area).enumerate().for_each_init(
        || vec![T::zero(); area],
        |plane, (x, psi)| {
            footprint.sample_plane(&potential, x, plane);
            simd::rotate_phase(psi, plane, strength);
        },
    );
}
