//! Forecasts, roughly, what a zoom will cost. Where it stops depends on its halo, and is not foreseen.

use std::f64::consts::PI;

use super::coupled::LONG_STEP_DLNA;
use super::settings::ZoomSettings;
use crate::solver::SolverSetup;
use crate::solver::forecast::Forecast;

/// The patch is taken to hold the wave from this share of the last scale factor, with a side that grows as a^2.5.
const HAND_OVER: f64 = 0.5;
/// The patch's side over the region's radius at the start.
const SIDE_PER_RADIUS: f64 = 2.5;
/// The region's radius at the start over that of a sphere about its halo.
const COLLAPSE_RATIO: f64 = 5.0;
/// The Δτ of one kick and drift, in units of Δx²/λ.
const STEP_LENGTH: f64 = 4.0 / (3.0 * PI);
/// The work of the carrier solver, in wave steps on a grid of the mesh's side.
const CARRIER_WORK: f64 = 400.0;
/// The work of the particles in a long step, likewise.
const PARTICLE_WORK: f64 = 6.0;
/// The work of a snapshot, in steps on the full grid.
const SNAPSHOT_WORK: f64 = 5.0;

pub(super) fn forecast(setup: &SolverSetup, zoom: &ZoomSettings) -> Forecast {
    let SolverSetup { settings, clock, times, .. } = setup;
    let end = setup.end();
    let mesh_share = zoom.mesh_grid(settings).cells() as f64 / settings.full_grid().cells() as f64;
    let size = SIDE_PER_RADIUS * zoom.sphere().1 * if zoom.scale_factor.is_some() { COLLAPSE_RATIO } else { 1.0 };
    let mut forecast = Forecast::new(setup, f64::INFINITY, || settings.grid);
    let mut a = setup.start.max(HAND_OVER * end);
    forecast.add(setup.start, SNAPSHOT_WORK * times.len() as f64);
    forecast.add(a, CARRIER_WORK * mesh_share);
    while a < end {
        let next = end.min(a * (LONG_STEP_DLNA / settings.accuracy).exp());
        let side_share = (1.15 * next / end).powf(2.5).min(1.0);
        let spacing = size / (side_share * settings.grid as f64);
        let steps =
            (settings.accuracy * clock.tau(a, next) * clock.hbar_over_m() / (STEP_LENGTH * spacing * spacing)).max(6.0);
        forecast.steps += steps as u64;
        forecast.add(next, (steps + 2.0) * side_share.powi(3) + PARTICLE_WORK * mesh_share);
        a = next;
    }
    forecast
}
