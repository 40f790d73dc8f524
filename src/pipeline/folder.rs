//! The commands that take an output folder as a whole: its dataset, its models and its report.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use itertools::Itertools;
use tokio_util::sync::CancellationToken;

use super::context::compute;
use crate::catalog::{self, TableFile};
use crate::dataset::{self, Dataset, Manifest, RECORD, Verdict};
use crate::durable;
use crate::error::{Error, Result};
use crate::learn::ModelFolder;
use crate::seal::{self, Seal};

/// The files that make up the folder's tables. A stray file beside them is not among them.
pub fn table_files(dataset: &Dataset) -> Result<Vec<TableFile>> {
    let runs = dataset.manifest()?.runs();
    // The files of format 1 do not name their case, and only the survey tells foreign ones.
    if runs.iter().any(|run| run.case.id.is_none()) {
        dataset.survey(&runs)?;
    }
    let of_runs = runs.iter().sorted_by_key(|run| &run.id).flat_map(|run| dataset.tables(run));
    Ok(of_runs.chain(ModelFolder::at(dataset).current_tables()?.files()?).collect())
}

/// Checks every file that an answer depends on.
pub fn verify(dataset: &Dataset) -> Result<Verdict> {
    // Listed before the manifest is read, since a writer lists a run before it writes it.
    let mut found = Vec::new();
    for table in catalog::tables() {
        found
            .extend(dataset.catalog.parts(table.name)?.iter().map(|part| dataset.catalog.file(table.name, part, None)));
    }
    let manifest = dataset.manifest()?;
    let mut verdict = dataset::verify(dataset, &manifest)?;
    let models = ModelFolder::all(dataset).iter().flat_map(ModelFolder::verify).collect_vec();
    let errors = models.into_iter().chain(strays(dataset, &manifest, found)?).chain(changed_texts(dataset)?);
    verdict.findings.extend(errors.map(|error| error.to_string()));
    Ok(verdict)
}

/// Other tools would count these among the folder's rows.
fn strays(dataset: &Dataset, manifest: &Manifest, found: Vec<TableFile>) -> Result<Vec<Error>> {
    let of_model = ModelFolder::at(dataset).unowned_tables().files()?;
    let known: HashSet<_> =
        manifest.runs().iter().flat_map(|run| dataset.tables(run)).chain(of_model).map(|file| file.path).collect();
    let stray = |TableFile { path, .. }| {
        let fix = "move it out of the catalog; if it is a run of this pipeline, add its seed and `run` again";
        Error::File { path, cause: "it belongs to no run of this folder".into() }.with_fix(fix)
    };
    Ok(found.into_iter().filter(|file| !known.contains(&file.path) && file.path.exists()).map(stray).collect())
}

fn changed_texts(dataset: &Dataset) -> Result<Vec<Error>> {
    let texts = [
        (RECORD, "the pipeline's `run` command writes it again"),
        (crate::report::PAGE, "`psistream report` writes it again"),
    ];
    let mut errors = Vec::new();
    for (name, fix) in texts {
        let path = dataset.path.join(name);
        if durable::read(&path)?.is_some_and(|bytes| seal::check(&bytes) == Seal::Broken) {
            errors.push(Error::File { path, cause: seal::BROKEN.into() }.with_fix(fix));
        }
    }
    Ok(errors)
}

/// `psistream report`. It writes into `out`, or else into the folder itself or, if that is read-only, into
/// `<its name>-report` here. Returns the page's path.
pub async fn report(folder: &Path, out: Option<&Path>, stop: CancellationToken) -> Result<PathBuf> {
    let folder = folder.to_path_buf();
    let out = match out {
        Some(out) => out.into(),
        None if crate::paths::is_writable(&folder) => folder.clone(),
        None => format!("{}-report", crate::paths::name(&folder)).into(),
    };
    stop.run_until_cancelled(compute(move || crate::report::write(&folder, &out))).await.ok_or(Error::Stopped)?
}
