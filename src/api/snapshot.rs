//! A snapshot with the labels that say where it came from.

use std::path::Path;

use crate::augment::{DownsampleMethod, Downsampling};
use crate::error::{Error, Result, check_range};
use crate::exchange::{Labels, numpy};
use crate::field::{self, Array, Complex, Field, Grid, Lattice, Values};
use crate::memory;
use crate::pipeline::on_pool;
use crate::simulation::Run;
use crate::solver::{MAX_GRID, SimulationSettings};

/// The named arrays of a periodic box at one time.
///
/// One that comes from a run also knows that run's cosmology and seed, and keeps them in its `.npz` file.
///
/// ```
/// use psistream::{Complex, Snapshot, Values};
///
/// let uniform = Snapshot::from_wave(vec![Complex::ONE; 512], vec![0.0; 512], 1.0, 0.05)?;
/// assert_eq!(uniform.side(), 8);
/// let potential = uniform.array("potential").expect("it has one");
/// assert_eq!(potential.units(), "km2 s-2");
/// assert_eq!(potential.values(), &Values::F32(vec![0.0; 512]));
///
/// // 500 values fill no cube.
/// assert!(Snapshot::from_wave(vec![Complex::ONE; 500], vec![0.0; 500], 1.0, 0.05).is_err());
/// # Ok::<(), psistream::Error>(())
/// ```
#[derive(Clone, PartialEq)]
pub struct Snapshot {
    pub(super) fields: field::Snapshot,
    pub(super) labels: Labels,
}

/// A cube in the periodic box, which may wrap around its edges. Lengths are in comoving Mpc/h.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Region {
    /// The position of its first node.
    pub corner: [f64; 3],
    /// The length of its side.
    pub size: f64,
}

impl Snapshot {
    /// A snapshot of your own ψ and V, in a box of `box_mpc_h` at the scale factor `a`.
    ///
    /// Both are indexed `[x, y, z]`, with z the fastest. The mean of |ψ|² is 1, and V is in (km/s)².
    pub fn from_wave(psi: Vec<Complex<f32>>, potential: Vec<f32>, box_mpc_h: f64, a: f64) -> Result<Self> {
        let side = (psi.len() as f64).cbrt().round() as usize;
        if side.pow(3) != psi.len() || potential.len() != psi.len() || side < 4 || !Grid::is_valid_side(side) {
            let problem = format!("ψ has {} values, and V has {}", psi.len(), potential.len());
            return Err(Error::input(
                problem,
                "give two cubes of one even side, 4 or more, with no prime factor above 7",
            ));
        }
        if !(psi.iter().all(|psi| psi.is_finite()) && potential.iter().all(|value| value.is_finite())) {
            return Err(Error::input("ψ or V holds NaN or infinity", "give finite fields"));
        }
        check_range("box_mpc_h", box_mpc_h, SimulationSettings::BOX_SIZES, "give the side in Mpc/h, such as 1.0")?;
        check_range("a", a, 1e-5..=1.0, "give the scale factor a = 1/(1 + z)")?;
        let mut labels = Labels::default();
        [("a", a), ("box_mpc_h", box_mpc_h)]
            .into_iter()
            .try_for_each(|(name, value)| labels.add(name, value, "the snapshot"))?;
        Ok(Self { fields: field::Snapshot::wave(Grid::new(side, box_mpc_h), a, psi, potential), labels })
    }

    pub(super) fn of_run(fields: field::Snapshot, run: &Run, is_resolved: bool) -> Self {
        let mut labels = Labels::of(fields.time, fields.grid.box_size, &run.case.cosmology());
        labels.is_predicted = run.case.settings.prediction.is_some();
        labels.region = fields.patch().map(|(corner, patch)| (corner, patch.box_size));
        Self { fields, labels: labels.of_run(run.realization.seed, is_resolved) }
    }

    /// Its time, which is the scale factor a.
    pub fn time(&self) -> f64 {
        self.fields.time
    }

    /// The number of nodes along each axis.
    pub fn side(&self) -> usize {
        self.fields.grid.side
    }

    /// The length of the box, or of the part of it that the snapshot holds, in comoving Mpc/h.
    pub fn box_size(&self) -> f64 {
        self.fields.grid.box_size
    }

