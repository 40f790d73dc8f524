//! The gravity that goes through the box's mesh: all that the particles feel, and all but the wave's own at short
//! range.

use std::array::from_fn;

use itertools::izip;
use rayon::prelude::*;

use super::{Coupled, Wave};
use crate::field::{Complex, Grid, Real, simd};
use crate::solver::particle_mesh::{Block, Footprint};

impl<T: Real> Coupled<T> {
    /// Kicks the particles, the patch and its `wave`, and returns ψ. `kick` is ∫a dτ.
    pub(super) fn kick_through_mesh(&mut self, wave: Wave<T>, kick: f64, hbar_over_m: f64) -> Vec<Complex<T>> {
        let Wave { mut psi, grid, density } = wave;
        let footprint = Footprint::new(self.state.lattice(grid.side), self.mesh.grid);
        let wave_on_mesh = footprint.deposit(&density, self.state.mean_density);
        drop(density);
        let potential = self.solve_mesh(&footprint, &wave_on_mesh);
        self.mesh.kick(&mut self.particles, 1.0, kick);
        let gradient = footprint.mean_gradient(&potential, &wave_on_mesh);
        self.state.velocity = from_fn(|axis| self.state.velocity[axis] - kick * gradient[axis]);
        let tidal = tidal_part(potential, gradient, &footprint);
        kick_wave(&mut psi, grid, &footprint, tidal, -kick / hbar_over_m);
        psi
    }

    /// Leaves the potential of all the matter on the mesh. Returns the part of it that the wave does not solve for
    /// itself.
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
}

/// What is left of `potential` without a uniform `gradient` and a constant, which only move the patch and turn its
/// phase.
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
