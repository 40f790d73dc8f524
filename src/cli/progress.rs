//! Shows progress on stderr: as bars on a terminal, and as plain lines anywhere else.

use std::io::{self, IsTerminal, Write};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use indicatif::{MultiProgress, ProgressBar, ProgressStyle};

use super::text::duration;
use crate::{Monitor, StageProgress};

const BAR_LENGTH: u64 = 1000;
const REDRAW_INTERVAL: Duration = Duration::from_millis(100);
const LINE_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub(crate) struct ProgressDisplay {
    bars: MultiProgress,
    draws_bars: bool,
}

/// How one stage is shown.
struct StageView {
    bar: Option<ProgressBar>,
    began: Instant,
    last_line: Instant,
    has_ended: bool,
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
            let mut has_ended = false;
            while !has_ended {
                has_ended = ended.recv_timeout(REDRAW_INTERVAL) == Err(RecvTimeoutError::Disconnected);
                let stages = monitor.stages();
                views.resize_with(stages.len(), || self.new_view());
                views.iter_mut().zip(&stages).for_each(|(view, stage)| view.draw(stage));
            }
            views.iter().filter_map(|view| view.bar.as_ref()).for_each(ProgressBar::abandon);
        };
        std::thread::scope(|scope| {
            scope.spawn(draw);
            let _working = working;
            work()
        })
    }

    fn new_view(&self) -> StageView {
        let style = ProgressStyle::with_template("{prefix:>9.bold} {bar:24.cyan/blue} {wide_msg}")
            .expect("the template is valid");

        let bar = self.draws_bars.then(|| self.bars.add(ProgressBar::new(BAR_LENGTH).with_style(style)));
        StageView { bar, began: Instant::now(), last_line: Instant::now(), has_ended: false }
    }
}

impl StageView {
    fn draw(&mut self, stage: &StageProgress) {
        if self.has_ended {
            return;
        }
        let done = stage.done();
        let total = stage.total() as f64;
        let elapsed = self.began.elapsed();
        self.has_ended = done >= total;
        let seconds_left = elapsed.as_secs_f64() * (total - done) / (done - stage.done_before as f64);
        let time = match Duration::try_from_secs_f64(seconds_left) {
            _ if self.has_ended => format!("done in {}", duration(elapsed)),
            _ if !stage.is_steady => "as they come".into(),
            Ok(left) => format!("{} left", duration(left)),
            Err(_) => "starting".into(),
        };
        let line = format!("{}/{total} {}, {time}  {}", done.floor(), stage.unit, stage.note());
        if let Some(bar) = &self.bar {
            bar.set_prefix(stage.name);
            bar.set_position(if self.has_ended { BAR_LENGTH } else { (BAR_LENGTH as f64 * done / total) as u64 });
            if self.has_ended { bar.finish_with_message(line) } else { bar.set_message(line) }
        } else if self.has_ended || self.last_line.elapsed() > LINE_INTERVAL {
            tracing::info!("{}: {}", stage.name, line.trim_end());
            self.last_line = Instant::now();
        }
    }
}
