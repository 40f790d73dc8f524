//! Reads the `[sample]` table: a range for each setting, or a CSV file of points.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use itertools::Itertools;
use toml::{Table, Value};

use super::document::Document;
use crate::error::{Error, Result};
use crate::paths::read_text;
use crate::simulation::{Design, Parameter, Range, Ranges, Scale};

const FILE_KEY: &str = "sample.file";

/// The design that the document gives, if any, and the file that its points come from.
pub(super) fn read(document: &Document) -> Result<Option<(Design, Option<PathBuf>)>> {
    let table = match document.table.get("sample") {
        None => return Ok(None),
        Some(Value::Table(table)) => table,
        Some(_) => return Err(Error::setting("sample", "it has the wrong brackets", "write `[sample]`")),
    };
    match table.get("file") {
        Some(Value::String(file)) if table.len() == 1 => Ok(Some((read_points(Path::new(file))?, Some(file.into())))),
        Some(_) => {
            Err(Error::setting(FILE_KEY, "expected a path, and no other key beside it", "give ranges, or a file"))
        }
        None => {
            let mut ranges = Ranges::new();
            add_ranges(table, "", &mut ranges)?;
            Ok((!ranges.is_empty()).then_some((Design { ranges, points: None }, None)))
        }
    }
}

fn unknown_setting(key: &str, name: &str) -> Error {
    let known = Parameter::ALL.map(Parameter::key).join(", ");
    Error::setting(
        key,
        format!("{name:?} is no setting that can be sampled"),
        format!("use one of {known}; [sweep] takes any other"),
    )
}

/// Adds the ranges under the keys of `table`, which may be quoted or not, and which follow `prefix`.
fn add_ranges(table: &Table, prefix: &str, ranges: &mut Ranges) -> Result<()> {
    for (name, value) in table {
        let name = format!("{prefix}{name}");
        let key = &format!("sample.{name}");
        match (Parameter::ALL.into_iter().find(|parameter| parameter.key() == name), value) {
            (Some(parameter), _) => {
                if ranges.insert(parameter, range(key, value)?).is_some() {
                    return Err(Error::setting(key, "it is given twice", "give it once, with its key in quotes"));
                }
            }
            (None, Value::Table(inner)) if !name.contains('.') && !inner.contains_key("from") => {
                add_ranges(inner, &format!("{name}."), ranges)?;
            }
            (None, _) => return Err(unknown_setting(key, &name)),
        }
    }
    Ok(())
}

fn range(key: &str, value: &Value) -> Result<Range> {
    let fix = "write it as in `{ from = 1e-22, to = 5e-22, scale = \"log\" }`; [sweep] takes a list of values";
    if !value.is_table() {
        return Err(Error::setting(key, "expected a range", fix));
    }
    let range: Range =
        value.clone().try_into().map_err(|error: toml::de::Error| Error::setting(key, error.message(), fix))?;
    if range.from.partial_cmp(&range.to).is_none_or(|order| order.is_ge()) {
        return Err(Error::setting(key, "expected `from` to be less than `to`", "give the lower end first"));
    }
    if range.scale == Scale::Log && range.from <= 0.0 {
        return Err(Error::setting(key, "a logarithmic range must be above zero", "raise `from`, or remove `scale`"));
    }
    Ok(range)
}

/// What a column of the file holds.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Column {
    Seed,
    Value(Parameter),
    /// Remarks, or the unnamed index that pandas writes.
    Other,
}

impl Column {
    fn named(name: &str) -> Self {
        let name = name.trim_start_matches('#').trim().to_lowercase().replace(' ', "_");
        let is_named = |parameter: &Parameter| [parameter.key(), parameter.name()].contains(&&*name);
        if name == "seed" {
            Self::Seed
        } else {
            Parameter::ALL.into_iter().find(is_named).map_or(Self::Other, Self::Value)
        }
    }
}

/// Whether `line` names a setting, and so is the header. Any lines above it are titles.
fn is_header(line: &str) -> bool {
    let cells = line.split([',', ';', '\t']).map(|cell| cell.trim().trim_matches('"'));
    cells.map(Column::named).any(|column| matches!(column, Column::Value(_)))
}

