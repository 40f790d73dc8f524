//! Moves a field between the mesh and a lattice of points, with the spline that particles use. The points are regular,
//! so that is done one axis at a time.

use std::array::from_fn;

use itertools::{iproduct, izip};
use rayon::prelude::*;

use super::mesh::Mesh;
use super::spline::{self, NODES};
use crate::field::{Grid, Lattice, Real};

/// The block of the mesh's nodes that a lattice touches. The block is not wrapped, so it may hold a node twice.
pub(crate) struct Footprint {
    lattice: Lattice,
    mesh: Grid,
    first_node: [i64; 3],
    /// For each axis and each point along it, its first node in the block, and the weights from there.
    stencils: [Vec<(usize, [f64; NODES])>; 3],
    /// The number of nodes along each axis of the block.
    shape: [usize; 3],
}

/// Values on the nodes of a [`Footprint`], indexed `[x, y, z]`.
pub(crate) type Block = Vec<f64>;

fn add_scaled<T: Real>(sum: &mut [T], term: &[T], scale: f64) {
    let scale = T::of(scale);
    izip!(sum, term).for_each(|(sum, &term)| *sum += scale * term);
}

impl Footprint {
    pub(crate) fn new(lattice: Lattice, mesh: Grid) -> Self {
        let in_cells =
            |axis: usize, point: usize| (lattice.corner[axis] + point as f64 * lattice.grid.spacing()) / mesh.spacing();
        let stencils: [Vec<_>; 3] = from_fn(|axis| {
            let stencil = |position: f64| {
                ((position.floor() - in_cells(axis, 0).floor()) as usize, spline::weights(position - position.floor()))
            };
            (0..lattice.grid.side).map(|point| stencil(in_cells(axis, point))).collect()
        });
        Self {
            lattice,
            mesh,
            first_node: from_fn(|axis| in_cells(axis, 0).floor() as i64 - 1),
            shape: from_fn(|axis| stencils[axis][lattice.grid.side - 1].0 + NODES),
            stencils,
        }
    }

    /// The mesh's node for each value of a block.
    fn nodes(&self) -> impl Iterator<Item = [i64; 3]> {
        let [xs, ys, zs] = from_fn(|axis| self.first_node[axis]..self.first_node[axis] + self.shape[axis] as i64);
        iproduct!(xs, ys, zs).map(Into::into)
    }

    /// The position of each value of a block.
    pub(crate) fn positions(&self) -> impl Iterator<Item = [f64; 3]> {
        self.nodes().map(|node| node.map(|node| node as f64 * self.mesh.spacing()))
    }

    pub(crate) fn read<T: Real>(&self, mesh: &Mesh<T>) -> Block {
        self.nodes().map(|node| mesh.at(node).wide()).collect()
    }

    pub(crate) fn add_to<T: Real>(&self, mesh: &mut Mesh<T>, block: &Block) {
        izip!(self.nodes(), block).for_each(|(node, &value)| mesh.add(node, T::of(value)));
    }

    /// The density on the mesh of a field whose density at the lattice's points is `unit`·`density`.
    pub(crate) fn deposit(&self, density: &[f32], unit: f64) -> Block {
        let side = self.lattice.grid.side;
        let [xs, ys, zs] = &self.stencils;
        let [_, height, width] = self.shape;
        let along_y_and_z = |plane: &[f32]| {
            let mut along_y = vec![0.0; height * side];
            for ((first, weights), row) in izip!(ys, plane.chunks_exact(side)) {
                izip!(along_y.chunks_exact_mut(side).skip(*first), weights)
                    .for_each(|(sum, &weight)| add_scaled(sum, row, weight));
            }
            let mut along_z = vec![0.0; height * width];
            for (sums, row) in izip!(along_z.chunks_exact_mut(width), along_y.chunks_exact(side)) {
                izip!(zs, row)
                    .for_each(|((first, weights), &value)| add_scaled(&mut sums[*first..], weights, value.into()));
            }
            along_z
        };
        let planes: Vec<_> = density.par_chunks_exact(side * side).map(along_y_and_z).collect();
        let scale = unit * (self.lattice.grid.spacing() / self.mesh.spacing()).powi(3);
        let mut block = vec![0.0; self.shape.iter().product()];
        for ((first, weights), plane) in izip!(xs, planes) {
            let sums = block.chunks_exact_mut(height * width).skip(*first);
            izip!(sums, weights).for_each(|(sum, weight)| add_scaled(sum, &plane, scale * weight));
        }
        block
    }

    /// Sets `plane` to the spline of `block`, at the lattice's points with this `x`.
    pub(crate) fn sample_plane<T: Real>(&self, block: &Block, x: usize, plane: &mut [T]) {
        let side = self.lattice.grid.side;
        let [xs, ys, zs] = &self.stencils;
        let [_, height, width] = self.shape;
        let mut along_x = vec![0.0; height * width];
        let planes = block.chunks_exact(height * width).skip(xs[x].0);
        izip!(planes, xs[x].1).for_each(|(plane, weight)| add_scaled(&mut along_x, plane, weight));
        let sample_row = |row: &[f64], (first, weights): &(usize, [f64; NODES])| {
            T::of(izip!(&row[*first..], weights).map(|(value, weight)| value * weight).sum())
        };
        let along_z: Vec<_> = iproduct!(along_x.chunks_exact(width), zs).map(|(row, z)| sample_row(row, z)).collect();
        for ((first, weights), row) in izip!(ys, plane.chunks_exact_mut(side)) {
            row.fill(T::zero());
            izip!(along_z.chunks_exact(side).skip(*first), weights)
                .for_each(|(line, &weight)| add_scaled(row, line, weight));
        }
    }

    /// The mean of the gradient of `potential`, weighted by `density`.
    pub(crate) fn mean_gradient(&self, potential: &Block, density: &Block) -> [f64; 3] {
        let strides = [self.shape[1] * self.shape[2], self.shape[2], 1];
        let mass: f64 = density.iter().sum();
        from_fn(|axis| {
            let stride = strides[axis];
            let has_neighbours =
                |index: &usize| (1..self.shape[axis] - 1).contains(&(index / stride % self.shape[axis]));
            let term = |index: usize| density[index] * (potential[index + stride] - potential[index - stride]);
            (0..density.len()).filter(has_neighbours).map(term).sum::<f64>() / (2.0 * self.mesh.spacing() * mass)
        })
    }
}
