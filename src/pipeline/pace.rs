//! How much of one run's work is done. Nearly all of it comes late, so the share follows the forecast.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Stage;
use super::context::compute;
use crate::dataset::{Run, Settings, Source};
use crate::error::Result;
use crate::solver::Forecast;

pub struct Pace<'a> {
    stage: &'a Stage,
    run: Run,
    source: Arc<Source>,
    forecast: Option<Forecast>,
    began: Instant,
    /// Where this process took the run up.
    first_a: f64,
    shown: f64,
}

impl<'a> Pace<'a> {
    /// A shorter run is over before a forecast would be of use.
    const DELAY: Duration = Duration::from_millis(500);

    pub fn new(stage: &'a Stage, run: &Run, source: Arc<Source>, first_a: f64) -> Self {
        Self { stage, run: run.clone(), source, forecast: None, began: Instant::now(), first_a, shown: 0.0 }
    }

    pub async fn show(&mut self, a: f64) -> Result<()> {
        if self.forecast.is_none() && self.began.elapsed() > Self::DELAY {
            let run = self.run.clone();
            let source = self.source.clone();
            let forecast = move || {
                let Settings { cosmology, simulation, .. } = &run.case.settings;
                Ok(source.flow(&run)?.forecast(*cosmology, simulation, &run.case.scale_factors))
            };
            self.forecast = Some(compute(forecast).await?);
        }
        if let Some(forecast) = &self.forecast {
            let before = if self.first_a > self.run.case.start() { forecast.share_done(self.first_a) } else { 0.0 };
            let share = ((forecast.share_done(a) - before) / (1.0 - before)).max(self.shown).min(0.99);
            self.stage.advance_within(std::mem::replace(&mut self.shown, share), share);
        }
        Ok(())
    }

    pub fn finish(self) {
        self.stage.advance_within(self.shown, 1.0);
    }
}
