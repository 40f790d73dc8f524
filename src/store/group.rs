//! The Zarr group of one run. Its time axis is whole from the start, and reads as NaN until a
//! snapshot's shards are there.

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;

use serde_json::{Map, Value, json};
use zarrs::array::codec::{Crc32cCodec, ZstdCodec};
use zarrs::array::{ArrayBuilder, BytesToBytesCodecTraits, ChunkKeySeparator, FillValue, data_type};

use super::shard::{Shard, ZSTD_LEVEL, seal};
use super::{Frame, Storage, Values, Variable};
use crate::durable::{self, Commit, Writing};
use crate::error::{At, Error, Result};
use crate::field::{Complex, Grid, Precision};

#[derive(Clone)]
pub struct Group {
    pub path: PathBuf,
    pub grid: Grid,
    pub precision: Precision,
    pub storage: Storage,
}

impl Group {
    /// Writes the metadata and the coordinates, apart from files that [pass](Self::check_skeleton) as they are.
    pub fn create(&self, scale_factors: &[f64], attributes: Value) -> Result<()> {
        let mut commit = Commit::default();
        for (name, bytes) in self.skeleton(scale_factors, attributes)? {
            if self.check_file(&name, &bytes).is_err() {
                commit.write(&self.path.join(name), &bytes)?;
            }
        }
        commit.finish()
    }

    /// Checks what [`Self::create`] wrote. Other tools may have added attributes, and saved it in their own way.
    pub fn check_skeleton(&self, scale_factors: &[f64], attributes: Value) -> Result<()> {
        self.skeleton(scale_factors, attributes)?.iter().try_for_each(|(name, bytes)| self.check_file(name, bytes))
    }

    fn check_file(&self, name: &str, expected: &[u8]) -> Result<()> {
        let path = self.path.join(name);
        let found = durable::read(&path)?.ok_or("it is missing").at(&path)?;
        let as_json = || Some(contains(&serde_json::from_slice(&found).ok()?, &serde_json::from_slice(expected).ok()?));
        let is_sound = found == expected || (name.ends_with(".json") && as_json() == Some(true));
        if is_sound { Ok(()) } else { Err("it is not as it was written").at(&path) }
    }

    /// The group's own; null if they cannot be read.
    pub fn attributes(&self) -> Value {
        let node = std::fs::read(self.path.join("zarr.json")).ok();
        node.and_then(|bytes| serde_json::from_slice::<Value>(&bytes).ok()).unwrap_or_default()["attributes"].clone()
    }

    /// The group's own `zarr.json`, which also holds that of every array.
    pub fn metadata(&self, snapshots: usize, attributes: Value) -> Result<Value> {
        let mut arrays = Map::new();
        for variable in self.storage.variables() {
            arrays.insert(variable.name.into(), self.describe(self.field_array(variable, snapshots))?);
        }
        arrays.insert("a".into(), self.describe(coordinate("time", snapshots, "1", "scale factor"))?);
        for axis in ["x", "y", "z"] {
            arrays.insert(axis.into(), self.describe(coordinate(axis, self.grid.n, "Mpc/h", "comoving position"))?);
        }
        Ok(json!({
            "zarr_format": 3,
            "node_type": "group",
            "attributes": attributes,
            "consolidated_metadata": { "kind": "inline", "must_understand": false, "metadata": arrays },
        }))
    }

    fn skeleton(&self, scale_factors: &[f64], attributes: Value) -> Result<Vec<(String, Vec<u8>)>> {
        let group = self.metadata(scale_factors.len(), attributes)?;
        let arrays = group["consolidated_metadata"]["metadata"].as_object().into_iter().flatten();
        let mut files: Vec<_> =
            arrays.map(|(name, array)| (format!("{name}/zarr.json"), array.to_string().into_bytes())).collect();
        let nodes: Vec<_> = (0..self.grid.n).map(|i| i as f64 * self.grid.spacing()).collect();
        for (name, values) in [("a", scale_factors), ("x", &nodes), ("y", &nodes), ("z", &nodes)] {
            let mut bytes = bytemuck::cast_slice(values).to_vec();
            seal(&mut bytes);
            files.push((format!("{name}/c.0"), bytes));
        }
        files.push(("zarr.json".into(), group.to_string().into_bytes()));
        Ok(files)
    }