fn read_points(path: &Path) -> Result<Design> {
    let text = read_text(path, "give a CSV file's path, relative to the pipeline file");
    let text = text.map_err(|error| error.in_setting(FILE_KEY))?;
    let lines = text.lines().flat_map(|line| line.split('\r')).collect_vec();
    let Some(first) = lines.iter().position(|line| is_header(line)) else {
        let problem = format!("no line of {} names a setting that can be sampled", path.display());
        let names = Parameter::ALL.map(Parameter::name).join(", ");
        return Err(Error::setting(
            FILE_KEY,
            problem,
            format!("save it as CSV in UTF-8, with a header of some of {names}"),
        ));
    };
    let delimiter = (*b",;\t").into_iter().find(|&byte| lines[first].as_bytes().contains(&byte));
    let body = lines[first..].join("\n");
    let mut reader = csv::ReaderBuilder::new()
        .delimiter(delimiter.unwrap_or(b','))
        .flexible(true)
        .trim(csv::Trim::All)
        .from_reader(body.as_bytes());
    let names = reader.headers().map_err(Error::failed)?.clone();
    if !names.iter().map(Column::named).filter(|&column| column != Column::Other).all_unique() {
        return Err(Error::setting(FILE_KEY, "two columns have the same name", "give each setting once"));
    }
    let mut points = BTreeMap::new();
    let mut parameters = Vec::new();
    for record in reader.records() {
        let record = record.map_err(Error::failed)?;
        if record.iter().all(str::is_empty) || record[0].starts_with('#') {
            continue;
        }
        let line = first as u64 + record.position().map_or(0, csv::Position::line);
        let at_line =
            |(problem, fix)| Error::setting(FILE_KEY, format!("line {line} of {}: {problem}", path.display()), fix);
        let (seed, point) = read_row(&names, &record).map_err(at_line)?;
        let seed = seed.unwrap_or(points.len() as u64);
        parameters = point.keys().copied().collect();
        if points.insert(seed, point.into_values().collect()).is_some() {
            return Err(at_line((format!("seed {seed} has a row already"), "give each seed one row")));
        }
    }
    if points.is_empty() {
        return Err(Error::setting(FILE_KEY, format!("{} has no rows", path.display()), "give a row for each seed"));
    }
    Ok(Design::of_points(&parameters, points))
}

type Row = (Option<u64>, BTreeMap<Parameter, f64>);

/// Reads a row's seed, if it has one, and its values. An error is a problem and its remedy.
fn read_row(names: &csv::StringRecord, record: &csv::StringRecord) -> Result<Row, (String, &'static str)> {
    const NUMBERS: &str = "give a number in each cell, with a decimal point, such as 0.8 or 2.5e-22";
    let mut row = Row::default();
    for index in 0..names.len().max(record.len()) {
        let [name, cell] = [names, record].map(|cells| cells.get(index).unwrap_or_default());
        let number = cell.parse::<f64>().ok().filter(|value| value.is_finite());
        match Column::named(name) {
            Column::Other if number.is_none() || (index == 0 && name.is_empty()) => {}
            // A decimal comma does this.
            Column::Other if name.is_empty() => {
                return Err(("it has more cells than the header has names".into(), NUMBERS));
            }
            // The name may be a setting's that is misspelt.
            Column::Other => {
                let fix = "remove that column, or name it as [cosmology] does, or `box_mpc_h`, `redshift` or `seed`";
                return Err((format!("{name:?} is no setting that can be sampled"), fix));
            }
            Column::Seed => {
                // NumPy writes whole numbers as floats too.
                let whole = number.filter(|seed| seed.fract() == 0.0 && (0.0..1e15).contains(seed));
                let seed = cell.parse().ok().or(whole.map(|seed| seed as u64));
                row.0 = Some(seed.ok_or((format!("the seed is {cell:?}"), "give a whole number, 0 or more"))?);
            }
            Column::Value(parameter) => {
                row.1.insert(parameter, number.ok_or((format!("`{}` is {cell:?}", parameter.name()), NUMBERS))?);
            }
        }
    }
    Ok(row)
}
