//! How far a snapshot can be trusted: its errors in mass and energy, its resolution and its spectrum.

use super::density::{DensityStatistics, Shell, range};
use super::mode_profile::ModeProfile;
use super::noise::NoiseFloor;
use super::resolution::grid_error;
use crate::cosmology::Clock;
use crate::field::{Complex, Fft3, Grid, Modes, Real, Snapshot};

/// How far a snapshot can be trusted, and its power spectrum.
#[derive(Clone, Debug)]
pub(crate) struct Diagnostics {
    /// The whole drift of ⟨|ψ|²⟩ since the start, with any that was renormalised away.
    pub mass_error: f64,
    /// |Δ(K + aW) − ∫W da| / |aW|, where the history is known.
    pub energy_error: Option<f64>,
    pub edge_mass: f64,
    pub grid_error: f64,
    pub max_density: f64,
    /// The least and the greatest V.
    pub potential_range: [f64; 2],
    pub spectrum: Vec<Shell>,
    /// For each shell, whether its power can be trusted if the run is resolved.
    pub is_converged: Vec<bool>,
}

impl Diagnostics {
    /// One NaN or infinity in ψ reaches every mode, and so these sums.
    pub(crate) fn is_finite(&self) -> bool {
        self.mass_error.is_finite() && self.spectrum.iter().all(|shell| shell.power.is_finite())
    }
}

/// What only the solver knows of a field's past.
#[derive(Clone, Copy)]
pub(crate) struct SolverHistory {
    /// What the Layzer–Irvine equation expects K + aW to be.
    pub energy: f64,
    /// The factor of mass that has been divided out.
    pub renormalised: f64,
    pub steps: u64,
    pub noise: NoiseFloor,
}

/// How well a grid holds a field.
pub(crate) struct Resolution {
    pub profile: ModeProfile,
    pub grid_error: f64,
}

impl Resolution {
    /// `modes` are those of `psi`.
    pub(crate) fn of<T: Real>(psi: &[Complex<T>], modes: Modes<T>, grid: Grid) -> Self {
        Self { profile: ModeProfile::of(&modes), grid_error: grid_error(psi, modes, grid) }
    }

    pub(crate) fn measure<T: Real>(psi: &[Complex<T>], grid: Grid) -> Self {
        Self::of(psi, Fft3::new(grid.side).forward(psi), grid)
    }
}

/// Solves for V, and returns the snapshot of ψ and V with its diagnostics.
pub(crate) fn measure_wave<T: Real>(
    psi: Vec<Complex<T>>,
    grid: Grid,
    time: f64,
    clock: &dyn Clock,
    Resolution { profile, grid_error }: Resolution,
    history: Option<SolverHistory>,
) -> (Snapshot, Diagnostics) {
    let (density, potential) = DensityStatistics::with_potential(&psi, grid, clock);
    let kinetic = profile.kinetic_energy(grid, clock);
    let binding = clock.scale_factor(time) * density.energy;
    // A uniform field has no binding energy to compare with.
    let error = |history: SolverHistory| ((kinetic + binding - history.energy) / binding).abs();
    let (noise, steps) = history.map_or((NoiseFloor::default(), 1), |history| (history.noise, history.steps));
    let diagnostics = Diagnostics {
        mass_error: ((1.0 + density.mean_contrast) * history.map_or(1.0, |history| history.renormalised) - 1.0).abs(),
        energy_error: history.map(error).filter(|error| error.is_finite()),
        edge_mass: profile.edge_mass(grid.side),
        grid_error,
        max_density: density.max_density,
        potential_range: range(&potential),
        is_converged: noise.converged(&density.spectrum, grid.box_size, steps),
        spectrum: density.spectrum,
    };
    (Snapshot::wave(grid, time, psi, potential), diagnostics)
}
