//! Estimates how long a model still has to train.
//!
//! The mean speed so far would mislead twice. A step costs many times more once a physics loss has begun, and less once
//! the solver has made the last run and left the cores.

use std::time::Instant;

use crate::model::TrainSettings;

/// A typical step takes this many times as long as the quickest one.
const TYPICAL_OVER_QUICKEST: f64 = 1.15;

pub(super) struct TimeLeft {
    steps: usize,
    /// The first step with a physics loss, and how many plain steps such a step is worth.
    physics: (usize, f64),
    /// The first step that no longer waits for new runs.
    admission_steps: usize,
    /// When the steps of the present kind began, and the first of them.
    phase: Option<(Instant, usize)>,
    /// The least seconds that a plain step's worth of work has taken in this phase.
    quickest: f64,
}

impl TimeLeft {
    /// A step with the physics loss costs `physics_cost` times one without.
    pub(super) fn new(train: &TrainSettings, admission_steps: usize, physics_cost: f64) -> Self {
        let physics = (if train.has_physics() { train.physics_start } else { train.steps }, physics_cost);
        Self { steps: train.steps, physics, admission_steps, phase: None, quickest: f64::INFINITY }
    }

    /// The work of the steps from `first` up to `end`, in plain steps.
    fn work(&self, first: usize, end: usize) -> f64 {
        let (start, cost) = self.physics;
        let until = |step: usize| step.min(start) as f64 + cost * step.saturating_sub(start) as f64;
        (until(end) - until(first)).max(0.0)
    }

    /// Notes that `done` steps are done, of which the last took these `seconds`, and returns the seconds left. It is
    /// `None` just after a change of pace.
    pub(super) fn after_step(&mut self, done: usize, seconds: f64) -> Option<f64> {
        self.quickest = self.quickest.min(seconds / self.work(done - 1, done));
        if done == self.physics.0 + 1 {
            self.quickest = seconds / self.physics.1;
        }
        if [self.physics.0, self.admission_steps].contains(&done) {
            self.phase = None;
        }
        let &mut (began, first) = self.phase.get_or_insert((Instant::now(), done));
        let pace = began.elapsed().as_secs_f64() / self.work(first, done);
        let paced_until = if done < self.admission_steps { self.admission_steps } else { self.steps };
        let later = TYPICAL_OVER_QUICKEST * self.quickest * self.work(paced_until, self.steps);
        (done > first).then(|| pace * self.work(done, paced_until) + later)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::PhysicsLoss;

    #[test]
    fn the_dear_steps_count_before_the_physics_loss_has_begun() {
        let train = TrainSettings { steps: 100, physics: PhysicsLoss::Sp, physics_start: 60, ..Default::default() };
        let mut time_left = TimeLeft::new(&train, 3, 10.0);
        assert_eq!(time_left.after_step(1, 1.0), None);
        // One step waits for runs, and takes no time here. Then come 57 plain steps, and 40 that cost ten times as much.
        let seconds = time_left.after_step(2, 1.0).unwrap() / TYPICAL_OVER_QUICKEST;
        assert!((457.0..470.0).contains(&seconds), "{seconds}");
    }
}
