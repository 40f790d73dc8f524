//! Checks every committed byte, and records what `run` should remake.

use itertools::Itertools;

use serde::{Deserialize, Serialize};

use super::Dataset;
use super::block::Block;
use super::claims::ClaimTarget;
use super::halos::HaloTables;
use super::manifest::Manifest;
use crate::catalog::{Row, RunRow, SnapshotRow, SpectrumRow, TableFile};
use crate::error::{At, Error, Result};
use crate::memory;
use crate::simulation::{Case, Run};

/// What must be remade of one run.
#[derive(Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Damage {
    /// Whether the run's rows are damaged. Without them nothing of the run can be trusted, so all of it is made
    /// again.
    pub catalog: bool,
    pub metadata: bool,
    #[serde(default)]
    pub last_resolved: bool,
    pub snapshots: Vec<usize>,
}

impl Damage {
    pub(crate) fn save(&self, dataset: &Dataset, run: &Run) -> Result<()> {
        dataset.damage_note(run).write(serde_json::json!(self).to_string().as_bytes())
    }

    pub(crate) fn load(dataset: &Dataset, run: &Run) -> Result<Self> {
        let path = dataset.damage_note(run);
        path.read()?.map_or(Ok(Self::default()), |bytes| serde_json::from_slice(&bytes).at(&path))
    }
}

/// What checking an output folder found.
#[derive(Debug, Default)]
pub struct Verification {
    /// How many runs the folder lists.
    pub runs: usize,
    /// How many snapshots passed their checksums.
    pub valid_snapshots: usize,
    /// The ids of the runs that are not finished, which does not count as damage.
    pub unfinished: Vec<String>,
    /// A line for each thing that is damaged or missing.
    pub findings: Vec<String>,
}

pub(crate) fn verify(dataset: &Dataset, manifest: &Manifest) -> Result<Verification> {
    let runs = manifest.runs();
    let mut verification = Verification { runs: runs.len(), ..Verification::default() };
    let input_errors = manifest.cases.iter().filter_map(|entry| dataset.verify_inputs(entry).err());
    verification.findings.extend(input_errors.map(|error| error.to_string()).unique());
    // One snapshot is already read on many threads, so only runs with small snapshots are checked in parallel.
    let largest = runs.cases().map(Case::snapshot_bytes).max().unwrap_or(1);
    let mut readable = Vec::new();
    for (block, positions) in Block::all(&runs) {
        match verify_block(dataset, &block) {
            Ok(()) => readable.extend(positions),
            Err(error) => verification.findings.push(format!(
                "{}, catalog: {error}; all {} of its runs must be remade",
                block.name,
                positions.len()
            )),
        }
    }
    let of_position = |&position: &usize| verify_run(dataset, &runs.get(position));
    for of_run in memory::par_map_bounded(&readable, ((64 << 20) / largest).min(256), of_position) {
        verification.valid_snapshots += of_run.valid_snapshots;
        verification.unfinished.extend(of_run.unfinished);
        verification.findings.extend(of_run.findings);
    }
    // The runs of a block find the same fault in a file of halos.
    verification.findings.dedup();
    Ok(verification)
}

/// Checks the files that several runs share, apart from those of halos, and notes whether they can be read.
fn verify_block(dataset: &Dataset, block: &Block) -> Result<()> {
    if !block.is_shared {
        return Ok(());
    }
    let checked = dataset.essential_files(block).iter().try_for_each(TableFile::check);
    let note = dataset.block_damage_note(block);
    warn_if_unrecorded(match checked {
        Ok(()) if note.exists() => note.remove(),
        Ok(()) => Ok(()),
        Err(_) => note.write(b"{}"),
    });
    checked
}

impl Dataset {
    /// The files of `block` without which its runs must be made again.
    fn essential_files(&self, block: &Block) -> [TableFile; 3] {
        [RunRow::TABLE, SnapshotRow::TABLE, SpectrumRow::TABLE].map(|table| self.block_file(block, table))
    }

    /// Removes the files of `block` if `verify` found one damaged, and it still is. Each of its runs gets a note of its
    /// own instead, and so stays listed until some command remakes it.
    pub(super) fn clear_if_damaged(&self, block: &Block) -> Result<()> {
        let note = self.block_damage_note(block);
        if !note.exists() {
            return Ok(());
        }
        let _claim = self.claim_block(block)?;
        let files = self.essential_files(block);
        // An I/O error does not show that a file is damaged.
        files.iter().try_for_each(|file| file.location.read().map(drop))?;
        if let Err(error) = files.iter().try_for_each(TableFile::check) {
            let runs = self.manifest()?.into_runs().filter(|case, key| Block::new(case, key.seed, &key.id) == *block);
            tracing::warn!(
                "{error}; its {} runs are unfinished until a command that lists them remakes them",
                runs.len()
            );
            runs.iter().try_for_each(|run| Damage { catalog: true, ..Damage::default() }.save(self, &run))?;
            // A damaged file goes last, so that a crash leaves the block to be cleared again.
            let by_damage = self.block_files(block).into_iter().sorted_by_cached_key(|file| file.check().is_err());
            by_damage.into_iter().try_for_each(|file| file.location.remove())?;
        }
        note.remove()
    }
}

