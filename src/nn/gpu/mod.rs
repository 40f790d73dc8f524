//! The operators' GPU kernels.

mod adam;
mod convolution;
mod filter;
mod implicit_gemm;
#[cfg(test)]
mod tests;
mod tile;

use burn::backend::tensor::FloatTensor;
use burn::backend::{Cube, TensorMetadata};
use burn::prelude::*;
use burn_cubecl::ops::numeric::empty_device_contiguous_dtype;
use burn_cubecl::tensor::CubeTensor;

use super::autodiff::KernelBackend;

impl KernelBackend for Cube {
    fn contiguous(buffer: FloatTensor<Self>) -> FloatTensor<Self> {
        burn_cubecl::kernel::into_contiguous(buffer)
    }
}

/// The contiguous values of a tensor that takes no gradient.
fn to_buffer<const D: usize>(tensor: Tensor<D>) -> CubeTensor {
    Cube::contiguous(tensor.try_into_primitive::<Cube>().expect("it is on a GPU, and takes no gradient"))
}

/// Allocates a contiguous, uninitialised buffer on the device of `other`, for a kernel to fill.
fn empty<const D: usize>(other: &CubeTensor, shape: [usize; D]) -> CubeTensor {
    empty_device_contiguous_dtype(other.client.clone(), other.device.clone(), shape.into(), other.dtype())
}
