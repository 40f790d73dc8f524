//! The Parquet tables of an output folder: `catalog/<table>/<part>.parquet`.
//!
//! A file without its footer would break every wildcard read, so a file is always replaced whole. Its
//! footer holds a checksum, and the id of the case or the model that it belongs to. A new
//! column must be nullable, so that older files can read as null in it.

mod part;
mod rows;
#[cfg(feature = "sql")]
mod scan;
#[cfg(feature = "sql")]
pub(crate) mod sql;

use std::sync::Arc;

use arrow_array::{RecordBatch, RecordBatchOptions, new_null_array};
use arrow_schema::{ArrowError, DataType, FieldRef, Schema};
use bytes::Bytes;
use itertools::Itertools;
use parquet::arrow::arrow_reader::{ArrowReaderOptions, ParquetRecordBatchReaderBuilder};
use parquet::arrow::arrow_writer::ArrowWriterOptions;
use parquet::arrow::{ArrowWriter, ProjectionMask};
use parquet::file::metadata::KeyValue;
use parquet::file::metadata::ParquetStatisticsPolicy::SkipAll;
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_arrow::schema::{SchemaLike, TracingOptions};

use crate::error::{At, Error, Result};
use crate::storage::checksum::Checksum;
use crate::storage::{Location, checksum};
pub(crate) use part::TablePart;
pub(crate) use rows::{
    EvaluationPdfRow, EvaluationRow, EvaluationSpectrumRow, HaloRow, ProfileRow, RunRow, SnapshotRow, SpectrumRow,
    Status, TrainingRow,
};

/// The footer's keys for the id of the file's case or model, and for its checksum.
const OWNER: &str = "psistream.owner";
const CHECKSUM: &str = "psistream.checksum";
/// The only such key in format 1. Its value is the length of the data before the footer, and that data's CRC-32C.
const DATA_CHECKSUM: &str = "psistream.crc32c";

/// The name of the files in `runs` and `snapshots` that describe the dataset that a folder's model was trained on.
pub(crate) const TRAINING_DATASET: &str = "train.dataset";
/// The error for a file that is undamaged, but was written for another case or model.
pub(crate) const WRONG_OWNER: &str = "it belongs to another dataset or model, with other settings";

/// A row of a table. A struct that has only some of the table's columns reads only those columns.
pub(crate) trait Row: DeserializeOwned {
    const TABLE: &'static str;

    fn fields() -> Vec<FieldRef> {
        let options = TracingOptions::default().strings_as_large_utf8(false);
        Vec::from_type::<Self>(options).expect("rows are flat structs")
    }
}

/// Converts `rows` to a batch with these columns.
pub(crate) fn to_batch(fields: &[FieldRef], rows: &[impl Serialize]) -> Result<RecordBatch> {
    serde_arrow::to_record_batch(fields, &rows).map_err(Error::failed)
}

/// Picks the columns `fields` of `batch`, in that order. A column that it lacks is null.
pub(crate) fn with_columns(batch: &RecordBatch, fields: &[FieldRef]) -> Result<RecordBatch, ArrowError> {
    let column = |field: &FieldRef| {
        let stored = batch.column_by_name(field.name()).cloned();
        stored.unwrap_or_else(|| new_null_array(field.data_type(), batch.num_rows()))
    };
    let options = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
    RecordBatch::try_new_with_options(Arc::new(Schema::new(fields)), fields.iter().map(column).collect(), &options)
}

/// What one table of a catalog holds.
pub struct TableDescription {
    /// The table's name in SQL, which is also the name of its folder.
    pub name: &'static str,
    /// What one row stands for.
    pub row: String,
    /// Its columns, in order.
    pub columns: Vec<ColumnDescription>,
    pub(crate) schema: Schema,
}

/// What one column of a table holds.
#[derive(Serialize)]
pub struct ColumnDescription {
    /// Its name in SQL.
    pub name: String,
    /// Its Arrow type, such as `Float64`.
    #[serde(rename = "type")]
    pub data_type: String,
    /// Whether it may be null.
    pub nullable: bool,
    /// Its meaning, where the name does not say it all.
    pub description: Option<String>,
}

