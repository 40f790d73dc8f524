//! Where a case's first wavefunctions come from. A folder holds all of that, so that it can be passed on,
//! and so that no change to the user's files or to psistream reaches only some of its runs.

use std::collections::BTreeMap;
use std::f32::consts::TAU;
use std::fs::File;
use std::path::{Path, PathBuf};

use rayon::prelude::*;

use super::{Case, Dataset, Entry, Run, RunKey, SPECTRUM_REVISION};
use crate::analysis::{Gravity, contrast};
use crate::catalog::{Row, RunRow};
use crate::cosmology::Spectrum;
use crate::durable::{self, Commit, Writing};
use crate::error::{At, Error, Result};
use crate::field::{Complex, Fft3, Real};
use crate::initial::{Initial, InitialSpectrum, linear_phase};
use crate::seal::{self, Seal};
use crate::solver::Flow;
use crate::store::numpy;

/// Flows come from the longest modes, so a small grid is enough to foresee them.
const PROBE_SIDE: usize = 24;

pub enum Source {
    Spectrum(InitialSpectrum),
    File(PathBuf),
}

/// Where in an output folder the copy of the input file of `initial`, with that hash, is kept.
pub fn copy_path(initial: &Initial, sha256: &str) -> Option<PathBuf> {
    let folder = if initial.file.is_some() { "initial" } else { "tables" };
    Some(Path::new(folder).join(format!("{sha256:.16}")).join(initial.input()?.file_name()?))
}

impl Run {
    pub(super) fn initial(&self) -> &Initial {
        self.case.settings.initial.as_ref().expect("imported runs have no source")
    }
}

impl Case {
    /// Its table or wavefunction file, relative to the output folder.
    pub(super) fn input(&self) -> Option<PathBuf> {
        let initial = self.settings.initial.as_ref()?;
        let hash = self.input_sha256.as_ref()?;
        match initial.input()? {
            // Format 1 names the user's own file, and has a copy only of a table.
            file if file.is_absolute() && initial.file.is_none() => Some(format!("tables/{hash:.16}.dat").into()),
            file => Some(file.clone()),
        }
    }
}

impl Dataset {
    /// That of one of its cases.
    pub fn source(&self, case: &Case) -> Result<Source> {
        let Some(initial) = &case.settings.initial else {
            return Err(Error::input("imported runs cannot be made again", "import their initial conditions too"));
        };
        let source = match initial.file {
            Some(_) => self.checked_input(case).map(|path| Source::File(path.unwrap_or_default())),
            None => {
                self.kept_spectrum(case).transpose().unwrap_or_else(|| self.derive_spectrum(case)).map(Source::Spectrum)
            }
        };
        source.map_err(|error| self.damaged(error))
    }

    /// The same for a run that is about to be made here, in a folder that has just been adopted.
    pub fn prepare_source(&self, case: &Case) -> Result<Source> {
        // Runs of one case begin together, and only the first need write its spectrum.
        let _turn = self.preparing.lock().expect("no panic holds it");
        match case.settings.initial.as_ref().and_then(|initial| initial.file.as_ref()) {
            Some(file) => Ok(Source::File(self.path.join(file))),
            None => self.keep_spectrum(case).map(Source::Spectrum),
        }
    }

    /// Checks the case's copy of its input file, and its spectrum.
    pub(super) fn verify_source(&self, entry: &Entry) -> Result<()> {
        let case = &entry.case;
        if case.input().is_some_and(|input| input.is_relative()) {
            self.checked_input(case)?;
        }
        self.check_spectrum(entry)
    }

    /// It is written before a case's first run has any row.
    fn check_spectrum(&self, Entry { case, runs }: &Entry) -> Result<()> {
        let Some(path) = self.spectrum_path(case).filter(|_| case.is_drawn()) else { return Ok(()) };
        let has_rows = |run: &RunKey| self.catalog.file(RunRow::TABLE, &run.id, None).path.exists();
        let is_needed = !path.exists() && runs.iter().any(has_rows);
        if self.kept_spectrum(case)?.is_none() && is_needed { Err("it is missing").at(&path) } else { Ok(()) }
    }

