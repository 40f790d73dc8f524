//! Runs one thread's share of a pass, which is a group of tiles and a range of the target's channels.

use std::cell::RefCell;
use std::ops::Range;

use super::cube::Cube;
use super::line::{LANES, Line, prefetch};
use super::product::{Product, Strided};
use super::scheme::Tiling;
use super::tiles::{Target, positions};
use super::{Pass, tiles};
use crate::field::simd::*;

/// The most tiles that are multiplied together. More would reuse the weights better, but push the
/// tiles out of the cache.
const MAX_BLOCK_TILES: usize = 48;
/// The number of lines of the weights that are transformed together.
const WEIGHT_LINES_AT_ONCE: usize = 16;

thread_local! {
    /// The thread's scratch memory. It is kept between jobs, so that its pages are mapped and mostly in cache.
    static SCRATCH: RefCell<Vec<Line>> = const { RefCell::new(Vec::new()) };
}

pub(crate) struct Job<'a> {
    pub pass: &'a Pass<'a>,
    pub tiles: Range<usize>,
    pub channels: Range<usize>,
}

/// A table of items, each of the same number of lines. The stride is odd, or the items would share cache sets.
struct Rows<'a> {
    lines: &'a mut [Line],
    stride: usize,
}

impl<'a> Rows<'a> {
    /// Cuts one table from `scratch` for each `(items, lines per item)` in `sizes`, and grows `scratch` if it is too
    /// small.
    fn allocate<const N: usize>(scratch: &'a mut Vec<Line>, sizes: [(usize, usize); N]) -> [Self; N] {
        let total = sizes.iter().map(|(items, len)| items * (len | 1)).sum();
        if scratch.len() < total {
            *scratch = bytemuck::zeroed_vec(total);
        }
        let mut unused = &mut scratch[..];
        sizes.map(|(items, len)| Self {
            lines: unused.split_off_mut(..items * (len | 1)).expect("the total has room"),
            stride: len | 1,
        })
    }

    #[inline(always)]
    fn item(&mut self, index: usize) -> &mut [Line] {
        &mut self.lines[index * self.stride..]
    }
}

/// The transformed operands. Tiles are `[tile, point, line]`.
struct Operands<'a> {
    windows: Rows<'a>,
    /// The products. In a backward pass, it first holds the tiles of the layer's input.
    outputs: Rows<'a>,
    /// `[point, line of the job's channels, source channel]`.
    weights: Rows<'a>,
    /// `[point, job's channel, line of source channels]`.
    gradient: Rows<'a>,
}

