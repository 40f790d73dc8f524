//! Between snapshots and the envelope network's channels.
//!
//! The network corrects the `poisson` prior's δ and phase on a grid twice as fine as its input: 16
//! channels, for two fields at the eight fine nodes of each coarse one. Fourier interpolation
//! takes the correction from there to the full grid.

use rayon::prelude::*;

use crate::analysis::envelope::{Prior, envelope, implied_contrast};
use crate::analysis::normalise;
use crate::augment::Symmetry;
use crate::cosmology::Cosmology;
use crate::field::{Complex, Fft3, Grid, Modes, Snapshot, resample_real, simd};

pub const INPUTS: usize = 8;
pub const OUTPUTS: usize = 16;

/// What the network sees of a coarse snapshot.
#[derive(Clone)]
pub struct Input {
    pub grid: Grid,
    /// `[INPUTS, x, y, z]`.
    pub channels: Vec<f32>,
    /// The units of the corrections to δ and to the phase.
    units: [f32; 2],
}

#[derive(Clone)]
pub struct Example {
    pub input: Input,
    /// `[OUTPUTS, x, y, z]`.
    pub target: Vec<f32>,
}

fn rms(field: &[f32]) -> f32 {
    (field.iter().map(|x| x * x).sum::<f32>() / field.len() as f32).sqrt().max(1e-12)
}

impl Input {
    pub fn new(coarse: &Snapshot<f32>, cosmology: &Cosmology) -> Self {
        let (grid, mut fft) = (coarse.grid, Fft3::new(coarse.grid.n));
        let implied = implied_contrast(&coarse.potential, grid, cosmology);
        let density: Vec<_> = coarse.psi.iter().map(Complex::norm_sqr).collect();
        // ∇²V weights each alias less than the sampled density does, so their gap reveals the aliases.
        let smooth = fft.inverse_real(implied.resized(grid.n, crate::field::Nyquist::Drop));
        let gap: Vec<_> = density.iter().zip(smooth).map(|(density, delta)| density - 1.0 - delta).collect();
        // The divergence of E's phase, from differences, which neither wrap nor see a global phase.
        let (envelope, mut inflow) = (envelope(coarse, cosmology), vec![0.0; grid.cells()]);
        for (cell, axis) in itertools::iproduct!(0..grid.cells(), 0..3) {
            let next = grid.neighbour(cell, axis);
            let turn = (envelope[next] * envelope[cell].conj()).arg();
            inflow[cell] -= turn;
            inflow[next] += turn;
        }
        let nyquist = (grid.n / 2) as f64;
        let sharpen = |modes: Modes<f32>| modes.scaled(|mode| mode.iter().map(|&k| (k as f64 / nyquist).powi(8)).sum());
        let inflow_modes = fft.forward_real(&inflow);
        let [sharp_density, sharp_inflow] = [implied, inflow_modes].map(|modes| fft.inverse_real(sharpen(modes)));

        let scale = rms(&gap);
        // Continuity turns a δ at the coarse Nyquist wavenumber into this much phase.
        let stiffness = cosmology.expansion_rate(coarse.a) / (cosmology.lambda() * grid.nyquist().powi(2));
        let mut channels = Vec::with_capacity(INPUTS * grid.cells());
        for field in [&gap, &sharp_density, &sharp_inflow, &inflow] {
            let unit = rms(field);
            channels.extend(field.iter().map(|x| x / unit));
        }
        channels.extend(density.iter().map(|density| density.max(1e-4).ln()));
        for level in [(scale / rms(&sharp_density)).ln(), 0.3 * (scale / 1e-3).ln(), stiffness.ln() as f32] {
            channels.extend(std::iter::repeat_n(level.clamp(-4.0, 4.0), grid.cells()));
        }
        Self { grid, channels, units: [scale, scale * stiffness.max(0.5) as f32] }
    }

    /// The node of the doubled grid that each value of an eight-channel field stands for.
    fn fine_cells(&self) -> impl Iterator<Item = usize> {
        let fine = self.grid.with_side(2 * self.grid.n);
        itertools::iproduct!(0..8, 0..self.grid.cells()).map(move |(corner, cell)| {
            let [x, y, z] = self.grid.node(cell);
            fine.cell([2 * x + corner / 4, 2 * y + corner / 2 % 2, 2 * z + corner % 2])
        })
    }

    /// ψ on a grid of side `n`, with unit mass, from the network's `output`.
    pub fn lift(&self, coarse: &Snapshot<f32>, output: &[f32], n: usize, cosmology: &Cosmology) -> Vec<Complex<f32>> {
        let [contrast, phase] = [0, 1].map(|field| {
            let mut correction = vec![0.0; output.len() / 2];
            for (cell, value) in self.fine_cells().zip(&output[field * output.len() / 2..]) {
                correction[cell] = value * self.units[field];
            }
            // The prior's mean δ is exact, and a global phase means nothing.
            let mean = correction.iter().sum::<f32>() / correction.len() as f32;
            correction.iter_mut().for_each(|value| *value -= mean);
            resample_real(&correction, 2 * self.grid.n, n)
        });
        let mut prior = Prior::new(coarse, n, cosmology);
        prior.contrast.par_iter_mut().zip(contrast).for_each(|(delta, correction)| *delta += correction);
        simd::rotate(&mut prior.phase, &phase, 1.0);
        let mut psi = prior.into_psi();
        normalise(&mut psi, self.grid.with_side(n));
        psi
    }
}

impl Example {
    /// Transforms first and downsamples after, with one transform for input and target.
    pub fn new(fine: &Snapshot<f32>, symmetry: &Symmetry, factor: usize, cosmology: &Cosmology) -> Self {
        let (coarse, truth) = (symmetry.sample(fine, factor), symmetry.sample(fine, factor / 2));
        let (input, prior) = (Input::new(&coarse, cosmology), Prior::new(&coarse, truth.grid.n, cosmology));
        let contrast = |cell: usize| (truth.psi[cell].norm_sqr() - 1.0 - prior.contrast[cell]) / input.units[0];
        let phase = |cell: usize| (truth.psi[cell] * prior.phase[cell].conj()).arg() / input.units[1];
        let target = input.fine_cells().map(contrast).chain(input.fine_cells().map(phase)).collect();
        Self { input, target }
    }
}
