//! Forecasts what a run will cost and how long its grid will resolve it, from Zel'dovich's approximation and the
//! solver's own step control.
//!
//! A region that linear theory has compressed by a share μ along one axis is a pancake whose width falls as
//! (1 − μ)^(3/2). The grid must resolve the first of them. The constants are fits to 73 runs of 16³ to 320³, in boxes
//! of 0.5 to 10 Mpc/h.

use rayon::prelude::*;

use super::step_size::{StepConditions, StepControl};
use super::stepper::phase_scale;

use crate::analysis::linear::linear_phase;
use crate::cosmology::{Cosmology, half_mode_wavenumber};
use crate::error::Result;
use crate::field::{CarrierWave, Complex, Fft3, Grid, Modes, Nyquist, Precision};
use crate::solver::forecast::{FORECAST_SIDE, Forecast, NO_SIDE, last_time_when};
use crate::solver::{InitialState, SolverSetup};

/// The work of starting a run, in steps on the full grid.
const START_WORK: f64 = 0.8;
/// The work of taking a snapshot, in steps on the full grid.
const SNAPSHOT_WORK: f64 = 0.7;
/// The compression at which no grid is enough. It is below 1, since gravity pulls along the other axes too.
const COLLAPSE: f64 = 0.96;
/// The side that is needed before any compression, over the Jeans wavenumber in fundamentals.
const SIDE_PER_JEANS: f64 = 0.34;
/// A grid that can still grow is about this many times the side that is needed, and the first Jeans wavenumber.
const GROWING_SIDE_RATIO: f64 = 2.5;
/// A side is advised for a time this many times later than the last snapshot, since a forecast may be off by as much.
const FORECAST_MARGIN: f64 = 1.08;
/// The same margin, once a run has shown where its own grid fails.
const RERUN_MARGIN: f64 = 1.06;
/// Emptier cells of a file count as this density, since their linear δ is unbounded.
const MIN_DENSITY: f32 = 0.1;
/// A forecast's grid is no larger than this, so that it takes a fraction of a second.
const MAX_FORECAST_SIDE: usize = 192;

/// The side of a grid that holds the modes below the spectrum's cutoff, which make the peaks.
pub(crate) fn side(setup: &SolverSetup) -> usize {
    let modes = 3.0 * half_mode_wavenumber(&setup.cosmology) / setup.settings.full_grid().fundamental();
    Grid::next_valid_side(((2.0 * modes) as usize).clamp(FORECAST_SIDE, MAX_FORECAST_SIDE))
}

/// What the forecast needs to know of a run's initial conditions.
pub(crate) struct InitialPeak {
    a: f64,
    /// The largest compression μ.
    compression: f64,
    /// The Jeans wavenumber, in fundamentals.
    jeans: f64,
    /// As in [`StepConditions`].
    scaled_speed: f64,
}

/// A side that should resolve the whole of a run that its own grid resolved up to `resolved_until`. The time at which
/// it failed gives the compression, unless it failed at the start, where only its `initial` state can.
pub(crate) fn side_to_resolve(setup: &SolverSetup, initial: Option<&dyn InitialState>, resolved_until: f64) -> usize {
    let at_start = initial.filter(|_| resolved_until <= setup.start);
    if let Some(Ok(peak)) = at_start.map(|initial| InitialPeak::of(setup, initial)) {
        return peak.finer_side(setup, FORECAST_MARGIN);
    }
    let jeans = setup.cosmology.jeans_wavenumber(resolved_until) / setup.settings.full_grid().fundamental();
    let width = (SIDE_PER_JEANS * jeans / setup.settings.grid as f64).powf(2.0 / 3.0);
    let peak =
        InitialPeak { a: resolved_until, compression: COLLAPSE * (1.0 - width).max(0.0), jeans, scaled_speed: 0.0 };
    peak.finer_side(setup, RERUN_MARGIN)
}

impl InitialPeak {
    pub(crate) fn of(setup: &SolverSetup, initial: &dyn InitialState) -> Result<Self> {
        let grid = setup.settings.full_grid().with_side(side(setup));
        let flow_grid = grid.with_side(FORECAST_SIDE);
        let (contrast, phase) = match initial.linear_contrast(grid) {
            Some(contrast) => {
                let long_modes = contrast.resized(FORECAST_SIDE, Nyquist::Drop);
                (contrast, linear_phase(long_modes, flow_grid, &setup.cosmology, setup.start))
            }
            None => {
                let CarrierWave { envelope, phase } = initial.carrier_wave(setup.settings.grid, Precision::F32)?;
                // The file may be nonlinear already. This is the linear δ of spherical collapse (Bernardeau 1992).
                let linear = |z: &Complex<f32>| 1.5 * (1.0 - z.norm_sqr().max(MIN_DENSITY).powf(-2.0 / 3.0));
                let contrast: Vec<_> = envelope.as_complex().par_iter().map(linear).collect();
                let contrast = Fft3::new(phase.side()).forward_real(&contrast);
                (contrast.resized(grid.side, Nyquist::Drop), phase.resized(FORECAST_SIDE, Nyquist::Drop).converted(1.0))
            }
        };
        Ok(Self {
            a: setup.start,
            compression: max_compression(contrast, grid),
            jeans: setup.cosmology.jeans_wavenumber(setup.start) / grid.fundamental(),
            scaled_speed: max_speed(phase, flow_grid) / phase_scale(setup.start),
        })
    }

