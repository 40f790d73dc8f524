//! A zoom: one region as a wave in a moving patch, among particles for the rest of the box.
//!
//! The [`Region`] is found first. The carrier solver then takes the whole box for as long as its flow is one stream.
//! Its wave is [`Split`] between the patch and the particles, which go on [`Coupled`], and the patch is
//! [refitted](refit) as the region collapses.

mod coupled;
mod forecast;
mod refit;
mod region;
mod settings;
mod split;

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::carrier::CarrierSolver;
use super::forecast::{FORECAST_SIDE, Forecast};
use super::settings::SimulationSettings;
use super::{InitialState, Limit, SavedSolver, Solver, SolverFactory, SolverSetup, SolverStatus, only_on_cpu};
use crate::analysis::{Diagnostics, MAX_GRID_ERROR};
use crate::cosmology::{Clock, Cosmology};
use crate::error::Result;
use crate::field::{Device, Field, Grid, Real, Snapshot};
use coupled::Coupled;
use refit::quick_side;
use region::Region;
pub(crate) use settings::ZoomSettings;
use split::Split;

const FIELDS: [Field; 3] = [Field::PSI, Field::DENSITY, Field::PATCH];

struct ZoomSolver<T> {
    run: ZoomRun,
    state: ZoomState,
    stage: Stage<T>,
}

enum Stage<T> {
    Carrier(Box<CarrierSolver<T>>),
    Coupled(Box<Coupled<T>>),
}

/// The solver's state apart from its stage.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct ZoomState {
    region: Region,
    /// The carrier solver's steps, once it has handed over.
    carrier_steps: Option<u64>,
    /// The last time at which the patch held a wave that the carrier solver gave it, or zero if it never did.
    held_until: f64,
    /// Whether it has failed to hold one, at a snapshot or at the hand-over.
    has_failed_to_hold: bool,
}

impl ZoomState {
    /// Checks that the patch holds the wave that it has just been given. The carrier solver holds far faster flows.
    fn check_hand_over<T: Real>(&mut self, coupled: &mut Coupled<T>) {
        self.has_failed_to_hold |= coupled.measure_grid_error() > MAX_GRID_ERROR;
        if !self.has_failed_to_hold {
            self.held_until = coupled.status().time;
        }
    }
}

/// What the stages need of the run's [`SolverSetup`].
struct ZoomRun {
    settings: SimulationSettings,
    mesh: Grid,
    clock: Arc<dyn Clock>,
    cosmology: Cosmology,
    start: f64,
}

impl ZoomRun {
    fn new(setup: &SolverSetup) -> Self {
        let &SolverSetup { settings, cosmology, start, .. } = setup;
        Self {
            settings: settings.clone(),
            mesh: zoom_of(setup).mesh_grid(settings),
            clock: setup.clock.clone(),
            cosmology,
            start,
        }
    }

    fn setup(&self) -> SolverSetup<'_> {
        let &Self { ref settings, cosmology, start, .. } = self;
        SolverSetup { settings, zoom: None, fields: &FIELDS, clock: self.clock.clone(), cosmology, start, times: &[] }
    }

    /// The settings of the carrier solver, whose largest grid is the mesh.
    fn carrier_settings(&self) -> SimulationSettings {
        SimulationSettings { grid: self.mesh.side, ..self.settings.clone() }
    }

    fn hand_over<T: Real>(&self, carrier: &CarrierSolver<T>, region: &Region) -> Coupled<T> {
        let a = carrier.status().time;
        let split = Split::new(carrier.wave().resized(self.mesh.side), a, region, &self.setup());
        Coupled::new(split, a, region.kept_radius, &self.setup())
    }
}

fn zoom_of<'a>(setup: &SolverSetup<'a>) -> &'a ZoomSettings {
    setup.zoom.expect("only a [zoom] table chooses this solver")
}

impl<T: Real> ZoomSolver<T> {
    fn new(setup: &SolverSetup, initial: &dyn InitialState) -> Result<Self> {
        let run = ZoomRun::new(setup);
        let region = Region::find::<T>(zoom_of(setup), setup, initial)?;
        let wave = initial.carrier_wave(run.mesh.side, T::PRECISION)?;
        let carrier = CarrierSolver::new(
            wave,
            initial.noise(),
            &SolverSetup { settings: &run.carrier_settings(), ..run.setup() },
        );
        let mut state = ZoomState { region, carrier_steps: None, held_until: 0.0, has_failed_to_hold: false };
        if setup.times[0] <= setup.start {
            state.check_hand_over(&mut run.hand_over(&carrier, &region));
        }
        Ok(Self { run, state, stage: Stage::Carrier(carrier.into()) })
    }

