//! Adam's update (Kingma & Ba 2015), in one pass over each parameter.

use burn::backend::Flex;
use burn::prelude::*;
use itertools::izip;
use rayon::prelude::*;

use super::autodiff::{Buffer, buffer, contiguous, is_on_cpu};
use super::values;

const DECAY: [f32; 2] = [0.9, 0.99];
const EPSILON: f32 = 1e-8;
const PART: usize = 1 << 14;

/// The running means of a parameter's gradient and of its square.
pub(crate) type Moments = [Tensor<3>; 2];

#[derive(Clone, Copy)]
pub(crate) struct Adam {
    /// Of the gradient, for clipping.
    scale: f32,
    rate: f32,
    epsilon: f32,
}

impl Adam {
    /// For the `step`-th update, from 1. The corrections for the moments' bias are folded in.
    pub(crate) fn new(step: usize, learning_rate: f64, scale: f64) -> Self {
        let [first, second] = DECAY.map(|decay| 1.0 - f64::from(decay).powf(step as f64));
        let rate = (learning_rate * second.sqrt() / first) as f32;
        Self { scale: scale as f32, rate, epsilon: EPSILON * second.sqrt() as f32 }
    }

    /// None of the tensors takes gradients. Those that are not shared are changed in place.
    pub(crate) fn update(self, weights: Tensor<3>, moments: Moments, gradient: Tensor<3>) -> (Tensor<3>, Moments) {
        if !is_on_cpu(&weights) {
            return self.plain(weights, moments, gradient);
        }
        let [first, second] = moments;
        let [mut weights, mut first, mut second, gradient] =
            [weights, first, second, gradient].map(buffer).map(contiguous);
        let state = [&mut weights, &mut first, &mut second].map(|part| part.storage_mut::<f32>().par_chunks_mut(PART));
        let [weight_parts, first_parts, second_parts] = state;
        (weight_parts, first_parts, second_parts, gradient.storage::<f32>().par_chunks(PART)).into_par_iter().for_each(
            |(weights, first, second, gradient)| {
                for (weight, first, second, gradient) in izip!(weights, first, second, gradient) {
                    let gradient = self.scale * gradient;
                    *first = flush(DECAY[0] * *first + (1.0 - DECAY[0]) * gradient);
                    *second = flush(DECAY[1] * *second + (1.0 - DECAY[1]) * gradient * gradient);
                    *weight -= self.rate * *first / (second.sqrt() + self.epsilon);
                }
            },
        );
        let tensor = |buffer: Buffer| Tensor::from_primitive::<Flex>(buffer);
        (tensor(weights), [first, second].map(tensor))
    }

    pub(super) fn plain(
        self,
        weights: Tensor<3>,
        [first, second]: Moments,
        gradient: Tensor<3>,
    ) -> (Tensor<3>, Moments) {
        let gradient = gradient * self.scale;
        let first = first * DECAY[0] + gradient.clone() * (1.0 - DECAY[0]);
        let second = second * DECAY[1] + gradient.square() * (1.0 - DECAY[1]);
        (weights - first.clone() * self.rate / (second.clone().sqrt() + self.epsilon), [first, second])
    }
}

/// The moments of a dead unit decay into subnormal numbers, which are slow.
fn flush(moment: f32) -> f32 {
    if moment.abs() < 1e-30 { 0.0 } else { moment }
}

/// The Euclidean norm of all of `tensors` together.
pub(crate) fn norm(tensors: &[Tensor<3>]) -> f64 {
    if !tensors.iter().all(is_on_cpu) {
        let squares = Tensor::cat(tensors.iter().map(|tensor| tensor.clone().square().sum()).collect(), 0);
        return values(squares).into_iter().map(f64::from).sum::<f64>().sqrt();
    }
    let squares = |part: &[f32]| {
        let mut sums = [0.0; 8];
        part.chunks(8).for_each(|values| izip!(&mut sums, values).for_each(|(sum, &x)| *sum += f64::from(x).powi(2)));
        sums.iter().sum::<f64>()
    };
    let buffers: Vec<_> = tensors.iter().cloned().map(buffer).map(contiguous).collect();
    let parts: Vec<_> = buffers.iter().flat_map(|buffer| buffer.storage().chunks(PART)).collect();
    parts.into_par_iter().map(squares).collect::<Vec<_>>().iter().sum::<f64>().sqrt()
}
