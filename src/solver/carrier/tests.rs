//! Tests the carrier solver against the wave solver, and its integrator against known answers.

use std::f64::consts::TAU;
use std::sync::Arc;

use super::runge_kutta::{Integral, STAGES};
use super::step_size::MAX_RADIANS;
use super::*;
use crate::cosmology::Cosmology;
use crate::field::testing::distance;
use crate::field::{Complex, Grid, Lattice, Precision};
use crate::solver::SolverKind;

const START: f64 = 1.0 / 128.0;
const END: f64 = 0.05;

/// Three crossed waves. At the end, ψ needs a grid of about 64 and its envelope one of 24.
struct Waves(Grid);

impl Waves {
    fn polar(&self) -> (Vec<Complex<f64>>, Vec<f64>) {
        let value = |cell| {
            let [x, y, z] = self.0.node(cell).map(|i| TAU * i as f64 / self.0.side as f64);
            let delta = 0.02 * (x.cos() + (y + z + 1.0).cos() + 0.5 * (2.0 * z - x).sin());
            (Complex::from((1.0 + delta).sqrt()), 20.0 * delta)
        };
        (0..self.0.cells()).map(value).unzip()
    }
}

impl InitialState for Waves {
    fn wavefunction(&self, _: Precision) -> Result<Values> {
        let (amplitude, phase) = self.polar();
        Ok(Values::of_complex(amplitude.iter().zip(phase).map(|(z, phase)| z * Complex::cis(phase)).collect()))
    }

    fn particles(&self, _: usize, _: Precision) -> Result<Vec<Values>> {
        unreachable!("these solvers have none")
    }

    fn carrier_wave(&self, _: usize, _: Precision) -> Result<CarrierWave> {
        let (amplitude, phase) = self.polar();
        Ok(CarrierWave { envelope: Values::of_complex(amplitude), phase: Fft3::new(self.0.side).forward_real(&phase) })
    }

    fn linear_contrast(&self, _: Grid) -> Option<Modes<f32>> {
        None
    }
}

fn settings(side: usize, precision: Precision) -> SimulationSettings {
    SimulationSettings { solver: SolverKind::Carrier, precision, ..SimulationSettings::new(1.0, side, vec![END]) }
}

/// Runs to the end. If it `is_interrupted`, every step is followed by a snapshot and a restart.
fn finish(settings: &SimulationSettings, is_interrupted: bool) -> (Snapshot, Diagnostics) {
    let cosmology = &Cosmology::default();
    let setup = SolverSetup {
        settings,
        zoom: None,
        fields: &[],
        clock: Arc::new(*cosmology),
        cosmology: *cosmology,
        start: START,
        times: &[END],
    };
    let factory = settings.solver.factory();
    let mut solver = factory.start(&setup, &Waves(settings.full_grid()), Device::Cpu).unwrap();
    while solver.status().time < END {
        solver.step_towards(END).unwrap();
        if is_interrupted {
            solver.snapshot().unwrap();
            let SavedSolver { state, arrays } = solver.save().unwrap();
            let state = serde_json::from_str(&serde_json::to_string(&state).unwrap()).unwrap();
            solver = factory.resume(&setup, SavedSolver { state, arrays }, Device::Cpu).unwrap();
        }
    }
    assert!(!solver.status().unresolved);
    solver.snapshot().unwrap()
}

fn psi(snapshot: &Snapshot, side: usize) -> Vec<Complex<f64>> {
    Lattice { corner: [0.0; 3], grid: snapshot.grid.with_side(side) }.psi(snapshot)
}

#[test]
fn it_gives_the_psi_of_the_wave_solver_with_its_global_phase() {
    let wave = SimulationSettings { solver: SolverKind::Wave, accuracy: 2.0, ..settings(96, Precision::F64) };
    let truth = psi(&finish(&wave, false).0, 96);
    // The sides of 30 and 42 fill no vector and no band of lines.
    for (side, precision, accuracy, limit) in [(30, Precision::F32, 1.0, 5e-4), (42, Precision::F64, 4.0, 5e-6)] {
        let (snapshot, diagnostics) = finish(&SimulationSettings { accuracy, ..settings(side, precision) }, false);
        let error = distance(&psi(&snapshot, 96), &truth);
        assert!(error < limit, "{side}: {error:e}");
        assert!(diagnostics.mass_error < 2e-6 && diagnostics.energy_error.unwrap() < limit, "{diagnostics:?}");
    }
}

#[test]
fn it_converges_at_fourth_order() {
    let after =
        |steps| psi(&finish(&SimulationSettings { steps: Some(steps), ..settings(20, Precision::F64) }, false).0, 20);
    let truth = after(512);
    for pair in [32, 64, 128].map(|steps| distance(&after(steps), &truth)).windows(2) {
        assert!((pair[0] / pair[1]).log2() > 3.8, "{pair:?}");
    }
}

#[test]
fn restarts_snapshots_and_thread_counts_change_no_bit() {
    let on_threads = |threads, is_interrupted| {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
        pool.install(|| finish(&settings(48, Precision::F32), is_interrupted).0)
    };
    assert!(on_threads(1, false) == on_threads(3, true));
}

/// A mode of E only turns. A mode of S turns with the flow, and decays at the rate that the rest of the limit allows.
#[test]
fn no_mode_grows_within_the_limit_on_the_step() {
    let gain = |rate: Complex<f64>| {
        let [mut re, mut im] = [1.0, 0.0].map(Integral::new);
        for stage in STAGES {
            let change = rate * Complex::new(re.value, im.value);
            re.add(stage, change.re);
            im.add(stage, change.im);
        }
        re.value.hypot(im.value)
    };
    for share in (0..=20).map(|part| f64::from(part) / 20.0) {
        assert!(gain(Complex::new(0.0, share * MAX_RADIANS)) < 1.0 + 1e-5, "{share}");
        assert!(gain(Complex::new(-share, 1.0 - share) * MAX_RADIANS) < 1.0, "{share}");
    }
    assert!(gain(Complex::new(0.0, 1.1 * MAX_RADIANS)) > 1.0);
}
