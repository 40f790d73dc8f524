//! Finds the halos of runs that have finished. A snapshot that is not stored with its density is simulated again.

use itertools::Itertools;

use super::monitor::{Monitor, StageProgress};
use super::threads::on_pool;
use crate::analysis::HaloSettings;
use crate::catalog::SnapshotRow;
use crate::dataset::{Additions, Dataset, HaloTables, Manifest, RunWriter};
use crate::error::{Error, Result};
use crate::field::{Device, Field};
use crate::simulation::{Case, Run, RunList};
use crate::{config, memory};

/// What the `halos` table holds of some runs.
#[derive(Clone, Copy, Debug, Default)]
pub struct HaloCounts {
    /// The number of snapshots that have been searched.
    pub snapshots: usize,
    /// The number of rows, which counts a halo once for each snapshot.
    pub halos: usize,
    /// The number of those with a soliton's fit.
    pub cores: usize,
    /// The number of runs that were left out, since they are unfinished or another process is writing them.
    pub skipped_runs: usize,
}

/// Does the work of `psistream halos`, for every run of `dataset`.
pub(crate) fn find_all_halos(dataset: &Dataset, settings: HaloSettings, monitor: &Monitor) -> Result<HaloCounts> {
    settings.validate()?;
    let runs = dataset.manifest_with_runs()?.into_runs();
    if let Some(run) = runs.iter().find(|run| run.case.settings.initial.is_none() && !has_stored_density(&run.case)) {
        return Err(Error::input(
            format!("{} was imported without its density", run.id),
            "import it with `psi` or `density`",
        ));
    }
    let needed = |case: &Case| {
        if has_stored_density(case) { 2.0 * case.snapshot_bytes() as f64 } else { config::run_memory(case) }
    };
    memory::check(
        "this search",
        memory::BASE_BYTES + runs.cases().map(needed).fold(0.0, f64::max),
        "use a machine with more",
    )?;
    // This migrates a folder of format 1, and takes the writers' claim.
    let nothing = Additions { manifest: &Manifest::new(Vec::new()), inputs: &Default::default(), record: None };
    let runs = dataset.create_or_extend(&nothing, &|| monitor.is_stopping())?.into_runs();
    find_missing_halos(dataset, &runs, settings, Device::Cpu, monitor)
}

/// Searches each snapshot of `runs` that has not been searched with these `settings`.
pub(super) fn find_missing_halos(
    dataset: &Dataset,
    runs: &RunList,
    settings: HaloSettings,
    device: Device,
    monitor: &Monitor,
) -> Result<HaloCounts> {
    let stage = monitor.add(StageProgress::new("halos", "runs", 0, runs.len()));
    let search = Search { dataset, settings, device, monitor };
    let of_run = |&run: &usize| on_pool(|| search.finish_run(&runs.get(run))).inspect(|_| stage.advance());
    let add = |sum: HaloCounts, term: HaloCounts| HaloCounts {
        snapshots: sum.snapshots + term.snapshots,
        halos: sum.halos + term.halos,
        cores: sum.cores + term.cores,
        skipped_runs: sum.skipped_runs + term.skipped_runs,
    };
    let positions = (0..runs.len()).collect_vec();
    let mut counts = memory::par_map_bounded(&positions, config::concurrency(runs, Device::Cpu), of_run);
    dataset.commit_after(counts.fold_ok(HaloCounts::default(), add))
}

/// Whether the stored snapshots have the density that halos are found in. A zoom's is that of its patch.
fn has_stored_density(case: &Case) -> bool {
    let store = &case.settings.store;
    let has_density =
        if case.settings.zoom.is_some() { store.fields.contains(&Field::PSI) } else { case.stores_density() };
    store.keep_snapshots && has_density
}

struct Search<'a> {
    dataset: &'a Dataset,
    settings: HaloSettings,
    /// The device on which runs are simulated again.
    device: Device,
    monitor: &'a Monitor,
}

impl Search<'_> {
    fn finish_run(&self, run: &Run) -> Result<HaloCounts> {
        let _span = tracing::info_span!("run", id = run.id).entered();
        let skipped = HaloCounts { skipped_runs: 1, ..HaloCounts::default() };
        let Some(outcome) = self.dataset.outcome_if_undamaged(run)? else { return Ok(skipped) };
        let Some(mut writer) = RunWriter::claim(self.dataset, run)? else { return Ok(skipped) };
        let is_missing = |row: &&SnapshotRow| {
            row.halo_overdensity != Some(self.settings.overdensity_at(row.a, &run.case.settings.cosmology))
        };
        let missing = writer.snapshot_rows().filter(is_missing).cloned().collect_vec();
        if !missing.is_empty() {
            let searched = match has_stored_density(&run.case) {
                true => self.in_store(run, &missing, outcome.resolved_until, &mut writer),
                false => self.in_simulation(run, &missing, &mut writer),
            };
            writer.queue_rows()?;
            searched?;
        }
        let tables = HaloTables::read(self.dataset, run, writer.snapshot_rows())?;
        let cores = tables.halos().filter(|halo| halo.core_radius.is_some()).count();
        Ok(HaloCounts { snapshots: writer.committed(), halos: tables.halos().count(), cores, skipped_runs: 0 })
    }

    fn in_store(&self, run: &Run, missing: &[SnapshotRow], resolved_until: f64, writer: &mut RunWriter) -> Result<()> {
        for row in missing {
            self.monitor.check_not_stopping()?;
            let halos =
                run.case.halo_finder(self.settings, row.a <= resolved_until).find(&self.dataset.read(run, row)?);
            writer.write_halos(row.snapshot as usize, &halos);
        }
        Ok(())
    }

    fn in_simulation(&self, run: &Run, missing: &[SnapshotRow], writer: &mut RunWriter) -> Result<()> {
        let indices = missing.iter().map(|row| row.snapshot as usize).collect();
        let mut simulation = self.dataset.simulate_again(run, indices, self.device)?.with_halos(Some(self.settings));
        while let Some(measured) = simulation.next_snapshot(|| self.monitor.is_stopping())? {
            writer.write_halos(measured.index, &measured.halos.expect("they were asked for"));
        }
        Ok(())
    }
}
