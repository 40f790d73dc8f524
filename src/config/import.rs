//! Reads the manifest of `psistream import`, and checks it against its files.

use std::collections::BTreeMap;
use std::path::PathBuf;

use itertools::Itertools;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::cosmology::Cosmology;
use crate::dataset::{CaseRuns, Manifest, is_plain_name};
use crate::error::{Error, Result, check_range};
use crate::exchange::{Labels, numpy};
use crate::field::Grid;
use crate::memory;
use crate::simulation::{Case, CaseSettings, RunKey};
use crate::solver::SimulationSettings;
use crate::store::StoreSettings;

/// The least memory per cell that measuring a snapshot takes.
const BYTES_PER_CELL: f64 = 20.0;

/// The manifest of `psistream import`.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct ImportSettings {
    /// The side of the periodic box in comoving Mpc/h, as in `box_mpc_h = 1.0`.
    pub box_mpc_h: f64,
    /// The universe that the files were simulated in, as a `[cosmology]` table.
    pub cosmology: Cosmology,
    #[serde(default)]
    pub store: StoreSettings,
    /// A `[[snapshot]]` table for each file, with its `file`, `run` and `a`.
    pub snapshot: Vec<ImportedFile>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct ImportedFile {
    /// An `.npy`, or an `.npz` with `psi`, relative to the manifest, as in `file = "psi_003.npy"`.
    pub file: PathBuf,
    /// The run that it belongs to, as in `run = "box-a"`.
    pub run: String,
    /// Its scale factor, as in `a = 0.08`.
    pub a: f64,
    /// Runs of one universe must share a seed, as in `seed = 3`. Left out, it is the file's own, or
    /// else is made from the run's name.
    pub seed: Option<u64>,
}

impl ImportSettings {
    /// Checks the settings and every file.
    pub(crate) fn manifest(&self) -> Result<Manifest> {
        self.cosmology.validate()?;
        check_range("box_mpc_h", self.box_mpc_h, SimulationSettings::BOX_SIZES, "give the side in Mpc/h, such as 1.0")?;
        check_range("snapshot", self.snapshot.len(), 1..=1_000_000, "list the files, each in a [[snapshot]] table")?;
        if !self.snapshot.iter().map(|listed| listed.seed.is_some()).all_equal() {
            return Err(Error::setting("snapshot", "only some files have a `seed`", "give it for all or for none"));
        }
        let sides: Vec<_> =
            self.snapshot.iter().map(|listed| numpy::inspect(&listed.file).map(|header| header.side)).try_collect()?;
        let grid = Grid::new(sides.iter().copied().max().unwrap_or(1), self.box_mpc_h);
        let needed = memory::BASE_BYTES + grid.concurrency() as f64 * BYTES_PER_CELL * (grid.side as f64).powi(3);
        memory::check(&format!("importing {}³", grid.side), needed, "use fewer --threads, or a machine with more")?;
        let by_run = self.by_run().into_values().collect_vec();
        let manifest = Manifest::new(
            memory::par_map_bounded(&by_run, grid.concurrency(), |files| self.check_run(files)).try_collect()?,
        );
        manifest.check().map(|()| manifest)
    }

    /// Each run's files with their indices in the list, sorted by scale factor.
    pub(crate) fn by_run(&self) -> BTreeMap<&str, Vec<(usize, &ImportedFile)>> {
        let sorted = self.snapshot.iter().enumerate().sorted_by(|a, b| a.1.a.total_cmp(&b.1.a));
        sorted.into_group_map_by(|(_, listed)| &*listed.run).into_iter().collect()
    }

