//! Unwraps the phase of ψ into a smooth real field.
//!
//! Bulk flows wind the phase by several turns between coarse nodes, but they follow from the density. Once they are
//! subtracted, the residual changes by less than π from node to node, and so it can be unwrapped.

use std::f32::consts::TAU;

use itertools::izip;
use rayon::prelude::*;

use super::density::wave_snapshot;
use super::mode_profile::ModeProfile;
use crate::cosmology::{Clock, Cosmology};
use crate::field::{Complex, Fft3, Grid, Snapshot, simd};

/// Below this edge mass, ψ turns by less than π from node to node, and unwraps with no guess.
const MAX_RESOLVED_EDGE_MASS: f64 = 1e-4;

/// The phase that the density implies. In linear theory it is −βV. Beyond that, δ is replaced by the inflow (3/2)(ρ^⅔ −
/// 1) of spherical collapse (Bernardeau 1992).
pub(crate) fn phase_from_density(density: &[f32], snapshot: &Snapshot, cosmology: &Cosmology) -> Vec<f32> {
    let beta = cosmology.phase_per_potential(snapshot.time);
    let mut fft = Fft3::new(snapshot.grid.side);
    let excess: Vec<_> =
        density.iter().map(|&density| 1.5 * (density.cbrt().powi(2) - 1.0) - (density - 1.0)).collect();
    let modes = fft.forward_real(&excess).inverse_laplacian(snapshot.grid, -beta * cosmology.poisson_coefficient());
    izip!(fft.inverse_real(modes), snapshot.potential()).map(|(phase, v)| phase - beta as f32 * v).collect()
}

/// Returns arg ψ of a point-sampled field, with whole turns added to make it smooth.
pub(crate) fn unwrapped_phase(snapshot: &Snapshot, cosmology: &Cosmology) -> Vec<f32> {
    let density: Vec<_> = snapshot.psi().iter().map(Complex::norm_sqr).collect();
    let angles: Vec<_> = snapshot.psi().iter().map(|z| z.arg()).collect();
    let phase = fit_phase(&angles, phase_from_density(&density, snapshot, cosmology), snapshot.grid);
    // The fit lacks the global phase, and is inexact around vortices, so what remains is added back.
    let residuals: Vec<_> = izip!(angles, &phase).map(|(angle, phase)| angle - phase).collect();
    let mean =
        residuals.iter().map(|residual| f64::from(wrap(residual - residuals[0]))).sum::<f64>() / residuals.len() as f64;
    let global = wrap(residuals[0] + mean as f32);
    izip!(phase, residuals).map(|(phase, residual)| phase + global + wrap(residual - global)).collect()
}

/// A smooth phase that leaves ψ a smooth envelope, if its flow is one stream. The nodes need not resolve ψ, as long as
/// the flow is then near to that of the growing mode.
pub(crate) fn smooth_phase(psi: Vec<Complex<f32>>, grid: Grid, a: f64, cosmology: &Cosmology) -> Vec<f32> {
    let angles: Vec<_> = psi.par_iter().map(|z| z.arg()).collect();
    let guess = if ModeProfile::of(&Fft3::new(grid.side).forward(&psi)).edge_mass(grid.side) < MAX_RESOLVED_EDGE_MASS {
        vec![0.0; grid.cells()]
    } else {
        let density: Vec<_> = psi.iter().map(Complex::norm_sqr).collect();
        phase_from_density(&density, &wave_snapshot(psi, grid, a, cosmology), cosmology)
    };
    fit_phase(&angles, guess, grid)
}

/// Corrects a guess of the `phase` by the field whose differences best fit the wrapped differences of what the guess
/// leaves of `angles` (Ghiglia & Romero 1994).
fn fit_phase(angles: &[f32], mut phase: Vec<f32>, grid: Grid) -> Vec<f32> {
    let mut fft = Fft3::new(grid.side);
    let residuals: Vec<_> = izip!(angles, &phase).map(|(angle, phase)| angle - phase).collect();
    let mut divergence = vec![0.0; grid.cells()];
    for stride in [1, grid.side, grid.side * grid.side] {
        for (residuals, divergence) in
            izip!(residuals.chunks(stride * grid.side), divergence.chunks_mut(stride * grid.side))
        {
            for (cell, next) in (stride..residuals.len()).chain(0..stride).enumerate() {
                let difference = wrap(residuals[next] - residuals[cell]);
                divergence[cell] += difference;
                divergence[next] -= difference;
            }
        }
    }
    let second_difference: Vec<_> =
        (0..=grid.side / 2).map(|k| 2.0 * (std::f64::consts::TAU * k as f64 / grid.side as f64).cos() - 2.0).collect();
    let fitted = fft.forward_real(&divergence).scaled(|mode| match mode {
        [0, 0, 0] => 0.0,
        _ => mode.iter().map(|k| second_difference[k.unsigned_abs() as usize]).sum::<f64>().recip(),
    });
    izip!(&mut phase, fft.inverse_real(fitted)).for_each(|(phase, fitted)| *phase += fitted);
    phase
}

/// ψ = √(1 + δ)·exp(iθ).
pub(crate) fn polar_wave(contrast: &[f32], phase: &[f32]) -> Vec<Complex<f32>> {
    let mut psi: Vec<Complex<f32>> =
        contrast.par_iter().with_min_len(1 << 14).map(|&delta| amplitude(delta).into()).collect();
    simd::rotate_phase(&mut psi, phase, 1.0);
    psi
}

/// |ψ| for a contrast that may have been estimated below −1.
pub(crate) fn amplitude(contrast: f32) -> f32 {
    (1.0 + contrast).max(0.0).sqrt()
}

/// Wraps an angle into ±π.
fn wrap(angle: f32) -> f32 {
    angle - TAU * (angle / TAU + 0.5f32.copysign(angle)) as i32 as f32
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_phase_of_many_turns_comes_back_whole() {
        let grid = Grid::new(16, 1.0);
        let cosmology = Cosmology::default();
        let wave = |axis: usize| {
            (0..grid.cells()).map(move |cell| (0.125 * std::f32::consts::PI * grid.node(cell)[axis] as f32).sin())
        };
        let potential: Vec<_> = wave(0).map(|wave| 30.0 * wave / cosmology.phase_per_potential(0.1) as f32).collect();
        let phase: Vec<_> =
            izip!(wave(0), wave(2)).map(|(bulk, residual)| 2.0 - 30.0 * bulk + 6.0 * residual).collect();
        let psi: Vec<_> = phase.iter().map(|&phase| Complex::cis(phase)).collect();
        let found = unwrapped_phase(&Snapshot::wave(grid, 0.1, psi, potential), &cosmology);
        assert!(izip!(found, phase).all(|(found, phase)| (found - phase).abs() < 1e-4));
    }
}
