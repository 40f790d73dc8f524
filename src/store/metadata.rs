//! The files of a group that are written before any snapshot: its Zarr metadata and its coordinates.

use std::sync::Arc;

use serde_json::{Map, Value, json};
use zarrs::array::codec::{Crc32cCodec, ZstdCodec};
use zarrs::array::{ArrayBuilder, BytesToBytesCodecTraits, ChunkKeySeparator, FillValue, data_type};

use super::group::ZarrGroup;
use super::shard::{Shard, ZSTD_LEVEL, append_crc32c};
use crate::cosmology::Axes;
use crate::error::{At, Result};
use crate::field::{ArraySpec, Complex, Precision};
use crate::storage::Location;

impl ZarrGroup<'_> {
    /// Writes the metadata and the coordinates. A file that passes [`Self::check_metadata`] is left as it is.
    ///
    /// Most of these files are the same in every run of a case. Those that an `earlier` group has are shared with it.
    pub(crate) fn create(&self, attributes: Value, earlier: Option<&Location>) -> Result<()> {
        let mut transaction = self.location.begin();
        for (name, bytes) in self.metadata_files(attributes)? {
            if self.check_file(&name, &bytes).is_ok() {
                continue;
            }
            let is_same = |twin: &Location| twin.read().is_ok_and(|found| found.as_ref() == Some(&bytes));
            match earlier.map(|group| group.join(&name)).filter(is_same) {
                Some(twin) => transaction.write_same_as(&self.location.join(name), &bytes, &twin)?,
                None => transaction.write(&self.location.join(name), &bytes)?,
            }
        }
        transaction.finish()
    }

    /// Checks the files that [`Self::create`] wrote. Other tools may have added attributes or reformatted the JSON.
    ///
    /// The group was created with `created_times`, which may have changed since. A crash during the change leaves
    /// files of both kinds, so each file may have either time axis.
    pub(crate) fn check_metadata(&self, attributes: Value, created_times: &[f64]) -> Result<()> {
        let created = ZarrGroup { times: created_times, location: self.location.clone(), ..*self };
        created.metadata_files(attributes.clone())?.iter().enumerate().try_for_each(|(index, (name, bytes))| {
            self.check_file(name, bytes)
                .or_else(|_| self.check_file(name, &self.metadata_files(attributes.clone())?[index].1))
        })
    }

    fn check_file(&self, name: &str, expected: &[u8]) -> Result<()> {
        let file = self.location.join(name);
        let found = file.read()?.ok_or("it is missing").at(&file)?;
        let as_json = || Some(contains(&serde_json::from_slice(&found).ok()?, &serde_json::from_slice(expected).ok()?));
        let is_sound = found == expected || (name.ends_with(".json") && as_json() == Some(true));
        if is_sound { Ok(()) } else { Err("it is not as it was written").at(&file) }
    }

    /// The group's stored attributes, or null if they cannot be read.
    pub(crate) fn attributes(&self) -> Value {
        let node = self.location.join("zarr.json").read().ok().flatten();
        node.and_then(|bytes| serde_json::from_slice::<Value>(&bytes).ok()).unwrap_or_default()["attributes"].clone()
    }

    /// The contents of the group's `zarr.json`, which also holds the metadata of every array.
    pub(crate) fn metadata(&self, attributes: Value) -> Result<Value> {
        let Axes { time, length_units, position_name } = self.axes;
        let snapshots = self.times.len();
        let mut arrays = Map::new();
        for spec in self.settings.arrays() {
            arrays.insert(spec.name.into(), self.array_metadata(self.field_array(spec, snapshots))?);
        }
        arrays.insert(
            time.name.into(),
            self.array_metadata(coordinate_array("time", snapshots, time.units, time.long_name))?,
        );
        for axis in ["x", "y", "z"] {
            arrays.insert(
                axis.into(),
                self.array_metadata(coordinate_array(axis, self.grid.side, length_units, position_name))?,
            );
        }
        Ok(json!({
            "zarr_format": 3,
            "node_type": "group",
            "attributes": attributes,
            "consolidated_metadata": { "kind": "inline", "must_understand": false, "metadata": arrays },
        }))
    }

    /// The name and the contents of each file that [`Self::create`] writes.
    fn metadata_files(&self, attributes: Value) -> Result<Vec<(String, Vec<u8>)>> {
        let group = self.metadata(attributes)?;
        let arrays = group["consolidated_metadata"]["metadata"].as_object().into_iter().flatten();
        let mut files: Vec<_> =
            arrays.map(|(name, array)| (format!("{name}/zarr.json"), array.to_string().into_bytes())).collect();
        let nodes: Vec<_> = (0..self.grid.side).map(|i| i as f64 * self.grid.spacing()).collect();
        for (name, values) in [(self.axes.time.name, self.times), ("x", &nodes), ("y", &nodes), ("z", &nodes)] {
            let mut bytes = bytemuck::cast_slice(values).to_vec();
            append_crc32c(&mut bytes);
            files.push((format!("{name}/c.0"), bytes));
        }
        files.push(("zarr.json".into(), group.to_string().into_bytes()));
        Ok(files)
    }

    fn array_metadata(&self, mut array: ArrayBuilder) -> Result<Value> {
        let metadata = array.chunk_key_encoding_default_separator(ChunkKeySeparator::Dot).build_metadata();
        serde_json::to_value(metadata.at(&self.location)?).at(&self.location)
    }

    fn field_array(&self, spec: &ArraySpec, snapshots: usize) -> ArrayBuilder {
        let (element_type, fill): (_, FillValue) = match (self.precision, spec.is_complex()) {
            (Precision::F32, false) => (data_type::float32(), f32::NAN.into()),
            (Precision::F64, false) => (data_type::float64(), f64::NAN.into()),
            (Precision::F32, true) => (data_type::complex64(), Complex::new(f32::NAN, f32::NAN).into()),
            (Precision::F64, true) => (data_type::complex128(), Complex::new(f64::NAN, f64::NAN).into()),
        };
        let mut attributes = label_attributes(spec.units, spec.long_name);
        attributes.insert("coordinates".into(), self.axes.time.name.into());
        let mut codecs: Vec<Arc<dyn BytesToBytesCodecTraits>> = vec![Arc::new(Crc32cCodec::new())];
        if self.settings.mantissa_bits.is_some() && spec.is_on_nodes() {
            let error = if spec.may_be_rounded() { self.settings.rounding_error() } else { 0.0 };
            attributes.insert("max_relative_error".into(), error.into());
            codecs.insert(0, Arc::new(ZstdCodec::new(ZSTD_LEVEL, false)));
        }
        let shape = spec.shape(self.grid.side);
        let over_times = |times: u64| [&[times], &shape[..]].concat();
        let mut array = ArrayBuilder::new(over_times(snapshots as u64), over_times(1), element_type, fill);
        let mut dimensions = &["time", "axis"][..=shape.len().min(1)];
        if spec.is_on_nodes() {
            let chunk_side = Shard::chunk_side(self.grid.side) as u64;
            array.subchunk_shape(vec![1, chunk_side, chunk_side, chunk_side]);
            dimensions = &["time", "x", "y", "z"];
        }
        array.bytes_to_bytes_codecs(codecs).dimension_names(Some(dimensions.iter().copied())).attributes(attributes);
        array
    }
}

