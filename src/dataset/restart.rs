//! Saves and loads restart points. They hold the solver's own state, so that a resumed run takes exactly the same
//! steps.

use serde::{Deserialize, Serialize};

use super::{Dataset, FORMAT_VERSION};
use crate::catalog::WRONG_OWNER;
use crate::error::{At, Result};
use crate::field::Values;
use crate::simulation::{RestartPoint, Run, SolverProgress};
use crate::solver::{SavedSolver, SavedState};
use crate::storage::{Location, StateFile};

/// The format, the solver's state, its progress, and the id of the case, which format 1 lacks.
#[derive(Serialize, Deserialize)]
struct RestartHeader(u32, SavedState, SolverProgress, #[serde(default)] Option<String>);

impl Dataset {
    pub(crate) fn restart_file(&self, run: &Run) -> Location {
        self.root.join("restart").join(format!("{}.state", run.id))
    }

    pub(crate) fn save_restart(&self, run: &Run, restart: &RestartPoint) -> Result<()> {
        let header = RestartHeader(FORMAT_VERSION, restart.solver.state.clone(), restart.progress, run.case.id.clone());
        StateFile::write(
            &self.restart_file(run),
            &header,
            &restart.solver.arrays.iter().map(Values::bytes).collect::<Vec<_>>(),
        )
    }

    /// Loads the run's restart point. One that is damaged or belongs to another case is ignored, since losing it only
    /// costs time.
    pub(crate) fn load_restart(&self, run: &Run) -> Option<RestartPoint> {
        let file = self.restart_file(run);
        let check_owner = |saved: Option<StateFile<RestartHeader>>| match saved {
            Some(StateFile { header: RestartHeader(.., case), .. }) if run.case.id.is_some() && case != run.case.id => {
                Err(WRONG_OWNER).at(&file)
            }
            saved => Ok(saved),
        };
        let StateFile { header: RestartHeader(_, state, progress, _), parts } = StateFile::read(&file)
            .and_then(check_owner)
            .inspect_err(|error| tracing::warn!("{error}; the run starts again"))
            .ok()??;
        let arrays =
            parts.iter().map(|part| Values::from_bytes(run.case.settings.simulation.precision, part)).collect();
        Some(RestartPoint { solver: SavedSolver { state, arrays }, progress })
    }

    pub(crate) fn remove_restart(&self, run: &Run) -> Result<()> {
        self.restart_file(run).remove()
    }
}
