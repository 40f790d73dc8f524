//! Turns a snapshot into a training sample, by a crop, a symmetry and downsampling.

mod downsample;
mod symmetry;

use rand::Rng;

use crate::field::Snapshot;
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
