//! One run as an iterator of snapshots, with no disk.
//!
//! A [`Case`] is one set of settings, and a [`Run`] is one seed of it. [`Simulation`] holds the one loop that
//! drives a solver, whether a run is stored, made again for training, timed, or iterated over by a user.

mod case;
mod design;
mod run_list;
mod start;
mod stored;
mod timing;

use std::collections::VecDeque;
use std::time::Instant;

use serde::{Deserialize, Serialize};

use crate::analysis::{Diagnostics, HaloSettings, Halos, LinearPower};
use crate::error::{Error, Result};
use crate::field::{Device, Snapshot};
use crate::initial::InitialConditions;
use crate::solver::{Limit, SavedSolver, Solver, SolverStatus};
pub(crate) use case::{Case, CaseSettings, Prediction, Run, RunKey, SPECTRUM_REVISION, split_key};
pub(crate) use design::{Design, Parameter, Point, Range, Ranges, Scale, corners, to_eight_digits};
pub(crate) use run_list::RunList;
use start::RunStart;
pub(crate) use stored::{Inherited, StoredState};
pub(crate) use timing::{seconds_per_cell, seconds_to_reach};

/// The solver's progress, as the `runs` table records it.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct SolverProgress {
    pub steps: u64,
    pub seconds: f64,
    pub resolved_until: f64,
    pub unresolved: bool,
    #[serde(default)]
    pub limit: Limit,
    #[serde(default)]
    pub inherited: Inherited,
}

/// A snapshot that is ready to store.
pub(crate) struct MeasuredSnapshot {
    /// The snapshot's index among the case's times.
    pub index: usize,
    pub snapshot: Snapshot,
    pub diagnostics: Diagnostics,
    /// The power that linear theory expects in each shell. It is empty unless the run was drawn from a spectrum.
    pub linear_power: Vec<f64>,
    /// Its halos, if they were asked for.
    pub halos: Option<Halos>,
    pub progress: SolverProgress,
}

/// All the state that a run needs to resume with exactly the same steps.
pub(crate) struct RestartPoint {
    pub solver: SavedSolver,
    pub progress: SolverProgress,
}

/// What a run goes on from, where that is not its initial conditions.
#[derive(Default)]
pub(crate) struct Origin {
    pub restart: Option<RestartPoint>,
    /// Stored states, in order. The run takes each in place of the steps that lead to it, so none may lie beyond a
    /// snapshot that the states before it do not give.
    pub states: Vec<StoredState>,
    /// The solver's seconds so far, as the catalog has them.
    pub seconds: f64,
}

/// What a [`Simulation`] is ready to do.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum NextAction {
    Step,
    TakeSnapshot,
    /// It has just become unresolved, and [`Simulation::take_last_resolved`] has a state to keep.
    TakeLastResolved,
    /// It has given every snapshot that is wanted, or has stopped unresolved.
    End,
}

pub(crate) struct Simulation {
    run: Run,
    device: Device,
    /// It is `None` only while one solver makes room for the next.
    solver: Option<Box<dyn Solver>>,
    inherited: Inherited,
    /// The stored states that lie ahead.
    states: VecDeque<StoredState>,
    linear_power: Option<LinearPower>,
    halos: Option<HaloSettings>,
    seconds: f64,
    /// The indices of the snapshots that are still to be taken.
    wanted: VecDeque<usize>,
    /// The index of the snapshot at which stepping ends.
    last: usize,
    /// The number of leading snapshots that are made even if the run is unresolved.
    forced_snapshots: usize,
    keeps_last_resolved: bool,
    /// The latest state that was [worth keeping](SolverStatus::is_worth_keeping), until it is taken.
    last_resolved: Option<RestartPoint>,
}

