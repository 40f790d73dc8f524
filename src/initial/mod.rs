//! The first wavefunction or particles of a run, drawn from a seed and a linear spectrum.

mod gaussian;
mod particles;
mod spectrum;

use std::path::PathBuf;
use std::sync::Arc;

use rayon::prelude::*;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::analysis::ModeProfile;
use crate::analysis::linear::linear_phase;
use crate::cosmology::{Cosmology, Spectrum, TableSettings, half_mode_wavenumber};
use crate::error::{Error, Result, check_range};
use crate::field::{Complex, Fft3, Grid, Modes, Particles, Precision, Real, Values, simd};
pub(crate) use gaussian::Realization;
pub(crate) use spectrum::InitialSpectrum;

/// Beyond this RMS of the linear δ, perturbation theory has failed in many cells.
const MAX_RMS_CONTRAST: f64 = 0.5;
/// No box of more than this many half-mode wavelengths is within reach of waves.
const MAX_WAVE_BOX: f64 = 25.0;
const START_EARLIER: &str = "start at a higher redshift, and check `initial.spectrum.redshift` if you give a table";

/// What the runs of a case start from.
#[derive(Clone)]
pub(crate) enum InitialConditions {
    /// Each seed draws its own field from this spectrum.
    Spectrum(InitialSpectrum),
    /// The user's own ψ, which is read only when it is needed.
    Wavefunction(Arc<WavefunctionReader>),
}

/// Reads ψ on the given grid and in the given precision, with ⟨|ψ|²⟩ = 1.
pub(crate) type WavefunctionReader = dyn Fn(Grid, Precision) -> Result<Values> + Send + Sync;

/// Where and how the runs start.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct InitialSettings {
    /// The redshift at which the solver starts, as in `redshift = 127`.
    pub redshift: f64,
    /// How the linear field becomes a wavefunction or particles, as in `method = "particles"`.
    pub method: Method,
    /// A table in place of the built-in spectrum, as in `spectrum = { file = "pk.dat", redshift = 127 }`.
    pub spectrum: Option<TableSettings>,
    /// Whether the spectrum is that of cold matter, for the particle-mesh twin of a fuzzy run, as in `cold = true`.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub cold: bool,
    /// Whether every mode has exactly its RMS amplitude, as in `fixed_amplitude = true`.
    pub fixed_amplitude: bool,
    /// Whether each seed is run twice, with δ and with −δ, as in `paired = true`.
    pub paired: bool,
    /// A wavefunction of your own, in place of method, spectrum and seeds, as in `file = "psi.npy"`.
    pub file: Option<PathBuf>,
    /// A dataset with the same runs on a grid that is no finer, whose last states these runs go on from, as in
    /// `dataset = "out/coarse"`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dataset: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Method {
    /// Straight from the linear field, with the phase from continuity.
    #[default]
    Field,
    /// From particles displaced by second-order Lagrangian perturbation theory.
    Particles,
}

impl Method {
    /// The default for a solver with particles alone. In a box that is small enough for waves it is the waves' own, so
    /// that the particles stand in for them. In a larger one it is 2LPT, which leaves smaller transients.
    pub(crate) fn for_particles(box_size: f64, cosmology: &Cosmology) -> Self {
        let wavelengths = box_size * half_mode_wavenumber(cosmology) / std::f64::consts::TAU;
        if wavelengths <= MAX_WAVE_BOX { Self::Field } else { Self::Particles }
    }
}

impl Default for InitialSettings {
    fn default() -> Self {
        Self {
            redshift: 127.0,
            method: Method::Field,
            spectrum: None,
            cold: false,
            fixed_amplitude: false,
            paired: false,
            file: None,
            dataset: None,
        }
    }
}

impl InitialSettings {
    pub(crate) fn validate(&self) -> Result<()> {
        check_range("initial.redshift", self.redshift, 0.0..=1e4, "give a redshift such as 127")?;
        let Self { redshift, file, dataset, .. } = self.clone();
        let has_draw_settings = Self { redshift, file, dataset, ..Self::default() } != *self;
        if self.file.is_some() && has_draw_settings {
            let problem = "a wavefunction from a file leaves nothing to draw";
            let fix = "remove `file`, or remove `method`, `spectrum`, `cold`, `fixed_amplitude` and `paired`";
            return Err(Error::setting("initial.file", problem, fix));
        }
        Ok(())
    }

    pub(crate) fn scale_factor(&self) -> f64 {
        1.0 / (1.0 + self.redshift)
    }

    /// The wavefunction file or the spectrum table, if there is one.
    pub(crate) fn input(&self) -> Option<&PathBuf> {
        self.file.as_ref().or(self.spectrum.as_ref().map(|table| &table.file))
    }

    pub(crate) fn input_mut(&mut self) -> Option<&mut PathBuf> {
        self.file.as_mut().or(self.spectrum.as_mut().map(|table| &mut table.file))
    }

