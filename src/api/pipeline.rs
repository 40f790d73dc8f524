//! Building a pipeline, and running it in memory or into a folder.

use std::path::Path;

use super::snapshot::Snapshot;
use crate::config::{self, Cost, PipelineSource, Plan};
use crate::error::{Error, Result};
use crate::field::Devices;
use crate::pipeline::{self, JobShard, Monitor, Summary, on_pool};
use crate::simulation::{Run, Simulation};
use crate::storage::Location;
use crate::{dataset, memory, paths};

/// A pipeline's TOML and the changes to it, before they are checked.
///
/// ```
/// use psistream::PipelineBuilder;
///
/// let builder = PipelineBuilder::from_file("pipelines/ensemble.toml").set("simulation.seeds=[1, 2]");
/// assert_eq!(builder.clone().build()?.run_ids(), ["seed-0001", "seed-0002"]);
///
/// let error = builder.set("simulation.grid=33").build().unwrap_err();
/// assert!(error.to_string().contains("fix: use 36"));
/// # Ok::<(), psistream::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct PipelineBuilder {
    source: PipelineSource,
    overrides: Vec<String>,
    cases: Vec<String>,
    devices: Devices,
}

impl PipelineBuilder {
    /// From a pipeline file. The paths in it are relative to its folder.
    pub fn from_file(path: impl AsRef<Path>) -> Self {
        Self::new(PipelineSource::File(path.as_ref().into()))
    }

    /// From the text of a pipeline file. The paths in it are relative to the current folder.
    pub fn from_toml(text: impl Into<String>) -> Self {
        Self::new(PipelineSource::Text(text.into()))
    }

    fn new(source: PipelineSource) -> Self {
        Self { source, overrides: Vec::new(), cases: Vec::new(), devices: Devices::default() }
    }

    /// Overrides a setting, as in `simulation.grid=64`. A path in it is relative to the current folder.
    pub fn set(mut self, setting: impl Into<String>) -> Self {
        self.overrides.push(setting.into());
        self
    }

    /// Takes only this case of a sweep or a list, and any others that are named in the same way.
    pub fn case(mut self, name: impl Into<String>) -> Self {
        self.cases.push(name.into());
        self
    }

    /// Chooses where to simulate and to train. Both are on the CPU unless this is called.
    pub fn devices(self, devices: Devices) -> Self {
        Self { devices, ..self }
    }

    /// Checks every setting and input file. An error names the line at fault, and the remedy.
    pub fn build(self) -> Result<Pipeline> {
        let mut plan = Plan::load(self.source, &self.overrides, &self.cases)?;
        plan.devices = self.devices;
        Ok(Pipeline { plan })
    }
}

/// Runs to simulate and, perhaps, a model to train on them. A [`PipelineBuilder`] makes one.
pub struct Pipeline {
    plan: Plan,
}

/// How [`Pipeline::run_with`] runs.
#[derive(Clone, Debug, Default)]
pub struct RunOptions {
    /// Makes only this share of the runs, and no report, since other shares may still be at work.
    pub shard: Option<JobShard>,
    /// Leaves out the report that a `[report]` table asks for. [`Dataset::report`](crate::Dataset::report) can
    /// write it later.
    pub skip_report: bool,
    /// Shows the progress, and stops the call.
    pub monitor: Monitor,
}

impl Pipeline {
    /// The runs that it simulates, by rising seed. There are none if it trains from a dataset.
    pub fn run_ids(&self) -> Vec<&str> {
        self.plan.runs.keys().map(|key| key.id.as_str()).collect()
    }

    /// Whether it has a `[report]` table.
    pub fn has_report(&self) -> bool {
        self.plan.has_report
    }

    /// Estimates the time, memory and disk that it needs here, and how far its grid will hold.
    pub fn cost(&self) -> Result<Cost> {
        on_pool(|| Cost::of(&self.plan)).map_err(|error| self.plan.locate(error))
    }

