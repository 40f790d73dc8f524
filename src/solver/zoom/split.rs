//! Divides a wave that is still one stream between a patch and particles.
//!
//! With the [share](Region::wave_share) w, the patch takes √w·ψ and the particles take the mass (1 − w)|ψ|². The matter
//! at each point is traced to its origin along its velocity, as in Zel'dovich's approximation.

use std::array::from_fn;
use std::f64::consts::PI;

use rayon::prelude::*;

use super::refit::quick_side;
use super::region::{Region, TAPER_WIDTH};
use crate::cosmology::{Clock, ColdGrowth};
use crate::field::{CarrierWave, Complex, Field, Grid, Lattice, Particles, Real, Snapshot, Values, complex, widen};
use crate::solver::SolverSetup;

/// The first patch holds every node where w is above this.
const MIN_SHARE: f64 = 1e-5;
/// The taper's modes reach about this many times the inverse of its width, once the flow has compressed it.
const TAPER_WAVENUMBERS: f64 = 8.0;

pub(super) struct Split<T> {
    pub particles: Particles<T>,
    /// For each particle, the mass that it has given to the wave.
    pub wave_mass: Vec<T>,
    pub lattice: Lattice,
    /// ψ at the lattice's points, in units of the box's mean density, and in the frame that moves with `velocity`.
    pub psi: Vec<Complex<T>>,
    /// The wave's mean dx/dτ.
    pub velocity: [f64; 3],
}

impl<T: Real> Split<T> {
    /// Divides `wave`, which is on the zoom's mesh at the scale factor `a`.
    pub(super) fn new(wave: CarrierWave, a: f64, region: &Region, setup: &SolverSetup) -> Self {
        let hbar_over_m = setup.cosmology.hbar_over_m();
        let mut particles = Particles::<T>::of_wave(&wave, setup.settings.box_mpc_h, hbar_over_m);
        let mesh = particles.grid;
        let [first, now] = [setup.start, a].map(|a| ColdGrowth::at(a, &setup.cosmology));
        let dtau_since_start = (now.first - first.first) / now.first_rate;

        // Each node near the region, at the periodic image that is nearest to it.
        let node_in_region = |index: usize| {
            let velocity: [f64; 3] = from_fn(|axis| particles.velocity[axis][index].wide());
            let node = particles.origin(index);
            let offset =
                |axis: usize| mesh.nearest_image(node[axis] - dtau_since_start * velocity[axis] - region.centre[axis]);
            let origin: [f64; 3] = from_fn(|axis| region.centre[axis] + offset(axis));
            let position = from_fn(|axis| origin[axis] + dtau_since_start * velocity[axis]);
            let share = region.wave_share(origin);
            (share > 0.0).then_some(Node { index, share, position, velocity })
        };
        let nodes: Vec<_> = (0..mesh.cells()).into_par_iter().filter_map(node_in_region).collect();
        let mass_of = |node: &Node| node.share * particles.mass[node.index].wide();
        let mass: f64 = nodes.iter().map(mass_of).sum();
        let velocity = from_fn(|axis| nodes.iter().map(|node| mass_of(node) * node.velocity[axis]).sum::<f64>() / mass);
        let mut wave_mass: Vec<T> = bytemuck::zeroed_vec(mesh.cells());
        for &Node { index, share, .. } in &nodes {
            wave_mass[index] = particles.mass[index] * T::of(share);
            particles.mass[index] *= T::of(1.0 - share);
        }
        let lattice = first_lattice(&nodes, velocity, region, mesh, setup);

        let (envelope, phase) = wave.into_nodes::<T>();
        let arrays = [Values::of_complex(envelope), Values::of(phase)];
        let mut psi = lattice.psi::<T>(&Snapshot::new(mesh, a, &[Field::ENVELOPE, Field::CARRIER_PHASE], arrays));
        let flow = particles.velocity.each_ref().map(|component| lattice.real(component, mesh));
        psi.par_iter_mut().enumerate().for_each(|(cell, psi)| {
            let point = lattice.point(cell);
            let share = region.wave_share(from_fn(|axis| point[axis] - dtau_since_start * flow[axis][cell].wide()));
            let frame_phase: f64 = (0..3).map(|axis| velocity[axis] * (point[axis] - lattice.corner[axis])).sum();
            *psi = complex(widen(*psi) * Complex::from_polar(share.sqrt(), -frame_phase / hbar_over_m));
        });
        Self { particles, wave_mass, lattice, psi, velocity }
    }
}

/// A node of the mesh where some of the matter goes on as a wave.
struct Node {
    index: usize,
    share: f64,
    position: [f64; 3],
    velocity: [f64; 3],
}

/// A cube that holds the wave, with enough points for its flows relative to the frame's `velocity`.
fn first_lattice(nodes: &[Node], velocity: [f64; 3], region: &Region, mesh: Grid, setup: &SolverSetup) -> Lattice {
    let largest =
        |of: &dyn Fn(&Node) -> f64| nodes.iter().filter(|node| node.share > MIN_SHARE).map(of).fold(f64::MIN, f64::max);
    let bounds: [[f64; 2]; 3] =
        from_fn(|axis| [-largest(&|node| -node.position[axis]), largest(&|node| node.position[axis])]);
    let size = bounds.iter().map(|[low, high]| high - low).fold(0.0, f64::max) + 2.0 * mesh.spacing();
    let speed = (0..3).map(|axis| largest(&|node| (node.velocity[axis] - velocity[axis]).abs())).fold(0.0, f64::max);
    let wavenumber = speed / setup.cosmology.hbar_over_m() + TAPER_WAVENUMBERS / (TAPER_WIDTH * region.least_radius());
    let needed = quick_side((size * wavenumber / (0.75 * PI)) as usize);
    let side = if setup.settings.grow_grid { needed.min(setup.settings.grid) } else { setup.settings.grid };
    Lattice { corner: bounds.map(|[low, high]| 0.5 * (low + high - size)), grid: Grid::new(side, size) }
}
