//! Decides when the patch is refitted or sheds its outskirts, and hands the mass that it loses to the particles.

use std::array::from_fn;

use rayon::prelude::*;

use super::{Coupled, Sphere, Wave};
use crate::analysis::{enclosing_sphere, normalise};
use crate::field::{Complex, Grid, Real};
use crate::solver::zoom::refit::{Layers, Refit, remove_mean_flow};

/// Shedding keeps the wave whole within this many of the halo's radii.
const KEPT_HALO_RADII: f64 = 2.0;
/// Until there is a halo, the sphere of this overdensity takes its place.
const FORMING_OVERDENSITY: f64 = 20.0;
/// Shedding also keeps it whole within this many cells of the mesh, since the short-range gravity must die out in the
/// patch.
const KEPT_MESH_CELLS: f64 = 2.0;

impl<T: Real> Coupled<T> {
    /// How the patch should shed the wave that is far from its halo, if it should. One that has shed before does so
    /// again when the wave nears its rim.
    pub(super) fn shedding(
        &self,
        wave: &Wave<T>,
        layers: &Layers,
        halo: Option<Sphere>,
        needs_finer_cells: bool,
    ) -> Option<Refit> {
        let grid = wave.grid;
        let is_near_rim = self.state.has_shed && layers.is_near_rim();
        if !needs_finer_cells && !is_near_rim {
            return None;
        }
        let (centre, radius) =
            halo.or_else(|| enclosing_sphere(&wave.density, grid, FORMING_OVERDENSITY / self.state.mean_density))?;
        let kept =
            (KEPT_HALO_RADII * radius).max(KEPT_MESH_CELLS * self.mesh.grid.spacing()).max(self.state.kept_radius);
        let smaller = Refit::side_after_shedding(grid.side, 2.0 * kept / grid.spacing()).filter(|_| needs_finer_cells);
        let side = smaller.or(is_near_rim.then_some(grid.side))?;
        Some(Refit::shedding(centre.map(|centre| centre / grid.spacing()), side, grid.side))
    }

    /// Moves `wave` to the new patch, in the frame of what is left of it. Returns its ψ and its grid.
    pub(super) fn refit(&mut self, refit: &Refit, wave: Wave<T>, hbar_over_m: f64) -> (Vec<Complex<T>>, Grid) {
        let old = wave.grid;
        let mut psi = refit.apply(&wave.psi);
        drop(wave);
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
            self.shed_mass[index] += T::of(share * scale);
            self.wave_mass[index] -= T::of(share);
        }
    }
}
