//! Writes one run: its shards at once, and its rows through the dataset's queue.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use itertools::Itertools;
use serde_json::{Value, json};

use super::block::Block;
use super::claims::ClaimTarget;
use super::commit::{INTERVAL_PER_COST, MIN_INTERVAL, RunRows};
use super::halos::HaloTables;
use super::verify::Damage;
use super::{Dataset, FORMAT_VERSION, RunOutcome};
use crate::analysis::Halos;
use crate::catalog::{RunRow, SnapshotRow, SpectrumRow, Status};
use crate::error::{Error, Result};
use crate::simulation::{CaseSettings, MeasuredSnapshot, Origin, RestartPoint, Run, SolverProgress};
use crate::solver::Limit;
use crate::storage::{Claim, Location};

const NO_WAVE_EFFECTS: &str = "These are particles, with no wave effects. The column max_wavenumber of the snapshots \
                               table says down to which scale each snapshot holds.";
const PREDICTED: &str = "These snapshots are a neural network's predictions, and were not simulated.";

/// A row of `spectra`, without its run and snapshot.
struct ShellRow {
    k: f64,
    power: Option<f64>,
    modes: i64,
    linear_power: Option<f64>,
}

impl Run {
    /// The attributes of the run's Zarr group. `checksum` ties the settings and the versions to the case, and reveals
    /// any change to them.
    fn attributes(&self, [settings, psistream_version, format_version]: [Value; 3]) -> Value {
        let checksum = json!((&self.case.id, &settings, &psistream_version, &format_version)).to_string();
        let mut attributes = json!({
            "run_id": self.id,
            "seed": self.realization.seed,
            "box_mpc_h": self.case.settings.simulation.box_mpc_h,
            "settings": settings,
            "psistream_version": psistream_version,
            "format_version": format_version,
            "checksum": crate::hash::sha256(checksum.as_bytes())[..16],
        });
        if !self.case.solver().has_wave_effects() {
            attributes["comment"] = NO_WAVE_EFFECTS.into();
        }
        if let Some(prediction) = &self.case.settings.prediction {
            attributes["comment"] = PREDICTED.into();
            attributes["predicted_by"] = prediction.weights_sha256.clone().into();
        }
        attributes
    }

    /// The attributes that the run's group should have, given the settings and the versions in its `found`
    /// attributes.
    pub(crate) fn expected_attributes(&self, found: &Value) -> Value {
        let mut expected =
            self.attributes(["settings", "psistream_version", "format_version"].map(|key| found[key].clone()));
        if let Some(attributes) = expected.as_object_mut().filter(|_| found["format_version"] == 1) {
            attributes.remove("checksum");
        }
        expected
    }

    /// The time axis that the run's group was created with, by the settings in its `found` attributes. The last times
    /// of the case may have changed since, and a run that stopped before them keeps its axis.
    pub(crate) fn created_times(&self, found: &Value) -> Option<Vec<f64>> {
        let settings: CaseSettings = serde_json::from_str(found["settings"].as_str()?).ok()?;
        settings.simulation.scale_factors(self.case.start()).ok()
    }
}

impl Dataset {
    /// Writes the metadata of a run's Zarr group.
    pub(super) fn create_group(&self, run: &Run) -> Result<()> {
        let provenance = [json!(run.case.settings).to_string().into(), crate::VERSION.into(), FORMAT_VERSION.into()];
        let group = self.group(run);
        let last_group = || self.last_group.lock().expect("no panic holds it");
        let earlier = last_group().clone();
        group.create(run.attributes(provenance), earlier.as_ref())?;
        *last_group() = Some(group.location);
        Ok(())
    }

    /// Removes the restart point and the damage note of a run whose last rows are queued, once those are durable.
    pub(super) fn remove_leftovers(&self, run: &Run) -> Result<()> {
        let leftovers = [self.restart_file(run), self.damage_note(run)];
        if leftovers.iter().any(Location::exists) {
            self.commit()?;
        }
        leftovers.iter().try_for_each(Location::remove)
    }
}

pub(crate) struct RunWriter {
    dataset: Dataset,
    run: Run,
    claim: Arc<dyn Claim>,
    rows: BTreeMap<usize, (SnapshotRow, Vec<ShellRow>)>,
    halos: HaloTables,
    /// The damage that `verify` recorded, without the snapshots that have since been remade.
    damage: Damage,
    /// The row of a finished run, which remaking some of its snapshots must not change.
    finished_row: Option<RunRow>,
    progress: SolverProgress,
    /// The time of the last resolved state that this writer has saved.
    last_resolved: Option<f64>,
    has_group: bool,
    /// When the rows that have not been queued should be.
    next_queueing: Option<Instant>,
    queueing_interval: Duration,
}

