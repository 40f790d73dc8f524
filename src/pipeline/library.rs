//! Snapshots of ended runs: from the store or, where none are kept, from the solver again.

use std::sync::Arc;

use tokio_util::sync::CancellationToken;

use super::context::{Lent, compute};
use super::simulate::PATIENCE;
use crate::catalog::SnapshotRow;
use crate::dataset::{Dataset, Producer, Run};
use crate::error::{Error, Result};
use crate::field::{Device, Snapshot};
use crate::learn::Extremes;

pub struct Library<'a> {
    pub stop: CancellationToken,
    /// Where runs are simulated again.
    pub device: Device,
    pub dataset: Dataset,
    pub runs: &'a [Run],
}

fn lost(run: &Run, index: usize) -> Error {
    Error::Failed(format!("snapshot {index} of {} is not in the catalog; `psistream verify` finds the damage", run.id))
}

fn row(rows: &[SnapshotRow], run: &Run, index: usize) -> Result<SnapshotRow> {
    rows.get(index).cloned().ok_or_else(|| lost(run, index))
}

impl Library<'_> {
    /// Whether getting one snapshot of a run costs about as much as getting all.
    pub fn simulates(&self) -> bool {
        !self.runs[0].case.settings.store.keep_snapshots
    }

    async fn unless_stopped<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        self.stop.run_until_cancelled(work).await.ok_or(Error::Stopped)?
    }

    /// Does `work` with a run and the dataset, on the rayon pool.
    pub async fn with<T: Send + 'static>(
        &self,
        run: usize,
        work: impl FnOnce(&Dataset, &Run) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let run = self.runs[run].clone();
        let dataset = self.dataset.clone();
        self.unless_stopped(compute(move || work(&dataset, &run))).await
    }

    /// A run's initial conditions.
    pub async fn start(&self, run: usize) -> Result<Arc<Snapshot<f32>>> {
        self.with(run, Dataset::start).await.map(Arc::new)
    }

    /// The sub-cube with this `corner` and `side`.
    pub async fn crop(&self, run: usize, index: usize, corner: [usize; 3], side: usize) -> Result<Arc<Snapshot<f32>>> {
        let read = move |dataset: &Dataset, run: &Run| {
            dataset.crop(run, &row(&dataset.snapshots(run)?, run, index)?, corner, side)
        };
        self.with(run, read).await.map(Arc::new)
    }

    /// From the catalog where it has them, so that no whole snapshot is held.
    pub async fn extremes(&self, run: usize, index: usize) -> Result<Extremes> {
        let read = move |dataset: &Dataset, run: &Run| {
            let row = row(&dataset.snapshots(run)?, run, index)?;
            match row.min_potential.zip(row.max_potential) {
                Some(potential) => Ok(Extremes { max_density: row.max_density, potential: potential.into() }),
                None => Ok(Extremes::of(&dataset.wavefunction(run, &row)?)),
            }
        };
        self.with(run, read).await
    }

    pub async fn one(&self, run: usize, index: usize) -> Result<Arc<Snapshot<f32>>> {
        let mut found = None;
        let keep = async |_, snapshot| {
            found = Some(snapshot);
            Ok(())
        };
        self.each(run, [index], keep).await?;
        Ok(found.expect("it was visited"))
    }

    /// Hands `visit` the `snapshots` of a run, in rising order and one at a time.
    pub async fn each(
        &self,
        position: usize,
        snapshots: impl IntoIterator<Item = usize>,
        mut visit: impl AsyncFnMut(usize, Arc<Snapshot<f32>>) -> Result<()>,
    ) -> Result<()> {
        let run = &self.runs[position];
        let mut producer = None;
        let rows = if self.simulates() { Vec::new() } else { self.dataset.snapshots(run)? };
        for index in snapshots {
            let frame = if self.simulates() {
                let device = self.device;
                let begin = move |dataset: &Dataset, run: &Run| {
                    Ok(Producer::new(run.clone(), &dataset.source(&run.case)?, None, device)?.owing(usize::MAX))
                };
                let producer = match &mut producer {
                    Some(producer) => producer,
                    None => producer.insert(Lent::new(self.with(position, begin).await?)),
                };
                while !producer.has_reached(index) {
                    self.unless_stopped(producer.compute(move |producer| producer.advance(index, PATIENCE))).await?;
                }
                producer.compute(move |producer| producer.take(index)).await?.frame
            } else {
                let row = row(&rows, run, index)?;
                self.with(position, move |dataset, run| dataset.read(run, &row)).await?
            };
            let snapshot = self.with(position, move |_, run| Ok(run.snapshot(frame, index))).await?;
            visit(index, Arc::new(snapshot)).await?;
        }
        Ok(())
    }
}
