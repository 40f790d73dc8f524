//! Where the stages' work runs: computation and the reads that feed it on the rayon pool, and writes and other waits
//! for the disk on tokio's blocking threads.
//! The work stays inside the tracing span of the stage that asked for it.

use std::panic::{AssertUnwindSafe, catch_unwind};

use tokio::sync::oneshot;
use tracing::Span;

use super::work_queue;
use crate::error::{Error, Result};

/// Runs the stages to their end. They get a thread of their own, since the caller's may belong to another runtime.
/// At most `disk_threads` pieces of work are [on the disk](on_disk) at once.
pub(crate) fn block_on<T: Send>(disk_threads: usize, stages: impl AsyncFnOnce() -> Result<T> + Send) -> Result<T> {
    // A pool whose threads all waited here would have none left for the stages' work.
    if rayon::current_thread_index().is_some() {
        return Err(Error::input(
            "this call cannot be made from a rayon thread",
            "make it from a thread of your own; it uses all the cores itself",
        ));
    }
    let run = in_current_span(|| {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .max_blocking_threads(disk_threads)
            .enable_time()
            .build()
            .map_err(Error::failed)?;
        runtime.block_on(stages())
    });
    std::thread::scope(|scope| scope.spawn(run).join().map_err(|_| Error::bug())?)
}

/// Does `work` on the rayon pool, and waits for it. It is for callers that are not stages.
pub(crate) fn on_pool<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    let work = AssertUnwindSafe(in_current_span(work));
    rayon::scope(|_| catch_unwind(work)).map_err(|_| Error::bug())?
}

/// Does `work` on the rayon pool.
pub(crate) async fn compute<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    let (sender, receiver) = oneshot::channel();
    let work = AssertUnwindSafe(in_current_span(work));
    work_queue::spawn(move || drop(sender.send(catch_unwind(work))));
    receiver.await.map_err(|_| Error::bug())?.map_err(|_| Error::bug())?
}

/// Does `work` on a thread that may wait for the disk.
pub(crate) async fn on_disk<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(in_current_span(work)).await.map_err(|_| Error::bug())?
}

fn in_current_span<T>(work: impl FnOnce() -> T) -> impl FnOnce() -> T {
    let span = Span::current();
    move || span.in_scope(work)
}

/// A stage's state, which moves to another thread for each piece of work and then comes back.
pub(crate) struct Movable<S>(Option<S>);

impl<S: Send + 'static> Movable<S> {
    pub(crate) fn new(state: S) -> Self {
        Self(Some(state))
    }

    /// The state, unless a panic has lost it.
    pub(crate) fn get(&self) -> Option<&S> {
        self.0.as_ref()
    }

    pub(crate) async fn compute<T: Send + 'static>(
        &mut self,
        work: impl FnOnce(&mut S) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let work = self.move_into(work);
        self.take_back(compute(work).await)
    }

    pub(crate) async fn on_disk<T: Send + 'static>(
        &mut self,
        work: impl FnOnce(&mut S) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let work = self.move_into(work);
        self.take_back(on_disk(work).await)
    }

    fn move_into<T, W: FnOnce(&mut S) -> Result<T>>(
        &mut self,
        work: W,
    ) -> impl FnOnce() -> Result<(Result<T>, S)> + use<S, T, W> {
        let state = self.0.take();
        move || state.map(|mut state| (work(&mut state), state)).ok_or_else(Error::bug)
    }

    fn take_back<T>(&mut self, returned: Result<(Result<T>, S)>) -> Result<T> {
        let (result, state) = returned?;
        self.0 = Some(state);
        result
    }
}

impl<S> std::ops::Deref for Movable<S> {
    type Target = S;
    fn deref(&self) -> &S {
        self.0.as_ref().expect("every piece of work is awaited")
    }
}
