//! The solver and store stages. Each run has one of each, so that one run's writes overlap the
//! next one's steps.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::{StreamExt, stream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

use super::context::{Context, Lent, compute, on_disk};
use super::pace::Pace;
use super::{Delivery, Stage};
use crate::config::{queue_bytes, side_by_side};
use crate::dataset::{Measured, Outcome, Producer, Restart, Run, Tally, Writer};
use crate::error::{Error, Result};
use crate::learn::Key;

/// The longest that the solver works before it looks up.
pub const PATIENCE: Duration = Duration::from_millis(100);

/// From a run's solver to its store. A permit stands for the bytes that the event holds.
enum Event {
    Snapshot(Measured, Tally, OwnedSemaphorePermit),
    Restart(Restart, OwnedSemaphorePermit),
    /// Without a tally if the solver was not needed.
    End(Option<Tally>),
}

struct Stages<'a> {
    context: &'a Context,
    solvers: Semaphore,
    /// Counts KiB.
    queue: Arc<Semaphore>,
    feed: Option<mpsc::Sender<Delivery>>,
    simulated: Arc<Stage>,
    stored: Arc<Stage>,
}

/// Finishes every run that has no outcome yet.
pub async fn all(
    context: &Context,
    runs: &[Run],
    known: Vec<Option<Outcome>>,
    feed: Option<mpsc::Sender<Delivery>>,
) -> Result<Vec<Outcome>> {
    let inherited: usize = known.iter().flatten().map(|outcome| outcome.snapshots).sum();
    let planned: usize = runs
        .iter()
        .zip(&known)
        .filter(|(_, outcome)| outcome.is_none())
        .map(|(run, _)| run.case.scale_factors.len())
        .sum();
    let solvers = side_by_side(runs, context.plan.devices.solver);
    let stages = Stages {
        context,
        solvers: Semaphore::new(solvers),
        queue: Arc::new(Semaphore::new(queue_bytes(runs, context.plan.devices.solver).div_ceil(1 << 10))),
        feed,
        simulated: context.progress.add("simulate", "runs", known.iter().flatten().count(), runs.len()),
        stored: context.progress.add_follower("store", "snapshots", inherited, inherited + planned),
    };
    let mut outcomes = known.clone();
    let jobs =
        stream::iter(runs.iter().zip(known).enumerate()).take_while(|_| std::future::ready(!context.is_stopping()));
    let stages = &stages;
    let mut ends = jobs
        .map(|(index, (run, known))| async move { (index, context.guard(stages.finish(index, run, known)).await) })
        .buffer_unordered(solvers + 4);
    while let Some((index, outcome)) = ends.next().await {
        outcomes[index] = outcome;
    }
    outcomes.into_iter().collect::<Option<_>>().ok_or(Error::Stopped)
}

