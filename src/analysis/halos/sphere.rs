//! Sums over the nodes of a sphere in the periodic box. Lengths are in cells.

use std::array::from_fn;
use std::f64::consts::PI;

use crate::field::Grid;

const PROFILE_SHELLS_PER_DECADE: f64 = 12.0;
/// What an edge of one cell adds to the squared radius, as the second moments of a uniform sphere show it.
const EDGE_VARIANCE: f64 = 7.0 / 12.0;

#[derive(Clone, Copy)]
pub(super) struct Sphere {
    pub grid: Grid,
    /// The cell at its centre.
    pub centre: usize,
    pub radius: f64,
}

impl Sphere {
    /// The first sphere about `centre` whose mean density has fallen to `threshold`, if that fits in the box.
    pub(super) fn with_mean_density(density: &[f32], grid: Grid, centre: usize, threshold: f64) -> Option<Self> {
        let largest = (grid.side / 2 - 1) as f64;
        let mut reach = 3f64.min(largest);
        loop {
            // The number of nodes, and their mass above the threshold, at each squared distance.
            let mut shells = vec![[0.0; 2]; (reach * reach) as usize + 1];
            Self { grid, centre, radius: reach }.for_each_node(|cell, [x, y, z]| {
                let shell = &mut shells[(x * x + y * y + z * z) as usize];
                *shell = [shell[0] + 1.0, shell[1] + f64::from(density[cell]) - threshold];
            });
            let [mut volume, mut excess] = [0.0; 2];
            for [nodes, shell_excess] in shells {
                if excess + shell_excess < 0.0 {
                    volume += nodes * excess / -shell_excess;
                    return Some(Self { grid, centre, radius: (0.75 * volume / PI).cbrt() });
                }
                volume += nodes;
                excess += shell_excess;
            }
            if reach == largest {
                return None;
            }
            reach = (1.6 * reach).min(largest);
        }
    }

    pub(super) fn volume(&self) -> f64 {
        4.0 / 3.0 * PI * self.radius.powi(3)
    }

    /// Calls `visit` with each cell, and its offset from the centre.
    pub(super) fn for_each_node(&self, mut visit: impl FnMut(usize, [i64; 3])) {
        let side = self.grid.side as i64;
        let reach = self.radius as i64;
        let [xs, ys, zs]: [Vec<_>; 3] = self.grid.node(self.centre).map(|centre| {
            (-reach..=reach).map(|offset| (offset, (centre as i64 + offset).rem_euclid(side) as usize)).collect()
        });
        for (&(dx, x), &(dy, y)) in itertools::iproduct!(&xs, &ys) {
            let square_left = self.radius * self.radius - (dx * dx + dy * dy) as f64;
            if square_left >= 0.0 {
                let outside = (reach - square_left.sqrt() as i64) as usize;
                zs[outside..zs.len() - outside]
                    .iter()
                    .for_each(|&(dz, z)| visit(self.grid.cell([x, y, z]), [dx, dy, dz]));
            }
        }
    }

    /// The mass-weighted mean of the squared distance from the peak along the axis where that is largest, over the
    /// squared radius. The sphere's edge is one cell wide, so that a small one does not depend on where the nodes fall.
    pub(super) fn elongation(&self, density: &[f32]) -> f64 {
        let peak = self.peak_offset(density);
        let mut mass = 0.0;
        let mut moments = [[0.0; 3]; 3];
        Self { radius: self.radius + 1.5, ..*self }.for_each_node(|cell, node| {
            let offset: [f64; 3] = from_fn(|axis| node[axis] as f64 - peak[axis]);
            let distance = offset.iter().map(|x| x * x).sum::<f64>().sqrt();
            let weight = f64::from(density[cell]) * (self.radius + 0.5 - distance).clamp(0.0, 1.0);
            mass += weight;
            moments = from_fn(|i| from_fn(|j| moments[i][j] + weight * offset[i] * offset[j]));
        });
        largest_eigenvalue(moments) / (mass * (self.radius * self.radius + EDGE_VARIANCE))
    }

    /// The position of the peak relative to the central node, from a parabola along each axis.
    pub(super) fn peak_offset(&self, density: &[f32]) -> [f64; 3] {
        from_fn(|axis| {
            let [before, at, after] = [self.grid.side - 1, 0, 1].map(|step| {
                let mut node = self.grid.node(self.centre);
                node[axis] = (node[axis] + step) % self.grid.side;
                f64::from(density[self.grid.cell(node)])
            });
            0.5 * (after - before) / (2.0 * at - before - after).max(f64::MIN_POSITIVE)
        })
    }

    /// The mean distance, in the box's units, and the mean density of the nodes in shells about the point at `offset`
    /// from the central node. The first shell holds the nodes within one cell, and the rest are even in log r.
    pub(super) fn profile(&self, density: &[f32], offset: [f64; 3]) -> Vec<(f64, f64)> {
        let count = (PROFILE_SHELLS_PER_DECADE * self.radius.log10()).ceil() as usize;
        let edges: Vec<_> = (0..=count).map(|edge| self.radius.powf(edge as f64 / count as f64)).collect();
        let mut shells = vec![[0.0; 3]; edges.len()];
        Self { radius: self.radius + 1.0, ..*self }.for_each_node(|cell, node| {
            let distance = (0..3).map(|axis| (node[axis] as f64 - offset[axis]).powi(2)).sum::<f64>().sqrt();
            if let Some(shell) = shells.get_mut(edges.partition_point(|&edge| edge <= distance)) {
                *shell = [shell[0] + 1.0, shell[1] + distance, shell[2] + f64::from(density[cell])];
            }
        });
        let means = |[nodes, distance, density]: [f64; 3]| (distance / nodes * self.grid.spacing(), density / nodes);
        shells.into_iter().filter(|shell| shell[0] > 0.0).map(means).collect()
    }
}

/// The largest eigenvalue of a symmetric matrix, by the trigonometric solution of its cubic (Smith 1961).
fn largest_eigenvalue([[xx, xy, xz], [_, yy, yz], [_, _, zz]]: [[f64; 3]; 3]) -> f64 {
    let mean = (xx + yy + zz) / 3.0;
    let [xx, yy, zz] = [xx, yy, zz].map(|diagonal| diagonal - mean);
    let spread = ((xx * xx + yy * yy + zz * zz + 2.0 * (xy * xy + xz * xz + yz * yz)) / 6.0).sqrt();
    let determinant = xx * yy * zz + 2.0 * xy * xz * yz - xx * yz * yz - yy * xz * xz - zz * xy * xy;
    let cosine = 0.5 * determinant / spread.powi(3).max(f64::MIN_POSITIVE);
    mean + 2.0 * spread * (cosine.clamp(-1.0, 1.0).acos() / 3.0).cos()
}
