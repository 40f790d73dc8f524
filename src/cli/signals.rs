//! Turns a signal into a request to stop.

use futures::future::select_all;
use tokio::signal::unix::{SignalKind, signal};

use super::Exit;
use crate::{Error, Monitor, Result};

/// Returns a monitor that the first signal stops. A signal handler cannot be removed, so it lasts until the command
/// ends.
pub(crate) fn stopping_monitor() -> Result<Monitor> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build().map_err(Error::failed)?;
    let hangup = (!ignores_hangup()).then_some(SignalKind::hangup());
    let kinds = [SignalKind::interrupt(), SignalKind::terminate()].into_iter().chain(hangup);
    let mut signals =
        runtime.block_on(async { kinds.map(signal).collect::<Result<Vec<_>, _>>() }).map_err(Error::failed)?;
    let monitor = Monitor::default();
    let to_stop = monitor.clone();
    let listen = async move {
        select_all(signals.iter_mut().map(|signal| Box::pin(signal.recv()))).await;
        to_stop.stop();
        tracing::info!("stopping; a second Ctrl-C ends at once, and loses nothing that is committed");
        signals[0].recv().await;
        std::process::exit(Exit::Failed as i32);
    };
    std::thread::spawn(move || runtime.block_on(listen));
    Ok(monitor)
}

/// Whether SIGHUP is ignored, as it is under `nohup`, where the job is meant to outlive its terminal.
fn ignores_hangup() -> bool {
    // SAFETY: all zeros is a valid `sigaction`, and with no new action the call only fills in the old one.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(libc::SIGHUP, std::ptr::null(), &raw mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}
