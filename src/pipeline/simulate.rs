//! The solver and store stages. Each run has one of each, so that one run's writes overlap the
//! next one's steps.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::{StreamExt, stream};
use itertools::Itertools;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, SemaphorePermit, mpsc};
use tracing::{Instrument, info_span};

use super::context::Context;
use super::job::Job;
use super::monitor::StageProgress;
use super::run_progress::RunProgress;
use super::stage_times::Activity;
use super::threads::{Movable, compute, on_disk};
use crate::config::{Plan, concurrency, queue_bytes};
use crate::dataset::{RunOutcome, RunWriter};
use crate::error::{Error, Result};
use crate::field::Snapshot;
use crate::simulation::{MeasuredSnapshot, NextAction, Origin, RestartPoint, Run, RunList, Simulation, SolverProgress};

/// The solver pauses this often, to show its progress and to see whether it should stop.
const TIME_SLICE: Duration = Duration::from_millis(100);
/// How often the claim on a run that another process holds is tried again.
const CLAIM_POLL: Duration = Duration::from_millis(250);
/// This many runs may still be writing after their solvers have ended.
const WRITING_RUNS: usize = 4;
/// How often the queue of rows is checked, so that it is committed even while no run adds to it.
const COMMIT_POLL: Duration = Duration::from_millis(100);

/// What a later stage is told about a run. `run` is the run's position in the job.
pub(crate) enum RunUpdate {
    /// A resolved snapshot, in its stored form. The permit reserves its bytes in the queue until the loader has
    /// handled it.
    Snapshot {
        run: usize,
        index: usize,
        snapshot: Snapshot,
        _permit: OwnedSemaphorePermit,
    },
    Ended {
        run: usize,
        resolved_snapshots: usize,
    },
}

/// A message from a run's solver to its store stage. A permit reserves the message's bytes in the queue.
enum SolverOutput {
    Snapshot(MeasuredSnapshot, OwnedSemaphorePermit),
    Restart(RestartPoint, OwnedSemaphorePermit),
    LastResolved(RestartPoint, OwnedSemaphorePermit),
    /// The run has ended. The progress is `None` if the solver was not needed.
    End(Option<SolverProgress>),
}

/// What is left to simulate of one run.
struct Remaining {
    snapshots: Vec<usize>,
    /// How many snapshots the catalog has already.
    committed: usize,
    origin: Origin,
    /// Whether a restart point must be saved before the first step.
    must_save: bool,
}

struct Stages<'a> {
    context: &'a Context<'a>,
    /// Has a permit for each run that may be solved at once.
    solvers: Semaphore,
    /// Bounds the memory of the snapshots between the stages, with a permit for each KiB.
    queue: Arc<Semaphore>,
    updates: Option<mpsc::Sender<RunUpdate>>,
    simulated: Arc<StageProgress>,
    stored: Arc<StageProgress>,
}

/// Finishes every run that has no outcome yet, and sends the snapshots and the end of each run to `updates`.
pub(crate) async fn finish_runs(
    context: &Context<'_>,
    job: &Job,
    updates: Option<mpsc::Sender<RunUpdate>>,
) -> Result<Vec<RunOutcome>> {
    let Job { runs, outcomes: earlier_outcomes, .. } = job;
    let stored_before: usize = earlier_outcomes.iter().flatten().map(|outcome| outcome.snapshots).sum();
    let planned: usize = earlier_outcomes.iter().positions(Option::is_none).map(|run| runs.case(run).times.len()).sum();
    let [solver_advice, store_advice] = advice(context.plan);
    let finished = earlier_outcomes.iter().flatten().count();
    let solvers = concurrency(runs, context.plan.devices.solver);
    let stages = &Stages {
        context,
        solvers: Semaphore::new(solvers),
        queue: Arc::new(Semaphore::new(queue_bytes(runs, context.plan.devices.solver).div_ceil(1 << 10))),
        updates,
        simulated: context
            .monitor
            .add(StageProgress::new("simulate", "runs", finished, runs.len()).timed(Activity::Blocked, solver_advice)),
        stored: context.monitor.add(
            StageProgress::new("store", "snapshots", stored_before, stored_before + planned)
                .unsteady()
                .timed(Activity::Starved, store_advice),
        ),
    };
    let finish = async |position: usize| {
        (position, context.guard(stages.finish_run(runs, position, earlier_outcomes[position])).await)
    };
    let positions = stream::iter(0..runs.len()).take_while(|_| std::future::ready(!context.monitor.is_stopping()));
    let mut ends = positions.map(finish).buffer_unordered(solvers + WRITING_RUNS);
    let mut outcomes = earlier_outcomes.clone();
    let finish_all = async {
        while let Some((position, outcome)) = ends.next().await {
            outcomes[position] = outcome;
        }
    };
    tokio::select! {
        () = finish_all => {}
        () = stages.keep_committing() => {}
    }
    stages.simulated.end();
    let output = context.output.clone();
    stages.stored.busy(on_disk(move || output.commit())).await?;
    stages.stored.end();
    outcomes.into_iter().collect::<Option<_>>().ok_or(Error::Stopped)
}

