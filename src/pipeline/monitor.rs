//! Lets a front end watch the progress of a long call, and stop it.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use tokio_util::sync::CancellationToken;

use crate::error::{Error, Result};

/// A unit of work is counted in this many parts, so that one long run still shows progress.
const PARTS: f64 = 1e6;

/// Shows the progress of a long call to another thread, which may also stop it. Clones watch the same call.
#[derive(Clone, Debug, Default)]
pub struct Monitor {
    stages: Arc<Mutex<Vec<Arc<StageProgress>>>>,
    pub(crate) stop: CancellationToken,
}

impl Monitor {
    /// The stages that have begun, in that order.
    pub fn stages(&self) -> Vec<Arc<StageProgress>> {
        self.stages.lock().expect("no panic holds it").clone()
    }

    /// Asks the call to save what it has, and to fail with [`Error::Stopped`]. The request cannot be withdrawn.
    pub fn stop(&self) {
        self.stop.cancel();
    }

    /// Whether [`Self::stop`] has been called.
    pub fn is_stopping(&self) -> bool {
        self.stop.is_cancelled()
    }

    /// Returns a monitor that shows the same stages and stops when this one does. Stopping it does not stop this one.
    pub(crate) fn child(&self) -> Self {
        Self { stages: self.stages.clone(), stop: self.stop.child_token() }
    }

    pub(crate) fn check_not_stopping(&self) -> Result<()> {
        if self.is_stopping() { Err(Error::Stopped) } else { Ok(()) }
    }

    /// Waits for `future`, unless a stop is asked for first.
    pub(crate) async fn unless_stopped<T>(&self, future: impl Future<Output = T>) -> Result<T> {
        self.stop.run_until_cancelled(future).await.ok_or(Error::Stopped)
    }

    pub(crate) fn add(&self, stage: StageProgress) -> Arc<StageProgress> {
        let stage = Arc::new(stage);
        self.stages.lock().expect("no panic holds it").push(stage.clone());
        stage
    }
}

/// How far one stage has come.
#[derive(Debug)]
pub struct StageProgress {
    /// The stage's name, such as `simulate`.
    pub name: &'static str,
    /// What it counts, such as `runs`.
    pub unit: &'static str,
    /// The units that were done before this call began, which must not count towards its speed.
    pub done_before: usize,
    /// Whether its speed so far says how long the rest will take.
    pub is_steady: bool,
    total: AtomicU64,
    parts: AtomicU64,
    note: Mutex<String>,
}

impl StageProgress {
    pub(crate) fn new(name: &'static str, unit: &'static str, done_before: usize, total: usize) -> Self {
        Self {
            name,
            unit,
            done_before,
            is_steady: true,
            total: (total as u64).into(),
            parts: 0.into(),
            note: Mutex::default(),
        }
    }

    /// Marks a stage whose work comes in bursts from another stage, so that its speed predicts nothing.
    pub(crate) fn unsteady(self) -> Self {
        Self { is_steady: false, ..self }
    }

    /// The units that the stage has to do in all. The number falls if a run stops early.
    pub fn total(&self) -> usize {
        self.total.load(Relaxed) as usize
    }

    /// The units that are done, with a share of those in progress.
    pub fn done(&self) -> f64 {
        self.done_before as f64 + self.parts.load(Relaxed) as f64 / PARTS
    }

    /// A few words on its state, such as the present loss.
    pub fn note(&self) -> String {
        self.note.lock().expect("no panic holds it").clone()
    }

    pub(crate) fn set_note(&self, note: String) {
        *self.note.lock().expect("no panic holds it") = note;
    }

    pub(crate) fn advance(&self) {
        self.advance_within(0.0, 1.0);
    }

    /// Moves one unit of work from the share `from` to the share `to`.
    pub(crate) fn advance_within(&self, from: f64, to: f64) {
        self.parts.fetch_add(((to * PARTS) as u64).saturating_sub((from * PARTS) as u64), Relaxed);
    }

    /// Removes from the total the units that turned out not to be needed.
    pub(crate) fn skip(&self, units: usize) {
        self.total.fetch_sub(units as u64, Relaxed);
    }
}
