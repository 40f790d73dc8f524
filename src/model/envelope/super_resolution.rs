//! The envelope network's super-resolution task: it predicts the modes that the `prior` baseline lacks.
//!
//! The prior's error rings across the whole box, which convolutions cannot follow. So the network
//! gives only a local estimate g of the fine detail, and the correction is g less what the prior
//! would make of g's own coarse samples. That also keeps the prediction consistent with the input.

use burn::prelude::*;
use itertools::izip;

use super::{EnvelopeTask, Prior, batch_scalar, interleave, rms};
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
    /// The outputs are two fields, each at the eight nodes of the doubled grid that belong to a coarse node.
    fn widths(&self) -> [usize; 2] {
        [13, 16]
    }

    /// The input's scalars are the units of the two corrections.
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
        // ∇²V weights each alias less than the sampled density does, so their difference reveals the aliases.
        let alias_difference: Vec<_> =
            izip!(&density, fft.inverse_real(implied)).map(|(density, delta)| density - 1.0 - delta).collect();
        let phase = unwrapped_phase(&samples, cosmology);
        let beta = cosmology.phase_per_potential(a) as f32;
        let envelope_phase: Vec<_> = izip!(&phase, samples.potential()).map(|(phase, v)| phase + beta * v).collect();
        let log_density: Vec<_> = density.iter().map(|density| density.max(1e-3).ln()).collect();
        // A finite difference of high order along each axis keeps what lies near Nyquist, and is local.
        let half = grid.side as i64 / 2;
        let sines: Vec<_> = (0..=half).map(|k| (k as f64 / half as f64 * std::f64::consts::FRAC_PI_2).sin()).collect();
        let mut high_pass = |field: &[f32], order: i32| {
            let gain = |mode: [i64; 3]| mode.iter().map(|k| sines[k.unsigned_abs() as usize].powi(order)).sum();
            let modes: Modes<f32> = fft.forward_real(field).scaled(gain);
            fft.inverse_real(modes)
        };
        let [density_detail, phase_detail, envelope_detail, log_density_detail] =
            [&density, &phase, &envelope_phase, &log_density].map(|field| high_pass(field, 12));
        let [curvature, inflow] = [&log_density, &envelope_phase].map(|field| high_pass(field, 2));
        let density_detail_rms = rms(&density_detail);
        let phase_detail_rms = rms(&phase_detail);
        let contrast_unit = rms(&alias_difference).hypot(0.3 * density_detail_rms);
        // Continuity turns a δ at the coarse Nyquist wavenumber into this much phase.
        let phase_per_delta = (cosmology.dlna_dtau(a) / (cosmology.hbar_over_m() * grid.nyquist().powi(2))) as f32;
        let units = [contrast_unit, 0.3 * phase_detail_rms];
        let divided = |field: &[f32], unit: f32| field.iter().map(|x| x / unit).collect::<Vec<_>>();
        let fields = [
            divided(&alias_difference, contrast_unit),
            divided(&density_detail, density_detail_rms),
            divided(&phase_detail, phase_detail_rms),
            divided(&envelope_detail, phase_detail_rms),
            izip!(&log_density_detail, &density)
                .map(|(detail, density)| detail * density / density_detail_rms)
                .collect(),
            izip!(&alias_difference, &density)
                .map(|(alias_difference, density)| alias_difference / (contrast_unit * density.max(0.1)))
                .collect(),
            divided(&inflow, 0.3 * phase_per_delta.max(0.5)),
            divided(&curvature, 0.3),
            log_density,
        ];
        let constants = [
            (contrast_unit / density_detail_rms).ln(),
            0.3 * (contrast_unit / 1e-3).ln(),
            phase_per_delta.ln(),
            (phase_detail_rms / (contrast_unit * phase_per_delta)).ln(),
        ];
        let channels = interleave(&fields, &constants.map(|constant| constant.clamp(-4.0, 4.0)));
        let input = NetworkInput {
            grid: fine,
            a,
            cosmology: *cosmology,
            channels,
            side: grid.side,
            scalars: units.into(),
            base: Vec::new(),
        };
        let prior = Prior {
            contrast: fine_contrast(&samples, prior_side, cosmology),
            phase: resample_real(&phase, grid.side, prior_side),
        };
        (input, prior)
    }

    fn corrections(&self, output: Tensor<5>, batch: &[&NetworkInput]) -> [Tensor<4>; 2] {
        let [count, side, ..] = output.dims();
        let device = &output.device();
        let downsampling = self.downsampling(batch[0].grid.side, side);
        let doubled = 2 * side;
        let [contrast, phase] = [0, 1].map(|part| {
            let corners = output.clone().narrow(4, 8 * part, 8).reshape([count * side, side, side, 2, 2, 2]);
            let detail = corners.permute([0, 3, 1, 4, 2, 5]).reshape([count, doubled, doubled, doubled]);
            detail * batch_scalar(batch, part, device)
        });
        let coarse_nodes = |fields: Tensor<4>| fields.slice(s![.., ..;2, ..;2, ..;2]);
        // The prior takes δ from V, so it is V that is downsampled.
        let captured_by_prior = match self.0 {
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
        let contrast = contrast - captured_by_prior;
        [contrast.clone() - mean(contrast), phase]
    }
}
