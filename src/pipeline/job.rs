//! What a pipeline has to do in its output folder. Every check that can refuse the job comes before the first write.

use std::path::Path;

use itertools::Itertools;

use super::context::Context;
use super::halos::{HaloCounts, find_missing_halos};
use super::summary::Summary;
use crate::config::{self, Plan};
use crate::dataset::{Additions, Dataset, Manifest, RunOutcome};
use crate::error::{Error, Result};
use crate::report;
use crate::simulation::{RunList, SPECTRUM_REVISION};

/// One process's share of the runs: every `count`-th, from the `index`-th. All shares use one folder.
#[derive(Clone, Copy, Debug)]
pub struct JobShard {
    index: usize,
    count: usize,
}

impl JobShard {
    /// Share `index` of `count`, counted from 0.
    pub fn new(index: usize, count: usize) -> Result<Self> {
        if index >= count {
            return Err(Error::input(format!("there is no share {index} of {count}"), "count the shares from 0"));
        }
        Ok(Self { index, count })
    }
}

pub(crate) struct Job {
    /// Where the runs are: the output folder, or the dataset that is trained from.
    pub dataset: Dataset,
    pub runs: RunList,
    /// For each run, its outcome if it had finished before the job began.
    pub outcomes: Vec<Option<RunOutcome>>,
    /// False if the output folder holds only a model.
    pub output_has_runs: bool,
    shard: Option<JobShard>,
    /// Whether the output folder has a `[publish]` table, from this pipeline or an earlier one.
    is_published: bool,
}

/// This shard's share of the planned runs. They are taken from `manifest`, since its cases may be older than the
/// plan.
fn share_of_runs(manifest: Manifest, plan: &Plan, shard: Option<JobShard>) -> RunList {
    let JobShard { index, count } = shard.unwrap_or(JobShard { index: 0, count: 1 });
    let runs = manifest.runs_of(&plan.manifest);
    runs.select((index..runs.len()).step_by(count))
}

impl Job {
    /// The job of simulating the plan's runs into the output folder.
    pub(crate) fn of_planned_runs(context: &Context, shard: Option<JobShard>) -> Result<Self> {
        let manifest = context.output.manifest_with(&context.plan.manifest)?;
        let runs = share_of_runs(manifest, context.plan, shard);
        Ok(Self { shard, ..Self::new(context.output.clone(), runs, true)? })
    }

    /// The job of training on the `runs` of a dataset, which may still be being written.
    pub(crate) fn of_stored_runs(context: &Context, dataset: Dataset, runs: RunList) -> Result<Self> {
        let output = &context.output;
        let output_has_runs = !output.manifest_with(&context.plan.manifest)?.cases.is_empty();
        if output_has_runs && crate::paths::relative(dataset.root.path(), output.root.path()) != Path::new(".") {
            let problem = format!("{} has runs of its own, which this model's scores would be joined to", output.root);
            return Err(Error::input(
                problem,
                "give a new folder with `--out`, or the dataset's own; nothing was changed",
            ));
        }
        Self::new(dataset, runs, output_has_runs)
    }

    fn new(dataset: Dataset, runs: RunList, output_has_runs: bool) -> Result<Self> {
        let outcomes = dataset.outcomes(&runs)?;
        Ok(Self { dataset, runs, outcomes, output_has_runs, shard: None, is_published: false })
    }

    /// Sums up the job, whose runs have ended with these `outcomes`, and writes what follows from all of them.
    pub(crate) fn finish(&self, context: &Context, outcomes: &[RunOutcome]) -> Result<Summary> {
        let Context { plan, output, monitor, .. } = context;
        let halos = self.finish_halos(context)?;
        if self.shard.is_none() && self.is_published {
            report::write_dataset_card(output)?;
        }
        Ok(Summary {
            halos,
            stages: monitor.stage_times(),
            ..Summary::new(&self.runs, outcomes, &self.dataset, Some(plan))
        })
    }

    /// With a `[halos]` table, searches the snapshots that were made without it. The runs must have ended.
    fn finish_halos(&self, Context { plan, monitor, .. }: &Context) -> Result<Option<HaloCounts>> {
        plan.halos
            .map(|settings| find_missing_halos(&self.dataset, &self.runs, settings, plan.devices.solver, monitor))
            .transpose()
    }

    /// Checks that the job fits this machine, and then creates the output folder or adds the job to it.
    pub(crate) fn create_folder(mut self, context: &Context) -> Result<Self> {
        let _span = tracing::info_span!("prepare").entered();
        let Context { plan, output, .. } = context;
        config::check_fits(plan, &self.runs, &self.outcomes, output)?;
        let simulates = !plan.runs.is_empty();
        // A model that is trained in its dataset's folder must not replace that dataset's pipeline record.
        let record =
            (simulates || !self.output_has_runs).then(|| plan.resolved_toml(output.root.path())).transpose()?;
        let additions = Additions { manifest: &plan.manifest, inputs: &plan.inputs, record: record.as_deref() };
        let manifest = output.create_or_extend(&additions, &|| context.monitor.is_stopping())?;
        if simulates {
            self.is_published = manifest.publication.is_some();
            self.runs = share_of_runs(manifest, plan, self.shard);
            let finished = self.runs.select(self.outcomes.iter().positions(Option::is_some));
            output.remove_restarts(&finished)?;
            output.release_stale_claims(&finished)?;
            if self.runs.cases().any(|case| case.spectrum_revision < SPECTRUM_REVISION) {
                tracing::warn!(
                    "an earlier version read this folder's table in another way, and all its runs start from that \
                     spectrum, which is in initial/; a new --out takes the table as it is read today"
                );
            }
        }
        tracing::debug!(
            runs = self.runs.len(),
            finished = self.outcomes.iter().flatten().count(),
            "the folder is ready"
        );
        Ok(self)
    }
}
