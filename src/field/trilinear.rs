//! Trilinear interpolation, one axis at a time.

use rayon::prelude::*;

/// Interpolates from `from³` nodes to `to³`. Every node holds the same number of values. New node `i` lies at
/// `position(i)` on the old axis, which is periodic.
pub(crate) fn trilinear(values: &[f32], from: usize, to: usize, position: impl Fn(usize) -> f64) -> Vec<f32> {
    let neighbours = |i| {
        let below = position(i).floor();
        let weight = position(i).rem_euclid(1.0);
        let below = (below as i64).rem_euclid(from as i64) as usize;
        (below, (below + 1) % from, weight as f32)
    };
    let neighbours: Vec<_> = (0..to).map(neighbours).collect();
    // Interpolates along one axis, on which neighbouring nodes lie `stride` values apart.
    let along_axis = |values: &[f32], stride: usize| {
        let mut interpolated = vec![0.0; values.len() / from * to];
        interpolated.par_chunks_mut(stride).enumerate().with_min_len((1 << 16) / stride + 1).for_each(
            |(index, row)| {
                let line = &values[index / to * from * stride..];
                let (below, above, weight) = neighbours[index % to];
                for (value, below, above) in itertools::izip!(row, &line[below * stride..], &line[above * stride..]) {
                    *value = below + weight * (above - below);
                }
            },
        );
        interpolated
    };
    let channels = values.len() / from.pow(3);
    along_axis(&along_axis(&along_axis(values, channels), to * channels), to * to * channels)
}
