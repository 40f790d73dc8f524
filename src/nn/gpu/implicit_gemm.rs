//! The kernels of a convolution, as matrix products whose columns are gathered from a volume while they are multiplied.
//!
//! Volumes are `[batch, x, y, z, quads]`, and a tile's rows are the target's channels. Each kernel loads the next
//! step's fragments before it multiplies this step's, which hides the latency of memory. A load outside the volume
//! gives zero. A load past the last channel or node is clamped, and then either meets a zero or goes into a sum that is
//! not stored.

use cubecl::prelude::*;
use cubecl::std::FastDivmod;

use super::tile::{Fragment, Quad, TILE_QUADS, Tile, WARPS, fragment_quad, group, member, warp};
use crate::nn::{Arithmetic, Kernel, Padding};

/// The nodes along y and along z that a warp computes. The warps of a block lie along x.
pub(super) const WARP_SIDE: usize = 8;

/// The compile-time parameters of the kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Gather {
    pub kernel: Kernel,
    pub padding: Padding,
    /// Whether the target is the input of the strided convolution, and the source its output.
    pub is_transposed: bool,
    pub source_quads: usize,
    pub target_quads: usize,
    pub arithmetic: Arithmetic,
}

impl Gather {
    fn stride(self) -> usize {
        if matches!(self.kernel, Kernel::Halve | Kernel::Double) { 2 } else { 1 }
    }

    fn pad(self) -> usize {
        usize::from(self.kernel != Kernel::Point)
    }

    /// The target's nodes along an axis fall into this number of phases, each of which meets its own taps.
    pub(super) fn phases(self) -> usize {
        if self.is_transposed { self.stride() } else { 1 }
    }

    /// The largest number of taps along an axis that one phase meets.
    fn taps(self) -> usize {
        self.kernel.side().div_ceil(self.phases())
    }
}

#[derive(CubeType, CubeLaunch)]
pub(super) struct Sides {
    pub x: usize,
    pub y: usize,
    pub z: usize,
}

/// The position in the source, along one axis, that the `node` of a `phase` reads with its tap number `tap`. It is
/// `side` or more in the padding of zeros.
#[cube]
fn source_position(node: usize, phase: usize, tap: usize, side: usize, #[comptime] gather: Gather) -> usize {
    let stride = comptime![gather.stride()];
    let plus_one = if comptime![gather.is_transposed] {
        node + (phase + comptime![gather.pad()]) / stride + 1 - tap
    } else {
        node * stride + tap + comptime![1 - gather.pad()]
    };
    if comptime![gather.padding == Padding::Periodic] {
        select(plus_one == 0, side, select(plus_one == side + 1, 1, plus_one)) - 1
    } else {
        // The subtraction wraps around below zero.
        plus_one - 1
    }
}

/// Loads the fragment's quads at one `depth`, from the tile number `tile` of a row of `quads` that begins at `start`.
#[cube]
fn load_fragment(
    fragment: &mut Fragment,
    #[comptime] depth: usize,
    values: &[Quad],
    start: usize,
    tile: usize,
    #[comptime] quads: usize,
) {
    #[unroll]
    for half in 0..2usize {
        let quad = tile * TILE_QUADS + fragment_quad(group(), half);
        let clamped = if comptime![quads.is_multiple_of(TILE_QUADS)] { quad } else { min(quad, quads - 1) };
        fragment[comptime![2 * depth + half]] = values[start + clamped];
    }
}

#[cube]
fn copy(fragment: &Fragment) -> Fragment {
    let mut copy = Fragment::new(4usize);
    #[unroll]
    for index in 0..4usize {
        copy[index] = fragment[index];
    }
    copy
}

/// The nodes of the target for which a thread loads the source: [`WARP_SIDE`] along y, all in one phase.
#[derive(CubeType)]
struct Nodes {
    sample: usize,
    first: Sides,
    phase: Sides,
    /// The number of the tile of output channels.
    tile: usize,
}

/// What a step of [`convolve()`] multiplies: sixteen input channels, at one tap.
#[derive(CubeType)]
struct Step {
    /// The tap's number among those that the phase meets.
    tap: Sides,
    /// The tap's position in the weights.
    weights_tap: usize,
    /// This thread's quad of the input channels.
    quad: usize,
    /// Whether the tap and the quad exist.
    exists: bool,
}