impl Stages<'_> {
    async fn finish(&self, index: usize, run: &Run, known: Option<Outcome>) -> Result<Outcome> {
        let outcome = match known {
            // A crash just after a run's last commit leaves its restart point.
            Some(outcome) => self.context.output.remove_restart(run).map(|()| outcome)?,
            None => self.make(index, run).await?,
        };
        self.deliver(Delivery::Ended { run: index, snapshots: outcome.resolved_snapshots(run) }).await;
        Ok(outcome)
    }

    async fn make(&self, index: usize, run: &Run) -> Result<Outcome> {
        let mut has_waited = false;
        let (solver, writer) = loop {
            let solver = self.context.unless_stopped(self.solvers.acquire()).await?.expect("it is never closed");
            let output = self.context.output.clone();
            let own = run.clone();
            if let Some(writer) = on_disk(move || Writer::claim(&output, &own)).await? {
                break (solver, writer);
            }
            // Another process has the run. When it ends or dies, what is left falls to us.
            drop(solver);
            if !std::mem::replace(&mut has_waited, true) {
                tracing::info!("waiting for another process, which holds the lock on {}", run.id);
            }
            self.context.unless_stopped(tokio::time::sleep(Duration::from_millis(250))).await?;
        };
        let mut writer = Lent::new(writer);
        let work = writer.work();
        let restart = writer.on_disk(|writer| Ok(writer.restart())).await?;
        let committed = writer.committed();
        let (events, inbox) = mpsc::channel(64);
        let solve = async {
            let _solver = solver;
            self.solve(run, work, committed, restart, events).await
        };
        let (_, outcome) =
            tokio::join!(self.context.guard(solve), self.context.guard(self.store(index, run, &mut writer, inbox)));
        if outcome.is_none() {
            // Whatever stopped the run, the snapshots that reached the disk still count.
            writer.on_disk(Writer::commit).await?;
        }
        outcome.ok_or(Error::Stopped)
    }

    /// Room in the queue for one snapshot of `run`.
    async fn room(&self, run: &Run) -> OwnedSemaphorePermit {
        let kib = run.case.frame_bytes().div_ceil(1 << 10) as u32;
        self.queue.clone().acquire_many_owned(kib).await.expect("it is never closed")
    }

    async fn solve(
        &self,
        run: &Run,
        work: Option<Vec<usize>>,
        committed: usize,
        restart: Option<Restart>,
        events: mpsc::Sender<Event>,
    ) -> Result<()> {
        let send = async |event| events.send(event).await.map_err(|_| Error::Stopped);
        let Some(work) = work else {
            self.simulated.advance();
            return send(Event::End(None)).await;
        };
        let output = self.context.output.clone();
        let case = run.case.clone();
        let source = Arc::new(on_disk(move || output.prepare_source(&case)).await?);
        let own = run.clone();
        let own_source = source.clone();
        let device = self.context.plan.devices.solver;
        let begin = move || Ok(Producer::new(own, &own_source, restart, device)?.owing(committed));
        let mut producer = Lent::new(compute(begin).await?);
        let mut pace = Pace::new(&self.simulated, run, source, producer.state().a);
        let last = run.case.scale_factors.len() - 1;
        let mut saved = Instant::now();
        for &snapshot in if work.is_empty() { std::slice::from_ref(&last) } else { &work } {
            while !producer.has_reached(snapshot) && !producer.has_stopped(snapshot) {
                let is_stopping = self.context.is_stopping();
                if is_stopping || saved.elapsed().as_secs_f64() > self.context.plan.restart_seconds {
                    let room = self.room(run).await;
                    send(Event::Restart(producer.compute(|producer| Ok(producer.restart_point())).await?, room))
                        .await?;
                    saved = Instant::now();
                }
                if is_stopping {
                    return Err(Error::Stopped);
                }
                producer.compute(move |producer| producer.advance(snapshot, PATIENCE)).await?;
                pace.show(producer.state().a).await?;
            }
            if producer.has_stopped(snapshot) || work.is_empty() {
                break;
            }
            // Room comes first, so that a snapshot which must wait does not exist yet.
            let room = self.room(run).await;
            let measured = producer.compute(move |producer| producer.take(snapshot)).await?;
            send(Event::Snapshot(measured, producer.tally(), room)).await?;
        }
        pace.finish();
        send(Event::End(Some(producer.tally()))).await
    }

    async fn store(
        &self,
        index: usize,
        run: &Run,
        writer: &mut Lent<Writer>,
        mut events: mpsc::Receiver<Event>,
    ) -> Result<Outcome> {
        let mut stored = 0;
        if writer.work().is_some() {
            // While the solver takes its first steps.
            writer.on_disk(Writer::prepare).await?;
        }
        loop {
            let due = writer.commit_due();
            let event = tokio::select! {
                biased;
                () = tokio::time::sleep_until(due.unwrap_or_else(Instant::now).into()), if due.is_some() => {
                    writer.on_disk(Writer::commit).await?;
                    continue;
                }
                event = events.recv() => event,
            };
            match event {
                Some(Event::Snapshot(measured, tally, room)) => {
                    let measured =
                        writer.on_disk(move |writer| writer.put(&measured, tally).map(|()| measured)).await?;
                    stored += 1;
                    self.stored.advance();
                    if self.feed.is_some() && !tally.unresolved {
                        let key = Key { run: index, snapshot: measured.index };
                        let run = run.clone();
                        let snapshot = compute(move || Ok(run.snapshot(measured.frame, key.snapshot))).await?;
                        self.deliver(Delivery::Snapshot(key, Arc::new(snapshot), room)).await;
                    }
                }
                Some(Event::Restart(restart, _room)) => {
                    writer.on_disk(move |writer| writer.save_restart(&restart)).await?
                }
                Some(Event::End(tally)) => {
                    self.stored.skip(run.case.scale_factors.len() - stored);
                    return writer.on_disk(move |writer| writer.finish(tally)).await;
                }
                None => return Err(Error::Stopped),
            }
        }
    }

    /// Waits while the feed is busy, which is what holds the solver back. A feed that has ended
    /// wants nothing more.
    async fn deliver(&self, delivery: Delivery) {
        if let Some(feed) = &self.feed {
            let _ = self.context.unless_stopped(feed.send(delivery)).await;
        }
    }
}
