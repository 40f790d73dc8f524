//! Keeps a patch fitted to its wave, by dropping or adding layers of nodes. A patch that shrinks with a collapsing
//! region can have finer cells on the same grid.
//!
//! The outskirts of a region hardly collapse. So a patch whose grid can no longer resolve its halo *sheds* them: it
//! shrinks about the halo, and the mass that it leaves out goes to the particles.

use std::array::from_fn;
use std::f64::consts::FRAC_PI_2;
use std::ops::Range;

use itertools::izip;
use rayon::prelude::*;

use crate::field::{Complex, Grid, Real, complex, sum_cells, widen};

/// A smaller patch leaves out no more than this share of the mass at each face.
const DROPPED_SHARE: f64 = 2e-5;
/// The rim is this share of the side at each face. A refitted wave falls smoothly to zero across it.
const RIM_WIDTH: f64 = 0.03;
/// A patch is moved or enlarged once this share of the mass is within twice the rim's width of one face.
const NEAR_RIM_SHARE: f64 = 3e-4;
/// The wave has reached the rim once this share of its mass is in it.
const MAX_RIM_SHARE: f64 = 3e-3;
/// A patch shrinks only if its side then falls to this share or less.
const SHRINK_TO: f64 = 0.92;
/// Shedding leaves this share of the side.
const SHED_TO: f64 = 0.8;
/// Shedding tapers the wave over this share of the new side, at each face.
const SHED_TAPER: f64 = 0.2;

/// The smallest side from `side` up whose transforms are quick.
pub(super) fn quick_side(side: usize) -> usize {
    let step = if side <= 128 { 8 } else { 16 };
    (side.max(1).next_multiple_of(step)..)
        .step_by(step)
        .find(|&side| Grid::is_valid_side(side))
        .expect("a power of two follows")
}

/// For each axis, the share of a patch's mass in each layer of nodes.
pub(super) struct Layers([Vec<f64>; 3]);

/// A new patch, in the nodes of the old one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Refit {
    pub corner: [i64; 3],
    pub side: usize,
    /// The number of layers over which ψ falls to zero, wherever either patch ends.
    taper_layers: f64,
    old_side: usize,
}

impl Layers {
    pub(super) fn of(density: &[f32], side: usize) -> Self {
        let sums_of_plane = |plane: &[f32]| {
            let mut by_z = vec![0.0; side];
            plane
                .chunks_exact(side)
                .for_each(|row| izip!(&mut by_z, row).for_each(|(sum, &value)| *sum += f64::from(value)));
            [plane.chunks_exact(side).map(|row| row.iter().sum::<f32>().into()).collect(), by_z]
        };
        let planes: Vec<[Vec<f64>; 2]> = density.par_chunks_exact(side * side).map(sums_of_plane).collect();
        let by_x: Vec<f64> = planes.iter().map(|plane| plane[1].iter().sum()).collect();
        let [by_y, by_z] =
            [0, 1].map(|axis| (0..side).map(|layer| planes.iter().map(|plane| plane[axis][layer]).sum()).collect());
        let mass: f64 = by_x.iter().sum();
        Self([by_x, by_y, by_z].map(|layers: Vec<f64>| layers.iter().map(|layer| layer / mass).collect()))
    }

    fn side(&self) -> usize {
        self.0[0].len()
    }

    /// Whether the wave has reached the rim. Mass in the rim's edges counts more than once.
    pub(super) fn is_at_rim(&self) -> bool {
        let width = rim_layers(self.side());
        let in_rim = self.0.iter().flat_map(|layers| layers[..width].iter().chain(&layers[layers.len() - width..]));
        in_rim.sum::<f64>() > MAX_RIM_SHARE
    }

    pub(super) fn is_near_rim(&self) -> bool {
        self.empty_layers(NEAR_RIM_SHARE).as_flattened().iter().any(|&layers| layers < 2 * rim_layers(self.side()))
    }

    /// For each axis, how many layers at each end hold less than this `share` of the mass.
    fn empty_layers(&self, share: f64) -> [[usize; 2]; 3] {
        let count = |layers: &mut dyn Iterator<Item = &f64>| {
            let mut sum = 0.0;
            let is_empty = |layer: &&f64| {
                sum += **layer;
                sum < share
            };
            layers.take_while(is_empty).count()
        };
        self.0.each_ref().map(|layers| [count(&mut layers.iter()), count(&mut layers.iter().rev())])
    }

    /// A patch of at most `max_side` that fits the wave better, if there is one.
    pub(super) fn better_patch(&self, max_side: usize) -> Option<Refit> {
        let old = self.side();
        // The patch that is centred on the occupied layers, and leaves this share of its side free at each face.
        let around = |empty: [[usize; 2]; 3], margin: f64| {
            let occupied = empty.iter().map(|[before, after]| old - before - after).fold(0, usize::max);
            let side = quick_side((occupied as f64 / (1.0 - 2.0 * margin)).ceil() as usize).min(max_side);
            let corner = empty.map(|[before, after]| (old as i64 + before as i64 - after as i64 - side as i64) / 2);
            Refit { corner, side, taper_layers: rim_layers(side.min(old)) as f64, old_side: old }
        };
        let near_rim = self.empty_layers(NEAR_RIM_SHARE);
        if self.is_near_rim() {
            let larger = around(near_rim, 3.0 * RIM_WIDTH);
            let is_moved = larger.corner.iter().any(|corner| corner.unsigned_abs() as usize >= rim_layers(old));
            return (larger.side > old || (larger.side == old && is_moved)).then_some(larger);
        }
        let smaller = around(self.empty_layers(DROPPED_SHARE), RIM_WIDTH);
        (smaller.side as f64 <= SHRINK_TO * old as f64 && smaller.side >= around(near_rim, 2.5 * RIM_WIDTH).side)
            .then_some(smaller)
    }
}

