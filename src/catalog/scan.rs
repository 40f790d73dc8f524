//! A table's files as a DataFusion table.
//!
//! DataFusion's own reader makes several asynchronous requests for each file, which is most of a
//! query's time when files are many and small. This one reads each whole and checks it, so it also
//! never sees half of a file that a live run is replacing.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::compute::concat_batches;
use arrow::datatypes::SchemaRef;
use datafusion::catalog::{Session, TableProvider};
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::{Expr, TableType};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::{PartitionStream, StreamingTableExec};
use itertools::Itertools;

use super::TableFile;

/// Small files are joined into batches of at least this many rows.
const BATCH_ROWS: usize = 1024;

/// A whole table, or the files that one thread reads of it and the columns that it takes.
#[derive(Debug)]
pub struct Files {
    pub files: Vec<TableFile>,
    pub schema: SchemaRef,
}

#[async_trait::async_trait]
impl TableProvider for Files {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    async fn scan(
        &self,
        session: &dyn Session,
        projection: Option<&[usize]>,
        _: &[Expr],
        limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let schema =
            projection.map_or(Ok(self.schema.clone()), |columns| self.schema.project(columns).map(Arc::new))?;
        let count = self.files.len();
        let threads = session.config().target_partitions().min(count.div_ceil(64)).max(1);
        let share = |thread: usize| -> Arc<dyn PartitionStream> {
            let files = self.files[thread * count / threads..(thread + 1) * count / threads].to_vec();
            Arc::new(Files { files, schema: schema.clone() })
        };
        Ok(Arc::new(StreamingTableExec::try_new(
            schema.clone(),
            (0..threads).map(share).collect(),
            None,
            [],
            false,
            limit,
        )?))
    }
}

impl PartitionStream for Files {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        let schema = self.schema.clone();
        let batches = self.files.clone().into_iter().batching(move |files| {
            let mut batches = Vec::new();
            let mut rows = 0;
            for file in files {
                match file.read_columns(schema.fields()) {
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
            (rows > 0).then(|| Ok(concat_batches(&schema, &batches)?))
        });
        Box::pin(RecordBatchStreamAdapter::new(self.schema.clone(), futures::stream::iter(batches)))
    }
}