    fn checked_input(&self, case: &Case) -> Result<Option<PathBuf>> {
        let Some(path) = case.input().map(|input| self.path.join(input)) else { return Ok(None) };
        if Some(crate::hash::of_file(&path)?) == case.input_sha256 {
            Ok(Some(path))
        } else {
            Err(seal::BROKEN).at(&path)
        }
    }

    /// Copies the case's input file here, unless a sound copy is.
    pub(super) fn copy_input(&self, case: &Case, originals: &BTreeMap<PathBuf, PathBuf>) -> Result<()> {
        let Some(input) = case.input().filter(|_| self.checked_input(case).is_err()) else { return Ok(()) };
        let original = &originals[&input];
        let copy = self.path.join(&input);
        let mut commit = Commit::default();
        std::io::copy(&mut File::open(original).at(original)?, &mut commit.stage(&copy)?).writing(&copy)?;
        commit.finish()?;
        self.checked_input(case).map(drop).map_err(|_| {
            Error::input(format!("{} changed while it was read", original.display()), "run the command again")
        })
    }

    fn spectrum_path(&self, case: &Case) -> Option<PathBuf> {
        Some(self.path.join("initial").join(format!("{}.txt", case.id.as_ref()?)))
    }

    /// `None` until the case's first run begins.
    fn kept_spectrum(&self, case: &Case) -> Result<Option<InitialSpectrum>> {
        let Some(path) = self.spectrum_path(case) else { return Ok(None) };
        let parse = |bytes: Vec<u8>| {
            let text = str::from_utf8(&bytes).ok().filter(|_| seal::check(&bytes) == Seal::Intact);
            text.and_then(InitialSpectrum::parse).ok_or(seal::BROKEN).at(&path)
        };
        durable::read(&path)?.map(parse).transpose()
    }

    /// Writes the case's spectrum, unless it is here and sound.
    pub(super) fn keep_spectrum(&self, case: &Case) -> Result<InitialSpectrum> {
        if let Ok(Some(kept)) = self.kept_spectrum(case) {
            return Ok(kept);
        }
        let spectrum = self.derive_spectrum(case)?;
        let path = self.spectrum_path(case).expect("the folder was adopted");
        durable::write(&path, &seal::text(&spectrum.to_text(1.0 / case.start() - 1.0))).map(|()| spectrum)
    }

    pub(super) fn mend_spectrum(&self, entry: &Entry) -> Result<()> {
        self.check_spectrum(entry).or_else(|_| self.keep_spectrum(&entry.case).map(drop))
    }

    /// From the settings and the folder's copy of the table, as the case's revision reads them.
    pub(super) fn derive_spectrum(&self, case: &Case) -> Result<InitialSpectrum> {
        let mut initial = case.settings.initial.clone().unwrap_or_default();
        let cosmology = case.settings.cosmology;
        if let Some((file, copy)) = initial.input_mut().zip(self.checked_input(case)?) {
            *file = copy;
        }
        let spectrum = match &initial.spectrum {
            Some(table) if case.spectrum_revision < SPECTRUM_REVISION => {
                Spectrum::from_table_of_format_1(cosmology, table)
            }
            _ => initial.read_spectrum(cosmology),
        }?;
        let grid = case.settings.simulation.full_grid();
        Ok(InitialSpectrum::tabulate(spectrum.at_start(case.start()), grid.with_side(grid.n.max(PROBE_SIDE))))
    }
}

impl Source {
    /// With only the modes that [`Self::flow`] looks at.
    pub fn for_forecast(spectrum: &Spectrum, case: &Case) -> Self {
        let grid = case.settings.simulation.full_grid().with_side(PROBE_SIDE);
        Self::Spectrum(InitialSpectrum::tabulate(spectrum.at_start(case.start()), grid))
    }

    pub(super) fn wavefunction<T: Real>(&self, run: &Run) -> Result<Vec<Complex<T>>> {
        let grid = run.case.settings.simulation.full_grid();
        let cosmology = &run.case.settings.cosmology;
        match self {
            Self::File(path) => numpy::read_wavefunction(path, grid).map_err(|error| error.blaming("initial.file")),
            Self::Spectrum(spectrum) => run.initial().wavefunction(spectrum, run.realization, grid, cosmology),
        }
    }

