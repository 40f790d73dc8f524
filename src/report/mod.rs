//! Writes `report.html`: figures of a folder's dataset and model, on one self-contained page.

#[cfg(feature = "train")]
mod comparison;
mod dataset;
mod dataset_card;
mod figure;
mod halos;
#[cfg(feature = "train")]
mod model;
mod page;
mod particles;
mod predicted;
mod record;
mod spectra;

use std::path::PathBuf;

use maud::Markup;
use rayon::prelude::*;

use crate::dataset::Dataset;
use crate::error::{Error, Result};
use crate::model::ModelFolder;
use crate::storage::{Location, checksum};
pub(crate) use dataset_card::write_dataset_card;
use figure::Figure;

pub(crate) const PAGE: &str = "report.html";

/// One part of the page: a heading, a sentence or two, and figures or a table.
struct Section {
    title: String,
    text: String,
    figures: Vec<Figure>,
    table: Option<Markup>,
}

impl Section {
    fn new(title: impl Into<String>, text: impl Into<String>, figures: Vec<Figure>) -> Self {
        Self { title: title.into(), text: text.into(), figures, table: None }
    }
}

/// Writes the page of `dataset` into `out`, and each figure as `report/<name>.png` there. Returns the page's path.
pub(crate) fn write(dataset: &Dataset, out: &Location) -> Result<PathBuf> {
    let model = ModelFolder::current(dataset);
    let runs = dataset.manifest()?.into_runs();
    let mut sections = match model.exists() {
        false => Vec::new(),
        #[cfg(feature = "train")]
        true => model::sections(&model)?,
        #[cfg(not(feature = "train"))]
        true => {
            vec![Section::new("Model", "It is not shown, since this psistream was built without training.", Vec::new())]
        }
    };
    #[cfg(feature = "train")]
    sections.splice(..0, comparison::section(dataset));
    if !runs.is_empty() {
        sections.extend(dataset::sections(dataset, &runs)?);
    }
    if sections.is_empty() {
        return Err(Error::input(format!("{} holds nothing to show yet", dataset.root), "`run` its pipeline first"));
    }
    let figures: Vec<_> = sections.iter().flat_map(|section| &section.figures).collect();
    let images = figures.par_iter().map(|figure| figure.png()).collect::<Result<Vec<_>>>()?;
    let mut transaction = out.begin();
    let path = out.join(PAGE);
    for (figure, image) in figures.iter().zip(&images) {
        transaction.write(&out.join("report").join(format!("{}.png", figure.name)), image)?;
    }
    let page = page::page(&crate::paths::name(dataset.root.path()), &sections, &images).into_string();
    transaction.write(&path, &checksum::fill_in(format!("{page}\n<!-- {} -->\n", checksum::placeholder())))?;
    transaction.finish().map(|()| path.path().into())
}

/// Picks up to `max_count` evenly spaced `items`, which always include the last.
fn evenly_spaced<T: Clone>(items: &[T], max_count: usize) -> Vec<T> {
    let count = items.len().min(max_count);
    (0..count)
        .map(|i| items[if count == 1 { items.len() - 1 } else { i * (items.len() - 1) / (count - 1) }].clone())
        .collect()
}

/// The quantiles of `values`, which need not be sorted, at each of the `probabilities`.
fn quantiles<const N: usize>(mut values: Vec<f64>, probabilities: [f64; N]) -> [f64; N] {
    values.sort_by(f64::total_cmp);
    probabilities.map(|probability| values[(probability * (values.len() - 1) as f64).round() as usize])
}
