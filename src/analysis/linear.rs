//! Moves a snapshot in time by linear theory.

use rayon::prelude::*;

use super::density::{contrast, normalise};
use super::phase::{polar_wave, unwrapped_phase};
use crate::cosmology::{Clock, Cosmology, LinearGrowth};
use crate::field::{Fft3, Grid, Modes, Real, Snapshot};

/// The modes of the phase θ that goes with this δ in the growing mode.
pub(crate) fn linear_phase<T: Real>(contrast: Modes<T>, grid: Grid, cosmology: &Cosmology, a: f64) -> Modes<T> {
    let phase = cosmology.growing_phase(a);
    let fundamental_squared = grid.fundamental().powi(2);
    contrast.scaled(|mode| phase(Modes::<T>::square(mode) as f64 * fundamental_squared))
}

/// The modes of δ and of the phase θ.
pub(crate) struct LinearModes {
    pub contrast: Modes<f32>,
    pub phase: Modes<f32>,
}

impl LinearModes {
    /// Evolves the δ and θ of `start` to the scale factor `a`.
    pub(crate) fn evolve(start: &Snapshot, a: f64, cosmology: &Cosmology) -> Self {
        let grid = start.grid;
        let mut fft = Fft3::new(start.grid.side);
        let start_modes =
            [contrast(start.psi()).0, unwrapped_phase(start, cosmology)].map(|field| fft.forward_real(&field));

        let growth = LinearGrowth::new(start.time, a, cosmology);
        let transfer = |square: usize| growth.transfer(square as f64 * grid.fundamental().powi(2));
        let transfers: Vec<_> = (0..=3 * (grid.side / 2).pow(2)).into_par_iter().map(transfer).collect();
        let [contrast, phase] = [0, 1].map(|to| {
            let [from_contrast, from_phase] = [0, 1]
                .map(|from| start_modes[from].clone().scaled(|mode| transfers[Modes::<f32>::square(mode)][from][to]));
            from_contrast.plus(&from_phase)
        });
        Self { contrast, phase }
    }

    /// The `linear` baseline: `start` evolved to `a`, and rescaled to unit mass.
    pub(crate) fn snapshot(start: &Snapshot, a: f64, cosmology: &Cosmology) -> Snapshot {
        let Self { contrast, phase } = Self::evolve(start, a, cosmology);
        let grid = start.grid;
        let mut fft = Fft3::new(grid.side);
        let potential = fft.inverse_real(contrast.clone().inverse_laplacian(grid, cosmology.poisson_coefficient()));
        let mut psi = polar_wave(&fft.inverse_real(contrast), &fft.inverse_real(phase));
        normalise(&mut psi, grid);
        Snapshot::wave(grid, a, psi, potential)
    }
}
