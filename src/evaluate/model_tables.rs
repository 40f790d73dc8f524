//! The tables over all of a folder's models: `models`, `all_training` and `all_evaluation`.
//!
//! They follow from the models' own files. A query works them out afresh, so they are right for a folder of any format
//! and while it trains. The commands that change a model also save them in the catalog, for other tools.

use std::sync::Arc;

use arrow_array::{ArrayRef, RecordBatch, StringArray};
use arrow_schema::{DataType, Field, FieldRef, Schema};
use itertools::Itertools;
use serde_json::{Value, json};

use super::comparison::{ModelRecord, of_each_model};
use crate::catalog::{self, EvaluationRow, Row, TableDescription, TableFile, TablePart, TrainingRow};
use crate::dataset::Dataset;
use crate::error::{Error, Result};
use crate::model::{ModelFolder, TrainSettings};

const MODELS: &str = "models";
const ALL_TRAINING: &str = "all_training";
const ALL_EVALUATION: &str = "all_evaluation";

/// A column of `models` that is no setting: its name, its type, its meaning and its value.
type ResultColumn = (&'static str, DataType, &'static str, fn(&ModelRecord) -> Value);

fn result_columns() -> [ResultColumn; 12] {
    use DataType::{Float64, Utf8};
    [
        ("status", Utf8, "trained, unfinished or diverged.", |model| json!(model.status())),
        ("validation_loss", Float64, "The data loss of its weights on the validation snapshots.", |model| {
            json!(model.validation_loss())
        }),
        (
            "validation_error",
            Float64,
            "The density error there, if a sweep had losses that cannot be compared.",
            |model| json!(model.card.validation_error),
        ),
        ("density_error", Float64, "The mean of that column of `evaluation`, for its own held-out runs.", |model| {
            json!(model.scores.of_model("density"))
        }),
        ("psi_error", Float64, "Likewise.", |model| json!(model.scores.of_model("psi"))),
        ("power_error", Float64, "Likewise.", |model| json!(model.scores.of_model("power"))),
        ("mass_error", Float64, "Likewise.", |model| json!(model.scores.of_model("mass"))),
        ("sp_residual", Float64, "Likewise.", |model| json!(model.scores.of_model("sp"))),
        ("kdk_residual", Float64, "Likewise.", |model| json!(model.scores.of_model("kdk"))),
        ("seconds", Float64, "The sum of that column of `training`.", |model| {
            json!(model.history.iter().fold(0.0, |sum, row| sum + row.seconds))
        }),
        ("weights_sha256", Utf8, "Null until it is trained, and in format 1.", |model| {
            json!(model.card.weights_sha256)
        }),
        ("parent_sha256", Utf8, "That of the weights of `start_from`.", |model| json!(model.card.parent_sha256())),
    ]
}

fn column(name: &str, data_type: DataType, meaning: &str) -> (FieldRef, Option<String>) {
    (Arc::new(Field::new(name, data_type, name != "model")), Some(meaning.into()))
}

fn model_column() -> (FieldRef, Option<String>) {
    column("model", DataType::Utf8, "The name of the model's folder, which is model for the current one.")
}

/// A column for each `[train]` setting.
fn setting_columns() -> Vec<(FieldRef, Option<String>)> {
    let schema = schemars::schema_for!(TrainSettings).to_value();
    let of_setting = |(name, property): (&String, &Value)| {
        // An optional setting has a list of types.
        let data_type = match property["type"].as_str().or(property["type"][0].as_str()) {
            Some("integer") if property["format"] == "uint64" => DataType::UInt64,
            Some("integer") => DataType::Int64,
            Some("number") => DataType::Float64,
            Some("boolean") => DataType::Boolean,
            _ => DataType::Utf8,
        };
        column(name, data_type, &format!("The setting `train.{name}`."))
    };
    schema["properties"].as_object().into_iter().flatten().map(of_setting).collect()
}

fn model_tables() -> [TableDescription; 3] {
    let results = result_columns().map(|(name, data_type, meaning, _)| column(name, data_type, meaning));
    let of_all = |name, row, table: TableDescription| {
        TableDescription::new(name, row, [model_column()].into_iter().chain(table.fields()))
    };
    [
        TableDescription::new(
            MODELS,
            "One model of the folder, current or not.",
            [model_column()].into_iter().chain(results).chain(setting_columns()),
        ),
        of_all(ALL_TRAINING, "One optimiser step of any model.", TableDescription::of::<TrainingRow>()),
        of_all(ALL_EVALUATION, "One row of `evaluation` for any model.", TableDescription::of::<EvaluationRow>()),
    ]
}

/// The tables that every output folder has.
pub fn tables() -> Vec<TableDescription> {
    catalog::tables().into_iter().chain(model_tables()).collect()
}

/// Works out the columns `fields` of one of these tables.
fn read(output: &Dataset, table: &str, fields: &[FieldRef]) -> Result<Vec<RecordBatch>> {
    let batches = match table {
        MODELS => vec![models(output)?],
        ALL_TRAINING => {
            of_each_model(output, |folder| labelled(folder, TrainingRow::TABLE, &TrainingRow::fields())).concat()
        }
        _ => of_each_model(output, |folder| labelled(folder, EvaluationRow::TABLE, &EvaluationRow::fields())).concat(),
    };
    batches.iter().map(|batch| catalog::with_columns(batch, fields).map_err(Error::failed)).collect()
}

fn models(output: &Dataset) -> Result<RecordBatch> {
    let row = |model: &ModelRecord| {
        let mut row = model.settings();
        row.insert("model".into(), model.folder.name().into());
        row.extend(result_columns().map(|(name, _, _, value)| (name.into(), value(model))));
        row
    };
    let [table, ..] = model_tables();
    catalog::to_batch(table.schema.fields(), &ModelRecord::all(output).iter().map(row).collect_vec())
}

/// A model's rows of `table`, whose columns are `fields`, with its name before them.
fn labelled(folder: &ModelFolder, table: &str, fields: &[FieldRef]) -> Result<Vec<RecordBatch>> {
    let schema = Arc::new(Schema::new([&[model_column().0], fields].concat()));
    let label = |batch: RecordBatch| {
        let names: ArrayRef = Arc::new(StringArray::from_iter_values(vec![folder.name(); batch.num_rows()]));
        RecordBatch::try_new(schema.clone(), [&[names], batch.columns()].concat()).map_err(Error::failed)
    };
    let files = folder.current_tables()?.files()?.into_iter().filter(|file| file.table == table);
    files.map(|file| file.read_columns(fields)).flatten_ok().map(|batch| label(batch?)).collect()
}

/// The parts from which a query reads these tables.
pub(crate) fn model_table_parts(output: &Dataset) -> [TablePart; 3] {
    [MODELS, ALL_TRAINING, ALL_EVALUATION].map(|table| {
        let output = output.clone();
        TablePart::new(table, move |fields| read(&output, table, fields))
    })
}

/// The files in which they are saved.
pub(crate) fn model_table_files(output: &Dataset) -> [TableFile; 3] {
    [MODELS, ALL_TRAINING, ALL_EVALUATION].map(|table| output.catalog.file(table, "all", None))
}

pub(crate) fn save_model_tables(output: &Dataset) -> Result<()> {
    output.check_not_moved()?;
    for (table, file) in model_tables().iter().zip(model_table_files(output)) {
        let fields = table.schema.fields();
        file.location.write_if_changed(&file.encode(fields, read(output, table.name, fields)?.into_iter().map(Ok))?)?;
    }
    Ok(())
}