    /// Starts one run in memory. Its snapshots are those that [`Self::run`] would store, bit for bit.
    pub fn simulate(&self, run_id: &str) -> Result<Snapshots> {
        let run = self.plan.runs.find(run_id, "the pipeline")?;
        let device = self.plan.devices.solver;
        run.case.check_device(device)?;
        memory::check("this run", memory::BASE_BYTES + config::run_memory(&run.case), "use a smaller grid, or f32")?;
        let initial = self.plan.initial_conditions(&run.case)?;
        let simulation = on_pool(|| Simulation::new(run.clone(), &initial, self.plan.origin(&run)?, device));
        let simulation = simulation.map_err(|error| self.plan.locate(error))?;
        Ok(Snapshots { remaining: run.case.times.len(), run, simulation })
    }

    /// Simulates, stores, trains and reports into the folder `out`, and goes on from whatever that holds.
    ///
    /// A run that its grid cannot hold stops early, which is no error: see [`Summary::stopped_unresolved`].
    pub fn run(&self, out: impl AsRef<Path>) -> Result<Summary> {
        self.run_with(out, &RunOptions::default())
    }

    /// Runs as [`Self::run`] does, with options.
    pub fn run_with(&self, out: impl AsRef<Path>, options: &RunOptions) -> Result<Summary> {
        paths::check_local(&out)?;
        let output = dataset::Dataset::new(Location::new(out));
        let summary = pipeline::run(&self.plan, output.clone(), options.shard, &options.monitor)?;
        if self.has_report() && !options.skip_report && options.shard.is_none() {
            pipeline::report(&output, None, &options.monitor)?;
        }
        Ok(summary)
    }
}

impl std::fmt::Debug for Pipeline {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.debug_struct("Pipeline").field("runs", &self.plan.runs.len()).finish_non_exhaustive()
    }
}

/// The snapshots of one run, each of which is simulated when it is asked for.
///
/// If the grid stops resolving the run, the last item is an error that says so.
///
/// ```
/// use psistream::PipelineBuilder;
///
/// let toml = "simulation = { box_mpc_h = 1.0, grid = 16, seeds = [0], scale_factors = [0.01, 0.5] }";
/// let mut snapshots = PipelineBuilder::from_toml(toml).build()?.simulate("seed-0000")?;
/// assert_eq!(snapshots.next().expect("the first is resolved")?.time(), 0.01);
///
/// let error = snapshots.next().expect("an error stands for the second").unwrap_err();
/// assert!(error.to_string().contains("stopped unresolved"));
/// assert!(snapshots.next().is_none());
/// # Ok::<(), psistream::Error>(())
/// ```
pub struct Snapshots {
    run: Run,
    simulation: Simulation,
    remaining: usize,
}

impl Snapshots {
    fn simulate_next(&mut self) -> Result<Snapshot> {
        let _span = tracing::info_span!("run", id = self.run.id).entered();
        if let Some(measured) = on_pool(|| self.simulation.next_snapshot(|| false))? {
            return Ok(Snapshot::of_run(measured.snapshot, &self.run, !measured.progress.unresolved));
        }
        let axis = self.run.case.clock().axes().time.name;
        Err(Error::Failed(format!(
            "{} stopped unresolved after {axis} = {:.4}\n  fix: use a finer grid or earlier snapshots; `Pipeline::cost` says how far a grid holds",
            self.run.id,
            self.simulation.progress().resolved_until
        )))
    }
}

impl Iterator for Snapshots {
    type Item = Result<Snapshot>;

    fn next(&mut self) -> Option<Self::Item> {
        self.remaining = self.remaining.checked_sub(1)?;
        Some(self.simulate_next().inspect_err(|_| self.remaining = 0))
    }
}

impl std::fmt::Debug for Snapshots {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.debug_struct("Snapshots").field("run", &self.run.id).finish_non_exhaustive()
    }
}
