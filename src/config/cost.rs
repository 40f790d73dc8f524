//! What a plan will cost in time, memory and disk, and whether it fits.

use std::time::Instant;

use indicatif::DecimalBytes;
use itertools::Itertools;
use rayon::prelude::*;
use serde::Serialize;
use sysinfo::{Process, ProcessRefreshKind, ProcessesToUpdate, System};

use super::Plan;
use crate::cosmology::{Cosmology, half_mode_wavenumber};
use crate::dataset::{Case, Dataset, Outcome, Run, Settings};
use crate::error::{At, Error, Result};
use crate::field::{Complex, Grid, Precision, Real, Snapshot};
use crate::initial::Method;
use crate::learn::{Train, step_seconds};
use crate::solver::{Forecast, Simulation, Solver, side_to_reach};
use crate::store::Field;

/// The program itself, and the scratch space of its threads.
const BASE_BYTES: f64 = 60e6;
/// Assumed, since a plan writes nothing: durable bytes a second, and seconds for each file.
const DISK_RATE: f64 = 700e6;
const FILE_SECONDS: f64 = 5e-4;
/// A file takes at least one block.
const BLOCK_BYTES: f64 = 4096.0;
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
    /// A grid that should hold every run to its last snapshot.
    pub grid_needed: usize,
}

/// How many runs are solved at once: one for each thread, until one run can keep several busy.
pub fn side_by_side(runs: &[Run]) -> usize {
    let largest = runs.iter().map(|run| run.case.settings.simulation.full_grid().cells()).max().unwrap_or(1);
    let threads = rayon::current_num_threads();
    (threads * 128usize.pow(3) / largest).clamp(1, threads).min(runs.len().max(1))
}

/// Room for snapshots on their way to the store and the trainer: one for each solver, and at least
/// two where they are small, so that one can be made while the other is written.
pub fn queue_bytes(runs: &[Run]) -> usize {
    let largest = runs.iter().map(|run| run.case.frame_bytes()).max().unwrap_or(0);
    (largest * side_by_side(runs).max(if largest < 64 << 20 { 2 } else { 1 })).max(1 << 20)
}

/// One run's peak memory. The solver holds ψ and V̂, and a snapshot as much again while it is made.
fn run_memory(case: &Case) -> f64 {
    let Settings { simulation, initial, store, .. } = &case.settings;
    let extra = store.fields.iter().map(|field| match field {
        Field::Psi | Field::Potential => 0,
        Field::Density => 1,
        Field::Velocity => 4,
    });
    let is_particles = initial.as_ref().is_some_and(|initial| initial.method == Method::Particles);
    let reals = (8 + extra.sum::<usize>()).max(if is_particles { 12 } else { 0 });
    (reals * simulation.precision.bytes() * simulation.full_grid().cells()) as f64
}

fn memory(simulated: &[Run], train: Option<&Train>, all: &[Run]) -> f64 {
    let solvers =
        side_by_side(simulated) as f64 * simulated.iter().map(|run| run_memory(&run.case)).fold(0.0, f64::max);
    let snapshots = |runs: &[Run]| {
        runs.iter().map(|run| run.case.scale_factors.len() as f64 * run.case.frame_bytes() as f64).sum::<f64>()
    };
    let training = train.zip(all.first()).map_or(0.0, |(train, run)| {
        let grid = run.case.settings.simulation.full_grid();
        train.memory(grid.n) + snapshots(all).min((train.replay_mib << 20).max(Snapshot::<f32>::bytes(grid)) as f64)
    });
    BASE_BYTES + solvers + (queue_bytes(simulated) as f64).min(128e6) + training
}

/// The bytes and the files of a run with so many `snapshots`.
fn disk(case: &Case, snapshots: usize) -> (f64, u64) {
    let Settings { simulation, store, .. } = &case.settings;
    let kept = usize::from(store.keep_snapshots);
    let files = 4 + kept * (9 + store.variables().count() * (1 + snapshots));
    // Rounded values compress to about their mantissa, sign and exponent.
    let share = store
        .mantissa_bits
        .map_or(1.0, |bits| (f64::from(bits + 9) / (8 * simulation.precision.bytes()) as f64).min(1.0));
    let snapshot = (kept * case.frame_bytes()) as f64 * share + 8.0 * simulation.grid as f64;
    (snapshots as f64 * snapshot + files as f64 * BLOCK_BYTES, files as u64)
}

/// The machine's memory, or less where a container or a batch system sets a limit.
fn memory_limit() -> Option<u64> {
    let (mut system, own) = (System::new().ok()?, sysinfo::get_current_pid().ok()?);
    system.refresh_memory();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[own]), false, ProcessRefreshKind::nothing());
    let confined = system.process(own).and_then(Process::cgroup_limits);
    Some(confined.map_or(u64::MAX, |limits| limits.total_memory).min(system.total_memory()))
}

