//! Checks that the wave is clear of the patch's rim, and that its halo is clear of particles.

use std::array::from_fn;
use std::f64::consts::PI;

use super::{Coupled, Sphere};
use crate::field::{Real, sum_cells};
use crate::solver::Limit;
use crate::solver::zoom::refit::Layers;

/// The largest share of a halo's mass that may be in particles.
const MAX_PARTICLE_SHARE: f64 = 0.01;
/// That share is measured once the halo has the mass of this many particles.
const MIN_HALO_PARTICLES: f64 = 20.0;

impl<T: Real> Coupled<T> {
    /// Records the particles' share of the `halo`, in which the wave has this `overdensity`, and returns any limit that
    /// has been passed.
    pub(super) fn passed_limit(&mut self, layers: &Layers, halo: Option<Sphere>, overdensity: f64) -> Option<Limit> {
        let in_wave =
            |&(_, radius): &Sphere| overdensity * 4.0 / 3.0 * PI * (radius / self.mesh.grid.spacing()).powi(3);
        let masses = halo
            .filter(|halo| in_wave(halo) >= MIN_HALO_PARTICLES)
            .map(|halo| (in_wave(&halo), self.particle_masses(halo)));
        self.state.particle_share = masses.map(|(in_wave, [in_particles, _])| in_particles / (in_particles + in_wave));
        match masses.filter(|_| self.state.particle_share > Some(MAX_PARTICLE_SHARE)) {
            // Matter that the patch has shed would still be a wave on a finer grid.
            Some((_, [all, never_in_wave])) if never_in_wave < 0.5 * all => Some(Limit::Grid),
            Some(_) => Some(Limit::Particles),
            None => layers.is_at_rim().then_some(Limit::Rim),
        }
    }

    /// The mass of the particles in a sphere, and the part of it that was never in the wave. The unit is a particle's
    /// mean.
    fn particle_masses(&self, (centre, radius): Sphere) -> [f64; 2] {
        let Self { particles, shed_mass, state, .. } = self;
        let centre = from_fn(|axis| state.corner[axis] + centre[axis]);
        sum_cells(particles.grid, |index| match particles.is_within(index, centre, radius) {
            true => [particles.mass[index], particles.mass[index] - shed_mass[index]].map(T::wide),
            false => [0.0; 2],
        })
    }
}
