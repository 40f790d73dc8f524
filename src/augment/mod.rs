//! Turns a snapshot into a training sample, by a crop, a symmetry and downsampling.

mod downsample;
mod symmetry;

use rand::Rng;

use crate::field::{Array, Grid, Snapshot, Values};
pub use downsample::DownsampleMethod;
pub(crate) use downsample::Downsampling;
use symmetry::Symmetry;

/// The crop and the symmetry of one sample.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Augmentation {
    /// The sub-cube to read from the store. The methods below take a snapshot of only that part.
    pub crop: Option<Crop>,
    symmetry: Symmetry,
}

/// A sub-cube of the periodic box, which may wrap around its faces.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Crop {
    pub corner: [usize; 3],
    pub side: usize,
}

impl Crop {
    /// The sub-cube of this `side` that starts `before` nodes before `node`, in a box of `box_side` nodes.
    pub(crate) fn around(node: [usize; 3], before: usize, side: usize, box_side: usize) -> Self {
        Self { corner: node.map(|node| (node + box_side - before % box_side) % box_side), side }
    }

    /// Copies the sub-cube from the values of a box of `box_side` nodes.
    pub(crate) fn of_values(self, values: &[f32], box_side: usize) -> Vec<f32> {
        let offsets = [0, 1, 2].map(|axis| {
            let stride = box_side.pow(2 - axis as u32);
            (self.corner[axis]..).take(self.side).map(|node| node % box_side * stride).collect()
        });
        symmetry::gather(values, &offsets, |value| value)
    }

    /// Copies the sub-cube from a snapshot of real arrays in single precision.
    pub(crate) fn of(self, whole: &Snapshot) -> Snapshot {
        let cut = |Array { spec, values }: &Array| Array {
            spec,
            values: Values::F32(self.of_values(values.as_slice(), whole.grid.side)),
        };
        Snapshot {
            grid: Grid::new(self.side, self.side as f64 * whole.grid.spacing()),
            time: whole.time,
            arrays: whole.arrays.iter().map(cut).collect(),
        }
    }
}

impl Augmentation {
    /// Changes nothing, except that a crop takes the sub-cube at the origin.
    pub(crate) fn none(crop_side: Option<usize>) -> Self {
        Self::new(Symmetry::IDENTITY, crop_side)
    }

    /// Draws a random augmentation for snapshots of this `side`. Without symmetries, a crop still lies at a random
    /// place.
    pub(crate) fn draw(random: &mut impl Rng, side: usize, uses_symmetries: bool, crop_side: Option<usize>) -> Self {
        let symmetry = Symmetry::draw(random, side);
        match (uses_symmetries, crop_side) {
            (true, _) => Self::new(symmetry, crop_side),
            (false, Some(_)) => Self::new(symmetry.only_shift(), crop_side),
            (false, None) => Self::none(None),
        }
    }

    fn new(symmetry: Symmetry, crop_side: Option<usize>) -> Self {
        let Some(side) = crop_side else { return Self { crop: None, symmetry } };
        let (corner, symmetry) = symmetry.split(side);
        Self { crop: Some(Crop { corner, side }), symmetry }
    }

    /// Augments `snapshot`, and keeps evenly spaced nodes on a grid of this `side`.
    pub(crate) fn apply(&self, snapshot: &Snapshot, side: usize) -> Snapshot {
        self.symmetry.apply(snapshot, side)
    }

    /// Turns and mirrors a `cube` that was cut from a box, about its centre.
    pub(crate) fn turn(&self, cube: &Snapshot) -> Snapshot {
        self.symmetry.split(cube.grid.side).1.apply(cube, cube.grid.side)
    }

    /// Augments `snapshot` and then downsamples it. In that order, the symmetry's shift also moves the coarse grid
    /// against the field.
    pub(crate) fn apply_and_downsample(&self, snapshot: &Snapshot, downsampling: Downsampling) -> Snapshot {
        match downsampling.method {
            DownsampleMethod::Sample => self.apply(snapshot, downsampling.coarse),
            _ => downsampling.apply(&self.apply(snapshot, downsampling.fine)),
        }
    }
}

/// Keeps evenly spaced nodes of `snapshot`, on a grid of this `side`.
pub(crate) fn subsample(snapshot: &Snapshot, side: usize) -> Snapshot {
    Symmetry::IDENTITY.apply(snapshot, side)
}
