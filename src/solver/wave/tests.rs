//! Tests the solver against known solutions.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::f64::consts::{PI, TAU};

use super::splitting::FOURTH_ORDER;
use super::*;
use crate::analysis::Scorer;
use crate::analysis::linear::LinearModes;
use crate::cosmology::{Axes, AxisLabel, Clock, Cosmology, H0};
use crate::field::squared_moduli;
use crate::field::testing::{distance, noise};
use crate::field::{Field, Grid, complex, resample};

const START: f64 = 1.0 / 128.0;

/// Three crossed waves, which a grid of 32 resolves up to about a = 0.05.
fn waves<T: Real>(side: usize) -> Vec<Complex<T>> {
    let grid = Grid::new(side, 1.0);
    let value = |cell| {
        let [x, y, z] = grid.node(cell).map(|i| TAU * i as f64 / side as f64);
        let delta = 0.02 * (x.cos() + (y + z + 1.0).cos() + 0.5 * (2.0 * z - x).sin());
        complex(Complex::from_polar((1.0 + delta).sqrt(), 8.0 * delta))
    };
    (0..grid.cells()).map(value).collect()
}

fn settings(side: usize) -> SimulationSettings {
    SimulationSettings::new(1.0, side, Vec::new())
}

fn run_to(solver: &mut dyn Solver, time: f64) -> (Snapshot, Diagnostics) {
    while solver.status().time < time {
        solver.step_towards(time).unwrap();
    }
    solver.snapshot().unwrap()
}

fn clock() -> Arc<dyn Clock> {
    Arc::new(Cosmology::default())
}

fn solver<T: Real>(settings: &SimulationSettings) -> WaveSolver<T> {
    WaveSolver::new(waves(settings.grid), START, clock(), settings)
}

fn psi(snapshot: &Snapshot) -> Vec<Complex<f64>> {
    snapshot.values(Field::PSI).clone().into_complex()
}

#[test]
fn each_splitting_converges_at_its_order() {
    let after = |splitting, steps: usize| {
        let mut solver = solver::<f64>(&SimulationSettings { grow_grid: false, ..settings(16) });
        let dtau = Cosmology::default().tau(START, 0.045) / steps as f64;
        (0..steps).for_each(|_| _ = solver.step(splitting, dtau));
        psi(&solver.snapshot().unwrap().0)
    };
    let truth = after(&FOURTH_ORDER, 600);
    for (splitting, order, steps) in [(&LEAPFROG, 2.0, [40, 80, 160]), (&FOURTH_ORDER, 4.0, [24, 48, 96])] {
        for pair in steps.map(|steps| distance(&after(splitting, steps), &truth)).windows(2) {
            let fitted = (pair[0] / pair[1]).log2();
            assert!((fitted - order).abs() < 0.1 * order, "order {fitted}, not {order}");
        }
    }
}

/// The error in the amplitude of one faint mode, relative to its initial amplitude.
fn linear_mode_error<T: Real>(mode: usize) -> f64 {
    let cosmology = Cosmology { omega_m: 1.0, ..Cosmology::default() };
    let side = 64;
    let end = 0.02;
    let grid = Grid::new(side, 1.0);
    let k = TAU * mode as f64;
    let growth = |a: f64| {
        let x = cosmology.hbar_over_m() * k * k / (H0 * a.sqrt());
        (3.0 / (x * x) - 1.0) * x.cos() + 3.0 / x * x.sin()
    };
    let scale = 1e-4 / growth(START).abs().max(1.0);
    let rate =
        (growth(START * 1.00001) - growth(START / 1.00001)) / (2.0 * 1.00001f64.ln()) * cosmology.dlna_dtau(START);
    let wave = |cell: usize| (k * grid.node(cell)[1] as f64 * grid.spacing()).cos();
    let value = |cell| {
        let delta = scale * growth(START) * wave(cell);
        let phase = scale * rate * wave(cell) / (cosmology.hbar_over_m() * k * k);
        complex::<T>(Complex::from_polar((1.0 + delta).sqrt(), phase))
    };
    let mut solver =
        WaveSolver::new((0..grid.cells()).map(value).collect(), START, Arc::new(cosmology), &settings(side));
    let psi = psi(&run_to(&mut solver, end).0);
    // In f64, even the faint second harmonic of the shortest mode needs the full grid.
    assert!(solver.state.side < side || T::EPSILON < 1e-10, "the test is of the growing grid");
    let amplitude = psi.iter().enumerate().map(|(cell, &z)| (z.norm_sqr() - 1.0) * wave(cell)).sum::<f64>();
    (2.0 * amplitude / grid.cells() as f64 - scale * growth(end)).abs() / 1e-4
}

