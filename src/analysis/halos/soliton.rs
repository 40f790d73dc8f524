//! Fits a halo's core with the soliton's profile of Schive et al. (2014), ρ = ρ₀/(1 + 0.091 (r/r_c)²)⁸.
//!
//! ρ^(−1/8) is then a paraboloid, so the centre, ρ₀ and r_c all come from one linear fit. The nodes hold exact values
//! of the density, so nothing need be interpolated.

use std::array::from_fn;
use std::f64::consts::PI;

use super::sphere::Sphere;
use crate::analysis::linear_system::solve_positive_definite;
use crate::cosmology::{Clock, Cosmology};
use crate::field::Grid;

const SHAPE: f64 = 0.091;
/// The least core radius that is fitted, in cells.
const MIN_CORE_CELLS: f64 = 1.3;
/// The fit takes the nodes within this many core radii. In a wider sphere, a bright envelope would widen the fit, and
/// so the sphere again.
const FITTED_RADII: f64 = 0.9;
/// The fit also takes the nodes within this many cells, which are the peak's and its 26 neighbours.
const MIN_FITTED_CELLS: f64 = 1.75;
/// A soliton has ρ₀r_c⁴ = this·λ²/((3/2)ΩmH₀²·a).
const SOLITON_SCALING: f64 = 2.85;
/// A core whose ρ₀r_c⁴ is further than this factor from a soliton's is something else, such as an interference peak.
const MAX_SCALING_RATIO: f64 = 4.0;

/// Its units are those of a [`Halo`](super::Halo).
#[derive(Clone, Copy, Debug)]
pub(crate) struct Core {
    /// The radius at which the density has fallen to half.
    pub radius: f64,
    /// The density at the centre.
    pub density: f64,
    /// The mass inside the radius.
    pub mass: f64,
}

impl Core {
    /// The fitted density at the distance `r`.
    pub(crate) fn density_at(&self, r: f64) -> f64 {
        self.density * (1.0 + SHAPE * (r / self.radius).powi(2)).powi(-8)
    }

    /// Fits the core at the cell `peak`, if that is a soliton which the grid resolves. It also returns the core's
    /// centre, in cells from the peak.
    pub(super) fn fit(
        density: &[f32],
        grid: Grid,
        peak: usize,
        a: f64,
        cosmology: &Cosmology,
    ) -> Option<(Self, [f64; 3])> {
        let mut sphere = Sphere { grid, centre: peak, radius: MIN_FITTED_CELLS };
        let mut fitted = fit_in(&sphere, density)?;
        for _ in 0..3 {
            sphere.radius = (FITTED_RADII * fitted.0.radius).min(0.25 * grid.side as f64).max(MIN_FITTED_CELLS);
            fitted = fit_in(&sphere, density)?;
        }
        let (in_cells, centre) = fitted;
        let mut core = Self { radius: in_cells.radius * grid.spacing(), ..in_cells };
        let shell_mass = |r: f64| 4.0 * PI * r * r * core.density_at(r) * core.radius / 100.0;
        core.mass = cosmology.mean_density()
            * (0..100).map(|i| shell_mass((f64::from(i) + 0.5) / 100.0 * core.radius)).sum::<f64>();
        let of_soliton = SOLITON_SCALING * cosmology.hbar_over_m().powi(2) / (cosmology.poisson_coefficient() * a);
        let is_soliton = (core.density * core.radius.powi(4) / of_soliton).ln().abs() < MAX_SCALING_RATIO.ln();
        let is_at_peak = centre.iter().all(|offset| offset.abs() < in_cells.radius);
        (in_cells.radius >= MIN_CORE_CELLS && is_soliton && is_at_peak).then_some((core, centre))
    }
}

/// Fits ρ^(−1/8) = c + b·x + q·r² to the nodes of `sphere`. Returns a core with no mass and its centre, both in cells.
fn fit_in(sphere: &Sphere, density: &[f32]) -> Option<(Core, [f64; 3])> {
    let mut normal = [[0.0; 5]; 5];
    let mut right = [0.0; 5];
    sphere.for_each_node(|cell, offset| {
        let [x, y, z] = offset.map(|offset| offset as f64);
        let terms = [1.0, x, y, z, x * x + y * y + z * z];
        let rho = f64::from(density[cell]).max(1e-6);
        // This weight makes the residuals those of ρ itself.
        let weight = rho.powf(2.25);
        normal = from_fn(|i| from_fn(|j| normal[i][j] + weight * terms[i] * terms[j]));
        right = from_fn(|i| right[i] + weight * terms[i] * rho.powf(-0.125));
    });
    let [constant, bx, by, bz, curvature] = solve_positive_definite(normal, right);
    let least = constant - (bx * bx + by * by + bz * bz) / (4.0 * curvature);
    let core = Core { radius: (SHAPE * least / curvature).sqrt(), density: least.powi(-8), mass: 0.0 };
    (curvature > 0.0 && least > 0.0).then(|| (core, [bx, by, bz].map(|slope| -0.5 * slope / curvature)))
}
