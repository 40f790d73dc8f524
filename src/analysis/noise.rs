//! Decides which shells of a power spectrum are signal, and which are the solver's own noise.
//!
//! Noise made at the start grows along with the field, so each floor is a share of the variance of δ. The factors come
//! from comparing runs with converged ones on finer grids, and have a margin of three or more.

use serde::{Deserialize, Serialize};

use super::density::Shell;
use crate::field::Real;

/// A shell is right to 10% if its variance is above the sum of two floors. The first floor is this many times the share
/// of the field that a smaller grid may have dropped.
const TRUNCATION_MARGIN: f64 = 20.0;
/// The second floor is this many times the shell's part of the noise from rounding each cell once.
const ROUNDING_MARGIN: f64 = 100.0;
/// The number of steps whose rounding adds as much noise as the rounding of the initial field.
const ROUNDING_STEPS: f64 = 300.0;
/// |ψ|² has modes up to twice the Nyquist wavenumber. They alias onto the shells above this share of Nyquist.
const ALIASED_ABOVE: f64 = 0.65;
/// A shell with this many times the power of the last shell is not counted as aliased.
const ALIASING_MARGIN: f64 = 100.0;
/// Below this variance of δ, a field is too nearly linear to have modes that alias.
const LINEAR_VARIANCE: f64 = 1e-4;

/// What a run has done that leaves noise in its spectrum.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct NoiseFloor {
    /// The largest edge mass, over the mass in non-constant modes, that a smaller grid was allowed.
    pub truncation: f64,
    /// ε² over the variance of δ at the start.
    pub rounding: f64,
    /// The cells of the first grid, among whose modes that rounding was shared.
    pub cells: f64,
}

impl Default for NoiseFloor {
    /// The floor of a run at the default accuracy, for a field whose past is not known.
    fn default() -> Self {
        Self { truncation: 1e-8, rounding: 0.0, cells: 1.0 }
    }
}

impl NoiseFloor {
    /// The floor of initial conditions that no solver has touched.
    pub(crate) const NONE: Self = Self { truncation: 0.0, rounding: 0.0, cells: 1.0 };

    /// The floor of a first state in the precision `T`, with this `variance` of δ, on a grid of this `side`.
    pub(crate) fn of_rounding<T: Real>(variance: f64, side: usize) -> Self {
        Self { truncation: 0.0, rounding: (T::EPSILON.powi(2) / variance).min(1.0), cells: side.pow(3) as f64 }
    }

    /// Raises the floor to that of an `earlier` part of the run.
    pub(crate) fn at_least(self, earlier: Self) -> Self {
        Self {
            truncation: self.truncation.max(earlier.truncation),
            rounding: self.rounding.max(earlier.rounding),
            ..self
        }
    }
    /// For each shell, whether its power is right to 10% after this number of `steps`.
    pub(crate) fn converged(&self, spectrum: &[Shell], box_size: f64, steps: u64) -> Vec<bool> {
        let variance = |shell: &Shell| shell.power * shell.modes as f64 / box_size.powi(3);
        let total: f64 = spectrum.iter().map(variance).sum();
        let rounding = ROUNDING_MARGIN * self.rounding * (1.0 + steps as f64 / ROUNDING_STEPS);
        let last_power = spectrum.last().map_or(0.0, |shell| shell.power);
        let is_converged = |(index, shell): (usize, &Shell)| {
            let floor = TRUNCATION_MARGIN * self.truncation + rounding * (shell.modes as f64 / self.cells).min(1.0);
            let is_high = (index + 1) as f64 > ALIASED_ABOVE * (spectrum.len() + 1) as f64;
            let is_aliased =
                steps > 0 && total > LINEAR_VARIANCE && is_high && shell.power < ALIASING_MARGIN * last_power;
            variance(shell) > floor * total && !is_aliased
        };
        spectrum.iter().enumerate().map(is_converged).collect()
    }
}
