//! `psistream import`: measures another code's wavefunctions, and commits them as runs.

use std::collections::BTreeMap;
use std::path::Path;

use itertools::Itertools;

use super::summary::Summary;
use crate::analysis::{Diagnostics, MAX_GRID_ERROR, Resolution, measure_wave};
use crate::dataset::{Additions, Dataset, RunOutcome, RunWriter};
use crate::error::{Error, Result};
use crate::exchange::{Labels, numpy};
use crate::field::{Device, Snapshot};
use crate::simulation::{Case, MeasuredSnapshot, Run, SolverProgress};
use crate::{config, hash, memory};

/// Stores the files that the manifest at `path` lists, unless `dataset` already has them.
pub(crate) fn import(path: &Path, dataset: &Dataset) -> Result<Summary> {
    let (settings, manifest) = config::load_import(path)?;
    // A folder that cannot take these runs is refused before anything is written.
    dataset.manifest_with(&manifest)?;
    let additions = Additions { manifest: &manifest, inputs: &BTreeMap::new(), record: None };
    let runs = dataset.create_or_extend(&additions, &|| false)?.runs_of(&manifest);
    let by_run = settings.by_run();
    let import = |run: &Run| {
        dataset.commit_after(import_run(dataset, run, by_run[&*run.id].iter().map(|(_, listed)| &*listed.file)))
    };
    let concurrency = config::concurrency(&runs, Device::Cpu);
    let outcomes: Vec<_> = memory::par_map_bounded(&runs.iter().collect_vec(), concurrency, import).try_collect()?;
    Ok(Summary::new(&runs, &outcomes, dataset, None))
}

fn import_run<'a>(dataset: &Dataset, run: &Run, files: impl Iterator<Item = &'a Path>) -> Result<RunOutcome> {
    let _span = tracing::info_span!("run", id = run.id).entered();
    let mut writer = RunWriter::claim_or_fail(dataset, run)?;
    if writer.snapshots_to_make().is_none() {
        return writer.finish(None);
    }
    let mut progress = SolverProgress::default();
    let mut hashes = String::new();
    for (index, file) in files.enumerate() {
        let (snapshot, diagnostics) = measure(file, &run.case, run.case.times[index])?;
        progress.unresolved |= diagnostics.grid_error > Some(MAX_GRID_ERROR) || Labels::read(file)?.is_unresolved;
        if !progress.unresolved {
            progress.resolved_until = snapshot.time;
        }
        hashes += &hash::sha256_of_file(file)?;
        writer.write_snapshot(&MeasuredSnapshot {
            index,
            snapshot,
            diagnostics,
            linear_power: Vec::new(),
            halos: None,
            progress,
        })?;
    }
    if Some(hash::sha256(hashes.as_bytes())) != run.case.input_sha256 {
        return Err(Error::input(format!("a file of {} changed while it was read", run.id), "import it again"));
    }
    writer.finish(Some(progress))
}

/// Reads one file, and returns the snapshot to store and its diagnostics.
fn measure(file: &Path, case: &Case, time: f64) -> Result<(Snapshot, Diagnostics)> {
    let clock = case.clock();
    let (snapshot, diagnostics) = with_precision!(case.settings.simulation.precision, T => {
        let psi = numpy::read_with_mass::<T>(file, case.grid())?.0;
        let resolution = Resolution::measure(&psi, case.grid());
        measure_wave(psi, case.grid(), time, &*clock, resolution, None)
    });
    Ok((case.settings.store.prepare(snapshot, &*clock), diagnostics))
}
