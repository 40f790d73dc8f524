//! A network's parameters, and their safetensors file in PyTorch's layouts.

use std::ops::Index;

use burn::prelude::*;
use itertools::{Itertools, iproduct};
use rand::RngExt;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use super::{Arithmetic, tensor, values};
use crate::random;

/// The first key of the random stream for initial weights, which sets it apart from the stream for samples.
const WEIGHTS_STREAM: u64 = 0;

/// A position in the [`ParameterList`] and in its [`Weights`].
#[derive(Clone, Copy)]
pub(crate) struct ParameterId(usize);

pub(crate) struct Parameter {
    pub name: String,
    /// `[taps, inputs, outputs]`, as the operators take it.
    pub shape: [usize; 3],
    /// The shape in the file, where the taps come last.
    pub stored_shape: Vec<usize>,
    /// Whether the file has inputs before outputs, as for a transposed convolution.
    pub inputs_first: bool,
    /// The initial values are uniform between `−bound` and `bound`.
    pub bound: f32,
}

impl Parameter {
    /// Yields, for each value in the file's order, its position in memory.
    fn stored_order(&self) -> impl Iterator<Item = usize> {
        let [taps, in_channels, out_channels] = self.shape;
        let [(outer_len, outer_stride), (inner_len, inner_stride)] = if self.inputs_first {
            [(in_channels, out_channels), (out_channels, 1)]
        } else {
            [(out_channels, 1), (in_channels, out_channels)]
        };
        iproduct!(0..outer_len, 0..inner_len, 0..taps)
            .map(move |(i, j, tap)| tap * in_channels * out_channels + i * outer_stride + j * inner_stride)
    }
}

/// The names and shapes of a network's parameters, without their values.
#[derive(Default)]
pub(crate) struct ParameterList(Vec<Parameter>);

/// The values of a network's parameters, in the order of its [`ParameterList`].
#[derive(Clone)]
pub(crate) struct Weights {
    pub tensors: Vec<Tensor<3>>,
    /// How the layers multiply by these values.
    pub arithmetic: Arithmetic,
}

impl FromIterator<Tensor<3>> for Weights {
    fn from_iter<I: IntoIterator<Item = Tensor<3>>>(tensors: I) -> Self {
        Self { tensors: tensors.into_iter().collect(), arithmetic: Arithmetic::F32 }
    }
}

impl Index<ParameterId> for Weights {
    type Output = Tensor<3>;
    fn index(&self, id: ParameterId) -> &Tensor<3> {
        &self.tensors[id.0]
    }
}

impl Weights {
    pub(crate) fn device(&self) -> Device {
        self.tensors[0].device()
    }

    /// Returns the same values as the leaves of a new autodiff graph.
    pub(crate) fn tracked(&self) -> Self {
        self.tensors.iter().map(|tensor| tensor.clone().autodiff().require_grad()).collect()
    }

    pub(crate) fn zeros_like(&self) -> Self {
        self.tensors.iter().map(Tensor::zeros_like).collect()
    }
}

impl ParameterList {
    pub(crate) fn add(&mut self, parameter: Parameter) -> ParameterId {
        self.0.push(parameter);
        ParameterId(self.0.len() - 1)
    }

    #[cfg(test)]
    pub(crate) fn count(&self) -> usize {
        self.0.iter().map(|parameter| parameter.shape.iter().product::<usize>()).sum()
    }

    /// Draws initial weights. It uses this crate's generator, since Burn's is shared by the whole process.
    pub(crate) fn draw(&self, seed: u64, device: &Device) -> Weights {
        let draw = |(index, Parameter { shape, bound, .. }): (usize, &Parameter)| {
            let mut random = random::keyed(&[WEIGHTS_STREAM, seed, index as u64]);
            let values = (0..shape.iter().product()).map(|_: usize| bound * random.random_range(-1.0..1.0));
            tensor(values.collect(), *shape, device)
        };
        self.0.iter().enumerate().map(draw).collect()
    }

    pub(crate) fn save(&self, weights: &Weights) -> Vec<u8> {
        let reorder = |(parameter, tensor): (&Parameter, &Tensor<3>)| {
            let values = values(tensor.clone());
            parameter.stored_order().map(|at| values[at]).collect_vec()
        };
        let stored = self.0.iter().zip(&weights.tensors).map(reorder).collect_vec();
        let views = self.0.iter().zip(&stored).map(|(Parameter { name, stored_shape, .. }, values)| {
            let view = TensorView::new(Dtype::F32, stored_shape.clone(), bytemuck::cast_slice(values));
            (name, view.expect("both shapes hold as many values"))
        });
        safetensors::serialize(views, None).expect("the header is small")
    }

    pub(crate) fn load(&self, bytes: &[u8], device: &Device) -> Result<Weights, String> {
        let file = SafeTensors::deserialize(bytes).map_err(|error| error.to_string())?;
        let load = |parameter: &Parameter| {
            let Parameter { name, stored_shape, .. } = parameter;
            let view = file.tensor(name).ok().filter(|view| view.dtype() == Dtype::F32 && view.shape() == stored_shape);
            let view = view.ok_or_else(|| format!("it has no `{name}` of f32 with the shape {stored_shape:?}"))?;
            let stored: Vec<f32> = bytemuck::pod_collect_to_vec(view.data());
            let mut values = vec![0.0; stored.len()];
            parameter.stored_order().zip(stored).for_each(|(at, value)| values[at] = value);
            Ok(tensor(values, parameter.shape, device))
        };
        self.0.iter().map(load).collect()
    }
}
