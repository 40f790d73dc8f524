//! One drift as every device makes it: an axis at a time, as a change that is added to ψ.
//!
//! A transform's rounded twiddles err in the same way at every step. If ψ itself were transformed forward and back,
//! those errors would add up with the number of steps. Transforming only its change back makes them grow with the
//! length of the run, however many steps that takes.
//!
//! Short steps add nearly the same change each time, which would round the same way each time. A dither prevents that:
//! a phase and a factor that differ from step to step. The drift along the last axis takes them out again.

use std::f64::consts::GOLDEN_RATIO;

use crate::field::{Complex, FreeDrift, PassTotals};

/// The size of the dither in each drift. It is large enough that the cells of a faint field round differently from each
/// other, and small enough that the transforms add little error with it.
const DITHER: f64 = 0.1;

/// What a kick and a drift measured.
pub(crate) struct StepDiagnostics {
    pub max_potential: f64,
    /// The mass in modes other than the constant one. It is averaged over the axes, and so may be as little as a third
    /// of that mass.
    pub varying_mass: f64,
    /// The mass in modes beyond 3/4 of Nyquist. A mode counts once for each axis on which it lies there, so this may be
    /// up to three times that mass.
    pub edge_mass: f64,
    pub mass: f64,
}

pub(super) struct DitheredDrift {
    free: FreeDrift,
    /// The phase that the kick before this drift must add. The first two axes each multiply ψ by 1 + dither.
    pub dither: f64,
    last_axis_scale: f64,
}

impl DitheredDrift {
    /// The drift that follows this number of earlier `drifts`. It also multiplies ψ by `scale`.
    pub(super) fn new(free: FreeDrift, scale: f64, drifts: u64) -> Self {
        let dither = DITHER * ((drifts as f64 * GOLDEN_RATIO).fract() - 0.5);
        Self { free, dither, last_axis_scale: scale / (1.0 + dither).powi(2) }
    }

    /// The change in the mode of `k` fundamentals, as a multiple of that mode.
    pub(super) fn change_along_first_axes(&self, k: i64) -> Complex<f64> {
        Complex::from(1.0 + self.dither) * self.free.factor(k) - 1.0
    }

    pub(super) fn change_along_last_axis(&self, k: i64) -> Complex<f64> {
        Complex::from_polar(self.last_axis_scale, -self.dither) * self.free.factor(k) - 1.0
    }

    /// Combines the totals of the passes. Their sums are the mass that varies along the axis, the mass at its edge, and
    /// the whole mass, each before the change. The maximum of the first axes is the kick's largest |V|.
    pub(super) fn diagnostics(&self, first_axes: PassTotals, last_axis: PassTotals) -> StepDiagnostics {
        StepDiagnostics {
            max_potential: first_axes.max,
            varying_mass: (first_axes.sums[0] + last_axis.sums[0]) / 3.0,
            edge_mass: first_axes.sums[1] + last_axis.sums[1],
            mass: last_axis.sums[2] * self.last_axis_scale * self.last_axis_scale,
        }
    }
}
