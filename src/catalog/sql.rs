//! Read-only SQL over the catalog, through DataFusion.

use std::sync::Arc;

use arrow_array::RecordBatch;
use datafusion::catalog::Session;
use datafusion::error::DataFusionError;
use datafusion::execution::disk_manager::{DiskManagerBuilder, DiskManagerMode};
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::execution::{SessionStateBuilder, SessionStateDefaults};
use datafusion::physical_plan::execute_stream;
use datafusion::prelude::{SQLOptions, SessionConfig, SessionContext};
use futures::StreamExt;
use itertools::Itertools;

use super::scan::TableScan;
use super::{TableDescription, TablePart};
use crate::error::{Error, Result};

/// The stack size of a query's threads. DataFusion recurses once for each term of a long `a OR b OR …`.
const STACK_BYTES: usize = 128 << 20;

/// Runs `sql` over the `parts` of `tables`, and passes the result to `on_batch` a batch at a time. There is always at least one batch, so that an
/// empty result still names its columns. Joins, sorts and groups may use `memory_bytes` in all.
pub(crate) fn query(
    tables: Vec<TableDescription>,
    parts: Vec<TablePart>,
    sql: &str,
    memory_bytes: usize,
    on_batch: impl FnMut(RecordBatch) -> Result<()> + Send,
) -> Result<()> {
    let run = || {
        let mut runtime = tokio::runtime::Builder::new_multi_thread();
        runtime.worker_threads(rayon::current_num_threads()).thread_stack_size(STACK_BYTES).enable_all();
        runtime.build().map_err(Error::failed)?.block_on(execute(tables, parts, sql, memory_bytes, on_batch))
    };
    std::thread::scope(|scope| {
        let planner = std::thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, run);
        planner.map_err(Error::failed)?.join().map_err(|_| Error::bug())?
    })
}

async fn execute(
    tables: Vec<TableDescription>,
    parts: Vec<TablePart>,
    sql: &str,
    memory_bytes: usize,
    mut on_batch: impl FnMut(RecordBatch) -> Result<()>,
) -> Result<()> {
    let config = SessionConfig::new().with_target_partitions(rayon::current_num_threads());
    // Spilling would only trade the bound on memory for a full disk.
    let no_disk = DiskManagerBuilder::default().with_mode(DiskManagerMode::Disabled);
    let runtime = RuntimeEnvBuilder::new().with_memory_limit(memory_bytes, 1.0).with_disk_manager_builder(no_disk);
    // All of DataFusion's functions, but not its readers of other files, which would only add to the binary.
    let state = SessionStateBuilder::new()
        .with_config(config)
        .with_runtime_env(runtime.build_arc().map_err(explain)?)
        .with_expr_planners(SessionStateDefaults::default_expr_planners())
        .with_scalar_functions(SessionStateDefaults::default_scalar_functions())
        .with_aggregate_functions(SessionStateDefaults::default_aggregate_functions())
        .with_window_functions(SessionStateDefaults::default_window_functions())
        .with_table_function_list(SessionStateDefaults::default_table_functions())
        .build();
    let context = SessionContext::new_with_state(state);
    let mut by_table = parts.into_iter().into_group_map_by(|part| part.table);
    for table in tables {
        let files = TableScan { files: by_table.remove(table.name).unwrap_or_default(), schema: table.schema.into() };
        context.register_table(table.name, Arc::new(files)).map_err(explain)?;
    }
    let read_only = SQLOptions::new().with_allow_ddl(false).with_allow_dml(false).with_allow_statements(false);
    let state = context.state();
    let plan = state.create_logical_plan(sql).await.map_err(explain)?;
    read_only.verify_plan(&plan).map_err(explain)?;
    let plan = Session::create_physical_plan(&state, &plan).await.map_err(explain)?;
    let mut batches = execute_stream(plan, state.task_ctx()).map_err(explain)?;
    let first = batches.next().await.unwrap_or_else(|| Ok(RecordBatch::new_empty(batches.schema())));
    on_batch(first.map_err(explain)?)?;
    while let Some(batch) = batches.next().await {
        on_batch(batch.map_err(explain)?)?;
    }
    Ok(())
}

fn explain(error: DataFusionError) -> Error {
    let message = error.strip_backtrace();
    match error.find_root() {
        DataFusionError::IoError(_) => {
            Error::Failed(format!("{message}\n  fix: `psistream verify` names damaged files"))
        }
        DataFusionError::ResourcesExhausted(_) => Error::input(
            "the query needs more memory than it may use",
            "check that each join has its condition; select fewer rows or columns; or raise `--memory-mib`",
        ),
        _ => Error::input(
            message,
            "give one SELECT statement; without SQL, `psistream query` lists the tables and columns",
        ),
    }
}
