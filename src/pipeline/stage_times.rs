//! Divides each stage's time into busy, starved and blocked, and finds the stage that holds the others up.

use std::sync::Mutex;
use std::time::Instant;

/// A stage that waits for more than this share of its time is not the one that sets the pace.
const MAX_WAITING_SHARE: f64 = 0.25;

/// How a stage has spent its wall time so far, in seconds.
#[derive(Clone, Debug, Default)]
pub struct StageTimes {
    /// The stage's name, such as `simulate`.
    pub name: &'static str,
    /// It had work under way, for which it may have shared the threads with other stages.
    pub busy: f64,
    /// It waited for the stage before it.
    pub starved: f64,
    /// It waited for the stage after it.
    pub blocked: f64,
    /// The setting that helps most if this is the slowest stage.
    pub advice: &'static str,
}

impl StageTimes {
    /// The shares of its time that it was busy, starved and blocked.
    pub fn shares(&self) -> [f64; 3] {
        let parts = [self.busy, self.starved, self.blocked];
        parts.map(|seconds| seconds / parts.iter().sum::<f64>().max(1e-9))
    }

    /// The slowest of `stages`, which are in the order that the data takes. It is the last one that is seldom starved,
    /// or the first if all are often.
    pub fn bottleneck(stages: &[Self]) -> Option<&Self> {
        let sets_pace = |stage: &&Self| stage.starved <= MAX_WAITING_SHARE * (stage.starved + stage.busy);
        stages.iter().rfind(sets_pace).or(stages.first())
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Activity {
    Busy,
    Starved,
    Blocked,
}

/// Measures one stage's [`StageTimes`]. A stage may have several tasks, and is busy while any of them is.
#[derive(Debug)]
pub(super) struct StageClock(Mutex<ClockState>);

#[derive(Debug)]
struct ClockState {
    times: StageTimes,
    /// What the stage waits for while no task says otherwise.
    idle: Activity,
    /// The number of tasks in each activity.
    tasks: [isize; 3],
    /// When `times` was last brought up to date, or `None` once the stage has ended.
    updated: Option<Instant>,
}

impl StageClock {
    pub(super) fn start(name: &'static str, idle: Activity, advice: &'static str) -> Self {
        let times = StageTimes { name, advice, ..StageTimes::default() };
        Self(Mutex::new(ClockState { times, idle, tasks: [0; 3], updated: Some(Instant::now()) }))
    }

    /// Counts the time since the last call, and then makes a `change`.
    fn update<T>(&self, change: impl FnOnce(&mut ClockState) -> T) -> T {
        let mut state = self.0.lock().expect("no panic holds it");
        if let Some(updated) = &mut state.updated {
            let now = Instant::now();
            let seconds = (now - std::mem::replace(updated, now)).as_secs_f64();
            let mut activities = [Activity::Busy, Activity::Starved, Activity::Blocked].into_iter();
            match activities.find(|&activity| state.tasks[activity as usize] > 0).unwrap_or(state.idle) {
                Activity::Busy => state.times.busy += seconds,
                Activity::Starved => state.times.starved += seconds,
                Activity::Blocked => state.times.blocked += seconds,
            }
        }
        change(&mut state)
    }

    /// Counts a task as being in `activity` until its `future` is done.
    pub(super) async fn during<T>(&self, activity: Activity, future: impl Future<Output = T>) -> T {
        self.update(|state| state.tasks[activity as usize] += 1);
        let output = future.await;
        self.update(|state| state.tasks[activity as usize] -= 1);
        output
    }

    pub(super) fn stop(&self) {
        self.update(|state| state.updated = None);
    }

    pub(super) fn times(&self) -> StageTimes {
        self.update(|state| state.times.clone())
    }
}
