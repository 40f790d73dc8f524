//! Shows progress on stderr: as bars on a terminal, and as plain lines anywhere else.

use std::io::{self, IsTerminal, Write};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use indicatif::{MultiProgress, ProgressBar, ProgressStyle};

use super::text::{bottleneck, duration};
use crate::{Monitor, StageProgress};

const BAR_LENGTH: u64 = 1000;
const REDRAW_INTERVAL: Duration = Duration::from_millis(100);
/// The stages' times say little before this.
const ADVICE_DELAY: Duration = Duration::from_secs(3);
const LINE_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub(crate) struct ProgressDisplay {
    bars: MultiProgress,
    draws_bars: bool,
}

/// How one stage is shown.
struct StageView {
    bar: Option<ProgressBar>,
    last_line: Instant,
    has_ended: bool,
}

/// How the slowest stage is shown.
struct AdviceView {
    bar: Option<ProgressBar>,
    last_line: Instant,
}

/// Log lines go above the bars.
impl Write for ProgressDisplay {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.bars.suspend(|| io::stderr().write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        io::stderr().flush()
    }
}

impl ProgressDisplay {
    /// Without `allows_bars`, progress is logged even on a terminal.
    pub(crate) fn new(allows_bars: bool) -> Self {
        let bars = MultiProgress::new();
        Self { draws_bars: allows_bars && io::stderr().is_terminal() && !bars.is_hidden(), bars }
    }

    /// Does `work`, and meanwhile draws the progress that `monitor` reports.
    pub(crate) fn show<T>(&self, monitor: &Monitor, work: impl FnOnce() -> T) -> T {
        let (working, ended) = mpsc::channel::<()>();
        let draw = move || {
            let mut views = Vec::new();
            let mut advice = AdviceView { bar: None, last_line: Instant::now() };
            let mut has_ended = false;
            while !has_ended {
                has_ended = ended.recv_timeout(REDRAW_INTERVAL) == Err(RecvTimeoutError::Disconnected);
                let stages = monitor.stages();
                views.resize_with(stages.len(), || self.new_view());
                views.iter_mut().zip(&stages).for_each(|(view, stage)| view.draw(stage));
                advice.draw(self, monitor);
            }
            advice.bar.iter().for_each(ProgressBar::finish_and_clear);
            views.iter().zip(monitor.stages()).for_each(|(view, stage)| view.close(&stage));
        };
        std::thread::scope(|scope| {
            scope.spawn(draw);
            let _working = working;
            work()
        })
    }

    fn new_view(&self) -> StageView {
        let style = ProgressStyle::with_template("{prefix:>9.bold} {bar:8.cyan/blue} {wide_msg}")
            .expect("the template is valid");
        let bar = self.draws_bars.then(|| self.bars.add(ProgressBar::new(BAR_LENGTH).with_style(style)));
        StageView { bar, last_line: Instant::now(), has_ended: false }
    }
}

impl StageView {
    fn draw(&mut self, stage: &StageProgress) {
        if self.has_ended {
            return;
        }
        let done = stage.done();
        let total = stage.total() as f64;
        self.has_ended = done >= total;
        let time = match stage.time_left() {
            _ if self.has_ended => format!("done in {}", duration(stage.elapsed())),
            _ if !stage.is_steady => "as they come".into(),
            Some(left) => format!("{} left", duration(left)),
            None => "starting".into(),
        };
        let shares = stage.times().filter(|_| !self.has_ended).map_or(String::new(), |times| {
            let [busy, starved, blocked] = times.shares().map(|share| 100.0 * share);
            format!("; busy {busy:.0}%, starved {starved:.0}%, blocked {blocked:.0}%")
        });
        // A narrow terminal cuts off the end of the line, so the note comes before the shares.
        let note = Some(stage.note()).filter(|note| !note.is_empty()).map_or(String::new(), |note| format!(", {note}"));
        let line = format!("{}, {time}{note}{shares}", count(stage));
        if let Some(bar) = &self.bar {
            bar.set_prefix(stage.name);
            bar.set_position(if self.has_ended { BAR_LENGTH } else { (BAR_LENGTH as f64 * done / total) as u64 });
            if self.has_ended { bar.finish_with_message(line) } else { bar.set_message(line) }
        } else if self.has_ended || self.last_line.elapsed() > LINE_INTERVAL {
            tracing::info!("{}: {line}", stage.name);
            self.last_line = Instant::now();
        }
    }

    /// The error that follows would wipe the bar of a stage that was stopped, so a line takes its place.
    fn close(&self, stage: &StageProgress) {
        if let Some(bar) = self.bar.as_ref().filter(|_| !self.has_ended) {
            bar.finish_and_clear();
            tracing::info!("{}: stopped at {}", stage.name, count(stage));
        }
    }
}

fn count(stage: &StageProgress) -> String {
    format!("{}/{} {}", stage.done().floor(), stage.total(), stage.unit)
}

impl AdviceView {
    fn draw(&mut self, display: &ProgressDisplay, monitor: &Monitor) {
        let is_running = |stage: &StageProgress| stage.times().is_some() && stage.done() < stage.total() as f64;
        let is_shown = monitor.stages().iter().any(|stage| is_running(stage) && stage.elapsed() > ADVICE_DELAY);
        let Some(line) = bottleneck(&monitor.stage_times()).filter(|_| is_shown) else {
            return self.bar.take().iter().for_each(ProgressBar::finish_and_clear);
        };
        if display.draws_bars {
            let style = || ProgressStyle::with_template("{wide_msg}").expect("the template is valid");
            self.bar
                .get_or_insert_with(|| display.bars.add(ProgressBar::no_length().with_style(style())))
                .set_message(line);
        } else if self.last_line.elapsed() > LINE_INTERVAL {
            tracing::info!("{line}");
            self.last_line = Instant::now();
        }
    }
}
