//! Makes a function of CPU buffers into a node of Burn's autodiff graph.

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

/// A differentiable function of `N` buffers, like PyTorch's `autograd.Function`.
pub(crate) trait Operator<const N: usize>: Send + Debug + 'static {
    /// What `forward` saves for `backward`.
    type Saved: Clone + Send + Debug + 'static;
    /// Whether `backward` adds to the gradient that the first input already has, which saves a pass.
    const ACCUMULATES: bool = false;

    fn forward(&self, inputs: [Buffer; N]) -> (Buffer, Self::Saved);

    /// Returns the gradient of at least each input that `needs_gradient`. `accumulated` is the gradient that the first
    /// input already has, and is given only if [`Self::ACCUMULATES`] is set.
    fn backward(
        &self,
        saved: Self::Saved,
        gradient: Buffer,
        needs_gradient: [bool; N],
        accumulated: Option<Buffer>,
    ) -> [Option<Buffer>; N];
}

/// A tensor of any rank, and whether it is on a device that takes gradients.
pub(crate) struct Operand {
    node: Node,
    is_autodiff: bool,
}

impl<const D: usize> From<Tensor<D>> for Operand {
    fn from(tensor: Tensor<D>) -> Self {
        match tensor.is_autodiff() {
            true => Self {
                node: tensor.try_into_primitive::<Autodiff<Flex>>().expect("it is on the CPU"),
                is_autodiff: true,
            },
            false => Self { node: Autodiff::<Flex>::from_inner(buffer(tensor)), is_autodiff: false },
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

/// Makes a buffer contiguous, which copies it only if it is a view, such as a slice or a transpose. It takes the buffer
/// by value, so that an unshared one stays unshared.
pub(crate) fn contiguous(buffer: Buffer) -> Buffer {
    buffer.to_contiguous()
}

#[derive(Debug)]
struct BackwardStep<O>(O);

impl<const N: usize, O: Operator<N>> Backward<Flex, N> for BackwardStep<O> {
    type State = (O::Saved, Option<Node>);

    fn backward(self, ops: Ops<Self::State, N>, gradients: &mut Gradients, _: &mut Checkpointer) {
        let (saved, first_input) = ops.state;
        let gradient = contiguous(gradients.consume::<Flex>(&ops.node));
        let accumulated = first_input.and_then(|first_input| gradients.remove(&first_input)).map(contiguous);
        let input_gradients =
            self.0.backward(saved, gradient, ops.parents.each_ref().map(Option::is_some), accumulated);
        for (parent, gradient) in
            ops.parents.into_iter().zip(input_gradients).filter_map(|(parent, gradient)| parent.zip(gradient))
        {
            gradients.register::<Flex>(parent.id, gradient);
        }
    }
}

/// Runs `operator`, and records it in the autodiff graph if any input takes gradients.
pub(crate) fn apply<const N: usize, const D: usize, O: Operator<N>>(operator: O, inputs: [Operand; N]) -> Tensor<D> {
    let (output, saved) = operator.forward(inputs.each_ref().map(|input| input.node.primitive().to_contiguous()));
    if !inputs.iter().any(|input| input.is_autodiff) {
        return Tensor::from_primitive::<Flex>(output);
    }
    let first_input = O::ACCUMULATES.then(|| inputs[0].node.clone());
    let step = BackwardStep(operator).prepare::<NoCheckpointing>(inputs.each_ref().map(|input| input.node.node()));
    Tensor::from_primitive::<Autodiff<Flex>>(match step.compute_bound().stateful() {
        OpsKind::Tracked(step) => step.finish((saved, first_input), output),
        OpsKind::UnTracked(step) => step.finish(output),
    })
}
