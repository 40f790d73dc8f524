//! The stepper on a GPU. ψ and V stay there, and only a few sums come back in each step.

use std::sync::Arc;

use super::stepper::{PotentialDiagnostics, StepDiagnostics, Stepper};
use crate::cosmology::Clock;
use crate::field::gpu::{Gain, GpuField, LinePass, Load, X, Y, Z};
use crate::field::{Complex, FreeDrift, Grid, Real};

pub(crate) struct GpuStepper {
    grid: Grid,
    clock: Arc<dyn Clock>,
    /// ψ in real space. Between a drift and the call that follows it, y and z are still in Fourier space.
    psi: GpuField,
    /// The potential V, in the real parts.
    potential: GpuField,
    diagnostics: PotentialDiagnostics,
}

impl GpuStepper {
    pub(crate) fn new<T: Real>(device: &cubecl::Device, psi: &[Complex<T>], grid: Grid, clock: Arc<dyn Clock>) -> Self {
        let psi = GpuField::upload(&device.client(), psi, grid.side);
        let mut stepper = Self {
            grid,
            clock,
            potential: psi.empty_with_side(grid.side),
            psi,
            diagnostics: PotentialDiagnostics::default(),
        };
        stepper.solve_poisson();
        stepper
    }

    fn solve_poisson(&mut self) {
        let cells = self.grid.cells() as f64;
        let scale = self.clock.poisson_coefficient() / self.grid.fundamental().powi(2) / cells;
        let contrast = self.potential.pass(Z, LinePass::FORWARD.loading(Load::Contrast, &self.psi));
        self.potential.pass(Y, LinePass::FORWARD);
        let solved = self.potential.pass(X, LinePass::filter(Gain { scale, power: -1, along: &|_| Complex::ONE }));
        self.potential.pass(Y, LinePass::INVERSE);
        self.potential.pass(Z, LinePass::INVERSE);
        self.diagnostics = PotentialDiagnostics {
            binding: 0.5 * solved.read().sums[0] / cells,
            max_density: 1.0 + contrast.read().max,
        };
    }

    /// Adds a kick by V to the load of `pass`.
    fn with_kick(&self, kick: f64, pass: LinePass<'static>) -> LinePass<'_> {
        LinePass { kick: -kick / self.clock.hbar_over_m(), ..pass }.loading(Load::Kicked, &self.potential)
    }
}

impl<T: Real> Stepper<T> for GpuStepper {
    fn kick_and_drift(&mut self, kick: f64, dtau: f64, scale: f64) -> StepDiagnostics {
        let free = FreeDrift::new(dtau, self.clock.hbar_over_m(), self.grid);
        let kicked = self.psi.pass(Z, self.with_kick(kick, LinePass::FORWARD));
        self.psi.pass(Y, LinePass::FORWARD);
        let drift = Gain { scale: scale / self.grid.cells() as f64, power: 0, along: &|k| free.factor(k) };
        let drifted = self.psi.pass(X, LinePass::filter(drift)).read();
        let [varying_mass, edge_mass, _] = drifted.sums;
        StepDiagnostics { max_potential: kicked.read().max, varying_mass, edge_mass, mass: varying_mass + drifted.max }
    }

    fn solve_potential(&mut self) {
        self.psi.pass(Y, LinePass::INVERSE);
        self.psi.pass(Z, LinePass::INVERSE);
        self.solve_poisson();
    }

    fn grow(&mut self, side: usize) {
        let gain = Some(Gain { scale: 1.0 / self.grid.side as f64, power: 0, along: &|_| Complex::ONE });
        self.psi.pass(X, LinePass { gain, ..LinePass::FORWARD });
        let finer = self.psi.empty_with_side(side);
        finer.pass(X, LinePass::INVERSE.loading(Load::Resized(self.grid.side, true), &self.psi));
        self.grid = self.grid.with_side(side);
        self.psi = finer;
        self.potential = self.psi.empty_with_side(side);
        Stepper::<T>::solve_potential(self);
    }

    fn copy_psi(&mut self, kick: f64) -> (Vec<Complex<T>>, f64) {
        let copy = self.psi.empty_with_side(self.grid.side);
        copy.pass(Z, LinePass::NONE.loading(Load::Copied, &self.psi));
        let largest = copy.pass(Z, self.with_kick(kick, LinePass::NONE)).read().max;
        (copy.download(), largest)
    }

    fn potential_diagnostics(&self) -> PotentialDiagnostics {
        self.diagnostics
    }
}
