//! The Parquet tables of an output folder: `catalog/<table>/<part>.parquet`.
//!
//! A file without its footer would break every wildcard read, so each run has one file in each
//! table, and it is replaced whole.

mod rows;
#[cfg(feature = "sql")]
mod scan;
#[cfg(feature = "sql")]
pub mod sql;

use std::path::{Path, PathBuf};

use arrow::array::{RecordBatch, RecordBatchReader};
use arrow::datatypes::{FieldRef, Schema};
use bytes::Bytes;
use itertools::Itertools;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use parquet::arrow::arrow_writer::ArrowWriterOptions;
use parquet::arrow::{ArrowWriter, ProjectionMask};
use parquet::file::metadata::KeyValue;
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_arrow::schema::{SchemaLike, TracingOptions};

use crate::durable;
use crate::error::{At, Result};
pub use rows::{
    EvaluationPdfRow, EvaluationRow, EvaluationSpectrumRow, RunRow, SnapshotRow, SpectrumRow, Status, TrainingRow,
};

/// In each footer: the length of the data before it, and its CRC-32C. The Rust writer adds no page checksums.
const CHECKSUM: &str = "psistream.crc32c";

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

pub fn tables() -> [Table; 7] {
    fn table<R: Row + schemars::JsonSchema>() -> Table {
        Table { name: R::TABLE, schema: Schema::new(R::fields()), description: schemars::schema_for!(R) }
    }
    [
        table::<RunRow>(),
        table::<SnapshotRow>(),
        table::<SpectrumRow>(),
        table::<TrainingRow>(),
        table::<EvaluationRow>(),
        table::<EvaluationSpectrumRow>(),
        table::<EvaluationPdfRow>(),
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

    /// Replaces one file durably.
    pub fn write<R: Row + Serialize>(&self, part: &str, rows: impl IntoIterator<Item = R>) -> Result<()> {
        let (path, fields) = (self.path::<R>(part), R::fields());
        // Most files have a few rows, and then a reader's time goes into the footer.
        let properties = WriterProperties::builder()
            .set_statistics_enabled(EnabledStatistics::None)
            .set_offset_index_disabled(true)
            .set_dictionary_enabled(R::TABLE == SpectrumRow::TABLE)
            .set_column_dictionary_enabled("power".into(), false);
        let options = ArrowWriterOptions::new().with_properties(properties.build()).with_skip_arrow_metadata(true);
        let mut writer =
            ArrowWriter::try_new_with_options(Vec::new(), Schema::new(fields.clone()).into(), options).at(&path)?;
        for rows in &rows.into_iter().chunks(4096) {
            writer.write(&serde_arrow::to_record_batch(&fields, &rows.collect_vec()).at(&path)?).at(&path)?;
        }
        writer.flush().at(&path)?;
        writer.sync().at(&path)?;
        let checksum = format!("{} {}", writer.inner().len(), crc32c::crc32c(writer.inner()));
        writer.append_key_value_metadata(KeyValue::new(CHECKSUM.into(), checksum));
        durable::write(&path, &writer.into_inner().at(&path)?)
    }

    /// No rows if the file is not there.
    pub fn read<R: Row>(&self, part: &str) -> Result<Vec<R>> {
        let path = self.path::<R>(part);
        let batches = read_columns(&path, &R::fields())?;
        batches.iter().map(|batch| serde_arrow::from_record_batch::<Vec<R>>(batch).at(&path)).flatten_ok().collect()
    }
}

/// Checks a file, and reads `fields` of it in that order.
fn read_columns(path: &Path, fields: &[FieldRef]) -> Result<Vec<RecordBatch>> {
    let Some(bytes) = durable::read(path)?.map(Bytes::from) else { return Ok(Vec::new()) };
    let builder = ParquetRecordBatchReaderBuilder::try_new(bytes.clone()).at(path)?;
    let is_sound = || {
        let entry =
            builder.metadata().file_metadata().key_value_metadata()?.iter().find(|entry| entry.key == CHECKSUM)?;
        let (len, checksum) = entry.value.as_ref()?.split_once(' ')?;
        (crc32c::crc32c(bytes.get(..len.parse().ok()?)?) == checksum.parse::<u32>().ok()?).then_some(())
    };
    is_sound().ok_or("it fails its checksum").at(path)?;
    let names = || fields.iter().map(|field| field.name().as_str());
    let wanted = ProjectionMask::columns(builder.parquet_schema(), names());
    let reader = builder.with_projection(wanted).build().at(path)?;
    let order: Vec<_> = names().map(|name| reader.schema().index_of(name)).try_collect().at(path)?;
    reader.map(|batch| batch?.project(&order)).try_collect().at(path)
}
