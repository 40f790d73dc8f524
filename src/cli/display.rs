//! Progress on stderr: bars on a terminal, and plain lines anywhere else.

use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};

use indicatif::{MultiProgress, ProgressBar, ProgressStyle};

use super::text::duration;
use crate::pipeline::{Progress, Stage};

const BAR_LENGTH: u64 = 1000;
const LINE_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Display(MultiProgress);

/// How one stage is shown.
struct View {
    bar: Option<ProgressBar>,
    began: Instant,
    last_line: Instant,
    has_ended: bool,
}

/// Log lines go above the bars.
impl Write for Display {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.suspend(|| io::stderr().write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        io::stderr().flush()
    }
}

impl Display {
    pub fn start_logging() -> Self {
        let display = Self(MultiProgress::new());
        let writer = display.clone();
        let logger =
            tracing_subscriber::fmt().without_time().with_target(false).with_level(false).log_internal_errors(false);
        logger.with_writer(move || writer.clone()).init();
        display
    }

    /// Draws `progress` until `work` is done.
    pub async fn showing<T>(&self, progress: &Progress, work: impl Future<Output = T>) -> T {
        let mut work = std::pin::pin!(work);
        let mut views = Vec::new();
        loop {
            let result = tokio::time::timeout(Duration::from_millis(100), &mut work).await;
            let stages = progress.stages();
            views.resize_with(stages.len(), || self.view());
            views.iter_mut().zip(&stages).for_each(|(view, stage)| view.draw(stage));
            if let Ok(result) = result {
                views.iter().filter_map(|view| view.bar.as_ref()).for_each(ProgressBar::abandon);
                return result;
            }
        }
    }

    fn view(&self) -> View {
        let style = ProgressStyle::with_template("{prefix:>9.bold} {bar:24.cyan/blue} {wide_msg}")
            .expect("the template is valid");
        let is_terminal = io::stderr().is_terminal() && !self.0.is_hidden();
        let bar = is_terminal.then(|| self.0.add(ProgressBar::new(BAR_LENGTH).with_style(style)));
        View { bar, began: Instant::now(), last_line: Instant::now(), has_ended: false }
    }
}

impl View {
    fn draw(&mut self, stage: &Stage) {
        if self.has_ended {
            return;
        }
        let done = stage.done();
        let total = stage.total() as f64;
        let elapsed = self.began.elapsed();
        self.has_ended = done >= total;
        let time =
            match Duration::try_from_secs_f64(elapsed.as_secs_f64() * (total - done) / (done - stage.inherited as f64))
            {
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