#[cube]
fn step_of(index: usize, nodes: &Nodes, #[comptime] gather: Gather) -> Step {
    let chunks = comptime![gather.source_quads.div_ceil(4)];
    let taps = comptime![gather.taps()];
    let phases = comptime![gather.phases()];
    let side = comptime![gather.kernel.side()];
    let number = index / chunks;
    let tap = Sides { x: number / (taps * taps) % taps, y: number / taps % taps, z: number % taps };
    let x = (nodes.phase.x + comptime![gather.pad()]) % phases + phases * tap.x;
    let y = (nodes.phase.y + comptime![gather.pad()]) % phases + phases * tap.y;
    let z = (nodes.phase.z + comptime![gather.pad()]) % phases + phases * tap.z;
    let quad = 4 * (index % chunks) + member();
    let exists = max(x, max(y, z)) < side && quad < comptime![gather.source_quads];
    Step { tap, weights_tap: select(exists, (x * side + y) * side + z, 0), quad: select(exists, quad, 0), exists }
}

#[cube]
fn load_nodes(
    quads: &mut Array<Quad>,
    source: &[Quad],
    sides: &Sides,
    nodes: &Nodes,
    step: &Step,
    #[comptime] gather: Gather,
) {
    let x = source_position(nodes.first.x, nodes.phase.x, step.tap.x, sides.x, gather);
    let z = source_position(nodes.first.z, nodes.phase.z, step.tap.z, sides.z, gather);
    let start = ((nodes.sample * sides.x + x) * sides.y * sides.z + z) * comptime![gather.source_quads] + step.quad;
    let y_end = select(step.exists && x < sides.x && z < sides.z, sides.y, 0);
    #[unroll]
    for column in 0..WARP_SIDE {
        let y = source_position(nodes.first.y + column, nodes.phase.y, step.tap.y, sides.y, gather);
        quads[column] = Quad::new(0.0f32);
        if y < y_end {
            quads[column] = source[start + y * (sides.z * comptime![gather.source_quads])];
        }
    }
}

/// Loads the packed weights for the first or the second `pair` of the channels in a step's quad.
#[cube]
fn load_weights(
    packed: &mut Fragment,
    weights: &[Quad],
    nodes: &Nodes,
    step: &Step,
    #[comptime] pair: usize,
    #[comptime] gather: Gather,
) {
    let quads = comptime![gather.target_quads];
    #[unroll]
    for depth in 0..2usize {
        let row = 4 * (step.weights_tap * comptime![gather.source_quads] + step.quad) + comptime![2 * pair + depth];
        load_fragment(packed, depth, weights, row * quads, nodes.tile, quads);
    }
}

/// Undoes the packing of weights. It moves no register, since they are packed as tensor cores take them.
#[cube]
fn weight_fragment(packed: &Fragment) -> Fragment {
    let mut rows = Fragment::new(4usize);
    #[unroll]
    for index in 0..4usize {
        let mut quad = Quad::empty();
        #[unroll]
        for row in 0..4usize {
            let source = packed[comptime![2 * (row / 2) + index % 2]];
            quad.insert(row, source.extract(comptime![2 * (index / 2) + row % 2]));
        }
        rows[index] = quad;
    }
    rows
}

/// The fragment with the first or the second `pair` of the channels in the nodes' quads.
#[cube]
fn node_fragment(quads: &Array<Quad>, #[comptime] pair: usize) -> Fragment {
    let mut columns = Fragment::new(4usize);
    #[unroll]
    for index in 0..4usize {
        let mut quad = Quad::empty();
        #[unroll]
        for column in 0..4usize {
            quad.insert(column, quads[comptime![4 * (index % 2) + column]].extract(comptime![2 * pair + index / 2]));
        }
        columns[index] = quad;
    }
    columns
}

/// What is applied to a convolution's sums before they are stored.
#[derive(CubeType, CubeLaunch)]
pub(super) struct Epilogue {
    pub bias: Box<[Quad]>,
    pub skip: Box<[Quad]>,
    /// Each is 1 if that term is added, and otherwise 0.
    pub has_bias: u32,
    pub has_skip: u32,
    pub negative_slope: f32,
}

