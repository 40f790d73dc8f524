//! Estimates the cost of each run and of the whole pipeline, for `psistream plan`.

use std::collections::{BTreeMap, HashMap};

use itertools::Itertools;
use rayon::prelude::*;
use serde::Serialize;

use super::Plan;
use super::alternative::{SolverAdvice, alternative_solver, fits_in_memory};
use super::resources::{disk_usage, job_memory, run_memory};
use crate::cosmology::half_mode_wavenumber;
use crate::dataset::{Block, Dataset};
use crate::error::Result;
use crate::field::Precision;
use crate::memory::{self, BASE_BYTES};
use crate::model::{Task, TrainSettings};
use crate::simulation::{Case, CaseSettings, Run, RunList, seconds_per_cell};
use crate::solver::{FORECAST_SIDE, Forecast, SolverKind};
use crate::storage::Location;

/// The disk's speed, in durable bytes a second and in seconds for each file. Both are assumed, since a plan writes
/// nothing.
const DISK_RATE: f64 = 700e6;
const FILE_SECONDS: f64 = 5e-4;
/// The extra work of initial conditions from particles, in steps on the full grid.
const PARTICLE_WORK: f64 = 11.0;
/// The largest number of runs that are forecast from their own seed.
const MAX_FORECASTS: usize = 400;

/// What a pipeline should cost, and how long its grid should resolve it. `psistream plan` prints it.
#[derive(Debug, Serialize)]
pub struct Cost {
    /// The scales of each case.
    pub cases: Vec<CaseScales>,
    /// The cost of each run.
    pub runs: Vec<RunCost>,
    /// The cost of the whole.
    pub total: TotalCost,
}

/// The scales that matter in one case. Wavenumbers are in h/Mpc.
#[derive(Debug, Serialize)]
pub struct CaseScales {
    /// The case's name, which is empty without a sweep.
    pub name: String,
    /// The σ8 of its spectrum, where that is known.
    pub sigma8: Option<f64>,
    /// The wavenumber of the longest mode of the box.
    pub k_fundamental: f64,
    /// The wavenumber of the shortest mode of the grid.
    pub k_nyquist: f64,
    /// Where the fuzzy cutoff halves the transfer function.
    pub k_half_mode: f64,
    /// The Jeans wavenumber at the start.
    pub k_jeans_start: f64,
    /// The Jeans wavenumber at the last snapshot.
    pub k_jeans_end: f64,
}

/// What one run should cost.
#[derive(Debug, Serialize)]
pub struct RunCost {
    /// The run's id.
    pub run_id: String,
    /// Its seed.
    pub seed: u64,
    /// The number of its steps, as the `runs` table counts them.
    pub steps: u64,
    /// The number of snapshots that it should make.
    pub snapshots: usize,
    /// Its wall time, with every thread to itself.
    pub seconds: f64,
    /// Its peak memory.
    pub memory_bytes: u64,
    /// The size of its files.
    pub disk_bytes: u64,
    /// The number of its own files, which leaves out those that it shares with other runs.
    pub files: u64,
    /// The scale factor up to which the run should be resolved. That is not foreseen for a zoom.
    pub resolved_until: Option<f64>,
    /// Whether the run should become unresolved before its last snapshot.
    pub stops_unresolved: bool,
    /// False if the figures are those of another seed of the same case, as in a very large plan.
    pub from_own_seed: bool,
}

/// What a whole pipeline should cost.
#[derive(Debug, Serialize)]
pub struct TotalCost {
    /// The number of runs.
    pub runs: usize,
    /// The number of threads that the times assume.
    pub threads: usize,
    /// The wall time, including training.
    pub seconds: f64,
    /// The wall time of training, if there is any.
    pub training_seconds: Option<f64>,
    /// The peak memory.
    pub memory_bytes: u64,
    /// The size of the runs' files.
    pub disk_bytes: u64,
    /// The number of the runs' files.
    pub files: u64,
    /// A grid side that should resolve every run to its last snapshot. It may be over [`MAX_GRID`](crate::MAX_GRID).
    pub grid_needed: usize,
    /// Whether a run that stops unresolved is a failure. For refine it is not.
    pub must_finish: bool,
    /// The memory that a process may use here.
    pub memory_limit_bytes: u64,
    /// Where runs become unresolved or do not fit in memory, another solver that should do in far less.
    pub alternative: Option<SolverAdvice>,
}