    fn describe(&self, mut array: ArrayBuilder) -> Result<Value> {
        let metadata = array.chunk_key_encoding_default_separator(ChunkKeySeparator::Dot).build_metadata();
        serde_json::to_value(metadata.at(&self.path)?).at(&self.path)
    }

    fn field_array(&self, variable: Variable, snapshots: usize) -> ArrayBuilder {
        let (kind, fill): (_, FillValue) = match (self.precision, variable.is_complex) {
            (Precision::F32, false) => (data_type::float32(), f32::NAN.into()),
            (Precision::F64, false) => (data_type::float64(), f64::NAN.into()),
            (Precision::F32, true) => (data_type::complex64(), Complex::new(f32::NAN, f32::NAN).into()),
            (Precision::F64, true) => (data_type::complex128(), Complex::new(f64::NAN, f64::NAN).into()),
        };
        let mut attributes = labels(variable.units, variable.meaning);
        attributes.insert("coordinates".into(), "a".into());
        let mut codecs: Vec<Arc<dyn BytesToBytesCodecTraits>> = vec![Arc::new(Crc32cCodec::new())];
        if self.storage.mantissa_bits.is_some() {
            attributes.insert("max_relative_error".into(), self.storage.rounding_error().into());
            codecs.insert(0, Arc::new(ZstdCodec::new(ZSTD_LEVEL, false)));
        }
        let n = self.grid.n as u64;
        let side = Shard::chunk_side(self.grid.n) as u64;
        let mut array = ArrayBuilder::new(vec![snapshots as u64, n, n, n], vec![1, n, n, n], kind, fill);
        array.subchunk_shape(vec![1, side, side, side]).bytes_to_bytes_codecs(codecs);
        array.dimension_names(Some(["time", "x", "y", "z"])).attributes(attributes);
        array
    }

    fn shard(&self, variable: Variable, snapshot: usize) -> (PathBuf, Shard) {
        let cell = self.precision.bytes() * (1 + usize::from(variable.is_complex));
        let shard = Shard { n: self.grid.n, cell, compressed: self.storage.mantissa_bits.is_some() };
        (self.path.join(variable.name).join(format!("c.{snapshot}.0.0.0")), shard)
    }

    pub fn has_first_shard(&self) -> bool {
        self.storage.variables().any(|variable| self.shard(variable, 0).0.exists())
    }

    /// Writes a snapshot durably, and returns its checksum.
    pub fn write(&self, snapshot: usize, frame: &Frame) -> Result<String> {
        let mut commit = Commit::default();
        let checksums = std::thread::scope(|scope| {
            let mut writers = Vec::new();
            for (variable, values) in self.storage.variables().zip(&frame.0) {
                let (path, shard) = self.shard(variable, snapshot);
                let file = commit.stage(&path)?;
                // A thread each, so that one field is copied while another waits for the disk.
                writers.push(scope.spawn(move || shard.write(values.bytes(), &file).writing(&path)));
            }
            let joined = writers.into_iter().map(|writer| writer.join().expect("writing a shard does not panic"));
            joined.collect::<Result<Vec<_>>>()
        })?;
        commit.finish()?;
        Ok(digest(&checksums))
    }

    /// Reads a snapshot, which must have the `checksum` that [`Self::write`] gave.
    pub fn read(&self, snapshot: usize, checksum: &str) -> Result<Frame> {
        self.read_with(snapshot, checksum, self.grid.n, Shard::read)
    }

    /// The periodic sub-cube with this `corner` and `side`, checked as far as it is read.
    pub fn crop(&self, snapshot: usize, checksum: &str, corner: [usize; 3], side: usize) -> Result<Frame> {
        self.read_with(snapshot, checksum, side, |shard, file, cube| shard.crop(file, corner, side, cube))
    }

    fn read_with(
        &self,
        snapshot: usize,
        checksum: &str,
        side: usize,
        read: impl Fn(Shard, &File, &mut [u8]) -> std::io::Result<Vec<u32>>,
    ) -> Result<Frame> {
        let mut arrays = Vec::new();
        let mut checksums = Vec::new();
        for variable in self.storage.variables() {
            let (path, shard) = self.shard(variable, snapshot);
            let file = durable::unless_absent(File::open(&path)).at(&path)?.ok_or("it is missing").at(&path)?;
            let mut values = Values::zeros(self.precision, side.pow(3) * shard.cell / self.precision.bytes());
            checksums.push(read(shard, &file, values.bytes_mut()).at(&path)?);
            arrays.push(values);
        }
        if digest(&checksums) != checksum {
            let cause = format!("snapshot {snapshot} is not the one that the catalog describes");
            return Err(Error::File { path: self.path.clone(), cause });
        }
        Ok(Frame(arrays))
    }
}

