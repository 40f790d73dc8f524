//! Reads the snapshots of ended runs, for training and scoring. A run whose snapshots are not stored is simulated
//! again.

use std::iter;

use tokio_util::sync::CancellationToken;

use super::Dataset;
use crate::catalog::SnapshotRow;
use crate::error::{Error, Result};
use crate::field::{Device, Snapshot};
use crate::simulation::{MeasuredSnapshot, Origin, Run, Simulation};
use crate::solver::SolverKind;

/// Gives snapshots in their stored form.
#[derive(Clone)]
pub(crate) struct SnapshotReader {
    pub dataset: Dataset,
    /// The device on which runs are simulated again.
    pub device: Device,
    pub stop: CancellationToken,
}

/// Snapshots of one run, each of which is read or made when it is asked for.
pub(crate) type RunSnapshots = Box<dyn Iterator<Item = Result<Snapshot>> + Send>;

impl Dataset {
    /// Starts a run again, to give its snapshots with these ascending `indices`.
    pub(crate) fn simulate_again(&self, run: &Run, indices: Vec<usize>, device: Device) -> Result<Simulation> {
        let simulation =
            Simulation::new(run.clone(), &self.initial_conditions(&run.case)?, self.origin_in_parent(run)?, device)?;
        Ok(simulation.with_snapshots(indices).with_forced_snapshots(usize::MAX))
    }
}

impl SnapshotReader {
    /// The snapshots with these `indices`, which must be in ascending order.
    pub(crate) fn snapshots(&self, run: &Run, indices: Vec<usize>) -> Result<RunSnapshots> {
        let Self { dataset, device, stop } = self.clone();
        let run = run.clone();
        if run.case.settings.store.keep_snapshots {
            let rows = dataset.snapshots(&run)?;
            return Ok(Box::new(indices.into_iter().map(move |index| dataset.read(&run, row_of(&rows, &run, index)?))));
        }
        let mut simulation = dataset.simulate_again(&run, indices, device)?;
        let simulated = iter::from_fn(move || simulation.next_snapshot(|| stop.is_cancelled()).transpose());
        Ok(Box::new(simulated.map(|measured| Ok(measured?.snapshot))))
    }

    pub(crate) fn snapshot(&self, run: &Run, index: usize) -> Result<Snapshot> {
        self.snapshots(run, vec![index])?.next().expect("one snapshot was asked for")
    }

    /// Simulates the universe of `run` with another `solver` on a grid of this `side`, straight to `time`. The
    /// snapshot is made even if it is unresolved.
    pub(crate) fn simulate_with(
        &self,
        run: &Run,
        solver: SolverKind,
        side: usize,
        time: f64,
    ) -> Result<MeasuredSnapshot> {
        let initial = self.dataset.initial_conditions(&run.case)?;
        let mut simulation =
            Simulation::new(run.with_solver(solver, side, time), &initial, Origin::default(), Device::Cpu)?;
        Ok(simulation.next_snapshot(|| self.stop.is_cancelled())?.expect("it is made even if it is unresolved"))
    }

    pub(crate) fn row(&self, run: &Run, index: usize) -> Result<SnapshotRow> {
        row_of(&self.dataset.snapshots(run)?, run, index).cloned()
    }
}

fn row_of<'a>(rows: &'a [SnapshotRow], run: &Run, index: usize) -> Result<&'a SnapshotRow> {
    let missing =
        || format!("snapshot {index} of {} is not in the catalog; `psistream verify` finds the damage", run.id);
    rows.get(index).ok_or_else(|| Error::Failed(missing()))
}
