//! The stages of a pipeline, and the bounded channels between them.
//!
//! ```text
//! solver ─▶ store ─▶ loader (replay, augment, downsample) ─▶ trainer
//!             ▲ a stored dataset is followed into the same channel
//! ```
//!
//! A [`Job`] is checked and its folder is made, the stages run together, and then the model is evaluated. Only the
//! stages are futures, and they only wait: [`threads`] does their computation and their writes.
//! A stage that fails records its cause in the [`Context`], which asks the others to stop.

mod advice;
mod context;
#[cfg(feature = "sql")]
mod copy;
mod folder;
mod halos;
mod import;
mod job;
mod monitor;
#[cfg(feature = "train")]
mod predict;
mod run_progress;
mod simulate;
mod stage_times;
mod summary;
mod threads;
#[cfg(feature = "train")]
mod training;
mod work_queue;

use crate::config::Plan;
use crate::dataset::Dataset;
use crate::error::{Error, Result};
pub use advice::{RerunAdvice, UnresolvedRun};
use context::Context;
#[cfg(feature = "sql")]
pub(crate) use copy::copy;
#[cfg(feature = "sql")]
pub(crate) use folder::query;
pub(crate) use folder::{report, verify};
pub use halos::HaloCounts;
pub(crate) use halos::find_all_halos;
pub(crate) use import::import;
use job::Job;
pub use job::JobShard;
pub use monitor::{Monitor, StageProgress};
#[cfg(feature = "train")]
pub(crate) use predict::predict_dataset;
#[cfg(feature = "train")]
pub use predict::{DatasetPrediction, PredictDatasetOptions};
pub use stage_times::StageTimes;
pub use summary::{ResolvedCount, Summary};
pub(crate) use threads::on_pool;
#[cfg(feature = "train")]
pub(crate) use training::evaluate;
#[cfg(feature = "train")]
pub use training::{EvaluateOptions, Evaluation, Timing};

/// Does what `plan` describes, and resumes from whatever `output` already holds.
pub(crate) fn run(plan: &Plan, output: Dataset, shard: Option<JobShard>, monitor: &Monitor) -> Result<Summary> {
    let context = Context::new(plan, output, monitor);
    let summary = match plan.train() {
        None => simulate_only(&context, shard),
        Some(_) if shard.is_some() => {
            let fix = "simulate in shards without [train], and train from that folder with `train.dataset`";
            Err(Error::input("--shard divides simulations, and this pipeline trains", fix))
        }
        #[cfg(feature = "train")]
        Some(train) => training::run(&context, train),
        #[cfg(not(feature = "train"))]
        Some(_) => Err(crate::config::without_training()),
    };
    summary.map_err(|error| plan.locate(error))
}

fn simulate_only(context: &Context, shard: Option<JobShard>) -> Result<Summary> {
    let job = Job::of_planned_runs(context, shard)?.create_folder(context)?;
    let outcomes = threads::block_on(context.disk_threads(), async || {
        context.result(context.guard(simulate::finish_runs(context, &job, None)).await)
    })?;
    job.finish(context, &outcomes)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::PipelineSource;
    use crate::storage::{Location, in_memory};

    /// The folder's path is a real one, so a module that bypassed the storage would leave a file there.
    #[test]
    fn a_pipeline_runs_on_any_storage() {
        let mut toml =
            "simulation = { box_mpc_h = 1, grid = 16, seeds = [0, 1, 2, 3, 4], scale_factors = [0.01] }".to_string();
        if cfg!(feature = "train") {
            toml += "\ntrain = { factor = 2, channels = 2, steps = 3 }";
        }
        let scratch = tempfile::tempdir().unwrap();
        let run_into = |root: Location| {
            let dataset = Dataset::new(root);
            // The second set of settings moves the first model aside.
            for seed in ["train.seed=0", "train.seed=1"] {
                let overrides = Vec::from_iter(
                    ["store.restart_seconds=0"]
                        .into_iter()
                        .chain(cfg!(feature = "train").then_some(seed))
                        .map(String::from),
                );
                let plan = Plan::load(PipelineSource::Text(toml.clone()), &overrides, &[]).unwrap();
                run(&plan, dataset.clone(), None, &Monitor::default()).unwrap();
            }
            report(&dataset, None, &Monitor::default()).unwrap();
            let verification = verify(&dataset).unwrap();
            assert_eq!((verification.valid_snapshots, verification.findings), (5, Vec::new()));
            assert!(dataset.root.join("report.html").exists());
            ["runs/seed-0003.zarr/psi/c.0.0.0.0", "model/weights.safetensors", "model-1/weights.safetensors"]
                .map(|file| dataset.root.join(file).read().unwrap())
        };
        let in_memory = run_into(in_memory::empty_folder(&scratch.path().join("out")));
        assert_eq!(scratch.path().read_dir().unwrap().count(), 0);
        assert!(in_memory[0].is_some() && in_memory[2].is_some() == cfg!(feature = "train"));
        assert_eq!(in_memory, run_into(Location::new(scratch.path().join("out"))));
    }
}