impl TableDescription {
    /// Describes the table of `R` from the doc comments of that struct.
    pub(crate) fn of<R: Row + schemars::JsonSchema>() -> Self {
        let docs = schemars::schema_for!(R).to_value();
        let description = |field: &FieldRef| docs["properties"][field.name()]["description"].as_str().map(String::from);
        let row = docs["description"].as_str().unwrap_or_default();
        Self::new(R::TABLE, row, R::fields().into_iter().map(|field| (field.clone(), description(&field))))
    }

    /// Describes a table from each column's field and meaning.
    pub(crate) fn new(
        name: &'static str,
        row: &str,
        columns: impl IntoIterator<Item = (FieldRef, Option<String>)>,
    ) -> Self {
        let describe = |(field, description): (FieldRef, _)| {
            let column = ColumnDescription {
                name: field.name().clone(),
                data_type: field.data_type().to_string(),
                nullable: field.is_nullable(),
                description,
            };
            (column, field)
        };
        let (columns, fields): (_, Vec<_>) = columns.into_iter().map(describe).unzip();
        Self { name, row: row.into(), columns, schema: Schema::new(fields) }
    }

    /// Each column's field and meaning.
    pub(crate) fn fields(&self) -> impl Iterator<Item = (FieldRef, Option<String>)> {
        self.schema.fields().iter().cloned().zip(self.columns.iter().map(|column| column.description.clone()))
    }
}

/// The tables of a folder's runs, and of its current model.
pub(crate) fn tables() -> [TableDescription; 9] {
    [
        TableDescription::of::<RunRow>(),
        TableDescription::of::<SnapshotRow>(),
        TableDescription::of::<SpectrumRow>(),
        TableDescription::of::<HaloRow>(),
        TableDescription::of::<ProfileRow>(),
        TableDescription::of::<TrainingRow>(),
        TableDescription::of::<EvaluationRow>(),
        TableDescription::of::<EvaluationSpectrumRow>(),
        TableDescription::of::<EvaluationPdfRow>(),
    ]
}

#[derive(Clone)]
pub(crate) struct Catalog(Location);

impl Catalog {
    pub(crate) fn of(output: &Location) -> Self {
        Self(output.join("catalog"))
    }

    pub(crate) fn file(&self, table: &'static str, part: &str, owner: Option<&str>) -> TableFile {
        TableFile { table, location: self.0.join(format!("{table}/{part}.parquet")), owner: owner.map(String::from) }
    }

    /// The sorted stems of the files that a `*.parquet` pattern finds in a table's folder.
    pub(crate) fn parts(&self, table: &str) -> Result<Vec<String>> {
        let names = self.0.join(table).list()?;
        let part = |name: &String| name.strip_suffix(".parquet").map(String::from);
        // Hidden files are temporary, or are the `._name` files that macOS leaves on shared disks.
        Ok(names.iter().filter_map(part).filter(|part| !part.starts_with('.')).sorted().collect())
    }
}

/// One file of a table.
#[derive(Clone, Debug)]
pub(crate) struct TableFile {
    pub table: &'static str,
    pub location: Location,
    /// The id of its case or model; `None` in a folder of format 1, which has no ids.
    pub owner: Option<String>,
}

impl TableFile {
    /// Replaces the file durably with one that holds `rows`.
    pub(crate) fn write<R: Row + Serialize>(&self, rows: &[R]) -> Result<()> {
        let fields = R::fields();
        self.location.write(&self.encode(&fields, rows.chunks(4096).map(|rows| to_batch(&fields, rows)))?)
    }