#[test]
fn a_faint_mode_follows_linear_theory_on_both_sides_of_the_jeans_scale() {
    // The Jeans wavenumber goes from 8.4 to 10.7 fundamentals.
    for mode in [1, 3, 9, 14] {
        let single = linear_mode_error::<f32>(mode);
        let double = linear_mode_error::<f64>(mode);
        assert!(single < 5e-3 && double < 1e-3, "mode {mode}: {single:e}, {double:e}");
    }
}

/// The ground state for ħ = m = G = 1 and ψ(0) = 1, at radii `STEP` apart, by shooting.
fn soliton_profile() -> (Vec<f64>, f64) {
    const STEP: f64 = 1e-3;
    let mut low = -10.0;
    let mut high = 0.0;
    let mut profile = Vec::new();
    for _ in 0..55 {
        // With u = rψ and w = r(V − E): u'' = 2wu/r and w'' = 4πu²/r.
        let centre = 0.5 * (low + high);
        let mut u = [0.0, STEP];
        let mut w = [0.0, centre * STEP];
        profile = vec![1.0];
        loop {
            let r = STEP * profile.len() as f64;
            if u[1] < 0.0 || u[1] / r > profile[profile.len() - 1] + 1e-12 {
                *if u[1] < 0.0 { &mut low } else { &mut high } = centre;
                break;
            }
            profile.push(u[1] / r);
            let curve = [2.0 * w[1] * u[1] / r, 4.0 * PI * u[1] * u[1] / r].map(|second| second * STEP * STEP);
            u = [u[1], 2.0 * u[1] - u[0] + curve[0]];
            w = [w[1], 2.0 * w[1] - w[0] + curve[1]];
        }
    }
    (profile, STEP)
}

/// A box that does not expand, with ħ/m = G = 1. Its time is τ itself.
struct StaticClock {
    mean_density: f64,
}

impl Clock for StaticClock {
    fn axes(&self) -> Axes {
        Axes {
            time: AxisLabel { name: "t", units: "1", long_name: "time" },
            length_units: "1",
            position_name: "position",
        }
    }

    fn hbar_over_m(&self) -> f64 {
        1.0
    }

    fn poisson_coefficient(&self) -> f64 {
        4.0 * PI * self.mean_density
    }

    fn tau(&self, from: f64, to: f64) -> f64 {
        to - from
    }

    fn advance(&self, time: f64, dtau: f64) -> f64 {
        time + dtau
    }

    fn scale_factor(&self, _: f64) -> f64 {
        1.0
    }

    fn dlna_dtau(&self, _: f64) -> f64 {
        0.0
    }

    fn tau_to_expand(&self, _: f64, _: f64) -> f64 {
        f64::INFINITY
    }
}

#[test]
fn on_a_static_clock_the_soliton_is_stationary_and_turns_at_its_frequency() {
    let grid = Grid::new(96, 24.0);
    let (profile, step) = soliton_profile();
    let radius = |cell| grid.node(cell).map(|i| (i as f64 * grid.spacing() - 12.0).powi(2)).iter().sum::<f64>().sqrt();
    let value = |cell| Complex::from(profile.get((radius(cell) / step).round() as usize).map_or(0.0, |&value| value));
    let mut start: Vec<Complex<f64>> = (0..grid.cells()).map(value).collect();
    let mean = analysis::normalise(&mut start, grid);
    let mass = mean * grid.box_size.powi(3);
    assert!((mass - 3.883).abs() < 2e-3, "{mass}");

    let settings = SimulationSettings::new(grid.box_size, grid.side, Vec::new());
    let mut solver = WaveSolver::new(start, 0.0, Arc::new(StaticClock { mean_density: mean }), &settings);
    for time in [0.3, 0.6, 0.9, 1.2, 1.5] {
        let diagnostics = run_to(&mut solver, time).1;
        assert!((diagnostics.max_density * mean - 1.0).abs() < 0.01, "{time}: {}", diagnostics.max_density * mean);
        assert!(diagnostics.energy_error.unwrap() < 1e-3 && !solver.status().unresolved, "{time}: {:?}", solver.state);
    }
    let centre = psi(&solver.snapshot().unwrap().0)[grid.cell([48; 3])];
    // A periodic box raises the potential by Madelung's 2.837·M/L.
    let frequency = centre.arg() / 1.5 + 2.837 * mass / grid.box_size;
    assert!((frequency - 2.454).abs() < 0.01, "{frequency}");
}

