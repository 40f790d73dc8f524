//! Kicks, drifts and Poisson solves on one grid, in four passes over memory.
//!
//! 1. planes: V̂ → V, kick ψ, drift it along y and z
//! 2. columns: drift ψ along x
//! 3. planes: δ = |ψ|² − 1, transform δ
//! 4. columns: transform, solve for V̂, transform back
//!
//! So V and δ never exist beyond one plane in cache. The first pass leaves y and z swapped. The equations treat those
//! axes alike, so they are swapped back only for a copy of ψ.

use std::sync::Arc;

use rayon::prelude::*;

use super::drift::{DitheredDrift, StepDiagnostics};
use super::kernels::DriftKernel;
use crate::cosmology::Clock;
use crate::field::{ColumnTransform, Complex, Fft3, FreeDrift, Grid, Modes, Nyquist, PassTotals, Real, simd};
use crate::solver::poisson::PoissonKernel;

pub(crate) struct CpuStepper<T> {
    grid: Grid,
    clock: Arc<dyn Clock>,
    fft: Fft3<T>,
    drift: DriftKernel<T>,
    poisson: PoissonKernel<T>,
    /// ψ in real space.
    psi: Modes<T>,
    /// The number of drifts since the start of the run. After an odd number, y and z are swapped.
    drifts: u64,
    /// V, transformed along y and z.
    potential: Modes<T>,
    diagnostics: PotentialDiagnostics,
}

/// The operations that the solver needs from a device, which holds ψ and V. In the equations, λ = ħ/m.
pub(crate) trait Stepper<T>: Send {
    /// ψ ← ψ·exp(−i·kick·V/λ), then ψ̂ ← scale·ψ̂·exp(−i·dtau·λk²/2). [`Self::solve_potential`] or [`Self::grow`]
    /// must follow.
    fn kick_and_drift(&mut self, kick: f64, dtau: f64, scale: f64) -> StepDiagnostics;

    /// Solves Poisson's equation for the V of the current ψ.
    fn solve_potential(&mut self);

    /// Moves ψ to a finer grid by Fourier interpolation, and solves for V there.
    fn grow(&mut self, side: usize);

    /// Returns a copy of ψ with a further `kick` applied, and the largest |V|.
    fn copy_psi(&mut self, kick: f64) -> (Vec<Complex<T>>, f64);

    fn potential_diagnostics(&self) -> PotentialDiagnostics;
}

/// What the last solve for V measured.
#[derive(Clone, Copy, Default)]
pub(crate) struct PotentialDiagnostics {
    /// The potential energy W = ⟨V|ψ|²⟩/2.
    pub binding: f64,
    pub max_density: f64,
}

impl<T: Real> CpuStepper<T> {
    fn with_psi(psi: Modes<T>, drifts: u64, grid: Grid, clock: Arc<dyn Clock>) -> Self {
        let mut poisson = PoissonKernel::new(grid.side, clock.poisson_coefficient() / grid.fundamental().powi(2));
        if let range @ Some(_) = clock.gravity_range() {
            poisson = poisson.filtered(grid, |_| 1.0, range);
        }
        Self {
            grid,
            fft: Fft3::new(grid.side),
            drift: DriftKernel::new(grid.side),
            poisson,
            psi,
            drifts,
            potential: Modes::real(grid.side),
            clock,
            diagnostics: PotentialDiagnostics::default(),
        }
    }

    pub(crate) fn from_modes(psi: Modes<T>, box_size: f64, clock: Arc<dyn Clock>) -> Self {
        let grid = Grid::new(psi.side(), box_size);
        let mut stepper = Self::with_psi(psi, 0, grid, clock);
        stepper.fft.inverse_in_place(&mut stepper.psi);
        stepper.solve_potential();
        stepper
    }

    /// Rebuilds, bit for bit, the stepper that [`Stepper::copy_psi`] was called on after this number of `drifts`.
    pub(crate) fn from_field(psi: &[Complex<T>], drifts: u64, grid: Grid, clock: Arc<dyn Clock>) -> Self {
        let mut stepper = Self::with_psi(Modes::complex(grid.side), drifts, grid, clock);
        let planes = stepper.psi.planes_mut().zip(psi.par_chunks_exact(grid.side * grid.side));
        stepper.fft.planes(planes, |fft, _, (plane, saved)| {
            plane.copy_from_slice(saved);
            if drifts % 2 == 1 {
                fft.transpose(plane);
            }
        });
        stepper.solve_potential();
        stepper
    }
}

impl<T: Real> Stepper<T> for CpuStepper<T> {
    fn kick_and_drift(&mut self, kick: f64, dtau: f64, scale: f64) -> StepDiagnostics {
        let hbar_over_m = self.clock.hbar_over_m();
        let drift = DitheredDrift::new(FreeDrift::new(dtau, hbar_over_m, self.grid), scale, self.drifts);
        self.drift.set(|k| drift.change_along_first_axes(k));
        let planes = self.psi.planes_mut().zip(self.potential.planes());
        let along_yz = self.fft.planes(planes, |fft, real, (psi, potential)| {
            fft.inverse_real(potential, real);
            let max = simd::rotate_with_offset(psi, real, -kick / hbar_over_m, drift.dither);
            PassTotals { max, ..fft.add_filtered(psi, |lines| self.drift.apply(lines)) }
        });
        self.drifts += 1;
        self.drift.set(|k| drift.change_along_last_axis(k));
        let along_x = self.fft.columns(&mut self.psi, ColumnTransform::Increment, |_, lines| self.drift.apply(lines));
        drift.diagnostics(along_yz, along_x)
    }

    fn solve_potential(&mut self) {
        let planes = self.psi.planes().zip(self.potential.planes_mut());
        let contrast = self.fft.planes(planes, |fft, real, (psi, potential)| {
            let largest = simd::contrast(psi, real);
            fft.forward_real(real, potential);
            PassTotals::of_max(largest)
        });
        let solved = self
            .fft
            .columns(&mut self.potential, ColumnTransform::RoundTrip, |first, lines| self.poisson.apply(first, lines));
        self.diagnostics = PotentialDiagnostics { binding: solved.sums[0], max_density: 1.0 + contrast.max };
    }

    fn grow(&mut self, side: usize) {
        self.potential = Modes::real(0);
        self.fft.forward_in_place(&mut self.psi);
        let finer = std::mem::replace(&mut self.psi, Modes::complex(0)).resized(side, Nyquist::Keep);
        *self = Self { drifts: self.drifts, ..Self::from_modes(finer, self.grid.box_size, self.clock.clone()) };
    }

    fn copy_psi(&mut self, kick: f64) -> (Vec<Complex<T>>, f64) {
        let mut field = bytemuck::zeroed_vec(self.grid.cells());
        let strength = -kick / self.clock.hbar_over_m();
        let planes =
            field.par_chunks_exact_mut(self.grid.side.pow(2)).zip(self.psi.planes().zip(self.potential.planes()));
        let kicked = self.fft.planes(planes, |fft, real, (field, (psi, potential))| {
            fft.inverse_real(potential, real);
            field.copy_from_slice(psi);
            let largest = simd::rotate_phase(field, real, strength);
            if self.drifts % 2 == 1 {
                fft.transpose(field);
            }
            PassTotals::of_max(largest)
        });
        (field, kicked.max)
    }

    fn potential_diagnostics(&self) -> PotentialDiagnostics {
        self.diagnostics
    }
}
