//! What `psistream plan` foresees of each run and of the whole.

use std::time::Instant;

use itertools::Itertools;
use rayon::prelude::*;
use serde::Serialize;

use super::Plan;
use super::resources::{disk, memory, run_memory};
use crate::cosmology::{Cosmology, half_mode_wavenumber};
use crate::dataset::{Case, Dataset, Run, Settings};
use crate::error::Result;
use crate::field::{Complex, Precision, Real};
use crate::initial::Method;
use crate::learn::step_seconds;
use crate::memory::BASE_BYTES;
use crate::solver::{Forecast, Simulation, Solver, side_to_reach};

/// Assumed, since a plan writes nothing: durable bytes a second, and seconds for each file.
const DISK_RATE: f64 = 700e6;
const FILE_SECONDS: f64 = 5e-4;
/// What a start from particles adds, in steps on the full grid.
const PARTICLE_WORK: f64 = 11.0;
/// The most runs that are forecast from their own seed.
const PROBES: usize = 400;

#[derive(Serialize)]
pub struct Cost {
    pub cases: Vec<CaseScales>,
    pub runs: Vec<RunCost>,
    pub total: Total,
}

/// Wavenumbers are in h/Mpc.
#[derive(Serialize)]
pub struct CaseScales {
    pub name: String,
    pub sigma8: Option<f64>,
    pub k_fundamental: f64,
    pub k_nyquist: f64,
    pub k_half_mode: f64,
    pub k_jeans_start: f64,
    pub k_jeans_end: f64,
}

#[derive(Serialize)]
pub struct RunCost {
    pub run_id: String,
    pub seed: u64,
    pub steps: u64,
    /// With every thread to itself.
    pub seconds: f64,
    pub memory_bytes: u64,
    pub disk_bytes: u64,
    pub files: u64,
    /// The scale factor up to which the grid should hold.
    pub resolved_until: f64,
    pub stops_unresolved: bool,
    /// False if the figures are those of another seed of the same case, as in a very large plan.
    pub from_own_seed: bool,
}

#[derive(Serialize)]
pub struct Total {
    pub runs: usize,
    pub threads: usize,
    pub seconds: f64,
    pub training_seconds: Option<f64>,
    pub memory_bytes: u64,
    pub disk_bytes: u64,
    pub files: u64,
    /// A grid that should hold every run to its last snapshot. It may be over the limit.
    pub grid_needed: usize,
}

/// Seconds for each cell of a step, timed here on a small grid.
fn cell_seconds<T: Real>() -> f64 {
    let settings = Simulation { steps: Some(1000), ..Simulation::new(1.0, 64, Vec::new()) };
    let cells = settings.full_grid().cells();
    let mut solver = Solver::new(vec![Complex::from(T::one()); cells], 0.1, Cosmology::default(), &settings);
    let mut step = |_| {
        let began = Instant::now();
        solver.step_towards(0.2);
        began.elapsed().as_secs_f64()
    };
    (0..21).map(&mut step).sorted_by(f64::total_cmp).nth(10).unwrap_or_default() / cells as f64
}

