//! Reads tiles from a volume and transforms them, and transforms the products back and writes them.

use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::ops::Range;

use fearless_simd::f32x16;

use super::cube::Cube;
use super::line::{LANES, Line, prefetch};
use super::scheme::{MAX_POINTS, Matrix, Tiling};
use super::{Padding, Pass, Shape};
use crate::field::simd::*;

/// The output of a pass, which its jobs fill together.
pub(crate) struct Target<'a> {
    start: *mut f32,
    len: usize,
    borrow: PhantomData<&'a mut [MaybeUninit<f32>]>,
}

// SAFETY: the target is only written, and only through `write`, whose callers write disjoint ranges.
unsafe impl Sync for Target<'_> {}

impl<'a> Target<'a> {
    pub(crate) fn new(values: &'a mut [MaybeUninit<f32>]) -> Self {
        Self { start: values.as_mut_ptr().cast(), len: values.len(), borrow: PhantomData }
    }

    /// # Safety
    /// No other thread may write these positions.
    #[inline(always)]
    unsafe fn write(&self, at: usize, values: &[f32]) {
        assert!(at + values.len() <= self.len);
        // SAFETY: the range was just checked, and is the caller's alone.
        unsafe { self.start.add(at).copy_from_nonoverlapping(values.as_ptr(), values.len()) }
    }
}

/// Where the nodes of a tile lie in a volume: an offset along each axis, or `None` outside it.
struct Footprint([[Option<usize>; MAX_POINTS]; 3]);

impl Footprint {
    #[inline(always)]
    fn new(shape: Shape, tile: [usize; 4], side: usize, advance: usize, margin: usize, padding: Padding) -> Self {
        let [_, x, y, z, channels] = shape;
        let strides = [y * z * channels, z * channels, channels];
        let mut offsets = [[None; MAX_POINTS]; 3];
        for (axis, offsets) in offsets.iter_mut().enumerate() {
            let volume_side = shape[axis + 1];
            let sample = if axis == 0 { tile[0] * x * strides[0] } else { 0 };
            for (i, offset) in offsets[..side].iter_mut().enumerate() {
                let node = (tile[axis + 1] * advance + i).wrapping_sub(margin);
                *offset = match padding {
                    _ if node < volume_side => Some(sample + node * strides[axis]),
                    Padding::Periodic => Some(sample + node.wrapping_add(volume_side) % volume_side * strides[axis]),
                    Padding::Zeros => None,
                };
            }
        }
        Self(offsets)
    }

    /// The footprint of the nodes that a tile writes.
    #[inline(always)]
    fn of_outputs<T: Tiling>(shape: Shape, tile: [usize; 4]) -> Self {
        let side = T::SCHEME.outputs.columns;
        Self::new(shape, tile, side, side, 0, Padding::Zeros)
    }

    #[inline(always)]
    fn at(&self, x: usize, y: usize, z: usize) -> Option<usize> {
        Some(self.0[0][x]? + self.0[1][y]? + self.0[2][z]?)
    }
}

/// Yields `[sample, x, y, z]` for each index in `tiles`: the sample in the batch, and the tile's position in that
/// sample.
#[inline(always)]
pub(crate) fn positions<T: Tiling>(shape: Shape, tiles: Range<usize>) -> impl Iterator<Item = [usize; 4]> {
    let [x, y, z] = [1, 2, 3].map(|axis| shape[axis].div_ceil(T::SCHEME.outputs.columns));
    tiles.map(move |tile| [tile / z / y / x, tile / z / y % x, tile / z % y, tile % z])
}

#[inline(always)]
fn cube<T: Tiling>(lines: &mut [Line], channels: usize) -> Cube<'_> {
    let len = channels.div_ceil(LANES);
    Cube { lines, side: T::SCHEME.points(), stride: len, len }
}

