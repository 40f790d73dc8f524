//! Builds the network that a model's settings name.

use std::sync::Arc;

use super::card::ModelCard;
use super::conditions::Conditions;
use super::envelope::EnvelopeNetwork;
use super::network::{Network, WaveNetwork};
use super::paper::PaperNetwork;
use super::refine::RefineNetwork;
use super::scaling::Scaling;
use super::settings::{Architecture, TrainSettings};

/// A network of either kind. It dereferences to what the two have in common.
#[derive(Clone)]
pub(crate) enum AnyNetwork {
    Wave(Arc<dyn WaveNetwork>),
    Refine(Arc<RefineNetwork>),
}

impl AnyNetwork {
    /// The arguments after `train` are those of a [`ModelCard`], and only the paper's networks use the last three.
    pub(crate) fn new(
        train: &TrainSettings,
        conditions: &Conditions,
        scaling: Option<Scaling>,
        condition_range: [f64; 2],
        output_gain: f32,
    ) -> Self {
        match train.network {
            Architecture::Envelope => Self::Wave(Arc::new(EnvelopeNetwork::new(train, conditions))),
            Architecture::Paper => {
                let scaling = scaling.expect("it is fitted before the first step");
                Self::Wave(Arc::new(PaperNetwork::new(train, conditions, scaling, condition_range, output_gain)))
            }
            Architecture::Deterministic | Architecture::Generative => Self::Refine(Arc::new(RefineNetwork::new(train))),
        }
    }

    /// Panics if the task is refine.
    pub(crate) fn wave(&self) -> &dyn WaveNetwork {
        let Self::Wave(network) = self else { unreachable!("the task was checked") };
        &**network
    }

    /// Panics unless the task is refine.
    pub(crate) fn refine(&self) -> &RefineNetwork {
        let Self::Refine(network) = self else { unreachable!("the task was checked") };
        network
    }
}

impl std::ops::Deref for AnyNetwork {
    type Target = dyn Network;
    fn deref(&self) -> &Self::Target {
        match self {
            Self::Wave(network) => &**network,
            Self::Refine(network) => &**network,
        }
    }
}

impl ModelCard {
    pub(crate) fn network(&self) -> AnyNetwork {
        AnyNetwork::new(&self.train, &self.conditions, self.scaling, self.condition_range, self.output_gain)
    }
}
