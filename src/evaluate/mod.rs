//! Scores a model and the baselines on snapshots that the model has not seen.

mod means;
#[cfg(feature = "train")]
mod methods;

pub(crate) use means::{HeldOutRuns, held_out_runs};
pub use means::{MeanScores, MethodMeans};
#[cfg(feature = "train")]
pub(crate) use methods::HeldOutSnapshot;