    /// False if the grid had stopped resolving its run, which only `simulation.allow_unresolved` permits.
    pub fn is_resolved(&self) -> bool {
        !self.labels.is_unresolved
    }

    /// Its arrays. Those of a run are the ones that `store.fields` names.
    pub fn arrays(&self) -> &[Array] {
        &self.fields.arrays
    }

    /// The array with this name, such as `psi`, `potential`, `density` or `velocity_x`.
    pub fn array(&self, name: &str) -> Option<&Array> {
        self.fields.array(name)
    }

    /// Takes out its arrays with their names, and copies nothing.
    pub fn into_arrays(self) -> Vec<(&'static str, Values)> {
        self.fields.arrays.into_iter().map(|array| (array.name(), array.values)).collect()
    }

    /// The snapshot on a grid that is `factor` times coarser, in single precision, as training makes its inputs.
    pub fn downsample(&self, factor: usize, method: DownsampleMethod) -> Result<Self> {
        if self.fields.has(Field::PATCH) {
            return Err(Error::input("a zoom's snapshot cannot be downsampled", "give one of a whole box"));
        }
        let fine = self.side();
        let Some(coarse) =
            fine.checked_div(factor).filter(|coarse| coarse * factor == fine && coarse % 2 == 0 && *coarse >= 4)
        else {
            let problem = format!("expected the side over the factor to be even and at least 4, found {fine}/{factor}");
            return Err(Error::input(problem, "use another factor"));
        };
        let fields = Downsampling { method, fine, coarse }.apply(&self.fields.clone().into_f32());
        Ok(Self { fields, labels: self.labels.clone() })
    }

    /// ψ and V on a grid of any `side`, over the whole box or a `region` of it.
    ///
    /// These are exact values at the new nodes, whether or not the new grid resolves ψ. V is left out if the snapshot
    /// lacks it.
    pub fn wave_on_grid(&self, side: usize, region: Option<Region>) -> Result<Self> {
        if !self.fields.has_wavefunction() || self.labels.region.is_some() {
            let problem = "the snapshot does not have `psi`, or `envelope` and `carrier_phase`, over the whole box";
            return Err(Error::input(
                problem,
                "simulate the whole box with the wave or the carrier solver, and the default `store.fields`",
            ));
        }
        let Region { corner, size } = region.unwrap_or(Region { corner: [0.0; 3], size: self.box_size() });
        check_range("grid", side, 1..=MAX_GRID, "give the nodes on one side, such as 256")?;
        let box_size = self.box_size();
        check_range("size", size, 1e-9 * box_size..=box_size, "give the side of a part of the box, in Mpc/h")?;
        let fix = "give a point in the box, in Mpc/h";
        corner.iter().try_for_each(|&position| check_range("corner", position, -box_size..=box_size, fix))?;
        let lattice = Lattice { corner, grid: Grid::new(side, size) };
        let held: usize = self.arrays().iter().map(|array| array.values.bytes().len()).sum();
        let needed = memory::BASE_BYTES + held as f64 + lattice.sample_bytes(&self.fields);
        memory::check(&format!("a grid of {side}"), needed, "use a smaller grid, over a part of the box")?;
        let mut labels = self.labels.clone();
        labels.region = (size < box_size || corner != [0.0; 3]).then_some((corner, size));
        Ok(Self { fields: on_pool(|| Ok(lattice.sample(&self.fields)))?, labels })
    }

    /// Writes its arrays and its labels to a new `.npz` file.
    pub fn save_npz(&self, path: impl AsRef<Path>) -> Result<()> {
        Self::check_npz_path(&path)?;
        numpy::write_npz(path.as_ref(), &self.fields, &self.labels.scalars())
    }

    /// Refuses a path as [`Self::save_npz`] would, so that a long computation need not come first.
    pub fn check_npz_path(path: impl AsRef<Path>) -> Result<()> {
        numpy::check_output(path.as_ref())
    }
}

/// It leaves out the values, of which there are millions.
impl std::fmt::Debug for Snapshot {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        let names: Vec<_> = self.arrays().iter().map(Array::name).collect();
        let mut snapshot = formatter.debug_struct("Snapshot");
        snapshot.field("time", &self.time()).field("side", &self.side()).field("arrays", &names).finish_non_exhaustive()
    }
}
