//! `psistream predict`: one answer, from a user's file or from a dataset.

use std::collections::BTreeMap;
use std::path::Path;

use itertools::Itertools;

use super::consistency::{Mismatch, apparent_scale_factor, potential_mismatch, rebuilt};
use super::folder::ModelFolder;
use super::marks::Marks;
use super::model::Model;
use super::network::Question;
use super::settings::{Task, Train};
use crate::analysis::envelope::Baseline;
use crate::analysis::{MAX_GRID_ERROR, Resolution, complete};
use crate::cosmology::Cosmology;
use crate::dataset::{Case, Dataset, Labels};
use crate::error::{Error, Result, check_range};
use crate::field::{Coarsening, Device, Downsample, Grid, Snapshot};
use crate::store::{Frame, Storage, numpy};

/// How far the scale factor that a start's flow implies may be from the model's own, as a factor.
const START_TOLERANCE: f64 = 1.2;
const REGARDLESS: &str = "--extrapolate goes on regardless";

/// A field to predict from.
struct Input {
    snapshot: Snapshot<f32>,
    cosmology: Cosmology,
    labels: Labels,
    /// For a user's coarse field, which was rescaled to unit mean density, the mean that it had.
    mass: Option<f64>,
}

pub struct Request<'a> {
    /// Holds a model or, for untrained interpolation, at least a dataset's settings.
    pub folder: Option<&'a Path>,
    /// An `.npz` or `.npy` file, or a dataset.
    pub input: &'a Path,
    pub run: Option<&'a str>,
    pub a: Option<f64>,
    /// Those that the file lacks.
    pub labels: BTreeMap<String, f64>,
    /// These two are for untrained interpolation only.
    pub factor: Option<usize>,
    pub downsample: Option<Downsample>,
    pub extrapolates: bool,
    pub device: Device,
    pub out: &'a Path,
}

/// What was written.
pub struct Prediction {
    pub is_trained: bool,
    pub side: usize,
    pub a: f64,
    /// Says so if the model scored worse than a baseline.
    pub shortcoming: Option<String>,
}

