//! Scores a model and the baselines on snapshots that the model has not seen.

mod means;
#[cfg(feature = "train")]
mod refine;
#[cfg(feature = "train")]
mod rows;
#[cfg(feature = "train")]
mod waves;

pub(crate) use means::{HeldOutRuns, held_out_runs};
pub use means::{MeanScores, MethodMeans, ScoreColumn};
#[cfg(feature = "train")]
pub(crate) use refine::score_refined;
#[cfg(feature = "train")]
pub(crate) use rows::ScoredSnapshot;
#[cfg(feature = "train")]
pub(crate) use waves::HeldOutWave;
