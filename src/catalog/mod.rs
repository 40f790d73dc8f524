//! The Parquet tables of an output folder: `catalog/<table>/<part>.parquet`.
//!
//! A file without its footer would break every wildcard read, so each run has one file in each
//! table, and it is replaced whole. Its footer holds a seal, and the id of the case or the model that it
//! belongs to. A new column must be nullable, and then older files read as null there.

mod rows;
#[cfg(feature = "sql")]
mod scan;
#[cfg(feature = "sql")]
pub mod sql;

use std::path::{Path, PathBuf};

use arrow::array::{RecordBatch, RecordBatchOptions, new_null_array};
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
use crate::seal::{self, Seal};
pub use rows::{
    EvaluationPdfRow, EvaluationRow, EvaluationSpectrumRow, RunRow, SnapshotRow, SpectrumRow, Status, TrainingRow,
};

/// Keys of the footer.
const OWNER: &str = "psistream.owner";
const SEAL: &str = "psistream.checksum";
/// In place of both in format 1: the length of the data before the footer, and its CRC-32C.
const DATA_CHECKSUM: &str = "psistream.crc32c";

/// The part of `runs` and `snapshots` in which a model's folder describes the dataset that it was trained from.
pub const TRAINING_DATASET: &str = "train.dataset";
pub const FOREIGN: &str = "it belongs to another dataset or model, with other settings";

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

    pub fn file(&self, table: &'static str, part: &str, owner: Option<&str>) -> TableFile {
        TableFile { table, path: self.0.join(table).join(format!("{part}.parquet")), owner: owner.map(String::from) }
    }

    /// The parts that a `*.parquet` pattern finds of a table, in order.
    pub fn parts(&self, table: &str) -> Result<Vec<String>> {
        let folder = self.0.join(table);
        let entries = durable::unless_absent(folder.read_dir()).at(&folder)?.into_iter().flatten();
        let names: Vec<_> = entries.map_ok(|entry| entry.file_name()).try_collect().at(&folder)?;
        let part = |name: &std::ffi::OsString| Some(name.to_string_lossy().strip_suffix(".parquet")?.to_string());
        // Hidden ones are temporary, or the `._name` files that macOS leaves on shared disks.
        Ok(names.iter().filter_map(part).filter(|part| !part.starts_with('.')).sorted().collect())
    }
}

/// One file of a table.
#[derive(Clone, Debug)]
pub struct TableFile {
    pub table: &'static str,
    pub path: PathBuf,
    /// The id of its case or model; `None` in a folder of format 1, which has no ids.
    pub owner: Option<String>,
}

impl TableFile {
    /// Replaces it durably.
    pub fn write<R: Row + Serialize>(&self, rows: impl IntoIterator<Item = R>) -> Result<()> {
        let path = &self.path;
        let fields = R::fields();
        // Most files have a few rows, and then a reader's time goes into the footer.
        let properties = WriterProperties::builder()
            .set_statistics_enabled(EnabledStatistics::None)
            .set_offset_index_disabled(true)
            .set_dictionary_enabled(R::TABLE == SpectrumRow::TABLE)
            .set_column_dictionary_enabled("power".into(), false);
        let options = ArrowWriterOptions::new().with_properties(properties.build()).with_skip_arrow_metadata(true);
        let mut writer =
            ArrowWriter::try_new_with_options(Vec::new(), Schema::new(fields.clone()).into(), options).at(path)?;
        for rows in &rows.into_iter().chunks(4096) {
            writer.write(&serde_arrow::to_record_batch(&fields, &rows.collect_vec()).at(path)?).at(path)?;
        }
        writer.append_key_value_metadata(KeyValue::new(OWNER.into(), self.owner.clone()));
        writer.append_key_value_metadata(KeyValue::new(SEAL.into(), seal::blank()));
        durable::write(path, &seal::seal(writer.into_inner().at(path)?))
    }

    /// No rows if the file is not there.
    pub fn read<R: Row>(&self) -> Result<Vec<R>> {
        let rows = |batch| serde_arrow::from_record_batch::<Vec<R>>(batch).at(&self.path);
        self.read_columns(&R::fields())?.iter().map(rows).flatten_ok().collect()
    }

    /// Checks every byte, and that it is its owner's. A file that is not there passes.
    pub fn check(&self) -> Result<()> {
        self.read_columns(&[]).map(drop)
    }

    /// Checks the file, and reads `fields` of it in that order.
    fn read_columns(&self, fields: &[FieldRef]) -> Result<Vec<RecordBatch>> {
        let path = &self.path;
        let Some(bytes) = durable::read(path)?.map(Bytes::from) else { return Ok(Vec::new()) };
        let seal = seal::check(&bytes);
        if seal == Seal::Broken {
            return Err(seal::BROKEN).at(path);
        }
        let builder = ParquetRecordBatchReaderBuilder::try_new(bytes.clone()).at(path)?;
        let entries = builder.metadata().file_metadata().key_value_metadata();
        let footer = |key: &str| entries?.iter().find(|entry| entry.key == key)?.value.as_deref();
        let has_sound_data = |(len, checksum): (&str, &str)| {
            Some(crc32c::crc32c(bytes.get(..len.parse().ok()?)?) == checksum.parse::<u32>().ok()?)
        };
        if seal == Seal::Absent
            && footer(DATA_CHECKSUM).and_then(|text| has_sound_data(text.split_once(' ')?)) != Some(true)
        {
            return Err(seal::BROKEN).at(path);
        }
        if self.owner.is_some() && footer(OWNER) != self.owner.as_deref() {
            return Err(FOREIGN).at(path);
        }
        let wanted =
            ProjectionMask::columns(builder.parquet_schema(), fields.iter().map(|field| field.name().as_str()));
        let schema = std::sync::Arc::new(Schema::new(fields));
        let complete = |batch: RecordBatch| {
            let column = |field: &FieldRef| {
                let held = batch.column_by_name(field.name()).cloned();
                held.unwrap_or_else(|| new_null_array(field.data_type(), batch.num_rows()))
            };
            let options = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
            RecordBatch::try_new_with_options(schema.clone(), fields.iter().map(column).collect(), &options)
        };
        builder.with_projection(wanted).build().at(path)?.map(|batch| complete(batch?)).try_collect().at(path)
    }
}
