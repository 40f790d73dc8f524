//! The velocity dispersion of the particles on each node.

use rayon::prelude::*;

use super::mesh::Mesh;
use crate::field::{Particles, Real};

/// The peculiar velocity's dispersion along one axis, σ = √((⟨u²⟩ − ⟨u⟩²)/3)/a, where the means are by mass. The
/// mesh `density` must hold the particles' deposit.
pub(super) fn dispersion<T: Real>(particles: &Particles<T>, density: &Mesh<T>, a: f64) -> Vec<T> {
    let Particles { velocity, mass, .. } = particles;
    let mut mesh = Mesh::new(density.grid);
    let mut weights: Vec<T> = bytemuck::zeroed_vec(mass.len());
    let mut deposit = |mesh: &mut Mesh<T>, moment: &(dyn Fn([T; 3]) -> T + Sync)| {
        (&mut weights, mass, &velocity[0], &velocity[1], &velocity[2])
            .into_par_iter()
            .with_min_len(1 << 14)
            .for_each(|(weight, &mass, &x, &y, &z)| *weight = mass * moment([x, y, z]));
        mesh.deposit_weights(particles, &weights);
    };
    // An empty node has no moments either.
    let per_mass = |sum: T, density: T| if density > T::zero() { sum / density } else { T::zero() };

    // The nodes hold in turn (ρ⟨u⟩)², ρ⟨u⟩², 3ρ(aσ)² and σ.
    let mut nodes: Vec<T> = bytemuck::zeroed_vec(mass.len());
    for axis in 0..3 {
        deposit(&mut mesh, &|u| u[axis]);
        mesh.update_nodes(&mut nodes, |sum, momentum| *sum += momentum * momentum);
    }
    deposit(&mut mesh, &|[x, y, z]| x * x + y * y + z * z);
    density.update_nodes(&mut nodes, |node, density| *node = per_mass(*node, density));
    mesh.update_nodes(&mut nodes, |node, second_moment| *node = second_moment - *node);
    let speed = |variance: T| T::of((variance.wide().max(0.0) / 3.0).sqrt() / a);
    density.update_nodes(&mut nodes, |node, density| *node = speed(per_mass(*node, density)));
    nodes
}