impl Simulation {
    /// Starts from the first of these that there is: a restart point that the solver can use, a stored state, and
    /// `initial`.
    pub(crate) fn new(run: Run, initial: &InitialConditions, origin: Origin, device: Device) -> Result<Self> {
        let began = Instant::now();
        let setup = run.case.solver_setup();
        let mut states = VecDeque::from(origin.states);
        let mut seconds = origin.seconds;
        let resume = |RestartPoint { solver, progress }| {
            let solver = run.case.solver().resume(&setup, solver, device);
            let solver = solver
                .inspect_err(|error| tracing::warn!("the restart point of {}: {error}; the run starts again", run.id));
            let solver = solver.ok()?;
            tracing::debug!(time = solver.status().time, steps = progress.steps, "resumed from a restart point");
            seconds = seconds.max(progress.seconds);
            Some((solver, progress.inherited))
        };
        let (solver, inherited) = match origin.restart.and_then(resume) {
            Some(resumed) => resumed,
            None => match states.pop_front() {
                Some(state) => run.start_from(state, device)?,
                None => {
                    (run.case.solver().start(&setup, &RunStart { run: &run, initial }, device)?, Inherited::default())
                }
            },
        };
        states.retain(|state| state.time > solver.status().time);
        let linear_power = run.case.linear_power(initial);
        let seconds = seconds + began.elapsed().as_secs_f64();
        Ok(Self { device, inherited, states, linear_power, seconds, ..Self::with_solver(run, solver) })
    }

    fn with_solver(run: Run, solver: Box<dyn Solver>) -> Self {
        let count = run.case.times.len();
        Self {
            forced_snapshots: if run.case.settings.simulation.allow_unresolved { count } else { 0 },
            run,
            device: Device::Cpu,
            solver: Some(solver),
            inherited: Inherited::default(),
            states: VecDeque::new(),
            linear_power: None,
            halos: None,
            seconds: 0.0,
            wanted: (0..count).collect(),
            last: count - 1,
            keeps_last_resolved: false,
            last_resolved: None,
        }
    }

    /// Whether to copy each state that may be the last from which a finer grid can go on.
    pub(crate) fn keeping_last_resolved(self, keeps_last_resolved: bool) -> Self {
        Self { keeps_last_resolved, ..self }
    }

    /// Finds the halos of each snapshot, if there are `settings`.
    pub(crate) fn with_halos(self, settings: Option<HaloSettings>) -> Self {
        Self { halos: settings, ..self }
    }

    /// Takes only the snapshots with these ascending indices. If there are none, it still steps to the run's end.
    pub(crate) fn with_snapshots(self, snapshots: Vec<usize>) -> Self {
        Self { last: snapshots.last().copied().unwrap_or(self.last), wanted: snapshots.into(), ..self }
    }

    /// Makes the first `count` snapshots even if the run is unresolved, since an earlier version or other
    /// settings have made them before.
    pub(crate) fn with_forced_snapshots(self, count: usize) -> Self {
        Self { forced_snapshots: count.max(self.forced_snapshots), ..self }
    }

    fn solver(&mut self) -> &mut dyn Solver {
        self.solver.as_deref_mut().expect("a failed run is not used again")
    }

    fn status(&self) -> SolverStatus {
        self.solver.as_ref().expect("a failed run is not used again").status()
    }

    pub(crate) fn time(&self) -> f64 {
        self.status().time
    }

    pub(crate) fn progress(&self) -> SolverProgress {
        let SolverStatus { steps, resolved_until, unresolved, limit, .. } = self.status();
        let inherited = self.inherited;
        SolverProgress {
            steps: inherited.steps + steps,
            seconds: self.seconds,
            resolved_until: inherited.resolved_until.max(if inherited.unresolved { 0.0 } else { resolved_until }),
            unresolved: inherited.unresolved || unresolved,
            limit,
            inherited,
        }
    }

