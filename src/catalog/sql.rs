//! Read-only SQL over the catalog, through DataFusion.

use std::sync::Arc;

use arrow::array::RecordBatch;
use datafusion::error::DataFusionError;
use datafusion::prelude::{SQLOptions, SessionConfig, SessionContext};

use super::scan::Folder;
use super::{Catalog, tables};
use crate::error::{Error, Result};

/// The result has at least one batch, so that an empty one still names its columns.
pub async fn query(catalog: &Catalog, sql: &str) -> Result<Vec<RecordBatch>> {
    let config = SessionConfig::new().with_target_partitions(rayon::current_num_threads());
    let context = SessionContext::new_with_config(config);
    for table in tables() {
        let folder = Folder { path: catalog.0.join(table.name), schema: table.schema.into() };
        context.register_table(table.name, Arc::new(folder)).map_err(explain)?;
    }
    let read_only = SQLOptions::new().with_allow_ddl(false).with_allow_dml(false).with_allow_statements(false);
    let frame = context.sql_with_options(sql, read_only).await.map_err(explain)?;
    let empty = RecordBatch::new_empty(frame.schema().inner().clone());
    let batches = frame.collect().await.map_err(explain)?;
    Ok(if batches.is_empty() { vec![empty] } else { batches })
}

fn explain(error: DataFusionError) -> Error {
    let message = error.strip_backtrace();
    match error.find_root() {
        DataFusionError::IoError(_) => {
            Error::Failed(format!("{message}\n  fix: `psistream verify` names damaged files"))
        }
        _ => Error::input(
            message,
            "give one SELECT statement; without SQL, `psistream query` lists the tables and columns",
        ),
    }
}
