//! Super-resolution: the `prior` baseline, and the modes that it lacks.
//!
//! The prior's error rings across the whole box, which convolutions cannot follow. So the network
//! gives only a local estimate g of the fine detail, and the correction is g less what the prior
//! would make of g's own coarse samples. That also keeps the answer true to the input.

use burn::prelude::*;
use itertools::izip;

use super::{Guess, Problem, interleave, number, rms};
use crate::analysis::envelope::{fine_contrast, implied_contrast, point_samples};
use crate::analysis::phase::unwrapped;
use crate::field::{Coarsening, Complex, Downsample, Fft3, Modes, resample_real};
use crate::learn::network::{Input, Question};
use crate::learn::ops::{Filter, mean};

pub struct SuperResolution(pub Downsample);

impl SuperResolution {
    fn coarsening(&self, fine: usize, coarse: usize) -> Coarsening {
        Coarsening { method: self.0, fine, coarse }
    }
}

impl Problem for SuperResolution {
    /// Out: two fields at the eight nodes of the doubled grid that each coarse node has.
    fn widths(&self) -> [usize; 2] {
        [13, 16]
    }

    /// The numbers are the units of the two corrections.
    fn prepare(&self, Question { source, a, grid: fine, cosmology }: Question, n: usize) -> (Input, Guess) {
        let grid = source.grid;
        let mut fft = Fft3::new(source.grid.n);
        let samples = point_samples(source, self.coarsening(fine.n, grid.n), cosmology);
        let implied = implied_contrast(&samples.potential, grid, cosmology);
        let density: Vec<_> = samples.psi.iter().map(Complex::norm_sqr).collect();
        // ∇²V weights each alias less than the sampled density does, so their gap reveals the aliases.
        let gap: Vec<_> =
            izip!(&density, fft.inverse_real(implied)).map(|(density, delta)| density - 1.0 - delta).collect();
        let phase = unwrapped(&samples, cosmology);
        let beta = cosmology.carrier(a) as f32;
        let envelope_phase: Vec<_> = izip!(&phase, &samples.potential).map(|(phase, v)| phase + beta * v).collect();
        let log_density: Vec<_> = density.iter().map(|density| density.max(1e-3).ln()).collect();
        // A high difference along each axis: it keeps what lies near Nyquist, and is local.
        let half = grid.n as i64 / 2;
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
        let stiffness = (cosmology.expansion_rate(a) / (cosmology.lambda() * grid.nyquist().powi(2))) as f32;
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
        let input = Input {
            grid: fine,
            a,
            cosmology: *cosmology,
            channels,
            side: grid.n,
            numbers: units.into(),
            base: Vec::new(),
        };
        (input, Guess { contrast: fine_contrast(&samples, n, cosmology), phase: resample_real(&phase, grid.n, n) })
    }

    fn corrections(&self, output: Tensor<5>, batch: &[&Input]) -> [Tensor<4>; 2] {
        let [count, side, ..] = output.dims();
        let device = &output.device();
        let how = self.coarsening(batch[0].grid.n, side);
        let doubled = 2 * side;
        let [contrast, phase] = [0, 1].map(|part| {
            let corners = output.clone().narrow(4, 8 * part, 8).reshape([count * side, side, side, 2, 2, 2]);
            let detail = corners.permute([0, 3, 1, 4, 2, 5]).reshape([count, doubled, doubled, doubled]);
            detail * number(batch, part, device)
        });
        let coarse_nodes = |fields: Tensor<4>| fields.slice(s![.., ..;2, ..;2, ..;2]);
        // The prior takes δ from V, so it is V that is downsampled.
        let seen = match self.0 {
            Downsample::Spectral => Filter::to(doubled).apply(Filter::to(side).apply(contrast.clone())),
            Downsample::Sample | Downsample::Mean => {
                let window = |k: i64| if k == -(side as i64) { how.window(k).re.into() } else { how.window(k) };
                let potential =
                    coarse_nodes(Filter::to(doubled).laplacian(-1, 1.0).gain(window).apply(contrast.clone()));
                Filter::to(doubled).laplacian(1, 1.0).gain(|k| how.window(k).inv()).apply(potential)
            }
        };
        // Only point samples give the prior's phase exactly.
        let phase = match self.0 {
            Downsample::Sample => phase.clone() - Filter::to(doubled).apply(coarse_nodes(phase)),
            Downsample::Mean | Downsample::Spectral => phase,
        };
        let contrast = contrast - seen;
        [contrast.clone() - mean(contrast), phase]
    }
}