    fn resume(SavedSolver { state, arrays }: SavedSolver, setup: &SolverSetup) -> Result<Self> {
        let run = ZoomRun::new(setup);
        let (own, state) = state.parts::<ZoomState>()?;
        let saved = SavedSolver { state, arrays };
        let stage = match own.carrier_steps {
            None => {
                let setup = SolverSetup { settings: &run.carrier_settings(), ..run.setup() };
                Stage::Carrier(CarrierSolver::resume(saved, &setup)?.into())
            }
            Some(_) => Stage::Coupled(Coupled::resume(saved, run.mesh, setup)?.into()),
        };
        Ok(Self { run, state: own, stage })
    }
}

impl<T: Real> Solver for ZoomSolver<T> {
    fn step_towards(&mut self, target: f64) -> Result<()> {
        if let Stage::Carrier(carrier) = &mut self.stage {
            // A carrier run that has failed goes on only with `allow_unresolved`, and keeps that status.
            if !carrier.is_near_its_end() || carrier.status().unresolved {
                carrier.step_towards(target)?;
                if carrier.status().time == target {
                    self.state.check_hand_over(&mut self.run.hand_over(carrier, &self.state.region));
                }
                return Ok(());
            }
            let SolverStatus { time, steps, .. } = carrier.status();
            tracing::debug!(time, "the carrier solver handed over to the patch");
            self.state.carrier_steps = Some(steps);
            let mut coupled = self.run.hand_over(carrier, &self.state.region);
            self.state.check_hand_over(&mut coupled);
            self.stage = Stage::Coupled(coupled.into());
        }
        if let Stage::Coupled(coupled) = &mut self.stage {
            coupled.step_towards(target, &self.run.setup());
        }
        Ok(())
    }

    fn status(&self) -> SolverStatus {
        let mut status = match &self.stage {
            Stage::Carrier(carrier) => carrier.status(),
            Stage::Coupled(coupled) => coupled.status(),
        };
        if self.state.has_failed_to_hold {
            let resolved_until = status.resolved_until.min(self.state.held_until);
            status = SolverStatus { unresolved: true, limit: Limit::Grid, resolved_until, ..status };
        }
        SolverStatus { steps: self.state.carrier_steps.unwrap_or(0) + status.steps, is_worth_keeping: false, ..status }
    }

    fn snapshot(&mut self) -> Result<(Snapshot, Diagnostics)> {
        Ok(match &mut self.stage {
            Stage::Carrier(carrier) => self.run.hand_over(carrier, &self.state.region).snapshot(&self.run.setup()),
            Stage::Coupled(coupled) => coupled.snapshot(&self.run.setup()),
        })
    }

    fn save(&mut self) -> Result<SavedSolver> {
        let SavedSolver { state, arrays } = match &mut self.stage {
            Stage::Carrier(carrier) => carrier.save(),
            Stage::Coupled(coupled) => coupled.save(),
        }?;
        Ok(SavedSolver { state: state.within(&self.state), arrays })
    }
}

pub(crate) struct ZoomFactory;

impl SolverFactory for ZoomFactory {
    fn name(&self) -> &'static str {
        "zoom"
    }

    fn fields(&self) -> &'static [Field] {
        &FIELDS
    }

    fn check_device(&self, _: &SimulationSettings, device: Device) -> Result<()> {
        only_on_cpu(self, device)
    }

    fn start(&self, setup: &SolverSetup, initial: &dyn InitialState, _: Device) -> Result<Box<dyn Solver>> {
        with_precision!(setup.settings.precision, T => Ok(Box::new(ZoomSolver::<T>::new(setup, initial)?)))
    }

    fn resume(&self, setup: &SolverSetup, saved: SavedSolver, _: Device) -> Result<Box<dyn Solver>> {
        with_precision!(setup.settings.precision, T => Ok(Box::new(ZoomSolver::<T>::resume(saved, setup)?)))
    }

    fn forecast(&self, setup: &SolverSetup, _: &dyn InitialState) -> Result<Forecast> {
        Ok(forecast::forecast(setup, zoom_of(setup)))
    }

    fn forecast_side(&self, _: &SolverSetup) -> usize {
        FORECAST_SIDE
    }

    /// The side that a collapsing halo needs grows about as a³, but that is only a guide for the next try.
    fn side_needed(&self, setup: &SolverSetup, _: Option<&dyn InitialState>, resolved_until: f64) -> usize {
        let factor = (setup.end() / resolved_until).powi(3).clamp(1.4, 2.5);
        quick_side((factor * setup.settings.grid as f64) as usize)
    }

    fn saved_reals_per_cell(&self) -> usize {
        2
    }

    /// The patch needs what the wave solver does, and the mesh what the carrier solver does while it hands over.
    fn peak_reals_per_cell(&self, setup: &SolverSetup) -> usize {
        let mesh_share =
            zoom_of(setup).mesh_grid(setup.settings).cells() as f64 / setup.settings.full_grid().cells() as f64;
        12 + (24.0 * mesh_share).ceil() as usize
    }
}
