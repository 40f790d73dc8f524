//! The Parquet tables of an output folder: `catalog/<table>/<part>.parquet`.
//!
//! A file without its footer would break every wildcard read, so each run has one file in each
//! table, and it is replaced whole.

mod rows;
#[cfg(feature = "sql")]
pub mod sql;

use std::fs::File;
use std::path::{Path, PathBuf};

use arrow::datatypes::{FieldRef, Schema};
use parquet::arrow::arrow_reader::{ArrowReaderOptions, ParquetRecordBatchReaderBuilder};
use parquet::arrow::arrow_writer::ArrowWriterOptions;
use parquet::arrow::{ArrowWriter, ProjectionMask};
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_arrow::schema::{SchemaLike, TracingOptions};

use crate::durable::{self, Commit};
use crate::error::{At, Result};
pub use rows::{EvaluationRow, RunRow, SnapshotRow, SpectrumRow, Status, TrainingRow};

/// A row of a table. A struct with only some of its columns reads only those.
pub trait Row: DeserializeOwned {
    const TABLE: &'static str;

    fn fields() -> Vec<FieldRef> {
        let options = TracingOptions::default().strings_as_large_utf8(false);
        Vec::from_type::<Self>(options).expect("rows are flat structs")
    }
}

pub struct Table {
    pub name: &'static str,
    pub schema: Schema,
    /// The JSON Schema of a row, which holds each column's description.
    pub description: schemars::Schema,
}

pub fn tables() -> [Table; 5] {
    fn table<R: Row + schemars::JsonSchema>() -> Table {
        Table { name: R::TABLE, schema: Schema::new(R::fields()), description: schemars::schema_for!(R) }
    }
    [
        table::<RunRow>(),
        table::<SnapshotRow>(),
        table::<SpectrumRow>(),
        table::<TrainingRow>(),
        table::<EvaluationRow>(),
    ]
}

#[derive(Clone)]
pub struct Catalog(PathBuf);

impl Catalog {
    pub fn of(output: &Path) -> Self {
        Self(output.join("catalog"))
    }

    pub fn path<R: Row>(&self, part: &str) -> PathBuf {
        self.0.join(R::TABLE).join(format!("{part}.parquet"))
    }

    pub fn stage<R: Row + Serialize>(&self, commit: &mut Commit, part: &str, rows: &[R]) -> Result<()> {
        let path = self.path::<R>(part);
        let batch = serde_arrow::to_record_batch(&R::fields(), &rows).at(&path)?;
        // Most files have a few rows, where every reader's time goes into the footer.
        let properties = WriterProperties::builder()
            .set_statistics_enabled(EnabledStatistics::None)
            .set_dictionary_enabled(rows.len() > 16);
        let options = ArrowWriterOptions::new().with_properties(properties.set_offset_index_disabled(true).build());
        let mut writer =
            ArrowWriter::try_new_with_options(Vec::new(), batch.schema(), options.with_skip_arrow_metadata(true))
                .at(&path)?;
        writer.write(&batch).at(&path)?;
        commit.write(&path, &writer.into_inner().at(&path)?)
    }

    /// No rows if the file is not there.
    pub fn read<R: Row>(&self, part: &str) -> Result<Vec<R>> {
        let path = self.path::<R>(part);
        let Some(file) = durable::unless_absent(File::open(&path)).at(&path)? else { return Ok(Vec::new()) };
        let options = ArrowReaderOptions::new().with_skip_arrow_metadata(true);
        let builder = ParquetRecordBatchReaderBuilder::try_new_with_options(file, options).at(&path)?;
        let fields = R::fields();
        let wanted =
            ProjectionMask::columns(builder.parquet_schema(), fields.iter().map(|field| field.name().as_str()));
        let mut rows = Vec::new();
        for batch in builder.with_projection(wanted).build().at(&path)? {
            rows.extend(serde_arrow::from_record_batch::<Vec<R>>(&batch.at(&path)?).at(&path)?);
        }
        Ok(rows)
    }
}
