//! Expands `[sweep]` and `[[case]]` into the variants of a pipeline, and names them.

use std::path::Path;

use itertools::Itertools;
use toml::{Table, Value};

use super::document::{Document, Setting};
use crate::dataset::is_plain_name;
use crate::error::{Error, Result};
use crate::simulation::{Parameter, Point};

const MAX_VARIANTS: usize = 10_000;
/// The models of a sweep are all in memory at once.
const MAX_MODELS: usize = 256;
/// The `[train]` settings that decide what is trained on and scored, which the models of a sweep must share.
const SHARED_BY_MODELS: [&str; 7] = ["task", "split", "holdout", "validation", "dataset", "runs", "wait_seconds"];

/// One listed case with one value of each swept key.
#[derive(Clone, Default)]
pub(crate) struct Variant {
    /// The name depends on this variant's settings alone, so adding values to a sweep renames nothing.
    pub name: String,
    pub settings: Vec<Setting>,
}

impl Variant {
    fn combined_with(&self, other: &Self) -> Self {
        let name = [&self.name, &other.name].into_iter().filter(|name| !name.is_empty()).join("_");
        Self { name, settings: [&self.settings[..], &other.settings].concat() }
    }

    /// The variant with the values of a sampled `point` too.
    pub(crate) fn at(&self, point: &Point, is_from_file: bool) -> Self {
        let setting = |&(parameter, value): &(Parameter, f64)| Setting {
            key: parameter.key().into(),
            value: value.into(),
            origin: format!("sample.{}{}", if is_from_file { "file." } else { "" }, parameter.key()),
        };
        self.combined_with(&Self { name: String::new(), settings: point.iter().map(setting).collect() })
    }

    /// Whether it gives that dotted key.
    pub(crate) fn sets(&self, key: &str) -> bool {
        self.settings.iter().any(|setting| setting.key == key)
    }

    /// The variant as a `[[case]]` table.
    pub(crate) fn to_case(&self) -> Value {
        let settings = self.settings.iter().map(|setting| (setting.key.clone(), setting.value.clone()));
        Value::Table(settings.chain([("name".into(), self.name.clone().into())]).collect())
    }

    /// Points an error about one of this variant's settings at the sweep or case that made it.
    pub(crate) fn locate(&self, error: Error) -> Error {
        let Error::Setting { key, problem, fix } = error else { return error };
        let source = self.settings.iter().rfind(|setting| format!("{key}.").starts_with(&format!("{}.", setting.key)));
        Error::Setting {
            key: source.map_or(key.clone(), |setting| key.replacen(&setting.key, &setting.origin, 1)),
            problem,
            fix,
        }
    }
}

/// Keeps the variants with these `names`, as `--case` does. A value from `--set` then overrides theirs too.
pub(crate) fn select(mut variants: Vec<Variant>, names: &[String], document: &Document) -> Result<Vec<Variant>> {
    if let Some(name) =
        names.iter().find(|name| name.is_empty() || variants.iter().all(|variant| variant.name != **name))
    {
        let fix = match variants.iter().take(5).map(|variant| &variant.name).join(", ") {
            none if none.is_empty() => "leave out `--case`, since there is no sweep and no [[case]]".into(),
            some => format!("give a `case_name` of the runs table, such as {some}"),
        };
        return Err(Error::input(format!("the pipeline has no case {name:?}"), fix));
    }
    variants.retain(|variant| names.contains(&variant.name));
    variants.iter_mut().for_each(|variant| variant.settings.retain(|setting| !document.overrides(&setting.key)));
    Ok(variants)
}

/// The keys of `[sweep]`, each with its list of values.
pub(crate) struct Swept {
    /// Those under `train`, which make several models.
    pub training: Vec<Setting>,
    /// The others, which make several cases.
    pub runs: Vec<Setting>,
}

pub(crate) fn swept(document: &Document) -> Result<Swept> {
    let sweep = document.table.get("sweep").and_then(Value::as_table);
    let settings = sweep.map_or(Ok(Vec::new()), |sweep| leaves(sweep, "sweep"))?;
    let (training, runs) = settings.into_iter().partition(|setting| setting.key.starts_with("train."));
    Ok(Swept { training, runs })
}

/// Every combination of one value of each swept `train` key.
pub(crate) fn training_variants(document: &Document) -> Result<Vec<Variant>> {
    let swept = swept(document)?.training;
    if let Some(setting) = swept.iter().find(|setting| SHARED_BY_MODELS.contains(&&setting.key["train.".len()..])) {
        let problem = "the models of a sweep are compared on the same task and runs";
        return Err(Error::setting(&setting.origin, problem, "give it one value, under [train]"));
    }
    combinations(&swept.iter().map(swept_values).collect::<Result<Vec<_>>>()?, MAX_MODELS)
}