    /// Reads the spectrum from the table, or gives the built-in one if there is no table.
    pub(crate) fn read_spectrum(&self, cosmology: Cosmology) -> Result<Spectrum> {
        let spectrum = match &self.spectrum {
            Some(table) => Spectrum::from_table(cosmology, table),
            None => Spectrum::builtin(cosmology),
        }?;
        Ok(if self.cold { spectrum.without_cutoff() } else { spectrum })
    }

    /// Reads the spectrum, and refuses it unless it suits the cosmology and covers the modes of `grid`.
    pub(crate) fn checked_spectrum(&self, cosmology: Cosmology, grid: Grid) -> Result<Spectrum> {
        let Some(table) = &self.spectrum else {
            let fix = "the built-in spectrum holds while baryons are at most half of the matter; Ωm includes them, as \
                       in `omega_m = 0.31` and `omega_b = 0.049`; or give a table";
            check_range("cosmology.omega_b", cosmology.omega_b, 0.0..=0.5 * cosmology.omega_m, fix)?;
            return self.read_spectrum(cosmology);
        };
        let k_min = grid.fundamental();
        let k_max = 3f64.sqrt() * grid.nyquist();
        let spectrum = self.read_spectrum(cosmology)?;
        // A cold run needs a table with no cutoff, as `fuzzy_cutoff` does.
        let checked = spectrum.check(
            &TableSettings { fuzzy_cutoff: table.fuzzy_cutoff || self.cold, ..table.clone() },
            k_min,
            k_max,
        );
        checked.map(|()| spectrum).map_err(|error| match error {
            Error::Setting { key, .. } if self.cold && key.ends_with("fuzzy_cutoff") => Error::setting(
                "initial.cold",
                "the table has a cutoff, which cannot be undone",
                "use the built-in spectrum, or a table of cold matter with `fuzzy_cutoff = true` for both twins",
            ),
            other => other,
        })
    }

    /// The modes of the linear δ at the start.
    pub(crate) fn contrast<T: Real>(
        &self,
        spectrum: &InitialSpectrum,
        grid: Grid,
        realization: Realization,
    ) -> Modes<T> {
        gaussian::draw(grid, spectrum.power(), realization, self.fixed_amplitude)
    }

    /// Builds ψ = √(1 + δ)·exp(iθ) at the start.
    pub(crate) fn wavefunction<T: Real>(
        &self,
        spectrum: &InitialSpectrum,
        realization: Realization,
        grid: Grid,
        cosmology: &Cosmology,
    ) -> Result<Vec<Complex<T>>> {
        let (mut psi, phase) = self.amplitude_and_phase(spectrum, realization, grid, cosmology)?;
        simd::rotate_field(&mut psi, &Fft3::new(grid.side).inverse_real(phase), 1.0);
        Ok(psi)
    }

    /// Particles of equal mass, moved from the nodes of `grid` by second-order Lagrangian perturbation theory.
    pub(crate) fn displaced_particles<T: Real>(
        &self,
        spectrum: &InitialSpectrum,
        realization: Realization,
        grid: Grid,
        cosmology: &Cosmology,
    ) -> Result<Particles<T>> {
        let contrast = self.contrast::<T>(spectrum, grid, realization);
        let rms = ModeProfile::of(&contrast).sum(|_| true).sqrt();
        if rms > MAX_RMS_CONTRAST {
            let problem =
                format!("at z = {} the contrast has an RMS of {rms:.2}, so streams have crossed", self.redshift);
            return Err(Error::setting("initial.redshift", problem, START_EARLIER));
        }
        Ok(particles::displace(contrast, grid, cosmology, self.scale_factor()))
    }

    /// √(1 + δ) and the modes of θ at the start, by the chosen method.
    pub(crate) fn amplitude_and_phase<T: Real>(
        &self,
        spectrum: &InitialSpectrum,
        realization: Realization,
        grid: Grid,
        cosmology: &Cosmology,
    ) -> Result<(Vec<Complex<T>>, Modes<T>)> {
        let contrast = self.contrast::<T>(spectrum, grid, realization);
        let a = self.scale_factor();
        let mut fft = Fft3::new(grid.side);
        let (contrast, phase) = match self.method {
            Method::Field => (fft.inverse_real(contrast.clone()), linear_phase(contrast, grid, cosmology, a)),
            Method::Particles => particles::deposit(contrast, grid, cosmology, a),
        };
        if !contrast.par_iter().all(|delta| delta.wide() > -1.0) {
            let problem = format!(
                "at z = {} seed {} has a density below zero, so perturbation theory has failed",
                self.redshift, realization.seed
            );
            return Err(Error::setting("initial.redshift", problem, START_EARLIER));
        }
        let amplitude = |delta: T| Complex::from(T::of((1.0 + delta.wide()).sqrt()));
        Ok((contrast.into_par_iter().map(amplitude).collect(), phase))
    }
}
