//! The mesh that particles deposit their mass on, and take their forces from.

use std::array::from_fn;

use itertools::izip;
use rayon::prelude::*;

use super::spline::{self, NODES};
use crate::field::simd::{self, Level, dispatch};
use crate::field::{ColumnTransform, Fft3, Grid, Modes, Particles, PassTotals, Real};
use crate::solver::poisson::PoissonKernel;

/// A density or a potential. Each plane repeats its first rows and columns after its last, so that no particle's nodes
/// wrap along y or z.
pub(crate) struct Mesh<T> {
    pub grid: Grid,
    values: Vec<T>,
}

/// Turns the density on a mesh into its potential.
pub(crate) struct MeshPoisson<T> {
    grid: Grid,
    /// (3/2) Ωm H₀².
    coefficient: f64,
    fft: Fft3<T>,
    modes: Modes<T>,
}

/// For each particle of one row along one axis, its first node, and how far it lies past the second.
struct Placement<T> {
    first_nodes: Vec<u32>,
    fractions: Vec<T>,
}

impl<T: Real> Placement<T> {
    fn new(side: usize) -> Self {
        Self { first_nodes: vec![0; side], fractions: vec![T::zero(); side] }
    }

    /// Places the particles of the row with this index, along `axis`.
    #[inline(always)]
    fn fill(&mut self, particles: &Particles<T>, row: usize, axis: usize) {
        // Adding this to a whole number leaves it in the low bits, which vectorises as a cast does not.
        const TO_BITS: f64 = (1u64 << 52) as f64;
        let side = particles.grid.side;
        let cells_per_length = particles.grid.spacing().recip();
        let per_side = (side as f64).recip();
        let origin = particles.grid.node(row * side)[axis] as f64 - 1.0;
        let along_row = f64::from(axis == 2);
        let displacements = &particles.displacement[axis][row * side..][..side];
        for (z, displacement, first, fraction) in izip!(0..side as i32, displacements, &mut self.first_nodes, &mut self.fractions) {
            let position = origin + along_row * f64::from(z) + displacement.wide() * cells_per_length;
            let node = position.floor();
            let wrapped = node - side as f64 * ((node + 0.5) * per_side).floor();
            *first = ((wrapped + TO_BITS).to_bits() as u32).min(side as u32 - 1);
            *fraction = T::of(position - node);
        }
    }
}

#[inline(always)]
fn plus_scaled<T: Real>(sum: [T; NODES], term: [T; NODES], scale: T) -> [T; NODES] {
    from_fn(|i| sum[i] + term[i] * scale)
}

#[inline(always)]
fn dot<T: Real>(a: [T; NODES], b: [T; NODES]) -> T {
    (a[0] * b[0] + a[2] * b[2]) + (a[1] * b[1] + a[3] * b[3])
}

impl<T: Real> Mesh<T> {
    pub(crate) fn new(grid: Grid) -> Self {
        Self { grid, values: bytemuck::zeroed_vec(grid.side * (grid.side + NODES - 1).pow(2)) }
    }

    /// The length of a row with its repeated nodes, and the number of rows in a plane.
    fn padded_side(&self) -> usize {
        self.grid.side + NODES - 1
    }

    /// The value at a node, which may lie outside the box.
    pub(super) fn at(&self, node: [i64; 3]) -> T {
        self.values[self.index(node)]
    }

    pub(super) fn add(&mut self, node: [i64; 3], value: T) {
        let index = self.index(node);
        self.values[index] += value;
    }

    fn index(&self, node: [i64; 3]) -> usize {
        let [x, y, z] = node.map(|node| node.rem_euclid(self.grid.side as i64) as usize);
        (x * self.padded_side() + y) * self.padded_side() + z
    }

    pub(crate) fn clear(&mut self) {
        self.values.par_chunks_mut(1 << 16).for_each(|values| values.fill(T::zero()));
    }

    /// Copies the values, without the repeated nodes.
    pub(crate) fn to_nodes(&self) -> Vec<T> {
        let side = self.grid.side;
        let mut nodes = bytemuck::zeroed_vec(self.grid.cells());
        let planes = nodes.par_chunks_mut(side * side).zip(self.values.par_chunks(self.padded_side().pow(2)));
        planes.for_each(|(nodes, plane)| copy_without_padding(plane, nodes, side));
        nodes
    }

