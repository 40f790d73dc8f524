//! The phase of ψ as a smooth real field.
//!
//! Bulk flows wind the phase by several turns between coarse nodes, but they follow from the density.
//! What is left once they are taken out changes by less than π from node to node, and so unwraps.

use itertools::{iproduct, izip};

use crate::cosmology::Cosmology;
use crate::field::{Complex, Fft3, Snapshot, widen};

/// The phase that the density implies: −βV in linear theory, and beyond it the inflow
/// (3/2)(ρ^⅔ − 1) of spherical collapse (Bernardeau 1992) in place of δ.
pub fn expected(density: &[f32], snapshot: &Snapshot<f32>, cosmology: &Cosmology) -> Vec<f32> {
    let (beta, mut fft) = (cosmology.carrier(snapshot.a), Fft3::new(snapshot.grid.n));
    let excess: Vec<_> =
        density.iter().map(|&density| 1.5 * (density.cbrt().powi(2) - 1.0) - (density - 1.0)).collect();
    let modes = fft.forward_real(&excess).inverse_laplacian(snapshot.grid, -beta * cosmology.poisson());
    izip!(fft.inverse_real(modes), &snapshot.potential).map(|(phase, v)| phase - beta as f32 * v).collect()
}

/// arg ψ of point samples, with whole turns added to make it smooth.
pub fn unwrapped(snapshot: &Snapshot<f32>, cosmology: &Cosmology) -> Vec<f32> {
    let (grid, mut fft) = (snapshot.grid, Fft3::new(snapshot.grid.n));
    let mut phase = expected(&snapshot.psi.iter().map(Complex::norm_sqr).collect::<Vec<_>>(), snapshot, cosmology);
    let rest =
        |phase: &[f32]| izip!(&snapshot.psi, phase).map(|(z, &phase)| z * Complex::cis(-phase)).collect::<Vec<_>>();
    // The field whose differences best fit the wrapped ones (Ghiglia & Romero 1994).
    let (turns, mut divergence) = (rest(&phase), vec![0.0; grid.cells()]);
    for (cell, axis) in iproduct!(0..grid.cells(), 0..3) {
        let next = grid.neighbour(cell, axis);
        let turn = (turns[next] * turns[cell].conj()).arg();
        divergence[cell] += turn;
        divergence[next] -= turn;
    }
    let second: Vec<_> =
        (0..=grid.n / 2).map(|k| 2.0 * (std::f64::consts::TAU * k as f64 / grid.n as f64).cos() - 2.0).collect();
    let fitted = fft.forward_real(&divergence).scaled(|mode| match mode {
        [0, 0, 0] => 0.0,
        _ => mode.iter().map(|k| second[k.unsigned_abs() as usize]).sum::<f64>().recip(),
    });
    izip!(&mut phase, fft.inverse_real(fitted)).for_each(|(phase, fitted)| *phase += fitted);
    // The fit lacks the global phase, and is inexact around vortices.
    let turns = rest(&phase);
    let global = turns.iter().map(|&z| widen(z)).sum::<Complex<f64>>().arg() as f32;
    let back = Complex::cis(-global);
    izip!(phase, turns).map(|(phase, z)| phase + global + (z * back).arg()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::field::Grid;

    #[test]
    fn a_phase_of_many_turns_comes_back_whole() {
        let (grid, cosmology) = (Grid::new(16, 1.0), Cosmology::default());
        let wave = |axis: usize| {
            (0..grid.cells()).map(move |cell| (0.125 * std::f32::consts::PI * grid.node(cell)[axis] as f32).sin())
        };
        let potential: Vec<_> = wave(0).map(|wave| 30.0 * wave / cosmology.carrier(0.1) as f32).collect();
        let phase: Vec<_> = izip!(wave(0), wave(2)).map(|(bulk, rest)| 2.0 - 30.0 * bulk + 6.0 * rest).collect();
        let psi = phase.iter().map(|&phase| Complex::cis(phase)).collect();
        let found = unwrapped(&Snapshot { grid, a: 0.1, psi, potential }, &cosmology);
        assert!(izip!(found, phase).all(|(found, phase)| (found - phase).abs() < 1e-4));
    }
}
