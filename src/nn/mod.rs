//! The operators that networks and losses are written in.
//!
//! Each has a path of its own on the CPU, and one `plain` composition of Burn's operations, which
//! is the oracle of its tests and, except for the filter's, its path on a GPU.

mod adam;
mod autodiff;
mod convolution;
mod filter;
#[cfg(feature = "gpu")]
mod filter_gpu;
#[cfg(test)]
mod filter_plain;
mod gate;
mod layers;
#[cfg(test)]
pub(crate) mod tests;
mod weights;
mod winograd;

pub(crate) use adam::{Adam, norm};
use burn::prelude::*;
pub(crate) use convolution::Activation;
pub(crate) use filter::Filter;
pub(crate) use layers::{GatedBlock, Layer, LayerBuilder, ResidualBlock};
pub(crate) use weights::{ParameterList, Weights};
pub(crate) use winograd::{Kernel, Padding};

/// Burn's name for a device that has passed its check.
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

/// The mean of each of a batch of fields. One axis at a time, it keeps its digits, and does not
/// depend on the threads as Burn's whole sum does.
pub(crate) fn mean(fields: Tensor<4>) -> Tensor<4> {
    fields.mean_dim(3).mean_dim(2).mean_dim(1)
}
