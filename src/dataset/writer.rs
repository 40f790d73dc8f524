//! Commits one run: shards first, then `spectra` and `snapshots`, and its `runs` row last.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use itertools::Itertools;
use serde_json::{Value, json};

use super::verify::Damage;
use super::{Claim, Dataset, FORMAT_VERSION, Outcome, Restart, Run, Tally};
use crate::analysis::Diagnostics;
use crate::catalog::{RunRow, SnapshotRow, SpectrumRow, Status};
use crate::durable;
use crate::error::Result;
use crate::store::{Frame, Group};

/// A snapshot that is ready to store.
pub struct Measured {
    pub index: usize,
    pub frame: Frame,
    pub diagnostics: Diagnostics,
}

/// k, the power and the modes of a row of `spectra`.
type ShellRow = (f64, Option<f64>, i64);

impl Run {
    /// Those of its Zarr group. The last one ties the others to the case, and shows any change to them.
    fn attributes(&self, [settings, psistream_version, format_version]: [Value; 3]) -> Value {
        let checksum = json!((&self.case.id, &settings, &psistream_version, &format_version)).to_string();
        json!({
            "run_id": self.id,
            "seed": self.realization.seed,
            "box_mpc_h": self.case.settings.simulation.box_mpc_h,
            "settings": settings,
            "psistream_version": psistream_version,
            "format_version": format_version,
            "checksum": crate::hash::of(checksum.as_bytes())[..16],
        })
    }

    /// What a group's attributes should be, given the settings and the versions that it was `found` to name.
    pub(super) fn expected_attributes(&self, found: &Value) -> Value {
        let mut expected =
            self.attributes(["settings", "psistream_version", "format_version"].map(|key| found[key].clone()));
        if let Some(attributes) = expected.as_object_mut().filter(|_| found["format_version"] == 1) {
            attributes.remove("checksum");
        }
        expected
    }
}

pub struct Writer {
    dataset: Dataset,
    run: Run,
    group: Group,
    _claim: Claim,
    rows: BTreeMap<usize, (SnapshotRow, Vec<ShellRow>)>,
    /// What `verify` noted, less what has been remade.
    damage: Damage,
    /// The row of a finished run, which remaking some of its snapshots must not change.
    finished: Option<RunRow>,
    tally: Tally,
    has_group: bool,
    /// When the rows that are not yet in the catalog should go there.
    due: Option<Instant>,
    interval: Duration,
}

impl Writer {
    /// `None` if another process has the run.
    pub fn claim(dataset: &Dataset, run: &Run) -> Result<Option<Self>> {
        dataset.check_lease()?;
        let Some(claim) = Claim::take(dataset, &run.id)? else { return Ok(None) };
        let damage = Damage::noted(dataset, run)?;
        let mut rows = BTreeMap::new();
        let mut finished = None;
        if !damage.catalog {
            let mut shells = dataset.rows::<SpectrumRow>(run)?.into_iter().into_group_map_by(|row| row.snapshot);
            for row in dataset.snapshots(run)? {
                let shells = shells.remove(&row.snapshot).unwrap_or_default();
                let shells = shells.iter().map(|row| (row.k, row.power, row.modes));
                rows.insert(row.snapshot as usize, (row, shells.collect()));
            }
            if dataset.finished(run)?.is_some() {
                finished = dataset.rows(run)?.pop();
            }
        }
        Ok(Some(Self {
            dataset: dataset.clone(),
            run: run.clone(),
            group: dataset.group(run),
            _claim: claim,
            has_group: !rows.is_empty() && !damage.metadata,
            rows,
            finished,
            damage,
            tally: Tally::default(),
            due: None,
            interval: Duration::from_millis(200),
        }))
    }

    /// The snapshots that have no row, or that are damaged.
    fn missing(&self) -> BTreeSet<usize> {
        let wanted = if self.finished.is_some() { self.rows.len() } else { self.run.case.scale_factors.len() };
        (0..wanted)
            .filter(|index| !self.rows.contains_key(index))
            .chain(self.damage.snapshots.iter().copied())
            .collect()
    }

    /// The snapshots to make, in order; `None` if the solver is not needed. It may be needed for
    /// none of them, to learn how a run ended whose last rows were lost in a crash.
    pub fn work(&self) -> Option<Vec<usize>> {
        let missing = self.missing();
        (self.finished.is_none() || !missing.is_empty()).then(|| missing.into_iter().collect())
    }

    /// The snapshots that have a row, damaged or not.
    pub fn committed(&self) -> usize {
        self.rows.len()
    }

    /// The restart point, if there is one that comes before all that is missing.
    pub fn restart(&self) -> Option<Restart> {
        let first = self.missing().first().map_or(f64::INFINITY, |&index| self.run.case.scale_factors[index]);
        self.dataset.load_restart(&self.run).filter(|restart| restart.state.a <= first)
    }

