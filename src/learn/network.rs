//! What every network does, whatever its task.

use burn::prelude::*;

use super::ops::{tensor, values};
use super::weights::{Layout, Weights};
use crate::cosmology::Cosmology;
use crate::field::{Complex, Grid, Snapshot};

/// Asks for the fields at `a` on `grid`, from a coarse snapshot or from initial conditions.
#[derive(Clone, Copy)]
pub struct Question<'a> {
    pub source: &'a Snapshot<f32>,
    pub a: f64,
    pub grid: Grid,
    pub cosmology: &'a Cosmology,
}

/// A question in a network's own terms.
pub struct Input {
    /// Of the answer.
    pub grid: Grid,
    pub a: f64,
    pub cosmology: Cosmology,
    /// `[side, side, side, channels]`.
    pub channels: Vec<f32>,
    pub side: usize,
    /// Values that hold for the whole volume.
    pub numbers: Vec<f32>,
    /// What the network's output corrects, on the answer's grid.
    pub base: Vec<f32>,
}

pub struct Example {
    pub input: Input,
    pub target: Vec<f32>,
}

/// The layers and the scaling, without the weights.
pub trait Network: Send + Sync {
    fn layout(&self) -> &Layout;

    /// An input for [`Self::answers`].
    fn input(&self, question: Question) -> Input;

    /// The side of the point samples of the answer that training looks at, if the answer's is `n`.
    fn truth_side(&self, n: usize) -> usize;

    fn example(&self, question: Question, truth: &Snapshot<f32>) -> Example;

    fn data_loss(&self, weights: &Weights, batch: &[&Example]) -> Tensor<1>;

    fn answers(&self, weights: &Weights, batch: &[&Input]) -> Vec<Fields>;
}

/// A snapshot as tensors.
#[derive(Clone)]
pub struct Fields {
    pub grid: Grid,
    pub a: f64,
    /// `[2, x, y, z]`: the real and the imaginary part.
    pub psi: Tensor<4>,
    /// `[1, x, y, z]`.
    pub potential: Tensor<4>,
}

impl Fields {
    pub fn of(snapshot: &Snapshot<f32>, device: &Device) -> Self {
        let Snapshot { grid, a, psi, potential } = snapshot;
        let n = snapshot.grid.n;
        let parts = psi.iter().map(|z| z.re).chain(psi.iter().map(|z| z.im)).collect();
        let potential = tensor(potential.clone(), [1, n, n, n], device);
        Self { grid: *grid, a: *a, psi: tensor(parts, [2, n, n, n], device), potential }
    }

    pub fn into_snapshot(self) -> Snapshot<f32> {
        let parts = values(self.psi);
        let (re, im) = parts.split_at(self.grid.cells());
        let psi = re.iter().zip(im).map(|(&re, &im)| Complex::new(re, im)).collect();
        Snapshot { grid: self.grid, a: self.a, psi, potential: values(self.potential) }
    }
}

/// `[samples, side, side, side, channels]`.
pub fn stack<'a>(samples: impl IntoIterator<Item = &'a [f32]>, side: usize, device: &Device) -> Tensor<5> {
    let samples: Vec<_> = samples.into_iter().collect();
    tensor(samples.concat(), [samples.len(), side, side, side, samples[0].len() / side.pow(3)], device)
}
