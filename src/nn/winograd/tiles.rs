//! Between a volume in memory and its transformed tiles.

use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::ops::Range;

use fearless_simd::f32x16;

use super::cube::Cube;
use super::line::{LANES, Line, prefetch};
use super::scheme::{MOST, Matrix, Tiling};
use super::{Padding, Pass, Shape};
use crate::field::simd::*;

/// The output of a pass, which its jobs fill together.
pub(crate) struct Target<'a> {
    start: *mut f32,
    len: usize,
    borrow: PhantomData<&'a mut [MaybeUninit<f32>]>,
}

// SAFETY: it is only written, and only through `write`, whose callers keep apart.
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
struct Footprint([[Option<usize>; MOST]; 3]);

impl Footprint {
    #[inline(always)]
    fn new(shape: Shape, tile: [usize; 4], side: usize, advance: usize, margin: usize, padding: Padding) -> Self {
        let [_, x, y, z, channels] = shape;
        let steps = [y * z * channels, z * channels, channels];
        let mut offsets = [[None; MOST]; 3];
        for (axis, offsets) in offsets.iter_mut().enumerate() {
            let n = shape[axis + 1];
            let sample = if axis == 0 { tile[0] * x * steps[0] } else { 0 };
            for (i, offset) in offsets[..side].iter_mut().enumerate() {
                let node = (tile[axis + 1] * advance + i).wrapping_sub(margin);
                *offset = match padding {
                    _ if node < n => Some(sample + node * steps[axis]),
                    Padding::Periodic => Some(sample + node.wrapping_add(n) % n * steps[axis]),
                    Padding::Zeros => None,
                };
            }
        }
        Self(offsets)
    }

    /// Of the nodes that a tile writes.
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

/// The sample, and the position among its tiles, of each of `tiles`.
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

/// Transforms some `channels` of the nodes in a footprint. Those `ahead` values on, which the next
/// tile reads, are asked for meanwhile.
#[inline(always)]
fn gather<S: Simd>(
    simd: S,
    matrix: &Matrix,
    values: &[f32],
    (footprint, ahead): (Footprint, usize),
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
                prefetch(values.as_ptr(), at + ahead + channels.start, len);
                let values = &values[at..][channels.clone()];
                for (i, line) in lines.iter_mut().enumerate() {
                    *line = Line::read(simd, &values[i * LANES..]).into();
                }
            }
        },
    );
}

/// Bᵀ of the window of the source that a tile reads.
#[inline(always)]
pub(crate) fn window<T: Tiling, S: Simd>(simd: S, pass: &Pass, tile: [usize; 4], lines: &mut [Line]) {
    let scheme = &T::SCHEME;
    let channels = pass.source_shape[4];
    let footprint =
        Footprint::new(pass.source_shape, tile, scheme.window.columns, scheme.advance, scheme.margin, pass.padding);
    let ahead = scheme.advance * channels;
    gather(simd, &scheme.window, pass.source, (footprint, ahead), 0..channels, cube::<T>(lines, channels));
}

/// A of a tile of `values`, which have the target's shape.
#[inline(always)]
pub(crate) fn outputs<T: Tiling, S: Simd>(
    simd: S,
    (values, shape): (&[f32], Shape),
    tile: [usize; 4],
    channels: Range<usize>,
    lines: &mut [Line],
) {
    let footprint = (Footprint::of_outputs::<T>(shape, tile), T::SCHEME.outputs.columns * shape[4]);
    gather(simd, &T::SCHEME.outputs, values, footprint, channels.clone(), cube::<T>(lines, channels.len()));
}

/// Transforms a tile's products back, finishes them, and writes them.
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
    let slope = f32x16::splat(simd, pass.slope);
    let ahead = side * pass.target_shape[4] + channels.start;
    cube.reduce(
        simd,
        const { &T::SCHEME.outputs.transposed() },
        #[inline(always)]
        |x, y, row| {
            for z in 0..side {
                let Some(at) = footprint.at(x, y, z) else { continue };
                prefetch(target.start, at + ahead, len);
                if let Some(skip) = pass.skip {
                    prefetch(skip.as_ptr(), at + ahead, len);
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
                    let Line(values) = sum.simd_gt(0.0).select(sum, sum * slope).into();
                    // SAFETY: tiles do not overlap, and the caller has these channels of this one.
                    unsafe {
                        match channels.end - first {
                            LANES.. => target.write(at + first, &values),
                            rest => target.write(at + first, &values[..rest]),
                        }
                    }
                }
            }
        },
    );
}