    pub fn flow(&self, run: &Run) -> Result<Flow> {
        let grid = run.case.settings.simulation.full_grid();
        let cosmology = &run.case.settings.cosmology;
        let a = run.initial().scale_factor();
        let largest = |field: &[f32]| field.iter().fold(0.0, |largest, x| f64::max(largest, x.abs().into()));
        let jeans = cosmology.jeans_wavenumber(a) / grid.fundamental();
        let Self::Spectrum(spectrum) = self else {
            let psi = self.wavefunction::<f32>(run)?;
            let max_potential = largest(&Gravity::with_potential(&psi, grid, cosmology).1);
            let turn = |cell: usize, axis| (psi[grid.neighbour(cell, axis)] * psi[cell].conj()).arg().abs();
            let fastest = |cell| turn(cell, 0).max(turn(cell, 1)).max(turn(cell, 2)) * grid.n as f32 / TAU;
            // Every 13th cell: no side has that factor, so the sample follows no plane.
            let wavenumbers = (0..grid.cells()).into_par_iter().step_by(13).map(fastest).collect();
            return Ok(Flow::new(a, wavenumbers, &contrast(&psi).0, max_potential, jeans));
        };
        let grid = grid.with_side(PROBE_SIDE);
        let mut fft = Fft3::new(PROBE_SIDE);
        let contrast = run.initial().contrast::<f32>(spectrum, grid, run.realization);
        let phase = linear_phase(contrast.clone(), grid, cosmology, a);
        let [x, y, z] = [0, 1, 2].map(|axis| fft.inverse_real(phase.clone().derivative(grid, axis)));
        let wavenumbers =
            itertools::izip!(x, y, z).map(|(x, y, z)| x.abs().max(y.abs()).max(z.abs()) / grid.fundamental() as f32);
        let max_potential = largest(&fft.inverse_real(phase)) / cosmology.carrier(a);
        Ok(Flow::new(a, wavenumbers.collect(), &fft.inverse_real(contrast), max_potential, jeans))
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::cosmology::Cosmology;
    use crate::dataset::{Producer, Settings};
    use crate::field::Device;
    use crate::initial::Realization;
    use crate::solver::Simulation;
    use crate::store::Storage;

    /// The time left is taken from this share.
    #[test]
    fn the_forecast_follows_the_work_that_a_run_has_done() {
        let cosmology = Cosmology { h: 0.7, omega_b: 0.045, ..Cosmology::default() };
        let scale_factors: Vec<_> = (1..=8).map(|i| 0.01 * f64::from(i)).collect();
        for steps in [None, Some(400)] {
            let scale_factors = &scale_factors[if steps.is_some() { 7 } else { 0 }..];
            let simulation = Simulation { steps, accuracy: 2.0, ..Simulation::new(1.0, 64, scale_factors.into()) };
            let settings = Settings {
                cosmology,
                simulation: simulation.clone(),
                initial: Some(Initial::default()),
                store: Storage::default(),
            };
            let case = Case {
                name: String::new(),
                swept: Vec::new(),
                settings,
                scale_factors: scale_factors.into(),
                sigma8: None,
                input_sha256: None,
                spectrum_revision: SPECTRUM_REVISION,
                id: None,
            };
            let source = Dataset::at(Path::new("")).source(&case).unwrap();
            let run = Run { id: String::new(), realization: Realization::default(), case: case.into() };
            let forecast = source.flow(&run).unwrap().forecast(cosmology, &simulation, scale_factors);
            let mut producer = Producer::new(run, &source, None, Device::Cpu).unwrap().owing(usize::MAX);
            let mut course = Vec::new();
            let mut work = 0.0;
            while !producer.has_reached(scale_factors.len() - 1) {
                let before = producer.state().steps;
                producer.advance(scale_factors.len() - 1, Duration::from_micros(20)).unwrap();
                work += (producer.state().steps - before) as f64 * (producer.state().side as f64).powi(3);
                course.push((producer.state().a, work));
            }
            let worst =
                course.iter().map(|&(a, done)| (forecast.share_done(a) - done / work).abs()).fold(0.0, f64::max);
            assert!(worst < 0.2, "{steps:?}: {worst}");
        }
    }
}
