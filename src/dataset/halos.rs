//! A run's rows of `halos` and `profiles`. They follow from its snapshots, so rows that are damaged are simply dropped,
//! and found again.

use std::collections::BTreeMap;

use itertools::Itertools;

use super::Dataset;
use super::commit::RunRows;
use crate::analysis::Halos;
use crate::catalog::{HaloRow, ProfileRow, SnapshotRow};
use crate::error::{At, Result};
use crate::simulation::Run;

/// The halos and the profiles of each snapshot that has been searched, by its index.
#[derive(Default)]
pub(crate) struct HaloTables(BTreeMap<i64, (Vec<HaloRow>, Vec<ProfileRow>)>);

impl HaloTables {
    /// Reads the rows of those `snapshots` that have been searched. It fails unless they are the rows that the
    /// snapshots describe.
    pub(crate) fn read<'a>(
        dataset: &Dataset,
        run: &Run,
        snapshots: impl IntoIterator<Item = &'a SnapshotRow>,
    ) -> Result<Self> {
        let fix = format!("`psistream halos {}` finds them again", dataset.root);
        Self::read_files(dataset, run, snapshots).map_err(|error| error.with_fix(fix))
    }

    fn read_files<'a>(
        dataset: &Dataset,
        run: &Run,
        snapshots: impl IntoIterator<Item = &'a SnapshotRow>,
    ) -> Result<Self> {
        let halo_file = dataset.table::<HaloRow>(run);
        let profile_file = dataset.table::<ProfileRow>(run);
        let mut halos = dataset.read_rows::<HaloRow>(run)?.into_iter().into_group_map_by(|row| row.snapshot);
        let mut profiles = dataset.read_rows::<ProfileRow>(run)?.into_iter().into_group_map_by(|row| row.snapshot);
        let mut tables = Self::default();
        for snapshot in snapshots {
            let Some(count) = snapshot.halos else { continue };
            let halos = halos.remove(&snapshot.snapshot).unwrap_or_default();
            let profiles = profiles.remove(&snapshot.snapshot).unwrap_or_default();
            let is_described =
                |run_id: &str, overdensity| run_id == run.id && Some(overdensity) == snapshot.halo_overdensity;
            if halos.len() as i64 != count || !halos.iter().all(|row| is_described(&row.run_id, row.overdensity)) {
                return Err("rows are missing or out of place").at(&halo_file.location);
            }
            if profiles
                .iter()
                .filter(|row| is_described(&row.run_id, row.overdensity))
                .map(|row| row.halo)
                .dedup()
                .count() as i64
                != count
            {
                return Err("rows are missing or out of place").at(&profile_file.location);
            }
            tables.0.insert(snapshot.snapshot, (halos, profiles));
        }
        Ok(tables)
    }

    /// The halos of a snapshot and their profiles, if it has been searched.
    pub(crate) fn of_snapshot(&self, index: i64) -> Option<&(Vec<HaloRow>, Vec<ProfileRow>)> {
        self.0.get(&index)
    }

    pub(crate) fn halos(&self) -> impl Iterator<Item = &HaloRow> {
        self.0.values().flat_map(|rows| &rows.0)
    }

    /// Replaces the rows of the snapshot of `row`, and records them there.
    pub(super) fn insert(&mut self, row: &mut SnapshotRow, Halos { overdensity, list }: &Halos) {
        let mut rows = (Vec::new(), Vec::new());
        for (rank, halo) in (0..).zip(list) {
            let [x, y, z] = halo.centre;
            rows.0.push(HaloRow {
                run_id: row.run_id.clone(),
                snapshot: row.snapshot,
                halo: rank,
                x,
                y,
                z,
                radius: halo.radius,
                mass: halo.mass,
                overdensity: *overdensity,
                core_radius: halo.core.map(|core| core.radius),
                core_density: halo.core.map(|core| core.density),
                core_mass: halo.core.map(|core| core.mass),
            });
            let overdensity = *overdensity;
            let shell = |&(r, density)| ProfileRow {
                run_id: row.run_id.clone(),
                snapshot: row.snapshot,
                halo: rank,
                r,
                density,
                overdensity,
            };
            rows.1.extend(halo.profile.iter().map(shell));
        }
        row.halos = Some(list.len() as i64);
        row.halo_overdensity = Some(*overdensity);
        self.0.insert(row.snapshot, rows);
    }

    /// Adds the rows of both tables to `rows`, unless no snapshot has been searched.
    pub(super) fn add_to(&self, rows: RunRows) -> Result<RunRows> {
        if self.0.is_empty() {
            return Ok(rows);
        }
        rows.with(self.0.values().flat_map(|rows| &rows.1).cloned())?.with(self.halos().cloned())
    }
}
