//! Read-only SQL over the catalog, through DataFusion.

use std::sync::Arc;

use arrow::array::RecordBatch;
use datafusion::datasource::MemTable;
use datafusion::datasource::file_format::parquet::ParquetFormat;
use datafusion::datasource::listing::{ListingOptions, ListingTable, ListingTableConfig, ListingTableUrl};
use datafusion::error::DataFusionError;
use datafusion::prelude::{SQLOptions, SessionConfig, SessionContext};

use super::{Catalog, tables};
use crate::error::{At, Error, Result};

/// The result has at least one batch, so that an empty one still names its columns.
pub async fn query(catalog: &Catalog, sql: &str) -> Result<Vec<RecordBatch>> {
    // A live run can replace a file between its being listed and read, which looks like damage.
    for _ in 0..4 {
        match attempt(catalog, sql).await {
            Err(Error::Failed(_)) => {}
            answer => return answer,
        }
    }
    attempt(catalog, sql).await
}

async fn attempt(catalog: &Catalog, sql: &str) -> Result<Vec<RecordBatch>> {
    // Statistics would open every file once more, and the files hold none.
    let config =
        SessionConfig::new().with_collect_statistics(false).with_target_partitions(rayon::current_num_threads());
    let context = SessionContext::new_with_config(config);
    for table in tables() {
        let (folder, schema) = (catalog.0.join(table.name), Arc::new(table.schema));
        if folder.is_dir() {
            // As a URL, so that `*` or `[` in a folder's name is not taken for a pattern.
            let url = url::Url::from_directory_path(folder.canonicalize().at(&folder)?)
                .map_err(|()| "not a folder")
                .at(&folder)?;
            let options = ListingOptions::new(Arc::new(ParquetFormat::default())).with_file_extension(".parquet");
            let listing = ListingTableConfig::new(ListingTableUrl::try_new(url, None).at(&folder)?);
            let listing = ListingTable::try_new(listing.with_listing_options(options).with_schema(schema));
            context.register_table(table.name, Arc::new(listing.at(&folder)?))
        } else {
            context.register_table(table.name, Arc::new(MemTable::try_new(schema, vec![vec![]]).at(&folder)?))
        }
        .at(&folder)?;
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
        DataFusionError::ParquetError(_) | DataFusionError::ObjectStore(_) | DataFusionError::IoError(_) => {
            Error::Failed(format!("{message}\n  fix: `psistream verify` names damaged files"))
        }
        _ => Error::input(
            message,
            "give one SELECT statement; without SQL, `psistream query` lists the tables and columns",
        ),
    }
}
