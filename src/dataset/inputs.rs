//! Manages a folder's copies of its cases' input files and initial spectra. The copies let the folder be passed on,
//! and ensure that no change to the user's files or to psistream affects only some of its runs.

use std::collections::{BTreeMap, HashSet};
use std::fs::File;
use std::io::BufReader;
use std::path::{Path, PathBuf};

use super::block::Block;
use super::manifest::CaseRuns;
use super::{Additions, Dataset};
use crate::catalog::{Row, RunRow};
use crate::cosmology::Spectrum;
use crate::error::{At, Error, Result};
use crate::exchange::numpy;
use crate::initial::{InitialConditions, InitialSettings, InitialSpectrum};
use crate::simulation::{Case, RunKey, SPECTRUM_REVISION};
use crate::storage::checksum::Checksum;
use crate::storage::{Location, Writing, checksum};

/// The path, within an output folder, of the copy of the input file that `initial` names and that has this hash.
pub(crate) fn copy_path(initial: &InitialSettings, sha256: &str) -> Option<PathBuf> {
    let folder = if initial.file.is_some() { "initial" } else { "tables" };
    Some(Path::new(folder).join(format!("{sha256:.16}")).join(initial.input()?.file_name()?))
}

impl Case {
    /// The case's spectrum table or wavefunction file, relative to the output folder.
    pub(crate) fn input(&self) -> Option<PathBuf> {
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
    /// The initial conditions of the runs of `case`. It checks the case's files, and writes nothing.
    pub(crate) fn initial_conditions(&self, case: &Case) -> Result<InitialConditions> {
        let Some(initial) = &case.settings.initial else {
            return Err(Error::input("imported runs cannot be made again", "import their initial conditions too"));
        };
        let conditions = match initial.file {
            Some(_) => self.checked_input(case).map(|path| numpy::initial_conditions(path.unwrap_or_default())),
            None => self
                .load_spectrum(case)
                .transpose()
                .unwrap_or_else(|| self.derive_spectrum(case))
                .map(InitialConditions::Spectrum),
        };
        conditions.map_err(|error| self.damaged(error))
    }

    /// The initial conditions of a run that is about to be simulated here, after [`Self::create_or_extend`] has
    /// checked its input. It saves the case's spectrum if the folder lacks it.
    pub(crate) fn prepare_initial_conditions(&self, case: &Case) -> Result<InitialConditions> {
        // Runs of one case begin together, and only the first need write its spectrum.
        let _guard = self.spectrum_file(case).map(|_| self.spectrum_lock.lock().expect("no panic holds it"));
        match case.settings.initial.as_ref().and_then(|initial| initial.file.as_ref()) {
            Some(file) => Ok(numpy::initial_conditions(self.root.join(file).local_copy()?)),
            None => self.ensure_spectrum(case).map(InitialConditions::Spectrum),
        }
    }

    /// Checks the case's copy of its input file, and its spectrum.
    pub(crate) fn verify_inputs(&self, entry: &CaseRuns) -> Result<()> {
        let case = &entry.case;
        if case.input().is_some_and(|input| input.is_relative()) {
            self.checked_input(case)?;
        }
        self.check_spectrum(entry)
    }

    /// Checks the case's saved spectrum. It is written before any row, so it must exist once a run has rows.
    fn check_spectrum(&self, CaseRuns { case, runs }: &CaseRuns) -> Result<()> {
        let Some(path) = self.spectrum_file(case).filter(|_| case.is_drawn_from_spectrum()) else { return Ok(()) };
        let has_rows =
            |run: &RunKey| self.block_file(&Block::new(case, run.seed, &run.id), RunRow::TABLE).location.exists();
        let is_needed = !path.exists() && runs.iter().any(has_rows);
        if self.load_spectrum(case)?.is_none() && is_needed { Err("it is missing").at(&path) } else { Ok(()) }
    }

    /// Checks the hash of the case's input file, and returns a local path with its contents. It is `None` if the case
    /// has no input file.
    fn checked_input(&self, case: &Case) -> Result<Option<PathBuf>> {
        let Some(input) = case.input().map(|input| self.root.join(input)) else { return Ok(None) };
        let path = input.local_copy()?;
        if Some(crate::hash::sha256_of_file(&path)?) == case.input_sha256 {
            Ok(Some(path))
        } else {
            Err(checksum::MISMATCH).at(&input)
        }
    }

    /// Copies the case's input file into the folder, unless an undamaged copy is there already.
    pub(crate) fn copy_input(&self, case: &Case, originals: &BTreeMap<PathBuf, PathBuf>) -> Result<()> {
        let Some(input) = case.input().filter(|_| self.checked_input(case).is_err()) else { return Ok(()) };
        let original = &originals[&input];
        let copy = self.root.join(&input);
        let mut file = File::open(original).at(original)?;
        let size = file.metadata().at(original)?.len() as usize;
        let mut transaction = copy.begin();
        std::io::copy(&mut BufReader::with_capacity(1 << 18, &mut file), &mut transaction.stage(&copy, size)?)
            .writing(&copy)?;
        transaction.finish()?;
        self.checked_input(case).map(drop).map_err(|_| {
            Error::input(format!("{} changed while it was read", original.display()), "run the command again")
        })
    }

    /// Copies the inputs that only the pipeline's record needs, which are the points of `[sample]`.
    pub(super) fn copy_other_inputs(&self, Additions { manifest, inputs, .. }: &Additions) -> Result<()> {
        let of_cases: HashSet<_> = manifest.cases.iter().filter_map(|entry| entry.case.input()).collect();
        let mut others = inputs.iter().filter(|(copy, _)| !of_cases.contains(*copy));
        others.try_for_each(|(copy, original)| {
            self.root.join(copy).write_if_changed(&std::fs::read(original).at(original)?)
        })
    }

    /// It is `None` for a sampled case, since each of its runs has another spectrum.
    fn spectrum_file(&self, case: &Case) -> Option<Location> {
        let id = case.id.as_ref().filter(|_| case.design.is_none())?;
        Some(self.root.join("initial").join(format!("{id}.txt")))
    }

    /// Saves the spectrum of the case `original` of `source` as that of its `copy` here, unless that has one.
    pub(super) fn copy_spectrum(&self, source: &Self, original: &Case, copy: &Case) -> Result<()> {
        let _guard = self.spectrum_lock.lock().expect("no panic holds it");
        if self.spectrum_file(copy).is_none_or(|file| file.exists()) || !copy.is_drawn_from_spectrum() {
            return Ok(());
        }
        match source.initial_conditions(original)? {
            InitialConditions::Spectrum(spectrum) => self.save_spectrum(copy, &spectrum),
            InitialConditions::Wavefunction(_) => Ok(()),
        }
    }

    fn save_spectrum(&self, case: &Case, spectrum: &InitialSpectrum) -> Result<()> {
        let save = |file: Location| file.write(&checksum::text(&spectrum.to_text(1.0 / case.start() - 1.0)));
        self.spectrum_file(case).map_or(Ok(()), save)
    }

    /// Reads the case's saved spectrum, which is `None` until its first run begins.
    fn load_spectrum(&self, case: &Case) -> Result<Option<InitialSpectrum>> {
        let Some(path) = self.spectrum_file(case) else { return Ok(None) };
        let parse = |bytes: Vec<u8>| {
            let text = str::from_utf8(&bytes).ok().filter(|_| checksum::check(&bytes) == Checksum::Valid);
            text.and_then(InitialSpectrum::parse).ok_or(checksum::MISMATCH).at(&path)
        };
        path.read()?.map(parse).transpose()
    }

    /// Returns the case's saved spectrum. If that is missing or damaged, it is derived and saved first.
    pub(crate) fn ensure_spectrum(&self, case: &Case) -> Result<InitialSpectrum> {
        if let Ok(Some(saved)) = self.load_spectrum(case) {
            return Ok(saved);
        }
        let spectrum = self.derive_spectrum(case)?;
        self.save_spectrum(case, &spectrum).map(|()| spectrum)
    }

    pub(crate) fn repair_spectrum(&self, entry: &CaseRuns) -> Result<()> {
        self.check_spectrum(entry).or_else(|_| self.ensure_spectrum(&entry.case).map(drop))
    }

    /// Computes the spectrum from the settings and the folder's copy of the table, by the rules of the case's
    /// revision.
    pub(crate) fn derive_spectrum(&self, case: &Case) -> Result<InitialSpectrum> {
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
        Ok(case.tabulate(&spectrum))
    }
}
