//! x·g/√(1 + g²), in one pass.

use burn::backend::TensorMetadata;
use burn::prelude::*;
use itertools::izip;
use rayon::prelude::*;

use super::autodiff;
use super::autodiff::{Buffer, Operator, from_values};

const PART: usize = 1 << 14;

pub(crate) fn gate(x: Tensor<5>, g: Tensor<5>) -> Tensor<5> {
    if autodiff::is_on_cpu(&x) { autodiff::apply(Gate, [x.into(), g.into()]) } else { plain(x, g) }
}

pub(super) fn plain(x: Tensor<5>, g: Tensor<5>) -> Tensor<5> {
    x * g.clone() / (g.square() + 1.0).sqrt()
}

#[derive(Debug)]
struct Gate;

/// `value(x, g, 1/√(1 + g²), third)` at every position.
fn map([x, g, third]: [&Buffer; 3], value: impl Fn(f32, f32, f32, f32) -> f32 + Sync) -> Buffer {
    let mut values = vec![0.0; x.shape().num_elements()];
    let [xs, gs, thirds] = [x, g, third].map(|buffer| buffer.storage::<f32>().par_chunks(PART));
    (values.par_chunks_mut(PART), xs, gs, thirds).into_par_iter().for_each(|(values, xs, gs, thirds)| {
        for (out, &x, &g, &third) in izip!(values, xs, gs, thirds) {
            *out = value(x, g, (1.0 + g * g).sqrt().recip(), third);
        }
    });
    from_values(values, x.shape().dims::<5>())
}

impl Operator<2> for Gate {
    type Saved = [Buffer; 2];

    fn forward(&self, [x, g]: [Buffer; 2]) -> (Buffer, Self::Saved) {
        (map([&x, &g, &x], |x, g, root, _| x * g * root), [x, g])
    }

    fn backward(&self, [x, g]: Self::Saved, gradient: Buffer, _: [bool; 2], _: Option<Buffer>) -> [Option<Buffer>; 2] {
        let inputs = [&x, &g, &gradient];
        [map(inputs, |_, g, root, dy| dy * g * root), map(inputs, |x, _, root, dy| dy * x * root.powi(3))].map(Some)
    }
}
