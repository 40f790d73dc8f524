//! Measures how fast a solver is on this machine.

use std::sync::Arc;
use std::time::Instant;

use itertools::Itertools;

use super::case::{Case, CaseSettings, Run};
use super::{Origin, Simulation};
use crate::cosmology::Cosmology;
use crate::error::Result;
use crate::field::{Complex, Device, Precision, Values};
use crate::initial::{InitialConditions, InitialSettings, Realization};
use crate::solver::{SimulationSettings, SolverKind};

/// The seconds per cell of one step, measured as the median of up to 21 steps of a uniform field on a 64³ grid.
pub(crate) fn seconds_per_cell(solver: SolverKind, precision: Precision) -> Result<f64> {
    const END: f64 = 0.2;
    let simulation =
        SimulationSettings { solver, precision, steps: Some(1000), ..SimulationSettings::new(1.0, 64, vec![END]) };
    let cells = simulation.full_grid().cells();
    let initial = Some(InitialSettings { redshift: 9.0, ..InitialSettings::default() });
    let settings = CaseSettings::new(Cosmology::default(), simulation, initial);
    let run =
        Run { id: String::new(), realization: Realization::default(), case: Case::new(settings, vec![END]).into() };
    let uniform =
        move |_, precision| Ok(with_precision!(precision, T => Values::of_complex(vec![Complex::<T>::ONE; cells])));
    let mut simulation =
        Simulation::new(run, &InitialConditions::Wavefunction(Arc::new(uniform)), Origin::default(), Device::Cpu)?;
    let time_one_step = |_| {
        let began = Instant::now();
        simulation.step_until(|| true).map(|()| began.elapsed().as_secs_f64())
    };
    let began = Instant::now();
    let steps = (0..21).take_while(|&step| step < 5 || began.elapsed().as_millis() < 50);
    let mut seconds: Vec<_> = steps.map(time_one_step).try_collect()?;
    seconds.sort_by(f64::total_cmp);
    Ok(seconds[seconds.len() / 2] / cells as f64)
}

/// The seconds that the solver takes from a run's seed straight to one snapshot at `time`.
pub(crate) fn seconds_to_reach(
    run: &Run,
    initial: &InitialConditions,
    time: f64,
    device: Device,
    is_stopping: impl Fn() -> bool,
) -> Result<f64> {
    let run = Run { case: Arc::new(Case { times: vec![time], ..(*run.case).clone() }), ..run.clone() };
    let began = Instant::now();
    Simulation::new(run, initial, Origin::default(), device)?.with_forced_snapshots(1).next_snapshot(is_stopping)?;
    Ok(began.elapsed().as_secs_f64())
}
