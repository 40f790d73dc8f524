//! Builds the report's section that compares a folder's models.

use itertools::Itertools;

use super::figure::{Axis, Chart, Curve, Figure, MAX_CURVES};
use super::{Section, page};
use crate::dataset::Dataset;
use crate::evaluate::{ComparedModel, ModelRecord, compare};

const TEXT: &str = "Every model in this folder, by rising validation loss, with the settings in which they differ. The \
    other sections are about the one in bold, which is the current one. Losses of different networks cannot be compared, nor can errors on different runs.";

pub(super) fn section(dataset: &Dataset) -> Option<Section> {
    let mut records = ModelRecord::all(dataset);
    if records.len() < 2 {
        return None;
    }
    let loss = |record: &ModelRecord| record.validation_loss().unwrap_or(f64::INFINITY);
    records.sort_by(|a, b| loss(a).total_cmp(&loss(b)));
    let models = compare(&records);
    let curve = |(colour, (record, model)): (usize, (&ModelRecord, &ComparedModel))| {
        let points = record.history.iter().filter_map(|row| Some((row.step as f64, row.validation_loss?)));
        Curve::new(&model.name, colour, points)
    };
    let curves = records.iter().zip(&models).take(MAX_CURVES).enumerate().map(curve);
    let curves = curves.filter(|curve| !curve.points.is_empty()).collect_vec();
    let chart =
        Chart { x: Axis::linear("optimiser step"), y: Axis::suiting("loss", &curves), curves, ..Chart::default() };
    let which = if records.len() > MAX_CURVES { format!(" of the first {MAX_CURVES}") } else { String::new() };
    let title = format!("The validation losses{which}");
    let figure = (!chart.curves.is_empty()).then(|| Figure::chart("models", title, chart));
    let row = |model: &ComparedModel| {
        let cells =
            [model.name.clone()].into_iter().chain(model.cells()).chain([model.status.into(), model.settings.clone()]);
        (if model.name == "model" { "model" } else { "" }, cells.collect())
    };
    let header = ["model", "validation loss", "held-out density error", "status", "settings"];
    Some(Section {
        table: Some(page::table(&header, models.iter().map(row))),
        ..Section::new("Models", TEXT, Vec::from_iter(figure))
    })
}
