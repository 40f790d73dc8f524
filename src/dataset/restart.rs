//! Saves and loads a solver's own state, from which a run takes exactly the same steps: its restart point, and the last
//! resolved state of a run that became unresolved.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};

use super::{Dataset, FORMAT_VERSION};
use crate::catalog::WRONG_OWNER;
use crate::error::{At, Result};
use crate::field::Values;
use crate::simulation::{RestartPoint, Run, RunList, SolverProgress};
use crate::solver::{SavedSolver, SavedState};
use crate::storage::{Location, StateFile};

const RESTARTS: &str = "restart";

/// The format, the solver's state, its progress, and the id of the case, which format 1 lacks.
#[derive(Serialize, Deserialize)]
struct RestartHeader(u32, SavedState, SolverProgress, #[serde(default)] Option<String>);

impl Dataset {
    pub(crate) fn restart_file(&self, run: &Run) -> Location {
        self.root.join(RESTARTS).join(format!("{}.state", run.id))
    }

    pub(crate) fn last_resolved_file(&self, run: &Run) -> Location {
        self.root.join("last_resolved").join(format!("{}.state", run.id))
    }

    /// Removes the restart points of the `finished` runs, which a crash just after a run's last commit leaves.
    pub(crate) fn remove_restarts(&self, finished: &RunList) -> Result<()> {
        let names: HashSet<_> = self.root.join(RESTARTS).list()?.into_iter().collect();
        let left = finished.filter(|_, key| !names.is_empty() && names.contains(&format!("{}.state", key.id)));
        left.iter().try_for_each(|run| self.restart_file(&run).remove())
    }
}

impl RestartPoint {
    pub(crate) fn save(&self, file: &Location, run: &Run) -> Result<()> {
        let header = RestartHeader(FORMAT_VERSION, self.solver.state.clone(), self.progress, run.case.id.clone());
        StateFile::write(file, &header, &self.solver.arrays.iter().map(Values::bytes).collect::<Vec<_>>())
    }

    /// Reads a state of `run`, or returns `None` if there is no such file.
    pub(crate) fn load(file: &Location, run: &Run) -> Result<Option<Self>> {
        let Some(StateFile { header: RestartHeader(_, state, progress, case), parts }) = StateFile::read(file)? else {
            return Ok(None);
        };
        if run.case.id.is_some() && case != run.case.id {
            return Err(WRONG_OWNER).at(file);
        }
        let precision = run.case.settings.simulation.precision;
        let arrays = parts.into_iter().map(|part| Values::from_bytes(precision, &part)).collect();
        Ok(Some(Self { solver: SavedSolver { state, arrays }, progress }))
    }

    /// Loads a state to resume from. One that is damaged or belongs to another case is ignored, since losing it only
    /// costs time.
    pub(crate) fn load_if_sound(file: &Location, run: &Run) -> Option<Self> {
        Self::load(file, run).inspect_err(|error| tracing::warn!("{error}; the run starts again")).ok()?
    }
}
