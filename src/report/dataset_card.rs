//! Writes `README.md`, the card of a dataset with a `[publish]` table: who made it, what it holds, and how to load it.

use indicatif::DecimalBytes;
use itertools::Itertools;
use serde_json::json;

use crate::catalog::Status;
use crate::dataset::{Dataset, Publication, RunOutcome};
use crate::error::Result;
use crate::field::{ArraySpec, Precision};
use crate::model::{ModelFolder, Split, SplitBy, SplitPart};
use crate::simulation::{Case, Parameter, RunList, Scale, to_eight_digits};
use crate::storage::checksum::{self, Checksum};

const FILE: &str = "README.md";

const RECIPE: &str = r#"## Loading

The `psistream` package gives only the snapshots that are finished and resolved. Run this in the dataset's folder.

```python
import psistream
from psistream.torch import Snapshots

runs = psistream.runs(".")  # a DataFrame, with each run's settings and part of the split
sample = Snapshots(".", None)[0]  # its fields, a, run_id and parameters; "training" in place of None gives that part
print(len(runs), {name: getattr(value, "shape", value) for name, value in sample.items()})
```

Without it, each run is the Zarr v3 group `runs/<run_id>.zarr`, in which a snapshot that was never made reads as NaN.
The tables `catalog/<table>/*.parquet` list the runs, their snapshots and their power spectra.
`psistream verify .` checks every file against its checksum."#;

const TABLES_RECIPE: &str = r#"## Loading

No snapshots are kept. The tables `catalog/<table>/*.parquet` list the runs, their snapshots' diagnostics and their
power spectra. Run this in the dataset's folder.

```python
import pandas

spectra = pandas.read_parquet("catalog/runs").merge(pandas.read_parquet("catalog/spectra"), on="run_id")
print(spectra[["run_id", "axion_mass_ev", "sigma8", "snapshot", "k", "power"]].dropna())
```"#;

/// Writes the card if the dataset has a publication. A `README.md` that the user has written or edited is left alone.
pub(crate) fn write_dataset_card(dataset: &Dataset) -> Result<()> {
    let mut manifest = dataset.manifest()?;
    let Some(publication) = manifest.publication.take() else { return Ok(()) };
    let file = dataset.root.join(FILE);
    if file.read()?.is_some_and(|bytes| checksum::check(&bytes) != Checksum::Valid) {
        tracing::warn!("{file} is not as psistream wrote it, and is left alone; remove it to get a new dataset card");
        return Ok(());
    }
    let (runs, outcomes) = dataset.finished_runs(&manifest.into_runs())?;
    let is_kept = runs.cases().any(|case| case.settings.store.keep_snapshots);
    let mut parts = vec![heading(&publication), contents(&runs, &outcomes), settings(&runs)];
    parts.extend(is_kept.then(|| fields(&runs)));
    parts.extend([splits(dataset, &runs, &outcomes)?, (if is_kept { RECIPE } else { TABLES_RECIPE }).into()]);
    file.write_if_changed(&checksum::fill_in(format!(
        "{}\n\n<!-- {} -->\n",
        parts.join("\n\n"),
        checksum::placeholder()
    )))
}

/// The user's `text` on one line, escaped so that Markdown shows it as it is.
fn escaped(text: &str) -> String {
    let text = text.split_whitespace().join(" ");
    // A list begins with a sign or a number, and then a space.
    let is_marker = |index: usize| {
        text[..index].bytes().all(|byte| byte.is_ascii_digit()) && text[index + 1..].starts_with([' ', '-'])
    };
    let escape = |(index, c): (usize, char)| {
        let starts_a_block = "+-.)".contains(c) && is_marker(index);
        if starts_a_block || "\\`*_[]<>#|&~$".contains(c) { format!("\\{c}") } else { c.into() }
    };
    text.char_indices().map(escape).collect()
}

fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let lines = [header.map(String::from), ["---"; N].map(String::from)].into_iter().chain(rows);
    lines.map(|cells| format!("| {} |", cells.join(" | "))).join("\n")
}

/// It begins with the YAML that dataset hubs read. A JSON string is a YAML one too.
fn heading(Publication { title, description, authors, licence, doi, part_of }: &Publication) -> String {
    let title = title.as_deref().unwrap_or("Fuzzy dark matter simulations");
    let yaml = |text: &str| json!(text).to_string().replace('<', "\\u003c");
    let hub_licence =
        licence.as_ref().map_or(String::new(), |licence| format!("license: {}\n", yaml(&licence.to_lowercase())));
    let mut parts =
        vec![format!("---\npretty_name: {}\n{hub_licence}---", yaml(title)), format!("# {}", escaped(title))];
    parts.extend(description.as_deref().map(escaped));
    let authors = (!authors.is_empty()).then(|| authors.join("; "));
    let facts =
        [("Authors", &authors), ("Licence", licence), ("DOI", doi), ("Part of the dataset with the DOI", part_of)];
    let facts = facts.into_iter().filter_map(|(name, text)| Some(format!("- {name}: {}", escaped(text.as_ref()?))));
    parts.push(facts.chain([format!("- Made with: psistream {}", crate::VERSION)]).join("\n"));
    parts.join("\n\n")
}