impl Cost {
    pub(crate) fn of(plan: &Plan) -> Result<Self> {
        let by_case =
            plan.runs.by_case().into_iter().map(|(case, positions)| (&case.name, positions)).collect::<HashMap<_, _>>();
        let solver_of = |case: &Case| (case.settings.simulation.solver, case.settings.simulation.precision);
        let solvers = plan.manifest.cases.iter().map(|entry| solver_of(&entry.case)).sorted().dedup();
        let speed = |(kind, precision)| Ok(((kind, precision), seconds_per_cell(kind, precision)?));
        let speeds = solvers.map(speed).collect::<Result<BTreeMap<_, _>>>()?;
        let mut runs = Vec::new();
        let mut grid_needed = 0;
        let mut short_cases = Vec::new();
        for case in plan.manifest.cases.iter().map(|entry| &entry.case) {
            let members = plan.runs.select(by_case[&case.name].iter().copied());
            let forecast_work = (case.times.len() / 200)
                .max((case.solver().forecast_side(&case.solver_setup()) / FORECAST_SIDE).pow(2));
            let count = (MAX_FORECASTS / forecast_work / by_case.len()).clamp(1, members.len());
            let forecast = |run: Run| run.forecast(&plan.initial_conditions(&run.case)?);
            let forecasts =
                (0..count).into_par_iter().map(|run| forecast(members.get(run))).collect::<Result<Vec<_>>>()?;
            let cost = |(index, run): (usize, Run)| {
                let start = plan.origin(&run)?.states.last().map(|state| state.time);
                Ok(RunCost::new(&run, &forecasts[index % count], start, speeds[&solver_of(case)], index < count))
            };
            runs.extend(members.iter().enumerate().map(cost).collect::<Result<Vec<_>>>()?);
            let side = forecasts.iter().map(|forecast| forecast.side_needed).fold(0, usize::max);
            grid_needed = grid_needed.max(side);
            if plan.trainings.is_empty() && (side > case.grid().side || !fits_in_memory(case, side)) {
                short_cases.push((side, members));
            }
        }

        let training_manifest = plan
            .train()
            .and_then(|train| train.dataset.as_ref())
            .map(|path| Dataset::new(Location::new(path)).manifest())
            .transpose()?;
        let all_runs = training_manifest.map_or_else(|| plan.runs.clone(), |manifest| manifest.into_runs());
        #[cfg(feature = "train")]
        let training_seconds = match plan.train().zip(all_runs.cases().next()) {
            Some((first, case)) => {
                let steps =
                    |train: &TrainSettings| train.steps as f64 * crate::train::step_seconds(train, case.grid().side);
                Some(plan.trainings.iter().map(steps).sum::<f64>() + cheap_runs_seconds(first, &all_runs)?)
            }
            None => None,
        };
        #[cfg(not(feature = "train"))]
        let training_seconds = None;
        let catalog_files = Block::all(&plan.runs).len() as u64 * if plan.halos.is_some() { 5 } else { 3 };
        let hardest = short_cases.into_iter().max_by_key(|&(side, ..)| side);
        let total = TotalCost {
            runs: runs.len(),
            threads: rayon::current_num_threads(),
            seconds: runs.iter().map(|run| run.seconds).chain(training_seconds).sum(),
            training_seconds,
            memory_bytes: job_memory(plan, &plan.runs, &all_runs) as u64,
            disk_bytes: runs.iter().fold(0, |sum, run| run.disk_bytes.saturating_add(sum)),
            files: runs.iter().map(|run| run.files).sum::<u64>() + catalog_files,
            grid_needed,
            must_finish: plan.train().is_none_or(TrainSettings::needs_whole_runs),
            memory_limit_bytes: memory::limit(),
            alternative: hardest.and_then(|(side, members)| {
                alternative_solver(members.iter(), |case| plan.initial_conditions(case), side)
            }),
        };
        Ok(Self { cases: plan.manifest.cases.iter().map(|entry| CaseScales::new(&entry.case)).collect(), runs, total })
    }
}

/// The seconds of the cheap runs that refine makes, one for each snapshot.
#[cfg(feature = "train")]
fn cheap_runs_seconds(train: &TrainSettings, runs: &RunList) -> Result<f64> {
    /// A cheap run's start, steps and snapshot, in steps.
    const WORK: f64 = 20.0;
    if train.task != Task::Refine {
        return Ok(0.0);
    }
    let cells: usize = runs.iter().map(|run| run.case.times.len() * train.cheap_side(run.case.grid()).pow(3)).sum();
    Ok(WORK * cells as f64 * seconds_per_cell(SolverKind::ParticleMesh, Precision::F32)?)
}

impl RunCost {
    /// `start` is the time of the stored state that the run goes on from, if there is one.
    fn new(run: &Run, forecast: &Forecast, start: Option<f64>, cell_seconds: f64, from_own_seed: bool) -> Self {
        let case = &run.case;
        let grid = run.case.grid();
        let stops_unresolved = case.end() > forecast.resolved_until;
        let (mut bytes, mut files) = disk_usage(case, forecast.snapshots);
        if stops_unresolved && case.settings.store.keep_snapshots {
            // The run keeps its last resolved state.
            let reals = case.solver().saved_reals_per_cell() * grid.cells();
            bytes += (reals * case.settings.simulation.precision.bytes()) as f64;
            files += 1;
        }
        let share_left = start.map_or(1.0, |time| 1.0 - forecast.fraction_done(time));
        let work = share_left * (forecast.work + if case.starts_from_particles() { PARTICLE_WORK } else { 0.0 });
        // A grid that outgrows the caches costs more for each cell.
        let computing = work * grid.cells() as f64 * cell_seconds * (grid.side as f64 / 64.0).powf(0.3).clamp(1.0, 1.8);
        let writing = bytes / DISK_RATE + files as f64 * FILE_SECONDS;
        Self {
            run_id: run.id.clone(),
            seed: run.realization.seed,
            steps: forecast.steps,
            snapshots: forecast.snapshots,
            seconds: computing.hypot(writing),
            memory_bytes: (BASE_BYTES + run_memory(case)) as u64,
            disk_bytes: bytes as u64,
            files,
            resolved_until: Some(forecast.resolved_until).filter(|a| a.is_finite()),
            stops_unresolved,
            from_own_seed,
        }
    }
}

impl CaseScales {
    fn new(case: &Case) -> Self {
        let CaseSettings { cosmology, simulation, .. } = &case.settings;
        let grid = simulation.full_grid();
        Self {
            name: case.name.clone(),
            sigma8: case.sigma8,
            k_fundamental: grid.fundamental(),
            k_nyquist: grid.nyquist(),
            k_half_mode: half_mode_wavenumber(cosmology),
            k_jeans_start: cosmology.jeans_wavenumber(case.start()),
            k_jeans_end: cosmology.jeans_wavenumber(case.end()),
        }
    }
}
