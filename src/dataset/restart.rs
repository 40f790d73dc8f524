//! Restart points: the solver's own state, so that a resumed run takes the very same steps.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::{Dataset, FORMAT_VERSION, Run, Tally};
use crate::bundle::Bundle;
use crate::catalog::FOREIGN;
use crate::durable;
use crate::error::{At, Result};
use crate::solver::State;
use crate::store::Values;

pub struct Restart {
    /// ψ on the solver's present grid.
    pub psi: Values,
    pub state: State,
    pub tally: Tally,
}

/// The format, the solver's state, its progress, and the id of the case, which format 1 lacks.
#[derive(Serialize, Deserialize)]
struct Header(u32, State, Tally, #[serde(default)] Option<String>);

impl Dataset {
    pub(super) fn restart_path(&self, run: &Run) -> PathBuf {
        self.path.join("restart").join(format!("{}.state", run.id))
    }

    pub(super) fn save_restart(&self, run: &Run, restart: &Restart) -> Result<()> {
        let header = Header(FORMAT_VERSION, restart.state.clone(), restart.tally, run.case.id.clone());
        Bundle::write(&self.restart_path(run), &header, &[restart.psi.bytes()])
    }

    /// A damaged or foreign restart point only costs time, so it is passed over.
    pub(super) fn load_restart(&self, run: &Run) -> Option<Restart> {
        let path = self.restart_path(run);
        let own = |bundle: Option<Bundle<Header>>| match bundle {
            Some(Bundle { header: Header(.., case), .. }) if run.case.id.is_some() && case != run.case.id => {
                Err(FOREIGN).at(&path)
            }
            bundle => Ok(bundle),
        };
        let Bundle { header: Header(_, state, tally, _), mut parts } = Bundle::read(&path)
            .and_then(own)
            .inspect_err(|error| tracing::warn!("{error}; the run starts again"))
            .ok()??;
        Some(Restart { psi: Values::from_bytes(run.case.settings.simulation.precision, &parts.pop()?), state, tally })
    }

    pub fn remove_restart(&self, run: &Run) -> Result<()> {
        durable::remove(&self.restart_path(run))
    }
}