/// What helps if the solver is the slowest stage, and if the store is.
fn advice(plan: &Plan) -> [&'static str; 2] {
    let solver = match plan.train() {
        Some(_) if plan.is_endless => "raise `train.reuse`, so that training needs fewer runs",
        Some(_) => "give it more cores with `--threads`",
        None => "share the runs among machines with `--shard`",
    };
    let store = match plan.runs.cases().next().map(|case| &case.settings.store) {
        Some(store) if store.keep_snapshots && plan.is_endless => "set `store.keep_snapshots = false`",
        Some(store) if store.keep_snapshots && store.mantissa_bits.is_none() => "write less with `store.mantissa_bits`",
        _ => "put `--out` on a faster disk",
    };
    [solver, store]
}

impl Stages<'_> {
    /// Commits the queued rows whenever that is due. It never ends, since a failure only asks the runs to stop.
    async fn keep_committing(&self) {
        let commit = async {
            loop {
                tokio::time::sleep(COMMIT_POLL).await;
                let output = self.context.output.clone();
                on_disk(move || output.commit_if_due()).await?;
            }
        };
        self.context.guard::<()>(commit).await;
        std::future::pending().await
    }

    async fn finish_run(&self, runs: &RunList, position: usize, earlier: Option<RunOutcome>) -> Result<RunOutcome> {
        let outcome = match earlier {
            Some(outcome) => outcome,
            None => {
                let run = runs.get(position);
                self.make_run(position, &run).instrument(info_span!("run", id = run.id)).await?
            }
        };
        let resolved_snapshots = outcome.resolved_snapshots(runs.case(position));
        self.send(RunUpdate::Ended { run: position, resolved_snapshots }).await;
        Ok(outcome)
    }

    async fn make_run(&self, position: usize, run: &Run) -> Result<RunOutcome> {
        let (solver_permit, mut writer) = self.claim(run).await?;
        let remaining = |writer: &mut RunWriter| {
            let Some(snapshots) = writer.snapshots_to_make() else { return Ok(None) };
            let (origin, must_save) = writer.origin()?;
            Ok(Some(Remaining { snapshots, committed: writer.committed(), origin, must_save }))
        };
        let remaining = self.stored.busy(writer.on_disk(remaining)).await?;
        let (to_store, from_solver) = mpsc::channel(64);
        let solve = async {
            let _permit = solver_permit;
            self.solve(run, remaining, to_store).await
        };
        let store = self.store(position, run, &mut writer, from_solver);
        let (_, outcome) = tokio::join!(
            self.context.guard(solve).instrument(info_span!("simulate")),
            self.context.guard(store).instrument(info_span!("store")),
        );
        if outcome.is_none() {
            // Whatever stopped the run, the snapshots that reached the disk still count.
            writer.on_disk(RunWriter::commit).await?;
        }
        outcome.ok_or(Error::Stopped)
    }

    /// Waits for a free solver and for the run's claim. If another process holds the claim, this one waits and then
    /// does whatever is left.
    async fn claim(&self, run: &Run) -> Result<(SemaphorePermit<'_>, Movable<RunWriter>)> {
        let monitor = &self.context.monitor;
        let mut has_waited = false;
        loop {
            let solver_permit = monitor.unless_stopped(self.solvers.acquire()).await?.expect("it is never closed");
            let output = self.context.output.clone();
            let claimed = run.clone();
            if let Some(writer) = self.stored.busy(on_disk(move || RunWriter::claim(&output, &claimed))).await? {
                return Ok((solver_permit, Movable::new(writer)));
            }
            drop(solver_permit);
            if !std::mem::replace(&mut has_waited, true) {
                tracing::info!("waiting for another process, which holds the lock on {}", run.id);
            }
            monitor.unless_stopped(tokio::time::sleep(CLAIM_POLL)).await?;
        }
    }

    /// Waits for room in the queue for one snapshot of `run`.
    async fn reserve(&self, run: &Run) -> OwnedSemaphorePermit {
        let kib = run.case.snapshot_bytes().div_ceil(1 << 10) as u32;
        self.queue.clone().acquire_many_owned(kib).await.expect("it is never closed")
    }

    async fn start(&self, run: &Run, remaining: Remaining) -> Result<(Movable<Simulation>, RunProgress<'_>)> {
        let output = self.context.output.clone();
        let case = run.case.clone();
        let initial = Arc::new(on_disk(move || output.prepare_initial_conditions(&case)).await?);
        let simulation = compute({
            let run = run.clone();
            let initial = initial.clone();
            let device = self.context.plan.devices.solver;
            let Remaining { snapshots, committed, origin, .. } = remaining;
            let keeps_snapshots = run.case.settings.store.keep_snapshots;
            let halos = self.context.plan.halos;
            move || {
                Ok(Simulation::new(run, &initial, origin, device)?
                    .keeping_last_resolved(keeps_snapshots)
                    .with_halos(halos)
                    .with_snapshots(snapshots)
                    .with_forced_snapshots(committed))
            }
        });
        let simulation = simulation.await?;
        let progress = RunProgress::new(&self.simulated, run, initial, simulation.time());
        Ok((Movable::new(simulation), progress))
    }

    async fn solve(&self, run: &Run, remaining: Option<Remaining>, to_store: mpsc::Sender<SolverOutput>) -> Result<()> {
        let send = async |output| to_store.send(output).await.map_err(|_| Error::Stopped);
        let Some(remaining) = remaining else {
            self.simulated.advance();
            return send(SolverOutput::End(None)).await;
        };
        let mut must_save = remaining.must_save;
        let (mut simulation, mut progress) = self.simulated.busy(self.start(run, remaining)).await?;
        let send_last_resolved = async |simulation: &mut Movable<Simulation>| match simulation
            .compute(|simulation| Ok(simulation.take_last_resolved()))
            .await?
        {
            Some(state) => send(SolverOutput::LastResolved(state, self.reserve(run).await)).await,
            None => Ok(()),
        };
        let mut last_saved = Instant::now();
        loop {
            match simulation.next_action() {
                NextAction::Step => {
                    let is_stopping = self.context.monitor.is_stopping();
                    let is_due = last_saved.elapsed().as_secs_f64() > self.context.plan.restart_seconds;
                    if std::mem::take(&mut must_save) || is_stopping || is_due {
                        // A run that resumes from this point will not pass that state again.
                        send_last_resolved(&mut simulation).await?;
                        let permit = self.reserve(run).await;
                        let restart = self.simulated.busy(simulation.compute(Simulation::restart_point)).await?;
                        send(SolverOutput::Restart(restart, permit)).await?;
                        last_saved = Instant::now();
                    }
                    if is_stopping {
                        return Err(Error::Stopped);
                    }
                    self.simulated.busy(simulation.compute(step_for_a_time_slice)).await?;
                    progress.show(simulation.time()).await?;
                }
                NextAction::TakeSnapshot => {
                    // Room in the queue is reserved first, so that a snapshot takes no memory while it waits.
                    let permit = self.reserve(run).await;
                    let measured = self.simulated.busy(simulation.compute(Simulation::take_snapshot)).await?;
                    send(SolverOutput::Snapshot(measured, permit)).await?;
                }
                NextAction::TakeLastResolved => send_last_resolved(&mut simulation).await?,
                NextAction::End => {
                    progress.finish();
                    return send(SolverOutput::End(Some(simulation.progress()))).await;
                }
            }
        }
    }

    async fn store(
        &self,
        position: usize,
        run: &Run,
        writer: &mut Movable<RunWriter>,
        mut from_solver: mpsc::Receiver<SolverOutput>,
    ) -> Result<RunOutcome> {
        let mut stored = 0;
        if writer.snapshots_to_make().is_some() {
            // This overlaps the solver's first steps.
            self.stored.busy(writer.on_disk(RunWriter::create_group)).await?;
        }
        loop {
            let due = writer.queue_due();
            let output = tokio::select! {
                biased;
                () = tokio::time::sleep_until(due.unwrap_or_else(Instant::now).into()), if due.is_some() => {
                    self.stored.busy(writer.on_disk(RunWriter::queue_rows)).await?;
                    continue;
                }
                output = from_solver.recv() => output.ok_or(Error::Stopped)?,
            };
            match output {
                SolverOutput::Snapshot(measured, permit) => {
                    let write = writer.on_disk(move |writer| writer.write_snapshot(&measured).map(|()| measured));
                    let measured = self.stored.busy(write).await?;
                    stored += 1;
                    self.stored.advance();
                    if self.updates.is_some() && !measured.progress.unresolved {
                        let MeasuredSnapshot { index, snapshot, .. } = measured;
                        self.send(RunUpdate::Snapshot { run: position, index, snapshot, _permit: permit }).await;
                    }
                }
                SolverOutput::Restart(restart, _permit) => {
                    self.stored.busy(writer.on_disk(move |writer| writer.save_restart(&restart))).await?
                }
                SolverOutput::LastResolved(state, _permit) => {
                    self.stored.busy(writer.on_disk(move |writer| writer.save_last_resolved(&state))).await?
                }
                SolverOutput::End(progress) => {
                    self.stored.skip(run.case.times.len() - stored);
                    return self.stored.busy(writer.on_disk(move |writer| writer.finish(progress))).await;
                }
            }
        }
    }

    /// Sends an update to the next stage. It waits while that stage is busy, which is what holds the solver back. If
    /// that stage has ended, the update is dropped.
    async fn send(&self, update: RunUpdate) {
        if let Some(updates) = &self.updates {
            let _ =
                self.stored.during(Activity::Blocked, self.context.monitor.unless_stopped(updates.send(update))).await;
        }
    }
}

fn step_for_a_time_slice(simulation: &mut Simulation) -> Result<()> {
    let began = Instant::now();
    simulation.step_until(|| began.elapsed() >= TIME_SLICE)
}