    /// Sets the mesh to the density of `particles`, which must have its grid.
    ///
    /// Each thread owns some planes, and goes through the particles that reach them in order. So each node's sum is the
    /// same for any number of threads.
    pub(crate) fn deposit(&mut self, particles: &Particles<T>) {
        let grid = self.grid;
        let side = grid.side;
        let padded = self.padded_side();
        let reaches: Vec<_> = particles.displacement[0].par_chunks(side).with_min_len(64).map(simd::range).collect();
        let slab_planes = side.div_ceil(2 * rayon::current_num_threads()).max(NODES);
        self.values.par_chunks_mut(slab_planes * padded * padded).enumerate().for_each(|(index, slab)| {
            slab.fill(T::zero());
            let first_plane = index * slab_planes;
            let mut placements = [(); 3].map(|()| Placement::new(side));
            for (row, reach) in reaches.iter().enumerate() {
                let [low, high] = reach.map(|reach| (row / side) as f64 + reach / grid.spacing());
                let past_slab_start = (high + NODES as f64 - first_plane as f64).rem_euclid(side as f64);
                if past_slab_start < (slab_planes + 2 * NODES) as f64 + high - low {
                    dispatch!(Level::new(), _simd => deposit_row(particles, row, &mut placements, slab, first_plane));
                }
            }
            slab.chunks_exact_mut(padded * padded).for_each(|plane| fold_padding(plane, side));
        });
    }

    /// u ← `keep`·u − `strength`·∇V, where the mesh holds V. The gradient is that of the spline, so the force conserves
    /// energy.
    pub(crate) fn kick(&self, particles: &mut Particles<T>, keep: f64, strength: f64) {
        let side = self.grid.side;
        let factors = [keep, -strength / self.grid.spacing()].map(T::of);
        let mut velocity = std::mem::take(&mut particles.velocity);
        let [x, y, z] = velocity.each_mut().map(|component| component.par_chunks_mut(side));
        let placements = || [(); 3].map(|()| Placement::new(side));
        (x, y, z).into_par_iter().enumerate().with_min_len(64).for_each_init(placements, |placements, (row, (x, y, z))| {
            dispatch!(Level::new(), _simd => self.kick_row(particles, row, placements, [&mut *x, &mut *y, &mut *z], factors));
        });
        particles.velocity = velocity;
    }

    #[inline(always)]
    fn kick_row(
        &self,
        particles: &Particles<T>,
        row: usize,
        placements: &mut [Placement<T>; 3],
        [ux, uy, uz]: [&mut [T]; 3],
        [keep, pull]: [T; 2],
    ) {
        let side = self.grid.side;
        let padded = self.padded_side();
        let [xs, ys, zs] = place_row(particles, row, placements);
        let zero = [T::zero(); NODES];
        for (index, ux, uy, uz) in izip!(0..side, ux, uy, uz) {
            let [fx, fy, fz] = [xs.fractions[index], ys.fractions[index], zs.fractions[index]];
            let (x_weights, x_slopes) = (spline::weights(fx), spline::slopes(fx));
            let (y_weights, y_slopes) = (spline::weights(fy), spline::slopes(fy));
            let in_plane = ys.first_nodes[index] as usize * padded + zs.first_nodes[index] as usize;
            // V and its slopes along x and y, on the particle's four nodes along z.
            let [mut value, mut x_slope, mut y_slope] = [zero; 3];
            for dx in 0..NODES {
                let nodes = &self.values[wrap(xs.first_nodes[index] as usize + dx, side) * padded * padded + in_plane..];
                let [mut plane_value, mut plane_slope] = [zero; 2];
                for dy in 0..NODES {
                    let line = *nodes[dy * padded..].first_chunk().expect("a plane is padded");
                    plane_value = plus_scaled(plane_value, line, y_weights[dy]);
                    plane_slope = plus_scaled(plane_slope, line, y_slopes[dy]);
                }
                value = plus_scaled(value, plane_value, x_weights[dx]);
                x_slope = plus_scaled(x_slope, plane_value, x_slopes[dx]);
                y_slope = plus_scaled(y_slope, plane_slope, x_weights[dx]);
            }
            let z_weights = spline::weights(fz);
            *ux = keep * *ux + pull * dot(x_slope, z_weights);
            *uy = keep * *uy + pull * dot(y_slope, z_weights);
            *uz = keep * *uz + pull * dot(value, spline::slopes(fz));
        }
    }
}

#[inline(always)]
fn wrap(node: usize, side: usize) -> usize {
    if node < side { node } else { node - side }
}

#[inline(always)]
fn place_row<'a, T: Real>(particles: &Particles<T>, row: usize, placements: &'a mut [Placement<T>; 3]) -> &'a [Placement<T>; 3] {
    for (axis, placement) in placements.iter_mut().enumerate() {
        placement.fill(particles, row, axis);
    }
    placements
}

