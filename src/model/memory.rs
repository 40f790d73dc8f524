//! The memory that training and predicting need.

use super::settings::{Architecture, Task, TrainSettings};
use crate::augment::DownsampleMethod;
use crate::error::Result;
use crate::field::{Device, Grid};

/// The paper's super-resolution predicts in pieces once one layer's output would hold more values than this.
pub(crate) const MAX_LAYER_VALUES: usize = 1 << 29;
/// The largest cube that a network for refine takes at once, with its margins.
pub(crate) const MAX_TILE_SIDE: usize = 128;
/// The side of the cubes of a cheap run that a network for refine is trained on.
pub(crate) const SAMPLE_SIDE: usize = 24;

fn cells(side: usize) -> f64 {
    (side as f64).powi(3)
}

impl TrainSettings {
    /// The side to which a snapshot on `grid` can be subsampled or smoothed and still be enough to train on. Most
    /// networks look at a small grid, so the replay buffer can hold many more runs.
    pub(crate) fn replay_side(&self, grid: Grid) -> usize {
        let side = grid.side;
        let coarse = side / self.factor;
        match (self.network, self.task) {
            (Architecture::Envelope, Task::Evolution) => 2 * coarse,
            // Four nodes to a coarse cell leave 64 ways to place the coarse grid.
            (Architecture::Envelope, _) if self.downsample == DownsampleMethod::Sample && !self.has_physics() => {
                side.min(4 * coarse)
            }
            (_, Task::Refine) => self.cheap_side(grid),
            _ => side,
        }
    }

    /// The bytes that the replay buffer holds for a snapshot on `grid`: ψ and V, or a cheap run's two fields and
    /// the true density. It holds no truth that is read as crops.
    pub(crate) fn replay_bytes(&self, grid: Grid) -> usize {
        let reals = match (self.reads_crops(), self.task) {
            (false, _) => 3,
            (true, Task::Refine) => 2,
            (true, _) => 0,
        };
        reals * size_of::<f32>() * self.replay_side(grid).pow(3)
    }

    /// How many times finer a refined density is than its cheap run.
    pub(crate) fn refined_factor(&self) -> usize {
        if self.network == Architecture::Generative { self.factor } else { 1 }
    }

    /// The bytes that one prediction of this `side` needs: its whole fields, and four outputs of the widest layer.
    pub(crate) fn prediction_memory(&self, side: usize) -> f64 {
        let channels = self.channels as f64;
        let (fields, layer) = match (self.network, self.task) {
            (_, Task::Refine) => {
                let factor = self.refined_factor();
                // A very deep network has tiles of three times its margin.
                let tile_side = MAX_TILE_SIDE.max(3 * (2 * self.blocks + 4)).min(side / factor);
                (7.0, channels.max(cells(factor)) * cells(tile_side))
            }
            (Architecture::Paper, Task::Evolution) => (20.0, 1.5 * channels * cells(side)),
            (Architecture::Paper, _) => (20.0, (channels * cells(side)).min(MAX_LAYER_VALUES as f64)),
            _ => (20.0, channels * cells(side) / cells(self.factor)),
        };
        4.0 * (fields * cells(side) + 4.0 * layer)
    }

    pub(crate) fn check_prediction_fits(&self, side: usize, device: Device) -> Result<()> {
        let fix = "give a smaller input or factor";
        device.check_memory(&format!("a field of {side}³"), self.prediction_memory(side), fix)
    }

    /// The bytes that training and scoring need on `grid`, apart from the replay buffer.
    pub(crate) fn training_memory(&self, grid: Grid) -> f64 {
        let grid_side = grid.side;
        let channels = self.channels as f64;
        let layers = 2.0 * self.blocks as f64;
        // The number of values that a sample keeps for the backward pass, and the number of parameters divided by
        // channels².
        let (sample, parameters) = match (self.network, self.task) {
            (_, Task::Refine) => {
                let per_node = (4.0 * layers + 8.0) * channels + 20.0 * cells(self.refined_factor());
                (per_node * cells(SAMPLE_SIDE), 27.0 * (layers + 2.0))
            }
            (Architecture::Paper, Task::Evolution) => ((18.0 * channels + 60.0) * cells(grid_side), 4300.0),
            (Architecture::Paper, _) => ((8.0 * channels + 60.0) * cells(self.crop.unwrap_or(grid_side)), 650.0),
            _ => (((layers + 4.0) * channels + 400.0) * cells(grid_side / self.factor), 27.0 * layers),
        };
        let sample_with_physics = if self.has_physics() { 2.0 * sample + 90.0 * cells(grid_side) } else { sample };
        let scoring = match self.task {
            _ if self.holdout == 0.0 => 0.0,
            Task::Refine => {
                let side = self.cheap_side(grid) * self.refined_factor();
                8.0 * cells(grid_side) + self.prediction_memory(side) / 4.0
            }
            _ => 50.0 * cells(grid_side) + self.prediction_memory(grid_side) / 2.0,
        };
        4.0 * ((self.batch as f64 * sample_with_physics).max(scoring) + 9.0 * parameters * channels * channels)
    }
}
