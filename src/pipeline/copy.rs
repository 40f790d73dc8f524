//! Chooses runs by SQL, and copies them into a dataset of their own.

use std::collections::HashSet;

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::DataType;
use itertools::Itertools;

use super::folder::query;
use super::monitor::{Monitor, StageProgress};
use super::summary::Summary;
use super::threads::on_pool;
use crate::config::check_disk;
use crate::dataset::{Additions, Dataset};
use crate::error::{Error, Result};
use crate::simulation::{Case, RunList};
use crate::{memory, paths, report};

/// The memory that the query may use.
const QUERY_BYTES: u64 = 2 << 30;
const EXAMPLE: &str = "give a query such as \"SELECT run_id FROM runs WHERE status = 'complete'\"";

/// Those of the `runs` of `dataset` whose `run_id` the query `sql` returns.
pub(super) fn select_runs(dataset: &Dataset, runs: &RunList, sql: &str) -> Result<RunList> {
    let mut ids = HashSet::new();
    query(dataset, runs, sql, QUERY_BYTES, |batch: RecordBatch| {
        let column = batch.column_by_name("run_id").ok_or(Error::input("the query returns no `run_id`", EXAMPLE))?;
        let column = arrow::compute::cast(column, &DataType::Utf8).map_err(Error::failed)?;
        ids.extend(column.as_string::<i32>().iter().flatten().map(String::from));
        Ok(())
    })?;
    let selected = runs.filter(|_, key| ids.contains(&key.id));
    selected.keys().for_each(|key| _ = ids.remove(&key.id));
    match ids.into_iter().min() {
        Some(id) => {
            Err(Error::input(format!("the query returns {id:?}, which is no run of {}", dataset.root), EXAMPLE))
        }
        None if selected.is_empty() => {
            let fix = format!("try it with `psistream query {}`", dataset.root);
            Err(Error::input("the query returns no run", fix))
        }
        None => Ok(selected),
    }
}

/// Does the work of `psistream copy`, and resumes from whatever `output` holds already.
pub(crate) fn copy(source: &Dataset, sql: Option<&str>, output: &Dataset, monitor: &Monitor) -> Result<Summary> {
    if paths::resolved(output.root.path()).starts_with(paths::resolved(source.root.path())) {
        return Err(Error::input(format!("{} cannot be copied into itself", source.root), "give another `--out`"));
    }
    let all = source.manifest_with_runs()?.into_runs();
    let originals = sql.map_or(Ok(all.clone()), |sql| select_runs(source, &all, sql))?;
    let outcomes = source.finished_outcomes(&originals)?;
    let (manifest, inputs) = source.manifest_of_copy(&originals)?;
    // A folder that cannot take these runs is refused before anything is written.
    let planned = output.manifest_with(&manifest)?.runs_of(&manifest);
    let searches = |dataset: &Dataset, runs: &RunList, run: usize| {
        dataset.snapshots(&runs.get(run)).ok().map(|rows| rows.iter().map(|row| row.halo_overdensity).collect_vec())
    };
    // A run is copied again if its halos have been searched for since.
    let is_current = |run: usize| searches(source, &originals, run) == searches(output, &planned, run);
    let copied = output.outcomes(&planned)?;
    let to_do = (0..planned.len()).filter(|&run| copied[run].is_none() || !is_current(run)).collect_vec();
    check_disk(&planned.select(to_do.iter().copied()), output)?;
    let additions = Additions { manifest: &manifest, inputs: &inputs, record: None };
    let copies = output.create_or_extend(&additions, &|| monitor.is_stopping())?.runs_of(&manifest);

    let stage = monitor.add(StageProgress::new("copy", "runs", copies.len() - to_do.len(), copies.len()));
    let copy_run = |&run: &usize| {
        monitor.check_not_stopping()?;
        on_pool(|| output.copy_run(source, &originals.get(run), &copies.get(run))).inspect(|()| stage.advance())
    };
    let largest = copies.cases().map(Case::snapshot_bytes).fold(1, usize::max);
    output.commit_after(
        memory::par_map_bounded(&to_do, ((256 << 20) / largest).min(64), copy_run).collect::<Result<()>>(),
    )?;
    report::write_dataset_card(output)?;
    // Advice on unresolved runs is for the pipeline that made them.
    Ok(Summary { advice: Vec::new(), ..Summary::new(&copies, &outcomes, output, None) })
}
