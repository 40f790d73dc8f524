//! Finds the stored states that a run goes on from: its own last snapshot once later ones are added, or the states of
//! the same run in the dataset that `initial.dataset` names.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use itertools::Itertools;

use super::Dataset;
use super::manifest::check_same_physics;
use crate::analysis::MAX_INHERITED_ERROR;
use crate::catalog::{RunRow, SnapshotRow, Status};
use crate::error::{At, Error, Result};
use crate::simulation::{Case, Inherited, Origin, RestartPoint, Run, RunList, StoredState};
use crate::storage::Location;

/// The settings in which a run may differ from its parent's. They choose how one universe is computed and stored.
const FREE_SETTINGS: [&str; 8] = [
    "simulation.solver",
    "simulation.grid",
    "simulation.scale_factors",
    "simulation.precision",
    "simulation.accuracy",
    "simulation.grow_grid",
    "simulation.steps",
    "store",
];

/// The parents that have been opened, by the paths that runs give. Each manifest is read once, and not for each run.
#[derive(Default)]
pub(crate) struct Parents(Mutex<HashMap<PathBuf, Arc<Parent>>>);

impl Parents {
    /// Refuses those of `runs` that cannot go on from their parents, whose paths are relative to `folder`.
    pub(crate) fn check(&self, folder: &Location, runs: &RunList) -> Result<()> {
        let check = |path| {
            let parent = self.open(folder, path)?;
            runs.filter(|case, _| case.parent() == Some(path)).iter().try_for_each(|run| parent.check(&run))
        };
        runs.cases().filter_map(Case::parent).sorted().dedup().try_for_each(check)
    }

    /// The states in the parent of `run`, if it has one, that it is made from. A parent only saves time, so one that
    /// has since been removed or replaced is passed over.
    pub(crate) fn origin(&self, folder: &Location, run: &Run) -> Result<Origin> {
        let Some(path) = run.case.parent() else { return Ok(Origin::default()) };
        match self.open(folder, path).and_then(|parent| parent.check(run).map(|()| parent)) {
            Ok(parent) => parent.origin(run),
            Err(error) => {
                let cause = error.to_string().lines().take(1).collect::<String>();
                tracing::warn!("{} starts from its initial conditions, since {cause}", run.id);
                Ok(Origin::default())
            }
        }
    }

    fn open(&self, folder: &Location, path: &Path) -> Result<Arc<Parent>> {
        let mut opened = self.0.lock().expect("no panic holds it");
        if !opened.contains_key(path) {
            let dataset = Dataset::new(folder.join(path));
            let runs = dataset.manifest()?.into_runs();
            let positions = runs.keys().map(|key| key.id.clone()).zip(0..).collect();
            opened.insert(path.into(), Arc::new(Parent { dataset, runs, positions }));
        }
        Ok(opened[path].clone())
    }
}

/// A dataset whose runs other runs go on from.
struct Parent {
    dataset: Dataset,
    runs: RunList,
    /// The position of each run, by its id.
    positions: HashMap<String, usize>,
}

impl Parent {
    /// Refuses `run` unless it is a finished run of the parent, on a grid that is no coarser.
    fn check(&self, run: &Run) -> Result<()> {
        let folder = &self.dataset.root;
        let earlier = self.run(run)?;
        if !earlier.case.solver().has_wave_effects() {
            return Err(Error::input(
                format!("{folder} holds particles, which no wave can go on from"),
                "leave it out",
            ));
        }
        check_same_physics(earlier.case.physics_of_run(), run.case.physics_of_run(), &FREE_SETTINGS).map_err(
            |lines| {
                let fix = "give the settings that it was made with; the grid, the solver, the accuracy, the times and \
                       [store] may differ";
                Error::input(format!("{folder} holds runs with other settings:{lines}"), fix)
            },
        )?;
        let side = earlier.case.grid().side;
        if side > run.case.grid().side {
            let problem = format!("{folder} has a grid of {side}, and these runs have a coarser one");
            return Err(Error::input(problem, format!("give a `simulation.grid` of {side} or more")));
        }
        self.dataset.outcome_if_undamaged(&earlier)?.map(drop).ok_or_else(|| self.dataset.unfinished_error(&run.id))
    }

    fn run(&self, run: &Run) -> Result<Run> {
        self.positions
            .get(&run.id)
            .map(|&position| self.runs.get(position))
            .filter(|earlier| earlier.realization == run.realization)
            .ok_or_else(|| {
                let fix = "give only seeds and cases that it has, and make the others without `initial.dataset`";
                Error::input(format!("{} has no run {}", self.dataset.root, run.id), fix)
            })
    }

