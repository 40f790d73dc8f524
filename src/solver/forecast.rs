//! What a run will cost and how far its grid will hold, from linear theory and the solver's own
//! step control. The constants are fits to runs of 12³ to 256³, in boxes of 0.5 to 4 Mpc/h.

use super::Simulation;
use super::control::{Conditions, Control};
use crate::cosmology::{Cosmology, interpolate};
use crate::field::Grid;

/// Starting a run, and taking a snapshot, in steps on the full grid.
const START_WORK: f64 = 4.0;
const SNAPSHOT_WORK: f64 = 2.5;
/// Advice aims this many times later than it must, since a forecast may be a tenth out.
const ADVICE_MARGIN: f64 = 1.12;

/// A run's first moment, as far as the forecast needs it.
pub struct Flow {
    pub a: f64,
    /// The wavenumber of the phase, in fundamentals, that a thousandth of the mass exceeds on some axis.
    pub fastest: f64,
    /// The Jeans wavenumber, in fundamentals.
    pub jeans: f64,
    pub max_contrast: f64,
    pub rms_contrast: f64,
    pub max_potential: f64,
}

#[derive(Clone, Debug, Default)]
pub struct Forecast {
    pub steps: u64,
    /// All that the run computes, in steps on the full grid.
    pub work: f64,
    /// Those that are taken before the run stops.
    pub snapshots: usize,
    /// At most 1.
    pub resolved_until: f64,
    /// Some scale factors, each with the work up to it.
    course: Vec<(f64, f64)>,
}

impl Forecast {
    /// How much of the run's work is done at `a`.
    pub fn share_done(&self, a: f64) -> f64 {
        interpolate(&self.course, a).map_or(1.0, |work| work / self.work)
    }

    fn add(&mut self, a: f64, work: f64) {
        self.work += work;
        if self.course.last().is_none_or(|&(last_a, last_work)| a > last_a && self.work > 1.01 * last_work) {
            self.course.push((a, self.work));
        }
    }
}

/// A side that should hold to `end` a run that `side` holds to `resolved_until`. Without the run's `flow`, it
/// follows from the fastest flows needing a side that grows about as a^1.5, and faster once halos form.
pub fn side_to_reach(flow: Option<&Flow>, cosmology: &Cosmology, side: usize, resolved_until: f64, end: f64) -> usize {
    let by_power_law = 1.1 * side as f64 * (end / resolved_until).powf(1.6);
    let needed = flow.map_or(by_power_law, |flow| {
        let shortfall = side as f64 / flow.side_needed(cosmology, resolved_until.max(flow.a));
        flow.side_needed(cosmology, ADVICE_MARGIN * end) * shortfall.max(1.0)
    });
    Grid::next_valid_side(needed.max(1.2 * side as f64).min(1e6).ceil() as usize)
}

impl Flow {
    /// `fastest` where a thousandth of the cells lie above it, given each cell's own.
    pub fn new(a: f64, mut wavenumbers: Vec<f32>, contrast: &[f32], max_potential: f64, jeans: f64) -> Self {
        let rank = wavenumbers.len() * 999 / 1000;
        let squares: f64 = contrast.iter().map(|&delta| f64::from(delta).powi(2)).sum();
        Self {
            a,
            fastest: (*wavenumbers.select_nth_unstable_by(rank, f32::total_cmp).1).into(),
            jeans,
            max_contrast: contrast.iter().copied().fold(0.0, f32::max).into(),
            rms_contrast: (squares / contrast.len() as f64).sqrt(),
            max_potential,
        }
    }

    /// The growth since the start, the highest peak and `fastest`, in linear theory: δ ∝ D, V ∝ D, and the phase ∝ βV.
    fn linear(&self, cosmology: &Cosmology) -> impl Fn(f64) -> (f64, f64, f64) {
        let first_growth = cosmology.growth(self.a);
        let first_carrier = cosmology.carrier(self.a);
        move |a| {
            let growth = cosmology.growth(a) / first_growth;
            (growth, self.max_contrast.min(1.0) * growth, self.fastest * growth * cosmology.carrier(a) / first_carrier)
        }
    }

    /// The least side that resolves the run at `a`.
    fn side_needed(&self, cosmology: &Cosmology, a: f64) -> f64 {
        let (growth, peak, fastest) = self.linear(cosmology)(a);
        let rms = (self.rms_contrast * growth).min(peak / 2.0);
        let jeans = self.jeans * (a / self.a).powf(0.25);
        // Infall outruns linear theory as the highest peak nears collapse, and the peak narrows. A stronger
        // contrast is less disturbed by the same error in ψ.
        fastest * (2.51 - 1.23 * rms + 0.159 * peak.powi(4)) + jeans * (0.5 + 0.876 * peak.powi(3)) + 4.1
    }

    pub fn forecast(&self, cosmology: Cosmology, settings: &Simulation, scale_factors: &[f64]) -> Forecast {
        let control = Control::new(cosmology, settings);
        let n = control.full.n;
        let linear = self.linear(&cosmology);
        let holds = |a: f64| self.side_needed(&cosmology, a) < n as f64;
        let mut low = self.a;
        let mut high = 1.0;
        for _ in 0..20 {
            let middle = (low * high).sqrt();
            *if holds(middle) { &mut low } else { &mut high } = middle;
        }
        let mut forecast = Forecast { resolved_until: high, ..Forecast::default() };
        let end = if settings.allow_unresolved { 1.0 } else { high };
        forecast.snapshots = scale_factors.partition_point(|&a| a <= end);
        forecast.add(self.a, START_WORK);
        if let Some((steps, &last)) = settings.steps.zip(scale_factors.last()) {
            let stride = cosmology.tau(self.a, last) / 32.0;
            (1..=32).for_each(|part| {
                forecast.add(cosmology.advance(self.a, f64::from(part) * stride), steps as f64 / 32.0)
            });
            forecast.add(last, SNAPSHOT_WORK);
            return Forecast { steps, ..forecast };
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
                let left = cosmology.tau(a, target);
                let now = Conditions { a, side: side(a), max_potential: self.max_potential * growth, max_density };
                let (splitting, count) = control.divide(left, &now);
                // Long runs are taken in strides, over which the limits barely change.
                let stride = (count / 100.0).ceil();
                let next = if stride == count { target } else { cosmology.advance(a, left * stride / count) };
                let steps = stride * splitting.drifts.len() as f64;
                forecast.steps += steps as u64;
                forecast.add(next, steps * (side((a * next).sqrt()) as f64 / n as f64).powi(3));
                a = next;
            }
            if target <= end {
                forecast.add(target, SNAPSHOT_WORK);
            }
        }
        forecast
    }
}