    /// Writes the group's metadata, where that is still to do.
    pub fn prepare(&mut self) -> Result<()> {
        self.dataset.check_lease()?;
        let case = &self.run.case;
        if case.settings.store.keep_snapshots && !std::mem::replace(&mut self.has_group, true) {
            let versions = [json!(case.settings).to_string().into(), crate::VERSION.into(), FORMAT_VERSION.into()];
            self.group.create(&case.scale_factors, self.run.attributes(versions))?;
        }
        Ok(())
    }

    /// Stores a snapshot. Its rows wait for [`Self::commit`].
    pub fn put(&mut self, &Measured { index, ref frame, ref diagnostics }: &Measured, tally: Tally) -> Result<()> {
        self.prepare()?;
        let run_id = &self.run.id;
        let snapshot = index as i64;
        let row = SnapshotRow {
            run_id: run_id.clone(),
            snapshot,
            a: self.run.case.scale_factors[index],
            mass_error: diagnostics.mass_error,
            energy_error: diagnostics.energy_error,
            edge_mass: diagnostics.edge_mass,
            grid_error: Some(diagnostics.grid_error),
            max_density: diagnostics.max_density,
            min_potential: Some(diagnostics.potential_range[0]),
            max_potential: Some(diagnostics.potential_range[1]),
            checksum: self.group.storage.keep_snapshots.then(|| self.group.write(index, frame)).transpose()?,
        };
        let shells = diagnostics.spectrum.iter().enumerate().map(|(position, shell)| {
            let is_right = diagnostics.is_converged[position] && !tally.unresolved;
            (shell.k, is_right.then_some(shell.power), shell.modes as i64)
        });
        self.rows.insert(index, (row, shells.collect()));
        self.damage.snapshots.retain(|&damaged| damaged != index);
        self.tally = tally;
        self.due.get_or_insert_with(|| Instant::now() + self.interval);
        Ok(())
    }

    pub fn commit_due(&self) -> Option<Instant> {
        self.due
    }

    /// Puts waiting rows in the catalog. Each commit rewrites the run's files, so commits are
    /// spaced to take a small share of the time however many snapshots there are.
    pub fn commit(&mut self) -> Result<()> {
        let began = Instant::now();
        if self.due.take().is_some() {
            self.write_catalog(Status::Partial)?;
            if self.dataset.damage_note(&self.run).exists() {
                Damage { snapshots: self.damage.snapshots.clone(), ..Damage::default() }
                    .note(&self.dataset, &self.run)?;
            }
            self.interval = self.interval.max(10 * began.elapsed());
        }
        Ok(())
    }

    pub fn save_restart(&mut self, restart: &Restart) -> Result<()> {
        self.commit()?;
        self.dataset.check_lease()?;
        self.dataset.save_restart(&self.run, restart)
    }

    /// `tally` is `None` if the solver was not needed.
    pub fn finish(&mut self, tally: Option<Tally>) -> Result<Outcome> {
        self.prepare()?;
        self.tally = tally.unwrap_or(self.tally);
        let row = self.write_catalog(if self.tally.unresolved { Status::Unresolved } else { Status::Complete })?;
        self.dataset.remove_restart(&self.run)?;
        durable::remove(&self.dataset.damage_note(&self.run))?;
        let status = Status::named(&row.status).expect("a finished run has a status");
        Ok(Outcome { status, snapshots: self.rows.len(), resolved_until: row.resolved_until })
    }

    fn write_catalog(&self, status: Status) -> Result<RunRow> {
        let Self { dataset, run, .. } = self;
        dataset.check_lease()?;
        let row = self.finished.clone().unwrap_or_else(|| self.run_row(status));
        let shells = self.rows.iter().flat_map(|(&index, (_, shells))| {
            let snapshot = index as i64;
            shells.iter().map(move |&(k, power, modes)| SpectrumRow {
                run_id: run.id.clone(),
                snapshot,
                k,
                power,
                modes,
            })
        });
        dataset.table::<SpectrumRow>(run).write(shells)?;
        dataset.table::<SnapshotRow>(run).write(self.rows.values().map(|(row, _)| row.clone()))?;
        dataset.table::<RunRow>(run).write([row.clone()]).map(|()| row)
    }

    fn run_row(&self, status: Status) -> RunRow {
        let Run { id, realization, case } = &self.run;
        let cosmology = case.settings.cosmology;
        RunRow {
            run_id: id.clone(),
            case_name: case.name.clone(),
            seed: realization.seed,
            inverted: realization.inverted,
            split_key: self.run.split_key(),
            status: status.name().into(),
            snapshots: self.rows.len() as i64,
            resolved_until: self.tally.resolved_until,
            grid: self.group.grid.n as i64,
            box_mpc_h: self.group.grid.box_size,
            steps: self.tally.steps as i64,
            solver_seconds: self.tally.seconds,
            omega_m: cosmology.omega_m,
            omega_b: cosmology.omega_b,
            h: cosmology.h,
            axion_mass_ev: cosmology.axion_mass_ev,
            sigma8: case.sigma8,
            n_s: cosmology.n_s,
            settings: json!(case.settings).to_string(),
            input_sha256: case.input_sha256.clone(),
            psistream_version: crate::VERSION.into(),
            format_version: FORMAT_VERSION.into(),
        }
    }
}
