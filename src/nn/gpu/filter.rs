//! Runs a [`Filter`] on a GPU with the solver's FFTs, in full f32, since the physics losses take small differences of
//! derivatives.

use burn::backend::{Cube, TensorMetadata};
use burn::prelude::*;
use burn_cubecl::tensor::CubeTensor;

use super::{empty, to_buffer};
use crate::field::gpu::{Gain, GpuField};
use crate::field::{Nyquist, Precision};
use crate::nn::autodiff::Operator;
use crate::nn::filter::Filter;

impl Filter {
    /// Filters the fields two at a time, as the real and the imaginary part of one complex field. That also works for a
    /// batch of real fields, since a real filter acts on both parts alike.
    fn run_on_gpu(&self, fields: CubeTensor) -> CubeTensor {
        let fields = Tensor::<4>::from_primitive::<Cube>(fields);
        let count = fields.dims()[0];
        let pair = |first: usize| {
            let re = fields.clone().narrow(0, first, 1);
            let im = if first + 1 < count { fields.clone().narrow(0, first + 1, 1) } else { re.zeros_like() };
            let filtered = self.filter_complex(to_buffer(Tensor::stack::<5>(vec![re, im], 4).squeeze_dim::<4>(0)));
            Tensor::from_primitive::<Cube>(filtered).permute([3, 0, 1, 2]).narrow(0, 0, (count - first).min(2))
        };
        to_buffer(Tensor::<4>::cat((0..count).step_by(2).map(pair).collect(), 0))
    }

    /// Filters one complex field, `[x, y, z, 2]`.
    fn filter_complex(&self, input: CubeTensor) -> CubeTensor {
        let output = empty(&input, [self.side, self.side, self.side, 2]);
        let [source, target] = [&input, &output]
            .map(|buffer| GpuField::wrap(&buffer.client, buffer.handle.clone(), buffer.shape()[0], Precision::F32));
        let nyquist = if input.shape()[0] == self.side { Nyquist::Keep } else { Nyquist::Drop };
        let radial = Gain::Radial { scale: self.scale, power: self.power };
        target.fill_filtered(&source, nyquist, &|k| self.axis_gain(k), radial);
        output
    }
}

impl Operator<1, Cube> for Filter {
    /// The input's side.
    type Saved = usize;

    fn forward(&self, [fields]: [CubeTensor; 1]) -> (CubeTensor, usize) {
        let side = fields.shape()[1];
        (self.run_on_gpu(fields), side)
    }

    fn backward(
        &self,
        side: usize,
        gradient: CubeTensor,
        _: [bool; 1],
        _: Option<CubeTensor>,
    ) -> [Option<CubeTensor>; 1] {
        [Some(self.adjoint(side).run_on_gpu(gradient))]
    }
}
