//! What a solver expects of a run before it is made.

use crate::cosmology::interpolate;

#[derive(Clone, Debug, Default)]
pub(crate) struct Forecast {
    pub steps: u64,
    /// All that the run computes, in steps on the full grid.
    pub work: f64,
    /// The snapshots that are taken before the run stops.
    pub snapshots: usize,
    /// The time up to which the grid should hold.
    pub resolved_until: f64,
    /// A side that should resolve the last snapshot. It may be over the limit.
    pub side_needed: usize,
    /// Some times, each with the work up to it.
    pub(super) course: Vec<(f64, f64)>,
}

impl Forecast {
    /// How much of the run's work is done at `time`.
    pub(crate) fn share_done(&self, time: f64) -> f64 {
        interpolate(&self.course, time).map_or(1.0, |work| work / self.work)
    }

    pub(super) fn add(&mut self, time: f64, work: f64) {
        self.work += work;
        if self.course.last().is_none_or(|&(last_time, last_work)| time > last_time && self.work > 1.01 * last_work) {
            self.course.push((time, self.work));
        }
    }
}
