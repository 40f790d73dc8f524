//! Snapshots from other codes into a dataset, and out of one into NumPy files.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use itertools::Itertools;
use rayon::prelude::*;
use schemars::JsonSchema;
use serde::Deserialize;

use super::manifest::is_plain_name;
use super::{
    Additions, Case, Dataset, Entry, Labels, Manifest, Measured, Outcome, Run, RunKey, SPECTRUM_REVISION, Settings,
    Tally, Writer,
};
use crate::analysis::{MAX_GRID_ERROR, Resolution, observe};
use crate::cosmology::Cosmology;
use crate::error::{Error, Result, check_range};
use crate::field::{Grid, Precision, Real};
use crate::memory;
use crate::solver::Simulation;
use crate::store::{Frame, Storage, numpy};

/// The least memory that measuring a snapshot takes.
const BYTES_PER_CELL: f64 = 20.0;

/// The manifest of `psistream import`.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Import {
    /// The side of the periodic box in comoving Mpc/h, as in `box_mpc_h = 1.0`.
    pub box_mpc_h: f64,
    /// The universe that the files were simulated in, as a `[cosmology]` table.
    pub cosmology: Cosmology,
    #[serde(default)]
    pub store: Storage,
    /// A `[[snapshot]]` table for each file, with its `file`, `run` and `a`.
    pub snapshot: Vec<Listed>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Listed {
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

impl Import {
    /// Checks the settings and every file.
    pub fn manifest(&self) -> Result<Manifest> {
        self.cosmology.validate()?;
        check_range("box_mpc_h", self.box_mpc_h, Simulation::BOX_SIZES, "give the side in Mpc/h, such as 1.0")?;
        check_range("snapshot", self.snapshot.len(), 1..=1_000_000, "list the files, each in a [[snapshot]] table")?;
        if !self.snapshot.iter().map(|listed| listed.seed.is_some()).all_equal() {
            return Err(Error::setting("snapshot", "only some files have a `seed`", "give it for all or for none"));
        }
        let sides: Vec<_> =
            self.snapshot.iter().map(|listed| numpy::inspect(&listed.file).map(|header| header.n)).try_collect()?;
        let grid = Grid::new(sides.iter().copied().max().unwrap_or(1), self.box_mpc_h);
        let needed = memory::BASE_BYTES + grid.side_by_side() as f64 * BYTES_PER_CELL * (grid.n as f64).powi(3);
        memory::check(&format!("importing {}³", grid.n), needed, "use fewer --threads, or a machine with more")?;
        let by_run = self.by_run().into_values().collect_vec();
        let manifest = Manifest::new(few_at_once(&by_run, sides.into_iter(), |files| self.entry(files))?);
        manifest.check().map(|()| manifest)
    }

    /// Each run's files with their places in the list, by rising scale factor.
    fn by_run(&self) -> BTreeMap<&str, Vec<(usize, &Listed)>> {
        let sorted = self.snapshot.iter().enumerate().sorted_by(|a, b| a.1.a.total_cmp(&b.1.a));
        sorted.into_group_map_by(|(_, listed)| &*listed.run).into_iter().collect()
    }

    fn entry(&self, files: &[(usize, &Listed)]) -> Result<Entry> {
        let first = files[0].1;
        let mut header = numpy::inspect(&first.file)?;
        let mut hashes = String::new();
        let mut seed = first.seed;
        let mut cosmology = self.cosmology;
        for (position, &(index, listed)) in files.iter().enumerate() {
            let key = |name: &str| format!("snapshot.{index}.{name}");
            check_range(&key("a"), listed.a, 1e-5..=1.0, "give the scale factor a = 1/(1 + z)")?;
            let own = numpy::inspect(&listed.file)?;
            let refusal = if !is_plain_name(&listed.run) {
                Some(("run", format!("{:?} cannot name a folder", listed.run), "use letters, digits and . _ + -"))
            } else if position > 0 && files[position - 1].1.a == listed.a {
                Some(("a", format!("{} has a = {} twice", listed.run, listed.a), "list each snapshot once"))
            } else if listed.seed != first.seed {
                Some(("seed", format!("{} has two seeds", listed.run), "give a run's files the same seed"))
            } else if !own.is_complex {
                Some(("file", "it holds real numbers".into(), "give the complex wavefunction, and not a density"))
            } else if own.n != header.n || own.n < 4 || !Grid::is_valid_side(own.n) {
                Some((
                    "file",
                    format!("its grid is {}³", own.n),
                    "give a run's files one even grid, with no prime factor above 7",
                ))
            } else {
                None
            };
            if let Some((name, problem, fix)) = refusal {
                return Err(Error::setting(&key(name), problem, fix));
            }
            // All of it, so that a bad file is found before the folder is touched.
            let grid = Grid::new(own.n, self.box_mpc_h);
            let blame = |error: Error| error.blaming(&key("file"));
            let labels =
                Labels::read_agreeing(&listed.file, listed.a, grid.box_size, &cosmology, seed).map_err(blame)?;
            seed = labels.seed;
            cosmology = Cosmology { sigma8: labels.get("sigma8"), ..labels.shaping(cosmology) };
            cosmology.validate()?;
            let read = match own.precision {
                Precision::F32 => numpy::read_wavefunction::<f32>(&listed.file, grid).map(drop),
                Precision::F64 => numpy::read_wavefunction::<f64>(&listed.file, grid).map(drop),
            };
            read.map_err(blame)?;
            header.precision = header.precision.max(own.precision);
            hashes += &crate::hash::of_file(&listed.file)?;
        }
        let scale_factors = files.iter().map(|(_, listed)| listed.a).collect_vec();
        let simulation = Simulation {
            precision: header.precision,
            ..Simulation::new(self.box_mpc_h, header.n, scale_factors.clone())
        };
        let mut store = self.store.clone();
        store.validate(header.precision)?;
        let case = Case {
            name: first.run.clone(),
            swept: ["simulation.scale_factors", "simulation.grid", "simulation.precision", "input"]
                .map(String::from)
                .into(),
            settings: Settings {
                cosmology: Cosmology { sigma8: self.cosmology.sigma8, ..cosmology },
                simulation,
                initial: None,
                store,
            },
            scale_factors,
            sigma8: cosmology.sigma8,
            input_sha256: Some(crate::hash::of(hashes.as_bytes())),
            spectrum_revision: SPECTRUM_REVISION,
            id: None,
        };
        Ok(Entry {
            case: case.with_id(),
            runs: vec![RunKey {
                seed: seed.unwrap_or_else(|| seed_of(&first.run)),
                id: first.run.clone(),
                inverted: false,
            }],
        })
    }

    /// Stores what the folder lacks of the runs in `manifest`.
    pub fn write(&self, manifest: &Manifest, dataset: &Dataset) -> Result<Vec<(Run, Outcome)>> {
        dataset.extended(manifest)?;
        let runs = dataset
            .adopt(&Additions { manifest, inputs: &BTreeMap::new(), record: None }, &|| false)?
            .runs_of(manifest);
        let by_run = self.by_run();
        let import = |run: &Run| {
            let mut writer = Writer::claim(dataset, run)?
                .ok_or_else(|| Error::Failed(format!("another process is writing {}", run.id)))?;
            let tally = writer.work().map(|_| {
                let mut tally = Tally::default();
                let mut hashes = String::new();
                for (index, (_, listed)) in by_run[&*run.id].iter().enumerate() {
                    let measured = match run.case.settings.simulation.precision {
                        Precision::F32 => measure::<f32>(&listed.file, &run.case, index),
                        Precision::F64 => measure::<f64>(&listed.file, &run.case, index),
                    }?;
                    tally.unresolved |=
                        measured.diagnostics.grid_error > MAX_GRID_ERROR || Labels::read(&listed.file)?.is_unresolved;
                    hashes += &crate::hash::of_file(&listed.file)?;
                    tally.resolved_until = if tally.unresolved { tally.resolved_until } else { listed.a };
                    writer.put(&measured, tally)?;
                }
                if Some(crate::hash::of(hashes.as_bytes())) != run.case.input_sha256 {
                    return Err(Error::input(
                        format!("a file of {} changed while it was read", run.id),
                        "import it again",
                    ));
                }
                Ok(tally)
            });
            Ok((run.clone(), writer.finish(tally.transpose()?)?))
        };
        few_at_once(&runs, runs.iter().map(|run| run.case.settings.simulation.grid), import)
    }
}

/// Works on as many `items` at once as fields of these `sides` allow. The first error in their order is the one given.
fn few_at_once<I: Sync, R: Send>(
    items: &[I],
    sides: impl Iterator<Item = usize>,
    work: impl Fn(&I) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    let count = Grid::new(sides.max().unwrap_or(1), 1.0).side_by_side();
    items.chunks(count).flat_map(|few| few.par_iter().map(&work).collect::<Vec<_>>()).collect()
}

/// It depends on the name alone, and numbered runs get consecutive seeds, which split evenly.
fn seed_of(name: &str) -> u64 {
    let (digits, letters): (Vec<u8>, Vec<u8>) = name.bytes().partition(u8::is_ascii_digit);
    let number = digits.iter().fold(0, |number, digit| (10 * number + u64::from(digit - b'0')) % 10u64.pow(15));
    u64::from(crc32c::crc32c(&letters)) + number
}

fn measure<T: Real>(file: &Path, case: &Case, index: usize) -> Result<Measured> {
    let Settings { cosmology, simulation, store, .. } = &case.settings;
    let psi = numpy::read_wavefunction::<T>(file, simulation.full_grid())?;
    let grid = simulation.full_grid();
    let resolution = Resolution::measure(&psi, grid);
    let (snapshot, diagnostics) = observe(psi, grid, case.scale_factors[index], cosmology, resolution, None);
    Ok(Measured { index, frame: Frame::new(snapshot, store, cosmology), diagnostics })
}

/// Writes the snapshot of `run_id` at `a` to `out`, and returns its exact scale factor.
pub fn export(dataset: &Dataset, run_id: &str, a: f64, out: &Path) -> Result<f64> {
    let run = dataset.run(run_id)?;
    let row = dataset.snapshot_at(&run, a)?;
    numpy::check_output(out)?;
    let Settings { simulation, store, .. } = &run.case.settings;
    let labels = Labels::of(row.a, simulation.box_mpc_h, &run.case.cosmology());
    let labels = labels.of_run(run.realization.seed, dataset.is_resolved(&run, &row)?);
    numpy::write_npz(out, &dataset.read(&run, &row)?, store, simulation.grid, &labels.scalars())?;
    Ok(row.a)
}
