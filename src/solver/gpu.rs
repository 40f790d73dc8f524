//! The stepper on a GPU. ψ and V stay there, and only a few sums come back in each step.

use super::stepper::{Potential, Sighting, Stepping};
use crate::cosmology::Cosmology;
use crate::field::gpu::{Field, Gain, Load, Work, X, Y, Z};
use crate::field::{Complex, Grid, Real};

pub struct GpuStepper {
    grid: Grid,
    cosmology: Cosmology,
    /// In real space, except between a drift and what follows it; then it is so only along x.
    psi: Field,
    /// V, as the real part.
    potential: Field,
    seen: Potential,
}

impl GpuStepper {
    pub fn new<T: Real>(device: &cubecl::Device, psi: &[Complex<T>], grid: Grid, cosmology: Cosmology) -> Self {
        let psi = Field::upload(&device.client(), psi, grid.n);
        let mut stepper = Self { grid, cosmology, potential: psi.beside(grid.n), psi, seen: Potential::default() };
        stepper.solve_poisson();
        stepper
    }

    fn solve_poisson(&mut self) {
        let cells = self.grid.cells() as f64;
        let scale = self.cosmology.poisson() / self.grid.fundamental().powi(2) / cells;
        let contrast = self.potential.sweep(Z, Work::FORWARD.loading(Load::Contrast, &self.psi));
        self.potential.sweep(Y, Work::FORWARD);
        let solved = self.potential.sweep(X, Work::filter(Gain { scale, power: -1, along: &|_| Complex::ONE }));
        self.potential.sweep(Y, Work::INVERSE);
        self.potential.sweep(Z, Work::INVERSE);
        self.seen = Potential { binding: 0.5 * solved.read().sums[0] / cells, max_density: 1.0 + contrast.read().max };
    }

    fn kick(&self, kick: f64, then: Work<'static>) -> Work<'_> {
        Work { kick: -kick / self.cosmology.lambda(), ..then }.loading(Load::Kicked, &self.potential)
    }
}

impl<T: Real> Stepping<T> for GpuStepper {
    fn kick_and_drift(&mut self, kick: f64, dtau: f64, scale: f64) -> Sighting {
        let phase = 0.5 * dtau * self.cosmology.lambda() * self.grid.fundamental().powi(2);
        let along = |k: i64| Complex::cis(-phase * (k * k) as f64);
        let kicked = self.psi.sweep(Z, self.kick(kick, Work::FORWARD));
        self.psi.sweep(Y, Work::FORWARD);
        let drift = Gain { scale: scale / self.grid.cells() as f64, power: 0, along: &along };
        let drifted = self.psi.sweep(X, Work::filter(drift)).read();
        let [varying_mass, edge_mass, _] = drifted.sums;
        Sighting { max_potential: kicked.read().max, varying_mass, edge_mass, mass: varying_mass + drifted.max }
    }

    fn settle(&mut self) {
        self.psi.sweep(Y, Work::INVERSE);
        self.psi.sweep(Z, Work::INVERSE);
        self.solve_poisson();
    }

    fn grow(&mut self, n: usize) {
        let gain = Some(Gain { scale: 1.0 / self.grid.n as f64, power: 0, along: &|_| Complex::ONE });
        self.psi.sweep(X, Work { gain, ..Work::FORWARD });
        let finer = self.psi.beside(n);
        finer.sweep(X, Work::INVERSE.loading(Load::Resized(self.grid.n, true), &self.psi));
        (self.grid, self.psi) = (self.grid.with_side(n), finer);
        self.potential = self.psi.beside(n);
        Stepping::<T>::settle(self);
    }

    fn field(&mut self, kick: f64) -> (Vec<Complex<T>>, f64) {
        let copy = self.psi.beside(self.grid.n);
        copy.sweep(Z, Work::NONE.loading(Load::Copied, &self.psi));
        let largest = copy.sweep(Z, self.kick(kick, Work::NONE)).read().max;
        (copy.download(), largest)
    }

    fn potential(&self) -> Potential {
        self.seen
    }
}
