//! Kicks, drifts and Poisson solves on one grid, in four passes over memory.
//!
//! 1. planes: V̂ → V, kick ψ, transform ψ
//! 2. columns: transform, drift, transform back
//! 3. planes: transform ψ back, δ = |ψ|² − 1, transform δ
//! 4. columns: transform, solve for V̂, transform back
//!
//! So V and δ never exist beyond one plane in cache.

use rayon::prelude::*;

use super::kernels::{Drift, Green};
use crate::cosmology::Cosmology;
use crate::field::{Complex, Direction, Fft3, Grid, Modes, Nyquist, Real, Sweep, Tally, simd};

pub struct Stepper<T> {
    grid: Grid,
    cosmology: Cosmology,
    fft: Fft3<T>,
    drift: Drift<T>,
    green: Green<T>,
    /// In real space, except between a drift and what follows it.
    psi: Modes<T>,
    /// V, transformed along y and z.
    potential: Modes<T>,
    seen: Potential,
}

/// What the solver asks of a device.
pub trait Stepping<T>: Send {
    /// ψ ← ψ·exp(−i·kick·V/λ), then ψ̂ ← scale·ψ̂·exp(−i·dtau·λk²/2). [`Self::settle`] or [`Self::grow`]
    /// must follow.
    fn kick_and_drift(&mut self, kick: f64, dtau: f64, scale: f64) -> Sighting;

    /// Brings ψ back to real space and solves for its potential.
    fn settle(&mut self);

    /// Settles on a finer grid, by Fourier interpolation.
    fn grow(&mut self, n: usize);

    /// A copy of ψ after a further `kick`, and the largest |V|.
    fn field(&mut self, kick: f64) -> (Vec<Complex<T>>, f64);

    fn potential(&self) -> Potential;
}

/// What the last solve for V saw.
#[derive(Clone, Copy, Default)]
pub struct Potential {
    /// W = ⟨V|ψ|²⟩/2.
    pub binding: f64,
    pub max_density: f64,
}

/// What a kick and a drift saw on their way.
pub struct Sighting {
    pub max_potential: f64,
    /// The mass in modes other than the constant one.
    pub varying_mass: f64,
    pub edge_mass: f64,
    pub mass: f64,
}

impl<T: Real> Stepper<T> {
    fn holding(psi: Modes<T>, grid: Grid, cosmology: Cosmology) -> Self {
        Self {
            grid,
            cosmology,
            fft: Fft3::new(grid.n),
            drift: Drift::new(grid.n),
            green: Green::new(grid.n, cosmology.poisson() / grid.fundamental().powi(2)),
            psi,
            potential: Modes::real(grid.n),
            seen: Potential::default(),
        }
    }

    pub fn from_modes(psi: Modes<T>, box_size: f64, cosmology: Cosmology) -> Self {
        let grid = Grid::new(psi.side(), box_size);
        let mut stepper = Self::holding(psi, grid, cosmology);
        stepper.fft.columns(&mut stepper.psi, Sweep::Inverse, |_, _| ());
        stepper.settle();
        stepper
    }

    /// The stepper that [`Stepping::field`] was taken from, bit for bit.
    pub fn from_field(psi: &[Complex<T>], grid: Grid, cosmology: Cosmology) -> Self {
        let mut stepper = Self::holding(Modes::complex(grid.n), grid, cosmology);
        let planes = stepper.psi.planes_mut().zip(psi.par_chunks_exact(grid.n * grid.n));
        planes.for_each(|(plane, saved)| plane.copy_from_slice(saved));
        stepper.solve_poisson(false);
        stepper
    }

    fn solve_poisson(&mut self, transform_psi: bool) {
        let planes = self.psi.planes_mut().zip(self.potential.planes_mut());
        let contrast = self.fft.planes(planes, |fft, real, (psi, potential)| {
            if transform_psi {
                fft.transform(psi, Direction::Inverse);
            }
            let largest = simd::contrast(psi, real);
            fft.forward_real(real, potential);
            Tally::of_max(largest)
        });
        let solved =
            self.fft.columns(&mut self.potential, Sweep::ThereAndBack, |first, lines| self.green.apply(first, lines));
        self.seen = Potential { binding: solved.sums[0], max_density: 1.0 + contrast.max };
    }
}

impl<T: Real> Stepping<T> for Stepper<T> {
    fn kick_and_drift(&mut self, kick: f64, dtau: f64, scale: f64) -> Sighting {
        let lambda = self.cosmology.lambda();
        let planes = self.psi.planes_mut().zip(self.potential.planes());
        let kicked = self.fft.planes(planes, |fft, real, (psi, potential)| {
            fft.inverse_real(potential, real);
            let largest = simd::rotate(psi, real, -kick / lambda);
            fft.transform(psi, Direction::Forward);
            Tally::of_max(largest)
        });
        self.drift.set(0.5 * dtau * lambda * self.grid.fundamental().powi(2), scale);
        let drifted =
            self.fft.columns(&mut self.psi, Sweep::ThereAndBack, |first, lines| self.drift.apply(first, lines));
        let [varying_mass, edge_mass, mean_mass] = drifted.sums;
        Sighting { max_potential: kicked.max, varying_mass, edge_mass, mass: varying_mass + mean_mass }
    }

    fn settle(&mut self) {
        self.solve_poisson(true);
    }

    fn grow(&mut self, n: usize) {
        self.potential = Modes::real(0);
        let scale = T::of(1.0 / self.grid.n as f64);
        self.fft.columns(&mut self.psi, Sweep::Forward, |_, lines| lines.iter_mut().for_each(|z| *z *= scale));
        let finer = std::mem::replace(&mut self.psi, Modes::complex(0)).resized(n, Nyquist::Keep);
        *self = Self::from_modes(finer, self.grid.box_size, self.cosmology);
    }

    fn field(&mut self, kick: f64) -> (Vec<Complex<T>>, f64) {
        let (mut field, strength) = (bytemuck::zeroed_vec(self.grid.cells()), -kick / self.cosmology.lambda());
        let planes = field.par_chunks_exact_mut(self.grid.n.pow(2)).zip(self.psi.planes().zip(self.potential.planes()));
        let kicked = self.fft.planes(planes, |fft, real, (field, (psi, potential))| {
            fft.inverse_real(potential, real);
            field.copy_from_slice(psi);
            Tally::of_max(simd::rotate(field, real, strength))
        });
        (field, kicked.max)
    }

    fn potential(&self) -> Potential {
        self.seen
    }
}
