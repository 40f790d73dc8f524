//! Makes a training sample of a snapshot, by augmenting it and giving it to the network to encode.

use std::sync::Arc;

use crate::augment::Augmentation;
use crate::cosmology::Cosmology;
use crate::field::Snapshot;
use crate::model::{Example, MAX_PHYSICS_GAP, Network, NetworkInput, PredictionRequest, Task, TrainSettings};
use crate::solver::leapfrog_step;

/// What one sample is made from.
pub(crate) struct SampleSource {
    pub truth: Arc<Snapshot>,
    /// The run's initial conditions, for evolution.
    pub start: Option<Arc<Snapshot>>,
    pub cosmology: Cosmology,
    pub augmentation: Augmentation,
    /// The scale factor at which the physics loss is taken, if there is one.
    pub physics_a: Option<f64>,
}

pub(crate) struct Sample {
    pub example: Example,
    /// The two inputs whose predictions a physics loss compares.
    pub physics_inputs: Option<[NetworkInput; 2]>,
}

#[derive(Clone)]
pub(crate) struct SampleBuilder {
    train: TrainSettings,
    network: Arc<dyn Network>,
    /// The side of a sample's target, which is the whole fine grid or a crop.
    side: usize,
}

impl SampleBuilder {
    /// For snapshots on a grid of `fine_side`.
    pub(crate) fn new(train: &TrainSettings, network: Arc<dyn Network>, fine_side: usize) -> Self {
        Self { train: train.clone(), network, side: train.crop.unwrap_or(fine_side) }
    }

    /// The largest number of snapshots that a validation uses. It is smaller where each sample holds whole fields.
    pub(crate) fn validation_size(&self) -> usize {
        let side = if self.train.has_physics() { self.side } else { self.network.truth_side(self.side) };
        ((1 << 22) / side.pow(3)).clamp(4, 64)
    }

    pub(crate) fn build(
        &self,
        SampleSource { truth, start, cosmology, augmentation, physics_a }: &SampleSource,
    ) -> Sample {
        let grid = truth.grid.with_side(self.side);
        let gap = self.train.physics_gap;
        let downsampling = self.train.downsampling(self.side);
        let target = augmentation.apply(truth, self.network.truth_side(self.side));
        let coarse = |fine: &Snapshot| augmentation.apply_and_downsample(fine, downsampling);
        let source = start.as_ref().map_or_else(|| coarse(truth), |start| augmentation.apply(start, start.grid.side));
        let request = PredictionRequest { source: &source, a: truth.time, grid, cosmology };
        let physics_inputs = |physics_a: f64| match self.train.task {
            Task::Evolution => {
                [physics_a, physics_a + gap].map(|a| self.network.input(PredictionRequest { a, ..request }))
            }
            Task::SuperResolution => {
                // Move the truth as near to `physics_a` as one step of the solver can.
                let first = leapfrog_step(
                    truth,
                    (physics_a - truth.time).clamp(-MAX_PHYSICS_GAP, MAX_PHYSICS_GAP),
                    Arc::new(*cosmology),
                );
                [coarse(&first), coarse(&leapfrog_step(&first, gap, Arc::new(*cosmology)))]
                    .map(|source| self.network.input(PredictionRequest { source: &source, a: source.time, ..request }))
            }
        };
        Sample { example: self.network.example(request, &target), physics_inputs: physics_a.map(physics_inputs) }
    }
}
