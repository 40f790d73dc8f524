//! Times the store's writes and reads for `benches/store.py`.

use std::path::Path;
use std::time::Instant;

use rand::RngExt;

use super::StoreSettings;
use super::group::ZarrGroup;
use crate::cosmology::{Clock, Cosmology};
use crate::error::Result;
use crate::field::{Complex, Grid, Precision, Snapshot};
use crate::storage::Location;

/// Writes `count` snapshots of noise durably, and reads them back. Returns the seconds of each write and each read.
pub fn time_store(path: &Path, side: usize, count: usize) -> Result<[Vec<f64>; 2]> {
    let grid = Grid::new(side, 1.0);
    let mut random = crate::random::keyed(&[0]);
    let psi = (0..grid.cells()).map(|_| Complex::new(random.random(), random.random())).collect();
    let snapshot = Snapshot::wave::<f32>(grid, 0.1, psi, (0..grid.cells()).map(|_| random.random()).collect());
    let group = ZarrGroup {
        location: Location::new(path),
        grid,
        precision: Precision::F32,
        settings: &StoreSettings::default(),
        axes: Cosmology::default().axes(),
        times: &vec![0.1; count],
    };
    group.create(serde_json::json!({}), None)?;

    let mut writes = Vec::new();
    let mut checksums = Vec::new();
    for index in 0..count {
        let began = Instant::now();
        checksums.push(group.write(index, &snapshot)?);
        writes.push(began.elapsed().as_secs_f64());
    }
    let mut reads = Vec::new();
    for (index, checksum) in checksums.iter().enumerate() {
        let began = Instant::now();
        let read = group.read(index, checksum)?;
        reads.push(began.elapsed().as_secs_f64());
        assert!(read == snapshot);
    }
    Ok([writes, reads])
}