impl Cost {
    pub fn of(plan: &Plan) -> Result<Self> {
        let by_case = plan.runs.iter().into_group_map_by(|run| &run.case.name);
        let precisions = plan.runs.iter().map(|run| run.case.settings.simulation.precision).sorted().dedup();
        let speed = |precision| {
            (precision, if precision == Precision::F32 { cell_seconds::<f32>() } else { cell_seconds::<f64>() })
        };
        let speeds: std::collections::BTreeMap<_, _> = precisions.map(speed).collect();
        let mut runs = Vec::new();
        let mut grid_needed = 0;
        for members in plan.manifest.cases.iter().map(|entry| &by_case[&entry.case.name]) {
            let case = &members[0].case;
            let Settings { cosmology, simulation, .. } = &case.settings;
            let probes = (PROBES * 200 / case.scale_factors.len().max(200) / by_case.len()).clamp(1, members.len());
            let end = case.scale_factors[case.scale_factors.len() - 1];
            let forecast = |run: &&Run| {
                let flow = plan.source(run).flow(run)?;
                let forecast = flow.forecast(*cosmology, simulation, &case.scale_factors);
                let finer = || side_to_reach(Some(&flow), cosmology, simulation.grid, forecast.resolved_until, end);
                let side = if forecast.resolved_until < end { finer() } else { simulation.grid };
                Ok((forecast, side))
            };
            let forecasts = members[..probes].par_iter().map(forecast).collect::<Result<Vec<_>>>()?;
            let cost = |(index, run): (usize, &&Run)| {
                RunCost::new(run, &forecasts[index % probes].0, speeds[&simulation.precision], index < probes)
            };
            runs.extend(members.iter().enumerate().map(cost));
            grid_needed = forecasts.iter().map(|(_, side)| *side).fold(grid_needed, usize::max);
        }

        let stored = plan
            .train
            .as_ref()
            .and_then(|train| train.dataset.as_ref())
            .map(|path| Dataset::at(path).manifest())
            .transpose()?;
        let all = stored.map_or_else(|| plan.runs.clone(), |manifest| manifest.runs());
        let training = plan.train.as_ref().zip(all.first());
        let training_seconds =
            training.map(|(train, run)| train.steps as f64 * step_seconds(train, run.case.settings.simulation.grid));
        let total = Total {
            runs: runs.len(),
            threads: rayon::current_num_threads(),
            seconds: runs.iter().map(|run| run.seconds).chain(training_seconds).sum(),
            training_seconds,
            memory_bytes: memory(plan, &plan.runs, &all) as u64,
            disk_bytes: runs.iter().fold(0, |sum, run| run.disk_bytes.saturating_add(sum)),
            files: runs.iter().map(|run| run.files).sum(),
            grid_needed,
        };
        Ok(Self { cases: plan.manifest.cases.iter().map(|entry| CaseScales::new(&entry.case)).collect(), runs, total })
    }
}

impl RunCost {
    fn new(run: &Run, forecast: &Forecast, cell_seconds: f64, from_own_seed: bool) -> Self {
        let case = &run.case;
        let grid = run.case.settings.simulation.full_grid();
        let (bytes, files) = disk(case, forecast.snapshots);
        let is_particles = case.settings.initial.as_ref().is_some_and(|initial| initial.method == Method::Particles);
        let work = forecast.work + if is_particles { PARTICLE_WORK } else { 0.0 };
        // A grid that outgrows the caches costs more for each cell.
        let computing = work * grid.cells() as f64 * cell_seconds * (grid.n as f64 / 64.0).powf(0.3).clamp(1.0, 1.8);
        let writing = bytes / DISK_RATE + files as f64 * FILE_SECONDS;
        Self {
            run_id: run.id.clone(),
            seed: run.realization.seed,
            steps: forecast.steps,
            seconds: computing.hypot(writing),
            memory_bytes: (BASE_BYTES + run_memory(case)) as u64,
            disk_bytes: bytes as u64,
            files,
            resolved_until: forecast.resolved_until,
            stops_unresolved: case.scale_factors.last() > Some(&forecast.resolved_until),
            from_own_seed,
        }
    }
}

impl CaseScales {
    fn new(case: &Case) -> Self {
        let Settings { cosmology, simulation, .. } = &case.settings;
        let grid = simulation.full_grid();
        Self {
            name: case.name.clone(),
            sigma8: case.sigma8,
            k_fundamental: grid.fundamental(),
            k_nyquist: grid.nyquist(),
            k_half_mode: half_mode_wavenumber(cosmology),
            k_jeans_start: cosmology.jeans_wavenumber(case.start()),
            k_jeans_end: cosmology.jeans_wavenumber(case.scale_factors[case.scale_factors.len() - 1]),
        }
    }
}
