//! The mesh that particles deposit their mass on, and take their forces from.

use itertools::izip;
use rayon::prelude::*;

use super::spline::{self, NODES, VectorSpline};
use crate::field::simd::{self, *};
use crate::field::{ColumnTransform, Fft3, Grid, Modes, Particles, PassTotals, Real};
use crate::solver::MAX_GRID;
use crate::solver::poisson::PoissonKernel;

/// A deposit takes the particles of a row in blocks of this many, and those of a block with this stride.
const BLOCK: usize = 64;
const STRIDE: usize = 4;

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
        for (z, displacement, first, fraction) in
            izip!(0..side as i32, displacements, &mut self.first_nodes, &mut self.fractions)
        {
            let position = origin + along_row * f64::from(z) + displacement.wide() * cells_per_length;
            let node = position.floor();
            let wrapped = node - side as f64 * ((node + 0.5) * per_side).floor();
            *first = ((wrapped + TO_BITS).to_bits() as u32).min(side as u32 - 1);
            *fraction = T::of(position - node);
        }
    }
}

impl<T: Real> Mesh<T> {
    pub(crate) fn new(grid: Grid) -> Self {
        Self { grid, values: bytemuck::zeroed_vec(grid.side * padded_side(grid.side).pow(2)) }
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
        (x * padded_side(self.grid.side) + y) * padded_side(self.grid.side) + z
    }

    pub(crate) fn clear(&mut self) {
        self.values.par_chunks_mut(1 << 16).for_each(|values| values.fill(T::zero()));
    }

    /// Copies the values, without the repeated nodes.
    pub(crate) fn to_nodes(&self) -> Vec<T> {
        let mut nodes = bytemuck::zeroed_vec(self.grid.cells());
        self.update_nodes(&mut nodes, |node, value| *node = value);
        nodes
    }

    /// Calls `update` with each of `nodes` and the mesh's value there.
    pub(super) fn update_nodes(&self, nodes: &mut [T], update: impl Fn(&mut T, T) + Sync) {
        let side = self.grid.side;
        let padded = padded_side(side);
        nodes.par_chunks_mut(side * side).zip(self.values.par_chunks(padded * padded)).for_each(|(nodes, plane)| {
            for (nodes, row) in izip!(nodes.chunks_exact_mut(side), plane.chunks_exact(padded)) {
                izip!(nodes, row).for_each(|(node, &value)| update(node, value));
            }
        });
    }

    /// Sets the mesh to the density of `particles`, which must have its grid.
    pub(crate) fn deposit(&mut self, particles: &Particles<T>) {
        self.deposit_weights(particles, &particles.mass);
    }

    /// Deposits one of the `weights` for each particle.
    ///
    /// Each thread owns some planes, and goes through the particles that reach them in order. So each node's sum is the
    /// same for any number of threads.
    pub(super) fn deposit_weights(&mut self, particles: &Particles<T>, weights: &[T]) {
        let grid = self.grid;
        let side = grid.side;
        let padded = padded_side(self.grid.side);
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
                    dispatch!(Level::new(), simd => {
                        deposit_row(simd, particles, weights, row, &mut placements, slab, first_plane)
                    });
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
        let rows = (x, y, z).into_par_iter().enumerate().with_min_len(64);
        rows.for_each_init(placements, |placements, (row, (x, y, z))| {
            let velocities = [x, y, z];
            dispatch!(Level::new(), simd => self.kick_row(simd, particles, row, placements, velocities, factors));
        });
        particles.velocity = velocity;
    }

    #[inline(always)]
    fn kick_row<S: Simd>(
        &self,
        simd: S,
        particles: &Particles<T>,
        row: usize,
        placements: &mut [Placement<T>; 3],
        [ux, uy, uz]: [&mut [T]; 3],
        [keep, pull]: [T; 2],
    ) {
        let side = self.grid.side;
        let padded = padded_side(self.grid.side);
        let [xs, ys, zs] = place_row(particles, row, placements);
        let spline = VectorSpline::<T, S>::new(simd);
        let zero = T::Four::splat(simd, T::zero());
        for (index, ux, uy, uz) in izip!(0..side, ux, uy, uz) {
            let [fx, fy, fz] = [xs.fractions[index], ys.fractions[index], zs.fractions[index]];
            let [x_weights, x_slopes] = [spline.weights(fx), spline.slopes(fx)];
            let [y_weights, y_slopes] = [spline.weights(fy), spline.slopes(fy)];
            let in_plane = ys.first_nodes[index] as usize * padded + zs.first_nodes[index] as usize;
            // V and its slopes along x and y, on the particle's four nodes along z.
            let [mut value, mut x_slope, mut y_slope] = [zero; 3];
            for dx in 0..NODES {
                let first = wrap(xs.first_nodes[index] as usize + dx, side) * padded * padded + in_plane;
                let nodes = &self.values[first..][..(NODES - 1) * padded + NODES];
                let [mut plane_value, mut plane_slope] = [zero; 2];
                for dy in 0..NODES {
                    let line = T::Four::from_slice(simd, &nodes[dy * padded..][..NODES]);
                    plane_value = line.mul_add(y_weights[dy], plane_value);
                    plane_slope = line.mul_add(y_slopes[dy], plane_slope);
                }
                value = plane_value.mul_add(x_weights[dx], value);
                x_slope = plane_value.mul_add(x_slopes[dx], x_slope);
                y_slope = plane_slope.mul_add(x_weights[dx], y_slope);
            }
            let z_weights = spline.weights(fz);
            *ux = keep * *ux + pull * (x_slope * z_weights).reduce_sum();
            *uy = keep * *uy + pull * (y_slope * z_weights).reduce_sum();
            *uz = keep * *uz + pull * (value * spline.slopes(fz)).reduce_sum();
        }
    }
}

