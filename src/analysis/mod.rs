//! Measures a field: its spectra, its energies, its resolution, its halos, and its errors against another field.

mod density;
mod diagnostics;
mod halos;
pub(crate) mod linear;
mod linear_power;
mod linear_system;
mod mode_profile;
mod noise;
pub(crate) mod phase;
mod resolution;
mod scores;

pub(crate) use density::{DensityStatistics, contrast, normalise, range, variance, wave_snapshot};
pub(crate) use diagnostics::{Diagnostics, Resolution, SolverHistory, measure, measure_density, measure_wave};
pub(crate) use halos::{Core, HaloFinder, HaloSettings, Halos, enclosing_sphere};
pub(crate) use linear_power::LinearPower;
pub(crate) use linear_system::solve_positive_definite;
pub(crate) use mode_profile::ModeProfile;
pub(crate) use noise::NoiseFloor;
pub(crate) use resolution::{ErrorField, MAX_GRID_ERROR, MAX_INHERITED_ERROR, Margins};
pub(crate) use scores::{Scorer, density_pdf, psi_error};
