//! Reads a TOML file with its overrides, and says where each setting came from.

use std::path::{Path, PathBuf};

use itertools::Itertools;
use schemars::{JsonSchema, Schema};
use serde::de::DeserializeOwned;
use serde_path_to_error::Segment;
use toml::de::{DeTable, DeValue};
use toml::{Table, Value};

use crate::dataset::{Dataset, PIPELINE_RECORD};
use crate::error::{At, Error, Result};
use crate::storage::checksum::Checksum;
use crate::storage::{Location, checksum};

/// A table, a key in it, and the other key that `--set` of the first takes the place of.
const ALTERNATIVES: [[&str; 3]; 2] =
    [["simulation", "redshifts", "scale_factors"], ["simulation", "scale_factors", "redshifts"]];

/// A value for a dotted key, from `--set`, a sweep or a case.
#[derive(Clone)]
pub(crate) struct Setting {
    pub key: String,
    pub value: Value,
    /// The dotted key under which the file holds it.
    pub origin: String,
}

#[derive(Clone)]
pub(crate) struct Document {
    path: PathBuf,
    text: String,
    pub table: Table,
    overridden: Vec<String>,
    schema: fn() -> Schema,
}

impl Document {
    /// The tables from which variants are made.
    const VARIANT_TABLES: [&str; 2] = ["sweep", "case"];

    pub(crate) fn read<T: JsonSchema>(path: &Path, overrides: &[String]) -> Result<Self> {
        let name = path.display();
        let text = crate::paths::read_text(path, "give a TOML file's path; `psistream init` lists examples")?;
        let is_record =
            path.ends_with(PIPELINE_RECORD) && Dataset::new(Location::new(path.with_file_name(""))).has_manifest();
        if checksum::check(text.as_bytes()) == Checksum::Invalid && is_record {
            let fix = "run the original pipeline, which writes it again; if you edited it, remove its last line";
            return Err(Error::input(format!("{name} has changed since psistream wrote it"), fix));
        }
        Self::new::<T>(path, text, overrides)
    }

    /// Parses `text`. Errors call it `path`, and the paths in it are relative to the folder of `path`.
    pub(crate) fn new<T: JsonSchema>(path: &Path, text: String, overrides: &[String]) -> Result<Self> {
        let table = text.parse().map_err(|error: toml::de::Error| {
            let place = quote_line(path, &text, error.span().map_or(0, |span| span.start));
            Error::input(
                format!("{}\n  at {place}", error.message()),
                "correct the TOML; text goes in straight quotes, with / in paths",
            )
        })?;
        let mut document =
            Self { path: path.into(), text, table, overridden: Vec::new(), schema: || schemars::schema_for!(T) };
        let folder = std::path::absolute(path).at(path)?.with_file_name("");
        map_paths(&mut document.table, &|path| absolute_path(path, &folder))?;
        for text in overrides {
            let Some((key, value)) = text.split_once('=').filter(|(key, _)| !key.trim().is_empty()) else {
                return Err(Error::input(
                    format!("--set {text}: expected table.key=value"),
                    "write it as in --set simulation.grid=64",
                ));
            };
            // A shell removes quotes, so a value that is not valid TOML is taken as a string.
            let key = key.trim();
            let mut value = value.trim().parse().unwrap_or_else(|_| value.into());
            let here = std::env::current_dir().at(Path::new("."))?;
            map_paths_under(key.trim_end_matches('"'), &mut value, &|path| absolute_path(path, &here))?;
            if let Some(&[table, _, other]) =
                ALTERNATIVES.iter().find(|[table, name, _]| key == format!("{table}.{name}"))
            {
                document.table.get_mut(table).and_then(Value::as_table_mut).and_then(|table| table.remove(other));
            }
            set(&mut document.table, key, value);
            document.overridden.push(key.into());
        }
        Ok(document)
    }

    /// Whether `--set` gave that dotted key.
    pub(crate) fn overrides(&self, key: &str) -> bool {
        self.overridden.iter().any(|set| set == key)
    }

    /// Whether the document gives that dotted key.
    pub(crate) fn has(&self, key: &str) -> bool {
        let mut names = key.split('.');
        names.next().and_then(|name| names.try_fold(self.table.get(name)?, Value::get)).is_some()
    }

