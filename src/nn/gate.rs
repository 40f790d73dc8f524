//! The gating function x·g/√(1 + g²), which the CPU computes in one pass.

use burn::backend::TensorMetadata;
use burn::prelude::*;
use itertools::izip;
use rayon::prelude::*;

use super::autodiff;
use super::autodiff::{Buffer, Operator, from_values};

const CHUNK_LEN: usize = 1 << 14;

pub(crate) fn gate(x: Tensor<5>, g: Tensor<5>) -> Tensor<5> {
    if autodiff::is_on_cpu(&x) { autodiff::apply(Gate, [x.into(), g.into()]) } else { plain(x, g) }
}

pub(super) fn plain(x: Tensor<5>, g: Tensor<5>) -> Tensor<5> {
    x * g.clone() / (g.square() + 1.0).sqrt()
}

#[derive(Debug)]
struct Gate;

/// Computes `value(x, g, 1/√(1 + g²), dy)` at every position. `dy` is the output's gradient, which the forward pass
/// ignores.
fn map([x, g, dy]: [&Buffer; 3], value: impl Fn(f32, f32, f32, f32) -> f32 + Sync) -> Buffer {
    let mut values = vec![0.0; x.shape().num_elements()];
    let [xs, gs, dys] = [x, g, dy].map(|buffer| buffer.storage::<f32>().par_chunks(CHUNK_LEN));
    (values.par_chunks_mut(CHUNK_LEN), xs, gs, dys).into_par_iter().for_each(|(values, xs, gs, dys)| {
        for (out, &x, &g, &dy) in izip!(values, xs, gs, dys) {
            *out = value(x, g, (1.0 + g * g).sqrt().recip(), dy);
        }
    });
    from_values(values, x.shape().dims::<5>())
}

impl Operator<2> for Gate {
    type Saved = [Buffer; 2];

    fn forward(&self, [x, g]: [Buffer; 2]) -> (Buffer, Self::Saved) {
        (map([&x, &g, &x], |x, g, rsqrt, _| x * g * rsqrt), [x, g])
    }

    fn backward(&self, [x, g]: Self::Saved, gradient: Buffer, _: [bool; 2], _: Option<Buffer>) -> [Option<Buffer>; 2] {
        let inputs = [&x, &g, &gradient];
        [map(inputs, |_, g, rsqrt, dy| dy * g * rsqrt), map(inputs, |x, _, rsqrt, dy| dy * x * rsqrt.powi(3))].map(Some)
    }
}
