//! How far a snapshot can be trusted: its errors in mass and energy, its resolution and its spectrum.

use rayon::prelude::*;

use super::density::{DensityStatistics, Shell, range};
use super::mode_profile::ModeProfile;
use super::noise::NoiseFloor;
use super::resolution::grid_error;
use crate::cosmology::Clock;
use crate::field::{Complex, Fft3, Grid, Modes, Nyquist, Real, Snapshot};

/// The particles' lattice leaves noise in the spectrum, as truncating this share of its variance would.
const LATTICE_NOISE: f64 = 1e-6;

/// How far a snapshot can be trusted, and its power spectrum.
#[derive(Clone, Debug, Default)]
pub(crate) struct Diagnostics {
    /// The total change in ⟨|ψ|²⟩ since the start, including any that the solver renormalised away.
    pub mass_error: f64,
    /// The Layzer–Irvine error |Δ(K + aW) − ∫W da| / |aW|. It is `None` if the run's history is not known.
    pub energy_error: Option<f64>,
    /// The share of the mass in modes beyond 3/4 of Nyquist. Particles have none.
    pub edge_mass: Option<f64>,
    /// The estimate of [`grid_error`]. Particles have none.
    pub grid_error: Option<f64>,
    pub max_density: f64,
    /// The minimum and the maximum of V.
    pub potential_range: Option<[f64; 2]>,
    /// The wavenumber up to which a density that is made of particles holds.
    pub max_wavenumber: Option<f64>,
    /// The particles' share of the mass in a zoom's halo.
    pub particle_share: Option<f64>,
    /// The share of a refined density's mass that lies where the model was not trained.
    pub out_of_range_share: Option<f64>,
    pub spectrum: Vec<Shell>,
    /// For each shell, whether its power can be trusted if the run is resolved.
    pub is_converged: Vec<bool>,
}

impl Diagnostics {
    /// Whether ψ is finite. One NaN or infinity in ψ reaches every mode, and so it reaches these sums.
    pub(crate) fn is_finite(&self) -> bool {
        self.mass_error.is_finite() && self.spectrum.iter().all(|shell| shell.power.is_finite())
    }
}

/// What only the solver knows of a field's past.
#[derive(Clone, Copy)]
pub(crate) struct SolverHistory {
    /// What the Layzer–Irvine equation expects K + aW to be.
    pub energy: f64,
    /// The product of all the masses that the solver has divided out of ψ.
    pub renormalised: f64,
    pub steps: u64,
    pub noise: NoiseFloor,
}

/// How well a grid resolves a field.
pub(crate) struct Resolution {
    pub profile: ModeProfile,
    pub grid_error: f64,
}

impl Resolution {
    /// Measures `psi`, whose `modes` the caller has already computed.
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
    resolution: Resolution,
    history: Option<SolverHistory>,
) -> (Snapshot, Diagnostics) {
    let kinetic = resolution.profile.kinetic_energy(grid, clock);
    let (potential, diagnostics) = measure(&psi, kinetic, grid, time, clock, resolution, history);
    (Snapshot::wave(grid, time, psi, potential), diagnostics)
}

/// Returns V and the diagnostics of a wave with this `envelope`, which may be ψ itself, and this `kinetic` energy.
pub(crate) fn measure<T: Real>(
    envelope: &[Complex<T>],
    kinetic: f64,
    grid: Grid,
    time: f64,
    clock: &dyn Clock,
    Resolution { profile, grid_error }: Resolution,
    history: Option<SolverHistory>,
) -> (Vec<T>, Diagnostics) {
    let (density, potential) = DensityStatistics::with_potential(envelope, grid, clock);
    let binding = clock.scale_factor(time) * density.energy;
    // A uniform field has no binding energy to compare with.
    let energy_error = |history: SolverHistory| ((kinetic + binding - history.energy) / binding).abs();
    let (noise, steps) = history.map_or((NoiseFloor::default(), 1), |history| (history.noise, history.steps));
    let diagnostics = Diagnostics {
        mass_error: ((1.0 + density.mean_contrast) * history.map_or(1.0, |history| history.renormalised) - 1.0).abs(),
        energy_error: history.map(energy_error).filter(|error| error.is_finite()),
        edge_mass: Some(profile.edge_mass(grid.side)),
        grid_error: Some(grid_error),
        max_density: density.max_density,
        potential_range: Some(range(&potential)),
        max_wavenumber: None,
        particle_share: None,
        out_of_range_share: None,
        is_converged: noise.converged(&density.spectrum, grid.box_size, steps),
        spectrum: density.spectrum,
    };
    (potential, diagnostics)
}

/// Returns the modes of δ and the diagnostics of a `density` that comes from particles, and holds up to
/// `max_wavenumber`. The `window` of its smoothing, a function of the turns in a cell, is divided out. The modes and
/// the spectrum are those of a grid of this `side`, which is no coarser than `grid`.
pub(crate) fn measure_density<T: Real>(
    density: &[T],
    grid: Grid,
    side: usize,
    window: fn(f64) -> f64,
    max_wavenumber: f64,
    clock: &dyn Clock,
) -> (Modes<T>, Diagnostics) {
    let delta: Vec<_> = density.par_iter().map(|&density| density - T::one()).collect();
    let mut contrast =
        Fft3::new(grid.side).forward_real(&delta).filtered(|k| window(k as f64 / grid.side as f64).recip().into());
    if side > grid.side {
        contrast = contrast.resized(side, Nyquist::Drop);
    }
    let statistics = DensityStatistics::of_modes(&delta, range(&delta)[1], &contrast, grid.with_side(side), clock);
    let noise = NoiseFloor { truncation: LATTICE_NOISE, ..NoiseFloor::NONE };
    let mut is_converged = noise.converged(&statistics.spectrum, grid.box_size, 0);
    is_converged.iter_mut().zip(&statistics.spectrum).for_each(|(flag, shell)| *flag &= shell.k <= max_wavenumber);
    let diagnostics = Diagnostics {
        mass_error: statistics.mean_contrast.abs(),
        max_density: statistics.max_density,
        max_wavenumber: Some(max_wavenumber),
        spectrum: statistics.spectrum,
        is_converged,
        ..Diagnostics::default()
    };
    (contrast, diagnostics)
}
