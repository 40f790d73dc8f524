//! A trained network, and the questions that it may be asked.

use std::sync::Arc;

use itertools::Itertools;

use super::card::Card;
use super::folder::ModelFolder;
use super::network::{Network, Question};
use super::ops;
use super::settings::Task;
use super::weights::Weights;
use crate::cosmology::Cosmology;
use crate::dataset::Case;
use crate::error::{At, Error, Result};
use crate::field::{Device, Grid, Precision, Snapshot};

pub struct Model {
    pub card: Card,
    pub(super) network: Arc<dyn Network>,
    pub(super) weights: Weights,
}

/// Allows for a value that was typed with six digits, or stored in single precision.
fn is_close(a: f64, b: f64) -> bool {
    (a - b).abs() <= 1e-5 * a.abs().max(b.abs())
}

impl Model {
    pub fn load(folder: &ModelFolder, device: Device) -> Result<Self> {
        let (card, path) = (folder.card()?, folder.weights());
        device.check(card.grid, Precision::F32)?;
        let network = card.network();
        let weights = network.layout().load(&std::fs::read(&path).at(&path)?, &ops::on(device)).at(&path)?;
        Ok(Self { card, network, weights })
    }

    pub fn answer(&self, question: Question) -> Snapshot<f32> {
        self.answer_with(&self.weights, question)
    }

    pub(super) fn answer_with(&self, weights: &Weights, question: Question) -> Snapshot<f32> {
        self.network.answers(weights, &[&self.network.input(question)]).remove(0).into_snapshot()
    }

    /// Refuses answers on `grid` in a universe, and evolution from a `start`, that training did not see.
    pub fn check_setting(&self, grid: Grid, cosmology: &Cosmology, start: f64) -> Result<()> {
        let differences = |case: &Case| {
            let (own, known) = (cosmology, &case.settings.cosmology);
            let mut pairs = vec![
                ("the fine grid's side", grid.n as f64, self.card.grid as f64),
                ("box_mpc_h", grid.box_size, case.settings.simulation.box_mpc_h),
                ("omega_m", own.omega_m, known.omega_m),
                ("omega_b", own.omega_b, known.omega_b),
                ("h", own.h, known.h),
                ("axion_mass_ev", own.axion_mass_ev, known.axion_mass_ev),
                ("n_s", own.n_s, known.n_s),
            ];
            pairs.extend(own.sigma8.zip(case.sigma8).map(|(own, known)| ("sigma8", own, known)));
            pairs.extend((self.card.train.task == Task::Evolution).then_some(("the starting a", start, case.start())));
            pairs.retain(|&(_, own, known)| !is_close(own, known));
            pairs
                .into_iter()
                .map(|(name, own, known)| format!("{name} is {own:?}, where training had {known:?}"))
                .collect_vec()
        };
        match self.card.cases.iter().map(differences).min_by_key(Vec::len).unwrap_or_default().join("; ") {
            none if none.is_empty() => Ok(()),
            problem => Err(outside(problem)),
        }
    }

    /// Refuses a scale factor outside those that nearly all of the training runs reached.
    pub fn check_scale_factor(&self, a: f64) -> Result<()> {
        let ([first, last], reached) = (self.card.scale_factors, self.card.reached.unwrap_or(0.0));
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