/// Whether `found` says all that `expected` does. Consolidated metadata only repeats the rest, and may be dropped.
fn contains(found: &Value, expected: &Value) -> bool {
    match (found, expected) {
        (Value::Object(found), Value::Object(expected)) => {
            let known = |key: &String| expected.contains_key(key) || key == "storage_transformers";
            let holds = |(key, expected): (&String, &Value)| match found.get(key).filter(|found| !found.is_null()) {
                Some(found) => contains(found, expected),
                None => key == "consolidated_metadata",
            };
            // Zarr allows a node no keys but its own.
            expected.iter().all(holds) && (!expected.contains_key("node_type") || found.keys().all(known))
        }
        (Value::Array(found), Value::Array(expected)) => {
            found.len() == expected.len()
                && found.iter().zip(expected).all(|(found, expected)| contains(found, expected))
        }
        _ => found == expected,
    }
}

/// Ties a snapshot's shards to its catalog row, which catches a sound shard in the wrong place.
fn digest(checksums: &[Vec<u32>]) -> String {
    crate::hash::of(bytemuck::cast_slice(&checksums.concat()))[..16].into()
}

fn labels(units: &str, meaning: &str) -> Map<String, Value> {
    Map::from_iter([("units".into(), units.into()), ("long_name".into(), meaning.into())])
}

fn coordinate(dimension: &str, len: usize, units: &str, meaning: &str) -> ArrayBuilder {
    let mut array = ArrayBuilder::new(vec![len as u64], vec![len as u64], data_type::float64(), f64::NAN);
    array.bytes_to_bytes_codecs(vec![Arc::new(Crc32cCodec::new())]);
    array.dimension_names(Some([dimension])).attributes(labels(units, meaning));
    array
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cosmology::Cosmology;
    use crate::field::Snapshot;
    use crate::field::testing::noise;

    #[test]
    fn zarrs_and_our_reader_both_read_what_was_written() {
        for (n, mantissa_bits) in [(6, None), (40, None), (50, Some(10))] {
            let folder = tempfile::tempdir().unwrap();
            let grid = Grid::new(n, 1.0);
            let storage = Storage { mantissa_bits, ..Storage::default() };
            let psi = noise::<f32>(grid.cells(), 1);
            let snapshot = Snapshot { grid, a: 0.2, potential: psi.iter().map(|z| z.im).collect(), psi };
            let frame = Frame::new(snapshot, &storage, &Cosmology::default());
            let group = Group { path: folder.path().into(), grid, precision: Precision::F32, storage };
            group.create(&[0.1, 0.2], json!({})).unwrap();
            let checksum = group.write(1, &frame).unwrap();
            assert_eq!(group.read(1, &checksum).unwrap(), frame);
            assert!(group.read(0, &checksum).is_err());

            let corner = [n - 2, n / 2 - 1, 0];
            let cube = grid.with_side(5);
            let whole = frame.clone().into_snapshot::<f32>(grid, 0.2);
            let crop = group.crop(1, &checksum, corner, cube.n).unwrap().into_snapshot::<f32>(cube, 0.2);
            for cell in 0..cube.cells() {
                let source = grid.cell(std::array::from_fn(|axis| (corner[axis] + cube.node(cell)[axis]) % n));
                assert_eq!((crop.psi[cell], crop.potential[cell]), (whole.psi[source], whole.potential[source]));
            }
            assert!(group.crop(1, "another", corner, cube.n).is_err());

            let store = Arc::new(zarrs::filesystem::FilesystemStore::new(folder.path()).unwrap());
            let array = zarrs::array::Array::open(store, "/psi").unwrap();
            let read = |time| array.retrieve_chunk::<Vec<Complex<f32>>>(&[time, 0, 0, 0]).unwrap();
            assert_eq!(read(1), frame.into_snapshot::<f32>(grid, 0.2).psi);
            assert!(read(0).iter().all(|z| z.is_nan()));
        }
    }
}