impl RunWriter {
    /// Claims the run and loads its committed rows. Returns `None` if another process has claimed it.
    pub(crate) fn claim(dataset: &Dataset, run: &Run) -> Result<Option<Self>> {
        dataset.check_not_moved()?;
        let Some(claim) = dataset.try_claim(ClaimTarget::Run(&run.id))? else { return Ok(None) };
        dataset.clear_if_damaged(&Block::of(run))?;
        let damage = Damage::load(dataset, run)?;
        let mut rows = BTreeMap::new();
        let mut finished_row = None;
        let mut progress = SolverProgress::default();
        if !damage.catalog {
            let snapshots = dataset.snapshots(run)?;
            // Most runs are new, and this is the largest table.
            let shells = if snapshots.is_empty() { Vec::new() } else { dataset.rows::<SpectrumRow>(run)? };
            let mut shells = shells.into_iter().into_group_map_by(|row| row.snapshot);
            for row in snapshots {
                let shells = shells.remove(&row.snapshot).unwrap_or_default();
                let shells = shells.into_iter().map(|SpectrumRow { k, power, modes, linear_power, .. }| ShellRow {
                    k,
                    power,
                    modes,
                    linear_power,
                });
                rows.insert(row.snapshot as usize, (row, shells.collect()));
            }
            let row = dataset.rows::<RunRow>(run)?.pop();
            progress.seconds = row.as_ref().map_or(0.0, |row| row.solver_seconds);
            if dataset.outcome(run)?.is_some() && !damage.last_resolved {
                finished_row = row;
            }
        }
        let halos = HaloTables::read(dataset, run, rows.values().map(|(row, _)| row)).unwrap_or_else(|_| {
            rows.values_mut().for_each(|(row, _)| (row.halos, row.halo_overdensity) = (None, None));
            HaloTables::default()
        });
        let has_all_times = || {
            run.created_times(&dataset.group(run).attributes()).is_some_and(|times| times.starts_with(&run.case.times))
        };
        Ok(Some(Self {
            dataset: dataset.clone(),
            run: run.clone(),
            claim: claim.into(),
            has_group: !rows.is_empty() && !damage.metadata && (finished_row.is_some() || has_all_times()),
            rows,
            halos,
            finished_row,
            damage,
            progress,
            last_resolved: None,
            next_queueing: None,
            queueing_interval: MIN_INTERVAL,
        }))
    }

    /// Claims the run, which is an error if another process has.
    pub(crate) fn claim_or_fail(dataset: &Dataset, run: &Run) -> Result<Self> {
        Self::claim(dataset, run)?.ok_or_else(|| Error::Failed(format!("another process is writing {}", run.id)))
    }

    /// The snapshots that have no row, or that are damaged.
    fn missing(&self) -> BTreeSet<usize> {
        let wanted = if self.finished_row.is_some() { self.rows.len() } else { self.run.case.times.len() };
        (0..wanted)
            .filter(|index| !self.rows.contains_key(index))
            .chain(self.damage.snapshots.iter().copied())
            .collect()
    }

    /// The indices of the snapshots to make, in order, or `None` if the solver is not needed. The list is empty if a
    /// crash lost only the last rows of a run, since the solver must still find out how the run ended.
    pub(crate) fn snapshots_to_make(&self) -> Option<Vec<usize>> {
        let missing = self.missing();
        (self.finished_row.is_none() || !missing.is_empty()).then(|| missing.into_iter().collect())
    }

    /// The number of snapshots that have a row, damaged or not.
    pub(crate) fn committed(&self) -> usize {
        self.rows.len()
    }

    /// The progress at the last snapshot that was written. Of an earlier writer's, only the seconds are known.
    pub(crate) fn progress(&self) -> SolverProgress {
        self.progress
    }

