//! Tests each operator's CPU kernel against its plain version.

use burn::prelude::*;
use rand::RngExt;

use super::convolution::Convolution;
use super::*;
use crate::field::Complex;
use crate::field::simd::Level;
use crate::random;

pub(crate) fn noise<const D: usize>(shape: [usize; D], seed: u64) -> Tensor<D> {
    let mut random = random::keyed(&[seed]);
    let values = (0..shape.iter().product()).map(|_: usize| random.random_range(-1.0..1.0)).collect();
    tensor(values, shape, &Device::flex())
}

/// The largest absolute difference, divided by the RMS of `expected`.
pub(crate) fn relative_error(found: &[f32], expected: &[f32]) -> f32 {
    assert_eq!(found.len(), expected.len());
    let rms = (expected.iter().map(|x| x * x).sum::<f32>() / expected.len() as f32).sqrt();
    found.iter().zip(expected).map(|(a, b)| (a - b).abs()).max_by(f32::total_cmp).unwrap() / rms.max(1e-30)
}

fn levels() -> Vec<Level> {
    let best = Level::new();
    #[cfg(target_arch = "x86_64")]
    let narrower = [best.as_avx2().map(Level::Avx2), best.as_sse4_2().map(Level::Sse4_2)];
    #[cfg(not(target_arch = "x86_64"))]
    let narrower = [None];
    narrower.into_iter().flatten().chain([best, Level::baseline()]).collect()
}

/// The same noise on another device.
fn noise_on<const D: usize>(shape: [usize; D], seed: u64, device: &Device) -> Tensor<D> {
    tensor(values(noise(shape, seed)), shape, device)
}

/// The code that computes a convolution.
#[derive(Clone, Debug)]
pub(super) enum Method {
    Plain,
    Winograd(Level),
    #[cfg(feature = "gpu")]
    Gpu(Device, Arithmetic),
}

/// A distance from an activation's kink that rounding in f32 does not cross.
pub(super) const KINK_MARGIN: f32 = 1e-2;

/// Returns the output, and then the gradients of the input, the skip, the weights and the bias.
pub(super) fn output_and_gradients(
    layer: Convolution,
    shape: [usize; 5],
    out_channels: usize,
    method: &Method,
    kink_margin: f32,
) -> Vec<Vec<f32>> {
    let out = layer.kernel.output(shape, out_channels);
    let leaves = |device: &Device| {
        let weights = noise_on([layer.kernel.side().pow(3), shape[4], out_channels], 3, device);
        let volumes = [noise_on(shape, 1, device), noise_on(out, 2, device)];
        let parameters = [weights, noise_on([1, 1, out_channels], 4, device)];
        (
            volumes.map(|tensor| tensor.autodiff().require_grad()),
            parameters.map(|tensor| tensor.autodiff().require_grad()),
        )
    };
    let convolve = |layer: Convolution,
                    method: &Method,
                    ([input, skip], [weights, bias]): ([Tensor<5>; 2], [Tensor<3>; 2])| match method
    {
        Method::Plain => layer.plain(input, weights, bias, Some(skip)),
        Method::Winograd(level) => layer.winograd(*level, input, weights, bias, Some(skip)),
        #[cfg(feature = "gpu")]
        Method::Gpu(_, arithmetic) => layer.apply(*arithmetic, input, weights, bias, Some(skip)),
    };
    // Rounding could put a value on either side of the kink, so those near it get no gradient.
    let sums = convolve(Convolution { activation: Activation::NONE, ..layer }, &Method::Plain, leaves(&Device::flex()));
    let cotangent = values(noise(out, 5).mask_fill(sums.inner().abs().lower_elem(kink_margin), 0.0));
    let device = &match method {
        #[cfg(feature = "gpu")]
        Method::Gpu(device, _) => device.clone(),
        _ => Device::flex(),
    };
    let cotangent = tensor(cotangent, out, device).autodiff();
    let leaves = leaves(device);
    let output = convolve(layer, method, leaves.clone());
    let ([input, skip], [weights, bias]) = leaves;
    // The second term leaves a gradient for the convolution to add to.
    let deep = (0..6).fold(input.clone(), |x, _| x * 1.1);
    let gradients = ((output.clone() * cotangent).sum() + deep.square().sum()).backward();
    let volume_gradients = [input, skip].map(|tensor| values(tensor.grad(&gradients).unwrap()));
    let parameter_gradients = [weights, bias].map(|tensor| values(tensor.grad(&gradients).unwrap()));
    [values(output)].into_iter().chain(volume_gradients).chain(parameter_gradients).collect()
}

