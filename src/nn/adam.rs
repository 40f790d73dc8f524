//! Adam's update (Kingma & Ba 2015), in one pass over each parameter.

use burn::backend::Flex;
use burn::prelude::*;
use itertools::izip;
use rayon::prelude::*;

use super::autodiff::{Buffer, buffer, is_on_cpu};
use super::values;

/// The decay rates of the first and the second moment.
pub(super) const BETAS: [f32; 2] = [0.9, 0.99];
const EPSILON: f32 = 1e-8;
const CHUNK_LEN: usize = 1 << 14;

/// The running means of a parameter's gradient and of its square.
pub(crate) type Moments = [Tensor<3>; 2];

#[derive(Clone, Copy)]
pub(crate) struct Adam {
    /// The factor that clips the gradient.
    pub(super) gradient_scale: f32,
    pub(super) step_size: f32,
    pub(super) epsilon: f32,
}

impl Adam {
    /// Prepares the update of `step`, counted from 1. The moments' bias corrections are folded into the step size and
    /// ε.
    pub(crate) fn new(step: usize, learning_rate: f64, gradient_scale: f64) -> Self {
        let [first_correction, second_correction] = BETAS.map(|beta| 1.0 - f64::from(beta).powf(step as f64));
        let step_size = (learning_rate * second_correction.sqrt() / first_correction) as f32;
        Self { gradient_scale: gradient_scale as f32, step_size, epsilon: EPSILON * second_correction.sqrt() as f32 }
    }

    /// Returns the new weights and moments. No tensor may take gradients. Tensors that are not shared are changed in
    /// place.
    pub(crate) fn update(self, weights: Tensor<3>, moments: Moments, gradient: Tensor<3>) -> (Tensor<3>, Moments) {
        #[cfg(feature = "gpu")]
        if !is_on_cpu(&weights) {
            return self.on_gpu(weights, moments, gradient);
        }
        let [first, second] = moments;
        let [mut weights, mut first, mut second, gradient] = [weights, first, second, gradient].map(buffer);
        let state =
            [&mut weights, &mut first, &mut second].map(|buffer| buffer.storage_mut::<f32>().par_chunks_mut(CHUNK_LEN));
        let [weight_chunks, first_chunks, second_chunks] = state;
        (weight_chunks, first_chunks, second_chunks, gradient.storage::<f32>().par_chunks(CHUNK_LEN))
            .into_par_iter()
            .for_each(|(weights, first, second, gradient)| {
                for (weight, first, second, gradient) in izip!(weights, first, second, gradient) {
                    let gradient = self.gradient_scale * gradient;
                    *first = flush_to_zero(BETAS[0] * *first + (1.0 - BETAS[0]) * gradient);
                    *second = flush_to_zero(BETAS[1] * *second + (1.0 - BETAS[1]) * gradient * gradient);
                    *weight -= self.step_size * *first / (second.sqrt() + self.epsilon);
                }
            });
        let tensor = |buffer: Buffer| Tensor::from_primitive::<Flex>(buffer);
        (tensor(weights), [first, second].map(tensor))
    }

    #[cfg(test)]
    pub(super) fn plain(
        self,
        weights: Tensor<3>,
        [first, second]: Moments,
        gradient: Tensor<3>,
    ) -> (Tensor<3>, Moments) {
        let gradient = gradient * self.gradient_scale;
        let first = first * BETAS[0] + gradient.clone() * (1.0 - BETAS[0]);
        let second = second * BETAS[1] + gradient.square() * (1.0 - BETAS[1]);
        (weights - first.clone() * self.step_size / (second.clone().sqrt() + self.epsilon), [first, second])
    }
}

/// Rounds a tiny moment to zero. The moments of a dead unit would decay into subnormal numbers, which are slow.
fn flush_to_zero(moment: f32) -> f32 {
    if moment.abs() < 1e-30 { 0.0 } else { moment }
}

/// The Euclidean norm of all of `tensors` together.
pub(crate) fn norm(tensors: &[Tensor<3>]) -> f64 {
    if !tensors.iter().all(is_on_cpu) {
        // Burn's sum over all axes adds in no fixed order.
        let squares = |tensor: &Tensor<3>| tensor.clone().square().flatten::<2>(1, 2).sum_dim(1);
        let squares = Tensor::cat(tensors.iter().map(squares).collect(), 0);
        return values(squares).into_iter().map(f64::from).sum::<f64>().sqrt();
    }
    let squares = |chunk: &[f32]| {
        let mut sums = [0.0; 8];
        chunk.chunks(8).for_each(|values| izip!(&mut sums, values).for_each(|(sum, &x)| *sum += f64::from(x).powi(2)));
        sums.iter().sum::<f64>()
    };
    let buffers: Vec<_> = tensors.iter().cloned().map(buffer).collect();
    let chunks: Vec<_> = buffers.iter().flat_map(|buffer| buffer.storage().chunks(CHUNK_LEN)).collect();
    chunks.into_par_iter().map(squares).collect::<Vec<_>>().iter().sum::<f64>().sqrt()
}
