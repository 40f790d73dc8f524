//! Estimates the memory and disk that runs need, and checks that this machine has them.

use indicatif::DecimalBytes;
use itertools::Itertools;

use super::Plan;
use crate::dataset::{Dataset, RunOutcome};
use crate::error::{Error, Result};
use crate::field::{Device, Grid, Precision};

use crate::memory::BASE_BYTES;
use crate::simulation::{Case, CaseSettings, Run, RunList};

/// A file takes at least one block.
const BLOCK_BYTES: f64 = 4096.0;
/// A run's row in `runs`, and its entry in the manifest.
const ROW_BYTES: f64 = 1000.0;
/// How much more a network is taken to need on a GPU, where rows are padded and fewer operators work in place.
const GPU_NETWORK_MARGIN: f64 = 1.5;

/// How many runs are solved at once. A GPU has at least two, so that it steps one while the other's
/// snapshot is measured.
pub(crate) fn concurrency(runs: &RunList, device: Device) -> usize {
    let on_cores = runs.cases().map(|case| case.grid().concurrency()).min().unwrap_or(1);
    on_cores.max(if device == Device::Cpu { 1 } else { 2 }).min(runs.len().max(1))
}

/// The size of the queue of snapshots on their way to the store and the trainer. It holds one for each solver, and at
/// least two if they are small, so that one can be made while the other is written.
pub(crate) fn queue_bytes(runs: &RunList, device: Device) -> usize {
    let largest = runs.cases().map(Case::snapshot_bytes).max().unwrap_or(0);
    (largest * concurrency(runs, device).max(if largest < 64 << 20 { 2 } else { 1 })).max(1 << 20)
}

/// One run's peak memory, in bytes.
pub(crate) fn run_memory(case: &Case) -> f64 {
    let CaseSettings { simulation, store, .. } = &case.settings;
    let extra_reals = store.fields.iter().map(|field| field.spec().extra_reals);
    let solver_reals = case.solver().peak_reals_per_cell(&case.solver_setup());
    let reals = (solver_reals + extra_reals.sum::<usize>()).max(if case.starts_from_particles() { 12 } else { 0 });
    (reals * simulation.precision.bytes()) as f64 * (simulation.grid as f64).powi(3)
}

/// The bytes that all the networks of `plan` need, if they train on `runs`.
fn network_memory(plan: &Plan, runs: &RunList) -> f64 {
    largest_grid(runs).map_or(0.0, |grid| plan.trainings.iter().map(|train| train.training_memory(grid)).sum())
}

fn largest_grid(runs: &RunList) -> Option<Grid> {
    runs.cases().map(Case::grid).max_by_key(|grid| grid.side)
}

/// The peak memory, in bytes, of a job that solves the `simulated` runs and may train on `all` the runs.
pub(crate) fn job_memory(plan: &Plan, simulated: &RunList, all: &RunList) -> f64 {
    let solvers =
        concurrency(simulated, plan.devices.solver) as f64 * simulated.cases().map(run_memory).fold(0.0, f64::max);
    let snapshots = (0..all.len()).map(|run| all.case(run).times.len() as f64).sum::<f64>();
    let replay = largest_grid(all).map_or(0.0, |grid| {
        // Models that need snapshots on the same grid share them.
        let distinct = plan.trainings.iter().unique_by(|train| train.replay_side(grid));
        let sizes = distinct.map(|train| (train.replay_bytes(grid), train.replay_mib << 20));
        sizes.map(|(snapshot, limit)| (snapshots * snapshot as f64).min(limit.max(snapshot) as f64)).sum()
    });
    let training = replay + if plan.devices.trainer == Device::Cpu { network_memory(plan, all) } else { 0.0 };
    BASE_BYTES + solvers + (queue_bytes(simulated, plan.devices.solver) as f64).min(128e6) + training
}

