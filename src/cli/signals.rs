//! Runs a command's stages, and turns a signal into a request to stop.

use futures::future::select_all;
use tokio::runtime::Runtime;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use super::display::Display;
use super::{Exit, failed, runtime};
use crate::error::Result;
use crate::pipeline::Progress;

/// A handler cannot be taken back, so one of these lasts until the command ends.
pub struct Supervisor<'a> {
    runtime: Runtime,
    stop: CancellationToken,
    display: &'a Display,
}

impl<'a> Supervisor<'a> {
    pub fn start(display: &'a Display) -> Result<Self> {
        let runtime = runtime().build().map_err(failed)?;
        let stop = CancellationToken::new();
        let hangup = (!ignores_hangup()).then_some(SignalKind::hangup());
        let kinds = [SignalKind::interrupt(), SignalKind::terminate()].into_iter().chain(hangup);
        let mut signals =
            runtime.block_on(async { kinds.map(signal).collect::<Result<Vec<_>, _>>() }).map_err(failed)?;
        let stopper = stop.clone();
        runtime.spawn(async move {
            select_all(signals.iter_mut().map(|signal| Box::pin(signal.recv()))).await;
            stopper.cancel();
            tracing::info!("stopping; a second Ctrl-C ends at once, and loses nothing that is committed");
            signals[0].recv().await;
            std::process::exit(Exit::Failed as i32);
        });
        Ok(Self { runtime, stop, display })
    }

    /// Runs `work` to its end, and draws its progress.
    pub fn run<T>(&self, work: impl AsyncFnOnce(Progress, CancellationToken) -> Result<T>) -> Result<T> {
        let progress = Progress::default();
        self.runtime.block_on(self.display.showing(&progress, work(progress.clone(), self.stop.clone())))
    }
}

/// As under `nohup`, where the job is meant to outlive its terminal.
fn ignores_hangup() -> bool {
    // SAFETY: all zeros is a valid `sigaction`, and with no new action the call only fills in the old one.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(libc::SIGHUP, std::ptr::null(), &raw mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}
