//! Gives a wave's density the smoothing that a deposit gives to particles, so that the two can be compared.

use itertools::izip;
use rayon::prelude::*;

use super::spline;
use crate::field::{Field, Snapshot};

/// The density of a `wave`, on a mesh of this `side` that is no finer than its own grid.
pub(crate) fn smoothed_density(wave: Snapshot, side: usize) -> Snapshot {
    let wave = wave.into_density();
    let density = smooth_to_mesh(wave.real(Field::DENSITY), wave.grid.side, side);
    Snapshot::of_density(wave.grid.with_side(side), wave.time, density)
}

/// Deposits each of `from³` nodes on a mesh of `to³`, as a particle with that node's mass.
pub(super) fn smooth_to_mesh(density: &[f32], from: usize, to: usize) -> Vec<f32> {
    // For each node of the mesh, the fine nodes that reach it along one axis, and their weights.
    let mut sources = vec![Vec::new(); to];
    for fine in 0..from {
        let below = fine * to / from;
        let weights = spline::weights((fine * to % from) as f64 / from as f64);
        for (offset, weight) in weights.into_iter().enumerate() {
            sources[(below + to + offset - 1) % to].push((fine, (weight * to as f64 / from as f64) as f32));
        }
    }
    // Smooths along one axis, on which neighbouring nodes lie `stride` values apart.
    let along_axis = |values: &[f32], stride: usize| {
        let mut smoothed = vec![0.0; values.len() / from * to];
        let rows = smoothed.par_chunks_mut(stride).enumerate().with_min_len((1 << 12) / stride + 1);
        rows.for_each(|(index, row)| {
            for &(fine, weight) in &sources[index % to] {
                let source = &values[(index / to * from + fine) * stride..];
                izip!(&mut *row, source).for_each(|(sum, value)| *sum += weight * value);
            }
        });
        smoothed
    };
    along_axis(&along_axis(&along_axis(density, from * from), from), 1)
}