fn contents(runs: &RunList, outcomes: &[RunOutcome]) -> String {
    let snapshots: usize = outcomes.iter().map(|outcome| outcome.snapshots).sum();
    let size = DecimalBytes(RunOutcome::stored_bytes(runs, outcomes) as u64);
    let mut text =
        format!("## Contents\n\nRuns: {}. Snapshots: {snapshots}. Fields, before any compression: {size}.", runs.len());
    if let unresolved @ 1.. = outcomes.iter().filter(|outcome| outcome.status == Status::Unresolved).count() {
        text += &format!(
            "\n\nRuns that outgrew their grid: {unresolved}. They hold only up to their `resolved_until`. They are those \
             with the most power, so a mean over the others is biased."
        );
    }
    if runs.cases().any(|case| case.settings.prediction.is_some()) {
        text += "\n\nThe snapshots are a neural network's predictions, and were not simulated.";
    }
    text
}

/// The distinct `values`, or the ends of their range if they are many.
fn summarised(values: impl Iterator<Item = f64>) -> String {
    match &values.sorted_by(f64::total_cmp).dedup().collect_vec()[..] {
        [] => "not known".into(),
        values @ [first, .., last] if values.len() > 6 => format!("{} values from {first:?} to {last:?}", values.len()),
        values => values.iter().map(|value| format!("{value:?}")).join(", "),
    }
}

fn settings(runs: &RunList) -> String {
    let design = runs.cases().find_map(|case| case.design.as_ref());
    let value = |parameter: Parameter, case: &Case| match parameter {
        Parameter::Redshift => case.settings.initial.as_ref().map(|initial| initial.redshift),
        _ => parameter.value(&case.cosmology(), case.grid().box_size).map(to_eight_digits),
    };
    let row = |parameter: Parameter| {
        let values = summarised(runs.iter().filter_map(|run| value(parameter, &run.case)));
        let drawn = match design.and_then(|design| Some((design.ranges.get(&parameter)?.scale, &design.points))) {
            None => "",
            Some((_, Some(_))) => ", from a list of points",
            Some((Scale::Linear, None)) => ", sampled evenly",
            Some((Scale::Log, None)) => ", sampled evenly in the logarithm",
        };
        [format!("`{}`", parameter.key()), values + drawn]
    };
    let solvers = runs.cases().map(|case| case.solver_name().unwrap_or("none")).unique().join(", ");
    let grids = runs.cases().map(|case| case.grid().side).sorted().dedup().map(|side| format!("{side}³")).join(", ");
    let times = summarised(runs.cases().flat_map(|case| case.times.iter().copied()));
    let rows = [["solver".into(), solvers], ["grid".into(), grids], ["scale factors".into(), times]];
    format!("## Settings\n\n{}", table(["setting", "values"], rows.into_iter().chain(Parameter::ALL.map(row))))
}

fn fields(runs: &RunList) -> String {
    let row = |case: &Case, spec: &ArraySpec| {
        let bits = if case.settings.simulation.precision == Precision::F32 { 32 } else { 64 };
        let mut kind = if spec.is_complex() { format!("complex{}", 2 * bits) } else { format!("float{bits}") };
        let rounding = case.settings.store.mantissa_bits.filter(|_| spec.may_be_rounded());
        kind.extend(rounding.map(|bits| format!(", rounded to {bits} bits")));
        [format!("`{}`", spec.name), escaped(spec.long_name), escaped(spec.units), kind]
    };
    let rows = runs.cases().flat_map(|case| case.settings.store.arrays().map(move |spec| row(case, spec))).unique();
    format!(
        "## Fields\n\n{}\n\nA field's dimensions are (time, x, y, z). The time is the scale factor `a`, and positions are \
         comoving Mpc/h.",
        table(["array", "meaning", "units", "type"], rows)
    )
}

/// The split is that of the folder's model if that goes by seed, and otherwise the default one.
fn splits(dataset: &Dataset, runs: &RunList, outcomes: &[RunOutcome]) -> Result<String> {
    let of_model = ModelFolder::current(dataset).try_card()?.map(|card| card.train);
    let train = of_model.filter(|train| train.split == SplitBy::Seed).unwrap_or_default();
    let split = Split::new(&train);
    let held_out = train.holdout;
    let validation = ((train.holdout + train.validation) * 1e9).round() / 1e9;
    let parts = [
        (SplitPart::Training, "training", format!("{validation} and above")),
        (SplitPart::Validation, "validation", format!("{held_out} to {validation}")),
        (SplitPart::HeldOut, "held-out", format!("below {held_out}")),
    ];
    let row = |(part, name, keys): (SplitPart, &str, String)| {
        let members = split.runs(part, runs);
        let snapshots: usize = members.iter().map(|&run| outcomes[run].resolved_snapshots(runs.case(run))).sum();
        [name.into(), keys, members.len().to_string(), snapshots.to_string()]
    };
    Ok(format!(
        "## Splits\n\nA run's `split_key` depends on its seed alone, so no universe is in two parts.\n\n{}",
        table(["part", "`split_key`", "runs", "resolved snapshots"], parts.map(row))
    ))
}