impl Request<'_> {
    pub fn answer(&self) -> Result<Prediction> {
        numpy::check_output(self.out)?;
        if let Some(missing) = self.folder.filter(|folder| !folder.exists()) {
            return Err(Error::input(
                format!("there is no folder {}", missing.display()),
                "give a pipeline's output folder",
            ));
        }
        let folder = self.folder.map(ModelFolder::find).filter(ModelFolder::exists);
        let model = folder.as_ref().map(|folder| Model::load(folder, self.device)).transpose()?;
        let (train, cases) = match (&model, self.folder) {
            (Some(_), _) if self.factor.is_some() || self.downsample.is_some() => {
                return Err(Error::input("a model fixes its own factor and downsampling", "leave those flags out"));
            }
            (Some(model), _) => (model.card.train.clone(), model.card.trained_cases().cloned().collect_vec()),
            (None, _) if self.device != Device::Cpu => {
                return Err(Error::input(
                    "there is no model, and interpolation runs on the CPU",
                    "leave out `--device`",
                ));
            }
            (None, folder) => {
                let manifest = folder.map(|folder| Dataset::at(folder).manifest()).transpose()?;
                let cases = manifest.into_iter().flat_map(|manifest| manifest.cases).map(|entry| entry.case);
                (Train { downsample: self.downsample.unwrap_or_default(), ..Train::default() }, cases.collect())
            }
        };
        let Input { snapshot: source, cosmology, labels, mass } =
            if self.input.is_dir() { self.stored(&train, &cases)? } else { self.file(&train, &cases)? };
        if labels.is_unresolved && !self.extrapolates {
            let problem = format!("in {}, the run had become unresolved by this snapshot", self.input.display());
            return Err(Error::input(
                problem,
                format!("give an earlier snapshot, or one from a finer grid; {REGARDLESS}"),
            ));
        }
        let side = source.grid.n;
        let a = self.a.unwrap_or(source.a);
        check_range("--a", a, source.a * (1.0 - 1e-4)..=1.0, "give a scale factor, no earlier than the input's")?;
        let grid = source.grid.with_side(side * self.factor_for(model.as_ref(), &cases, side)?);
        self.check_fits(&train, grid.n)?;
        let how = Coarsening { method: train.downsample, fine: grid.n, coarse: side };
        if let Some(model) = &model {
            if !self.extrapolates {
                model.check_setting(grid, &cosmology, source.a).and_then(|()| model.check_scale_factor(a))?;
                if train.task == Task::Evolution && !self.input.is_dir() {
                    self.check_start(&source, &cosmology, &cases, labels.get("a").is_some())?;
                }
            }
            train.check_grid(grid.n)?;
        }
        let source = match mass {
            Some(mass) => self.in_our_units(source, mass, how, &cosmology)?,
            None => source,
        };
        let answer = match &model {
            Some(model) => model.answer(Question { source: &source, a, grid, cosmology: &cosmology }),
            None => Baseline::Prior.interpolate(&source, how, &cosmology),
        };
        if !(answer.psi.iter().all(|z| z.is_finite()) && answer.potential.iter().all(|v| v.is_finite())) {
            return Err(Error::Failed("the answer is not finite: the input is too far from the training set".into()));
        }
        let scores = model.as_ref().zip(folder).map(|(model, folder)| {
            folder.tables(&model.card).own_scores().map(|rows| Marks::new(&model.card, &[], &[], &rows))
        });
        let shortcoming = scores.transpose()?.and_then(|marks| marks.shortcoming());
        let labels = Labels::of(a, grid.box_size, &cosmology).inheriting(&labels);
        let storage = Storage::default();
        numpy::write_npz(self.out, &Frame::new(answer, &storage, &cosmology), &storage, grid.n, &labels.scalars())?;
        Ok(Prediction { is_trained: model.is_some(), side: grid.n, a, shortcoming })
    }

    fn check_fits(&self, train: &Train, n: usize) -> Result<()> {
        crate::memory::check(&format!("a field of {n}³"), train.answer_memory(n), "give a smaller input or factor")
    }

    /// Refuses initial conditions that are unresolved, or that are really a later snapshot.
    fn check_start(&self, start: &Snapshot<f32>, cosmology: &Cosmology, cases: &[Case], is_dated: bool) -> Result<()> {
        // Only a start that was drawn from a spectrum is sure to be in the growing mode.
        let apparent = apparent_scale_factor(start, cosmology);
        let is_odd = apparent > START_TOLERANCE * start.a || apparent < start.a / START_TOLERANCE;
        let problem = if is_odd && (!is_dated || cases.iter().all(Case::is_drawn)) {
            format!("its flow is that of a = {apparent:.4}, and the starting a of the model is {}", start.a)
        } else if Resolution::measure(&start.psi, start.grid).grid_error > MAX_GRID_ERROR {
            "its grid does not resolve it".into()
        } else {
            return Ok(());
        };
        let fix = format!("give the wavefunction at the start, and check its box and mass; {REGARDLESS}");
        Err(Error::input(format!("{} does not hold initial conditions: {problem}", self.input.display()), fix))
    }

    fn factor_for(&self, model: Option<&Model>, cases: &[Case], side: usize) -> Result<usize> {
        let of_dataset = cases.first().map(|case| case.settings.simulation.grid).filter(|n| *n > side && n % side == 0);
        match model.map(|model| &model.card.train) {
            Some(train) => Ok(if train.task == Task::Evolution { 1 } else { train.factor }),
            None => self.factor.or(of_dataset.map(|n| n / side)).ok_or_else(|| {
                Error::input("there is no model to say how fine the answer is", "give `--factor`, such as 4")
            }),
        }
    }

    /// A run's start, or its snapshot at `a`, downsampled if it is on the grid of the answer.
    fn stored(&self, train: &Train, cases: &[Case]) -> Result<Input> {
        let (Some(id), Some(a), true) = (self.run, self.a, self.labels.is_empty()) else {
            return Err(Error::input("the input is a dataset", "give `--run` and `--a`, and no `--set`"));
        };
        let dataset = Dataset::at(self.input);
        let run = dataset.run(id)?;
        let (mut snapshot, is_resolved) = match train.task {
            Task::Evolution => {
                (dataset.start(&run)?, dataset.finished(&run)?.is_none_or(|run| run.resolved_until > 0.0))
            }
            Task::SuperResolution => {
                let row = dataset.snapshot_at(&run, a)?;
                (dataset.wavefunction(&run, &row)?, dataset.is_resolved(&run, &row)?)
            }
        };
        let n = snapshot.grid.n;
        if train.task == Task::SuperResolution && cases.iter().any(|case| case.settings.simulation.grid == n) {
            let train = Train { factor: self.factor.unwrap_or(train.factor), ..train.clone() };
            train.check_grid(n)?;
            snapshot = train.coarsening(n).apply(&snapshot);
        }
        let labels = Labels::default().of_run(run.realization.seed, is_resolved);
        Ok(Input { snapshot, cosmology: run.case.cosmology(), labels, mass: None })
    }

    fn file(&self, train: &Train, cases: &[Case]) -> Result<Input> {
        let path = self.input;
        let is_evolution = train.task == Task::Evolution;
        if self.run.is_some() {
            return Err(Error::input(format!("{} is not a dataset", path.display()), "leave out `--run`"));
        }
        if is_evolution && self.a.is_none() {
            return Err(Error::input("an evolution model needs a scale factor to evolve to", "give `--a`"));
        }
        let header = numpy::inspect(path)?;
        if !(header.is_complex && header.n >= 4 && Grid::is_valid_side(header.n)) {
            let kind = if header.is_complex { "complex" } else { "real" };
            let fix = "give the complex wavefunction, on an even grid with no prime factor above 7";
            return Err(Error::input(format!("{} holds {}³ {kind} values", path.display(), header.n), fix));
        }
        self.check_fits(train, header.n)?;
        let mut labels = Labels::read(path)?;
        let given = self.labels.clone().into_iter().chain(self.a.filter(|_| !is_evolution).map(|a| ("a".into(), a)));
        given.into_iter().try_for_each(|(name, value)| labels.add(&name, value, path))?;
        let is_dated = labels.get("a").is_some();
        // What all the cases that fit the labels agree on need not be said.
        let known =
            cases.iter().map(|case| Labels::of(case.start(), case.settings.simulation.box_mpc_h, &case.cosmology()));
        labels.complete(known.map(|labels| if is_evolution { labels } else { labels.without("a") }).collect_vec());
        let (a, box_size, cosmology) = labels.resolve(path)?;
        let grid = Grid::new(header.n, box_size);
        let labels = if is_dated { labels } else { labels.without("a") };
        let (psi, mass) = numpy::read_with_mass(path, grid)?;
        if is_evolution {
            return Ok(Input { snapshot: complete(psi, grid, a, &cosmology), cosmology, labels, mass: None });
        }
        let snapshot = Snapshot { grid, a, psi, potential: numpy::read_potential(path, grid)? };
        Ok(Input { snapshot, cosmology, labels, mass: Some(mass) })
    }

    /// Downsampling changes the mean of |ψ|². So ψ gets back the `mass` that it had or, if that is clearly in
    /// other units, the one that its V implies.
    fn in_our_units(
        &self,
        mut unit: Snapshot<f32>,
        mass: f64,
        how: Coarsening,
        cosmology: &Cosmology,
    ) -> Result<Snapshot<f32>> {
        let implied = rebuilt(&unit, how, cosmology);
        if let Some(mismatch) =
            (!self.extrapolates).then(|| potential_mismatch(&unit, &implied, how, cosmology)).flatten()
        {
            return Err(self.refuse_potential(&mismatch));
        }
        let (expected, tolerance) = match how.method {
            Downsample::Sample => (1.0, 0.01),
            _ => (implied.iter().map(|z| f64::from(z.norm_sqr())).sum::<f64>() / implied.len() as f64, 0.1),
        };
        let mass = if (mass / expected - 1.0).abs() > tolerance { expected } else { mass };
        unit.psi.iter_mut().for_each(|z| *z *= mass.sqrt() as f32);
        Ok(unit)
    }

    fn refuse_potential(&self, mismatch: &Mismatch) -> Error {
        let how = match mismatch {
            Mismatch::Shape => "as it would for that downsampling".into(),
            Mismatch::Factor(factor) => format!("by a factor of about {factor:.3}"),
        };
        let problem = format!("in {}, the potential's ∇²V does not match |ψ|² {how}", self.input.display());
        let fix = format!(
            "give V in (km/s)², with ∇²V = 1.5·Ωm·H0²·δ, and check the box, Ωm and the downsampling; {REGARDLESS}"
        );
        Error::input(problem, fix)
    }
}