    /// Deserialises the document as a `T`, with `settings` in place of its own values.
    pub(crate) fn parse<T: DeserializeOwned>(&self, settings: &[Setting]) -> Result<T> {
        // A variant does not need the `sweep` and `case` tables that it came from, and they may be long.
        let wanted =
            self.table.iter().filter(|(key, _)| settings.is_empty() || !Self::VARIANT_TABLES.contains(&key.as_str()));
        let mut table: Table = wanted.map(|(key, value)| (key.clone(), value.clone())).collect();
        settings.iter().for_each(|setting| set(&mut table, &setting.key, setting.value.clone()));
        serde_path_to_error::deserialize(table).map_err(|error| {
            let name = |segment: &Segment| match segment {
                Segment::Seq { index } => index.to_string(),
                other => other.to_string(),
            };
            let key = error.path().iter().map(name).join(".");
            let problem = error.inner().message();
            Error::setting(&key, plain_words(problem), self.advice(&key, problem))
        })
    }

    /// Puts the document's own values back into `resolved` wherever `settings` replaced them, so that one case's
    /// settings do not become every case's.
    pub(crate) fn restore(&self, resolved: &mut Table, settings: &[Setting]) {
        resolved.extend(
            Self::VARIANT_TABLES.into_iter().filter_map(|key| Some((key.into(), self.table.get(key)?.clone()))),
        );
        for (table, key) in settings.iter().filter_map(|setting| setting.key.split('.').next_tuple()) {
            let Some(Value::Table(resolved)) = resolved.get_mut(table) else { continue };
            match self.table.get(table).and_then(|original| original.get(key)) {
                Some(value) => resolved.insert(key.into(), value.clone()),
                None => resolved.remove(key),
            };
        }
    }

    /// The fix for a setting that failed to parse: the nearest name if it is misspelt, and otherwise its description.
    fn advice(&self, key: &str, problem: &str) -> String {
        let quoted = problem.split('`').skip(1).step_by(2).collect_vec();
        if let (true, [wrong, known @ ..]) = (problem.starts_with("unknown"), &quoted[..]) {
            let similarity = known.iter().map(|name| (strsim::jaro_winkler(&wrong.to_lowercase(), name), name));
            return match similarity.max_by(|a, b| a.0.total_cmp(&b.0)).filter(|&(similarity, _)| similarity > 0.75) {
                Some((_, name)) => format!("did you mean `{name}`?"),
                None => "remove it, or use one of those names".into(),
            };
        }
        let missing = quoted.first().filter(|_| problem.starts_with("missing"));
        let schema = (self.schema)();
        let mut advice = "correct or remove it".to_string();
        let mut node = schema.as_value();
        for name in key.split('.').chain(missing.copied()) {
            let Some(property) = property(&schema, node, name) else { continue };
            advice = property["description"].as_str().map_or(advice, |text| text.replace('\n', " "));
            node = property;
        }
        advice
    }

    /// Turns an error about a setting into one that shows where the setting is.
    pub(crate) fn locate(&self, error: Error) -> Error {
        let Error::Setting { key, problem, fix } = error else { return error };
        let within = |inner: &str, outer: &str| format!("{inner}.").starts_with(&format!("{outer}."));
        let root = DeTable::parse(&self.text).map(|root| DeValue::Table(root.into_inner()));
        let written = root.ok().and_then(|root| key_offset(&root, &key));
        let by_flag = self.overridden.iter().rfind(|set| within(&key, set) || (written.is_none() && within(set, &key)));
        let place = match (by_flag, written) {
            (Some(set), _) => format!("--set {set}"),
            (None, Some(offset)) => quote_line(&self.path, &self.text, offset),
            (None, None) => self.path.display().to_string(),
        };
        Error::input(format!("{key}{}{problem}\n  at {place}", if key.is_empty() { "" } else { ": " }), fix)
    }
}

