//! What the stages share: the plan, the threads that they hand work to, and the way to stop.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;

use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

use super::Progress;
use crate::config::Plan;
use crate::dataset::Dataset;
use crate::error::{Error, Result};

pub struct Context {
    pub plan: Plan,
    pub output: Dataset,
    pub progress: Progress,
    pub stop: CancellationToken,
    first_failure: Mutex<Option<Error>>,
}

impl Context {
    pub fn new(plan: Plan, output: Dataset, progress: Progress, stop: CancellationToken) -> Self {
        Self { plan, output, progress, stop, first_failure: Mutex::default() }
    }

    pub fn is_stopping(&self) -> bool {
        self.stop.is_cancelled()
    }

    /// Waits for `future`, unless a stop is asked for first.
    pub async fn unless_stopped<T>(&self, future: impl Future<Output = T>) -> Result<T> {
        self.stop.run_until_cancelled(future).await.ok_or(Error::Stopped)
    }

    /// Runs a stage to its end. If it fails the others are asked to stop, but are not dropped, so
    /// each can commit what it has.
    pub async fn guard<T>(&self, stage: impl Future<Output = Result<T>>) -> Option<T> {
        match stage.await {
            Ok(value) => return Some(value),
            Err(Error::Stopped) => {}
            Err(error) => drop(self.first_failure.lock().expect("no panic holds it").get_or_insert(error)),
        }
        self.stop.cancel();
        None
    }

    /// What guarded stages made, or the first cause of their failure.
    pub fn verdict<T>(&self, made: Option<T>) -> Result<T> {
        match self.first_failure.lock().expect("no panic holds it").take() {
            Some(error) => Err(error),
            None => made.ok_or(Error::Stopped),
        }
    }
}

fn bug<E>(_: E) -> Error {
    Error::Failed("a bug in psistream stopped the run; the message above says where".into())
}

/// Does `work` on the rayon pool.
pub async fn compute<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    let (sender, receiver) = oneshot::channel();
    rayon::spawn(move || drop(sender.send(catch_unwind(AssertUnwindSafe(work)))));
    receiver.await.map_err(bug)?.map_err(bug)?
}

/// Does `work` on a thread that may wait for the disk.
pub async fn on_disk<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(bug)?
}

/// A stage's state, which it lends to other threads for one piece of work at a time.
pub struct Lent<S>(Option<S>);

impl<S: Send + 'static> Lent<S> {
    pub fn new(state: S) -> Self {
        Self(Some(state))
    }

    pub async fn compute<T: Send + 'static>(
        &mut self,
        work: impl FnOnce(&mut S) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let loan = self.loan(work);
        self.take_back(compute(loan).await)
    }

    pub async fn on_disk<T: Send + 'static>(
        &mut self,
        work: impl FnOnce(&mut S) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let loan = self.loan(work);
        self.take_back(on_disk(loan).await)
    }

    fn loan<T, W: FnOnce(&mut S) -> Result<T>>(
        &mut self,
        work: W,
    ) -> impl FnOnce() -> Result<(Result<T>, S)> + use<S, T, W> {
        let state = self.0.take();
        move || state.map(|mut state| (work(&mut state), state)).ok_or_else(|| bug(()))
    }

    fn take_back<T>(&mut self, returned: Result<(Result<T>, S)>) -> Result<T> {
        let (result, state) = returned?;
        self.0 = Some(state);
        result
    }
}

impl<S> std::ops::Deref for Lent<S> {
    type Target = S;
    fn deref(&self) -> &S {
        self.0.as_ref().expect("every loan is awaited")
    }
}
