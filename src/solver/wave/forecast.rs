//! Forecasts what a run will cost and how long its grid will resolve it, from linear theory and the solver's own step
//! control. The constants are fits to runs of 12³ to 256³, in boxes of 0.5 to 4 Mpc/h.

use std::f32::consts::TAU;

use itertools::izip;
use rayon::prelude::*;

use super::step_size::{StepConditions, StepControl};
use crate::analysis::linear::linear_phase;
use crate::analysis::{DensityStatistics, contrast};
use crate::cosmology::{Clock, Cosmology};
use crate::error::Result;
use crate::field::{Complex, Fft3, Grid, Modes, Precision};
use crate::solver::forecast::{FORECAST_SIDE, Forecast, NO_SIDE, last_time_when};
use crate::solver::{InitialState, SolverSetup};

/// The work of starting a run, in steps on the full grid.
const START_WORK: f64 = 4.0;
/// The work of taking a snapshot, in steps on the full grid.
const SNAPSHOT_WORK: f64 = 2.5;
/// The advised side is chosen for a time this many times later than the last snapshot, since a forecast may be off by a
/// tenth.
const ADVICE_MARGIN: f64 = 1.12;

/// What the forecast needs to know of a run's initial conditions.
pub(crate) struct InitialFlow {
    pub a: f64,
    /// The phase gradient, in fundamentals, that a thousandth of the mass exceeds on some axis.
    pub flow_wavenumber: f64,
    /// The Jeans wavenumber, in fundamentals.
    pub jeans: f64,
    pub max_contrast: f64,
    pub rms_contrast: f64,
    pub max_potential: f64,
}

/// A side that should resolve the whole of a run that its own grid resolves up to `resolved_until`. Without the run's
/// `flow`, a power law is used: the fastest flows need a side that grows about as a^1.5, and faster once halos form.
pub(crate) fn side_to_resolve(flow: Option<&InitialFlow>, setup: &SolverSetup, resolved_until: f64) -> usize {
    let cosmology = &setup.cosmology;
    let side = setup.settings.grid;
    let end = setup.end();
    let by_power_law = 1.1 * side as f64 * (end / resolved_until).powf(1.6);
    let needed = flow.map_or(by_power_law, |flow| {
        let shortfall = side as f64 / flow.side_needed(cosmology, resolved_until.max(flow.a));
        flow.side_needed(cosmology, ADVICE_MARGIN * end) * shortfall.max(1.0)
    });
    Grid::next_valid_side(needed.max(1.2 * side as f64).min(NO_SIDE as f64).ceil() as usize)
}

fn largest_magnitude(field: &[f32]) -> f64 {
    field.iter().fold(0.0, |largest, value| f64::max(largest, value.abs().into()))
}

impl InitialFlow {
    pub(crate) fn of(setup: &SolverSetup, initial: &dyn InitialState) -> Result<Self> {
        let grid = setup.settings.full_grid().with_side(FORECAST_SIDE);
        match initial.linear_contrast(grid) {
            Some(contrast) => Ok(Self::of_linear_contrast(setup, contrast, grid)),
            None => Ok(Self::of_wavefunction(setup, &initial.wavefunction(Precision::F32)?.into_complex())),
        }
    }

    fn of_linear_contrast(setup: &SolverSetup, contrast: Modes<f32>, grid: Grid) -> Self {
        let mut fft = Fft3::new(grid.side);
        let phase = linear_phase(contrast.clone(), grid, &setup.cosmology, setup.start);
        let [x, y, z] = [0, 1, 2].map(|axis| fft.inverse_real(phase.clone().derivative(grid, axis)));
        let wavenumbers = izip!(x, y, z).map(|(x, y, z)| x.abs().max(y.abs()).max(z.abs()) / grid.fundamental() as f32);
        let max_potential =
            largest_magnitude(&fft.inverse_real(phase)) / setup.cosmology.phase_per_potential(setup.start);
        Self::new(setup, wavenumbers.collect(), &fft.inverse_real(contrast), max_potential)
    }

    fn of_wavefunction(setup: &SolverSetup, psi: &[Complex<f32>]) -> Self {
        let grid = setup.settings.full_grid();
        let max_potential = largest_magnitude(&DensityStatistics::with_potential(psi, grid, &*setup.clock).1);
        let phase_step = |cell: usize, axis| (psi[grid.neighbour(cell, axis)] * psi[cell].conj()).arg().abs();
        let wavenumber =
            |cell| phase_step(cell, 0).max(phase_step(cell, 1)).max(phase_step(cell, 2)) * grid.side as f32 / TAU;
        // Every 13th cell is sampled. No side has that factor, so the sample does not line up with any plane.
        let wavenumbers = (0..grid.cells()).into_par_iter().step_by(13).map(wavenumber).collect();
        Self::new(setup, wavenumbers, &contrast(psi).0, max_potential)
    }

