//! The settings in a pipeline file's `[zoom]` table, and their validation.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::refit::quick_side;
use crate::cosmology::{Clock, Cosmology, half_mode_wavenumber};
use crate::error::{Error, Result, check_range};
use crate::field::Grid;
use crate::solver::{SimulationSettings, SolverKind};

/// By default, the mesh has this many cells in 1/k at the spectrum's half-mode wavenumber.
const USUAL_MESH_CELLS: f64 = 4.5;
const MIN_MESH_CELLS: f64 = 2.0;
const MIN_DEFAULT_MESH: usize = 64;
/// A region reaches no more than this share of the box from its centre along any axis. Its taper has then died out
/// at half of the box, although its patch may be a little wider than the box.
pub(super) const MAX_RADIUS_SHARE: f64 = 0.3;
/// A region's radius is at least this many times √(λΔτ), which is how far the edge of its wave spreads.
const MIN_SPREADS: f64 = 3.0;

/// The region that is followed as a wave. It is given by a centre and a radius, or by a halo of an earlier dataset.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct ZoomSettings {
    /// The centre of a sphere in comoving Mpc/h, as in `centre_mpc_h = [0.47, 0.63, 0.48]`.
    pub centre_mpc_h: Option<[f64; 3]>,
    /// Its radius, as in `radius_mpc_h = 0.25`. With `halo`, it is 1.5 times the halo's unless it is given.
    pub radius_mpc_h: Option<f64>,
    /// When the region's matter lies in that sphere, as in `scale_factor = 0.15`. Left out, that is at the start.
    pub scale_factor: Option<f64>,
    /// A dataset with halos of the same universe, as in `dataset = "out/particles"`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dataset: Option<PathBuf>,
    /// The `halo` of its `halos` table, in place of the centre and the scale factor, as in `halo = 3`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub halo: Option<usize>,
    /// That halo's `snapshot`, as in `snapshot = 2`. Left out, it is the run's last.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub snapshot: Option<usize>,
    /// That halo's `run_id`, as in `run = "fuzzy_seed-0003"`. It is needed only if several runs are of this universe.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub run: Option<String>,
    /// Nodes on a side of the box's mesh, which has one particle for each, as in `mesh = 256`.
    pub mesh: Option<usize>,
}

impl ZoomSettings {
    /// The centre and the radius of settings that have been validated.
    pub(super) fn sphere(&self) -> ([f64; 3], f64) {
        self.centre_mpc_h.zip(self.radius_mpc_h).expect("the settings were validated")
    }

    /// The box's mesh, for settings that have been validated.
    pub(super) fn mesh_grid(&self, simulation: &SimulationSettings) -> Grid {
        simulation.full_grid().with_side(self.mesh.expect("the settings were validated"))
    }

    /// Checks settings in which a centre has taken the place of any halo, and chooses the mesh if none is given. The
    /// run goes from the scale factor `start` to `end`.
    pub(crate) fn validate(
        &mut self,
        simulation: &SimulationSettings,
        cosmology: &Cosmology,
        start: f64,
        end: f64,
    ) -> Result<()> {
        if simulation.solver != SolverKind::Wave {
            return Err(Error::setting(
                "simulation.solver",
                "a zoom chooses its own solvers",
                "remove `solver`, or [zoom]",
            ));
        }
        if simulation.steps.is_some() {
            return Err(Error::setting(
                "simulation.steps",
                "a zoom chooses its own steps",
                "use `accuracy` to shorten them",
            ));
        }
        let Some((centre, radius)) = self.centre_mpc_h.zip(self.radius_mpc_h) else {
            let fix = "give `centre_mpc_h` and `radius_mpc_h`, or `dataset` and `halo`";
            return Err(Error::setting("zoom", "it names no region", fix));
        };
        let size = simulation.box_mpc_h;
        for position in centre {
            check_range("zoom.centre_mpc_h", position, 0.0..=size, "give a point in the box, in comoving Mpc/h")?;
        }
        let [usual, least] = [USUAL_MESH_CELLS, MIN_MESH_CELLS]
            .map(|cells| quick_side((cells * half_mode_wavenumber(cosmology) * size).min(1e6) as usize));
        if simulation.grid < least {
            let problem = format!("a zoom in this box needs a mesh of {least}, and the grid must be no coarser");
            return Err(Error::setting(
                "simulation.grid",
                problem,
                "use a finer grid, a smaller box or a lighter particle",
            ));
        }
        let mesh = *self.mesh.get_or_insert(usual.max(MIN_DEFAULT_MESH).min(simulation.grid));
        check_range(
            "zoom.mesh",
            mesh,
            least..=simulation.grid,
            "it must hold the spectrum, and be no finer than `simulation.grid`",
        )?;
        Grid::check_side("zoom.mesh", mesh)?;
        let least = match self.scale_factor {
            Some(a) => {
                check_range("zoom.scale_factor", a, start..=1.0, "give the time at which the matter is in the sphere")?;
                simulation.full_grid().spacing()
            }
            None => {
                let spread = (cosmology.hbar_over_m() * cosmology.tau(start.max(end / 3.0), end)).sqrt();
                (MIN_SPREADS * spread).max(2.0 * size / mesh as f64)
            }
        };
        const KEY: &str = "zoom.radius_mpc_h";
        let least = (least * 1e4).ceil() / 1e4;
        let most = (MAX_RADIUS_SHARE * size * 1e9).round() / 1e9;
        if least > most {
            let problem = format!(
                "a region needs a radius of {least}, or it spreads as a wave, and this box has no room for that"
            );
            return Err(Error::setting(KEY, problem, "run the whole box without [zoom]"));
        }
        let fix = "a smaller region is lost in the mesh or spreads as a wave; for a larger one, run the whole box \
                   without [zoom]";
        check_range(KEY, radius, least..=most, fix)
    }
}