/// `target = leaky(convolution(source) + bias + skip)`. The blocks are numbered by `[z, phase, tile]`, by y, and by
/// `[x, sample]`. The weights are packed: each quad holds two target channels for each of two source channels.
#[cube(launch_unchecked)]
#[expect(clippy::too_many_arguments)]
pub(super) fn convolve(
    source: &[Quad],
    source_sides: &Sides,
    weights: &[Quad],
    epilogue: &Epilogue,
    target: &mut [Quad],
    sides: &Sides,
    batch: usize,
    #[comptime] gather: Gather,
) {
    let quads = comptime![gather.target_quads];
    let tiles = comptime![gather.target_quads.div_ceil(TILE_QUADS)];
    let phases = comptime![gather.phases()];
    let phase = CUBE_POS_X as usize / tiles;
    let nodes = Nodes {
        sample: CUBE_POS_Z as usize % batch,
        first: Sides {
            x: CUBE_POS_Z as usize / batch * WARPS + warp(),
            y: CUBE_POS_Y as usize * WARP_SIDE,
            z: phase / comptime![phases.pow(3)] * WARP_SIDE + group(),
        },
        phase: Sides { x: phase / (phases * phases) % phases, y: phase / phases % phases, z: phase % phases },
        tile: CUBE_POS_X as usize % tiles,
    };

    let mut tile = Tile::new(comptime![gather.arithmetic]);
    let mut node_quads = Array::<Quad>::new(WARP_SIDE);
    let mut first_weights = Fragment::new(4usize);
    let mut second_weights = Fragment::new(4usize);
    let first = step_of(0, &nodes, gather);
    load_nodes(&mut node_quads, source, source_sides, &nodes, &first, gather);
    load_weights(&mut first_weights, weights, &nodes, &first, 0usize, gather);
    for index in 0..comptime![gather.taps().pow(3) * gather.source_quads.div_ceil(4)] {
        let first_columns = node_fragment(&node_quads, 0usize);
        let second_columns = node_fragment(&node_quads, 1usize);
        // The step after the last is the first again.
        let next = step_of(index + 1, &nodes, gather);
        load_weights(&mut second_weights, weights, &nodes, &step_of(index, &nodes, gather), 1usize, gather);
        load_nodes(&mut node_quads, source, source_sides, &nodes, &next, gather);
        tile.add_products(&weight_fragment(&first_weights), &first_columns);
        load_weights(&mut first_weights, weights, &nodes, &next, 0usize, gather);
        tile.add_products(&weight_fragment(&second_weights), &second_columns);
    }
    let x = nodes.first.x * phases + nodes.phase.x;
    #[unroll]
    for index in 0..4usize {
        let quad = nodes.tile * TILE_QUADS + fragment_quad(group(), comptime![index / 2]);
        let z = (nodes.first.z - group() + 2 * member() + index % 2) * phases + nodes.phase.z;
        if x < sides.x && z < sides.z && quad < quads {
            let mut bias = Quad::new(0.0f32);
            if epilogue.has_bias == 1 {
                bias = epilogue.bias[quad];
            }
            let start = ((nodes.sample * sides.x + x) * sides.y * sides.z + z) * quads + quad;
            let mut skips = Array::<Quad>::new(WARP_SIDE);
            #[unroll]
            for column in 0..WARP_SIDE {
                let y = (nodes.first.y + column) * phases + nodes.phase.y;
                skips[column] = Quad::new(0.0f32);
                if epilogue.has_skip == 1 && y < sides.y {
                    skips[column] = epilogue.skip[start + y * (sides.z * quads)];
                }
            }
            #[unroll]
            for column in 0..WARP_SIDE {
                let y = (nodes.first.y + column) * phases + nodes.phase.y;
                let sum = tile.quad(comptime![index / 2], comptime![index % 2], column) + bias + skips[column];
                if y < sides.y {
                    target[start + y * (sides.z * quads)] = sum * slope(sum, epilogue.negative_slope);
                }
            }
        }
    }
}

/// The slope of a leaky ReLU, at its input or its output.
#[cube]
fn slope(value: Quad, negative_slope: f32) -> Quad {
    select_many(value.greater_than(&Quad::new(0.0f32)), Quad::new(1.0f32), Quad::new(negative_slope))
}

/// How [`correlate()`] goes through the target's nodes: in steps of [`WARP_SIDE`] along z.
#[derive(CubeType, CubeLaunch)]
pub(super) struct Steps {
    pub along_x: FastDivmod<usize>,
    pub along_y: FastDivmod<usize>,
    pub along_z: FastDivmod<usize>,
    pub target_z: usize,
    pub total: usize,
    /// The number of steps in each of the parts that are summed separately.
    pub per_part: usize,
}

/// The weights that a warp of [`correlate()`] sums: those of one tap, in one tile of source and of target channels.
#[derive(CubeType)]
struct WeightTile {
    tap: Sides,
    source_tile: usize,
    target_tile: usize,
}

