//! The commands that take an output folder as a whole: its dataset, its models and its report.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use itertools::Itertools;

use super::monitor::Monitor;
use super::threads::{block_on, compute};
use crate::catalog::{self, TableFile};
use crate::dataset::{self, Block, Dataset, Manifest, PIPELINE_RECORD, Verification};
use crate::error::{Error, Result};
use crate::evaluate;
use crate::model::ModelFolder;
use crate::simulation::RunList;
use crate::storage::checksum::Checksum;
use crate::storage::{Location, checksum};

const RUN_AGAIN: &str = "the pipeline's `run` command writes it again";

/// Answers `sql` over the tables of a folder with these `runs`. Any stray file that lies beside theirs is left out.
#[cfg(feature = "sql")]
pub(crate) fn query(
    dataset: &Dataset,
    runs: &RunList,
    sql: &str,
    memory_bytes: u64,
    on_batch: impl FnMut(arrow_array::RecordBatch) -> Result<()> + Send,
) -> Result<()> {
    // Files of format 1 do not name their case, so only reading the outcomes detects those of another case.
    if runs.cases().any(|case| case.id.is_none()) {
        dataset.outcomes(runs)?;
    }
    let mut parts = Vec::new();
    for (block, positions) in Block::all(runs) {
        let run_ids = Some(positions.into_iter().map(|position| runs.key(position).id.clone()).collect());
        parts.extend(
            dataset
                .block_files(&block)
                .map(|file| catalog::TablePart { run_ids: Clone::clone(&run_ids), ..file.into() }),
        );
    }
    parts.extend(ModelFolder::current(dataset).current_tables()?.files()?.into_iter().map_into::<catalog::TablePart>());
    parts.extend(evaluate::model_table_parts(dataset));
    let memory = memory_bytes.min(crate::memory::limit() / 2) as usize;
    catalog::sql::query(evaluate::tables(), parts, sql, memory, on_batch)
}

/// Checks every file that a result depends on.
pub(crate) fn verify(dataset: &Dataset) -> Result<Verification> {
    // The files are listed before the manifest is read, since a writer adds a run to the manifest before it writes
    // its files.
    let mut found = Vec::new();
    for table in evaluate::tables() {
        found
            .extend(dataset.catalog.parts(table.name)?.iter().map(|part| dataset.catalog.file(table.name, part, None)));
    }
    let manifest = dataset.manifest()?;
    let mut verification = dataset::verify(dataset, &manifest)?;
    let mut models = ModelFolder::all(dataset).iter().flat_map(ModelFolder::verify).collect_vec();
    let of_all_models = evaluate::model_table_files(dataset).into_iter().filter_map(|file| file.check().err());
    models.extend(of_all_models.map(|error| error.with_fix(RUN_AGAIN)));
    let errors = models.into_iter().chain(stray_files(dataset, &manifest, found)?).chain(changed_texts(dataset)?);
    verification.findings.extend(errors.map(|error| error.to_string()));
    Ok(verification)
}

/// An error for each of the `found` files that belongs to no run and no model. Other tools would count their rows as
/// the folder's.
fn stray_files(dataset: &Dataset, manifest: &Manifest, found: Vec<TableFile>) -> Result<Vec<Error>> {
    let of_model = ModelFolder::current(dataset).tables_of_any_model().files()?;
    let known: HashSet<_> = Block::all(&manifest.runs())
        .iter()
        .flat_map(|(block, _)| dataset.block_files(block))
        .chain(of_model)
        .chain(evaluate::model_table_files(dataset))
        .map(|file| file.location.to_string())
        .collect();
    let stray = |TableFile { location: path, .. }| {
        let fix = "move it out of the catalog; if it is a run of this pipeline, add its seed and `run` again";
        Error::file(path, "it belongs to no run of this folder").with_fix(fix)
    };
    Ok(found
        .into_iter()
        .filter(|file| !known.contains(&file.location.to_string()) && file.location.exists())
        .map(stray)
        .collect())
}

/// An error for the pipeline's record and for the report, if they fail their checksums.
fn changed_texts(dataset: &Dataset) -> Result<Vec<Error>> {
    let texts = [(PIPELINE_RECORD, RUN_AGAIN), (crate::report::PAGE, "`psistream report` writes it again")];
    let mut errors = Vec::new();
    for (name, fix) in texts {
        let path = dataset.root.join(name);
        if path.read()?.is_some_and(|bytes| checksum::check(&bytes) == Checksum::Invalid) {
            errors.push(Error::file(path, checksum::MISMATCH).with_fix(fix));
        }
    }
    Ok(errors)
}

/// Writes the report into `out`, or else into the folder itself. If that is read-only, it writes into
/// `<its name>-report` in the current folder. Returns the page's path. It also brings any dataset card up to date.
pub(crate) fn report(dataset: &Dataset, out: Option<&Path>, monitor: &Monitor) -> Result<PathBuf> {
    let _span = tracing::info_span!("report").entered();
    let out = match out {
        Some(out) => Location::new(out),
        None if dataset.root.is_writable() => dataset.root.clone(),
        None => Location::new(format!("{}-report", crate::paths::name(dataset.root.path()))),
    };
    let dataset = dataset.clone();
    if dataset.root.is_writable() {
        crate::report::write_dataset_card(&dataset)?;
    }
    block_on(1, async || monitor.unless_stopped(compute(move || crate::report::write(&dataset, &out))).await?)
}
