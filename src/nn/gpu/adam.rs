//! Adam's update as one kernel, in place of the dozen that Burn's operations would launch for each parameter.

use burn::backend::{Cube, TensorMetadata};
use burn::prelude::Tensor;
use cubecl::prelude::*;

use super::{empty, to_buffer};
use crate::field::gpu::buffer_arg;
use crate::nn::adam::{Adam, BETAS, Moments};

#[cube(launch)]
#[expect(clippy::too_many_arguments)]
fn update(
    weights: &[f32],
    first: &[f32],
    second: &[f32],
    gradient: &[f32],
    new_weights: &mut [f32],
    new_first: &mut [f32],
    new_second: &mut [f32],
    gradient_scale: f32,
    step_size: f32,
    epsilon: f32,
) {
    let at = ABSOLUTE_POS;
    if at < new_weights.len() {
        let gradient = gradient_scale * gradient[at];
        let first = comptime![BETAS[0]] * first[at] + comptime![1.0 - BETAS[0]] * gradient;
        let second = comptime![BETAS[1]] * second[at] + comptime![1.0 - BETAS[1]] * gradient * gradient;
        new_first[at] = first;
        new_second[at] = second;
        new_weights[at] = weights[at] - step_size * first / (second.sqrt() + epsilon);
    }
}

impl Adam {
    pub(in crate::nn) fn on_gpu(
        self,
        weights: Tensor<3>,
        [first, second]: Moments,
        gradient: Tensor<3>,
    ) -> (Tensor<3>, Moments) {
        let shape = weights.dims();
        let old = [weights, first, second, gradient].map(to_buffer);
        let new = [(); 3].map(|()| empty(&old[0], shape));
        let client = &old[0].client;
        let threads = CubeDim::new_1d(256);
        let blocks = cubecl::calculate_cube_count_elemwise(client, old[0].shape().num_elements(), threads);
        let [weights, first, second, gradient] = old.each_ref().map(|buffer| buffer_arg::<f32>(&buffer.handle));
        let [new_weights, new_first, new_second] = new.each_ref().map(|buffer| buffer_arg::<f32>(&buffer.handle));
        update::launch(
            client,
            blocks,
            threads,
            weights,
            first,
            second,
            gradient,
            new_weights,
            new_first,
            new_second,
            self.gradient_scale,
            self.step_size,
            self.epsilon,
        );
        let [weights, first, second] = new.map(Tensor::from_primitive::<Cube>);
        (weights, [first, second])
    }
}