    pub(crate) fn next_action(&self) -> NextAction {
        let unresolved = self.progress().unresolved;
        let next = self.wanted.front().copied().unwrap_or(self.last);
        if unresolved && self.last_resolved.is_some() {
            NextAction::TakeLastResolved
        } else if unresolved && next >= self.forced_snapshots {
            NextAction::End
        } else if self.time() < self.run.case.times[next] {
            NextAction::Step
        } else if self.wanted.is_empty() {
            NextAction::End
        } else {
            NextAction::TakeSnapshot
        }
    }

    /// Steps while the next action is [`NextAction::Step`], and asks `should_pause` after each step. Steps also end
    /// on the snapshots that are not wanted, so that they are the same whichever snapshots are taken.
    pub(crate) fn step_until(&mut self, should_pause: impl Fn() -> bool) -> Result<()> {
        let began = Instant::now();
        while self.next_action() == NextAction::Step {
            self.step()?;
            if should_pause() {
                break;
            }
        }
        self.seconds += began.elapsed().as_secs_f64();
        Ok(())
    }

    fn step(&mut self) -> Result<()> {
        if let Some(state) = self.states.pop_front() {
            let SolverProgress { resolved_until, unresolved, .. } = self.progress();
            self.solver = None;
            let (solver, inherited) = self.run.start_from(state, self.device)?;
            self.solver = Some(solver);
            self.inherited = Inherited { resolved_until, unresolved, ..inherited };
            return Ok(());
        }
        let times = &self.run.case.times;
        let target = times[times.partition_point(|&time| time <= self.time())];
        self.solver().step_towards(target)?;
        let status = self.status();
        tracing::trace!(time = status.time, steps = status.steps, "took a step");
        self.check_finite(status.is_finite)?;
        if self.keeps_last_resolved && status.is_worth_keeping && !self.inherited.unresolved {
            // The old copy is freed first. No step follows the last snapshot, so that needs none.
            self.last_resolved = None;
            if status.time < self.run.case.end() {
                let mut state = self.restart_point()?;
                // It stays in the dataset, whose files do not depend on timing.
                state.progress.seconds = 0.0;
                self.last_resolved = Some(state);
            }
        }
        Ok(())
    }

    /// Takes the latest state that a finer grid could go on from, unless it has been taken already.
    pub(crate) fn take_last_resolved(&mut self) -> Option<RestartPoint> {
        self.last_resolved.take()
    }

    /// Takes the next wanted snapshot. Panics unless the next action is [`NextAction::TakeSnapshot`].
    pub(crate) fn take_snapshot(&mut self) -> Result<MeasuredSnapshot> {
        assert_eq!(self.next_action(), NextAction::TakeSnapshot);
        let began = Instant::now();
        let index = self.wanted.pop_front().expect("a snapshot is wanted");
        let (snapshot, mut diagnostics) = self.solver().snapshot()?;
        self.inherited.add_errors(&mut diagnostics);
        let linear_power = self.linear_power.as_ref().map_or_else(Vec::new, |linear| linear.at(snapshot.time));
        self.check_finite(diagnostics.is_finite())?;
        let halos =
            self.halos.map(|settings| self.run.case.halo_finder(settings, !self.progress().unresolved).find(&snapshot));
        let snapshot = self.run.case.settings.store.prepare(snapshot, &*self.run.case.clock());
        self.seconds += began.elapsed().as_secs_f64();
        let progress = self.progress();
        tracing::debug!(
            index,
            time = snapshot.time,
            steps = progress.steps,
            grid_error = diagnostics.grid_error,
            "took a snapshot"
        );
        Ok(MeasuredSnapshot { index, snapshot, diagnostics, linear_power, halos, progress })
    }

    /// Steps to the next snapshot and takes it, or returns `None` at the end. It fails with [`Error::Stopped`] within
    /// one step of `is_stopping` becoming true.
    pub(crate) fn next_snapshot(&mut self, is_stopping: impl Fn() -> bool) -> Result<Option<MeasuredSnapshot>> {
        self.step_until(is_stopping)?;
        match self.next_action() {
            NextAction::Step => Err(Error::Stopped),
            NextAction::TakeSnapshot => self.take_snapshot().map(Some),
            NextAction::TakeLastResolved => unreachable!("only the pipeline keeps that state"),
            NextAction::End => Ok(None),
        }
    }

