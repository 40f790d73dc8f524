//! Snapshots of ended runs: from the store or, where none are kept, from the solver again.

use std::sync::Arc;

use super::context::{Context, Lent, compute};
use super::simulate::PATIENCE;
use crate::dataset::{Dataset, Producer, Run};
use crate::error::{Error, Result};
use crate::field::Snapshot;

pub struct Library<'a> {
    context: &'a Context,
    pub dataset: Dataset,
    pub runs: &'a [Run],
}

impl<'a> Library<'a> {
    pub fn new(context: &'a Context, dataset: Dataset, runs: &'a [Run]) -> Self {
        Self { context, dataset, runs }
    }

    /// Whether getting one snapshot of a run costs about as much as getting all.
    pub fn simulates(&self) -> bool {
        !self.runs[0].case.settings.store.keep_snapshots
    }

    /// Hands `visit` the `snapshots` of a run, in rising order and one at a time.
    pub async fn each(
        &self,
        run: usize,
        snapshots: impl IntoIterator<Item = usize>,
        mut visit: impl AsyncFnMut(usize, Arc<Snapshot<f32>>) -> Result<()>,
    ) -> Result<()> {
        let (run, mut producer) = (&self.runs[run], None);
        let lost = |index| {
            Error::Failed(format!(
                "snapshot {index} of {} is not in the catalog; `psistream verify` finds the damage",
                run.id
            ))
        };
        let rows = if self.simulates() { Vec::new() } else { self.dataset.snapshots(run)? };
        for index in snapshots {
            let (own, dataset) = (run.clone(), self.dataset.clone());
            let frame = if self.simulates() {
                let source = self.context.plan.source(run);
                let producer = match &mut producer {
                    Some(producer) => producer,
                    None => producer.insert(Lent::new(compute(move || Producer::new(own, &source, None)).await?)),
                };
                while !producer.has_reached(index) && !producer.has_stopped() {
                    self.context
                        .unless_stopped(producer.compute(move |producer| producer.advance(index, PATIENCE)))
                        .await??;
                }
                producer.compute(move |producer| producer.take(index)).await?.ok_or_else(|| lost(index))?.frame
            } else {
                let row = rows.get(index).cloned().ok_or_else(|| lost(index))?;
                self.context.unless_stopped(compute(move || dataset.read(&own, &row))).await??
            };
            visit(
                index,
                Arc::new(frame.into_snapshot(run.case.settings.simulation.full_grid(), run.case.scale_factors[index])),
            )
            .await?;
        }
        Ok(())
    }
}
