//! The data loss, the physics loss, and the balance of their gradients.

use burn::prelude::*;
use itertools::{Itertools, izip};

use super::samples::Sample;
use crate::model::{AnyNetwork, Architecture, LossKind, PhysicsResidual, TrainSettings};
use crate::nn::{Arithmetic, Weights, norm};

/// What training minimises.
pub(crate) struct Objective {
    pub train: TrainSettings,
    pub network: AnyNetwork,
}

impl Objective {
    pub(crate) fn loss(&self, kind: LossKind, weights: &Weights, batch: &[Sample]) -> Tensor<1> {
        if kind == LossKind::Data {
            return self.network.data_loss(weights, &batch.iter().map(|sample| &sample.example).collect_vec());
        }
        let inputs = batch.iter().flat_map(|sample| &sample.physics_inputs).flatten().collect_vec();
        let predictions = self.network.wave().predict(weights, &inputs);
        let ignores_global_phase = self.train.network == Architecture::Envelope;
        let residuals = izip!(inputs.chunks(2), predictions.chunks(2)).map(|(inputs, pair)| {
            PhysicsResidual { form: self.train.physics, cosmology: &inputs[0].cosmology, ignores_global_phase }
                .between(&pair[0], &pair[1])
        });
        Tensor::cat(residuals.collect(), 0).mean()
    }

    /// Returns a loss and its gradient. Each loss has a graph of its own, since Burn can backpropagate through a graph
    /// only once.
    fn loss_and_gradient(&self, kind: LossKind, weights: &Weights, batch: &[Sample]) -> (f64, Vec<Tensor<3>>) {
        // A physics loss takes a small difference of two predictions, which coarser products would bury in noise.
        let arithmetic = if kind == LossKind::Data { Arithmetic::Tf32 } else { Arithmetic::F32 };
        let leaves = Weights { arithmetic, ..weights.tracked() };
        let loss = self.loss(kind, &leaves, batch);
        let mut gradients = loss.backward();
        let take = |leaf: &Tensor<3>| leaf.grad_remove(&mut gradients).expect("every parameter is used");
        (loss.into_scalar(), leaves.tensors.iter().map(take).collect())
    }

    /// Returns the data loss, the physics loss unless α is zero, and the gradient of data + α·w·physics. The weight w
    /// gives the two losses' gradients the same norm.
    pub(crate) fn balanced_gradient(
        &self,
        alpha: f64,
        weights: &Weights,
        batch: &[Sample],
    ) -> (f64, Option<f64>, Vec<Tensor<3>>) {
        let (data_loss, data) = self.loss_and_gradient(LossKind::Data, weights, batch);
        if alpha == 0.0 {
            return (data_loss, None, data);
        }
        let (physics_loss, physics) = self.loss_and_gradient(LossKind::Physics, weights, batch);
        let weight = alpha * norm(&data) / (norm(&physics) + 1e-30);
        (data_loss, Some(physics_loss), izip!(data, physics).map(|(data, physics)| data + physics * weight).collect())
    }
}
