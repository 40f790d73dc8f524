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
use figure::Figure;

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

/// Writes the page, and each figure as `report/<name>.png`. Returns the page's path.
pub fn write(folder: &Path) -> Result<PathBuf> {
    let (own, model) = (Dataset::at(folder), ModelFolder::at(folder));
    let runs = own.manifest()?.runs();
    let mut sections = if model.exists() { model::sections(&model, &own)? } else { Vec::new() };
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
    let (mut commit, path) = (Commit::default(), folder.join("report.html"));
    for (figure, image) in figures.iter().zip(&images) {
        commit.write(&folder.join("report").join(format!("{}.png", figure.name)), image)?;
    }
    let name = std::path::absolute(folder).ok().and_then(|path| Some(path.file_name()?.to_string_lossy().into_owned()));
    commit.write(&path, page::page(&name.unwrap_or_default(), &sections, &images).into_string().as_bytes())?;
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
