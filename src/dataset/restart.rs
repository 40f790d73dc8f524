//! Restart points: the solver's own state, so that a resumed run takes the very same steps.

use std::path::PathBuf;

use super::{Dataset, FORMAT_VERSION, Run, Tally};
use crate::bundle::Bundle;
use crate::durable;
use crate::error::Result;
use crate::solver::State;
use crate::store::Values;

pub struct Restart {
    /// ψ on the solver's present grid.
    pub psi: Values,
    pub state: State,
    pub tally: Tally,
}

impl Dataset {
    pub(super) fn restart_path(&self, run: &Run) -> PathBuf {
        self.path.join("restart").join(format!("{}.state", run.id))
    }

    pub(super) fn save_restart(&self, run: &Run, restart: &Restart) -> Result<()> {
        Bundle::write(&self.restart_path(run), &(FORMAT_VERSION, &restart.state, restart.tally), &[restart.psi.bytes()])
    }

    /// A damaged restart point only costs time, so it is passed over.
    pub(super) fn load_restart(&self, run: &Run) -> Option<Restart> {
        let bundle = Bundle::<(u32, State, Tally)>::read(&self.restart_path(run));
        let Bundle { header: (_, state, tally), mut parts } =
            bundle.inspect_err(|error| tracing::warn!("{error}; the run starts again")).ok()??;
        Some(Restart { psi: Values::from_bytes(run.case.settings.simulation.precision, &parts.pop()?), state, tally })
    }

    pub fn remove_restart(&self, run: &Run) -> Result<()> {
        durable::remove(&self.restart_path(run))
    }
}
