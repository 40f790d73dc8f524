//! Networks that learn from snapshots. This is the only module that uses Burn.
//!
//! `schedule` says which snapshot each step sees, `replay` holds the recent ones, and a `lesson`
//! turns one into a `network`'s input and target. The `trainer` steps on an `objective`: the data loss
//! and a `physics` loss. A trained `model` answers questions, and `evaluate` scores its answers.
//!
//! The two kinds of network, `envelope` and `paper`, are made of `layers`, and those of `ops`.

mod card;
mod consistency;
mod envelope;
mod evaluate;
mod folder;
mod layers;
mod lesson;
mod marks;
mod model;
mod network;
mod objective;
mod ops;
mod pace;
mod paper;
mod physics;
mod predict;
mod replay;
mod schedule;
mod settings;
mod split;
mod tables;
mod trainer;
mod weights;
mod winograd;

pub use card::Card;
pub use evaluate::{Evaluation, Exam};
pub use folder::ModelFolder;
pub use lesson::{Lesson, Material, Sample};
pub use marks::{Exams, Marks, MethodMeans, unseen};
pub use model::Model;
pub use network::Question;
pub use pace::step_seconds;
pub use paper::{Extremes, Scaling};
pub use predict::{Prediction, Request};
pub use replay::{Key, Replay};
pub use schedule::{Draw, Schedule};
pub use settings::{Architecture, Task, Train};
pub use split::{Part, Split};
pub use tables::ModelTables;
pub use trainer::Trainer;
