//! Scores a model and the baselines on snapshots that the model has not seen.

mod comparison;
mod means;
mod model_tables;
#[cfg(feature = "train")]
mod refine;
#[cfg(feature = "train")]
mod rows;
#[cfg(feature = "train")]
mod waves;

pub use comparison::ComparedModel;
pub(crate) use comparison::{ModelRecord, compare};
pub(crate) use means::{HeldOutRuns, held_out_runs, scored_runs};
pub use means::{MeanScores, MethodMeans, ScoreColumn};
pub use model_tables::tables;
pub(crate) use model_tables::{model_table_files, model_table_parts, save_model_tables};
#[cfg(feature = "train")]
pub(crate) use refine::score_refined;
#[cfg(feature = "train")]
pub(crate) use rows::ScoredSnapshot;
#[cfg(feature = "train")]
pub(crate) use waves::HeldOutWave;
