//! Makes a run's snapshots, in pieces of work short enough to stop between.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::{Measured, Restart, Run, Settings, Source};
use crate::error::{Error, Result};
use crate::field::{Device, Precision, Real};
use crate::solver::{Solver, State};
use crate::store::{Frame, Values};

/// What the `runs` table says of the solver's progress.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Tally {
    pub steps: u64,
    pub seconds: f64,
    pub resolved_until: f64,
    pub unresolved: bool,
}

enum AnySolver {
    F32(Solver<f32>),
    F64(Solver<f64>),
}

macro_rules! with_solver {
    ($any:expr, $solver:ident => $body:expr) => {
        match $any {
            AnySolver::F32($solver) => $body,
            AnySolver::F64($solver) => $body,
        }
    };
}

pub struct Producer {
    run: Run,
    solver: AnySolver,
    seconds: f64,
    /// So many snapshots are made even if the run is unresolved.
    owed: usize,
}

fn start<T: Real>(run: &Run, source: &Source, restart: Option<Restart>) -> Result<Solver<T>> {
    let Settings { cosmology, simulation, .. } = &run.case.settings;
    Ok(match restart {
        Some(Restart { psi, state, .. }) => {
            Solver::resume(bytemuck::cast_slice(&psi.into_vec::<T>()), state, *cosmology, simulation)
        }
        None => Solver::new(source.wavefunction(run)?, run.initial().scale_factor(), *cosmology, simulation),
    })
}

impl Producer {
    pub fn new(run: Run, source: &Source, restart: Option<Restart>, device: Device) -> Result<Self> {
        let began = Instant::now();
        let earlier = restart.as_ref().map_or(0.0, |restart| restart.tally.seconds);
        let solver = match run.case.settings.simulation.precision {
            Precision::F32 => AnySolver::F32(start(&run, source, restart)?.on(device)),
            Precision::F64 => AnySolver::F64(start(&run, source, restart)?.on(device)),
        };
        Ok(Self { run, solver, seconds: earlier + began.elapsed().as_secs_f64(), owed: 0 })
    }

    /// For a run that has had so many `snapshots` before, under other settings or an earlier version's limit.
    pub fn owing(self, snapshots: usize) -> Self {
        Self { owed: snapshots, ..self }
    }

    pub fn state(&self) -> &State {
        with_solver!(&self.solver, solver => solver.state())
    }

    pub fn tally(&self) -> Tally {
        let State { steps, resolved_until, unresolved, .. } = *self.state();
        Tally { steps, seconds: self.seconds, resolved_until, unresolved }
    }

    /// Whether the grid has failed, and the run may not go on to `snapshot` without it.
    pub fn has_stopped(&self, snapshot: usize) -> bool {
        self.state().unresolved && !self.run.case.settings.simulation.allow_unresolved && snapshot >= self.owed
    }

    pub fn has_reached(&self, snapshot: usize) -> bool {
        self.state().a >= self.run.case.scale_factors[snapshot]
    }

    /// Steps until `snapshot` is reached, the run stops or `patience` is spent. It lands on each
    /// earlier snapshot too, so that the steps are the same whichever ones are taken.
    pub fn advance(&mut self, snapshot: usize, patience: Duration) -> Result<()> {
        let began = Instant::now();
        while !self.has_reached(snapshot) && !self.has_stopped(snapshot) && began.elapsed() < patience {
            let scale_factors = &self.run.case.scale_factors;
            let target = scale_factors[scale_factors.partition_point(|&a| a <= self.state().a)];
            with_solver!(&mut self.solver, solver => solver.step_towards(target));
            self.check(self.state().is_finite())?;
        }
        self.seconds += began.elapsed().as_secs_f64();
        Ok(())
    }

    fn check(&self, is_finite: bool) -> Result<()> {
        if is_finite {
            return Ok(());
        }
        let id = &self.run.id;
        let a = self.state().a;
        Err(Error::Failed(format!("{id} is no longer finite at a = {a}; its earlier snapshots are kept")))
    }

    /// The snapshot that has been reached.
    pub fn take(&mut self, index: usize) -> Result<Measured> {
        let began = Instant::now();
        let settings = &self.run.case.settings;
        let (frame, diagnostics) = with_solver!(&mut self.solver, solver => {
            let (snapshot, diagnostics) = solver.snapshot();
            (Frame::new(snapshot, &settings.store, &settings.cosmology), diagnostics)
        });
        self.seconds += began.elapsed().as_secs_f64();
        self.check(diagnostics.is_finite())?;
        Ok(Measured { index, frame, diagnostics })
    }

    pub fn restart_point(&mut self) -> Restart {
        let tally = self.tally();
        with_solver!(&mut self.solver, solver => {
            let (psi, state) = solver.restart_point();
            Restart { psi: Values::of_complex(psi), state, tally }
        })
    }
}
