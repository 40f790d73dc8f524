//! Finds and reads the snapshots of a dataset.

use itertools::Itertools;

use super::Dataset;
use crate::augment::Crop;
use crate::catalog::SnapshotRow;
use crate::error::{Error, Result};
use crate::field::{Field, Snapshot, Values};
use crate::simulation::{Run, find_run};
use crate::store::StoreSettings;

impl Dataset {
    pub(crate) fn run(&self, id: &str) -> Result<Run> {
        find_run(&self.manifest()?.runs(), id, &self.root).cloned()
    }

    /// The committed snapshots of `run`, in order.
    pub(crate) fn snapshots(&self, run: &Run) -> Result<Vec<SnapshotRow>> {
        self.rows(run)
    }

    pub(crate) fn snapshot_at(&self, run: &Run, time: f64) -> Result<SnapshotRow> {
        let rows = self.snapshots(run)?.into_iter();
        let nearest = rows.sorted_by(|x, y| (x.a - time).abs().total_cmp(&(y.a - time).abs())).collect_vec();
        nearest.first().filter(|row| (row.a - time).abs() <= 1e-5 * row.a).cloned().ok_or_else(|| {
            let fix = match nearest.iter().take(3).map(|row| row.a).join(", ") {
                none if none.is_empty() => "give a run that has snapshots".into(),
                some => format!("give one that it has; the nearest are {some}"),
            };
            Error::input(format!("{} has no snapshot at {} = {time}", run.id, run.case.clock().axes().time.name), fix)
        })
    }

    /// Reads the snapshot of `row`. Every byte is checked, and Zarr's fill values are never returned.
    pub(crate) fn read(&self, run: &Run, row: &SnapshotRow) -> Result<Snapshot> {
        self.group(run).read(row.snapshot as usize, self.checksum(row)?).map_err(|error| self.damaged(error))
    }

    fn checksum<'a>(&self, row: &'a SnapshotRow) -> Result<&'a str> {
        row.checksum.as_deref().ok_or_else(|| {
            let problem = format!("{} was made without keeping its snapshots", self.root);
            Error::input(problem, "run it again into another folder, without `store.keep_snapshots = false`")
        })
    }

    /// Reads ψ and V in single precision, as the networks take them.
    pub(crate) fn read_wave(&self, run: &Run, row: &SnapshotRow) -> Result<Snapshot> {
        if !run.case.settings.store.has_psi_and_potential() {
            return Err(Error::input(format!("{} lacks `psi` or `potential`", run.id), "give a run that stores both"));
        }
        Ok(run.case.wave_for_networks(self.read(run, row)?))
    }

    /// Reads the density, or returns `None` if neither it nor ψ is stored.
    pub(crate) fn read_density(&self, run: &Run, row: &SnapshotRow) -> Result<Option<Vec<f32>>> {
        let store = &run.case.settings.store;
        if !store.keep_snapshots || ![Field::PSI, Field::DENSITY].iter().any(|field| store.fields.contains(field)) {
            return Ok(None);
        }
        let only_density = StoreSettings { fields: vec![Field::DENSITY], ..StoreSettings::default() };
        let snapshot = only_density.prepare(self.read(run, row)?, &*run.case.clock());
        Ok(snapshot.into_values(Field::DENSITY).map(Values::into_vec))
    }

    /// Reads ψ and V in a sub-cube, in single precision. Only the chunks that overlap it are read.
    pub(crate) fn read_crop(&self, run: &Run, row: &SnapshotRow, Crop { corner, side }: Crop) -> Result<Snapshot> {
        let cube = self.group(run).crop(row.snapshot as usize, self.checksum(row)?, corner, side);
        Ok(cube.map_err(|error| self.damaged(error))?.keep(&Field::WAVE).into_f32())
    }

    /// Returns ψ and V at the start of a run. They are computed again unless they are stored as its first snapshot.
    pub(crate) fn initial_wave(&self, run: &Run) -> Result<Snapshot> {
        let case = &run.case;
        if case.stores_start() && case.settings.store.keep_snapshots {
            return self.read_wave(run, &self.snapshot_at(run, case.start())?);
        }
        run.initial_wave(&self.initial_conditions(case)?)
    }
}
