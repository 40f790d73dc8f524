//! Finds and reads the snapshots of a dataset.

use itertools::Itertools;

use super::Dataset;
use crate::augment::Crop;
use crate::catalog::SnapshotRow;
use crate::error::{Error, Result};
use crate::field::Snapshot;
use crate::simulation::Run;

/// One of a run's snapshots. A time or a redshift may be rounded or cut short, as long as it fits only one snapshot.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SnapshotChoice {
    /// By its scale factor, to four decimals or more.
    Time(f64),
    /// By its redshift, to two decimals or more.
    Redshift(f64),
    /// By its index along the time axis, from 0.
    Index(usize),
}

impl From<f64> for SnapshotChoice {
    fn from(time: f64) -> Self {
        Self::Time(time)
    }
}

/// Whether `typed` is `value`, rounded or cut to as many decimals as it has, and to at least `min_decimals`.
fn abbreviates(typed: f64, value: f64, min_decimals: usize) -> bool {
    let decimals = typed.to_string().split_once('.').map_or(0, |(_, decimals)| decimals.len()).max(min_decimals);
    let excess = (value - typed) * 10f64.powi(decimals as i32);
    (-0.5001..0.9999).contains(&excess)
}

impl Dataset {
    pub(crate) fn run(&self, id: &str) -> Result<Run> {
        self.manifest()?.into_runs().find(id, &self.root)
    }

    /// The committed snapshots of `run`, in order.
    pub(crate) fn snapshots(&self, run: &Run) -> Result<Vec<SnapshotRow>> {
        self.rows(run)
    }

    pub(crate) fn snapshot_at(&self, run: &Run, time: f64) -> Result<SnapshotRow> {
        self.find_snapshot(run, SnapshotChoice::Time(time))
    }

    pub(crate) fn find_snapshot(&self, run: &Run, choice: SnapshotChoice) -> Result<SnapshotRow> {
        let rows = self.snapshots(run)?;
        let (name, typed, decimals, value): (_, _, _, fn(&SnapshotRow) -> f64) = match choice {
            SnapshotChoice::Time(time) => (run.case.clock().axes().time.name, time, 4, |row| row.a),
            SnapshotChoice::Redshift(z) => ("z", z, 2, |row| 1.0 / row.a - 1.0),
            SnapshotChoice::Index(index) => ("index", index as f64, 0, |row| row.snapshot as f64),
        };
        let distance = |row: &SnapshotRow| (value(row) - typed).abs();
        let nearest = rows.iter().sorted_by(|x, y| distance(x).total_cmp(&distance(y))).collect_vec();
        let exact = nearest.first().filter(|row| distance(row) <= 1e-12 * typed);
        let matching = nearest.iter().filter(|row| abbreviates(typed, value(row), decimals)).collect_vec();
        // A value in single precision has more digits than are right.
        let close = nearest.first().filter(|row| matching.is_empty() && distance(row) < 1e-5 * typed);
        if let Some(&row) = exact.or(matching.iter().copied().exactly_one().ok()).or(close) {
            return Ok(row.clone());
        }
        let shown = |row: &&SnapshotRow| (value(row) * 1e10).round() / 1e10;
        let listed = nearest.iter().take(3).map(shown).join(", ");
        let (count, fix) = match (rows.len(), matching.len()) {
            (0, _) => ("no snapshot", "give a run that has snapshots".into()),
            (_, 0) => ("no snapshot", format!("give one that it has; the nearest are {listed}")),
            _ => ("several snapshots", format!("give more digits; the nearest are {listed}")),
        };
        Err(Error::input(format!("{} has {count} at {name} = {typed}", run.id), fix))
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

    /// Reads the stored fields in a sub-cube, in single precision. Only the chunks that overlap it are read.
    pub(crate) fn read_crop(&self, run: &Run, row: &SnapshotRow, Crop { corner, side }: Crop) -> Result<Snapshot> {
        let cube = self.group(run).crop(row.snapshot as usize, self.checksum(row)?, corner, side);
        Ok(cube.map_err(|error| self.damaged(error))?.into_f32())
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
