//! Opening an output folder, and reading, querying and checking its runs.

use std::path::{Path, PathBuf};

use super::snapshot::Snapshot;
use crate::analysis::HaloSettings;
use crate::dataset::{self, SnapshotChoice, Verification};
use crate::error::Result;
use crate::paths;
use crate::pipeline::{self, HaloCounts, Monitor, Summary};
use crate::simulation::{Run, RunList};
use crate::storage::Location;

/// The runs in an output folder. Another process may still be writing them.
///
/// ```
/// use psistream::{Dataset, PipelineBuilder};
///
/// # let folder = tempfile::tempdir()?;
/// # let out = folder.path();
/// # let toml = "simulation = { box_mpc_h = 1.0, grid = 32, seeds = [3, 4], scale_factors = [0.02, 0.03] }";
/// # PipelineBuilder::from_toml(toml).build()?.run(out)?;
/// let dataset = Dataset::open(out)?;
/// for run_id in dataset.run_ids() {
///     for time in dataset.times(run_id)? {
///         let snapshot = dataset.snapshot(run_id, time)?;
///         assert!(snapshot.array("psi").is_some_and(|psi| psi.is_complex()));
///     }
/// }
/// assert_eq!(dataset.verify()?.valid_snapshots, 4);
/// assert!(dataset.snapshot("seed-0003", 0.5).is_err());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Dataset {
    folder: dataset::Dataset,
    runs: RunList,
}

impl Dataset {
    /// Opens the output folder of a pipeline or an import, and lists the runs that it has or will have.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        paths::check_local(&path)?;
        let folder = dataset::Dataset::new(Location::new(path));
        Ok(Self { runs: folder.manifest()?.into_runs(), folder })
    }

    /// Makes a dataset in `out` of another code's wavefunctions, which the TOML file `manifest` lists.
    pub fn import(manifest: impl AsRef<Path>, out: impl AsRef<Path>) -> Result<Summary> {
        paths::check_local(&out)?;
        pipeline::import(manifest.as_ref(), &dataset::Dataset::new(Location::new(out)))
    }

    /// Its runs, by rising seed.
    pub fn run_ids(&self) -> Vec<&str> {
        self.runs.keys().map(|key| key.id.as_str()).collect()
    }

    fn run(&self, id: &str) -> Result<Run> {
        self.runs.find(id, &self.folder.root)
    }

    /// The times of the snapshots that a run has committed so far.
    pub fn times(&self, run_id: &str) -> Result<Vec<f64>> {
        Ok(self.folder.snapshots(&self.run(run_id)?)?.iter().map(|row| row.a).collect())
    }

    /// Reads one snapshot, and checks every byte of it. A plain number chooses it by its scale factor.
    pub fn snapshot(&self, run_id: &str, choice: impl Into<SnapshotChoice>) -> Result<Snapshot> {
        let run = &self.run(run_id)?;
        let row = self.folder.find_snapshot(run, choice.into())?;
        Ok(Snapshot::of_run(self.folder.read(run, &row)?, run, self.folder.is_resolved(run, row.snapshot as usize)?))
    }

    /// Answers one `SELECT` statement over its [`tables`](crate::tables), and hands `take` the rows a batch at a
    /// time. An empty result still has one batch, which names its columns.
    ///
    /// Joins, sorts and groups may use `memory_bytes`, and at most half of what the process may.
    #[cfg(feature = "sql")]
    pub fn query(
        &self,
        sql: &str,
        memory_bytes: u64,
        take: impl FnMut(arrow_array::RecordBatch) -> Result<()> + Send,
    ) -> Result<()> {
        pipeline::query(&self.folder, &self.runs, sql, memory_bytes, take)
    }

    /// Copies the runs whose `run_id` the query `sql` returns, or else all of them, into a dataset of their own in `out`.
    /// Every byte is checked on the way, and a call that was stopped is resumed by the same call.
    #[cfg(feature = "sql")]
    pub fn copy(&self, sql: Option<&str>, out: impl AsRef<Path>, monitor: &Monitor) -> Result<Summary> {
        paths::check_local(&out)?;
        pipeline::copy(&self.folder, sql, &dataset::Dataset::new(Location::new(out)), monitor)
    }

    /// Fills the `halos` and `profiles` tables for each snapshot that they lack, of every finished run.
    ///
    /// `overdensity` is a halo's mean density over that of all matter, and by default Bryan and Norman's. Snapshots
    /// that were searched with another are searched again. A run whose density is not stored is simulated again.
    pub fn find_halos(&self, overdensity: Option<f64>, monitor: &Monitor) -> Result<HaloCounts> {
        // A handle of its own gives the writers' claim back when the call ends.
        pipeline::find_all_halos(
            &dataset::Dataset::new(self.folder.root.clone()),
            HaloSettings { overdensity },
            monitor,
        )
    }

    /// Checks every snapshot, table and model, and notes the damage for the pipeline's next run to repair.
    pub fn verify(&self) -> Result<Verification> {
        pipeline::verify(&self.folder)
    }

    /// Writes `report.html`, and returns its path.
    ///
    /// It goes into `out`, or else into the folder itself or, if that is read-only, into `<its name>-report` here.
    /// If `monitor` stops the call, it returns at once, and the page may still be written afterwards.
    pub fn report(&self, out: Option<&Path>, monitor: &Monitor) -> Result<PathBuf> {
        out.into_iter().try_for_each(paths::check_local)?;
        pipeline::report(&self.folder, out, monitor)
    }
}

impl std::fmt::Debug for Dataset {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.debug_tuple("Dataset").field(&self.folder.root).finish()
    }
}
