//! Runs a [`Filter`] on a GPU with the solver's FFTs. Burn's matrix products would round to a tensor core's ten bits,
//! and the physics losses take small differences of derivatives.

use burn::backend::autodiff::checkpoint::base::Checkpointer;
use burn::backend::autodiff::checkpoint::strategy::NoCheckpointing;
use burn::backend::autodiff::grads::Gradients;
use burn::backend::autodiff::ops::{Backward, Ops, unary};
use burn::backend::{Autodiff, Cube};
use burn::prelude::*;

use super::filter::Filter;
use crate::field::Precision;
use crate::field::gpu::{Gain, GpuField, LinePass, Load, X, Y, Z};

/// The backward step of a filter. It holds the adjoint filter.
#[derive(Debug)]
struct Adjoint(Filter);

impl Backward<Cube, 1> for Adjoint {
    type State = ();

    fn backward(self, ops: Ops<(), 1>, gradients: &mut Gradients, _: &mut Checkpointer) {
        unary::<Cube, _>(ops.parents, ops.node, gradients, |gradient| {
            self.0
                .run_on_gpu(Tensor::from_primitive::<Cube>(gradient))
                .try_into_primitive::<Cube>()
                .expect("it is on a GPU")
        });
    }
}

impl Filter {
    pub(super) fn on_gpu(self, fields: Tensor<4>) -> Tensor<4> {
        if !fields.is_autodiff() {
            return self.run_on_gpu(fields);
        }
        let adjoint = Adjoint(self.adjoint(fields.dims()[1]));
        let output = self.run_on_gpu(fields.clone().inner());
        let node = fields.try_into_primitive::<Autodiff<Cube>>().expect("it is on a GPU").node();
        let output = output.try_into_primitive::<Cube>().expect("it is on a GPU");
        Tensor::from_primitive::<Autodiff<Cube>>(
            adjoint.prepare::<NoCheckpointing>([node]).compute_bound().stateless(output),
        )
    }

    /// Filters the fields two at a time, as the real and the imaginary part of one complex field. That also works for a
    /// batch of real fields, since a real filter acts on both parts alike.
    fn run_on_gpu(&self, fields: Tensor<4>) -> Tensor<4> {
        let [count, input_side, ..] = fields.dims();
        let side = self.side;
        let pair = |first: usize| {
            let re = fields.clone().narrow(0, first, 1);
            let im = if first + 1 < count { fields.clone().narrow(0, first + 1, 1) } else { re.zeros_like() };
            let flat = Tensor::stack::<5>(vec![re, im], 4).reshape([2 * input_side.pow(3)]);
            let filtered = self.transform(flat, input_side).reshape([side, side, side, 2]);
            filtered.permute([3, 0, 1, 2]).narrow(0, 0, (count - first).min(2))
        };
        Tensor::cat((0..count).step_by(2).map(pair).collect(), 0)
    }

    /// Filters one complex field, whose real and imaginary parts alternate in `flat`.
    fn transform(&self, flat: Tensor<1>, input_side: usize) -> Tensor<1> {
        let output = Tensor::<1>::empty([2 * self.side.pow(3)], &flat.device());
        let [input, filtered] = [(flat, input_side), (output.clone(), self.side)].map(|(tensor, side)| {
            let tensor = tensor.try_into_primitive::<Cube>().expect("it is on a GPU");
            GpuField::wrap(&tensor.client, tensor.handle, side, Precision::F32)
        });
        let gain = Some(Gain {
            scale: self.scale / input_side.pow(3) as f64,
            power: self.power,
            along: &|k| self.axis_gain(k),
        });
        let modes = input.empty_with_side(input_side);
        modes.pass(Z, LinePass::FORWARD.loading(Load::Copied, &input));
        modes.pass(Y, LinePass::FORWARD);
        modes.pass(X, LinePass { gain, ..LinePass::FORWARD });
        filtered.pass(X, LinePass::INVERSE.loading(Load::Resized(input_side, input_side == self.side), &modes));
        filtered.pass(Y, LinePass::INVERSE);
        filtered.pass(Z, LinePass::INVERSE);
        output
    }
}
