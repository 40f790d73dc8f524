//! Kicks, drifts and Poisson solves on one grid, in four passes over memory.
//!
//! 1. planes: V̂ → V, kick ψ, drift it along y and z
//! 2. columns: drift ψ along x
//! 3. planes: δ = |ψ|² − 1, transform δ
//! 4. columns: transform, solve for V̂, transform back
//!
//! So V and δ never exist beyond one plane in cache. The first pass leaves y and z swapped. The
//! equations treat them alike, so they are only swapped back for a copy of ψ.

use std::f64::consts::GOLDEN_RATIO;

use rayon::prelude::*;

use super::kernels::{Drift, Green};
use crate::cosmology::Cosmology;
use crate::field::{Complex, Fft3, Grid, Modes, Nyquist, Real, Sweep, Tally, simd};

/// Large enough that the cells of a faint field round differently from each other, and small enough that the
/// transforms add little error with it.
const DITHER: f64 = 0.1;

pub struct Stepper<T> {
    grid: Grid,
    cosmology: Cosmology,
    fft: Fft3<T>,
    drift: Drift<T>,
    green: Green<T>,
    /// In real space.
    psi: Modes<T>,
    /// Since the start of the run. After an odd number, y and z are swapped.
    drifts: u64,
    /// V, transformed along y and z.
    potential: Modes<T>,
    seen: Potential,
}

/// What the solver asks of a device.
pub trait Stepping<T>: Send {
    /// ψ ← ψ·exp(−i·kick·V/λ), then ψ̂ ← scale·ψ̂·exp(−i·dtau·λk²/2). [`Self::settle`] or [`Self::grow`]
    /// must follow.
    fn kick_and_drift(&mut self, kick: f64, dtau: f64, scale: f64) -> Sighting;

    /// Solves for the potential.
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
    /// The mass in modes other than the constant one, or down to a third of it.
    pub varying_mass: f64,
    /// Or up to three times it, where a mode lies at the edge of several axes.
    pub edge_mass: f64,
    pub mass: f64,
}

impl<T: Real> Stepper<T> {
    fn holding(psi: Modes<T>, drifts: u64, grid: Grid, cosmology: Cosmology) -> Self {
        Self {
            grid,
            cosmology,
            fft: Fft3::new(grid.n),
            drift: Drift::new(grid.n),
            green: Green::new(grid.n, cosmology.poisson() / grid.fundamental().powi(2)),
            psi,
            drifts,
            potential: Modes::real(grid.n),
            seen: Potential::default(),
        }
    }

    pub fn from_modes(psi: Modes<T>, box_size: f64, cosmology: Cosmology) -> Self {
        let grid = Grid::new(psi.side(), box_size);
        let mut stepper = Self::holding(psi, 0, grid, cosmology);
        stepper.fft.inverse_in_place(&mut stepper.psi);
        stepper.settle();
        stepper
    }

    /// The stepper that [`Stepping::field`] was taken from after so many `drifts`, bit for bit.
    pub fn from_field(psi: &[Complex<T>], drifts: u64, grid: Grid, cosmology: Cosmology) -> Self {
        let mut stepper = Self::holding(Modes::complex(grid.n), drifts, grid, cosmology);
        let planes = stepper.psi.planes_mut().zip(psi.par_chunks_exact(grid.n * grid.n));
        stepper.fft.planes(planes, |fft, _, (plane, saved)| {
            plane.copy_from_slice(saved);
            if drifts % 2 == 1 {
                fft.transpose(plane);
            }
        });
        stepper.settle();
        stepper
    }
}

impl<T: Real> Stepping<T> for Stepper<T> {
    fn kick_and_drift(&mut self, kick: f64, dtau: f64, scale: f64) -> Sighting {
        let lambda = self.cosmology.lambda();
        let phase = 0.5 * dtau * lambda * self.grid.fundamental().powi(2);
        // Short steps add nearly the same change each time, which would round the same way each time.
        // A phase and a factor that differ from step to step prevent that. The last axis takes them out again.
        let dither = DITHER * ((self.drifts as f64 * GOLDEN_RATIO).fract() - 0.5);
        self.drift.set(phase, (1.0 + dither).into());
        let planes = self.psi.planes_mut().zip(self.potential.planes());
        let across = self.fft.planes(planes, |fft, real, (psi, potential)| {
            fft.inverse_real(potential, real);
            let max = simd::rotate_and_turn(psi, real, -kick / lambda, dither);
            Tally { max, ..fft.add_filtered(psi, |lines| self.drift.apply(lines)) }
        });
        self.drifts += 1;
        let scale = scale / (1.0 + dither).powi(2);
        self.drift.set(phase, Complex::from_polar(scale, -dither));
        let along = self.fft.columns(&mut self.psi, Sweep::Increment, |_, lines| self.drift.apply(lines));
        Sighting {
            max_potential: across.max,
            varying_mass: (across.sums[0] + along.sums[0]) / 3.0,
            edge_mass: across.sums[1] + along.sums[1],
            mass: along.sums[2] * scale * scale,
        }
    }

    fn settle(&mut self) {
        let planes = self.psi.planes().zip(self.potential.planes_mut());
        let contrast = self.fft.planes(planes, |fft, real, (psi, potential)| {
            let largest = simd::contrast(psi, real);
            fft.forward_real(real, potential);
            Tally::of_max(largest)
        });
        let solved =
            self.fft.columns(&mut self.potential, Sweep::ThereAndBack, |first, lines| self.green.apply(first, lines));
        self.seen = Potential { binding: solved.sums[0], max_density: 1.0 + contrast.max };
    }

    fn grow(&mut self, n: usize) {
        self.potential = Modes::real(0);
        self.fft.forward_in_place(&mut self.psi);
        let finer = std::mem::replace(&mut self.psi, Modes::complex(0)).resized(n, Nyquist::Keep);
        *self = Self { drifts: self.drifts, ..Self::from_modes(finer, self.grid.box_size, self.cosmology) };
    }

    fn field(&mut self, kick: f64) -> (Vec<Complex<T>>, f64) {
        let mut field = bytemuck::zeroed_vec(self.grid.cells());
        let strength = -kick / self.cosmology.lambda();
        let planes = field.par_chunks_exact_mut(self.grid.n.pow(2)).zip(self.psi.planes().zip(self.potential.planes()));
        let kicked = self.fft.planes(planes, |fft, real, (field, (psi, potential))| {
            fft.inverse_real(potential, real);
            field.copy_from_slice(psi);
            let largest = simd::rotate(field, real, strength);
            if self.drifts % 2 == 1 {
                fft.transpose(field);
            }
            Tally::of_max(largest)
        });
        (field, kicked.max)
    }

    fn potential(&self) -> Potential {
        self.seen
    }
}
