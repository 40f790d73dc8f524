//! A 64×64 tile of a matrix product, in the registers of a warp of 32 threads.
//!
//! The layout is that of NVIDIA's `mma` instruction. A warp has eight groups of four members. For each step of depth 8,
//! a thread supplies a [`Fragment`] of each matrix: the eight rows or columns of its group, at the two depths of its
//! member. It sums the eight rows of its group, in the columns of groups `2·member` and `2·member + 1`.

use cubecl::cmma::MmaDefinition;
use cubecl::features::MmaConfig;
use cubecl::prelude::*;

use crate::nn::Arithmetic;

/// Four neighbouring channels.
pub(super) type Quad = Vector<f32, Const<4>>;
/// Four quads, indexed `[depth, half]`.
pub(super) type Fragment = Array<Quad>;

/// The number of warps in a block.
pub(super) const WARPS: usize = 4;
pub(super) const THREADS: usize = 32 * WARPS;
/// The side of a tile, in quads.
pub(super) const TILE_QUADS: usize = 16;

/// Tensor cores cut off all but ten bits of each factor's mantissa. That shrinks it by 2⁻¹¹/(2 ln 2) on average, which
/// this makes up for in a product of two.
const TRUNCATION_GAIN: f32 = 1.0 + 1.0 / (2048.0 * std::f32::consts::LN_2);

/// Whether the device has the tensor cores that [`Arithmetic::Tf32`] needs.
pub(super) fn has_tensor_cores(client: &Client) -> bool {
    let [factor, sum] = [tf32::elem_type_native(), f32::elem_type_native()];
    client.features().matmul.mma.contains(&MmaConfig {
        a_type: factor,
        b_type: factor,
        cd_type: sum,
        m: 16,
        n: 8,
        k: 8,
    })
}

#[cube]
pub(super) fn warp() -> usize {
    UNIT_POS as usize / 32
}

#[cube]
pub(super) fn group() -> usize {
    UNIT_POS as usize / 4 % 8
}

#[cube]
pub(super) fn member() -> usize {
    UNIT_POS as usize % 4
}

/// The quad of the tile's side that a `group` holds in one `half` of a fragment.
#[cube]
pub(super) fn fragment_quad(group: usize, #[comptime] half: usize) -> usize {
    8 * half + group
}

#[derive(CubeType)]
pub(super) struct Tile {
    /// Indexed `[row, group of the columns, column]`.
    sums: Array<f32>,
    /// Where threads exchange their fragments, if there are no tensor cores to do it.
    exchange: Shared<[Quad]>,
    #[cube(comptime)]
    arithmetic: Arithmetic,
}

#[cube]
impl Tile {
    pub(super) fn new(#[comptime] arithmetic: Arithmetic) -> Tile {
        let mut sums = Array::<f32>::new(128usize);
        #[unroll]
        for index in 0..128usize {
            sums[index] = 0.0f32;
        }
        let exchange = Shared::new_slice(comptime![if arithmetic == Arithmetic::F32 { 8 * THREADS } else { 1 }]);
        Tile { sums, exchange, arithmetic }
    }

    /// Adds one step's products. Every thread of the block must call it.
    pub(super) fn add_products(&mut self, rows: &Fragment, columns: &Fragment) {
        if comptime![self.arithmetic == Arithmetic::Tf32] {
            self.add_on_tensor_cores(rows, columns);
        } else {
            self.add_in_f32(rows, columns);
        }
    }

    /// The sums in one `half` of this thread's rows, in a `column` of the group `2·member + odd`.
    pub(super) fn quad(&self, #[comptime] half: usize, #[comptime] odd: usize, #[comptime] column: usize) -> Quad {
        let gain = comptime![if self.arithmetic == Arithmetic::Tf32 { TRUNCATION_GAIN } else { 1.0 }];
        let mut quad = Quad::empty();
        #[unroll]
        for row in 0..4usize {
            quad.insert(row, self.sums[comptime![16 * (4 * half + row) + 8 * odd + column]] * gain);
        }
        quad
    }

    fn add_on_tensor_cores(&mut self, rows: &Fragment, columns: &Fragment) {
        let mma = MmaDefinition::<tf32, tf32, f32>::new(16usize, 8usize, 8usize);
        #[unroll]
        for pair in 0..4usize {
            let mut a = Array::<Vector<tf32, Const<1>>>::new(4usize);
            #[unroll]
            for index in 0..4usize {
                a[index] = factor(rows, comptime![index / 2], comptime![2 * pair + index % 2]);
            }
            #[unroll]
            for column in 0..8usize {
                let mut b = Array::<Vector<tf32, Const<1>>>::new(2usize);
                let mut c = Array::<Vector<f32, Const<2>>>::new(2usize);
                let first = comptime![32 * pair + column];
                #[unroll]
                for index in 0..2usize {
                    b[index] = factor(columns, index, column);
                    let mut sums = Vector::<f32, Const<2>>::empty();
                    sums.insert(0usize, self.sums[comptime![first + 16 * index]]);
                    sums.insert(1usize, self.sums[comptime![first + 16 * index + 8]]);
                    c[index] = sums;
                }
                let d = mma.execute(&a, &b, &c);
                #[unroll]
                for index in 0..2usize {
                    self.sums[comptime![first + 16 * index]] = d[index].extract(0usize);
                    self.sums[comptime![first + 16 * index + 8]] = d[index].extract(1usize);
                }
            }
        }
    }

    fn add_in_f32(&mut self, rows: &Fragment, columns: &Fragment) {
        sync_cube();
        #[unroll]
        for index in 0..4usize {
            self.exchange[slot(index, member(), group())] = rows[index];
            self.exchange[slot(4 + index, member(), group())] = columns[index];
        }
        sync_cube();
        for depth in 0..8usize {
            let (supplier, first) = (depth / 2, 2 * (depth % 2));
            #[unroll]
            for index in 0..4usize {
                let right = self.exchange[slot(4 + first + index % 2, supplier, 2 * member() + index / 2)];
                #[unroll]
                for row in 0..8usize {
                    let left = self.exchange[slot(first + row / 4, supplier, group())].extract(comptime![row % 4]);
                    #[unroll]
                    for column in 0..4usize {
                        self.sums[comptime![16 * row + 4 * index + column]] += left * right.extract(column);
                    }
                }
            }
        }
    }
}

/// One value of a fragment, as a tensor core takes it.
#[cube]
fn factor(fragment: &Fragment, #[comptime] depth: usize, #[comptime] index: usize) -> Vector<tf32, Const<1>> {
    Vector::<tf32, Const<1>>::reinterpret(fragment[comptime![2 * depth + index / 4]].extract(comptime![index % 4]))
}

/// The place in the exchange of the quad number `index` of a thread of this warp.
#[cube]
fn slot(index: usize, member: usize, group: usize) -> usize {
    index * THREADS + 32 * warp() + 8 * member + group
}
