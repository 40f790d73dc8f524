//! Writes and reads the Zarr group of one run. Its time axis has its full length from the start, and a snapshot reads
//! as NaN until its shards are written.

use std::io;

use super::StoreSettings;
use super::shard::{Shard, read_lone_chunk, write_lone_chunk};
use crate::cosmology::Axes;
use crate::error::{At, Error, Result};
use crate::field::{Array, ArraySpec, Grid, Precision, Snapshot, Values};
use crate::storage::{Location, OpenFile, Writing};

pub(crate) struct ZarrGroup<'a> {
    pub location: Location,
    pub grid: Grid,
    pub precision: Precision,
    pub settings: &'a StoreSettings,
    pub axes: Axes,
    /// The times of all the snapshots that are planned.
    pub times: &'a [f64],
}

impl ZarrGroup<'_> {
    /// The file of one array of one snapshot, and its layout if it is a shard.
    fn shard(&self, spec: &ArraySpec, index: usize) -> (Location, Option<Shard>) {
        let cell_bytes = self.precision.bytes() * spec.reals_per_cell();
        let shard = Shard { side: self.grid.side, cell_bytes, compressed: self.settings.mantissa_bits.is_some() };
        let key = format!("{}/c.{index}{}", spec.name, ".0".repeat(spec.shape(self.grid.side).len()));
        (self.location.join(key), spec.is_on_nodes().then_some(shard))
    }

    pub(crate) fn has_first_shard(&self) -> bool {
        self.settings.arrays().any(|spec| self.shard(spec, 0).0.exists())
    }

    /// Writes a [prepared](StoreSettings::prepare) snapshot durably, and returns its checksum.
    pub(crate) fn write(&self, index: usize, snapshot: &Snapshot) -> Result<String> {
        assert!(self.settings.arrays().eq(snapshot.arrays.iter().map(|array| array.spec)), "it has the stored fields");
        assert_eq!(snapshot.grid.side, self.grid.side, "it is on the stored grid");
        let mut transaction = self.location.begin();
        let checksums = std::thread::scope(|scope| {
            let mut writers = Vec::new();
            for Array { spec, values } in &snapshot.arrays {
                let (location, shard) = self.shard(spec, index);
                let mut file = transaction.stage(&location, values.bytes().len())?;
                // Each array has its own thread, so that one is copied while another waits for the disk.
                writers.push(scope.spawn(move || {
                    let checksums = match shard {
                        Some(shard) => shard.write(values.bytes(), &mut file),
                        None => write_lone_chunk(values.bytes(), &mut file),
                    };
                    let checksums = checksums.writing(&location)?;
                    file.sync().writing(&location)?;
                    Ok(checksums)
                }));
            }
            let joined = writers.into_iter().map(|writer| writer.join().expect("writing a shard does not panic"));
            joined.collect::<Result<Vec<_>>>()
        })?;
        transaction.finish()?;
        Ok(digest(&checksums))
    }

    /// Reads a snapshot, which must have the `checksum` that [`Self::write`] gave.
    pub(crate) fn read(&self, index: usize, checksum: &str) -> Result<Snapshot> {
        self.read_with(index, checksum, self.grid, Shard::read)
    }

    /// Reads the periodic sub-cube with this `corner` and `side`, and checks the chunks that it lies in.
    pub(crate) fn crop(&self, index: usize, checksum: &str, corner: [usize; 3], side: usize) -> Result<Snapshot> {
        let grid = Grid::new(side, side as f64 * self.grid.spacing());
        self.read_with(index, checksum, grid, |shard, file, cube| shard.crop(file, corner, side, cube))
    }

    fn read_with(
        &self,
        index: usize,
        checksum: &str,
        grid: Grid,
        read: impl Fn(Shard, &dyn OpenFile, &mut [u8]) -> io::Result<Vec<u32>>,
    ) -> Result<Snapshot> {
        let mut arrays = Vec::new();
        let mut checksums = Vec::new();
        for spec in self.settings.arrays() {
            let (location, shard) = self.shard(spec, index);
            let file = location.open()?.ok_or("it is missing").at(&location)?;
            let len = spec.shape(grid.side).iter().product::<u64>() as usize;
            let mut values = Values::zeros(self.precision, len * if spec.is_complex() { 2 } else { 1 });
            let of_array = match shard {
                Some(shard) => read(shard, &*file, values.bytes_mut()),
                None => read_lone_chunk(&*file, values.bytes_mut()),
            };
            checksums.push(of_array.at(&location)?);
            arrays.push(Array { spec, values });
        }
        match self.times.get(index) {
            Some(&time) if digest(&checksums) == checksum => Ok(Snapshot { grid, time, arrays }),
            _ => {
                Err(Error::file(&self.location, format!("snapshot {index} is not the one that the catalog describes")))
            }
        }
    }
}

/// Combines the chunks' checksums into the snapshot's checksum. It ties the shards to their catalog row, which
/// catches an undamaged shard in the wrong place.
fn digest(checksums: &[Vec<u32>]) -> String {
    crate::hash::sha256(bytemuck::cast_slice(&checksums.concat()))[..16].into()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cosmology::{Clock, Cosmology};
    use crate::field::Complex;
    use crate::field::testing::noise;

    #[test]
    fn zarrs_and_our_reader_both_read_what_was_written() {
        for (side, mantissa_bits) in [(6, None), (40, None), (50, Some(10))] {
            let folder = tempfile::tempdir().unwrap();
            let grid = Grid::new(side, 1.0);
            let settings = &StoreSettings { mantissa_bits, ..StoreSettings::default() };
            let clock = Cosmology::default();
            let psi = noise::<f32>(grid.cells(), 1);
            let potential = psi.iter().map(|z| z.im).collect();
            let whole = settings.prepare(Snapshot::wave(grid, 0.2, psi, potential), &clock);
            let group = ZarrGroup {
                location: Location::new(&folder),
                grid,
                precision: Precision::F32,
                settings,
                axes: clock.axes(),
                times: &[0.1, 0.2],
            };
            group.create(serde_json::json!({}), None).unwrap();
            let checksum = group.write(1, &whole).unwrap();
            assert_eq!(group.read(1, &checksum).unwrap(), whole);
            assert!(group.read(0, &checksum).is_err());

            let corner = [side - 2, side / 2 - 1, 0];
            let crop = group.crop(1, &checksum, corner, 5).unwrap();
            for cell in 0..125 {
                let source = grid.cell(std::array::from_fn(|axis| (corner[axis] + crop.grid.node(cell)[axis]) % side));
                assert_eq!(
                    (crop.psi()[cell], crop.potential()[cell]),
                    (whole.psi()[source], whole.potential()[source])
                );
            }
            assert!(group.crop(1, "another", corner, 5).is_err());

            let store = std::sync::Arc::new(zarrs_filesystem::FilesystemStore::new(folder.path()).unwrap());
            let array = zarrs::array::Array::open(store, "/psi").unwrap();
            let read = |time| array.retrieve_chunk::<Vec<Complex<f32>>>(&[time, 0, 0, 0]).unwrap();
            assert_eq!(read(1), whole.psi());
            assert!(read(0).iter().all(|z| z.is_nan()));
        }
    }
}
