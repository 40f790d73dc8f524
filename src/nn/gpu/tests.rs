//! Tests each operator's GPU kernel against its plain version, on CUDA or else on wgpu.

use crate::field::{Device, Precision};
use crate::nn::tests::{Method, check_adam, check_convolution, check_filters};
use crate::nn::{Arithmetic, burn_device};

fn gpu() -> burn::prelude::Device {
    let is_usable = |device: &Device| device.check(2, Precision::F32).is_ok();
    burn_device([Device::Cuda, Device::Wgpu].into_iter().find(is_usable).expect("these tests need a GPU"))
}

#[test]
fn convolutions_and_their_gradients_match_on_awkward_shapes() {
    let methods = [(Method::Gpu(gpu(), Arithmetic::F32), 1e-4), (Method::Gpu(gpu(), Arithmetic::Tf32), 5e-3)];
    for seed in 0..16 {
        check_convolution(seed, methods.clone());
    }
}

#[test]
fn filters_and_their_gradients_match() {
    check_filters(&gpu());
}

#[test]
fn adam_matches() {
    check_adam(&gpu());
}