fn warn_if_unrecorded(recorded: Result<()>) {
    if let Err(error) = recorded {
        tracing::warn!("`run` will not learn of this: {error}");
    }
}

fn verify_run(dataset: &Dataset, run: &Run) -> Verification {
    let mut verification = Verification::default();
    let mut damage = Damage::default();
    let group = dataset.group(run);
    let mut report = |owner: &str, what: &str, error: Error| {
        verification.findings.push(format!("{owner}, {what}: {error}"));
    };
    let (is_finished, rows) = consistent_rows(dataset, run).unwrap_or_else(|error| {
        report(&run.id, "catalog", error);
        damage.catalog = true;
        (true, Vec::new())
    });
    if group.settings.keep_snapshots && !rows.is_empty() {
        let attributes = group.attributes();
        let has_rows = |times: &Vec<f64>| times.starts_with(&run.case.times[..rows.len()]);
        let created_times = run.created_times(&attributes).filter(has_rows).unwrap_or_else(|| run.case.times.clone());
        if let Err(error) = group.check_metadata(run.expected_attributes(&attributes), &created_times) {
            report(&run.id, "metadata", error);
            damage.metadata = true;
        }
        for (index, row) in rows.iter().enumerate() {
            match group.read(index, row.checksum.as_deref().unwrap_or_default()) {
                Ok(_) => verification.valid_snapshots += 1,
                Err(error) => {
                    report(&run.id, &format!("snapshot {index}"), error);
                    damage.snapshots.push(index);
                }
            }
        }
    }
    if let Some(Err(error)) = (!damage.catalog).then(|| HaloTables::read(dataset, run, &rows)) {
        report(&Block::of(run).name, "halos", error);
    }
    let last_resolved = dataset.rows::<RunRow>(run).ok().and_then(|mut rows| rows.pop()?.last_resolved);
    if let Some(Err(error)) = last_resolved.map(|time| dataset.last_resolved(run, time)) {
        report(&run.id, "last resolved state", error);
        damage.last_resolved = true;
    }
    if !is_finished {
        verification.unfinished.push(run.id.clone());
    }
    let note = dataset.damage_note(run);
    warn_if_unrecorded(match damage == Damage::default() {
        true if note.exists() && !dataset.is_claimed(ClaimTarget::Run(&run.id)) => note.remove(),
        true => Ok(()),
        false => damage.save(dataset, run),
    });
    verification
}

/// Checks that the run's tables agree, and returns whether it is finished, and its snapshot rows. The tables are read
/// in the reverse of the order in which they are written, so that a run in progress never seems to lack rows.
fn consistent_rows(dataset: &Dataset, run: &Run) -> Result<(bool, Vec<SnapshotRow>)> {
    dataset.check_settings_of_format_1(run)?;
    let run_row = dataset.read_rows::<RunRow>(run)?.pop();
    let snapshots = dataset.table::<SnapshotRow>(run);
    let spectra = dataset.table::<SpectrumRow>(run);
    let rows = dataset.read_rows::<SnapshotRow>(run)?;
    let shell_counts = dataset
        .read_rows::<SpectrumRow>(run)?
        .into_iter()
        .filter(|row| row.run_id == run.id)
        .counts_by(|row| row.snapshot);
    if run_row.as_ref().is_some_and(|run_row| run_row.run_id != run.id) {
        return Err("it is another run's").at(&dataset.table::<RunRow>(run).location);
    }
    let in_place = |(index, row): (usize, &SnapshotRow)| {
        row.run_id == run.id && row.snapshot == index as i64 && run.case.times.get(index) == Some(&row.a)
    };
    if run_row.as_ref().is_some_and(|run_row| run_row.snapshots > rows.len() as i64)
        || !rows.iter().enumerate().all(in_place)
    {
        return Err("rows are missing or out of place").at(&snapshots.location);
    }
    if rows.iter().any(|row| shell_counts.get(&row.snapshot) != Some(&(run.case.settings.simulation.grid / 2 - 1))) {
        return Err("rows are missing").at(&spectra.location);
    }
    Ok((dataset.outcome(run)?.is_some(), rows))
}
