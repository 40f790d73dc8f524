//! Networks that learn from snapshots. This is the only module that uses Burn.
//!
//! `schedule` says which snapshot each step sees, `replay` holds the recent ones, `example` turns
//! one into a network's input and target, `trainer` takes the steps, and `evaluate` scores the result.

mod evaluate;
mod example;
mod folder;
mod network;
mod replay;
mod schedule;
mod settings;
mod trainer;

pub use evaluate::Evaluator;
pub use example::Example;
pub use folder::{Card, ModelFolder};
pub use replay::{Key, Replay};
pub use schedule::{Draw, Schedule, Split};
pub use settings::Train;
pub use trainer::{Trainer, step_seconds};
