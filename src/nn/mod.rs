//! The operators that networks and losses are written in.
//!
//! Each operator has a hand-written CPU kernel, and a `plain` version that is composed of Burn's operations. The tests
//! check the kernel against the plain version. A GPU has kernels of its own for all but the gate.

mod adam;
mod autodiff;
mod convolution;
mod filter;
#[cfg(test)]
mod filter_plain;
mod gate;
#[cfg(feature = "gpu")]
mod gpu;
mod layers;
#[cfg(test)]
pub(crate) mod tests;
mod weights;
mod winograd;

pub(crate) use adam::{Adam, norm};
use burn::prelude::*;
pub(crate) use convolution::{Activation, Arithmetic};
pub(crate) use filter::Filter;
pub(crate) use layers::{GatedStack, Layer, LayerBuilder, ResidualBlock};
pub(crate) use weights::{ParameterList, Weights};
pub(crate) use winograd::{Kernel, Padding};

/// Converts a device that has passed its check to Burn's type.
pub(crate) fn burn_device(device: crate::field::Device) -> Device {
    #[cfg(feature = "gpu")]
    if let Some(gpu) = device.gpu() {
        return Device::new(gpu);
    }
    assert_eq!(device, crate::field::Device::Cpu);
    Device::flex()
}

pub(crate) fn tensor<const D: usize>(values: Vec<f32>, shape: [usize; D], device: &Device) -> Tensor<D> {
    Tensor::from_data(TensorData::new(values, shape), device)
}

pub(crate) fn values<const D: usize>(tensor: Tensor<D>) -> Vec<f32> {
    tensor.try_into_vec_as().expect("every tensor holds f32")
}

/// Returns the mean of each field in a batch. Averaging one axis at a time limits rounding errors and, unlike Burn's
/// sum over all axes, gives a result that does not depend on the threads.
pub(crate) fn mean(fields: Tensor<4>) -> Tensor<4> {
    fields.mean_dim(3).mean_dim(2).mean_dim(1)
}
