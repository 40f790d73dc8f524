//! Finding and reading the snapshots of a dataset.

use itertools::Itertools;

use super::{Dataset, Run, Settings};
use crate::analysis::complete;
use crate::catalog::{RunRow, SnapshotRow};
use crate::error::{Error, Result};
use crate::field::{Grid, Snapshot};
use crate::store::Frame;

impl Run {
    /// Where the store rounds, V is solved for again, since ∇² would amplify its rounding.
    pub fn snapshot(&self, frame: Frame, index: usize) -> Snapshot<f32> {
        let Settings { cosmology, simulation, store, .. } = &self.case.settings;
        let stored = frame.into_snapshot(simulation.full_grid(), self.case.scale_factors[index]);
        if store.mantissa_bits.is_some() { complete(stored.psi, stored.grid, stored.a, cosmology) } else { stored }
    }
}

impl Dataset {
    pub fn run(&self, id: &str) -> Result<Run> {
        let runs = self.manifest()?.runs();
        runs.iter().find(|run| run.id == id).cloned().ok_or_else(|| {
            let known = runs.iter().take(3).map(|run| &run.id).join(", ");
            let fix = format!("give a `run_id` of the runs table, such as {known}");
            Error::input(format!("{} has no run {id:?}", self.path.display()), fix)
        })
    }

    /// The committed snapshots of `run`, in order.
    pub fn snapshots(&self, run: &Run) -> Result<Vec<SnapshotRow>> {
        self.rows(run)
    }

    pub fn snapshot_at(&self, run: &Run, a: f64) -> Result<SnapshotRow> {
        let rows = self.snapshots(run)?.into_iter();
        let nearest = rows.sorted_by(|x, y| (x.a - a).abs().total_cmp(&(y.a - a).abs())).collect_vec();
        nearest.first().filter(|row| (row.a / a - 1.0).abs() < 1e-5).cloned().ok_or_else(|| {
            let fix = match nearest.iter().take(3).map(|row| row.a).join(", ") {
                none if none.is_empty() => "give a run that has snapshots".into(),
                some => format!("give one that it has; the nearest are {some}"),
            };
            Error::input(format!("{} has no snapshot at a = {a}", run.id), fix)
        })
    }

    /// Whether the grid still held the run at this snapshot.
    pub fn is_resolved(&self, run: &Run, row: &SnapshotRow) -> Result<bool> {
        Ok(self.rows::<RunRow>(run)?.first().is_some_and(|summary| row.a <= summary.resolved_until))
    }

    /// Every byte is checked; fill values are never returned.
    pub fn read(&self, run: &Run, row: &SnapshotRow) -> Result<Frame> {
        self.group(run).read(row.snapshot as usize, self.checksum(row)?).map_err(|error| self.damaged(error))
    }

    fn checksum<'a>(&self, row: &'a SnapshotRow) -> Result<&'a str> {
        row.checksum.as_deref().ok_or_else(|| {
            let problem = format!("{} was made without keeping its snapshots", self.path.display());
            Error::input(problem, "run it again into another folder, without `store.keep_snapshots = false`")
        })
    }

    pub fn wavefunction(&self, run: &Run, row: &SnapshotRow) -> Result<Snapshot<f32>> {
        if !run.case.settings.store.has_wavefunction() {
            return Err(Error::input(format!("{} lacks `psi` or `potential`", run.id), "give a run that stores both"));
        }
        Ok(run.snapshot(self.read(run, row)?, row.snapshot as usize))
    }

    /// |ψ|²; `None` if neither it nor ψ is kept.
    pub fn density(&self, run: &Run, row: &SnapshotRow) -> Result<Option<Vec<f32>>> {
        let store = &run.case.settings.store;
        let found = store.variables().find_position(|variable| ["psi", "density"].contains(&variable.name));
        let Some((index, variable)) = found.filter(|_| store.keep_snapshots) else { return Ok(None) };
        let values = self.read(run, row)?.0.swap_remove(index).into_vec::<f32>();
        Ok(Some(if variable.is_complex {
            values.chunks(2).map(|z| z[0] * z[0] + z[1] * z[1]).collect()
        } else {
            values
        }))
    }

    /// The sub-cube with this `corner` and `side`, which may wrap. Only its chunks are read.
    pub fn crop(&self, run: &Run, row: &SnapshotRow, corner: [usize; 3], side: usize) -> Result<Snapshot<f32>> {
        let group = self.group(run);
        let frame = group.crop(row.snapshot as usize, self.checksum(row)?, corner, side);
        let grid = Grid::new(side, side as f64 * group.grid.spacing());
        Ok(frame.map_err(|error| self.damaged(error))?.into_snapshot(grid, row.a))
    }

    /// A run's initial conditions: its first snapshot if that is they, and otherwise made again.
    pub fn start(&self, run: &Run) -> Result<Snapshot<f32>> {
        let case = &run.case;
        let grid = run.case.settings.simulation.full_grid();
        if case.stores_start() && case.settings.store.keep_snapshots {
            return self.wavefunction(run, &self.snapshot_at(run, case.start())?);
        }
        let psi = self.source(case)?.wavefunction(run)?;
        Ok(complete(psi, grid, case.start(), &case.settings.cosmology))
    }
}
