//! The envelope network's evolution task: it predicts what nonlinear gravity adds to linear theory.
//!
//! The prior has linear theory's phase, and the exponential of its δ as the density. The network
//! sees the terms of second-order perturbation theory, and corrects the logarithm of the density
//! and the phase. Part of the phase passes through ∇⁻², since it is as smooth as V.
//!
//! Those corrections grow as δ², and the δ of one dataset may span orders of magnitude. So the network sees δ/A, and
//! its output is multiplied by A², for an amplitude A that follows the RMS of δ. It is told A too, for the third order.

use burn::prelude::*;
use itertools::izip;

use super::{EnvelopeTask, Prior, batch_scalar, interleave, rms};
use crate::analysis::linear::LinearModes;
use crate::augment::subsample;
use crate::cosmology::Clock;
use crate::field::{Fft3, Modes, Nyquist};
use crate::model::network::{NetworkInput, PredictionRequest, stack};
use crate::nn::{Filter, mean};

pub(crate) struct Evolution {
    pub factor: usize,
    /// Otherwise A is 1, and is not among the inputs.
    pub normalises_amplitude: bool,
}

/// The RMS of the linear δ at which A levels off towards 1, since perturbation theory fails there.
const NONLINEAR_RMS: f32 = 0.5;
/// This keeps the inputs finite for a flow with next to no δ.
const MIN_AMPLITUDE: f32 = 1e-4;

impl Evolution {
    fn input_channels(&self) -> usize {
        16 + usize::from(self.normalises_amplitude)
    }

    fn amplitude(&self, linear_contrast: &[f32]) -> f32 {
        let rms = rms(linear_contrast);
        if self.normalises_amplitude { (rms / rms.hypot(NONLINEAR_RMS)).max(MIN_AMPLITUDE) } else { 1.0 }
    }
}

impl EnvelopeTask for Evolution {
    fn widths(&self) -> [usize; 2] {
        [self.input_channels(), 3]
    }

    /// The first channel is the linear δ over A. The scalars are the phase that a unit δ has in the longest mode, and A.
    fn prepare(
        &self,
        PredictionRequest { source, a, grid: fine, cosmology }: PredictionRequest,
        prior_side: usize,
    ) -> (NetworkInput, Prior) {
        let grid = fine.with_side(fine.side / self.factor);
        let mut fft = Fft3::new(fine.side / self.factor);
        let linear = LinearModes::evolve(&subsample(source, 2 * grid.side), a, cosmology);
        let [contrast, phase] = [linear.contrast, linear.phase].map(|modes| modes.resized(grid.side, Nyquist::Drop));
        // The gradient of the flow's potential is the displacement. Lengths are in units of 5/k_J.
        let jeans = cosmology.jeans_wavenumber(a);
        let rate = cosmology.dlna_dtau(a) / cosmology.hbar_over_m();
        let flow_potential = phase.clone().scaled(|_| 1.0 / rate);
        let mut delta = fft.inverse_real(contrast.clone());
        let amplitude = self.amplitude(&delta);
        delta.iter_mut().for_each(|delta| *delta /= amplitude);
        let mut derivative = |modes: &Modes<f32>, axes: &[usize], unit: f64| {
            let modes = axes.iter().fold(modes.clone(), |modes, &axis| modes.derivative(grid, axis));
            fft.inverse_real(modes.scaled(|_| unit / f64::from(amplitude)))
        };
        let displacement = [0, 1, 2].map(|axis| derivative(&flow_potential, &[axis], 0.2 * jeans));
        let delta_gradient = [0, 1, 2].map(|axis| derivative(&contrast, &[axis], 5.0 / jeans));
        let tidal_tensor =
            [[0, 0], [1, 1], [2, 2], [0, 1], [0, 2], [1, 2]].map(|axes| derivative(&flow_potential, &axes, 2.0));
        let dot = |left: &[Vec<f32>], right: &[Vec<f32>], unit: f32| {
            (0..grid.cells())
                .map(|cell| unit * izip!(left, right).map(|(l, r)| l[cell] * r[cell]).sum::<f32>())
                .collect::<Vec<_>>()
        };
        let shear =
            izip!(dot(&tidal_tensor[..3], &tidal_tensor[..3], 0.25), dot(&tidal_tensor[3..], &tidal_tensor[3..], 0.5))
                .map(|(a, b)| a + b)
                .collect();
        let scalar_fields = [
            delta.clone(),
            dot(&displacement, &delta_gradient, 1.0),
            shear,
            delta.iter().map(|d| 0.5 * d * d).collect(),
            dot(&displacement, &displacement, 0.5),
        ];
        let fields = [&scalar_fields[..], &displacement, &tidal_tensor].concat();
        let mut constants = vec![4.0 * (jeans / grid.nyquist()).ln() as f32, (a / source.time / 10.0).ln() as f32];
        constants.extend(self.normalises_amplitude.then_some(3.0 * amplitude));
        let channels = interleave(&fields, &constants);
        let scalars = vec![(rate / grid.fundamental().powi(2)) as f32, amplitude];
        let input =
            NetworkInput { grid: fine, a, cosmology: *cosmology, channels, side: grid.side, scalars, base: Vec::new() };
        let phase = Fft3::new(prior_side).inverse_real(phase.resized(prior_side, Nyquist::Drop));
        (input, Prior { contrast: vec![0.0; phase.len()], phase })
    }

    fn corrections(&self, output: Tensor<5>, batch: &[&NetworkInput]) -> [Tensor<4>; 2] {
        let side = output.dims()[1];
        let device = &output.device();
        let amplitude = batch_scalar(batch, 1, device);
        let [log_density, local, smooth] =
            [0, 1, 2].map(|part| output.clone().narrow(4, part, 1).squeeze_dim::<4>(4) * amplitude.clone().square());
        let linear: Vec<Vec<f32>> =
            batch.iter().map(|input| input.channels.iter().step_by(self.input_channels()).copied().collect()).collect();
        let linear = stack(linear.iter().map(Vec::as_slice), side, device).squeeze_dim::<4>(4) * amplitude;
        let density = Filter::to(2 * side).apply(linear + log_density * 0.3).clamp_max(12.0).exp();
        let phase =
            (local * 0.005 + Filter::to(side).laplacian(-1, -0.1).apply(smooth)) * batch_scalar(batch, 0, device);
        [density.clone() / mean(density) - 1.0, Filter::to(2 * side).apply(phase)]
    }
}
