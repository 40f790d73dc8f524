//! Makes a training sample of a snapshot, by augmenting it and giving it to the network to encode.

use std::sync::Arc;

use crate::augment::Augmentation;
use crate::cosmology::Cosmology;
use crate::field::Snapshot;
use crate::model::{AnyNetwork, Example, MAX_PHYSICS_GAP, NetworkInput, PredictionRequest, Task, TrainSettings};
use crate::solver::leapfrog_step;

/// What one sample is made from.
pub(crate) struct SampleSource {
    pub truth: Arc<Snapshot>,
    /// The run's initial conditions for evolution, or a cube of its cheap run for refine.
    pub input: Option<Arc<Snapshot>>,
    pub cosmology: Cosmology,
    pub augmentation: Augmentation,
    /// The scale factor at which the physics loss is taken, if there is one.
    pub physics_a: Option<f64>,
    /// Seeds a generative network's draws.
    pub noise_seed: u64,
}

pub(crate) struct Sample {
    pub example: Example,
    /// The two inputs whose predictions a physics loss compares.
    pub physics_inputs: Option<[NetworkInput; 2]>,
}

#[derive(Clone)]
pub(crate) struct SampleBuilder {
    train: TrainSettings,
    pub network: AnyNetwork,
    /// The side of a sample's target, which is the whole fine grid or a crop.
    side: usize,
}

impl SampleBuilder {
    /// For snapshots on a grid of `fine_side`.
    pub(crate) fn new(train: &TrainSettings, network: AnyNetwork, fine_side: usize) -> Self {
        Self { train: train.clone(), network, side: train.crop.unwrap_or(fine_side) }
    }

    /// The largest number of snapshots that a validation uses. It is smaller where each sample holds whole fields.
    pub(crate) fn validation_size(&self) -> usize {
        const MAX_SIZE: usize = 64;
        let AnyNetwork::Wave(network) = &self.network else { return MAX_SIZE };
        let side = if self.train.has_physics() { self.side } else { network.truth_side(self.side) };
        ((1 << 22) / side.pow(3)).clamp(4, MAX_SIZE)
    }

    pub(crate) fn build(&self, source: &SampleSource) -> Sample {
        let AnyNetwork::Refine(network) = &self.network else { return self.wave_sample(source) };
        let SampleSource { truth, input, cosmology, augmentation, noise_seed, .. } = source;
        let cheap = augmentation.turn(input.as_ref().expect("refine has a cheap run"));
        let truth = augmentation.turn(&Snapshot::clone(truth).into_density());
        Sample { example: network.example(&cheap, &truth, cosmology, *noise_seed), physics_inputs: None }
    }

    fn wave_sample(
        &self,
        SampleSource { truth, input: start, cosmology, augmentation, physics_a, .. }: &SampleSource,
    ) -> Sample {
        let network = self.network.wave();
        let grid = truth.grid.with_side(self.side);
        let gap = self.train.physics_gap;
        let downsampling = self.train.downsampling(self.side);
        let target = augmentation.apply(truth, network.truth_side(self.side));
        let coarse = |fine: &Snapshot| augmentation.apply_and_downsample(fine, downsampling);
        let source = start.as_ref().map_or_else(|| coarse(truth), |start| augmentation.apply(start, start.grid.side));
        let request = PredictionRequest { source: &source, a: truth.time, grid, cosmology };
        let physics_inputs = |physics_a: f64| match self.train.task {
            Task::Evolution => [physics_a, physics_a + gap].map(|a| network.input(PredictionRequest { a, ..request })),
            _ => {
                // Move the truth as near to `physics_a` as one step of the solver can.
                let first = leapfrog_step(
                    truth,
                    (physics_a - truth.time).clamp(-MAX_PHYSICS_GAP, MAX_PHYSICS_GAP),
                    Arc::new(*cosmology),
                );
                [coarse(&first), coarse(&leapfrog_step(&first, gap, Arc::new(*cosmology)))]
                    .map(|source| network.input(PredictionRequest { source: &source, a: source.time, ..request }))
            }
        };
        Sample { example: network.example(request, &target), physics_inputs: physics_a.map(physics_inputs) }
    }
}