/// Checks each of the `methods` against the plain convolution on an awkward shape.
pub(super) fn check_convolution(
    seed: u64,
    methods: impl IntoIterator<Item = Method>,
    tolerance: f32,
    kink_margin: f32,
) {
    let mut random = random::keyed(&[seed]);
    let layer = Convolution {
        kernel: [Kernel::Same, Kernel::Halve, Kernel::Double, Kernel::Point][seed as usize % 4],
        padding: [Padding::Zeros, Padding::Periodic][seed as usize / 4 % 2],
        activation: [Activation::NONE, Activation::LEAKY, Activation::RELU][seed as usize % 3],
    };
    let [in_channels, out_channels] = [(); 2].map(|()| [1, 3, 16, 17, 40, 70][random.random_range(0..6)]);
    let step = if layer.kernel == Kernel::Halve && layer.padding == Padding::Periodic { 2 } else { 1 };
    let side_limit = if in_channels * out_channels < 400 { 22 } else { 7 };
    let [x, y, z] = [(); 3].map(|()| random.random_range(1..side_limit as usize).next_multiple_of(step));
    let shape = [random.random_range(1..4), x, y, z, in_channels];
    let expected = output_and_gradients(layer, shape, out_channels, &Method::Plain, kink_margin);
    for method in methods {
        for (part, found) in output_and_gradients(layer, shape, out_channels, &method, kink_margin).iter().enumerate() {
            let error = relative_error(found, &expected[part]);
            assert!(
                error < tolerance,
                "{layer:?} {shape:?} to {out_channels} by {method:?}: part {part} is off by {error}"
            );
        }
    }
}

#[test]
fn convolutions_and_their_gradients_match_on_awkward_shapes_and_every_instruction_set() {
    for seed in 0..96 {
        check_convolution(seed, levels().into_iter().map(Method::Winograd), 1e-4, KINK_MARGIN);
    }
}

#[test]
fn the_thread_count_changes_no_bit_of_a_convolution() {
    let layer = Convolution { kernel: Kernel::Same, padding: Padding::Periodic, activation: Activation::LEAKY };
    let on = |threads| {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
        pool.install(|| {
            output_and_gradients(layer, [2, 21, 20, 18, 40], 35, &Method::Winograd(Level::new()), KINK_MARGIN)
        })
    };
    assert!(on(1) == on(3) && on(1) == on(32));
}

#[test]
fn filters_and_their_gradients_match() {
    check_filters(&Device::flex());
}

pub(super) fn check_filters(device: &Device) {
    let shift = |k: i64| Complex::from_polar(1.0 / (1.0 + k.abs() as f64), 0.3 * k as f64);
    let drift = |k: i64| Complex::cis(0.1 * (k * k) as f64);
    for (input_side, filter) in [
        (6, Filter::to(14)),
        (18, Filter::to(8).gain(shift).laplacian(-1, 2.0)),
        (8, Filter::to(12).gain(shift).laplacian(1, 0.5)),
        (10, Filter::to(10).laplacian(1, 3.0)),
        (12, Filter::to(12).gain(drift).complex()),
        (4, Filter::to(6).complex()),
    ] {
        let [found, expected] = [(false, device), (true, &Device::flex())].map(|(is_plain, device)| {
            let input = noise_on([2, input_side, input_side, input_side], 1, device).autodiff().require_grad();
            let output = if is_plain { filter.plain(input.clone()) } else { filter.clone().apply(input.clone()) };
            let gradients = (output.clone() * noise_on(output.dims(), 2, device).autodiff()).sum().backward();
            [values(output), values(input.grad(&gradients).unwrap())]
        });
        assert!(
            relative_error(&found[0], &expected[0]).max(relative_error(&found[1], &expected[1])) < 1e-4,
            "{filter:?}"
        );
    }
}

#[test]
fn the_gate_and_its_gradients_match() {
    let shape = [2, 9, 10, 11, 13];
    let [found, expected] = [gate::gate, gate::plain].map(|gate| {
        let [x, g] = [1, 2].map(|seed| (noise(shape, seed) * 3.0).autodiff().require_grad());
        let output = gate(x.clone(), g.clone());
        let gradients = (output.clone() * noise(shape, 3).autodiff()).sum().backward();
        [output, x.grad(&gradients).unwrap(), g.grad(&gradients).unwrap()].map(values)
    });
    assert!(found.iter().zip(&expected).all(|(found, expected)| relative_error(found, expected) < 1e-5));
}

#[test]
fn adam_matches_and_its_first_step_is_the_learning_rate() {
    check_adam(&Device::flex());
}

pub(super) fn check_adam(device: &Device) {
    let shape = [3, 70, 101];
    let noise = |seed| noise_on(shape, seed, device);
    let [found, expected] = [Adam::update, Adam::plain].map(|update| {
        let start = (noise(0), [(); 2].map(|()| Tensor::zeros(shape, device)));
        let step = |(weights, moments), step| update(Adam::new(step, 0.1, 0.5), weights, moments, noise(step as u64));
        let first = step(start, 1);
        let moved = values((first.0.clone() - noise(0)).abs());
        assert!(relative_error(&moved, &vec![0.1; moved.len()]) < 0.01);
        values((2..5).fold(first, step).0)
    });
    assert!(relative_error(&found, &expected) < 1e-5);
    let plain: f64 = noise(0).square().sum().into_scalar();
    assert!((norm(&[noise(0), noise(0)]) / (2.0 * plain).sqrt() - 1.0).abs() < 1e-5);
}