    /// `wavenumbers` are the phase gradients in a sample of the cells, in fundamentals.
    fn new(setup: &SolverSetup, mut wavenumbers: Vec<f32>, contrast: &[f32], max_potential: f64) -> Self {
        let rank = wavenumbers.len() * 999 / 1000;
        let squares: f64 = contrast.iter().map(|&delta| f64::from(delta).powi(2)).sum();
        Self {
            a: setup.start,
            flow_wavenumber: (*wavenumbers.select_nth_unstable_by(rank, f32::total_cmp).1).into(),
            jeans: setup.cosmology.jeans_wavenumber(setup.start) / setup.settings.full_grid().fundamental(),
            max_contrast: contrast.iter().copied().fold(0.0, f32::max).into(),
            rms_contrast: (squares / contrast.len() as f64).sqrt(),
            max_potential,
        }
    }

    /// Returns a function of a that gives the growth since the start, the highest peak's δ, and the flow's wavenumber.
    /// It follows linear theory: δ ∝ D, V ∝ D, and the phase ∝ βV.
    fn linear_theory(&self, cosmology: &Cosmology) -> impl Fn(f64) -> (f64, f64, f64) {
        let first_growth = cosmology.growth_factor(self.a);
        let first_carrier = cosmology.phase_per_potential(self.a);
        move |a| {
            let growth = cosmology.growth_factor(a) / first_growth;
            (
                growth,
                self.max_contrast.min(1.0) * growth,
                self.flow_wavenumber * growth * cosmology.phase_per_potential(a) / first_carrier,
            )
        }
    }

    /// The smallest side that resolves the run at `a`.
    fn side_needed(&self, cosmology: &Cosmology, a: f64) -> f64 {
        let (growth, peak, flow_wavenumber) = self.linear_theory(cosmology)(a);
        let rms = (self.rms_contrast * growth).min(peak / 2.0);
        let jeans = self.jeans * (a / self.a).powf(0.25);
        // Infall outruns linear theory as the highest peak nears collapse, and the peak narrows. A stronger
        // contrast is less disturbed by the same error in ψ.
        flow_wavenumber * (2.51 - 1.23 * rms + 0.159 * peak.powi(4)) + jeans * (0.5 + 0.876 * peak.powi(3)) + 4.1
    }

    pub(crate) fn forecast(&self, setup: &SolverSetup) -> Forecast {
        let &SolverSetup { settings, ref cosmology, times: scale_factors, .. } = setup;
        let control = StepControl::new(setup.clock.clone(), settings);
        let full_side = control.full.side;
        let linear = self.linear_theory(cosmology);
        let resolved_until = last_time_when(self.a, |a| self.side_needed(cosmology, a) < full_side as f64);
        let mut forecast = Forecast::new(setup, resolved_until, || side_to_resolve(Some(self), setup, resolved_until));
        let end = forecast.end(setup);
        forecast.add(self.a, START_WORK);
        if let Some((steps, &last)) = settings.steps.zip(scale_factors.last()) {
            let stride = cosmology.tau(self.a, last) / 32.0;
            (1..=32).for_each(|part| {
                forecast.add(cosmology.advance(self.a, f64::from(part) * stride), steps as f64 / 32.0)
            });
            forecast.add(last, SNAPSHOT_WORK);
            return Forecast { steps, ..forecast };
        }
        let side_at = |a: f64| {
            let needed = (linear(a).2 + 2.6 * settings.accuracy.sqrt()) / 0.285;
            control.smaller_sides().find(|&side| settings.grow_grid && side as f64 > needed).unwrap_or(full_side)
        };
        let mut a = self.a;
        for &target in scale_factors {
            while a < target.min(end) {
                let (growth, peak, _) = linear(a);
                let max_density =
                    (peak + 0.3 * peak.powi(4)).exp().min(full_side as f64 * 4.0).max(1.0 + self.max_contrast);
                let dtau_left = cosmology.tau(a, target);
                let conditions = StepConditions {
                    time: a,
                    side: side_at(a),
                    max_potential: self.max_potential * growth,
                    max_density,
                };
                let (splitting, count) = control.choose_step(dtau_left, &conditions);
                // A long run is forecast many steps at a time, over which the limits barely change.
                let stride = (count / 100.0).ceil();
                let next = if stride == count { target } else { cosmology.advance(a, dtau_left * stride / count) };
                let steps = stride * splitting.drifts.len() as f64;
                forecast.steps += steps as u64;
                forecast.add(next, steps * (side_at((a * next).sqrt()) as f64 / full_side as f64).powi(3));
                a = next;
            }
            if target <= end {
                forecast.add(target, SNAPSHOT_WORK);
            }
        }
        forecast
    }
}
