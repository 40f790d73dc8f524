//! Trilinear interpolation, one axis at a time.

use rayon::prelude::*;

/// From `from³` nodes, each with the same number of values, to `to³`. New node `i` lies at
/// `position(i)` on the old axis, which wraps.
pub(crate) fn trilinear(values: &[f32], from: usize, to: usize, position: impl Fn(usize) -> f64) -> Vec<f32> {
    let ends = |i| {
        let below = position(i).floor();
        let along = position(i).rem_euclid(1.0);
        let below = (below as i64).rem_euclid(from as i64) as usize;
        (below, (below + 1) % from, along as f32)
    };
    let ends: Vec<_> = (0..to).map(ends).collect();
    // `inner` values lie between neighbours along the axis.
    let stretch = |values: &[f32], inner: usize| {
        let mut stretched = vec![0.0; values.len() / from * to];
        stretched.par_chunks_mut(inner).enumerate().with_min_len((1 << 16) / inner + 1).for_each(|(index, run)| {
            let line = &values[index / to * from * inner..];
            let (below, above, along) = ends[index % to];
            for (value, below, above) in itertools::izip!(run, &line[below * inner..], &line[above * inner..]) {
                *value = below + along * (above - below);
            }
        });
        stretched
    };
    let parts = values.len() / from.pow(3);
    stretch(&stretch(&stretch(values, parts), to * parts), to * to * parts)
}
