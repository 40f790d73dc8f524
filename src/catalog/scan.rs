//! Presents a table's files to DataFusion as one table.
//!
//! Each file is read whole and checked, so a query never sees half of a file that a live run is replacing. A
//! filter on `run_id` skips the files that hold none of its runs, without opening them.

use std::collections::HashSet;
use std::sync::Arc;

use arrow_select::concat::concat_batches;
use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::catalog::{Session, TableProvider};
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::{BinaryExpr, Expr, Operator, TableProviderFilterPushDown, TableType};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::stream::RecordBatchReceiverStreamBuilder;
use datafusion::physical_plan::streaming::{PartitionStream, StreamingTableExec};
use itertools::Itertools;

use super::TablePart;

/// Small files are joined into batches of at least this many rows.
const BATCH_ROWS: usize = 1024;
/// Up to this many files are read by one thread, so a plain `SELECT` lists a small dataset in the order of its runs.
const FILES_PER_THREAD: usize = 64;

/// A whole table, or one partition of a scan: the files that one thread reads, and the columns that it selects.
#[derive(Debug)]
pub(crate) struct TableScan {
    pub files: Vec<TablePart>,
    pub schema: SchemaRef,
}

#[async_trait::async_trait]
impl TableProvider for TableScan {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    /// DataFusion still applies each filter to the rows that are read.
    fn supports_filters_pushdown(&self, filters: &[&Expr]) -> Result<Vec<TableProviderFilterPushDown>> {
        let support = |filter: &&Expr| match run_ids(filter) {
            Some(_) => TableProviderFilterPushDown::Inexact,
            None => TableProviderFilterPushDown::Unsupported,
        };
        Ok(filters.iter().map(support).collect())
    }

    async fn scan(
        &self,
        session: &dyn Session,
        projection: Option<&[usize]>,
        filters: &[Expr],
        limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let schema =
            projection.map_or(Ok(self.schema.clone()), |columns| self.schema.project(columns).map(Arc::new))?;
        let allowed = filters.iter().filter_map(run_ids).collect_vec();
        let may_match = |part: &&TablePart| allowed.iter().all(|ids| part.may_hold_any(ids));
        let files = self.files.iter().filter(may_match).collect_vec();
        let count = files.len();
        let threads = session.config().target_partitions().min(count.div_ceil(FILES_PER_THREAD)).max(1);
        let partition = |thread: usize| -> Arc<dyn PartitionStream> {
            let files =
                files[thread * count / threads..(thread + 1) * count / threads].iter().copied().cloned().collect();
            Arc::new(TableScan { files, schema: schema.clone() })
        };
        Ok(Arc::new(StreamingTableExec::try_new(
            schema.clone(),
            (0..threads).map(partition).collect(),
            None,
            [],
            false,
            limit,
        )?))
    }
}

/// The ids of the only runs whose rows can pass `filter`, or `None` if the filter does not restrict `run_id` to a
/// list.
fn run_ids(filter: &Expr) -> Option<HashSet<&str>> {
    fn literal(value: &Expr) -> Option<&str> {
        value.as_literal()?.try_as_str()?
    }
    let is_run_id = |value: &Expr| value.try_as_col().is_some_and(|column| column.name == "run_id");
    match filter {
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::Eq, right }) if is_run_id(left) => {
            Some([literal(right)?].into())
        }
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::Or, right }) => {
            let mut ids = run_ids(left)?;
            ids.extend(run_ids(right)?);
            Some(ids)
        }
        Expr::InList(test) if is_run_id(&test.expr) && !test.negated => test.list.iter().map(literal).collect(),
        _ => None,
    }
}

impl PartitionStream for TableScan {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        let schema = self.schema.clone();
        let batches = self.files.clone().into_iter().batching(move |files| {
            let mut batches = Vec::new();
            let mut rows = 0;
            for file in files {
                match (file.read)(schema.fields()) {
                    Ok(read) => {
                        rows += read.iter().map(RecordBatch::num_rows).sum::<usize>();
                        batches.extend(read);
                    }
                    Err(error) => return Some(Err(DataFusionError::IoError(std::io::Error::other(error)))),
                }
                if rows >= BATCH_ROWS {
                    break;
                }
            }
            // Joining the batches of a large file would only copy them.
            let joined = || Ok(if rows >= 4 * BATCH_ROWS { batches } else { vec![concat_batches(&schema, &batches)?] });
            (rows > 0).then(joined)
        });
        let mut stream = RecordBatchReceiverStreamBuilder::new(self.schema.clone(), 2);
        let sender = stream.tx();
        stream.spawn_blocking(move || {
            // A query that has enough rows closes the channel.
            let _ = batches.flatten_ok().try_for_each(|batch| sender.blocking_send(batch));
            Ok(())
        });
        stream.build()
    }
}