fn rim_layers(side: usize) -> usize {
    (RIM_WIDTH * side as f64).ceil() as usize
}

impl Refit {
    /// The side that shedding leaves of a patch of the side `old`, unless that is too small to keep `whole` layers
    /// whole.
    pub(super) fn side_after_shedding(old: usize, whole: f64) -> Option<usize> {
        let least = whole / (1.0 - 2.0 * SHED_TAPER);
        Some(quick_side((SHED_TO * old as f64).max(least) as usize)).filter(|&side| side < old)
    }

    /// The patch of this `side` that sheds the wave far from `centre`, which is in the nodes of the old one.
    pub(super) fn shedding(centre: [f64; 3], side: usize, old_side: usize) -> Self {
        let corner = centre.map(|centre| centre.round() as i64 - side as i64 / 2);
        Self { corner, side, taper_layers: SHED_TAPER * side as f64, old_side }
    }

    /// The old nodes that both patches have along `axis`.
    fn overlap(&self, axis: usize) -> Range<i64> {
        self.corner[axis].max(0)..(self.corner[axis] + self.side as i64).min(self.old_side as i64)
    }

    /// The factor of ψ at a `position` along one axis, in the nodes of the old patch.
    pub(super) fn taper(&self, axis: usize, position: f64) -> f64 {
        let Range { start, end } = self.overlap(axis);
        let depth = (position - start as f64).min((end - 1) as f64 - position) + 0.5;
        (FRAC_PI_2 * (depth / self.taper_layers).clamp(0.0, 1.0)).sin().powi(2)
    }

    /// Copies `psi` to the new patch.
    pub(super) fn apply<T: Real>(&self, psi: &[Complex<T>]) -> Vec<Complex<T>> {
        let &Self { side, old_side, corner, .. } = self;
        // For each node that both patches have along an axis: its new index, its old one, and its taper.
        let [xs, ys, zs]: [Vec<_>; 3] = from_fn(|axis| {
            let node =
                |node: i64| ((node - corner[axis]) as usize, node as usize, T::of(self.taper(axis, node as f64)));
            self.overlap(axis).map(node).collect()
        });
        let mut refitted = bytemuck::zeroed_vec(side.pow(3));
        refitted.par_chunks_exact_mut(side * side).skip(xs[0].0).zip(&xs).for_each(|(plane, x)| {
            for (y, z) in itertools::iproduct!(&ys, &zs) {
                plane[y.0 * side + z.0] = psi[(x.1 * old_side + y.1) * old_side + z.1] * (x.2 * y.2 * z.2);
            }
        });
        refitted
    }
}

/// Takes the mean flow out of `psi`, and returns the wave vector that it had.
pub(super) fn remove_mean_flow<T: Real>(psi: &mut [Complex<T>], grid: Grid) -> [f64; 3] {
    let side = grid.side;
    let phase_steps = [side * side, side, 1].map(|stride| {
        // The wave is zero at the rim, where the next cell is no neighbour.
        let product = |cell: usize| psi.get(cell + stride).map_or(Complex::ZERO, |next| widen(psi[cell].conj() * next));
        let [re, im] = sum_cells(grid, |cell| [product(cell).re, product(cell).im]);
        im.atan2(re)
    });
    let [xs, ys, zs]: [Vec<Complex<T>>; 3] =
        phase_steps.map(|step| (0..side).map(|node| complex(Complex::cis(-step * node as f64))).collect());
    psi.par_chunks_exact_mut(side * side).zip(xs).for_each(|(plane, x)| {
        for (row, y) in izip!(plane.chunks_exact_mut(side), &ys) {
            izip!(row, &zs).for_each(|(psi, z)| *psi *= x * y * z);
        }
    });
    phase_steps.map(|step| step / grid.spacing())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::field::squared_moduli;

    /// A Gaussian ψ of this `width` in cells.
    fn blob(side: usize, centre: [f64; 3], width: f64) -> Vec<Complex<f32>> {
        let grid = Grid::new(side, 1.0);
        let square = |cell| (0..3).map(|axis| (grid.node(cell)[axis] as f64 - centre[axis]).powi(2)).sum::<f64>();
        (0..grid.cells()).map(|cell| ((-0.5 * square(cell) / (width * width)).exp() as f32).into()).collect()
    }

    fn layers(psi: &[Complex<f32>], side: usize) -> Layers {
        Layers::of(&squared_moduli(psi), side)
    }

    #[test]
    fn a_patch_shrinks_or_grows_about_its_wave_and_then_stays() {
        for (centre, width, is_smaller) in [([20.0, 40.0, 30.0], 3.0, true), ([32.0, 30.0, 32.0], 11.5, false)] {
            let psi = blob(64, centre, width);
            let refit = layers(&psi, 64).better_patch(128).unwrap();
            assert_eq!(refit.side < 64, is_smaller, "{refit:?}");
            let refitted = refit.apply(&psi);
            let expected = blob(refit.side, from_fn(|axis| centre[axis] - refit.corner[axis] as f64), width);
            let lost: f32 = izip!(&refitted, &expected).map(|(a, b)| (a - b).norm_sqr()).sum();
            assert!(lost < 1e-3 * squared_moduli(&expected).iter().sum::<f32>());
            assert_eq!(layers(&refitted, refit.side).better_patch(128), None);
        }
    }

    #[test]
    fn a_wave_that_fills_the_largest_patch_is_at_its_rim() {
        let layers = layers(&blob(64, [32.0; 3], 18.0), 64);
        assert!(layers.better_patch(64).is_none() && layers.is_at_rim());
    }
}