/// Whether `found` has every key and value of `expected`. The consolidated metadata only repeats other files, so it
/// may be absent.
fn contains(found: &Value, expected: &Value) -> bool {
    match (found, expected) {
        (Value::Object(found), Value::Object(expected)) => {
            let is_known_key = |key: &String| expected.contains_key(key) || key == "storage_transformers";
            let has_entry = |(key, expected): (&String, &Value)| match found.get(key).filter(|found| !found.is_null()) {
                Some(found) => contains(found, expected),
                None => key == "consolidated_metadata",
            };
            // Zarr allows no extra keys at the top level of a node.
            expected.iter().all(has_entry) && (!expected.contains_key("node_type") || found.keys().all(is_known_key))
        }
        (Value::Array(found), Value::Array(expected)) => {
            found.len() == expected.len()
                && found.iter().zip(expected).all(|(found, expected)| contains(found, expected))
        }
        _ => found == expected,
    }
}

fn label_attributes(units: &str, long_name: &str) -> Map<String, Value> {
    Map::from_iter([("units".into(), units.into()), ("long_name".into(), long_name.into())])
}

fn coordinate_array(dimension: &str, len: usize, units: &str, long_name: &str) -> ArrayBuilder {
    let mut array = ArrayBuilder::new(vec![len as u64], vec![len as u64], data_type::float64(), f64::NAN);
    array.bytes_to_bytes_codecs(vec![Arc::new(Crc32cCodec::new())]);
    array.dimension_names(Some([dimension])).attributes(label_attributes(units, long_name));
    array
}
