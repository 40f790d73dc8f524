//! A differentiable filter in Fourier space: a 3-D FFT, a gain for each mode, and an inverse FFT onto any grid.
//!
//! Resampling, ∇², ∇⁻² and the drift are all of this form.

use burn::backend::{Flex, TensorMetadata};
use burn::prelude::*;
use itertools::Itertools;
use rayon::prelude::*;

use super::autodiff;
use super::autodiff::{Buffer, Operator};
use crate::field::{Complex, Fft3, Modes, Nyquist};

/// Multiplies mode k by `scale·(−k²)^power·gain(kx)·gain(ky)·gain(kz)`, with k in units of the fundamental wavenumber.
/// A change of grid drops the smaller grid's Nyquist planes, and a non-zero power drops the mean.
#[derive(Clone, Debug)]
pub(crate) struct Filter {
    /// The side of the output's grid.
    pub(super) side: usize,
    pub(super) scale: f64,
    pub(super) power: i32,
    /// The gain along one axis, for k from `−len/2` up. It is empty if every gain is one.
    gains: Vec<Complex<f64>>,
    pub(super) is_complex: bool,
}

impl Filter {
    /// Fourier resampling to a grid of this side.
    pub(crate) fn to(side: usize) -> Self {
        Self { side, scale: 1.0, power: 0, gains: Vec::new(), is_complex: false }
    }

    /// Makes the filter apply `scale·(∇²)^power`, with k in units of the fundamental wavenumber.
    pub(crate) fn laplacian(self, power: i32, scale: f64) -> Self {
        Self { power, scale, ..self }
    }

    /// Sets the gain along each axis. For real fields `gain(−k)` must be the conjugate of `gain(k)`, and real at
    /// Nyquist.
    pub(crate) fn gain(self, gain: impl Fn(i64) -> Complex<f64>) -> Self {
        let half = self.side as i64 / 2;
        Self { gains: (-half..half).map(gain).collect(), ..self }
    }

    /// Makes the filter read its tensor as the real and the imaginary part of one field, and not as a batch.
    pub(crate) fn complex(self) -> Self {
        Self { is_complex: true, ..self }
    }

    pub(crate) fn apply(self, fields: Tensor<4>) -> Tensor<4> {
        #[cfg(feature = "gpu")]
        if !autodiff::is_on_cpu(&fields) {
            return autodiff::apply::<burn::backend::Cube, _, _, _>(self, [fields.into()]);
        }
        autodiff::apply::<Flex, _, _, _>(self, [fields.into()])
    }

    /// Returns the adjoint filter, which backpropagates a gradient to an input grid of this `side`.
    pub(super) fn adjoint(&self, side: usize) -> Self {
        let scale = self.scale * (self.side as f64 / side as f64).powi(3);
        Self { side, scale, gains: self.gains.iter().map(Complex::conj).collect(), ..*self }
    }

    pub(super) fn axis_gain(&self, k: i64) -> Complex<f64> {
        self.gains.get((k + self.gains.len() as i64 / 2) as usize).copied().unwrap_or(Complex::ONE)
    }

    pub(super) fn radial_gain(&self, k_squared: usize) -> f64 {
        match (self.power, k_squared) {
            (0, _) => self.scale,
            (_, 0) => 0.0,
            (1, _) => -self.scale * k_squared as f64,
            (power, _) => self.scale * (-(k_squared as f64)).powi(power),
        }
    }

    /// Applies the gains on the smaller of the two grids, and returns the modes on the output's grid.
    fn in_fourier_space(&self, mut modes: Modes<f32>) -> Modes<f32> {
        if self.side < modes.side() {
            modes = modes.resized(self.side, Nyquist::Drop);
        }
        if !self.gains.is_empty() {
            modes = modes.filtered(|k| self.axis_gain(k));
        }
        if (self.power, self.scale) != (0, 1.0) {
            let table = (0..=3 * (modes.side() / 2).pow(2)).map(|k_squared| self.radial_gain(k_squared)).collect_vec();
            modes = modes.scaled(|mode| table[Modes::<f32>::square(mode)]);
        }
        if self.side > modes.side() { modes.resized(self.side, Nyquist::Drop) } else { modes }
    }

    fn run(&self, fields: &Buffer) -> Buffer {
        let [count, input_side, ..] = fields.shape().dims::<4>();
        let side = self.side;
        let values = fields.storage::<f32>();
        let filtered = if self.is_complex {
            let (re, im) = values.split_at(input_side.pow(3));
            let field: Vec<_> = re.par_iter().zip(im).map(|(&re, &im)| Complex::new(re, im)).collect();
            let field = Fft3::new(side).inverse(self.in_fourier_space(Fft3::new(input_side).forward(&field)));
            field.par_iter().map(|z| z.re).chain(field.par_iter().map(|z| z.im)).collect()
        } else {
            let filter =
                |field| Fft3::new(side).inverse_real(self.in_fourier_space(Fft3::new(input_side).forward_real(field)));
            let mut fields: Vec<_> = values.par_chunks(input_side.pow(3)).map(filter).collect();
            if count == 1 { fields.remove(0) } else { fields.concat() }
        };
        autodiff::from_values(filtered, [count, side, side, side])
    }
}

impl Operator<1> for Filter {
    /// The input's side.
    type Saved = usize;

    fn forward(&self, [fields]: [Buffer; 1]) -> (Buffer, usize) {
        (self.run(&fields), fields.shape()[1])
    }

    fn backward(&self, side: usize, gradient: Buffer, _: [bool; 1], _: Option<Buffer>) -> [Option<Buffer>; 1] {
        [Some(self.adjoint(side).run(&gradient))]
    }
}