/// Adds the particles of one row to a `slab` of planes, as far as they reach it.
#[inline(always)]
fn deposit_row<T: Real>(particles: &Particles<T>, row: usize, placements: &mut [Placement<T>; 3], slab: &mut [T], first_plane: usize) {
    let side = particles.grid.side;
    let padded = side + NODES - 1;
    let planes = slab.len() / (padded * padded);
    let [xs, ys, zs] = place_row(particles, row, placements);
    let masses = &particles.mass[row * side..][..side];
    // Neighbours share nodes, and a load that overlaps a recent store in part must wait for it. So they are not taken
    // in turn.
    for phase in 0..2 * NODES {
        for index in (phase..side).step_by(2 * NODES) {
            let x_weights = spline::weights(xs.fractions[index]);
            let y_weights = spline::weights(ys.fractions[index]);
            let masses_along_z = spline::weights(zs.fractions[index]).map(|weight| weight * masses[index]);
            let lines = y_weights.map(|weight| masses_along_z.map(|mass| mass * weight));
            let in_plane = ys.first_nodes[index] as usize * padded + zs.first_nodes[index] as usize;
            for (dx, x_weight) in x_weights.into_iter().enumerate() {
                let plane = wrap(xs.first_nodes[index] as usize + dx, side).wrapping_sub(first_plane);
                if plane < planes {
                    let nodes = &mut slab[plane * padded * padded + in_plane..];
                    for (dy, line) in lines.into_iter().enumerate() {
                        let sum = nodes[dy * padded..].first_chunk_mut().expect("a plane is padded");
                        *sum = plus_scaled(*sum, line, x_weight);
                    }
                }
            }
        }
    }
}

/// Adds what was deposited on a plane's repeated nodes to the nodes that they stand for.
fn fold_padding<T: Real>(plane: &mut [T], side: usize) {
    let padded = side + NODES - 1;
    let fold = |line: &mut [T], len: usize| {
        let (own, repeated) = line.split_at_mut(len);
        izip!(own, repeated).for_each(|(own, repeated)| *own += *repeated);
    };
    fold(plane, side * padded);
    plane.chunks_exact_mut(padded).take(side).for_each(|row| fold(row, side));
}

fn copy_without_padding<T: Real>(plane: &[T], nodes: &mut [T], side: usize) {
    let rows = izip!(nodes.chunks_exact_mut(side), plane.chunks_exact(side + NODES - 1));
    rows.for_each(|(nodes, row)| nodes.copy_from_slice(&row[..side]));
}

fn copy_with_padding<T: Real>(nodes: &[T], plane: &mut [T], side: usize) {
    for (row, nodes) in izip!(plane.chunks_exact_mut(side + NODES - 1), nodes.chunks_exact(side).cycle()) {
        row[..side].copy_from_slice(nodes);
        row[side..].copy_from_slice(&nodes[..NODES - 1]);
    }
}

/// What a solve for the potential measured.
pub(crate) struct MeshTotals {
    /// W = ⟨Vδ⟩/2.
    pub binding: f64,
    pub max_density: f64,
}

impl<T: Real> MeshPoisson<T> {
    pub(crate) fn new(grid: Grid, coefficient: f64) -> Self {
        Self { grid, coefficient, fft: Fft3::new(grid.side), modes: Modes::real(grid.side) }
    }

    /// Replaces a density by the values whose spline is its potential. With a `range`, that is only the
    /// [short-range part](PoissonKernel::filtered).
    pub(crate) fn solve(&mut self, mesh: &mut Mesh<T>, range: Option<f64>) -> MeshTotals {
        let grid = self.grid;
        let side = grid.side;
        let plane_len = mesh.padded_side().pow(2);
        let kernel = PoissonKernel::new(side, self.coefficient / grid.fundamental().powi(2));
        let kernel = kernel.filtered(grid, |k| spline::influence(k / side as f64), range);
        let planes = mesh.values.par_chunks(plane_len).zip(self.modes.planes_mut());
        let contrast = self.fft.planes(planes, |fft, real, (density, modes)| {
            copy_without_padding(density, real, side);
            real.iter_mut().for_each(|density| *density -= T::one());
            let max = simd::range(real)[1];
            fft.forward_real(real, modes);
            PassTotals::of_max(max)
        });
        let solved = self.fft.columns(&mut self.modes, ColumnTransform::RoundTrip, |first, lines| kernel.apply(first, lines));
        self.fft.planes(mesh.values.par_chunks_mut(plane_len).zip(self.modes.planes()), |fft, real, (potential, modes)| {
            fft.inverse_real(modes, real);
            copy_with_padding(real, potential, side);
        });
        MeshTotals { binding: solved.sums[0], max_density: 1.0 + contrast.max }
    }
}
