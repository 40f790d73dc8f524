//! `report.html`: pictures of a folder's dataset and model, on one page that needs nothing else.

mod dataset;
mod figure;
mod model;
mod page;
mod spectra;

use std::path::{Path, PathBuf};

use maud::Markup;
use rayon::prelude::*;

use crate::dataset::Dataset;
use crate::durable::Commit;
use crate::error::{Error, Result};
use crate::learn::ModelFolder;
use crate::seal;
use figure::Figure;

pub const PAGE: &str = "report.html";

/// A heading, a sentence or two, and what they introduce.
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

/// Writes the page of `folder` into `out`, and each figure as `report/<name>.png` there. Returns the page's path.
pub fn write(folder: &Path, out: &Path) -> Result<PathBuf> {
    let own = Dataset::at(folder);
    let model = ModelFolder::at(&own);
    let runs = own.manifest()?.runs();
    let mut sections = if model.exists() { model::sections(&model)? } else { Vec::new() };
    if !runs.is_empty() {
        sections.extend(dataset::sections(&own, &runs)?);
    }
    if sections.is_empty() {
        return Err(Error::input(
            format!("{} holds nothing to show yet", folder.display()),
            "`run` its pipeline first",
        ));
    }
    let figures: Vec<_> = sections.iter().flat_map(|section| &section.figures).collect();
    let images = figures.par_iter().map(|figure| figure.png()).collect::<Result<Vec<_>>>()?;
    let mut commit = Commit::default();
    let path = out.join(PAGE);
    for (figure, image) in figures.iter().zip(&images) {
        commit.write(&out.join("report").join(format!("{}.png", figure.name)), image)?;
    }
    let page = page::page(&crate::paths::name(folder), &sections, &images).into_string();
    commit.write(&path, &seal::seal(format!("{page}\n<!-- {} -->\n", seal::blank())))?;
    commit.finish().map(|()| path)
}

/// Up to `most` of `items`, evenly spread, and always with the last.
fn spread<T: Clone>(items: &[T], most: usize) -> Vec<T> {
    let count = items.len().min(most);
    (0..count)
        .map(|i| items[if count == 1 { items.len() - 1 } else { i * (items.len() - 1) / (count - 1) }].clone())
        .collect()
}

/// Of `values` in any order.
fn quantiles<const N: usize>(mut values: Vec<f64>, shares: [f64; N]) -> [f64; N] {
    values.sort_by(f64::total_cmp);
    shares.map(|share| values[(share * (values.len() - 1) as f64).round() as usize])
}
