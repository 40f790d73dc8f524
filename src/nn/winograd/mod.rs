//! Convolutions on the CPU, by Winograd's algorithm on all three axes.
//!
//! A 3×3×3 convolution takes 216 products for each tile of 4³ outputs, where the direct sum takes
//! 1728. A [`Pass`] is cut into jobs, by groups of tiles and ranges of output channels. Each job
//! transforms its own weights, and then takes its tiles a block at a time:
//!
//! ```text
//! gather windows ─▶ Bᵀ ─▶ a matrix product at each point ─▶ Aᵀ ─▶ bias, skip, activation
//! ```
//!
//! The backward pass is the transposed convolution of the output's gradient. The same transformed
//! windows, multiplied by the transformed input, also give the gradient of the weights.

mod cube;
mod job;
mod line;
mod product;
mod scheme;
mod tiles;

use itertools::{Itertools, iproduct};
use rayon::prelude::*;

use crate::field::simd::Level;
use job::Job;
use line::LANES;
use scheme::{Taps, Tiling};
use tiles::Target;

/// `[batch, x, y, z, channels]`.
pub(crate) type Shape = [usize; 5];

/// The size and stride of a convolution. Every kernel but `Point` pads its input by one node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Kernel {
    /// 1×1×1.
    Point,
    /// 3×3×3.
    Same,
    /// 3×3×3 with stride 2.
    Halve,
    /// 4×4×4 with stride 2, transposed.
    Double,
}

impl Kernel {
    /// The number of taps (kernel positions) along one axis.
    pub(crate) fn side(self) -> usize {
        match self {
            Self::Point => 1,
            Self::Same | Self::Halve => 3,
            Self::Double => 4,
        }
    }

    /// The shape of the output, for an input of the given shape and this number of output `channels`.
    pub(crate) fn output(self, [batch, x, y, z, _]: Shape, channels: usize) -> Shape {
        let [x, y, z] = [x, y, z].map(|side| match self {
            Self::Point | Self::Same => side,
            Self::Halve => side.div_ceil(2),
            Self::Double => 2 * side,
        });
        [batch, x, y, z, channels]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Padding {
    Zeros,
    Periodic,
}

/// One forward or backward pass of a convolution: `target = leaky(convolution(source) + bias + skip)`.
#[derive(Clone, Copy)]
pub(crate) struct Pass<'a> {
    pub level: Level,
    pub kernel: Kernel,
    pub padding: Padding,
    /// Whether this is the transpose of the layer's convolution.
    pub is_backward: bool,
    pub source: &'a [f32],
    pub source_shape: Shape,
    pub target_shape: Shape,
    /// `[taps, the layer's inputs, the layer's outputs]`.
    pub weights: &'a [f32],
    pub bias: Option<&'a [f32]>,
    pub skip: Option<&'a [f32]>,
    /// The activation's slope below zero.
    pub negative_slope: f32,
    /// Whether to compute the target. A backward pass may be run for the gradient of the weights alone.
    pub wants_target: bool,
    /// The layer's input, if a backward pass is to give the gradient of the weights too.
    pub layer_input: Option<&'a [f32]>,
}

impl Pass<'_> {
    /// Returns the target and the gradient of the weights. Each is empty unless it was asked for.
    pub(crate) fn run(&self) -> (Vec<f32>, Vec<f32>) {
        match (self.kernel, self.is_backward) {
            (Kernel::Point, _) => self.tiled::<Taps<1, 1, false>>(),
            (Kernel::Same, false) => self.tiled::<Taps<3, 1, false>>(),
            (Kernel::Same, true) => self.tiled::<Taps<3, 1, true>>(),
            (Kernel::Halve, false) => self.tiled::<Taps<3, 2, false>>(),
            (Kernel::Halve, true) => self.tiled::<Taps<3, 2, true>>(),
            (Kernel::Double, false) => self.tiled::<Taps<4, 2, true>>(),
            (Kernel::Double, true) => self.tiled::<Taps<4, 2, false>>(),
        }
    }

    fn tiled<T: Tiling>(&self) -> (Vec<f32>, Vec<f32>) {
        let [batch, x, y, z, channels] = self.target_shape;
        let tiles = batch * [x, y, z].map(|side| side.div_ceil(T::SCHEME.outputs.columns)).iter().product::<usize>();
        let (groups, job_channels) = self.partition(tiles, T::SCHEME.points().pow(3));
        let jobs = iproduct!((0..channels).step_by(job_channels), 0..groups).map(|(first, group)| Job {
            pass: self,
            tiles: tiles * group / groups..tiles * (group + 1) / groups,
            channels: first..channels.min(first + job_channels),
        });
        let len = if self.wants_target { self.target_shape.iter().product() } else { 0 };
        let mut values = Vec::with_capacity(len);
        let target = Target::new(&mut values.spare_capacity_mut()[..len]);
        let run = |job: Job| job.run::<T>(&target);
        let parts: Vec<_> = jobs.collect_vec().into_par_iter().with_max_len(1).map(run).collect();
        // SAFETY: the jobs' tiles and channels cover the target, and each job has written all of its share.
        unsafe { values.set_len(len) };
        (
            values,
            if self.layer_input.is_some() {
                self.sum_weight_gradients(&parts, groups, job_channels)
            } else {
                Vec::new()
            },
        )
    }

    /// Returns the number of groups of tiles, and the number of channels in each job. The groups fix the order in which
    /// the gradient of the weights is summed, so the thread count must not change them.
    fn partition(&self, tiles: usize, points: usize) -> (usize, usize) {
        const WEIGHT_BYTES: usize = 4 << 20;
        let lines = self.target_shape[4].div_ceil(LANES);
        // Narrow jobs keep their weights in cache, but each transforms the windows anew.
        let lines_in_cache = WEIGHT_BYTES / (points * self.source_shape[4] * size_of::<line::Line>());
        let lines_per_job = lines_in_cache.max((tiles / 32).clamp(1, 4)).min(lines);
        let channel_ranges = lines.div_ceil(lines_per_job);
        let work = tiles * points / 216;
        let groups = (1 << ((work / 4).max(4).ilog2() / 2)).min(64usize).div_ceil(channel_ranges).min(tiles);
        let channel_ranges = channel_ranges.max(rayon::current_num_threads() / groups);
        (groups, lines.div_ceil(channel_ranges) * LANES)
    }

    /// Adds up the jobs' parts of the gradient of the weights. Each part is `[taps, job's channels, source channels]`.
    fn sum_weight_gradients(&self, parts: &[Vec<f32>], groups: usize, job_channels: usize) -> Vec<f32> {
        let taps = self.kernel.side().pow(3);
        let source_channels = self.source_shape[4];
        let mut gradient = vec![0.0; self.weights.len()];
        gradient.par_chunks_mut(self.weights.len() / taps).enumerate().for_each(|(tap, matrix)| {
            for (rows, parts) in matrix.chunks_mut(job_channels * source_channels).zip(parts.chunks(groups)) {
                for part in parts {
                    let part = &part[tap * rows.len()..];
                    rows.iter_mut().zip(part).for_each(|(sum, term)| *sum += term);
                }
            }
        });
        gradient
    }
}