impl Job<'_> {
    /// Writes the job's share of `target`, and returns its part of the gradient of the weights,
    /// `[taps, job's channels, source channels]`.
    pub(crate) fn run<T: Tiling>(&self, target: &Target) -> Vec<f32> {
        SCRATCH.with_borrow_mut(|scratch| {
            let points = T::SCHEME.points().pow(3);
            let (depth, depth_lines, lines) = self.sizes();
            let block = self.tiles.len().div_ceil(self.tiles.len().div_ceil(MAX_BLOCK_TILES)).next_multiple_of(6);
            let [windows, outputs, weights, gradient] = Rows::allocate(
                scratch,
                [
                    (block, points * depth_lines),
                    (block, points * lines),
                    (points * usize::from(self.pass.wants_target), lines * depth),
                    (points * usize::from(self.pass.layer_input.is_some()), self.channels.len() * depth_lines),
                ],
            );
            let operands = Operands { windows, outputs, weights, gradient };
            dispatch!(self.pass.level, simd => self.run_with::<T, _>(simd, operands, block, target))
        })
    }

    /// Returns the number of source channels, which is the depth of the matrix product, the number of lines that they
    /// fill, and the number of lines that this job's channels fill.
    #[inline(always)]
    fn sizes(&self) -> (usize, usize, usize) {
        let depth = self.pass.source_shape[4];
        (depth, depth.div_ceil(LANES), self.channels.len().div_ceil(LANES))
    }

    #[inline(always)]
    fn run_with<T: Tiling, S: Simd>(&self, simd: S, mut operands: Operands, block: usize, target: &Target) -> Vec<f32> {
        let pass = self.pass;
        let shape = self.pass.target_shape;
        if pass.wants_target {
            self.transform_weights::<T, S>(simd, &mut operands.weights);
        }
        for first in self.tiles.clone().step_by(block) {
            let tiles = first..self.tiles.end.min(first + block);
            for (slot, tile) in positions::<T>(shape, tiles.clone()).enumerate() {
                tiles::gather_window::<T, S>(simd, pass, tile, operands.windows.item(slot));
                if let Some(input) = pass.layer_input {
                    let lines = operands.outputs.item(slot);
                    tiles::gather_outputs::<T, S>(simd, (input, shape), tile, self.channels.clone(), lines);
                }
            }
            self.multiply(simd, &mut operands, T::SCHEME.points().pow(3), tiles.len(), first > self.tiles.start);
            for (slot, tile) in positions::<T>(shape, tiles).enumerate().filter(|_| pass.wants_target) {
                let lines = operands.outputs.item(slot);
                // SAFETY: no two jobs have both a tile and a channel in common.
                unsafe { tiles::scatter::<T, S>(simd, pass, tile, self.channels.clone(), lines, target) };
            }
        }
        match pass.layer_input {
            Some(_) => self.collect_gradient::<T, S>(simd, &mut operands.gradient),
            None => Vec::new(),
        }
    }

    /// Does the matrix products of a block with this number of `tiles`. The code is the same for every scheme, so it is
    /// not inlined.
    #[inline(never)]
    fn multiply<S: Simd>(&self, simd: S, operands: &mut Operands, points: usize, tiles: usize, accumulates: bool) {
        simd.vectorize(
            #[inline(always)]
            || {
                for point in 0..points {
                    self.multiply_at(simd, operands, point, tiles, accumulates);
                }
            },
        )
    }

    #[inline(always)]
    fn multiply_at<S: Simd>(&self, simd: S, operands: &mut Operands, point: usize, tiles: usize, accumulates: bool) {
        let Operands { windows, outputs, weights, gradient } = operands;
        let (depth, depth_lines, lines) = self.sizes();
        let at_window = &windows.lines[point * depth_lines..];
        let at_output = &mut outputs.lines[point * lines..];
        // The next point's operands are scattered, so they are prefetched while this point's are multiplied.
        let next_tiles =
            [(at_window.as_ptr(), windows.stride, depth_lines), (at_output.as_ptr(), outputs.stride, lines)];
        let mut fetched = 0;
        let mut prefetcher = |rows: &Rows| {
            let next = rows.lines.as_ptr().wrapping_add((point + 1) * rows.stride);
            let len = rows.stride;
            let mut tile = std::mem::replace(&mut fetched, tiles);
            let mut line = 0;
            #[inline(always)]
            move |done: usize, total: usize| {
                while tile * total < (done + 1) * tiles {
                    next_tiles.iter().for_each(|&(start, stride, len)| prefetch(start, tile * stride + len, len));
                    tile += 1;
                }
                while line * total < (done + 1) * len {
                    prefetch(next, line, 4);
                    line += 4;
                }
            }
        };
        if self.pass.layer_input.is_some() {
            let prefetch_next = prefetcher(gradient);
            Product {
                left: Strided { values: bytemuck::cast_slice(at_output), strides: [1, outputs.stride * LANES] },
                right: Strided { values: at_window, strides: [windows.stride, 1] },
                out: Strided { values: gradient.item(point), strides: [depth_lines, 1] },
                rows: self.channels.len(),
                depth: tiles,
                lines: depth_lines,
                accumulates,
            }
            .run(simd, prefetch_next);
        }
        if self.pass.wants_target {
            let prefetch_next = prefetcher(weights);
            Product {
                left: Strided { values: bytemuck::cast_slice(at_window), strides: [windows.stride * LANES, 1] },
                right: Strided { values: weights.item(point), strides: [1, depth] },
                out: Strided { values: at_output, strides: [outputs.stride, 1] },
                rows: tiles,
                depth,
                lines,
                accumulates: false,
            }
            .run(simd, prefetch_next);
        }
    }

    /// Applies G to the weights that lead to this job's channels.
    #[inline(always)]
    fn transform_weights<T: Tiling, S: Simd>(&self, simd: S, rows: &mut Rows) {
        let Pass { weights, is_backward, .. } = *self.pass;
        let (depth, _, lines) = self.sizes();
        let taps = T::SCHEME.taps.columns;
        let channels = self.pass.target_shape[4];
        let stride = rows.stride;
        for (line, first) in itertools::iproduct!(0..lines, (0..depth).step_by(WEIGHT_LINES_AT_ONCE)) {
            let first_channel = self.channels.start + line * LANES;
            let len = WEIGHT_LINES_AT_ONCE.min(depth - first);
            let lanes = LANES.min(channels - first_channel);
            Cube { lines: &mut rows.lines[line * depth + first..], side: T::SCHEME.points(), stride, len }.expand(
                simd,
                &T::SCHEME.taps,
                #[inline(always)]
                |x, y, row| {
                    for z in 0..taps {
                        let matrix = &weights[((x * taps + y) * taps + z) * depth * channels..][..depth * channels];
                        let lines = &mut row[z * stride..][..len];
                        if is_backward {
                            lines.fill(Line::ZERO);
                            for lane in 0..lanes {
                                let values = &matrix[(first_channel + lane) * depth + first..][..len];
                                lines.iter_mut().zip(values).for_each(|(line, value)| line.0[lane] = *value);
                            }
                        } else {
                            for (k, line) in lines.iter_mut().enumerate() {
                                *line =
                                    Line::read(simd, &matrix[(first + k) * channels + first_channel..][..lanes]).into();
                            }
                        }
                    }
                },
            );
        }
    }

    /// Applies Gᵀ to the sums over tiles, which gives this job's part of the gradient of the weights.
    #[inline(always)]
    fn collect_gradient<T: Tiling, S: Simd>(&self, simd: S, rows: &mut Rows) -> Vec<f32> {
        let taps = T::SCHEME.taps.columns;
        let (depth, len, _) = self.sizes();
        let stride = rows.stride;
        let job_channels = self.channels.len();
        let channels_at_once = WEIGHT_LINES_AT_ONCE.div_ceil(len);
        let mut gradient = vec![0.0; taps.pow(3) * job_channels * depth];
        for first in (0..job_channels).step_by(channels_at_once) {
            let count = channels_at_once.min(job_channels - first);
            Cube { lines: &mut rows.lines[first * len..], side: T::SCHEME.points(), stride, len: count * len }.reduce(
                simd,
                const { &T::SCHEME.taps.transposed() },
                #[inline(always)]
                |x, y, row| {
                    for (z, channel) in itertools::iproduct!(0..taps, 0..count) {
                        let sums: &[f32] = bytemuck::cast_slice(&row[z * stride + channel * len..][..len]);
                        let at = (((x * taps + y) * taps + z) * job_channels + first + channel) * depth;
                        gradient[at..][..depth].copy_from_slice(&sums[..depth]);
                    }
                },
            );
        }
        gradient
    }
}