#[cube]
#[expect(clippy::too_many_arguments)]
fn load_step(
    rows: &mut Fragment,
    columns: &mut Fragment,
    source: &[Quad],
    sides: &Sides,
    target: &[Quad],
    steps: &Steps,
    at: &WeightTile,
    step: usize,
    #[comptime] gather: Gather,
) {
    let (line, z_step) = steps.along_z.div_mod(min(step, steps.total - 1));
    let (plane, target_y) = steps.along_y.div_mod(line);
    let (sample, target_x) = steps.along_x.div_mod(plane);
    let x = source_position(target_x, 0, at.tap.x, sides.x, gather);
    let y = source_position(target_y, 0, at.tap.y, sides.y, gather);
    let z_end = select(step < steps.total && x < sides.x && y < sides.y, sides.z, 0);
    #[unroll]
    for depth in 0..2usize {
        let target_z = z_step * WARP_SIDE + 4 * depth + member();
        let start = (line * steps.target_z + min(target_z, steps.target_z - 1)) * comptime![gather.target_quads];
        load_fragment(rows, depth, target, start, at.target_tile, comptime![gather.target_quads]);
        let z = source_position(target_z, 0, at.tap.z, sides.z, gather);
        columns[comptime![2 * depth]] = Quad::new(0.0f32);
        columns[comptime![2 * depth + 1]] = Quad::new(0.0f32);
        if z < z_end && target_z < steps.target_z {
            let start = (((sample * sides.x + x) * sides.y + y) * sides.z + z) * comptime![gather.source_quads];
            load_fragment(columns, depth, source, start, at.source_tile, comptime![gather.source_quads]);
        }
    }
}

/// The gradient of the weights of a convolution that is not transposed, for the gradient `target` of its output. The
/// sum over nodes is left in parts, so `sums` is `[parts, taps, source channels, target quads]`. Neighbouring warps
/// take the same part with different taps, and so share their loads.
#[cube(launch_unchecked)]
pub(super) fn correlate(
    source: &[Quad],
    source_sides: &Sides,
    target: &[Quad],
    steps: &Steps,
    sums: &mut [Quad],
    #[comptime] gather: Gather,
) {
    let side = comptime![gather.kernel.side()];
    let taps = comptime![side.pow(3)];
    let channels = comptime![4 * gather.source_quads];
    let quads = comptime![gather.target_quads];
    let source_tiles = comptime![gather.source_quads.div_ceil(TILE_QUADS)];
    let target_tiles = comptime![gather.target_quads.div_ceil(TILE_QUADS)];
    let job = CUBE_POS * WARPS + warp();
    let part = job / comptime![taps * source_tiles * target_tiles];
    let at = WeightTile {
        tap: Sides { x: job / (side * side) % side, y: job / side % side, z: job % side },
        source_tile: job / taps % source_tiles,
        target_tile: job / (taps * source_tiles) % target_tiles,
    };

    let mut tile = Tile::new(comptime![gather.arithmetic]);
    let first = part * steps.per_part;
    let mut next_rows = Fragment::new(4usize);
    let mut next_columns = Fragment::new(4usize);
    load_step(&mut next_rows, &mut next_columns, source, source_sides, target, steps, &at, first, gather);
    for step in first..first + steps.per_part {
        let rows = copy(&next_rows);
        let columns = copy(&next_columns);
        load_step(&mut next_rows, &mut next_columns, source, source_sides, target, steps, &at, step + 1, gather);
        tile.add_products(&rows, &columns);
    }

    #[unroll]
    for index in 0..32usize {
        let half = comptime![index % 2];
        let odd = comptime![index / 2 % 2];
        let column = comptime![index / 4];
        let source_quad = at.source_tile * TILE_QUADS + fragment_quad(2 * member() + odd, comptime![column / 4]);
        let channel = 4 * source_quad + column % 4;
        let quad = at.target_tile * TILE_QUADS + fragment_quad(group(), half);
        if first < steps.total && channel < channels && quad < quads {
            sums[((part * taps + job % taps) * channels + channel) * quads + quad] = tile.quad(half, odd, column);
        }
    }
}

/// Backpropagates `gradient` through the activation that gave `output`, if there is one. Each of the first `threads`
/// threads also sums the quads that it visits. They are of one channel if `threads` is a multiple of a node's quads.
#[cube(launch_unchecked)]
#[expect(clippy::too_many_arguments)]
pub(super) fn activation_backward(
    gradient: &[Quad],
    output: &[Quad],
    result: &mut [Quad],
    sums: &mut [Quad],
    len: usize,
    threads: usize,
    negative_slope: f32,
    #[comptime] has_activation: bool,
) {
    if ABSOLUTE_POS < threads {
        let mut sum = Quad::new(0.0f32);
        for at in range_stepped(ABSOLUTE_POS, len, threads) {
            if comptime![has_activation] {
                let value = gradient[at] * slope(output[at], negative_slope);
                result[at] = value;
                sum += value;
            } else {
                sum += gradient[at];
            }
        }
        sums[ABSOLUTE_POS] = sum;
    }
}
