//! Gives a run's initial conditions to its solver, and asks the solver for forecasts from them.

use rayon::prelude::*;

use super::case::Run;
use crate::analysis::phase::smooth_phase;
use crate::analysis::{MAX_GRID_ERROR, Resolution, wave_snapshot};
use crate::cosmology::{Clock, Cosmology};
use crate::error::{Error, Result};
use crate::field::{CarrierWave, Complex, Grid, Modes, Particles, Precision, Real, Snapshot, Values};
use crate::initial::{InitialConditions, InitialSettings, Method};
use crate::solver::{Forecast, InitialState};

/// No void is as empty as this before streams have crossed.
const MIN_ONE_STREAM_DENSITY: f64 = 0.02;

pub(crate) struct RunStart<'a> {
    pub run: &'a Run,
    pub initial: &'a InitialConditions,
}

impl RunStart<'_> {
    fn settings(&self) -> &InitialSettings {
        self.run.case.settings.initial.as_ref().expect("imported runs have no initial conditions")
    }
}

/// Factors ψ at the scale factor `a` into an envelope and a carrier phase.
pub(super) fn factor(psi: Values, grid: Grid, a: f64, cosmology: &Cosmology) -> CarrierWave {
    let phase = Values::of(smooth_phase(psi.clone().into_complex(), grid, a, cosmology));
    with_precision!(psi.precision(), T => CarrierWave::of_psi::<T>(psi.into_complex(), phase.into_vec(), grid.side))
}

/// Refuses a wave that particles cannot stand for. Where streams cross, they interfere, and the density has zeros.
fn check_one_stream<T: Real>(envelope: &[Complex<T>], grid: Grid) -> Result<()> {
    let has_zeros = envelope.par_iter().any(|z| z.norm_sqr().wide() < MIN_ONE_STREAM_DENSITY);
    if has_zeros || Resolution::measure(envelope, grid).grid_error > MAX_GRID_ERROR {
        let problem = "particles need a flow that is one stream, and that the file's grid resolves";
        return Err(Error::setting("initial.file", problem, "give an earlier snapshot, or use the wave solver"));
    }
    Ok(())
}

impl InitialState for RunStart<'_> {
    fn wavefunction(&self, precision: Precision) -> Result<Values> {
        let Run { case, realization, .. } = self.run;
        match self.initial {
            InitialConditions::Wavefunction(read) => read(case.grid(), precision),
            InitialConditions::Spectrum(spectrum) => with_precision!(precision, T => {
                let psi = self.settings().wavefunction::<T>(spectrum, *realization, case.grid(), &case.settings.cosmology);
                psi.map(Values::of_complex)
            }),
        }
    }

    fn carrier_wave(&self, side: usize, precision: Precision) -> Result<CarrierWave> {
        let Run { case, realization, .. } = self.run;
        match self.initial {
            InitialConditions::Wavefunction(read) => {
                Ok(factor(read(case.grid(), precision)?, case.grid(), case.start(), &case.settings.cosmology))
            }
            InitialConditions::Spectrum(spectrum) => with_precision!(precision, T => {
                let grid = case.grid().with_side(side);
                let cosmology = &case.cosmology_of_matter();
                let (amplitude, phase) =
                    self.settings().amplitude_and_phase::<T>(spectrum, *realization, grid, cosmology)?;
                Ok(CarrierWave { envelope: Values::of_complex(amplitude), phase: phase.converted(1.0) })
            }),
        }
    }

    fn particles(&self, side: usize, precision: Precision) -> Result<Vec<Values>> {
        let Run { case, realization, .. } = self.run;
        let cosmology = &case.cosmology_of_matter();
        let grid = case.grid().with_side(side);
        with_precision!(precision, T => {
            if let (InitialConditions::Spectrum(spectrum), Method::Particles) = (self.initial, self.settings().method) {
                let particles = self.settings().displaced_particles::<T>(spectrum, *realization, grid, cosmology)?;
                return Ok(particles.into_arrays());
            }
            let wave = self.carrier_wave(side, precision)?.resized(side);
            if !case.is_drawn_from_spectrum() {
                check_one_stream(wave.envelope.as_complex::<T>(), grid)?;
            }
            Ok(Particles::<T>::of_wave(&wave, grid.box_size, cosmology.hbar_over_m()).into_arrays())
        })
    }

    fn linear_contrast(&self, grid: Grid) -> Option<Modes<f32>> {
        let InitialConditions::Spectrum(spectrum) = self.initial else { return None };
        Some(self.settings().contrast(spectrum, grid, self.run.realization))
    }
}

impl Run {
    pub(crate) fn forecast(&self, initial: &InitialConditions) -> Result<Forecast> {
        self.case.solver().forecast(&self.case.solver_setup(), &RunStart { run: self, initial })
    }

    /// A grid side that should resolve the whole run, given that its own grid resolved it up to `resolved_until`.
    pub(crate) fn side_needed(&self, initial: Option<&InitialConditions>, resolved_until: f64) -> usize {
        let start = initial.map(|initial| RunStart { run: self, initial });
        self.case.solver().side_needed(
            &self.case.solver_setup(),
            start.as_ref().map(|start| start as _),
            resolved_until,
        )
    }

    /// The initial ψ and V, in single precision, as the networks take them.
    pub(crate) fn initial_wave(&self, initial: &InitialConditions) -> Result<Snapshot> {
        let psi = RunStart { run: self, initial }.wavefunction(Precision::F32)?.into_complex::<f32>();
        Ok(wave_snapshot(psi, self.case.grid(), self.case.start(), &*self.case.clock()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cosmology::Spectrum;
    use crate::field::Device;
    use crate::initial::Realization;
    use crate::simulation::case::{Case, CaseSettings};
    use crate::simulation::{NextAction, Origin, Simulation};
    use crate::solver::SimulationSettings;

    /// The progress display estimates the time left from the forecast's share of the work.
    #[test]
    fn the_forecast_follows_the_work_that_a_run_has_done() {
        let cosmology = Cosmology { h: 0.7, omega_b: 0.045, ..Cosmology::default() };
        for (steps, first) in [(None, 1), (Some(400), 8)] {
            let times: Vec<_> = (first..=8).map(|i| 0.01 * f64::from(i)).collect();
            let simulation =
                SimulationSettings { steps, accuracy: 2.0, ..SimulationSettings::new(1.0, 64, times.clone()) };
            let initial = Some(InitialSettings::default());
            let case = Case::new(CaseSettings::new(cosmology, simulation, initial), times);
            let initial = InitialConditions::Spectrum(case.tabulate(&Spectrum::builtin(cosmology).unwrap()));
            let run = Run { id: String::new(), realization: Realization::default(), case: case.into() };
            let forecast = run.forecast(&initial).unwrap();
            let mut simulation = Simulation::new(run, &initial, Origin::default(), Device::Cpu)
                .unwrap()
                .with_snapshots(Vec::new())
                .with_forced_snapshots(usize::MAX);
            let mut history = Vec::new();
            let mut work = 0.0;
            while simulation.next_action() == NextAction::Step {
                let before = simulation.progress().steps;
                simulation.step_until(|| true).unwrap();
                let values = simulation.restart_point().unwrap().solver.arrays[0].bytes().len();
                work += (simulation.progress().steps - before) as f64 * values as f64;
                history.push((simulation.time(), work));
            }
            let worst = history
                .iter()
                .map(|&(time, done)| (forecast.fraction_done(time) - done / work).abs())
                .fold(0.0, f64::max);
            assert!(worst < 0.2, "{steps:?}: {worst}");
        }
    }
}
