//! Makes a function of buffers into a node of Burn's autodiff graph.

use std::fmt::Debug;

use burn::backend::autodiff::checkpoint::base::Checkpointer;
use burn::backend::autodiff::checkpoint::strategy::NoCheckpointing;
use burn::backend::autodiff::grads::Gradients;
use burn::backend::autodiff::ops::{Backward, Ops, OpsKind};
pub(crate) use burn::backend::flex::FlexTensor as Buffer;
use burn::backend::tensor::FloatTensor;
use burn::backend::{Autodiff, AutodiffBackend, Backend, DispatchKindConversion, DispatchTensor, Flex};
use burn::prelude::*;

type Node<B> = FloatTensor<Autodiff<B>>;

/// A backend of Burn's for which this crate has kernels.
pub(crate) trait KernelBackend: Backend {
    /// Makes a buffer contiguous, which copies it only if it is a view, such as a slice or a transpose. It takes the
    /// buffer by value, so that an unshared one stays unshared.
    fn contiguous(buffer: FloatTensor<Self>) -> FloatTensor<Self>;
}

impl KernelBackend for Flex {
    fn contiguous(buffer: Buffer) -> Buffer {
        buffer.to_contiguous()
    }
}

/// A differentiable function of `N` contiguous buffers, like PyTorch's `autograd.Function`.
pub(crate) trait Operator<const N: usize, B: KernelBackend = Flex>: Send + Debug + 'static {
    /// What `forward` saves for `backward`.
    type Saved: Clone + Send + Debug + 'static;
    /// Whether `backward` adds to the gradient that the first input already has, which saves a pass.
    const ACCUMULATES: bool = false;

    fn forward(&self, inputs: [FloatTensor<B>; N]) -> (FloatTensor<B>, Self::Saved);

    /// Returns the gradient of at least each input that `needs_gradient`. `accumulated` is the gradient that the first
    /// input already has, and is given only if [`Self::ACCUMULATES`] is set.
    fn backward(
        &self,
        saved: Self::Saved,
        gradient: FloatTensor<B>,
        needs_gradient: [bool; N],
        accumulated: Option<FloatTensor<B>>,
    ) -> [Option<FloatTensor<B>>; N];
}

/// A tensor of any rank, and whether it is on a device that takes gradients.
pub(crate) struct Operand<B: KernelBackend> {
    node: Node<B>,
    is_autodiff: bool,
}

impl<const D: usize, B: KernelBackend> From<Tensor<D>> for Operand<B>
where
    DispatchTensor: DispatchKindConversion<B> + DispatchKindConversion<Autodiff<B>>,
{
    fn from(tensor: Tensor<D>) -> Self {
        let is_autodiff = tensor.is_autodiff();
        let node = match is_autodiff {
            true => tensor.try_into_primitive::<Autodiff<B>>(),
            false => tensor.try_into_primitive::<B>().map(Autodiff::<B>::from_inner),
        };
        Self { node: node.expect("it is on the operator's device"), is_autodiff }
    }
}

pub(crate) fn is_on_cpu<const D: usize>(tensor: &Tensor<D>) -> bool {
    tensor.device().without_autodiff() == Device::flex()
}

/// The contiguous values of a tensor on the CPU that takes no gradient.
pub(crate) fn buffer<const D: usize>(tensor: Tensor<D>) -> Buffer {
    Flex::contiguous(tensor.try_into_primitive::<Flex>().expect("it is on the CPU, and takes no gradient"))
}

pub(crate) fn from_values<const D: usize>(values: Vec<f32>, shape: [usize; D]) -> Buffer {
    Buffer::from_data(TensorData::new(values, shape))
}

#[derive(Debug)]
struct BackwardStep<O>(O);

impl<const N: usize, B: KernelBackend, O: Operator<N, B>> Backward<B, N> for BackwardStep<O> {
    type State = (O::Saved, Option<Node<B>>);

    fn backward(self, ops: Ops<Self::State, N>, gradients: &mut Gradients, _: &mut Checkpointer) {
        let (saved, first_input) = ops.state;
        let gradient = B::contiguous(gradients.consume::<B>(&ops.node));
        let accumulated = first_input.and_then(|first_input| gradients.remove(&first_input)).map(B::contiguous);
        let input_gradients =
            self.0.backward(saved, gradient, ops.parents.each_ref().map(Option::is_some), accumulated);
        for (parent, gradient) in
            ops.parents.into_iter().zip(input_gradients).filter_map(|(parent, gradient)| parent.zip(gradient))
        {
            gradients.register::<B>(parent.id, gradient);
        }
    }
}

/// Runs `operator`, and records it in the autodiff graph if any input takes gradients.
pub(crate) fn apply<B: KernelBackend, const N: usize, const D: usize, O: Operator<N, B>>(
    operator: O,
    inputs: [Operand<B>; N],
) -> Tensor<D>
where
    DispatchTensor: DispatchKindConversion<B> + DispatchKindConversion<Autodiff<B>>,
{
    let (output, saved) =
        operator.forward(inputs.each_ref().map(|input| B::contiguous(input.node.primitive().clone())));
    if !inputs.iter().any(|input| input.is_autodiff) {
        return Tensor::from_primitive::<B>(output);
    }
    let first_input = O::ACCUMULATES.then(|| inputs[0].node.clone());
    let step = BackwardStep(operator).prepare::<NoCheckpointing>(inputs.each_ref().map(|input| input.node.node()));
    Tensor::from_primitive::<Autodiff<B>>(match step.compute_bound().stateful() {
        OpsKind::Tracked(step) => step.finish((saved, first_input), output),
        OpsKind::UnTracked(step) => step.finish(output),
    })
}