    /// What the run goes on from. Every part of it is no later than the first missing snapshot.
    ///
    /// The second value is true if that is the run's own last snapshot. A restart point must then be saved before the
    /// next commit, after which nothing else says where the solver started.
    pub(crate) fn origin(&self) -> Result<(Origin, bool)> {
        let Self { dataset, run, .. } = self;
        let first = self.missing().first().map_or(f64::INFINITY, |&index| run.case.times[index]);
        let load = |file| RestartPoint::load_if_sound(&file, run).filter(|saved| saved.solver.state.time <= first);
        let restart = load(dataset.restart_file(run));
        let last = self.rows.values().next_back().map(|(row, _)| row);
        if let Some(last) = last.filter(|last| restart.is_none() && last.a < first && first.is_finite())
            && let Some(origin) = dataset.origin_at_end(run, last)?
        {
            return Ok((origin, true));
        }
        let restart = restart.or_else(|| load(dataset.last_resolved_file(run)));
        let has_left_parent = restart.as_ref().is_some_and(|restart| restart.progress.inherited.is_own);
        let states = if has_left_parent { Vec::new() } else { dataset.origin_in_parent(run)?.states };
        Ok((Origin { restart, states, seconds: self.progress.seconds }, false))
    }

    /// Writes the Zarr group's metadata, unless that is already done or no snapshots are stored.
    pub(crate) fn create_group(&mut self) -> Result<()> {
        self.dataset.check_not_moved()?;
        if self.run.case.settings.store.keep_snapshots && !std::mem::replace(&mut self.has_group, true) {
            self.dataset.create_group(&self.run)?;
        }
        Ok(())
    }

    /// Stores a snapshot. Its rows wait for [`Self::queue_rows`].
    pub(crate) fn write_snapshot(&mut self, measured: &MeasuredSnapshot) -> Result<()> {
        let &MeasuredSnapshot { index, ref snapshot, ref diagnostics, ref linear_power, ref halos, progress } =
            measured;
        self.create_group()?;
        let group = self.dataset.group(&self.run);
        let earlier = self.rows.get(&index).map(|(row, _)| row);
        let mut row = SnapshotRow {
            run_id: self.run.id.clone(),
            snapshot: index as i64,
            a: self.run.case.times[index],
            mass_error: diagnostics.mass_error,
            energy_error: diagnostics.energy_error,
            edge_mass: diagnostics.edge_mass,
            grid_error: diagnostics.grid_error,
            max_density: diagnostics.max_density,
            min_potential: diagnostics.potential_range.map(|range| range[0]),
            max_potential: diagnostics.potential_range.map(|range| range[1]),
            checksum: group.settings.keep_snapshots.then(|| group.write(index, snapshot)).transpose()?,
            max_wavenumber: diagnostics.max_wavenumber,
            particle_share: diagnostics.particle_share,
            out_of_range_share: diagnostics.out_of_range_share,
            halos: earlier.and_then(|row| row.halos),
            halo_overdensity: earlier.and_then(|row| row.halo_overdensity),
        };
        if let Some(halos) = halos {
            self.halos.insert(&mut row, halos);
        }
        let shells = diagnostics.spectrum.iter().enumerate().map(|(position, shell)| {
            let is_accurate = diagnostics.is_converged[position] && !progress.unresolved;
            ShellRow {
                k: shell.k,
                power: is_accurate.then_some(shell.power),
                modes: shell.modes as i64,
                linear_power: linear_power.get(position).copied(),
            }
        });
        self.rows.insert(index, (row, shells.collect()));
        self.damage.snapshots.retain(|&damaged| damaged != index);
        self.progress = progress;
        self.next_queueing.get_or_insert_with(|| Instant::now() + self.queueing_interval);
        Ok(())
    }

    /// The committed snapshots, with whether each has been searched for halos.
    pub(crate) fn snapshot_rows(&self) -> impl Iterator<Item = &SnapshotRow> {
        self.rows.values().map(|(row, _)| row)
    }

    /// Replaces the halos of a committed snapshot. They wait for [`Self::queue_rows`].
    pub(crate) fn write_halos(&mut self, index: usize, halos: &Halos) {
        self.halos.insert(&mut self.rows.get_mut(&index).expect("the snapshot is committed").0, halos);
        self.next_queueing.get_or_insert_with(|| Instant::now() + self.queueing_interval);
    }

    /// When [`Self::queue_rows`] should next be called, if any rows wait for it.
    pub(crate) fn queue_due(&self) -> Option<Instant> {
        self.next_queueing
    }

