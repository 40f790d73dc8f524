//! The three sums and the maximum that a pass collects, on their way from the threads to the host.

use cubecl::prelude::*;
use cubecl::server::Handle;
use itertools::Itertools;

use super::{THREADS, buffer_arg, read};
use crate::field::{PassTotals, Precision, Real};

/// The position of the maximum, which follows the sums.
pub(super) const MAX: usize = 3;

/// Merges the `totals` of a block's threads in a fixed order, and writes the result.
#[cube]
pub(super) fn write_block_totals<F: Float>(totals: &Array<F>, block_totals: &mut [F]) {
    let thread = UNIT_POS as usize;
    let mut shared = Shared::<[F]>::new_slice(comptime![4 * THREADS]);
    #[unroll]
    for part in 0..4usize {
        shared[4 * thread + part] = totals[part];
    }
    // In each round a thread merges one part of up to sixteen threads' totals.
    let part = thread % 4;
    #[unroll]
    for round in 0..comptime![THREADS.ilog2().div_ceil(4) as usize] {
        let before = comptime![THREADS >> (4 * round)];
        let after = comptime![before.div_ceil(16)];
        sync_cube();
        if thread < 4 * after {
            let mut total = shared[thread];
            #[unroll]
            for term in 1..comptime![before / after] {
                let next = shared[thread + 4 * after * term];
                total = select(part == MAX, max(total, next), total + next);
            }
            if comptime![after > 1] {
                shared[thread] = total;
            } else {
                block_totals[4 * CUBE_POS + part] = total;
            }
        }
    }
}

/// Merges the totals of as many blocks as it has threads into one.
#[cube(launch_unchecked)]
fn merge_blocks<F: Float>(block_totals: &[F], merged: &mut [F], blocks: usize) {
    let mut totals = Array::<F>::new(4usize);
    #[unroll]
    for part in 0..4usize {
        totals[part] = F::from_int(0);
        if ABSOLUTE_POS < blocks {
            totals[part] = block_totals[4 * ABSOLUTE_POS + part];
        }
    }
    write_block_totals::<F>(&totals, merged);
}

/// The totals of each block of a pass, while they are still on the device.
pub(crate) struct PendingTotals {
    client: Client,
    pub(super) values: Handle,
    blocks: usize,
    precision: Precision,
}

impl PendingTotals {
    pub(super) fn new(client: &Client, blocks: usize, precision: Precision) -> Self {
        Self { client: client.clone(), values: client.empty(4 * blocks * precision.bytes()), blocks, precision }
    }

    /// Waits once for the device, and returns the totals of several passes in one precision.
    pub(crate) fn read<const N: usize>(passes: [Self; N]) -> [PassTotals; N] {
        with_precision!(passes[0].precision, T => {
            let passes = passes.map(Self::merged::<T>);
            let values = read::<T>(&passes[0].client, passes.iter().map(|pass| (&pass.values, 4 * pass.blocks)));
            let totals = values.into_iter().map(|values| {
                let blocks = values.into_iter().map(T::wide).tuples();
                let blocks = blocks.map(|(a, b, c, max)| PassTotals { sums: [a, b, c], max });
                blocks.fold(PassTotals::default(), |all, block| all.merge(&block))
            });
            totals.collect_array().expect("each pass has its totals")
        })
    }

    /// Merges the blocks on the device, if there are so many that copying them would take longer.
    fn merged<T: Float>(self) -> Self {
        if self.blocks <= 4 * THREADS {
            return self;
        }
        let merged = Self::new(&self.client, self.blocks.div_ceil(THREADS), self.precision);
        // SAFETY: the kernel reads `self.blocks` totals, and writes one for each of its own blocks.
        unsafe {
            merge_blocks::launch_unchecked::<T>(
                &self.client,
                CubeCount::new_1d(merged.blocks as u32),
                CubeDim::new_1d(THREADS as u32),
                buffer_arg::<T>(&self.values),
                buffer_arg::<T>(&merged.values),
                self.blocks,
            );
        }
        merged
    }
}
