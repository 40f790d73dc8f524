//! The public types. Each checks a user's input, and hands the work to the modules below.

mod dataset;
#[cfg(feature = "train")]
mod model;
mod pipeline;
mod snapshot;
#[cfg(test)]
mod tests;

pub use dataset::Dataset;
#[cfg(feature = "train")]
pub use model::{InterpolationOptions, Model};
pub use pipeline::{Pipeline, PipelineBuilder, RunOptions, Snapshots};
pub use snapshot::{Region, Snapshot};
