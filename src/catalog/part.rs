//! The parts that a query reads a table from.

use std::collections::HashSet;
use std::sync::Arc;

use arrow_array::RecordBatch;
use arrow_schema::FieldRef;

use super::TableFile;
use crate::error::Result;

type ReadColumns = dyn Fn(&[FieldRef]) -> Result<Vec<RecordBatch>> + Send + Sync;

/// Some rows of a table, which are read from a file or worked out when they are asked for.
#[derive(Clone)]
pub(crate) struct TablePart {
    pub table: &'static str,
    /// The runs that its rows can belong to, where that is known. A query for other runs skips it.
    pub run_ids: Option<Arc<[String]>>,
    /// Gives these columns of the rows.
    pub read: Arc<ReadColumns>,
}

impl TablePart {
    pub(crate) fn new(
        table: &'static str,
        read: impl Fn(&[FieldRef]) -> Result<Vec<RecordBatch>> + Send + Sync + 'static,
    ) -> Self {
        Self { table, run_ids: None, read: Arc::new(read) }
    }

    pub(crate) fn may_hold_any(&self, wanted: &HashSet<&str>) -> bool {
        self.run_ids.as_ref().is_none_or(|ids| ids.iter().any(|id| wanted.contains(id.as_str())))
    }
}

impl From<TableFile> for TablePart {
    fn from(file: TableFile) -> Self {
        Self::new(file.table, move |fields| file.read_columns(fields))
    }
}

impl std::fmt::Debug for TablePart {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.debug_tuple("TablePart").field(&self.table).finish()
    }
}
