//! Where a case's first wavefunctions come from.

use std::f32::consts::TAU;
use std::path::{Path, PathBuf};

use rayon::prelude::*;

use super::{Case, Dataset, Run};
use crate::analysis::Gravity;
use crate::cosmology::Spectrum;
use crate::error::{Error, Result};
use crate::field::{Complex, Fft3, Real};
use crate::initial::{Initial, linear_phase};
use crate::solver::Flow;
use crate::store::numpy;

/// Flows come from the longest modes, so a small grid is enough to foresee them.
const PROBE_SIDE: usize = 24;

pub enum Source {
    Spectrum(Spectrum),
    File(PathBuf),
}

impl Run {
    pub(super) fn initial(&self) -> &Initial {
        self.case.settings.initial.as_ref().expect("imported runs have no source")
    }
}

impl Dataset {
    /// Where a case's spectrum table is copied to, so that the folder can be passed on.
    pub(super) fn table_copy<'a>(&self, case: &'a Case) -> Option<(&'a Path, PathBuf)> {
        let (table, hash) = (case.settings.initial.as_ref()?.spectrum.as_ref()?, case.input_sha256.as_ref()?);
        Some((&table.file, self.path.join("tables").join(format!("{hash:.16}.dat"))))
    }

    /// That of one of its cases. The input file must still be what it was.
    pub fn source(&self, case: &Case) -> Result<Source> {
        let fix = "put it back, or make a dataset whose `scale_factors` hold the start";
        let mut initial =
            case.settings.initial.clone().ok_or_else(|| Error::input("imported runs cannot be made again", fix))?;
        if let Some((table, (_, copy))) = initial.spectrum.as_mut().zip(self.table_copy(case)) {
            table.file = copy;
        }
        if let Some(file) = initial.input().filter(|file| crate::hash::of_file(file).ok() != case.input_sha256) {
            let problem =
                format!("the initial conditions come from {}, which is missing or has changed", file.display());
            return Err(Error::input(problem, fix));
        }
        match &initial.file {
            Some(file) => Ok(Source::File(file.clone())),
            None => initial
                .load_spectrum(case.settings.cosmology, case.settings.simulation.full_grid())
                .map(Source::Spectrum),
        }
    }
}

impl Source {
    pub(super) fn wavefunction<T: Real>(&self, run: &Run) -> Result<Vec<Complex<T>>> {
        let (grid, cosmology) = (run.case.settings.simulation.full_grid(), &run.case.settings.cosmology);
        match self {
            Self::File(path) => numpy::read_wavefunction(path, grid).map_err(|error| error.blaming("initial.file")),
            Self::Spectrum(spectrum) => run.initial().wavefunction(spectrum, run.realization, grid, cosmology),
        }
    }

    pub fn flow(&self, run: &Run) -> Result<Flow> {
        let (grid, cosmology, a) =
            (run.case.settings.simulation.full_grid(), &run.case.settings.cosmology, run.initial().scale_factor());
        let largest = |field: &[f32]| field.iter().fold(0.0, |largest, x| f64::max(largest, x.abs().into()));
        let Self::Spectrum(spectrum) = self else {
            let psi = self.wavefunction::<f32>(run)?;
            let (gravity, potential) = Gravity::with_potential(&psi, grid, cosmology);
            let turn = |cell: usize, axis| (psi[grid.neighbour(cell, axis)] * psi[cell].conj()).arg().abs();
            let fastest = |cell| turn(cell, 0).max(turn(cell, 1)).max(turn(cell, 2)) * grid.n as f32 / TAU;
            // Every 13th cell: no side has that factor, so the sample follows no plane.
            let wavenumbers = (0..grid.cells()).into_par_iter().step_by(13).map(fastest).collect();
            return Ok(Flow::new(a, wavenumbers, gravity.max_density - 1.0, largest(&potential)));
        };
        let (grid, mut fft) = (grid.with_side(PROBE_SIDE), Fft3::new(PROBE_SIDE));
        let contrast = run.initial().contrast::<f32>(spectrum, grid, run.realization);
        let phase = linear_phase(contrast.clone(), grid, cosmology, a);
        let [x, y, z] = [0, 1, 2].map(|axis| fft.inverse_real(phase.clone().derivative(grid, axis)));
        let wavenumbers =
            itertools::izip!(x, y, z).map(|(x, y, z)| x.abs().max(y.abs()).max(z.abs()) / grid.fundamental() as f32);
        let peak = fft.inverse_real(contrast).into_iter().fold(0.0, f32::max);
        Ok(Flow::new(a, wavenumbers.collect(), peak.into(), largest(&fft.inverse_real(phase)) / cosmology.carrier(a)))
    }
}