/// Refuses a job that this machine's memory or the output's disk cannot hold.
pub fn check_fits(plan: &Plan, runs: &[Run], outcomes: &[Option<Outcome>], output: &Dataset) -> Result<()> {
    let to_do = runs
        .iter()
        .zip(outcomes)
        .filter(|(_, outcome)| outcome.is_none() && !plan.runs.is_empty())
        .map(|(run, _)| run.clone())
        .collect_vec();
    let needed = memory(&to_do, plan.train.as_ref(), runs) as u64;
    if let Some(limit) = memory_limit().filter(|&limit| needed > limit) {
        let problem = format!(
            "this job needs about {} of memory, and this machine allows {}",
            DecimalBytes(needed),
            DecimalBytes(limit)
        );
        return Err(Error::input(
            problem,
            "use a smaller grid, f32, fewer --threads, or a smaller batch and `train.replay_mib`",
        ));
    }
    let folder = std::path::absolute(&output.path).at(&output.path)?;
    let existing = folder.ancestors().find(|folder| folder.exists()).unwrap_or(&folder);
    let free = fs4::available_space(existing).at(existing)? as f64;
    let whole = |run: &Run| disk(&run.case, run.case.scale_factors.len()).0;
    if to_do.iter().map(whole).sum::<f64>() > free {
        // Only now is it worth counting what begun runs have already written.
        let left = |run: &Run| {
            whole(run)
                - output
                    .snapshots(run)
                    .ok()
                    .filter(|rows| !rows.is_empty())
                    .map_or(0.0, |rows| disk(&run.case, rows.len()).0)
        };
        let needed: f64 = to_do.iter().map(left).sum();
        if needed > free {
            let [needed, free] = [needed, free].map(|bytes| DecimalBytes(bytes as u64));
            let problem = format!("this job needs about {needed} of disk, and {} has {free} free", existing.display());
            return Err(Error::input(
                problem,
                "free some space, give another --out, or store less: fewer snapshots, or `store.mantissa_bits`",
            ));
        }
    }
    Ok(())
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
        for members in plan.manifest.cases.iter().map(|entry| &by_case[&entry.case.name]) {
            let case = &members[0].case;
            let Settings { cosmology, simulation, .. } = &case.settings;
            let probes = (PROBES * 200 / case.scale_factors.len().max(200) / by_case.len()).clamp(1, members.len());
            let forecast =
                |run: &&Run| Ok(plan.source(run).flow(run)?.forecast(*cosmology, simulation, &case.scale_factors));
            let forecasts = members[..probes].par_iter().map(forecast).collect::<Result<Vec<_>>>()?;
            let cost = |(index, run): (usize, &&Run)| {
                RunCost::new(run, forecasts[index % probes], speeds[&simulation.precision], index < probes)
            };
            runs.extend(members.iter().enumerate().map(|member| (cost(member), case)));
        }
        let grid_for = |(run, case): &(RunCost, &std::sync::Arc<Case>)| match (
            case.settings.simulation.grid,
            case.scale_factors[case.scale_factors.len() - 1],
        ) {
            (side, end) if run.resolved_until < end => side_to_reach(side, run.resolved_until, end),
            (side, _) => side,
        };
        let grid_needed = runs.iter().map(grid_for).max().unwrap_or_default();
        let runs = runs.into_iter().map(|(run, _)| run).collect_vec();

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
            memory_bytes: memory(&plan.runs, plan.train.as_ref(), &all) as u64,
            disk_bytes: runs.iter().fold(0, |sum, run| run.disk_bytes.saturating_add(sum)),
            files: runs.iter().map(|run| run.files).sum(),
            grid_needed,
        };
        Ok(Self { cases: plan.manifest.cases.iter().map(|entry| CaseScales::new(&entry.case)).collect(), runs, total })
    }
}

impl RunCost {
    fn new(run: &Run, forecast: Forecast, cell_seconds: f64, from_own_seed: bool) -> Self {
        let (case, grid) = (&run.case, run.case.settings.simulation.full_grid());
        let (bytes, files) = disk(case, forecast.snapshots);
        // Starting, and each snapshot, in steps on the full grid.
        let is_particles = case.settings.initial.as_ref().is_some_and(|initial| initial.method == Method::Particles);
        let work = forecast.work + if is_particles { 15.0 } else { 4.0 } + 2.5 * forecast.snapshots as f64;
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
        let Settings { cosmology, simulation, initial, .. } = &case.settings;
        let grid: Grid = simulation.full_grid();
        Self {
            name: case.name.clone(),
            sigma8: case.sigma8,
            k_fundamental: grid.fundamental(),
            k_nyquist: grid.nyquist(),
            k_half_mode: half_mode_wavenumber(cosmology),
            k_jeans_start: cosmology
                .jeans_wavenumber(initial.as_ref().map_or(case.scale_factors[0], |initial| initial.scale_factor())),
            k_jeans_end: cosmology.jeans_wavenumber(case.scale_factors[case.scale_factors.len() - 1]),
        }
    }
}
