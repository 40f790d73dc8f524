//! `psistream query`.

use std::fmt::Write;

use arrow::error::ArrowError;

use super::arguments::Format;
use super::{Exit, failed, print, runtime};
use crate::catalog::{self, sql};
use crate::dataset::Dataset;
use crate::error::Result;

pub fn answer(dataset: &Dataset, sql: Option<&str>, format: Format) -> Result<Exit> {
    dataset.manifest()?;
    let Some(sql) = sql else { return print(tables()) };
    // DataFusion recurses once for each term of a long `a OR b OR …`.
    let runtime = runtime().thread_stack_size(128 << 20).build().map_err(failed)?;
    let (catalog, sql) = (dataset.catalog.clone(), sql.to_string());
    let batches =
        runtime.block_on(runtime.spawn(async move { sql::query(&catalog, &sql).await })).map_err(failed)??;
    let mut text = Vec::new();
    let mut render = || -> Result<(), ArrowError> {
        match format {
            Format::Table => {
                text.extend(format!("{}\n", arrow::util::pretty::pretty_format_batches(&batches)?).bytes())
            }
            Format::Csv => {
                let mut writer = arrow::csv::Writer::new(&mut text);
                batches.iter().try_for_each(|batch| writer.write(batch))?;
            }
            Format::Json => {
                let mut writer = arrow::json::WriterBuilder::new()
                    .with_explicit_nulls(true)
                    .build::<_, arrow::json::writer::JsonArray>(&mut text);
                batches.iter().try_for_each(|batch| writer.write(batch))?;
                writer.finish()?;
                text.push(b'\n');
            }
        }
        Ok(())
    };
    render().map_err(failed)?;
    print(text)
}

fn tables() -> String {
    let mut text = String::new();
    for table in catalog::tables() {
        let description = table.description.as_value();
        let meaning = |node: &serde_json::Value| node["description"].as_str().unwrap_or_default().to_string();
        let _ = writeln!(text, "{}: {}", table.name, meaning(description));
        for field in table.schema.fields() {
            let line = format!(
                "  {:19}{:9}{}",
                field.name(),
                field.data_type().to_string(),
                meaning(&description["properties"][field.name()])
            );
            let _ = writeln!(text, "{}", line.trim_end());
        }
    }
    text
}