/// Reads some `channels` of the nodes in a footprint, and transforms them by `matrix` into `cube`. Meanwhile it
/// prefetches the values `prefetch_offset` further on, which the next tile reads.
#[inline(always)]
fn gather<S: Simd>(
    simd: S,
    matrix: &Matrix,
    values: &[f32],
    (footprint, prefetch_offset): (Footprint, usize),
    channels: Range<usize>,
    mut cube: Cube,
) {
    let len = cube.len;
    cube.expand(
        simd,
        matrix,
        #[inline(always)]
        |x, y, row| {
            for z in 0..matrix.columns {
                let lines = &mut row[z * len..][..len];
                let Some(at) = footprint.at(x, y, z) else {
                    lines.fill(Line::ZERO);
                    continue;
                };
                prefetch(values.as_ptr(), at + prefetch_offset + channels.start, len);
                let values = &values[at..][channels.clone()];
                for (i, line) in lines.iter_mut().enumerate() {
                    *line = Line::read(simd, &values[i * LANES..]).into();
                }
            }
        },
    );
}

/// Applies Bᵀ to the window of the source that a tile reads, and puts the result in `lines`.
#[inline(always)]
pub(crate) fn gather_window<T: Tiling, S: Simd>(simd: S, pass: &Pass, tile: [usize; 4], lines: &mut [Line]) {
    let scheme = &T::SCHEME;
    let channels = pass.source_shape[4];
    let footprint =
        Footprint::new(pass.source_shape, tile, scheme.window.columns, scheme.advance, scheme.margin, pass.padding);
    let prefetch_offset = scheme.advance * channels;
    gather(simd, &scheme.window, pass.source, (footprint, prefetch_offset), 0..channels, cube::<T>(lines, channels));
}

/// Applies the matrix A to a tile of `values`, which have the target's shape, and puts the result in `lines`.
#[inline(always)]
pub(crate) fn gather_outputs<T: Tiling, S: Simd>(
    simd: S,
    (values, shape): (&[f32], Shape),
    tile: [usize; 4],
    channels: Range<usize>,
    lines: &mut [Line],
) {
    let footprint = (Footprint::of_outputs::<T>(shape, tile), T::SCHEME.outputs.columns * shape[4]);
    gather(simd, &T::SCHEME.outputs, values, footprint, channels.clone(), cube::<T>(lines, channels.len()));
}

/// Applies Aᵀ to a tile's products, then the bias, the skip and the activation, and writes the result to `target`.
///
/// # Safety
/// No other thread may scatter these channels of this tile.
#[inline(always)]
pub(crate) unsafe fn scatter<T: Tiling, S: Simd>(
    simd: S,
    pass: &Pass,
    tile: [usize; 4],
    channels: Range<usize>,
    lines: &mut [Line],
    target: &Target,
) {
    let footprint = Footprint::of_outputs::<T>(pass.target_shape, tile);
    let mut cube = cube::<T>(lines, channels.len());
    let side = T::SCHEME.outputs.columns;
    let len = cube.len;
    let negative_slope = f32x16::splat(simd, pass.negative_slope);
    let prefetch_offset = side * pass.target_shape[4] + channels.start;
    cube.reduce(
        simd,
        const { &T::SCHEME.outputs.transposed() },
        #[inline(always)]
        |x, y, row| {
            for z in 0..side {
                let Some(at) = footprint.at(x, y, z) else { continue };
                prefetch(target.start, at + prefetch_offset, len);
                if let Some(skip) = pass.skip {
                    prefetch(skip.as_ptr(), at + prefetch_offset, len);
                }
                for (i, line) in row[z * len..][..len].iter().enumerate() {
                    let first = channels.start + i * LANES;
                    let mut sum = line.load(simd);
                    if let Some(bias) = pass.bias {
                        sum += Line::read(simd, &bias[first..]);
                    }
                    if let Some(skip) = pass.skip {
                        sum += Line::read(simd, &skip[at + first..]);
                    }
                    // Unlike a maximum, this keeps a NaN, which is how divergence shows.
                    let Line(values) = sum.simd_gt(0.0).select(sum, sum * negative_slope).into();
                    // SAFETY: tiles do not overlap, and the caller has these channels of this one.
                    unsafe {
                        match channels.end - first {
                            LANES.. => target.write(at + first, &values),
                            remaining => target.write(at + first, &values[..remaining]),
                        }
                    }
                }
            }
        },
    );
}
