//! Reports how much of one run's work is done. Nearly all the work comes late, so the share is taken from the
//! forecast.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::monitor::StageProgress;
use super::threads::compute;
use crate::error::Result;
use crate::initial::InitialConditions;
use crate::simulation::Run;
use crate::solver::Forecast;

pub(crate) struct RunProgress<'a> {
    stage: &'a StageProgress,
    run: Run,
    initial: Arc<InitialConditions>,
    forecast: Option<Forecast>,
    began: Instant,
    /// The simulation time at which this process started or resumed the run.
    first_time: f64,
    /// The share of the run that has been reported to the stage.
    shown: f64,
}

impl<'a> RunProgress<'a> {
    /// The forecast is made only after this delay, since a shorter run is over before it would be of use.
    const DELAY: Duration = Duration::from_millis(500);

    pub(crate) fn new(stage: &'a StageProgress, run: &Run, initial: Arc<InitialConditions>, first_time: f64) -> Self {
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
                if self.first_time > self.run.case.start() { forecast.fraction_done(self.first_time) } else { 0.0 };
            let share = ((forecast.fraction_done(time) - before) / (1.0 - before)).max(self.shown).min(0.99);
            self.stage.advance_within(std::mem::replace(&mut self.shown, share), share);
        }
        Ok(())
    }

    pub(crate) fn finish(self) {
        self.stage.advance_within(self.shown, 1.0);
    }
}