    /// The parent's accurate snapshots at the first times of `run`, for as long as it has them all. They are followed
    /// by its latest accurate state that is no later than the next of those times.
    fn origin(&self, run: &Run) -> Result<Origin> {
        let Self { dataset, .. } = self;
        let earlier = &self.run(run)?;
        let Some(row) = dataset.rows::<RunRow>(earlier)?.pop() else { return Ok(Origin::default()) };
        // The same solver on the same grid sees the parent's error for itself.
        let [theirs, ours] = [earlier, run].map(|run| (run.case.solver_name(), run.case.grid()));
        let is_accurate = |snapshot: &SnapshotRow| {
            // Format 1 has no estimate of the error.
            let error = snapshot.grid_error.or(snapshot.edge_mass.map(f64::sqrt)).unwrap_or(f64::INFINITY);
            snapshot.a <= row.resolved_until && (error <= MAX_INHERITED_ERROR || theirs == ours)
        };
        let lossless = if earlier.case.settings.store.is_lossless() { dataset.snapshots(earlier)? } else { Vec::new() };
        let snapshots = lossless.into_iter().take_while(is_accurate).collect_vec();
        let find = |time: &f64| snapshots.binary_search_by(|snapshot| snapshot.a.total_cmp(time)).ok();
        let state = |snapshot: &SnapshotRow| dataset.state_at(earlier, snapshot, Inherited::default());
        let mut states = run.case.times.iter().map_while(find).map(|index| state(&snapshots[index])).collect_vec();
        if let Some(&next) = run.case.times.get(states.len()) {
            let last_resolved = row.last_resolved.map(|time| dataset.last_resolved_state(earlier, time));
            let candidates = snapshots.iter().map(state).chain(last_resolved).filter(|state| state.time <= next);
            let latest = candidates.max_by(|a, b| a.time.total_cmp(&b.time));
            states.extend(latest.filter(|latest| states.last().is_none_or(|last| last.time < latest.time)));
        }
        Ok(Origin { states, ..Origin::default() })
    }
}

impl Dataset {
    /// The states in the parent of `run`, if it has one, that it is made from.
    pub(crate) fn origin_in_parent(&self, run: &Run) -> Result<Origin> {
        self.parents.origin(&self.root, run)
    }

    /// The `last` snapshot of a run that reached it as its end, if the run can go on from it without loss. A run that
    /// was only interrupted does not, since it must take the same steps as an undisturbed one.
    pub(super) fn origin_at_end(&self, run: &Run, last: &SnapshotRow) -> Result<Option<Origin>> {
        let Some(row) = self.rows::<RunRow>(run)?.pop() else { return Ok(None) };
        let unresolved = row.status == Status::Unresolved.name() && row.resolved_until < last.a;
        let is_at_end = (unresolved || row.status == Status::Complete.name()) && row.snapshots == last.snapshot + 1;
        Ok((is_at_end && run.case.settings.store.is_lossless()).then(|| {
            let resolved_until = if unresolved { row.resolved_until } else { last.a };
            let inherited =
                Inherited { is_own: true, steps: row.steps as u64, resolved_until, unresolved, ..Inherited::default() };
            Origin { restart: None, states: vec![self.state_at(run, last, inherited)], seconds: row.solver_seconds }
        }))
    }

    /// The snapshot of `row` as a state. Its errors are added to `inherited`.
    fn state_at(&self, run: &Run, row: &SnapshotRow, inherited: Inherited) -> StoredState {
        let inherited = Inherited {
            mass_error: row.mass_error,
            energy_error: row.energy_error.unwrap_or_default(),
            grid_error: row.grid_error.unwrap_or_default(),
            ..inherited
        };
        let dataset = self.clone();
        let run = run.clone();
        let row = row.clone();
        StoredState { time: row.a, read: Box::new(move || Ok((dataset.read(&run, &row)?, inherited))) }
    }

    fn last_resolved_state(&self, run: &Run, time: f64) -> StoredState {
        let dataset = self.clone();
        let run = run.clone();
        let read = move || {
            let saved = dataset.last_resolved(&run, time).map_err(|error| dataset.damaged(error))?;
            let (snapshot, diagnostics) = run.snapshot_of(saved.solver, &saved.progress.inherited)?;
            let inherited = Inherited {
                mass_error: diagnostics.mass_error,
                energy_error: diagnostics.energy_error.unwrap_or_default(),
                grid_error: diagnostics.grid_error.unwrap_or_default(),
                ..Inherited::default()
            };
            Ok((snapshot, inherited))
        };
        StoredState { time, read: Box::new(read) }
    }

    /// Reads the last resolved state, which the run's row says is at this `time`.
    pub(super) fn last_resolved(&self, run: &Run, time: f64) -> Result<RestartPoint> {
        let file = self.last_resolved_file(run);
        let saved = RestartPoint::load(&file, run)?.ok_or("it is missing").at(&file)?;
        if saved.solver.state.time == time {
            Ok(saved)
        } else {
            Err("it is not the one that the catalog describes").at(&file)
        }
    }
}
