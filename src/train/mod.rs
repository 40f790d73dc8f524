//! Training: which samples each step sees, its losses, and the optimiser.
//!
//! The [`SampleSchedule`] chooses each step's snapshots, and the [`ReplayBuffer`] holds the recent ones. The
//! [`SampleBuilder`] augments a snapshot into a network's input and target. The [`Trainer`] steps on the gradient of
//! the [`objective`].

mod objective;
mod replay;
mod samples;
mod schedule;
mod timing;
mod trainer;

pub(crate) use replay::{ReplayBuffer, ReplayKey, SnapshotKey};
pub(crate) use samples::{Sample, SampleBuilder, SampleSource};
pub(crate) use schedule::{SampleChoice, SampleSchedule};
pub(crate) use timing::step_seconds;
pub(crate) use trainer::Trainer;