    pub(crate) fn restart_point(&mut self) -> Result<RestartPoint> {
        Ok(RestartPoint { solver: self.solver().save()?, progress: self.progress() })
    }

    fn check_finite(&self, is_finite: bool) -> Result<()> {
        if is_finite {
            return Ok(());
        }
        let axis = self.run.case.clock().axes().time.name;
        Err(Error::Failed(format!(
            "{} is no longer finite at {axis} = {}; its earlier snapshots are kept",
            self.run.id,
            self.time()
        )))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::{Resolution, measure_wave};
    use crate::cosmology::Cosmology;
    use crate::field::{Complex, Grid};
    use crate::initial::Realization;
    use crate::solver::SimulationSettings;

    const TIMES: [f64; 4] = [0.25, 0.5, 0.75, 1.0];

    /// A mock solver that takes steps of 1/8, and is unresolved after 0.6.
    struct MockSolver(SolverStatus);

    impl Solver for MockSolver {
        fn step_towards(&mut self, target: f64) -> Result<()> {
            let time = target.min(self.0.time + 0.125);
            self.0 = SolverStatus {
                time,
                steps: self.0.steps + 1,
                resolved_until: time.min(0.6),
                unresolved: time > 0.6,
                ..self.0
            };
            Ok(())
        }

        fn status(&self) -> SolverStatus {
            self.0
        }

        fn snapshot(&mut self) -> Result<(Snapshot, Diagnostics)> {
            let grid = Grid::new(4, 1.0);
            let psi = vec![Complex::<f32>::ONE; grid.cells()];
            let resolution = Resolution::measure(&psi, grid);
            Ok(measure_wave(psi, grid, self.0.time, &Cosmology::default(), resolution, None))
        }

        fn save(&mut self) -> Result<SavedSolver> {
            unreachable!("no test saves it")
        }
    }

    fn simulation() -> Simulation {
        let simulation = SimulationSettings::new(1.0, 4, TIMES.into());
        let settings = CaseSettings::new(Cosmology::default(), simulation, None);
        let run = Run {
            id: String::new(),
            realization: Realization::default(),
            case: Case::new(settings, TIMES.into()).into(),
        };
        let start = SolverStatus { is_finite: true, ..SolverStatus::default() };
        Simulation::with_solver(run, Box::new(MockSolver(start)))
    }

    /// The times of the snapshots, and the time at the end.
    fn finish(mut simulation: Simulation) -> (Vec<f64>, f64) {
        let times = std::iter::from_fn(|| Some(simulation.next_snapshot(|| false).unwrap()?.snapshot.time)).collect();
        (times, simulation.time())
    }

    #[test]
    fn the_loop_takes_what_is_wanted_and_stops_when_any_solver_is_unresolved() {
        assert_eq!(finish(simulation()), (vec![0.25, 0.5], 0.625));
        assert_eq!(finish(simulation().with_forced_snapshots(3)), (vec![0.25, 0.5, 0.75], 0.75));
        assert_eq!(finish(simulation().with_snapshots(vec![1])), (vec![0.5], 0.5));
        assert_eq!(finish(simulation().with_snapshots(Vec::new()).with_forced_snapshots(4)), (Vec::new(), 1.0));
    }

    #[test]
    fn a_stop_comes_within_a_step_and_loses_no_snapshot() {
        let mut simulation = simulation();
        assert!(matches!(simulation.next_snapshot(|| true), Err(Error::Stopped)));
        assert_eq!(simulation.time(), 0.125);
        assert_eq!(finish(simulation).0, [0.25, 0.5]);
    }
}