    fn compression_at(&self, cosmology: &Cosmology, a: f64) -> f64 {
        self.compression * cosmology.growth_factor(a) / cosmology.growth_factor(self.a)
    }

    /// The smallest side that resolves the run at `a`. It is infinite after collapse.
    fn side_needed(&self, cosmology: &Cosmology, a: f64) -> f64 {
        self.side_for(self.compression_at(cosmology, a), a)
    }

    fn side_for(&self, compression: f64, a: f64) -> f64 {
        SIDE_PER_JEANS * self.jeans * (a / self.a).powf(0.25) / (1.0 - compression / COLLAPSE).max(0.0).powf(1.5)
    }

    /// A side above the run's own that should resolve its initial spectrum, and `margin` times its last compression.
    /// The margin goes no more than halfway to collapse.
    fn finer_side(&self, setup: &SolverSetup, margin: f64) -> usize {
        let compression = self.compression_at(&setup.cosmology, setup.end());
        let needed = self.side_for((margin * compression).min(0.5 * (compression + COLLAPSE)), setup.end());
        let least = (1.2 * setup.settings.grid as f64).max(side(setup) as f64);
        Grid::next_valid_side(needed.max(least).min(NO_SIDE as f64).ceil() as usize)
    }

    pub(crate) fn forecast(&self, setup: &SolverSetup) -> Forecast {
        let &SolverSetup { settings, ref cosmology, times, .. } = setup;
        let control = StepControl::new(setup.clock.clone(), settings);
        let full_side = control.full.side;
        let resolved_until = last_time_when(self.a, |a| self.side_needed(cosmology, a) < full_side as f64);
        let mut forecast = Forecast::new(setup, resolved_until, || self.finer_side(setup, FORECAST_MARGIN));
        forecast.add(self.a, START_WORK);
        let side_at = |a: f64| {
            let needed = GROWING_SIDE_RATIO * settings.accuracy.sqrt() * self.side_needed(cosmology, a).max(self.jeans);
            let grows = settings.grow_grid && settings.steps.is_none();
            control.smaller_sides().find(|&side| grows && side as f64 > needed).unwrap_or(full_side)
        };
        let end = forecast.end(setup);
        let mut a = self.a;
        for &target in times {
            while a < target.min(end) {
                let max_density = (1.0 - self.compression_at(cosmology, a).min(COLLAPSE)).powi(-2);
                let conditions = StepConditions {
                    a,
                    side: side_at(a),
                    scaled_speed: self.scaled_speed,
                    max_density,
                    departure: 0.0,
                };
                let count = match settings.steps {
                    Some(total) => total.saturating_sub(forecast.steps).max(1) as f64,
                    None => control.steps_to(target, &conditions),
                };
                // A long run is forecast many steps at a time, over which the limits barely change.
                let stride = (count / 100.0).ceil();
                a = if stride == count { target } else { a * (target / a).powf(stride / count) };
                forecast.steps += stride as u64;
                forecast.add(a, stride * (conditions.side as f64 / full_side as f64).powi(3));
            }
            if target <= end {
                forecast.add(target, SNAPSHOT_WORK);
            }
        }
        forecast
    }
}

/// The largest eigenvalue of the deformation tensor ∂ᵢ∂ⱼ∇⁻²δ. It is taken from the tensor's trace and norm, as if the
/// other two were equal, which they nearly are in a pancake.
fn max_compression(contrast: Modes<f32>, grid: Grid) -> f64 {
    let mut fft = Fft3::new(grid.side);
    let mut squares = vec![0.0; grid.cells()];
    for (i, j) in (0..3).flat_map(|i| (i..3).map(move |j| (i, j))) {
        let share = |mode: [i64; 3]| (mode[i] * mode[j]) as f64 / Modes::<f32>::square(mode).max(1) as f64;
        let component = fft.inverse_real(contrast.clone().scaled(share));
        let count = if i == j { 1.0 } else { 2.0 };
        squares.iter_mut().zip(component).for_each(|(sum, component)| *sum += count * component * component);
    }
    let eigenvalue = |(trace, square): (f32, f32)| (trace + (6.0 * square - 2.0 * trace * trace).max(0.0).sqrt()) / 3.0;
    fft.inverse_real(contrast).into_iter().zip(squares).map(eigenvalue).fold(0.0, f32::max).into()
}

/// The largest |∂S/∂x| + |∂S/∂y| + |∂S/∂z|, in fundamentals.
fn max_speed(phase: Modes<f32>, grid: Grid) -> f64 {
    let mut fft = Fft3::new(grid.side);
    let [x, y, z] = [0, 1, 2].map(|axis| fft.inverse_real(phase.clone().derivative(grid, axis)));
    let speeds = (x, y, z).into_par_iter().map(|(x, y, z)| x.abs() + y.abs() + z.abs());
    f64::from(speeds.reduce(|| 0.0, f32::max)) / grid.fundamental()
}