/// Every combination of one listed case and one value of each swept key that is not under `train`.
pub(crate) fn variants(document: &Document) -> Result<Vec<Variant>> {
    let mut axes = Vec::new();
    for (key, form) in [("case", "array"), ("sweep", "table")] {
        if document.table.get(key).is_some_and(|value| value.type_str() != form) {
            return Err(Error::setting(
                key,
                "it has the wrong brackets",
                "write `[sweep]`, and `[[case]]` for each case",
            ));
        }
    }
    if let Some(cases) = document.table.get("case").and_then(Value::as_array).filter(|cases| !cases.is_empty()) {
        axes.push(cases.iter().enumerate().map(|(index, case)| listed_case(index, case)).try_collect()?);
    }
    for setting in swept(document)?.runs {
        axes.push(swept_values(&setting)?);
    }
    let variants = combinations(&axes, MAX_VARIANTS)?;
    if variants.iter().any(|variant| variant.name.len() > 160) {
        let problem = "the runs' names would be too long for files";
        return Err(Error::setting("sweep", problem, "list each [[case]] with a short `name`"));
    }
    Ok(variants)
}

/// Every combination of one variant from each of the `axes`, if they are at most `limit`.
fn combinations(axes: &[Vec<Variant>], limit: usize) -> Result<Vec<Variant>> {
    if axes.iter().fold(1usize, |count, axis| count.saturating_mul(axis.len())) > limit {
        let fix = "sweep fewer values; [sample] gives each seed a cosmology of its own";
        return Err(Error::setting("sweep", format!("it has more than {limit} combinations"), fix));
    }
    let combine = |combined: Vec<Variant>, axis: &Vec<Variant>| {
        combined.iter().cartesian_product(axis).map(|(a, b)| a.combined_with(b)).collect()
    };
    let variants: Vec<_> = axes.iter().fold(vec![Variant::default()], combine);
    for variant in &variants {
        if let Some(twice) = variant.settings.iter().duplicates_by(|setting| &setting.key).next() {
            return Err(Error::setting(&twice.origin, "a case or the sweep sets it too", "set it in one place"));
        }
    }
    Ok(variants)
}

fn listed_case(index: usize, case: &Value) -> Result<Variant> {
    let mut table = case.as_table().cloned().unwrap_or_default();
    let origin = format!("case.{index}");
    match table.remove("name") {
        Some(Value::String(name)) if is_plain_name(&name) => Ok(Variant { name, settings: leaves(&table, &origin)? }),
        _ => Err(Error::setting(
            &format!("{origin}.name"),
            "expected a name of letters, digits and . _ + -",
            "add one, as in `name = \"light\"`",
        )),
    }
}

fn swept_values(setting: &Setting) -> Result<Vec<Variant>> {
    let Some(values) = setting.value.as_array().filter(|values| !values.is_empty()) else {
        return Err(Error::setting(
            &setting.origin,
            "expected a list of values",
            "write it as in `\"cosmology.h\" = [0.67, 0.73]`",
        ));
    };
    let short = setting.key.rsplit('.').next().unwrap_or_default();
    let variant = |value: &Value| Variant {
        name: format!("{short}-{}", label(value)),
        settings: vec![Setting { key: setting.key.clone(), value: value.clone(), origin: setting.origin.clone() }],
    };
    Ok(values.iter().map(variant).collect())
}

/// Formats a value as part of a file name. A value that is too long or not safe there is replaced by a hash.
fn label(value: &Value) -> String {
    let text = match value {
        Value::Float(x) if (1e-4..1e9).contains(&x.abs()) || *x == 0.0 => x.to_string(),
        Value::Float(x) => format!("{x:e}"),
        Value::String(text) => Path::new(text).file_stem().unwrap_or_default().display().to_string(),
        Value::Table(table) => table.values().map(label).join("-"),
        other => other.to_string(),
    };
    if is_plain_name(&text) && text.len() <= 60 { text } else { crate::hash::sha256(text.as_bytes())[..8].into() }
}

/// The values of a table by dotted key, whether the keys were quoted or not.
fn leaves(table: &Table, origin: &str) -> Result<Vec<Setting>> {
    fn walk(table: &Table, prefix: &str, found: &mut Vec<(String, Value)>) {
        for (key, value) in table {
            match value {
                Value::Table(inner) => walk(inner, &format!("{prefix}{key}."), found),
                value => found.push((format!("{prefix}{key}"), value.clone())),
            }
        }
    }
    let mut found = Vec::new();
    walk(table, "", &mut found);
    let setting = |(key, value): (String, Value)| {
        let origin = format!("{origin}.{key}");
        match key.split_once('.') {
            Some(("cosmology" | "simulation" | "initial" | "zoom", _)) => Ok(Setting { key, value, origin }),
            Some(("train", _)) if origin.starts_with("sweep") => Ok(Setting { key, value, origin }),
            Some(("train", _)) => {
                Err(Error::setting(&origin, "a model trains on every case", "list its values under [sweep]"))
            }
            _ => Err(Error::setting(
                &origin,
                "expected a key of cosmology, simulation, initial, zoom or train",
                "name its table too, as in `cosmology.h`",
            )),
        }
    };
    found.into_iter().sorted_by(|a, b| a.0.cmp(&b.0)).map(setting).collect()
}
