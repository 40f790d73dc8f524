//! Scales each field f to a channel y of the paper's networks: y = 2(asinh f − μ)/σ − 1.

use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use crate::analysis::{contrast, range};
use crate::field::Snapshot;

/// The offset μ and the range σ for each of Re ψ, Im ψ and V.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Scaling {
    pub mu: [f32; 3],
    pub sigma: [f32; 3],
}

/// The largest density and the range of V in one whole snapshot.
#[derive(Clone, Copy)]
pub(crate) struct Extremes {
    pub max_density: f64,
    pub potential: [f64; 2],
}

impl Extremes {
    pub(crate) fn of(snapshot: &Snapshot) -> Self {
        Self { max_density: 1.0 + contrast(snapshot.psi()).1, potential: range(snapshot.potential()) }
    }
}

impl Scaling {
    /// Fits a scaling that maps the range of some snapshots onto [−1, 1]. Re ψ and Im ψ share the range ±|ψ|, which no
    /// global phase changes.
    pub(crate) fn fit(snapshots: impl IntoIterator<Item = Extremes>) -> Self {
        let mut density = 1f32;
        let mut low = -1e-6f32;
        let mut high = 1e-6f32;
        for Extremes { max_density, potential } in snapshots {
            density = density.max(max_density as f32);
            low = low.min(potential[0] as f32);
            high = high.max(potential[1] as f32);
        }
        let [amplitude, low, high] = [density.sqrt(), low, high].map(f32::asinh);
        Self { mu: [-amplitude, -amplitude, low], sigma: [2.0 * amplitude, 2.0 * amplitude, high - low] }
    }

    /// Returns the scaled Re ψ, Im ψ and V, as `[x, y, z, 3]`.
    pub(crate) fn scale(&self, snapshot: &Snapshot) -> Vec<f32> {
        // `f32::asinh` takes four times as long, to keep digits near zero that y does not have.
        let asinh = |f: f32| (f.abs() + (f * f + 1.0).sqrt()).ln().copysign(f);
        let scale = |f: f32, field: usize| 2.0 * (asinh(f) - self.mu[field]) / self.sigma[field] - 1.0;
        let nodes = snapshot.psi().par_iter().zip(snapshot.potential()).with_min_len(1 << 14);
        nodes.map(|(z, &v)| [scale(z.re, 0), scale(z.im, 1), scale(v, 2)]).collect::<Vec<_>>().into_flattened()
    }
}