/// The peak bytes that the same job holds on a `gpu`.
fn gpu_memory(plan: &Plan, gpu: Device, simulated: &RunList, all: &RunList) -> f64 {
    let solvers =
        simulated.cases().filter(|_| plan.devices.solver == gpu).map(|case| case.settings.simulation.gpu_bytes());
    let network = if plan.devices.trainer == gpu { network_memory(plan, all) } else { 0.0 };
    concurrency(simulated, gpu) as f64 * solvers.fold(0.0, f64::max) + GPU_NETWORK_MARGIN * network
}

/// The bytes that a run takes on disk with this number of `snapshots`, and the number of its own files.
pub(crate) fn disk_usage(case: &Case, snapshots: usize) -> (f64, u64) {
    let CaseSettings { simulation, store, .. } = &case.settings;
    let kept = usize::from(store.keep_snapshots);
    let files = kept * (1 + store.arrays().count() * snapshots);
    let folders = kept * (5 + store.arrays().count());
    // Rounded values compress to about their mantissa, sign and exponent.
    let compression_ratio = store
        .mantissa_bits
        .map_or(1.0, |bits| (f64::from(bits + 9) / (8 * simulation.precision.bytes()) as f64).min(1.0));
    let snapshot = (kept * case.snapshot_bytes()) as f64 * compression_ratio + 8.0 * simulation.grid as f64;
    (snapshots as f64 * snapshot + (files + folders) as f64 * BLOCK_BYTES + ROW_BYTES, files as u64)
}

/// Refuses a job that the devices, this machine's memory or the output's disk cannot hold.
pub(crate) fn check_fits(plan: &Plan, runs: &RunList, outcomes: &[Option<RunOutcome>], output: &Dataset) -> Result<()> {
    plan.manifest.cases.iter().try_for_each(|entry| entry.case.check_device(plan.devices.solver))?;
    if let Some(case) = runs.cases().next().filter(|_| plan.train().is_some()) {
        plan.devices.trainer.check(case.settings.simulation.grid, Precision::F32)?;
    }
    let to_do = runs.select(outcomes.iter().positions(|outcome| outcome.is_none() && !plan.runs.is_empty()));
    for gpu in [plan.devices.solver, plan.devices.trainer].into_iter().filter(|&device| device != Device::Cpu) {
        let trains = plan.train().is_some() && gpu == plan.devices.trainer;
        let fix = if trains { "use a smaller grid or batch, or a `train.crop`" } else { "use a smaller grid, or f32" };
        gpu.check_memory("this job", gpu_memory(plan, gpu, &to_do, runs), fix)?;
    }
    let fix = "use a smaller grid, f32, fewer --threads, or a smaller batch and `train.replay_mib`";
    crate::memory::check("this job", job_memory(plan, &to_do, runs), fix)
        .map_err(|error| plan.with_alternative(error))?;
    check_disk(&to_do, output)
}

/// Refuses unfinished runs that the disk of `output` cannot hold.
pub(crate) fn check_disk(to_do: &RunList, output: &Dataset) -> Result<()> {
    let free = output.root.free_bytes()? as f64;
    let total_bytes = |case: &Case| disk_usage(case, case.times.len()).0;
    if (0..to_do.len()).map(|run| total_bytes(to_do.case(run))).sum::<f64>() > free {
        // The whole job does not fit, so it is worth subtracting what the runs that have begun have already written.
        let remaining_bytes = |run: Run| {
            let rows = output.snapshots(&run).ok().filter(|rows| !rows.is_empty());
            total_bytes(&run.case) - rows.map_or(0.0, |rows| disk_usage(&run.case, rows.len()).0)
        };
        let needed: f64 = to_do.iter().map(remaining_bytes).sum();
        if needed > free {
            let [needed, free] = [needed, free].map(|bytes| DecimalBytes(bytes as u64));
            let problem = format!("this job needs about {needed} of disk, and {} has {free} free", output.root);
            return Err(Error::input(
                problem,
                "free some space, give another --out, or store less: fewer snapshots, or `store.mantissa_bits`",
            ));
        }
    }
    Ok(())
}
