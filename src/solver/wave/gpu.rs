//! The stepper on a GPU. ψ and V stay there, and only a few sums come back in each step, which has seven passes:
//!
//! 1. z: V̂ → V, kick ψ, drift it
//! 2. y: drift ψ
//! 3. x: drift ψ
//! 4. z: δ = |ψ|² − 1, transform δ
//! 5. y: transform δ
//! 6. x: transform, solve for V̂, transform back
//! 7. y: transform V̂ back

use std::sync::Arc;

use super::drift::{DitheredDrift, StepDiagnostics};
use super::stepper::{PotentialDiagnostics, Stepper};
use crate::cosmology::Clock;
use crate::field::ColumnTransform::{Forward, Increment, Inverse, RoundTrip};
use crate::field::gpu::{Gain, GpuField, Load, PendingTotals, X, Y, Z};
use crate::field::{Complex, FreeDrift, Grid, Nyquist, PassTotals, Real};

pub(crate) struct GpuStepper {
    grid: Grid,
    clock: Arc<dyn Clock>,
    /// ψ in real space.
    psi: GpuField,
    /// The number of drifts since the start of the run.
    drifts: u64,
    /// V, transformed along z.
    potential: GpuField,
    diagnostics: PotentialDiagnostics,
    /// Those of the V that was solved for along with the last drift, so that a step waits for the device only once.
    next_diagnostics: PotentialDiagnostics,
}

impl GpuStepper {
    pub(crate) fn new(psi: GpuField, drifts: u64, grid: Grid, clock: Arc<dyn Clock>) -> Self {
        let potential = psi.empty_real_modes();
        let diagnostics = PotentialDiagnostics::default();
        let mut stepper = Self { grid, clock, psi, drifts, potential, diagnostics, next_diagnostics: diagnostics };
        stepper.diagnostics = stepper.poisson_diagnostics(PendingTotals::read(stepper.queue_poisson()));
        stepper
    }

    fn queue_poisson(&self) -> [PendingTotals; 2] {
        let scale = self.clock.poisson_coefficient() / self.grid.fundamental().powi(2) / self.grid.cells() as f64;
        let contrast = self.potential.pass(Z, Load::Contrast(&self.psi), Some(Forward), Gain::One);
        self.potential.pass(Y, Load::InPlace, Some(Forward), Gain::One);
        let solved = self.potential.pass(X, Load::InPlace, Some(RoundTrip), Gain::Radial { scale, power: -1 });
        self.potential.pass(Y, Load::InPlace, Some(Inverse), Gain::One);
        [contrast, solved]
    }

    fn poisson_diagnostics(&self, [contrast, solved]: [PassTotals; 2]) -> PotentialDiagnostics {
        PotentialDiagnostics {
            binding: 0.5 * solved.sums[0] / self.grid.cells() as f64,
            max_density: 1.0 + contrast.max,
        }
    }

    fn kicked(&self, kick: f64, offset: f64) -> Load<'_> {
        Load::Kicked { potential: &self.potential, strength: -kick / self.clock.hbar_over_m(), offset }
    }
}

impl<T: Real> Stepper<T> for GpuStepper {
    fn kick_and_drift(&mut self, kick: f64, dtau: f64, scale: f64) -> StepDiagnostics {
        let side = self.grid.side as f64;
        let drift = DitheredDrift::new(FreeDrift::new(dtau, self.clock.hbar_over_m(), self.grid), scale, self.drifts);
        self.drifts += 1;
        let first_axes = Gain::Along(&|k| drift.change_along_first_axes(k) / side);
        let last_axis = Gain::Along(&|k| drift.change_along_last_axis(k) / side);
        let z = self.psi.pass(Z, self.kicked(kick, drift.dither), Some(Increment), first_axes);
        let y = self.psi.pass(Y, Load::InPlace, Some(Increment), first_axes);
        let x = self.psi.pass(X, Load::InPlace, Some(Increment), last_axis);
        let [contrast, solved] = self.queue_poisson();
        let [z, y, x, contrast, solved] = PendingTotals::read([z, y, x, contrast, solved]);
        self.next_diagnostics = self.poisson_diagnostics([contrast, solved]);
        let as_mass = |totals: PassTotals| PassTotals { sums: totals.sums.map(|sum| sum / side.powi(4)), ..totals };
        drift.diagnostics(as_mass(z.merge(&y)), as_mass(x))
    }

    fn solve_potential(&mut self) {
        self.diagnostics = self.next_diagnostics;
    }

    fn grow(&mut self, side: usize) {
        let finer = self.psi.empty_with_side(side);
        finer.fill_filtered(&self.psi, Nyquist::Keep, &|_| Complex::ONE, Gain::One);
        *self = Self::new(finer, self.drifts, self.grid.with_side(side), self.clock.clone());
    }

    fn copy_psi(&mut self, kick: f64) -> (Vec<Complex<T>>, f64) {
        let copy = self.psi.empty_with_side(self.grid.side);
        copy.pass(Z, Load::Copied(&self.psi), None, Gain::One);
        let [kicked] = PendingTotals::read([copy.pass(Z, self.kicked(kick, 0.0), None, Gain::One)]);
        (copy.download(), kicked.max)
    }

    fn potential_diagnostics(&self) -> PotentialDiagnostics {
        self.diagnostics
    }
}
