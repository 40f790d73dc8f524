//! A snapshot moved in time by linear theory.

use rayon::prelude::*;

use super::envelope::wave;
use super::phase::unwrapped;
use super::{contrast, normalise};
use crate::cosmology::{Cosmology, LinearGrowth};
use crate::field::{Fft3, Modes, Snapshot};

/// The modes of δ and of θ.
pub struct Linear {
    pub contrast: Modes<f32>,
    pub phase: Modes<f32>,
}

impl Linear {
    pub fn evolve(start: &Snapshot<f32>, a: f64, cosmology: &Cosmology) -> Self {
        let grid = start.grid;
        let mut fft = Fft3::new(start.grid.n);
        let first = [contrast(&start.psi).0, unwrapped(start, cosmology)].map(|field| fft.forward_real(&field));

        let growth = LinearGrowth::new(start.a, a, cosmology);
        let transfer = |square: usize| growth.transfer(square as f64 * grid.fundamental().powi(2));
        let transfers: Vec<_> = (0..=3 * (grid.n / 2).pow(2)).into_par_iter().map(transfer).collect();
        let [contrast, phase] = [0, 1].map(|to| {
            let [from_contrast, from_phase] =
                [0, 1].map(|from| first[from].clone().scaled(|mode| transfers[Modes::<f32>::square(mode)][from][to]));
            from_contrast.plus(&from_phase)
        });
        Self { contrast, phase }
    }

    /// The `linear` baseline, with unit mass.
    pub fn snapshot(start: &Snapshot<f32>, a: f64, cosmology: &Cosmology) -> Snapshot<f32> {
        let Self { contrast, phase } = Self::evolve(start, a, cosmology);
        let grid = start.grid;
        let mut fft = Fft3::new(grid.n);
        let potential = fft.inverse_real(contrast.clone().inverse_laplacian(grid, cosmology.poisson()));
        let mut psi = wave(&fft.inverse_real(contrast), &fft.inverse_real(phase));
        normalise(&mut psi, grid);
        Snapshot { grid, a, psi, potential }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::{Gravity, Truth};
    use crate::field::testing::noise;
    use crate::field::{Grid, Nyquist, resample};
    use crate::solver::{Simulation, Solver};

    #[test]
    fn small_ripples_follow_the_solver_on_both_sides_of_the_jeans_scale() {
        let grid = Grid::new(16, 0.5);
        let cosmology = Cosmology::default();
        let ripples = resample(&noise::<f32>(512, 3), 8, 16, Nyquist::Drop);
        let mut psi: Vec<_> = ripples.iter().map(|z| 1.0 + 2e-4 * z).collect();
        normalise(&mut psi, grid);
        let potential = Gravity::with_potential(&psi, grid, &cosmology).1;
        let start = Snapshot { grid, a: 0.01, psi, potential };
        let mut solver = Solver::new(start.psi.clone(), start.a, cosmology, &Simulation::new(0.5, 16, Vec::new()));
        while solver.state().a < 0.04 {
            solver.step_towards(0.04);
        }
        let truth = solver.snapshot().0;
        let error = |psi: &[_]| Truth::new(&truth, &cosmology).score(psi).density_error;
        assert!(error(&Linear::snapshot(&start, 0.04, &cosmology).psi) < 0.01 && error(&start.psi) > 0.5);
    }
}
