//! The contents of `schemas/`, generated from the types that read and write each format.

use serde_json::{Map, Value, json};

use super::Pipeline;
use crate::dataset::{FORMAT_VERSION, Import};
use crate::error::Result;
use crate::field::{Grid, Precision};
use crate::store::{Field, Group, Storage};

/// Each file's name and contents.
pub fn schemas() -> Result<[(&'static str, Value); 4]> {
    let table = |table: crate::catalog::Table| {
        let column = |field: &arrow::datatypes::FieldRef| {
            let meaning = &table.description.as_value()["properties"][field.name()]["description"];
            json!({ "name": field.name(), "type": field.data_type().to_string(), "nullable": field.is_nullable(), "description": meaning })
        };
        let columns: Vec<_> = table.schema.fields().iter().map(column).collect();
        (table.name.into(), json!({ "row": table.description.get("description"), "columns": columns }))
    };
    let tables: Map<_, _> = crate::catalog::tables().into_iter().map(table).collect();
    let storage =
        Storage { fields: vec![Field::Psi, Field::Potential, Field::Density, Field::Velocity], ..Storage::default() };
    let group = Group { path: "store.json".into(), grid: Grid::new(128, 1.0), precision: Precision::F32, storage };
    Ok([
        ("pipeline.json", schemars::schema_for!(Pipeline).to_value()),
        ("import.json", schemars::schema_for!(Import).to_value()),
        ("tables.json", json!({ "format_version": FORMAT_VERSION, "tables": tables })),
        (
            "store.json",
            group.metadata(
                5,
                json!({ "example": "five f32 snapshots at 128³, with every field", "format_version": FORMAT_VERSION }),
            )?,
        ),
    ])
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_committed_schemas_are_current() {
        for (name, schema) in super::schemas().unwrap() {
            let path = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("schemas").join(name);
            let text = format!("{schema:#}\n");
            if std::env::var_os("UPDATE_SCHEMAS").is_some() {
                std::fs::write(&path, &text).unwrap();
            }
            let is_current = std::fs::read_to_string(&path).is_ok_and(|held| held == text);
            assert!(is_current, "{name} is stale: run `UPDATE_SCHEMAS=1 cargo test --release schemas`");
        }
    }
}
