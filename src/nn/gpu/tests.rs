//! Tests each operator's GPU kernel against its plain version, on CUDA or else on wgpu.

use crate::field::simd::Level;
use crate::field::{Device, Precision};
use crate::nn::convolution::Convolution;
use crate::nn::tests::{KINK_MARGIN, Method, check_adam, check_convolution, check_filters, output_and_gradients};
use crate::nn::{Activation, Arithmetic, Kernel, Padding, burn_device};

fn gpu() -> burn::prelude::Device {
    let is_usable = |device: &Device| device.check(2, Precision::F32).is_ok();
    burn_device([Device::Cuda, Device::Wgpu].into_iter().find(is_usable).expect("these tests need a GPU"))
}

#[test]
fn convolutions_and_their_gradients_match_on_awkward_shapes() {
    for seed in 0..16 {
        check_convolution(seed, [Method::Gpu(gpu(), Arithmetic::F32)], 1e-4, KINK_MARGIN);
        check_convolution(seed, [Method::Gpu(gpu(), Arithmetic::Tf32)], 5e-3, 0.1);
    }
}

#[test]
fn tensor_cores_do_not_shrink_the_sums() {
    let layer = Convolution { kernel: Kernel::Same, padding: Padding::Zeros, activation: Activation::NONE };
    let [found, expected] = [Method::Gpu(gpu(), Arithmetic::Tf32), Method::Winograd(Level::new())]
        .map(|method| output_and_gradients(layer, [1, 8, 8, 8, 64], 64, &method, KINK_MARGIN).remove(0));
    let dot = |values: &[f32]| values.iter().zip(&expected).map(|(&a, &b)| f64::from(a * b)).sum::<f64>();
    // Cutting off both factors, with nothing to make up for it, would give 7e-4.
    assert!((dot(&found) / dot(&expected) - 1.0).abs() < 2e-4);
}

#[test]
fn filters_and_their_gradients_match() {
    check_filters(&gpu());
}

#[test]
fn adam_matches() {
    check_adam(&gpu());
}
