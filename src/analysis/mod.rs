//! What can be measured on a field: its spectra, its energies, and its distance from another.

pub mod envelope;
mod gravity;
pub mod linear;
mod noise;
pub mod phase;
mod reach;
mod resolution;
mod scores;

pub use gravity::{Gravity, Shell, contrast};
pub use noise::Noise;
pub use reach::Reach;
pub use resolution::MAX_GRID_ERROR;
use resolution::grid_error;
pub use scores::{Scores, Truth, density_pdf};

use rayon::prelude::*;

use crate::cosmology::Cosmology;
use crate::field::{Complex, Fft3, Grid, Modes, Real, Snapshot, simd, sum_cells, widen};

/// How far a snapshot can be trusted, and its power spectrum.
#[derive(Clone, Debug)]
pub struct Diagnostics {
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
    pub fn is_finite(&self) -> bool {
        self.mass_error.is_finite() && self.spectrum.iter().all(|shell| shell.power.is_finite())
    }
}

/// What only the solver knows of a field's past.
#[derive(Clone, Copy)]
pub struct History {
    /// What the Layzer–Irvine equation expects K + aW to be.
    pub energy: f64,
    /// The factor of mass that has been divided out.
    pub renormalised: f64,
    pub steps: u64,
    pub noise: Noise,
}

/// How well a grid holds a field.
pub struct Resolution {
    pub reach: Reach,
    pub grid_error: f64,
}

impl Resolution {
    /// `modes` are those of `psi`.
    pub fn of<T: Real>(psi: &[Complex<T>], modes: Modes<T>, grid: Grid) -> Self {
        Self { reach: Reach::of(&modes), grid_error: grid_error(psi, modes, grid) }
    }

    pub fn measure<T: Real>(psi: &[Complex<T>], grid: Grid) -> Self {
        Self::of(psi, Fft3::new(grid.n).forward(psi), grid)
    }
}

/// Completes ψ to a snapshot and measures it.
pub fn observe<T: Real>(
    psi: Vec<Complex<T>>,
    grid: Grid,
    a: f64,
    cosmology: &Cosmology,
    Resolution { reach, grid_error }: Resolution,
    history: Option<History>,
) -> (Snapshot<T>, Diagnostics) {
    let (gravity, potential) = Gravity::with_potential(&psi, grid, cosmology);
    let kinetic = reach.kinetic_energy(grid, cosmology);
    let binding = a * gravity.energy;
    // A uniform field has no binding energy to compare with.
    let error = |history: History| ((kinetic + binding - history.energy) / binding).abs();
    let (noise, steps) = history.map_or((Noise::default(), 1), |history| (history.noise, history.steps));
    let diagnostics = Diagnostics {
        mass_error: ((1.0 + gravity.mean_contrast) * history.map_or(1.0, |history| history.renormalised) - 1.0).abs(),
        energy_error: history.map(error).filter(|error| error.is_finite()),
        edge_mass: reach.edge_mass(grid.n),
        grid_error,
        max_density: gravity.max_density,
        potential_range: range(&potential),
        is_converged: noise.converged(&gravity.spectrum, grid.box_size, steps),
        spectrum: gravity.spectrum,
    };
    (Snapshot { grid, a, psi, potential }, diagnostics)
}

/// The least and the greatest of a field whose mean is zero.
pub fn range<T: Real>(values: &[T]) -> [f64; 2] {
    values.par_chunks(1 << 14).map(simd::range).reduce(|| [0.0; 2], |a, b| [a[0].min(b[0]), a[1].max(b[1])])
}

/// ⟨δ²⟩.
pub fn variance<T: Real>(psi: &[Complex<T>]) -> f64 {
    let parts: Vec<_> = psi.par_chunks(1 << 14).map(|part| simd::density_sums(part, part)[0]).collect();
    parts.iter().sum::<f64>() / psi.len() as f64
}

/// Completes ψ to a snapshot, without measuring it.
pub fn complete<T: Real>(psi: Vec<Complex<T>>, grid: Grid, a: f64, cosmology: &Cosmology) -> Snapshot<T> {
    Snapshot { grid, a, potential: Gravity::with_potential(&psi, grid, cosmology).1, psi }
}

/// Rescales ψ so that ⟨|ψ|²⟩ = 1, and returns the mean that it had.
pub fn normalise<T: Real>(psi: &mut [Complex<T>], grid: Grid) -> f64 {
    let mean = sum_cells(grid, |cell| [widen(psi[cell]).norm_sqr()])[0] / grid.cells() as f64;
    let scale = mean.sqrt().recip();
    psi.par_iter_mut().for_each(|z| *z = crate::field::complex(widen(*z) * scale));
    mean
}
