//! The differentiable 3-D Fourier transform: there, times a gain, and back on any grid.
//!
//! Resampling, ∇², ∇⁻² and the drift are all of this form.

use std::f64::consts::TAU;

use burn::backend::TensorMetadata;
use burn::prelude::*;
use itertools::{Itertools, iproduct};
use rayon::prelude::*;

use super::bridge::{self, Buffer, Operator};
use super::tensor;
use crate::field::{Complex, Fft3, Modes, Nyquist, signed};

/// Multiplies mode k by `scale·(−k²)^power·gain(kx)·gain(ky)·gain(kz)`, with k in fundamentals.
/// A change of grid drops the smaller one's Nyquist planes, and a power drops the mean.
#[derive(Clone, Debug)]
pub struct Filter {
    side: usize,
    scale: f64,
    power: i32,
    /// For k from `−len/2` up; empty if they are all one.
    gains: Vec<Complex<f64>>,
    is_complex: bool,
}

impl Filter {
    /// Fourier resampling to a grid of this side.
    pub fn to(side: usize) -> Self {
        Self { side, scale: 1.0, power: 0, gains: Vec::new(), is_complex: false }
    }

    pub fn laplacian(self, power: i32, scale: f64) -> Self {
        Self { power, scale, ..self }
    }

    /// For real fields `gain(−k)` must be the conjugate of `gain(k)`, and real at Nyquist.
    pub fn gain(self, gain: impl Fn(i64) -> Complex<f64>) -> Self {
        let half = self.side as i64 / 2;
        Self { gains: (-half..half).map(gain).collect(), ..self }
    }

    /// For a tensor that holds the real and the imaginary part of one field, and not a batch.
    pub fn complex(self) -> Self {
        Self { is_complex: true, ..self }
    }

    pub fn apply(self, fields: Tensor<4>) -> Tensor<4> {
        if bridge::is_on_cpu(&fields) { bridge::apply(self, [fields.into()]) } else { self.plain(fields) }
    }

    fn along_axis(&self, k: i64) -> Complex<f64> {
        self.gains.get((k + self.gains.len() as i64 / 2) as usize).copied().unwrap_or(Complex::ONE)
    }

    fn radial(&self, square: usize) -> f64 {
        match (self.power, square) {
            (0, _) => self.scale,
            (_, 0) => 0.0,
            (1, _) => -self.scale * square as f64,
            (power, _) => self.scale * (-(square as f64)).powi(power),
        }
    }

    /// The multiplication, on the smaller of the two grids.
    fn in_fourier_space(&self, mut modes: Modes<f32>) -> Modes<f32> {
        if self.side < modes.side() {
            modes = modes.resized(self.side, Nyquist::Drop);
        }
        if !self.gains.is_empty() {
            modes = modes.filtered(|k| self.along_axis(k));
        }
        if (self.power, self.scale) != (0, 1.0) {
            let table = (0..=3 * (modes.side() / 2).pow(2)).map(|square| self.radial(square)).collect_vec();
            modes = modes.scaled(|mode| table[Modes::<f32>::square(mode)]);
        }
        if self.side > modes.side() { modes.resized(self.side, Nyquist::Drop) } else { modes }
    }

    fn run(&self, fields: &Buffer) -> Buffer {
        let ([count, n, ..], side, values) = (fields.shape().dims::<4>(), self.side, fields.storage::<f32>());
        let filtered = if self.is_complex {
            let (re, im) = values.split_at(n.pow(3));
            let field: Vec<_> = re.par_iter().zip(im).map(|(&re, &im)| Complex::new(re, im)).collect();
            let field = Fft3::new(side).inverse(self.in_fourier_space(Fft3::new(n).forward(&field)));
            field.par_iter().map(|z| z.re).chain(field.par_iter().map(|z| z.im)).collect()
        } else {
            let filter = |field| Fft3::new(side).inverse_real(self.in_fourier_space(Fft3::new(n).forward_real(field)));
            let mut fields: Vec<_> = values.par_chunks(n.pow(3)).map(filter).collect();
            if count == 1 { fields.remove(0) } else { fields.concat() }
        };
        bridge::from_values(filtered, [count, side, side, side])
    }

    /// Each axis's transform as a product with its matrix.
    pub(super) fn plain(&self, fields: Tensor<4>) -> Tensor<4> {
        let (n, device) = (fields.dims()[1], fields.device());
        let least = n.min(self.side);
        let modes = (0..least).map(|i| signed(i, least)).filter(|k| n == self.side || 2 * k != -(least as i64));
        let modes = modes.collect_vec();
        let wave = |k: i64, node: usize, n: usize| Complex::cis(TAU * (k * node as i64) as f64 / n as f64);
        let there = iproduct!(0..n, &modes).map(|(node, &k)| wave(-k, node, n) * self.along_axis(k) / n as f64);
        let back = iproduct!(&modes, 0..self.side).map(|(&k, node)| wave(k, node, self.side));
        let radial = iproduct!(&modes, &modes, &modes).map(|(&x, &y, &z)| self.radial(Modes::<f32>::square([x, y, z])));
        let radial =
            tensor(radial.map(|gain| gain as f32).collect(), [1, modes.len(), modes.len(), modes.len()], &device);
        let parts = match self.is_complex {
            true => [0, 1].map(|part| fields.clone().narrow(0, part, 1)),
            false => [fields.clone(), fields.zeros_like()],
        };
        let filtered = along_axes(parts, there.collect()).map(|part| part * radial.clone());
        let [re, im] = along_axes(filtered, back.collect());
        if self.is_complex { Tensor::cat(vec![re, im], 0) } else { re }
    }
}

/// Multiplies the last axis by a complex matrix, and brings the next axis last, three times.
fn along_axes(parts: [Tensor<4>; 2], matrix: Vec<Complex<f64>>) -> [Tensor<4>; 2] {
    let (from, device) = (parts[0].dims()[3], parts[0].device());
    let to = matrix.len() / from;
    let [cos, sin] = [|z: &Complex<f64>| z.re as f32, |z: &Complex<f64>| z.im as f32]
        .map(|part: fn(&Complex<f64>) -> f32| tensor(matrix.iter().map(part).collect(), [from, to], &device));
    (0..3).fold(parts, |parts, _| {
        let [count, x, y, _] = parts[0].dims();
        let [re, im] = parts.map(|part| part.reshape([count * x * y, from]));
        let real = re.clone().matmul(cos.clone()) - im.clone().matmul(sin.clone());
        [real, re.matmul(sin.clone()) + im.matmul(cos.clone())]
            .map(|part| part.reshape([count, x, y, to]).permute([0, 3, 1, 2]))
    })
}

impl Operator<1> for Filter {
    /// The input's side.
    type Saved = usize;

    fn forward(&self, [fields]: [Buffer; 1]) -> (Buffer, usize) {
        (self.run(&fields), fields.shape()[1])
    }

    fn backward(&self, side: usize, gradient: Buffer, _: [bool; 1], _: Option<Buffer>) -> [Option<Buffer>; 1] {
        let scale = self.scale * (self.side as f64 / side as f64).powi(3);
        let adjoint = Self { side, scale, gains: self.gains.iter().map(Complex::conj).collect(), ..*self };
        [Some(adjoint.run(&gradient))]
    }
}