/// Rewrites a serde error, which names Rust's types, in the words of a TOML file.
fn plain_words(problem: &str) -> String {
    let whole = "a whole number, 0 or more";
    let words = [("usize", whole), ("u64", whole), ("u32", whole), ("f64", "a number"), ("a sequence", "a list")];
    let problem =
        problem.split_once("expected struct").map_or(problem.into(), |(start, _)| format!("{start}expected a table"));
    let problem = words
        .iter()
        .fold(problem, |text, (rust, plain)| text.replace(&format!("expected {rust}"), &format!("expected {plain}")));
    problem.replacen("unknown field", "unknown key", 1).replacen("missing field", "missing key", 1).replacen(
        "unknown variant",
        "unknown value",
        1,
    )
}

/// Finds the schema of the property `name` of `node`, through references, alternatives and array items.
fn property<'a>(schema: &'a Schema, node: &'a serde_json::Value, name: &str) -> Option<&'a serde_json::Value> {
    let referred = node["$ref"].as_str().and_then(|pointer| schema.pointer(pointer));
    let mut inner = node["anyOf"].as_array().into_iter().flatten().chain(referred).chain(node.get("items"));
    node["properties"].get(name).or_else(|| inner.find_map(|node| property(schema, node, name)))
}

/// The byte offset of `key` in the text, or else that of the nearest table around it.
fn key_offset(node: &DeValue, key: &str) -> Option<usize> {
    // A quoted key may itself hold dots.
    key.match_indices('.').map(|(at, _)| at).chain([key.len()]).find_map(|at| {
        let child = key[..at].parse().map_or_else(|_| node.get(&key[..at]), |index: usize| node.get(index))?;
        key.get(at + 1..).and_then(|rest| key_offset(child.get_ref(), rest)).or(Some(child.span().start))
    })
}

fn quote_line(path: &Path, text: &str, offset: usize) -> String {
    let line = text.bytes().take(offset).filter(|&byte| byte == b'\n').count();
    let shown: String =
        text.lines().nth(line).unwrap_or_default().trim().chars().filter(|c| !c.is_control()).take(100).collect();
    format!("{}, line {}: {shown}", path.display(), line + 1)
}

fn set(table: &mut Table, key: &str, value: Value) {
    let mut names = key.split('.').map(|name| name.trim_matches('"').to_string()).collect_vec();
    // The keys of these tables are dotted themselves. Those of a sample have two parts, which a range's own may follow.
    let dotted = match &*names[0] {
        "sweep" => names.len() - 1,
        "sample" => (names.len() - 1).min(2),
        _ => 0,
    };
    if dotted > 1 {
        let joined = names.drain(1..=dotted).join(".");
        names.insert(1, joined);
    }
    set_nested(table, &names, value);
}

fn set_nested(table: &mut Table, names: &[String], value: Value) {
    let [first, rest @ ..] = names else { return };
    if rest.is_empty() {
        return drop(table.insert(first.clone(), value));
    }
    let mut inner = table.remove(first).and_then(|inner| inner.try_into().ok()).unwrap_or_default();
    set_nested(&mut inner, rest, value);
    table.insert(first.clone(), Value::Table(inner));
}

/// Resolves `path` against `folder`, into an absolute path.
fn absolute_path(path: &str, folder: &Path) -> Result<PathBuf> {
    crate::paths::check_local(path)?;
    let joined = folder.join(path);
    // Only the parent's links are resolved, since the name of a linked file is part of a run's id.
    let parent = joined.parent().and_then(|parent| parent.canonicalize().ok());
    Ok(parent.zip(joined.file_name()).map_or(joined.clone(), |(parent, name)| parent.join(name)))
}

/// Replaces each setting that is a path by the result of `convert`.
pub(crate) fn map_paths(table: &mut Table, convert: &dyn Fn(&str) -> Result<PathBuf>) -> Result<()> {
    table.iter_mut().try_for_each(|(key, value)| map_paths_under(key, value, convert))
}

fn map_paths_under(key: &str, value: &mut Value, convert: &dyn Fn(&str) -> Result<PathBuf>) -> Result<()> {
    match value {
        Value::String(path) if matches!(key.rsplit('.').next(), Some("file" | "dataset" | "start_from")) => {
            convert(path).map(|converted| *path = converted.display().to_string())
        }
        Value::Array(values) => values.iter_mut().try_for_each(|value| map_paths_under(key, value, convert)),
        Value::Table(table) => map_paths(table, convert),
        _ => Ok(()),
    }
}
