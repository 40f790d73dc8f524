//! Writes logs to stderr: plain messages by default, and also times, levels and spans with `-v`, `RUST_LOG` or JSON.

use std::fmt;

use clap::ValueEnum;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::EnvFilter;
use tracing_subscriber::filter::{Directive, LevelFilter};
use tracing_subscriber::fmt::format::{FmtSpan, Writer};
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::registry::LookupSpan;

use super::progress::ProgressDisplay;

/// The log target of the error that ends a command. No filter hides it, since the exit code alone names no cause.
const EXIT_TARGET: &str = "psistream::exit";

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum LogFormat {
    Text,
    Json,
}

/// Sends logs to stderr, above the progress bars of the display that it returns.
pub(crate) fn start(verbose: u8, format: LogFormat) -> ProgressDisplay {
    let display = ProgressDisplay::new(format == LogFormat::Text);
    let from_user = std::env::var("RUST_LOG").unwrap_or_default();
    let (understood, mistyped): (Vec<_>, Vec<_>) =
        from_user.split(',').filter(|part| !part.is_empty()).partition(|part| part.parse::<Directive>().is_ok());
    let from_user = understood.join(",");
    let from_flag = ["", "psistream=debug", "psistream=trace"][verbose.min(2) as usize];
    // If two directives name the same target, the later one wins.
    let directives = format!("{},{from_user},{from_flag},{EXIT_TARGET}=error", LevelFilter::INFO);
    let writer = display.clone();
    let logger = tracing_subscriber::fmt()
        .log_internal_errors(false)
        .with_env_filter(EnvFilter::builder().parse_lossy(directives))
        .with_writer(move || writer.clone());
    // A span that closes logs how long it was busy and idle.
    let span_events = if verbose > 0 { FmtSpan::CLOSE } else { FmtSpan::NONE };
    match format {
        LogFormat::Json => logger.json().with_span_events(span_events).init(),
        LogFormat::Text if verbose > 0 || !from_user.is_empty() => logger.with_span_events(span_events).init(),
        LogFormat::Text => logger.event_format(MessageOnly).init(),
    }
    for part in mistyped {
        tracing::warn!(
            "`{part}` in RUST_LOG is ignored; write a level, or a module and a level, as in psistream=debug"
        );
    }
    display
}

/// Logs why the command fails.
pub(crate) fn error(cause: impl fmt::Display) {
    tracing::error!(target: EXIT_TARGET, "{cause}");
}

struct MessageOnly;

impl<S: Subscriber + for<'a> LookupSpan<'a>, F: for<'a> FormatFields<'a> + 'static> FormatEvent<S, F> for MessageOnly {
    fn format_event(&self, context: &FmtContext<S, F>, mut writer: Writer, event: &Event) -> fmt::Result {
        if *event.metadata().level() == Level::ERROR {
            writer.write_str("error: ")?;
        }
        context.format_fields(writer.by_ref(), event)?;
        writeln!(writer)
    }
}