    /// Queues the run's rows, if any have changed. That copies them all, so the calls are spaced to take a small share
    /// of the time however many snapshots there are.
    pub(crate) fn queue_rows(&mut self) -> Result<()> {
        let began = Instant::now();
        if self.next_queueing.take().is_some() {
            self.queue_all_rows()?;
            if self.dataset.damage_note(&self.run).exists() {
                self.dataset.commit()?;
                Damage { snapshots: self.damage.snapshots.clone(), ..Damage::default() }
                    .save(&self.dataset, &self.run)?;
            }
            self.queueing_interval = self.queueing_interval.max(INTERVAL_PER_COST * began.elapsed());
        }
        Ok(())
    }

    /// Makes the run's rows durable now.
    pub(crate) fn commit(&mut self) -> Result<()> {
        self.queue_rows().and_then(|()| self.dataset.commit())
    }

    pub(crate) fn save_restart(&mut self, restart: &RestartPoint) -> Result<()> {
        self.commit()?;
        self.dataset.check_not_moved()?;
        restart.save(&self.dataset.restart_file(&self.run), &self.run)?;
        tracing::debug!(time = restart.solver.state.time, "saved a restart point");
        Ok(())
    }

    /// Keeps a state that may turn out to be the run's last resolved one. A finished run has its own already.
    pub(crate) fn save_last_resolved(&mut self, state: &RestartPoint) -> Result<()> {
        self.dataset.check_not_moved()?;
        if self.finished_row.is_none() {
            state.save(&self.dataset.last_resolved_file(&self.run), &self.run)?;
            self.last_resolved = Some(state.solver.state.time);
        }
        Ok(())
    }

    /// Queues the run as finished, and removes its restart point and damage note. `progress` is `None` if the solver
    /// was not needed.
    pub(crate) fn finish(&mut self, progress: Option<SolverProgress>) -> Result<RunOutcome> {
        self.create_group()?;
        self.progress = progress.unwrap_or(self.progress);
        if self.finished_row.is_none() {
            let file = self.dataset.last_resolved_file(&self.run);
            let saved_earlier = || Some(RestartPoint::load(&file, &self.run).ok()??.solver.state.time);
            let last_resolved = self.progress.unresolved.then(|| self.last_resolved.or_else(saved_earlier)).flatten();
            if last_resolved.is_none() {
                file.remove()?;
            }
            let status = if self.progress.unresolved { Status::Unresolved } else { Status::Complete };
            let exceeded = self.progress.unresolved.then(|| self.progress.limit.name().into());
            self.finished_row = Some(RunRow { last_resolved, exceeded, ..self.run_row(status) });
        }
        let row = self.queue_all_rows()?;
        self.dataset.remove_leftovers(&self.run)?;
        let status = Status::named(&row.status).expect("a finished run has a status");
        let limit = Limit::named(row.exceeded.as_deref());
        Ok(RunOutcome { status, snapshots: self.rows.len(), resolved_until: row.resolved_until, limit })
    }

    fn queue_all_rows(&self) -> Result<RunRow> {
        let Self { dataset, run, .. } = self;
        dataset.check_not_moved()?;
        let row = self.finished_row.clone().unwrap_or_else(|| self.run_row(Status::Partial));
        let shells = self.rows.iter().flat_map(|(&index, (_, shells))| {
            let snapshot = index as i64;
            shells.iter().map(move |&ShellRow { k, power, modes, linear_power }| SpectrumRow {
                run_id: run.id.clone(),
                snapshot,
                k,
                power,
                modes,
                linear_power,
            })
        });
        let rows = RunRows::default().with(shells)?.with(self.snapshot_rows().cloned())?.with([row.clone()])?;
        tracing::debug!(snapshots = row.snapshots, status = row.status, "queued its rows");
        dataset.queue_rows(run, self.halos.add_to(rows)?, self.claim.clone()).map(|()| row)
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
            resolved_until: self.progress.resolved_until,
            grid: case.grid().side as i64,
            box_mpc_h: case.grid().box_size,
            steps: self.progress.steps as i64,
            solver_seconds: self.progress.seconds,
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
            solver: case.solver_name().map(String::from),
            parent: case.parent().map(|path| path.display().to_string()),
            continued_from: self.progress.inherited.time,
            last_resolved: None,
            wave_effects: Some(case.solver().has_wave_effects()),
            exceeded: None,
            predicted_by: case.settings.prediction.as_ref().map(|prediction| prediction.weights_sha256.clone()),
        }
    }
}
