//! The contents of `schemas/`, generated from the types that read and write each format.

use serde_json::{Map, Value, json};

use super::PipelineFile;
use super::import::ImportSettings;
use crate::catalog::TableDescription;
use crate::cosmology::{Clock, Cosmology};
use crate::dataset::FORMAT_VERSION;
use crate::error::Result;
use crate::field::{Field, Grid, Precision};
use crate::storage::Location;
use crate::store::{StoreSettings, ZarrGroup};

/// Each file's name and contents.
fn schemas() -> Result<[(&'static str, Value); 4]> {
    let table = |table: TableDescription| (table.name.into(), json!({ "row": table.row, "columns": table.columns }));
    let tables: Map<_, _> = crate::evaluate::tables().into_iter().map(table).collect();
    let settings = &StoreSettings { fields: Field::all().collect(), ..StoreSettings::default() };
    let group = ZarrGroup {
        location: Location::new("store.json"),
        grid: Grid::new(128, 1.0),
        precision: Precision::F32,
        settings,
        axes: Cosmology::default().axes(),
        times: &[0.1; 5],
    };
    Ok([
        ("pipeline.json", schemars::schema_for!(PipelineFile).to_value()),
        ("import.json", schemars::schema_for!(ImportSettings).to_value()),
        ("tables.json", json!({ "format_version": FORMAT_VERSION, "tables": tables })),
        (
            "store.json",
            group.metadata(
                json!({ "example": "five f32 snapshots at 128³, with every field", "format_version": FORMAT_VERSION }),
            )?,
        ),
    ])
}

#[test]
fn the_committed_schemas_are_current() {
    for (name, schema) in schemas().unwrap() {
        let path = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("schemas").join(name);
        let text = format!("{schema:#}\n");
        if std::env::var_os("UPDATE_SCHEMAS").is_some() {
            std::fs::write(&path, &text).unwrap();
        }
        let is_current = std::fs::read_to_string(&path).is_ok_and(|committed| committed == text);
        assert!(is_current, "{name} is stale: run `UPDATE_SCHEMAS=1 cargo test --release schemas`");
    }
}
