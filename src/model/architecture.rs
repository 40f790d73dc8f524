//! Builds the network that a model's settings name.

use std::sync::Arc;

use super::card::ModelCard;
use super::encoding::Encoding;
use super::envelope::EnvelopeNetwork;
use super::network::{Network, WaveNetwork};
use super::paper::PaperNetwork;
use super::refine::RefineNetwork;
use super::settings::{Architecture, TrainSettings};

/// A network of either kind. It dereferences to what the two have in common.
#[derive(Clone)]
pub(crate) enum AnyNetwork {
    Wave(Arc<dyn WaveNetwork>),
    Refine(Arc<RefineNetwork>),
}

impl AnyNetwork {
    pub(crate) fn new(train: &TrainSettings, encoding: &Encoding) -> Self {
        match train.network {
            Architecture::Envelope => Self::Wave(Arc::new(EnvelopeNetwork::new(train, encoding))),
            Architecture::Paper => Self::Wave(Arc::new(PaperNetwork::new(train, encoding))),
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
        AnyNetwork::new(&self.train, &self.encoding)
    }
}