/// The length of a row with its repeated nodes, and the number of rows in a plane.
#[inline(always)]
fn padded_side(side: usize) -> usize {
    // A bounded side lets the compiler drop the checks of indices within a particle's nodes.
    side.min(MAX_GRID) + NODES - 1
}

#[inline(always)]
fn wrap(node: usize, side: usize) -> usize {
    if node < side { node } else { node - side }
}

#[inline(always)]
fn place_row<'a, T: Real>(
    particles: &Particles<T>,
    row: usize,
    placements: &'a mut [Placement<T>; 3],
) -> &'a [Placement<T>; 3] {
    for (axis, placement) in placements.iter_mut().enumerate() {
        placement.fill(particles, row, axis);
    }
    placements
}

/// Adds the particles of one row to a `slab` of planes, as far as they reach it.
#[inline(always)]
fn deposit_row<T: Real, S: Simd>(
    simd: S,
    particles: &Particles<T>,
    weights: &[T],
    row: usize,
    placements: &mut [Placement<T>; 3],
    slab: &mut [T],
    first_plane: usize,
) {
    let side = particles.grid.side;
    let padded = padded_side(side);
    let planes = slab.len() / (padded * padded);
    let [xs, ys, zs] = place_row(particles, row, placements);
    let masses = &weights[row * side..][..side];
    let spline = VectorSpline::<T, S>::new(simd);
    // Neighbours share nodes, and a load that overlaps a recent store in part must wait for it. So they are not taken
    // in turn, but by strides within blocks that stay in the cache.
    for (first, phase) in itertools::iproduct!((0..side).step_by(BLOCK), 0..STRIDE) {
        for index in (first + phase..side.min(first + BLOCK)).step_by(STRIDE) {
            let x_weights = spline.weights(xs.fractions[index]);
            let y_weights = spline.weights(ys.fractions[index]);
            let along_z = spline.weights(zs.fractions[index]) * masses[index];
            let lines =
                [along_z * y_weights[0], along_z * y_weights[1], along_z * y_weights[2], along_z * y_weights[3]];
            let in_plane = ys.first_nodes[index] as usize * padded + zs.first_nodes[index] as usize;
            for dx in 0..NODES {
                let plane = wrap(xs.first_nodes[index] as usize + dx, side).wrapping_sub(first_plane);
                if plane < planes {
                    let nodes = &mut slab[plane * padded * padded + in_plane..][..(NODES - 1) * padded + NODES];
                    for dy in 0..NODES {
                        let sum = &mut nodes[dy * padded..][..NODES];
                        lines[dy].mul_add(x_weights[dx], T::Four::from_slice(simd, sum)).store_slice(sum);
                    }
                }
            }
        }
    }
}

/// Adds what was deposited on a plane's repeated nodes to the nodes that they stand for.
fn fold_padding<T: Real>(plane: &mut [T], side: usize) {
    let padded = padded_side(side);
    let fold = |line: &mut [T], len: usize| {
        let (own, repeated) = line.split_at_mut(len);
        izip!(own, repeated).for_each(|(own, repeated)| *own += *repeated);
    };
    fold(plane, side * padded);
    plane.chunks_exact_mut(padded).take(side).for_each(|row| fold(row, side));
}

fn copy_without_padding<T: Real>(plane: &[T], nodes: &mut [T], side: usize) {
    let rows = izip!(nodes.chunks_exact_mut(side), plane.chunks_exact(padded_side(side)));
    rows.for_each(|(nodes, row)| nodes.copy_from_slice(&row[..side]));
}

fn copy_with_padding<T: Real>(nodes: &[T], plane: &mut [T], side: usize) {
    for (row, nodes) in izip!(plane.chunks_exact_mut(padded_side(side)), nodes.chunks_exact(side).cycle()) {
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
        let plane_len = padded_side(side).pow(2);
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
        let solved =
            self.fft.columns(&mut self.modes, ColumnTransform::RoundTrip, |first, lines| kernel.apply(first, lines));
        self.fft.planes(
            mesh.values.par_chunks_mut(plane_len).zip(self.modes.planes()),
            |fft, real, (potential, modes)| {
                fft.inverse_real(modes, real);
                copy_with_padding(real, potential, side);
            },
        );
        MeshTotals { binding: solved.sums[0], max_density: 1.0 + contrast.max }
    }
}
