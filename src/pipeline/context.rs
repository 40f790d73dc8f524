//! What the stages of one pipeline share, and how a failure in one stops the others.

use std::sync::Mutex;

use super::monitor::Monitor;
use crate::config::Plan;
use crate::dataset::Dataset;
use crate::error::{Error, Result};

pub(crate) struct Context<'a> {
    pub plan: &'a Plan,
    pub output: Dataset,
    pub monitor: Monitor,
    first_failure: Mutex<Option<Error>>,
}

impl<'a> Context<'a> {
    pub(crate) fn new(plan: &'a Plan, output: Dataset, monitor: &Monitor) -> Self {
        Self { plan, output, monitor: monitor.child(), first_failure: Mutex::default() }
    }

    /// How many threads may wait for the disk. The allocator keeps memory for each one that has rewritten a block of the
    /// catalog, so there are many only where snapshots are written.
    pub(crate) fn disk_threads(&self) -> usize {
        let keeps_snapshots = self.plan.runs.cases().any(|case| case.settings.store.keep_snapshots);
        rayon::current_num_threads() + if keeps_snapshots { 8 } else { 1 }
    }

    /// Runs a stage to its end. If it fails the others are asked to stop, but are not dropped, so
    /// each can commit what it has.
    pub(crate) async fn guard<T>(&self, stage: impl Future<Output = Result<T>>) -> Option<T> {
        match stage.await {
            Ok(value) => return Some(value),
            Err(Error::Stopped) => {}
            Err(error) => drop(self.first_failure.lock().expect("no panic holds it").get_or_insert(error)),
        }
        self.monitor.stop();
        None
    }

    /// Returns the first failure of any guarded stage, or else their `output`. With neither, they were stopped.
    pub(crate) fn result<T>(&self, output: Option<T>) -> Result<T> {
        match self.first_failure.lock().expect("no panic holds it").take() {
            Some(error) => Err(error),
            None => output.ok_or(Error::Stopped),
        }
    }
}
