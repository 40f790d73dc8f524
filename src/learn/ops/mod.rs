//! The operators that networks and losses are written in.
//!
//! Each has a path of its own on the CPU, and one `plain` composition of Burn's operations, which
//! is the oracle of its tests and, except for the filter's, its path on a GPU.

mod adam;
mod bridge;
mod convolution;
mod filter;
#[cfg(feature = "gpu")]
mod filter_gpu;
#[cfg(test)]
mod filter_plain;
mod gate;
#[cfg(test)]
pub mod tests;

use burn::prelude::*;

pub use super::winograd::{Kernel, Padding};
pub use adam::{Adam, norm};
pub use convolution::{Activation, Convolution};
pub use filter::Filter;
pub use gate::gate;

/// Burn's name for a device that has passed its check.
pub fn on(device: crate::field::Device) -> Device {
    #[cfg(feature = "gpu")]
    if let Some(gpu) = device.gpu() {
        return Device::new(gpu);
    }
    assert_eq!(device, crate::field::Device::Cpu);
    Device::flex()
}

pub fn tensor<const D: usize>(values: Vec<f32>, shape: [usize; D], device: &Device) -> Tensor<D> {
    Tensor::from_data(TensorData::new(values, shape), device)
}

pub fn values<const D: usize>(tensor: Tensor<D>) -> Vec<f32> {
    tensor.try_into_vec_as().expect("every tensor holds f32")
}

/// The mean of each of a batch of fields. One axis at a time, it keeps its digits, and does not
/// depend on the threads as Burn's whole sum does.
pub fn mean(fields: Tensor<4>) -> Tensor<4> {
    fields.mean_dim(3).mean_dim(2).mean_dim(1)
}