    /// The bytes of the file that holds `batches`, which have the columns `fields`.
    pub(crate) fn encode(
        &self,
        fields: &[FieldRef],
        batches: impl IntoIterator<Item = Result<RecordBatch>>,
    ) -> Result<Vec<u8>> {
        let location = &self.location;
        // A reader of a small file spends its time on the footer, which these options keep small.
        let properties = WriterProperties::builder()
            .set_statistics_enabled(EnabledStatistics::None)
            .set_offset_index_disabled(true)
            .set_dictionary_enabled(false);
        let repeats = |field: &&FieldRef| {
            *field.data_type() == DataType::Utf8 || ["snapshot", "k", "modes"].contains(&field.name().as_str())
        };
        let properties = fields.iter().filter(repeats).fold(properties, |properties, field| {
            properties.set_column_dictionary_enabled(field.name().as_str().into(), true)
        });
        let options = ArrowWriterOptions::new().with_properties(properties.build()).with_skip_arrow_metadata(true);
        let mut writer =
            ArrowWriter::try_new_with_options(Vec::new(), Schema::new(fields).into(), options).at(location)?;
        for batch in batches {
            writer.write(&batch?).at(location)?;
        }
        writer.append_key_value_metadata(KeyValue::new(OWNER.into(), self.owner.clone()));
        writer.append_key_value_metadata(KeyValue::new(CHECKSUM.into(), checksum::placeholder()));
        Ok(checksum::fill_in(writer.into_inner().at(location)?))
    }

    /// The file's last bytes, or `None` if it does not exist. They hold its checksum, and so change whenever it does.
    pub(crate) fn version(&self) -> Result<Option<Vec<u8>>> {
        /// Only the writer's name and three bytes for each column follow the checksum.
        const TAIL_BYTES: u64 = 1024;
        let Some(file) = self.location.open()? else { return Ok(None) };
        let size = file.size().at(&self.location)?;
        let mut tail = vec![0; size.min(TAIL_BYTES) as usize];
        file.read_exact_at(&mut tail, size.saturating_sub(TAIL_BYTES)).at(&self.location)?;
        Ok(Some(tail))
    }

    /// Checks the file and reads its rows. A file that does not exist has none.
    pub(crate) fn read<R: Row>(&self) -> Result<Vec<R>> {
        let rows = |batch| serde_arrow::from_record_batch::<Vec<R>>(batch).at(&self.location);
        self.read_columns(&R::fields())?.iter().map(rows).flatten_ok().collect()
    }

    /// Checks every byte of the file, and that it belongs to [`Self::owner`]. A file that does not exist passes.
    pub(crate) fn check(&self) -> Result<()> {
        self.read_columns(&[]).map(drop)
    }

    /// Checks the file, and reads the columns `fields` in that order. A column that the file lacks reads as null.
    pub(crate) fn read_columns(&self, fields: &[FieldRef]) -> Result<Vec<RecordBatch>> {
        let location = &self.location;
        let Some(bytes) = location.read()?.map(Bytes::from) else { return Ok(Vec::new()) };
        let state = checksum::check(&bytes);
        if state == Checksum::Invalid {
            return Err(checksum::MISMATCH).at(location);
        }
        let options = ArrowReaderOptions::new().with_encoding_stats_policy(SkipAll).with_size_stats_policy(SkipAll);
        let builder = ParquetRecordBatchReaderBuilder::try_new_with_options(bytes.clone(), options).at(location)?;
        let entries = builder.metadata().file_metadata().key_value_metadata();
        let footer = |key: &str| entries?.iter().find(|entry| entry.key == key)?.value.as_deref();
        let matches_data_checksum = |(len, checksum): (&str, &str)| {
            Some(crc32c::crc32c(bytes.get(..len.parse().ok()?)?) == checksum.parse::<u32>().ok()?)
        };
        if state == Checksum::Absent
            && footer(DATA_CHECKSUM).and_then(|text| matches_data_checksum(text.split_once(' ')?)) != Some(true)
        {
            return Err(checksum::MISMATCH).at(location);
        }
        if self.owner.is_some() && footer(OWNER) != self.owner.as_deref() {
            return Err(WRONG_OWNER).at(location);
        }
        let projection =
            ProjectionMask::columns(builder.parquet_schema(), fields.iter().map(|field| field.name().as_str()));
        builder
            .with_batch_size(8192)
            .with_projection(projection)
            .build()
            .at(location)?
            .map(|batch| with_columns(&batch?, fields))
            .try_collect()
            .at(location)
    }
}
