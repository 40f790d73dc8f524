//! Reads the input of a prediction from a user's file, a snapshot in memory, or a run of a dataset.

use std::collections::BTreeMap;
use std::path::Path;

use itertools::Itertools;

use super::settings::{Task, TrainSettings};
use crate::analysis::wave_snapshot;
use crate::cosmology::Cosmology;
use crate::dataset::Dataset;
use crate::error::{Error, Result};
use crate::exchange::{Labels, numpy};
use crate::field::{Complex, Device, Field, Grid, Snapshot};
use crate::simulation::{Case, Run};

/// The options of a prediction.
#[derive(Clone, Debug, Default)]
pub struct PredictOptions {
    /// The scale factor of the prediction. Evolution needs it. The other tasks keep the input's scale factor.
    pub a: Option<f64>,
    /// Labels that the input lacks, such as `box_mpc_h` or `axion_mass_ev`. A label that all of the model's training
    /// runs share need not be given.
    pub labels: BTreeMap<String, f64>,
    /// Allows an input that is outside the training set, unresolved or inconsistent.
    pub extrapolate: bool,
    /// The seed of a generative model's draw. Left out, it is 0.
    pub draw: Option<u64>,
}

pub(crate) struct PredictionInput {
    /// The name of the input in error messages.
    pub origin: String,
    /// ψ and V in single precision.
    pub snapshot: Snapshot,
    pub cosmology: Cosmology,
    pub labels: Labels,
    /// The mean of |ψ|² that a user's field had before it was rescaled to 1. It is `None` for a snapshot of a dataset.
    pub user_mass: Option<f64>,
}

/// Reads inputs for a model that was made with these settings and cases.
pub(crate) struct InputReader<'a> {
    pub train: &'a TrainSettings,
    pub cases: &'a [Case],
    pub options: &'a PredictOptions,
}

impl InputReader<'_> {
    fn is_evolution(&self) -> bool {
        self.train.task == Task::Evolution
    }

    /// Whether a dataset's snapshots of this `side` are on the grid of the prediction, and so are downsampled first.
    pub(crate) fn downsamples(&self, side: usize) -> bool {
        !self.is_evolution() && self.cases.iter().any(|case| case.grid().side == side)
    }

    /// Reads a run's initial conditions for evolution. For super-resolution it reads the run's snapshot at `a`.
    pub(crate) fn read_run(&self, dataset: &Dataset, run: &Run, a: f64) -> Result<PredictionInput> {
        let (mut snapshot, is_resolved) = if self.is_evolution() {
            (dataset.initial_wave(run)?, dataset.outcome(run)?.is_none_or(|outcome| outcome.resolved_until > 0.0))
        } else {
            let row = dataset.snapshot_at(run, a)?;
            (dataset.read_wave(run, &row)?, dataset.is_resolved(run, row.snapshot as usize)?)
        };
        let side = snapshot.grid.side;
        if self.downsamples(side) {
            self.train.check_grid(side)?;
            snapshot = self.train.downsampling(side).apply(&snapshot);
        }
        let labels = Labels::default().of_run(run.realization.seed, is_resolved);
        Ok(PredictionInput {
            origin: dataset.root.to_string(),
            snapshot,
            cosmology: run.case.cosmology(),
            labels,
            user_mass: None,
        })
    }

    /// Reads an `.npz` or `.npy` file.
    pub(crate) fn read_file(&self, path: &Path) -> Result<PredictionInput> {
        self.check_takes_field()?;
        let header = numpy::inspect(path)?;
        if !(header.is_complex && header.side >= 4 && Grid::is_valid_side(header.side)) {
            let kind = if header.is_complex { "complex" } else { "real" };
            let fix = "give the complex wavefunction, on an even grid with no prime factor above 7";
            return Err(Error::input(format!("{} holds {}³ {kind} values", path.display(), header.side), fix));
        }
        self.train.check_prediction_fits(header.side, Device::Cpu)?;
        let psi = |grid| numpy::read_with_mass(path, grid);
        self.read_user_field(path.display().to_string(), header.side, Labels::read(path)?, psi, |grid| {
            numpy::read_potential(path, grid)
        })
    }

    /// Reads a snapshot in memory as if it were a file with the same arrays and labels.
    pub(crate) fn read_snapshot(&self, snapshot: &Snapshot, labels: &Labels) -> Result<PredictionInput> {
        const ORIGIN: &str = "the snapshot";
        self.check_takes_field()?;
        let values = |field: Field| match snapshot.has(field) {
            true => Ok(snapshot.values(field).clone()),
            false => Err(Error::input(format!("{ORIGIN} has no `{}`", field.spec().name), "give one that has it")),
        };
        let psi = |grid| with_precision!(snapshot.precision(), T => numpy::to_unit_mass(values(Field::PSI)?.into_complex::<T>(), grid, ORIGIN));
        let potential = |_| Ok(numpy::without_mean(values(Field::POTENTIAL)?.into_vec::<f64>().iter().copied()));
        self.read_user_field(ORIGIN.into(), snapshot.grid.side, labels.clone(), psi, potential)
    }

    /// Refuses to predict from a user's field where the task cannot.
    fn check_takes_field(&self) -> Result<()> {
        if self.train.task == Task::Refine {
            let fix = "give the folder of a run with `solver = \"particle-mesh\"`";
            return Err(Error::input("this model refines the runs of a dataset, and takes no single field", fix));
        }
        if self.is_evolution() && self.options.a.is_none() {
            return Err(Error::input("an evolution model needs a scale factor to evolve to", "give `--a`"));
        }
        Ok(())
    }

    /// Completes the `labels` of a user's field, which determine its grid, and then reads its arrays.
    fn read_user_field(
        &self,
        origin: String,
        side: usize,
        mut labels: Labels,
        read_psi: impl FnOnce(Grid) -> Result<(Vec<Complex<f32>>, f64)>,
        read_potential: impl FnOnce(Grid) -> Result<Vec<f32>>,
    ) -> Result<PredictionInput> {
        let input_a = self.options.a.filter(|_| !self.is_evolution()).map(|a| ("a".into(), a));
        self.options
            .labels
            .clone()
            .into_iter()
            .chain(input_a)
            .try_for_each(|(name, value)| labels.add(&name, value, &origin))?;
        let has_given_a = labels.get("a").is_some();
        let case_labels = |case: &Case| {
            let labels = Labels::of(case.start(), case.grid().box_size, &case.cosmology());
            if self.is_evolution() { labels } else { labels.without("a") }
        };
        labels.fill_from(self.cases.iter().map(case_labels).collect_vec());
        let (a, box_size, cosmology) = labels.resolve(&origin)?;
        let grid = Grid::new(side, box_size);
        let (psi, mass) = read_psi(grid)?;
        let snapshot = match self.is_evolution() {
            true => wave_snapshot(psi, grid, a, &cosmology),
            false => Snapshot::wave(grid, a, psi, read_potential(grid)?),
        };
        let labels = if has_given_a { labels } else { labels.without("a") };
        Ok(PredictionInput { origin, snapshot, cosmology, labels, user_mass: Some(mass) })
    }
}
