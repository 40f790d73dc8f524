//! What a run will cost and how far its grid will hold, from linear theory and the solver's own
//! step control. The constants are fits to runs of 32³ to 256³, in boxes of 0.5 to 4 Mpc/h.

use super::Simulation;
use super::control::{Conditions, Control};
use crate::cosmology::Cosmology;

/// A run's first moment, as far as the forecast needs it.
pub struct Flow {
    pub a: f64,
    /// The wavenumber of the phase, in fundamentals, that a thousandth of the mass exceeds on some axis.
    pub fastest: f64,
    pub max_contrast: f64,
    pub max_potential: f64,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Forecast {
    pub steps: u64,
    /// Steps, counted by their share of the full grid's cells.
    pub work: f64,
    /// Those that are taken before the run stops.
    pub snapshots: usize,
    /// At most 1.
    pub resolved_until: f64,
}

impl Flow {
    /// `fastest` where a thousandth of the cells lie above it, given each cell's own.
    pub fn new(a: f64, mut wavenumbers: Vec<f32>, max_contrast: f64, max_potential: f64) -> Self {
        let rank = wavenumbers.len() * 999 / 1000;
        Self {
            a,
            fastest: (*wavenumbers.select_nth_unstable_by(rank, f32::total_cmp).1).into(),
            max_contrast,
            max_potential,
        }
    }

    pub fn forecast(&self, cosmology: Cosmology, settings: &Simulation, scale_factors: &[f64]) -> Forecast {
        let control = Control::new(cosmology, settings);
        let n = control.full.n;
        // Linear theory: δ ∝ D, V ∝ D, and the phase ∝ βV.
        let (first_growth, first_carrier) = (cosmology.growth(self.a), cosmology.carrier(self.a));
        let linear = |a: f64| {
            let growth = cosmology.growth(a) / first_growth;
            (growth, self.max_contrast.min(1.0) * growth, self.fastest * growth * cosmology.carrier(a) / first_carrier)
        };
        // Infall outruns linear theory as the highest peak nears collapse.
        let holds = |a: f64| {
            let (_, peak, fastest) = linear(a);
            fastest * (1.1 + 0.04 * peak.powi(4)) < 3.0 * n as f64 / 8.0
        };
        let (mut low, mut high) = (self.a, 1.0);
        for _ in 0..20 {
            let middle = (low * high).sqrt();
            *if holds(middle) { &mut low } else { &mut high } = middle;
        }
        let mut forecast = Forecast { resolved_until: high, ..Forecast::default() };
        let end = if settings.allow_unresolved { 1.0 } else { high };
        forecast.snapshots = scale_factors.partition_point(|&a| a <= end);
        if let Some(steps) = settings.steps {
            return Forecast { steps, work: steps as f64, ..forecast };
        }
        let side = |a: f64| {
            let needed = (linear(a).2 + 2.6 * settings.accuracy.sqrt()) / 0.285;
            control.ladder().find(|&side| settings.grow_grid && side as f64 > needed).unwrap_or(n)
        };
        let mut a = self.a;
        for &target in scale_factors {
            while a < target.min(end) {
                let (growth, peak, _) = linear(a);
                let max_density = (peak + 0.3 * peak.powi(4)).exp().min(n as f64 * 4.0).max(1.0 + self.max_contrast);
                let (left, now) = (
                    cosmology.tau(a, target),
                    Conditions { a, side: side(a), max_potential: self.max_potential * growth, max_density },
                );
                let (splitting, count) = control.divide(left, &now);
                // Long runs are taken in strides, over which the limits barely change.
                let stride = (count / 100.0).ceil();
                let next = if stride == count { target } else { cosmology.advance(a, left * stride / count) };
                let steps = stride * splitting.drifts.len() as f64;
                forecast.steps += steps as u64;
                forecast.work += steps * (side((a * next).sqrt()) as f64 / n as f64).powi(3);
                a = next;
            }
        }
        forecast
    }
}
