//! Builds the network that a model's settings name.

use std::sync::Arc;

use super::card::ModelCard;
use super::envelope::EnvelopeNetwork;
use super::network::Network;
use super::paper::PaperNetwork;
use super::scaling::Scaling;
use super::settings::{Architecture, TrainSettings};

impl ModelCard {
    pub(crate) fn network(&self) -> Arc<dyn Network> {
        build_network(&self.train, self.scaling, self.condition_range, self.output_gain)
    }
}

/// The arguments after `train` are those of a [`ModelCard`], and only the paper's networks use them.
pub(crate) fn build_network(
    train: &TrainSettings,
    scaling: Option<Scaling>,
    condition_range: [f64; 2],
    output_gain: f32,
) -> Arc<dyn Network> {
    match train.network {
        Architecture::Envelope => Arc::new(EnvelopeNetwork::new(train)),
        Architecture::Paper => {
            let scaling = scaling.expect("it is fitted before the first step");
            Arc::new(PaperNetwork::new(train, scaling, condition_range, output_gain))
        }
    }
}
