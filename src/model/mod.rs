//! Networks, their files, and prediction.
//!
//! A [`ModelFolder`] holds a [`ModelCard`] and the weights. The card has the [`TrainSettings`], from which
//! `architecture` builds a `Network`, of the kind in `envelope`, `paper` or `refine`. A `Model` is a network with its
//! trained weights, and a `Predictor` checks a user's input before it passes that input to the model.
//!
//! Settings and files need no Burn, so a build without training can still verify and query a model's folder.

#[cfg(feature = "train")]
mod architecture;
mod card;
mod conditions;
#[cfg(feature = "train")]
mod consistency;
mod encoding;
#[cfg(feature = "train")]
mod envelope;
mod folder;
#[cfg(feature = "train")]
mod input;
mod input_range;
#[cfg(feature = "train")]
mod interpolation;
mod lineage;
mod memory;
#[cfg(feature = "train")]
mod network;
#[cfg(feature = "train")]
mod paper;
#[cfg(feature = "train")]
mod physics_loss;
#[cfg(feature = "train")]
mod predict;
#[cfg(feature = "train")]
mod refine;
#[cfg(feature = "train")]
mod refined;
mod scaling;
mod settings;
mod split;
mod tables;
#[cfg(feature = "train")]
mod trained;

#[cfg(feature = "train")]
pub(crate) use architecture::AnyNetwork;
pub(crate) use card::{MAX_STOPPED_SHARE, MODEL_FORMAT, ModelCard};
pub(crate) use encoding::Encoding;
pub(crate) use folder::ModelFolder;
#[cfg(feature = "train")]
pub use input::PredictOptions;
#[cfg(feature = "train")]
pub(crate) use input::PredictionInput;
pub(crate) use input_range::InputRange;
#[cfg(feature = "train")]
pub(crate) use interpolation::Interpolation;
pub(crate) use lineage::ParentModel;
#[cfg(feature = "train")]
pub(crate) use network::{Example, NetworkInput, PredictionRequest, WaveTensors};
#[cfg(feature = "train")]
pub(crate) use physics_loss::PhysicsResidual;
#[cfg(feature = "train")]
pub(crate) use predict::Predictor;
#[cfg(feature = "train")]
pub(crate) use refine::{RefineNetwork, cheap_run};
pub(crate) use scaling::{Extremes, Scaling};
pub(crate) use settings::{Architecture, LossKind, MAX_PHYSICS_GAP, PhysicsLoss, SplitBy, Task, TrainSettings};
pub(crate) use split::{Split, SplitPart};
pub(crate) use tables::{EvaluationRows, ModelTables};
#[cfg(feature = "train")]
pub(crate) use trained::Model;