    /// Checks the files of one run, and returns its entry in the manifest.
    fn check_run(&self, files: &[(usize, &ImportedFile)]) -> Result<CaseRuns> {
        let first = files[0].1;
        let mut header = numpy::inspect(&first.file)?;
        let mut hashes = String::new();
        let mut seed = first.seed;
        let mut cosmology = self.cosmology;
        for (position, &(index, listed)) in files.iter().enumerate() {
            let key = |name: &str| format!("snapshot.{index}.{name}");
            check_range(&key("a"), listed.a, 1e-5..=1.0, "give the scale factor a = 1/(1 + z)")?;
            let file_header = numpy::inspect(&listed.file)?;
            let refusal = if !is_plain_name(&listed.run) {
                Some(("run", format!("{:?} cannot name a folder", listed.run), "use letters, digits and . _ + -"))
            } else if position > 0 && files[position - 1].1.a == listed.a {
                Some(("a", format!("{} has a = {} twice", listed.run, listed.a), "list each snapshot once"))
            } else if listed.seed != first.seed {
                Some(("seed", format!("{} has two seeds", listed.run), "give a run's files the same seed"))
            } else if !file_header.is_complex {
                Some(("file", "it holds real numbers".into(), "give the complex wavefunction, and not a density"))
            } else if file_header.side != header.side || file_header.side < 4 || !Grid::is_valid_side(file_header.side)
            {
                Some((
                    "file",
                    format!("its grid is {}³", file_header.side),
                    "give a run's files one even grid, with no prime factor above 7",
                ))
            } else {
                None
            };
            if let Some((name, problem, fix)) = refusal {
                return Err(Error::setting(&key(name), problem, fix));
            }
            // The whole file is read, so that a bad one is found before the folder is touched.
            let grid = Grid::new(file_header.side, self.box_mpc_h);
            let in_file_setting = |error: Error| error.in_setting(&key("file"));
            let labels = Labels::read_checked(&listed.file, listed.a, grid.box_size, &cosmology, seed)
                .map_err(in_file_setting)?;
            if labels.is_predicted {
                let fix =
                    "give a simulation's snapshot; `psistream predict MODEL DATASET --out DIR` stores predictions";
                return Err(Error::setting(&key("file"), "it is a model's prediction", fix));
            }
            seed = labels.seed;
            cosmology = Cosmology { sigma8: labels.get("sigma8"), ..labels.apply_to_cosmology(cosmology) };
            cosmology.validate()?;
            numpy::read_wavefunction(&listed.file, grid, file_header.precision).map_err(in_file_setting)?;
            header.precision = header.precision.max(file_header.precision);
            hashes += &crate::hash::sha256_of_file(&listed.file)?;
        }
        let scale_factors = files.iter().map(|(_, listed)| listed.a).collect_vec();
        let simulation = SimulationSettings {
            precision: header.precision,
            ..SimulationSettings::new(self.box_mpc_h, header.side, scale_factors.clone())
        };
        let mut store = self.store.clone();
        store.validate(header.precision)?;
        let given = Cosmology { sigma8: self.cosmology.sigma8, ..cosmology };
        let settings = CaseSettings { store, ..CaseSettings::new(given, simulation, None) };
        let case = Case {
            name: first.run.clone(),
            swept: ["simulation.scale_factors", "simulation.grid", "simulation.precision", "input"]
                .map(String::from)
                .into(),
            sigma8: cosmology.sigma8,
            input_sha256: Some(crate::hash::sha256(hashes.as_bytes())),
            ..Case::new(settings, scale_factors)
        };
        case.check_stored_fields()?;
        Ok(CaseRuns {
            case: case.with_id(),
            runs: vec![RunKey {
                seed: seed.unwrap_or_else(|| seed_of(&first.run)),
                id: first.run.clone(),
                inverted: false,
            }],
        })
    }
}

/// Makes a seed from a run's name alone. Numbered runs get consecutive seeds, which split evenly.
fn seed_of(name: &str) -> u64 {
    let (digits, letters): (Vec<u8>, Vec<u8>) = name.bytes().partition(u8::is_ascii_digit);
    let number = digits.iter().fold(0, |number, digit| (10 * number + u64::from(digit - b'0')) % 10u64.pow(15));
    u64::from(crc32c::crc32c(&letters)) + number
}
