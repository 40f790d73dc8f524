//! Lets a front end watch the progress of a long call, and stop it.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tokio_util::sync::CancellationToken;

use super::stage_times::{Activity, StageClock, StageTimes};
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

    /// How each stage of a pipeline has spent its time, in the order that the data takes. It leaves out those that have
    /// had nothing to do.
    pub fn stage_times(&self) -> Vec<StageTimes> {
        self.stages().iter().filter(|stage| stage.parts.load(Relaxed) > 0).filter_map(|stage| stage.times()).collect()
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
    began: Instant,
    /// The stage's own estimate of when it will end, where its speed so far would mislead.
    expected_end: Mutex<Option<Instant>>,
    clock: Option<StageClock>,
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
            began: Instant::now(),
            expected_end: Mutex::default(),
            clock: None,
        }
    }

    /// Measures the stage's [`StageTimes`]. It is in the state `idle` while it reports no other.
    pub(crate) fn timed(self, idle: Activity, advice: &'static str) -> Self {
        Self { clock: Some(StageClock::start(self.name, idle, advice)), ..self }
    }

    /// How it has spent its time, if it is one of the stages that pass data to each other.
    pub fn times(&self) -> Option<StageTimes> {
        self.clock.as_ref().map(StageClock::times)
    }

    /// Waits for `future`, and counts that time as `activity`.
    pub(crate) async fn during<T>(&self, activity: Activity, future: impl Future<Output = T>) -> T {
        match &self.clock {
            Some(clock) => clock.during(activity, future).await,
            None => future.await,
        }
    }

    /// Waits for the stage's own `work`.
    pub(crate) async fn busy<T>(&self, work: impl Future<Output = T>) -> T {
        self.during(Activity::Busy, work).await
    }

    /// Stops counting its time.
    pub(crate) fn end(&self) {
        self.clock.iter().for_each(StageClock::stop);
    }

    /// The time since it began.
    pub fn elapsed(&self) -> Duration {
        self.began.elapsed()
    }

    /// How long the rest should take. It is `None` until something is done, and for a stage that is not steady.
    pub fn time_left(&self) -> Option<Duration> {
        if let Some(end) = *self.expected_end.lock().expect("no panic holds it") {
            return Some(end.saturating_duration_since(Instant::now()));
        }
        let share_left = (self.total() as f64 - self.done()) / (self.done() - self.done_before as f64);
        Duration::try_from_secs_f64(self.elapsed().as_secs_f64() * share_left).ok().filter(|_| self.is_steady)
    }

    pub(crate) fn set_time_left(&self, seconds: f64) {
        let end = Duration::try_from_secs_f64(seconds).ok().and_then(|left| Instant::now().checked_add(left));
        *self.expected_end.lock().expect("no panic holds it") = end;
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
