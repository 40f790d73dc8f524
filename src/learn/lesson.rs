//! From snapshots to samples: the symmetry first, and the downsampling after.

use std::sync::Arc;

use super::card::Card;
use super::network::{Example, Input, Network, Question};
use super::settings::{Architecture, MOST_GAP, Task, Train};
use crate::augment::Symmetry;
use crate::cosmology::Cosmology;
use crate::field::{Downsample, Snapshot};
use crate::solver::moment_later;

/// What one sample is made from.
pub struct Material {
    pub truth: Arc<Snapshot<f32>>,
    /// The run's initial conditions, for evolution.
    pub start: Option<Arc<Snapshot<f32>>>,
    pub cosmology: Cosmology,
    pub symmetry: Symmetry,
    /// The scale factor at which the physics loss is taken, if there is one.
    pub moment: Option<f64>,
}

pub struct Sample {
    pub(super) example: Example,
    /// The two inputs whose answers a physics loss compares.
    pub(super) pair: Option<[Input; 2]>,
}

#[derive(Clone)]
pub struct Lesson {
    pub(super) train: Train,
    pub(super) network: Arc<dyn Network>,
    /// Of a whole answer, or of a crop.
    side: usize,
}

impl Lesson {
    pub fn new(card: &Card) -> Self {
        Self::with(&card.train, card.network(), card.grid)
    }

    pub(super) fn with(train: &Train, network: Arc<dyn Network>, n: usize) -> Self {
        Self { train: train.clone(), network, side: train.crop.unwrap_or(n) }
    }

    /// The side of the point samples that are enough to train on, of a snapshot of side `n`. The
    /// envelope networks look at a small grid, so the replay buffer can hold many more runs.
    pub fn kept_side(train: &Train, n: usize) -> usize {
        let coarse = n / train.factor;
        match (train.network, train.task) {
            (Architecture::Envelope, Task::Evolution) => 2 * coarse,
            // Four nodes to a coarse cell leave 64 ways to place the coarse grid.
            (Architecture::Envelope, _) if train.downsample == Downsample::Sample && !train.has_physics() => {
                n.min(4 * coarse)
            }
            _ => n,
        }
    }

    /// The most snapshots that a validation looks at: fewer where each holds whole fields.
    pub fn validation_size(&self) -> usize {
        let side = if self.train.has_physics() { self.side } else { self.network.truth_side(self.side) };
        ((1 << 22) / side.pow(3)).clamp(4, 64)
    }

    pub fn sample(&self, Material { truth, start, cosmology, symmetry, moment }: &Material) -> Sample {
        let grid = truth.grid.with_side(self.side);
        let gap = self.train.physics_gap;
        let how = self.train.coarsening(self.side);
        let moved = symmetry.sample(truth, self.network.truth_side(self.side));
        let coarse = |fine: &Snapshot<f32>| match how.method {
            Downsample::Sample => symmetry.sample(fine, how.coarse),
            Downsample::Mean | Downsample::Spectral => how.apply(&symmetry.sample(fine, how.fine)),
        };
        let source = start.as_ref().map_or_else(|| coarse(truth), |start| symmetry.sample(start, start.grid.n));
        let question = Question { source: &source, a: truth.a, grid, cosmology };
        let pair = |moment: f64| match self.train.task {
            Task::Evolution => [moment, moment + gap].map(|a| self.network.input(Question { a, ..question })),
            Task::SuperResolution => {
                // As near to the moment as one step of the solver reaches.
                let first = moment_later(truth, (moment - truth.a).clamp(-MOST_GAP, MOST_GAP), cosmology);
                [coarse(&first), coarse(&moment_later(&first, gap, cosmology))]
                    .map(|source| self.network.input(Question { source: &source, a: source.a, ..question }))
            }
        };
        Sample { example: self.network.example(question, &moved), pair: moment.map(pair) }
    }
}