#[test]
fn small_ripples_follow_the_linear_baseline_on_both_sides_of_the_jeans_scale() {
    let grid = Grid::new(16, 0.5);
    let cosmology = Cosmology::default();
    let ripples = resample(&noise::<f32>(512, 3), 8, 16, Nyquist::Drop);
    let mut psi: Vec<_> = ripples.iter().map(|z| 1.0 + 2e-4 * z).collect();
    analysis::normalise(&mut psi, grid);
    let start = analysis::wave_snapshot(psi.clone(), grid, 0.01, &cosmology);
    let truth =
        run_to(&mut WaveSolver::new(psi, start.time, clock(), &SimulationSettings::new(0.5, 16, Vec::new())), 0.04).0;
    let truth = squared_moduli(truth.psi());
    let error = |estimate: &Snapshot| Scorer::new(&truth, grid).score(&squared_moduli(estimate.psi())).density_error;
    assert!(error(&LinearModes::snapshot(&start, 0.04, &cosmology)) < 0.01 && error(&start) > 0.5);
}

#[test]
fn the_growing_grid_matches_the_full_one_and_conserves_mass_and_energy() {
    let converged = SimulationSettings { grow_grid: false, accuracy: 2.0, ..settings(48) };
    let truth = run_to(&mut solver::<f64>(&converged), 0.07).0;
    let mut single = solver::<f32>(&settings(48));
    let mut double = solver::<f64>(&settings(48));
    assert_eq!(single.state.side, 16);
    let (single_end, single_diagnostics) = run_to(&mut single, 0.07);
    let (double_end, double_diagnostics) = run_to(&mut double, 0.07);
    assert!(single.state.side > 24 && !single.state.unresolved, "{:?}", single.state);
    assert!(distance(&psi(&single_end), &psi(&truth)) < 5e-4 && distance(&psi(&double_end), &psi(&truth)) < 2e-4);
    assert!(
        single_diagnostics.mass_error < 2e-5 && double_diagnostics.mass_error < 1e-10,
        "{single_diagnostics:?} {double_diagnostics:?}"
    );
    assert!(single_diagnostics.energy_error.unwrap() < 1e-4 && double_diagnostics.energy_error.unwrap() < 1e-4);
}

#[test]
fn the_energy_error_shows_steps_that_are_too_long() {
    let error = |steps| {
        let settings = SimulationSettings { steps: Some(steps), ..settings(32) };
        run_to(&mut solver::<f64>(&settings), 0.04).1.energy_error.unwrap()
    };
    assert!(error(4) > 1e-2 && error(400) < 1e-4, "{} {}", error(4), error(400));
}

#[test]
fn close_snapshots_take_one_leapfrog_step_each_and_stay_right() {
    let mut close = solver::<f64>(&settings(32));
    let mut direct = solver::<f64>(&settings(32));
    run_to(&mut close, 0.04);
    let before = close.state.steps;
    let last = (1..=50).map(|i| run_to(&mut close, 0.04 + 1e-5 * f64::from(i)).0).last().unwrap();
    assert_eq!(close.state.steps, before + 50);
    assert!(distance(&psi(&last), &psi(&run_to(&mut direct, last.time).0)) < 1e-4);
}

#[test]
fn restarts_snapshots_and_thread_counts_change_no_bit() {
    let finish = |threads, interrupted: bool| {
        let work = || {
            let mut solver = solver::<f32>(&settings(48));
            while solver.state.time < 0.07 {
                solver.step_towards(0.07).unwrap();
                if interrupted {
                    solver.snapshot().unwrap();
                    let SavedSolver { state, arrays } = solver.save().unwrap();
                    let state = serde_json::from_str(&serde_json::to_string(&state).unwrap()).unwrap();
                    solver = WaveSolver::resume(SavedSolver { state, arrays }, clock(), &settings(48)).unwrap();
                }
            }
            solver.snapshot().unwrap().0
        };
        rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap().install(work)
    };
    assert!(finish(1, false) == finish(3, true));
}

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct CountingAllocator;

// SAFETY: it only counts, and leaves the work to the system's allocator.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise is passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise is passed on.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

#[test]
fn stepping_allocates_nothing() {
    rayon::ThreadPoolBuilder::new().num_threads(1).build().unwrap().install(|| {
        let mut solver = solver::<f32>(&SimulationSettings { grow_grid: false, ..settings(32) });
        let before = ALLOCATIONS.get();
        (0..3).for_each(|_| solver.step_towards(0.05).unwrap());
        assert!(before > 0 && ALLOCATIONS.get() == before);
    });
}
