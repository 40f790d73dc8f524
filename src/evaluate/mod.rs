//! A model's scores beside those of the baselines, on snapshots that it has not seen.

mod means;
#[cfg(feature = "train")]
mod methods;

pub(crate) use means::{HeldOutRuns, held_out_runs};
pub use means::{MeanScores, MethodMeans};
#[cfg(feature = "train")]
pub(crate) use methods::HeldOutSnapshot;
