//! Loads a trained network, predicts with it, and checks that a request lies within the range of its training.

use std::collections::HashMap;

use itertools::Itertools;

use super::architecture::AnyNetwork;
use super::card::ModelCard;
use super::folder::ModelFolder;
use super::network::PredictionRequest;
use super::settings::Task;
use crate::cosmology::Cosmology;
use crate::error::{At, Error, Result};
use crate::exchange::Labels;
use crate::field::{Device, Grid, Precision, Snapshot};
use crate::nn::{self, Weights};
use crate::simulation::{Case, to_eight_digits};

pub(crate) struct Model {
    pub card: ModelCard,
    pub network: AnyNetwork,
    pub weights: Weights,
    pub weights_sha256: String,
    device: Device,
    /// The least and the greatest value of each of the [`range_checked_values`] in the cases that were trained on.
    ranges: HashMap<&'static str, (f64, f64)>,
}

/// Whether two values are equal, allowing for one that was typed with six digits or stored in single precision.
pub(super) fn is_close(a: f64, b: f64) -> bool {
    (a - b).abs() <= 1e-5 * a.abs().max(b.abs())
}

/// The name and the value of each quantity that must lie within the range of the training set.
fn range_checked_values(card: &ModelCard, grid: Grid, cosmology: &Cosmology, start: f64) -> Vec<(&'static str, f64)> {
    let mut values = Labels::of(start, grid.box_size, cosmology).without("a").values().to_vec();
    values.insert(0, ("the fine grid's side", grid.side as f64));
    values.extend((card.train.task == Task::Evolution).then_some(("the starting a", start)));
    values
}

impl Model {
    pub(crate) fn load(folder: &ModelFolder, device: Device) -> Result<Self> {
        let card = folder.card()?;
        let path = folder.weights();
        device.check(card.grid, Precision::F32)?;
        let network = card.network();
        let bytes = folder.read_weights(&card)?;
        let weights = network.parameters().load(&bytes, &nn::burn_device(device)).at(&path)?;
        let case_values = |case: &Case| range_checked_values(&card, case.grid(), &case.cosmology(), case.start());
        let extremes =
            card.trained_cases().iter().flat_map(case_values).into_grouping_map().minmax_by(|_, a, b| a.total_cmp(b));
        let ranges =
            extremes.into_iter().filter_map(|(name, extremes)| Some((name, extremes.into_option()?))).collect();
        let weights_sha256 = card.weights_sha256.clone().unwrap_or_else(|| crate::hash::sha256(&bytes));
        Ok(Self { card, network, weights, weights_sha256, device, ranges })
    }

    /// Refuses a prediction of this `side` that the model's device cannot transform or hold.
    pub(crate) fn check_fits_device(&self, side: usize) -> Result<()> {
        if self.card.train.task == Task::Refine {
            // Only one tile is on the device at a time.
            return self.card.train.check_prediction_fits(side, Device::Cpu);
        }
        self.device.check(side, Precision::F32)?;
        self.card.train.check_prediction_fits(side, self.device)
    }

    /// Predicts ψ and V. Panics if the task is refine.
    pub(crate) fn predict(&self, request: PredictionRequest) -> Snapshot {
        self.predict_with(&self.weights, request)
    }

    pub(crate) fn predict_with(&self, weights: &Weights, request: PredictionRequest) -> Snapshot {
        let network = self.network.wave();
        network.predict(weights, &[&network.input(request)]).remove(0).into_snapshot()
    }

    /// Refuses a `grid`, a `cosmology` or, for evolution, a starting scale factor outside the range of the cases that
    /// were trained on.
    pub(crate) fn check_within_training_range(&self, grid: Grid, cosmology: &Cosmology, start: f64) -> Result<()> {
        let difference = |(name, value): (&str, f64)| {
            let &(low, high) = self.ranges.get(name)?;
            let is_outside = !is_close(value, value.clamp(low, high));
            // Values that were worked out carry rounding errors in their last digits.
            let [value, low, high] = [value, low, high].map(to_eight_digits);
            let range = if low == high { format!("{low:?}") } else { format!("{low:?} to {high:?}") };
            is_outside.then(|| format!("{name} is {value:?}, where training had {range}"))
        };
        match range_checked_values(&self.card, grid, cosmology, start).into_iter().filter_map(difference).join("; ") {
            problem if problem.is_empty() => Ok(()),
            problem => Err(outside_training(problem)),
        }
    }

    /// The first scale factor that was trained on, and the last that enough of the training runs reached, if any did.
    pub(crate) fn scale_factors(&self) -> [f64; 2] {
        let [first, last] = self.card.scale_factors;
        [first, self.card.reached.filter(|&reached| reached >= first).map_or(last, |reached| last.min(reached))]
    }

    /// Refuses a scale factor outside those that enough of the training runs reached.
    pub(crate) fn check_scale_factor(&self, a: f64) -> Result<()> {
        let [first, last] = self.card.scale_factors;
        let reached = self.card.reached.unwrap_or(0.0);
        let percent = 100.0 * self.card.min_share_reached();
        let is_within = |end: f64| (first..=end).contains(&a) || is_close(a, first) && end >= first || is_close(a, end);
        match (is_within(last), is_within(reached)) {
            (false, _) => {
                let end = self.scale_factors()[1];
                Err(outside_training(format!("a is {a}, where training had {first} to {end}")))
            }
            (_, false) if reached < first => {
                Err(outside_training(format!("under {percent}% of the training runs reached a = {a}")))
            }
            (_, false) => Err(outside_training(format!(
                "under {percent}% of the training runs reached a = {a}; that many reached {reached}"
            ))),
            _ => Ok(()),
        }
    }
}

fn outside_training(problem: String) -> Error {
    Error::input(problem, "use a model that was trained there, or add --extrapolate and check the result")
}
