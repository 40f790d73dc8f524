//! A trained network, and the questions that it may be asked.

use std::collections::HashMap;
use std::sync::Arc;

use itertools::Itertools;

use super::card::ModelCard;
use super::folder::ModelFolder;
use super::network::{Network, PredictionRequest};
use super::settings::Task;
use crate::cosmology::Cosmology;
use crate::error::{At, Error, Result};
use crate::exchange::Labels;
use crate::field::{Device, Grid, Precision, Snapshot};
use crate::nn::{self, Weights};
use crate::simulation::Case;

pub(crate) struct Model {
    pub card: ModelCard,
    pub network: Arc<dyn Network>,
    pub weights: Weights,
    /// The least and the greatest value of each of the [`settings`] in the cases that were trained on.
    ranges: HashMap<&'static str, (f64, f64)>,
}

/// Allows for a value that was typed with six digits, or stored in single precision.
fn is_close(a: f64, b: f64) -> bool {
    (a - b).abs() <= 1e-5 * a.abs().max(b.abs())
}

/// By name, what must lie within the range of the training set.
fn settings(card: &ModelCard, grid: Grid, cosmology: &Cosmology, start: f64) -> Vec<(&'static str, f64)> {
    let mut settings = Labels::of(start, grid.box_size, cosmology).without("a").values().to_vec();
    settings.insert(0, ("the fine grid's side", grid.side as f64));
    settings.extend((card.train.task == Task::Evolution).then_some(("the starting a", start)));
    settings
}

impl Model {
    pub(crate) fn load(folder: &ModelFolder, device: Device) -> Result<Self> {
        let card = folder.card()?;
        let path = folder.weights();
        device.check(card.grid, Precision::F32)?;
        let network = card.network();
        let weights = network.parameters().load(&folder.read_weights(&card)?, &nn::burn_device(device)).at(&path)?;
        let of_case = |case: &Case| settings(&card, case.grid(), &case.cosmology(), case.start());
        let extremes = card.trained_cases().flat_map(of_case).into_grouping_map().minmax_by(|_, a, b| a.total_cmp(b));
        let ranges =
            extremes.into_iter().filter_map(|(name, extremes)| Some((name, extremes.into_option()?))).collect();
        Ok(Self { card, network, weights, ranges })
    }

    pub(crate) fn predict(&self, request: PredictionRequest) -> Snapshot {
        self.predict_with(&self.weights, request)
    }

    pub(crate) fn predict_with(&self, weights: &Weights, request: PredictionRequest) -> Snapshot {
        self.network.predict(weights, &[&self.network.input(request)]).remove(0).into_snapshot()
    }

    /// Refuses answers on `grid` in a universe, and evolution from a `start`, outside the range of the cases that
    /// were trained on.
    pub(crate) fn check_setting(&self, grid: Grid, cosmology: &Cosmology, start: f64) -> Result<()> {
        let difference = |(name, own): (&str, f64)| {
            let &(low, high) = self.ranges.get(name)?;
            let range = if low == high { format!("{low:?}") } else { format!("{low:?} to {high:?}") };
            (!is_close(own, own.clamp(low, high))).then(|| format!("{name} is {own:?}, where training had {range}"))
        };
        match settings(&self.card, grid, cosmology, start).into_iter().filter_map(difference).join("; ") {
            none if none.is_empty() => Ok(()),
            problem => Err(outside(problem)),
        }
    }

    /// Refuses a scale factor outside those that nearly all of the training runs reached.
    pub(crate) fn check_scale_factor(&self, a: f64) -> Result<()> {
        let [first, last] = self.card.scale_factors;
        let reached = self.card.reached.unwrap_or(0.0);
        let is_within = |end: f64| (first..=end).contains(&a) || is_close(a, first) && end >= first || is_close(a, end);
        match (is_within(last), is_within(reached)) {
            (false, _) => Err(outside(format!("a is {a}, where training had {first} to {last}"))),
            (_, false) if reached < first => Err(outside(format!("under 95% of the training runs reached a = {a}"))),
            (_, false) => {
                Err(outside(format!("under 95% of the training runs reached a = {a}; that many reached {reached}")))
            }
            _ => Ok(()),
        }
    }
}

fn outside(problem: String) -> Error {
    Error::input(problem, "use a model that was trained there, or add --extrapolate and check the result")
}
