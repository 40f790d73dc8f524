//! Super-resolution: the `prior` baseline, and the modes that it lacks.
//!
//! The prior's error rings across the whole box, which convolutions cannot follow. So the network
//! gives only a local estimate g of the fine detail, and the correction is g less what the prior
//! would make of g's own coarse samples. That also keeps the answer true to the input.

use burn::prelude::*;
use itertools::izip;

use super::{EnvelopeTask, Prior, interleave, number, rms};
use crate::analysis::phase::unwrapped_phase;
use crate::augment::{DownsampleMethod, Downsampling};
use crate::cosmology::Clock;
use crate::field::{Complex, Fft3, Modes, resample_real};
use crate::model::interpolation::{fine_contrast, implied_contrast, point_samples};
use crate::model::network::{NetworkInput, PredictionRequest};
use crate::nn::{Filter, mean};

pub(crate) struct SuperResolution(pub DownsampleMethod);

impl SuperResolution {
    fn downsampling(&self, fine: usize, coarse: usize) -> Downsampling {
        Downsampling { method: self.0, fine, coarse }
    }
}

impl EnvelopeTask for SuperResolution {
    /// Out: two fields at the eight nodes of the doubled grid that each coarse node has.
    fn widths(&self) -> [usize; 2] {
        [13, 16]
    }

    /// The numbers are the units of the two corrections.
    fn prepare(
        &self,
        PredictionRequest { source, a, grid: fine, cosmology }: PredictionRequest,
        prior_side: usize,
    ) -> (NetworkInput, Prior) {
        let grid = source.grid;
        let mut fft = Fft3::new(source.grid.side);
        let samples = point_samples(source, self.downsampling(fine.side, grid.side), cosmology);
        let implied = implied_contrast(samples.potential(), grid, cosmology);
        let density: Vec<_> = samples.psi().iter().map(Complex::norm_sqr).collect();
        // ∇²V weights each alias less than the sampled density does, so their gap reveals the aliases.
        let gap: Vec<_> =
            izip!(&density, fft.inverse_real(implied)).map(|(density, delta)| density - 1.0 - delta).collect();
        let phase = unwrapped_phase(&samples, cosmology);
        let beta = cosmology.carrier(a) as f32;
        let envelope_phase: Vec<_> = izip!(&phase, samples.potential()).map(|(phase, v)| phase + beta * v).collect();
        let log_density: Vec<_> = density.iter().map(|density| density.max(1e-3).ln()).collect();
        // A high difference along each axis: it keeps what lies near Nyquist, and is local.
        let half = grid.side as i64 / 2;
        let sines: Vec<_> = (0..=half).map(|k| (k as f64 / half as f64 * std::f64::consts::FRAC_PI_2).sin()).collect();
        let mut sharpen = |field: &[f32], order: i32| {
            let gain = |mode: [i64; 3]| mode.iter().map(|k| sines[k.unsigned_abs() as usize].powi(order)).sum();
            let modes: Modes<f32> = fft.forward_real(field).scaled(gain);
            fft.inverse_real(modes)
        };
        let [sharp_density, sharp_phase, sharp_envelope, sharp_log] =
            [&density, &phase, &envelope_phase, &log_density].map(|field| sharpen(field, 12));
        let [curvature, inflow] = [&log_density, &envelope_phase].map(|field| sharpen(field, 2));
        let sharpness = rms(&sharp_density);
        let churn = rms(&sharp_phase);
        let scale = rms(&gap).hypot(0.3 * sharpness);
        // Continuity turns a δ at the coarse Nyquist wavenumber into this much phase.
        let stiffness = (cosmology.dlna_dtau(a) / (cosmology.hbar_over_m() * grid.nyquist().powi(2))) as f32;
        let units = [scale, 0.3 * churn];
        let over = |field: &[f32], unit: f32| field.iter().map(|x| x / unit).collect::<Vec<_>>();
        let fields = [
            over(&gap, scale),
            over(&sharp_density, sharpness),
            over(&sharp_phase, churn),
            over(&sharp_envelope, churn),
            izip!(&sharp_log, &density).map(|(sharp, density)| sharp * density / sharpness).collect(),
            izip!(&gap, &density).map(|(gap, density)| gap / (scale * density.max(0.1))).collect(),
            over(&inflow, 0.3 * stiffness.max(0.5)),
            over(&curvature, 0.3),
            log_density,
        ];
        let levels =
            [(scale / sharpness).ln(), 0.3 * (scale / 1e-3).ln(), stiffness.ln(), (churn / (scale * stiffness)).ln()];
        let channels = interleave(&fields, &levels.map(|level| level.clamp(-4.0, 4.0)));
        let input = NetworkInput {
            grid: fine,
            a,
            cosmology: *cosmology,
            channels,
            side: grid.side,
            numbers: units.into(),
            base: Vec::new(),
        };
        (
            input,
            Prior {
                contrast: fine_contrast(&samples, prior_side, cosmology),
                phase: resample_real(&phase, grid.side, prior_side),
            },
        )
    }

    fn corrections(&self, output: Tensor<5>, batch: &[&NetworkInput]) -> [Tensor<4>; 2] {
        let [count, side, ..] = output.dims();
        let device = &output.device();
        let downsampling = self.downsampling(batch[0].grid.side, side);
        let doubled = 2 * side;
        let [contrast, phase] = [0, 1].map(|part| {
            let corners = output.clone().narrow(4, 8 * part, 8).reshape([count * side, side, side, 2, 2, 2]);
            let detail = corners.permute([0, 3, 1, 4, 2, 5]).reshape([count, doubled, doubled, doubled]);
            detail * number(batch, part, device)
        });
        let coarse_nodes = |fields: Tensor<4>| fields.slice(s![.., ..;2, ..;2, ..;2]);
        // The prior takes δ from V, so it is V that is downsampled.
        let seen = match self.0 {
            DownsampleMethod::Spectral => Filter::to(doubled).apply(Filter::to(side).apply(contrast.clone())),
            DownsampleMethod::Sample | DownsampleMethod::Mean => {
                let window = |k: i64| {
                    if k == -(side as i64) { downsampling.window(k).re.into() } else { downsampling.window(k) }
                };
                let potential =
                    coarse_nodes(Filter::to(doubled).laplacian(-1, 1.0).gain(window).apply(contrast.clone()));
                Filter::to(doubled).laplacian(1, 1.0).gain(|k| downsampling.window(k).inv()).apply(potential)
            }
        };
        // Only point samples give the prior's phase exactly.
        let phase = match self.0 {
            DownsampleMethod::Sample => phase.clone() - Filter::to(doubled).apply(coarse_nodes(phase)),
            DownsampleMethod::Mean | DownsampleMethod::Spectral => phase,
        };
        let contrast = contrast - seen;
        [contrast.clone() - mean(contrast), phase]
    }
}
