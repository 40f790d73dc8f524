//! How much of one run's work is done. Nearly all of it comes late, so the share follows the forecast.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::monitor::StageProgress;
use super::threads::compute;
use crate::error::Result;
use crate::initial::InitialConditions;
use crate::simulation::Run;
use crate::solver::Forecast;

pub(crate) struct RunProgress<'time> {
    stage: &'time StageProgress,
    run: Run,
    initial: Arc<InitialConditions>,
    forecast: Option<Forecast>,
    began: Instant,
    /// Where this process took the run up.
    first_time: f64,
    shown: f64,
}

impl<'time> RunProgress<'time> {
    /// A shorter run is over before a forecast would be of use.
    const DELAY: Duration = Duration::from_millis(500);

    pub(crate) fn new(
        stage: &'time StageProgress,
        run: &Run,
        initial: Arc<InitialConditions>,
        first_time: f64,
    ) -> Self {
        Self { stage, run: run.clone(), initial, forecast: None, began: Instant::now(), first_time, shown: 0.0 }
    }

    pub(crate) async fn show(&mut self, time: f64) -> Result<()> {
        if self.forecast.is_none() && self.began.elapsed() > Self::DELAY {
            let run = self.run.clone();
            let initial = self.initial.clone();
            self.forecast = Some(compute(move || run.forecast(&initial)).await?);
        }
        if let Some(forecast) = &self.forecast {
            let before =
                if self.first_time > self.run.case.start() { forecast.share_done(self.first_time) } else { 0.0 };
            let share = ((forecast.share_done(time) - before) / (1.0 - before)).max(self.shown).min(0.99);
            self.stage.advance_within(std::mem::replace(&mut self.shown, share), share);
        }
        Ok(())
    }

    pub(crate) fn finish(self) {
        self.stage.advance_within(self.shown, 1.0);
    }
}
