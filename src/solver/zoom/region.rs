//! The region whose matter a zoom follows as a wave. It is an ellipsoid among the positions that matter had at the
//! start.

use std::array::from_fn;

use itertools::Itertools;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::refit::quick_side;
use super::settings::{MAX_RADIUS_SHARE, ZoomSettings};
use crate::analysis::solve_positive_definite;
use crate::error::{Error, Result};
use crate::field::{Grid, Real};
use crate::solver::particle_mesh::ParticleSolver;
use crate::solver::{InitialState, Solver, SolverSetup};

/// The wave's share of the mass is ½ erfc((r − this)/[`TAPER_WIDTH`]), where r is 1 on the ellipsoid.
const TAPER_MIDDLE: f64 = 1.2;
pub(super) const TAPER_WIDTH: f64 = 1.0 / 6.0;
/// A sphere has about this share of its first comoving radius when it stops expanding.
const TURNAROUND_SHARE: f64 = 0.6;
/// An ellipsoid holds this share of the particles that were traced back.
const TRACED_SHARE: f64 = 0.99;
/// This share of the mean of their second moments is added along every axis, so that the ellipsoid is not too flat.
const ROUNDING: f64 = 0.2;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Region {
    pub centre: [f64; 3],
    /// The matrix A of the ellipsoid dᵀAd = 1, where d is the offset from the centre.
    metric: [[f64; 3]; 3],
    /// The distance from the halo within which the patch sheds nothing.
    pub kept_radius: f64,
}

impl Region {
    /// The region that `zoom` names. A sphere at a later time is traced back by a run of particles.
    pub(super) fn find<T: Real>(zoom: &ZoomSettings, setup: &SolverSetup, initial: &dyn InitialState) -> Result<Self> {
        let (centre, radius) = zoom.sphere();
        let Some(time) = zoom.scale_factor else {
            let metric = from_fn(|i| from_fn(|j| f64::from(i == j) / (radius * radius)));
            return Ok(Self { centre, metric, kept_radius: TURNAROUND_SHARE * radius });
        };
        let mesh = zoom.mesh_grid(setup.settings);
        let side = quick_side((2.0 * mesh.box_size / radius) as usize).clamp(mesh.side, setup.settings.grid);
        let mut solver = ParticleSolver::<T>::new(setup, initial, side)?;
        while solver.status().time < time {
            solver.step_towards(time)?;
        }
        let particles = solver.into_particles();
        let inside =
            (0..particles.grid.cells()).into_par_iter().filter(|&index| particles.is_within(index, centre, radius));
        let near_centre =
            |origin: [f64; 3]| from_fn(|axis| centre[axis] + mesh.nearest_image(origin[axis] - centre[axis]));
        let origins: Vec<_> = inside.map(|index| near_centre(particles.origin(index))).collect();
        Self::around(&origins, particles.grid, radius)
    }

    /// The ellipsoid that has the shape of the second moments of `points`, and holds nearly all of them.
    fn around(points: &[[f64; 3]], grid: Grid, kept_radius: f64) -> Result<Self> {
        const KEY: &str = "zoom.radius_mpc_h";
        if points.len() < 30 {
            return Err(Error::setting(
                KEY,
                "the sphere holds hardly any matter",
                "centre it on a halo, or give a larger one",
            ));
        }
        let mean = |term: &dyn Fn(&[f64; 3]) -> f64| points.iter().map(term).sum::<f64>() / points.len() as f64;
        let centre: [f64; 3] = from_fn(|axis| mean(&|point| point[axis]));
        let moments: [[f64; 3]; 3] =
            from_fn(|i| from_fn(|j| mean(&|point| (point[i] - centre[i]) * (point[j] - centre[j]))));
        let added = ROUNDING * (moments[0][0] + moments[1][1] + moments[2][2]) / 3.0;
        let shape: [[f64; 3]; 3] = from_fn(|i| from_fn(|j| moments[i][j] + f64::from(i == j) * added));
        let metric = from_fn(|i| solve_positive_definite(shape, from_fn(|j| f64::from(i == j))));
        let unscaled = Self { centre, metric, kept_radius };
        let distances = points.iter().map(|&point| unscaled.distance(point)).sorted_by(f64::total_cmp).collect_vec();
        let scale = distances[(TRACED_SHARE * points.len() as f64) as usize];
        let reach = scale * (0..3).map(|axis| shape[axis][axis].sqrt()).fold(0.0, f64::max);
        tracing::debug!(?centre, reach, particles = points.len(), "traced the zoom's region back");
        if reach > MAX_RADIUS_SHARE * grid.box_size {
            let problem = format!(
                "the matter in this sphere comes from {reach:.3} Mpc/h away, and a region may reach only \
                 {MAX_RADIUS_SHARE} of the box"
            );
            return Err(Error::setting(KEY, problem, "give a smaller sphere, or run the whole box without [zoom]"));
        }
        Ok(Self { metric: metric.map(|row| row.map(|entry| entry / (scale * scale))), ..unscaled })
    }

    /// The distance of a point from the centre, which is 1 on the ellipsoid. The point is not wrapped.
    fn distance(&self, point: [f64; 3]) -> f64 {
        let offset: [f64; 3] = from_fn(|axis| point[axis] - self.centre[axis]);
        (0..3).map(|i| (0..3).map(|j| offset[i] * self.metric[i][j] * offset[j]).sum::<f64>()).sum::<f64>().sqrt()
    }

    /// The share w of the matter from this `origin` that goes on as a wave.
    pub(super) fn wave_share(&self, origin: [f64; 3]) -> f64 {
        match (self.distance(origin) - TAPER_MIDDLE) / TAPER_WIDTH {
            far if far > 6.0 => 0.0,
            near => 0.5 * libm::erfc(near),
        }
    }

    /// The least distance from the centre to the ellipsoid along an axis.
    pub(super) fn least_radius(&self) -> f64 {
        (0..3).map(|axis| self.metric[axis][axis]).fold(0.0, f64::max).sqrt().recip()
    }
}
