//! Makes a function of CPU buffers into a node of Burn's graph.

use std::fmt::Debug;

use burn::backend::autodiff::checkpoint::base::Checkpointer;
use burn::backend::autodiff::checkpoint::strategy::NoCheckpointing;
use burn::backend::autodiff::grads::Gradients;
use burn::backend::autodiff::ops::{Backward, Ops, OpsKind};
pub(crate) use burn::backend::flex::FlexTensor as Buffer;
use burn::backend::tensor::FloatTensor;
use burn::backend::{Autodiff, AutodiffBackend, Flex};
use burn::prelude::*;

type Node = FloatTensor<Autodiff<Flex>>;

pub(crate) trait Operator<const N: usize>: Send + Debug + 'static {
    type Saved: Clone + Send + Debug + 'static;
    /// Whether `backward` adds to the gradient that the first input already has, which saves a pass.
    const ACCUMULATES: bool = false;

    fn forward(&self, inputs: [Buffer; N]) -> (Buffer, Self::Saved);

    /// The gradients of at least the `wanted` inputs. `earlier` is given only if it `ACCUMULATES`.
    fn backward(
        &self,
        saved: Self::Saved,
        gradient: Buffer,
        wanted: [bool; N],
        earlier: Option<Buffer>,
    ) -> [Option<Buffer>; N];
}

/// A tensor of any rank, and whether it is on a device that takes gradients.
pub(crate) struct Operand(Node, bool);

impl<const D: usize> From<Tensor<D>> for Operand {
    fn from(tensor: Tensor<D>) -> Self {
        match tensor.is_autodiff() {
            true => Self(tensor.try_into_primitive::<Autodiff<Flex>>().expect("it is on the CPU"), true),
            false => Self(Autodiff::<Flex>::from_inner(buffer(tensor)), false),
        }
    }
}

pub(crate) fn is_on_cpu<const D: usize>(tensor: &Tensor<D>) -> bool {
    tensor.device().without_autodiff() == Device::flex()
}

pub(crate) fn buffer<const D: usize>(tensor: Tensor<D>) -> Buffer {
    tensor.try_into_primitive::<Flex>().expect("it is on the CPU, and takes no gradient")
}

pub(crate) fn from_values<const D: usize>(values: Vec<f32>, shape: [usize; D]) -> Buffer {
    Buffer::from_data(TensorData::new(values, shape))
}

/// Copies only a view, such as a slice or a transpose. It takes the buffer, so that an unshared one stays so.
pub(crate) fn contiguous(buffer: Buffer) -> Buffer {
    buffer.to_contiguous()
}

#[derive(Debug)]
struct Step<O>(O);

impl<const N: usize, O: Operator<N>> Backward<Flex, N> for Step<O> {
    type State = (O::Saved, Option<Node>);

    fn backward(self, ops: Ops<Self::State, N>, gradients: &mut Gradients, _: &mut Checkpointer) {
        let (saved, first) = ops.state;
        let gradient = contiguous(gradients.consume::<Flex>(&ops.node));
        let earlier = first.and_then(|first| gradients.remove(&first)).map(contiguous);
        let found = self.0.backward(saved, gradient, ops.parents.each_ref().map(Option::is_some), earlier);
        for (parent, gradient) in ops.parents.into_iter().zip(found).filter_map(|(parent, found)| parent.zip(found)) {
            gradients.register::<Flex>(parent.id, gradient);
        }
    }
}

pub(crate) fn apply<const N: usize, const D: usize, O: Operator<N>>(operator: O, inputs: [Operand; N]) -> Tensor<D> {
    let (output, saved) = operator.forward(inputs.each_ref().map(|input| input.0.primitive().to_contiguous()));
    if !inputs.iter().any(|input| input.1) {
        return Tensor::from_primitive::<Flex>(output);
    }
    let first = O::ACCUMULATES.then(|| inputs[0].0.clone());
    let step = Step(operator).prepare::<NoCheckpointing>(inputs.each_ref().map(|input| input.0.node()));
    Tensor::from_primitive::<Autodiff<Flex>>(match step.compute_bound().stateful() {
        OpsKind::Tracked(step) => step.finish((saved, first), output),
        OpsKind::UnTracked(step) => step.finish(output),
    })
}
