//! What can be measured on a field: its spectra, its energies, and its distance from another.

pub mod envelope;
mod gravity;
pub mod linear;
pub mod phase;
mod reach;
mod scores;

pub use gravity::{Gravity, Shell, contrast};
pub use reach::Reach;
pub use scores::{Scores, Truth, density_pdf};

use rayon::prelude::*;

use crate::cosmology::Cosmology;
use crate::field::{Complex, Fft3, Grid, Real, Snapshot, sum_cells, widen};

/// A run is unresolved once its edge mass passes this.
pub const UNRESOLVED_EDGE_MASS: f64 = 1e-3;

/// How far a snapshot can be trusted, and its power spectrum.
#[derive(Clone, Debug)]
pub struct Diagnostics {
    /// The whole drift of ⟨|ψ|²⟩ since the start, with any that was renormalised away.
    pub mass_error: f64,
    /// |Δ(K + aW) − ∫W da| / |aW|, where the history is known.
    pub energy_error: Option<f64>,
    pub edge_mass: f64,
    pub max_density: f64,
    pub spectrum: Vec<Shell>,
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
}

/// Completes ψ to a snapshot and measures it. `reach` is that of ψ, where the caller has it.
pub fn observe<T: Real>(
    psi: Vec<Complex<T>>,
    grid: Grid,
    a: f64,
    cosmology: &Cosmology,
    reach: Option<Reach>,
    history: Option<History>,
) -> (Snapshot<T>, Diagnostics) {
    let reach = reach.unwrap_or_else(|| Reach::of(&Fft3::new(grid.n).forward(&psi)));
    let (gravity, potential) = Gravity::with_potential(&psi, grid, cosmology);
    let (kinetic, binding) = (reach.kinetic_energy(grid, cosmology), a * gravity.energy);
    // A uniform field has no binding energy to compare with.
    let error = |history: History| ((kinetic + binding - history.energy) / binding).abs();
    let diagnostics = Diagnostics {
        mass_error: ((1.0 + gravity.mean_contrast) * history.map_or(1.0, |history| history.renormalised) - 1.0).abs(),
        energy_error: history.map(error).filter(|error| error.is_finite()),
        edge_mass: reach.edge_mass(grid.n),
        max_density: gravity.max_density,
        spectrum: gravity.spectrum,
    };
    (Snapshot { grid, a, psi, potential }, diagnostics)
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
