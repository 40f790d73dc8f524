//! `psistream predict`: one answer, from a user's file or from a dataset.

use std::collections::BTreeMap;
use std::path::Path;

use itertools::{Itertools, izip};

use super::folder::ModelFolder;
use super::model::Model;
use super::network::Question;
use super::settings::{Task, Train};
use crate::analysis::envelope::Baseline;
use crate::analysis::{complete, normalise};
use crate::cosmology::Cosmology;
use crate::dataset::{Case, Dataset, Labels};
use crate::error::{Error, Result, check_range};
use crate::field::{Coarsening, Complex, Device, Downsample, Grid, Snapshot};
use crate::store::{Frame, Storage, numpy};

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
    /// The bytes that this machine allows.
    pub memory: u64,
    pub out: &'a Path,
}

/// What was written.
pub struct Prediction {
    pub is_trained: bool,
    pub side: usize,
    pub a: f64,
}

impl Request<'_> {
    pub fn answer(&self) -> Result<Prediction> {
        numpy::refuse_existing(self.out)?;
        let folder = self.folder.map(ModelFolder::at).filter(ModelFolder::exists);
        let model = folder.as_ref().map(|folder| Model::load(folder, self.device)).transpose()?;
        let (train, cases) = match (&model, self.folder) {
            (Some(_), _) if self.factor.is_some() || self.downsample.is_some() => {
                return Err(Error::input("a model fixes its own factor and downsampling", "leave those flags out"));
            }
            (Some(model), _) => (model.card.train.clone(), model.card.cases.clone()),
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
        let (source, cosmology) =
            if self.input.is_dir() { self.stored(&train, &cases)? } else { self.file(&train, &cases)? };
        let (side, a) = (source.grid.n, self.a.unwrap_or(source.a));
        check_range("--a", a, source.a * (1.0 - 1e-4)..=1.0, "give a scale factor, no earlier than the input's")?;
        let grid = source.grid.with_side(side * self.factor_for(model.as_ref(), &cases, side)?);
        self.check_fits(&train, grid.n)?;
        let how = Coarsening { method: train.downsample, fine: grid.n, coarse: side };
        if let Some(model) = &model {
            if !self.extrapolates {
                model.check_setting(grid, &cosmology, source.a).and_then(|()| model.check_scale_factor(a))?;
            }
            train.check_grid(grid.n)?;
        }
        let is_ours = train.task == Task::Evolution || self.input.is_dir();
        let source = if is_ours { source } else { self.in_our_units(source, how, &cosmology)? };
        let answer = match &model {
            Some(model) => model.answer(Question { source: &source, a, grid, cosmology: &cosmology }),
            None => Baseline::Prior.interpolate(&source, how, &cosmology),
        };
        if !(answer.psi.iter().all(|z| z.is_finite()) && answer.potential.iter().all(|v| v.is_finite())) {
            return Err(Error::Failed("the answer is not finite: the input is too far from the training set".into()));
        }
        let (labels, storage) = (Labels::of(a, grid.box_size, &cosmology), Storage::default());
        numpy::write_npz(self.out, &Frame::new(answer, &storage, &cosmology), &storage, grid.n, &labels.0)?;
        Ok(Prediction { is_trained: model.is_some(), side: grid.n, a })
    }

    fn check_fits(&self, train: &Train, n: usize) -> Result<()> {
        let [needed, limit] = [train.answer_memory(n) as u64, self.memory];
        if needed <= limit {
            return Ok(());
        }
        let [needed, limit] = [needed, limit].map(indicatif::DecimalBytes);
        let problem = format!("a field of {n}³ needs about {needed} of memory here, and this machine allows {limit}");
        Err(Error::input(problem, "give a smaller input or factor"))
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
    fn stored(&self, train: &Train, cases: &[Case]) -> Result<(Snapshot<f32>, Cosmology)> {
        let (Some(id), Some(a), true) = (self.run, self.a, self.labels.is_empty()) else {
            return Err(Error::input("the input is a dataset", "give `--run` and `--a`, and no `--set`"));
        };
        let dataset = Dataset::at(self.input);
        let run = dataset.run(id)?;
        let source = match train.task {
            Task::Evolution => dataset.start(&run)?,
            Task::SuperResolution => dataset.wavefunction(&run, &dataset.snapshot_at(&run, a)?)?,
        };
        let is_fine = train.task == Task::SuperResolution
            && cases.iter().any(|case| case.settings.simulation.grid == source.grid.n);
        let train = Train { factor: self.factor.unwrap_or(train.factor), ..train.clone() };
        if !is_fine {
            return Ok((source, run.case.cosmology()));
        }
        train.check_grid(source.grid.n)?;
        Ok((train.coarsening(source.grid.n).apply(&source), run.case.cosmology()))
    }

    fn file(&self, train: &Train, cases: &[Case]) -> Result<(Snapshot<f32>, Cosmology)> {
        let (path, is_evolution) = (self.input, train.task == Task::Evolution);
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
        // What all the cases that fit the labels agree on need not be said.
        let known =
            cases.iter().map(|case| Labels::of(case.start(), case.settings.simulation.box_mpc_h, &case.cosmology()));
        labels.complete(known.map(|labels| if is_evolution { labels } else { labels.without("a") }).collect_vec());
        let (a, box_size, cosmology) = labels.resolve(path)?;
        let grid = Grid::new(header.n, box_size);
        if is_evolution {
            let psi = numpy::read_wavefunction(path, grid)?;
            return Ok((complete(psi, grid, a, &cosmology), cosmology));
        }
        let (psi, potential) = (numpy::read_unscaled(path, grid)?, numpy::read_potential(path, grid)?);
        Ok((Snapshot { grid, a, psi, potential }, cosmology))
    }

    /// Downsampling changes the mean of |ψ|², so ψ is rescaled to the mass that its V implies, and
    /// only if it is clearly in other units.
    fn in_our_units(&self, mut source: Snapshot<f32>, how: Coarsening, cosmology: &Cosmology) -> Result<Snapshot<f32>> {
        let mut unit = source.clone();
        let mass = normalise(&mut unit.psi, unit.grid);
        let implied = how.apply_to(&Baseline::Prior.interpolate(&unit, how, cosmology).psi);
        let mean = |term: &dyn Fn(f64, f64) -> f64| {
            let density = |z: &Complex<f32>| f64::from(z.norm_sqr());
            izip!(&unit.psi, &implied).map(|(own, implied)| term(density(own), density(implied))).sum::<f64>()
                / implied.len() as f64
        };
        let (gap, contrast) = (mean(&|own, implied| (own - implied).powi(2)), mean(&|own, _| (own - 1.0).powi(2)));
        if how.method == Downsample::Sample && gap > 0.25 * contrast + 1e-10 && !self.extrapolates {
            let problem = format!("in {}, ∇²V does not match |ψ|² as it would for point samples", self.input.display());
            let fix = "give V in (km/s)², with ∇²V = 1.5·Ωm·H0²·δ, and check the box and the downsampling; \
                       --extrapolate goes on regardless";
            return Err(Error::input(problem, fix));
        }
        let expected = if how.method == Downsample::Sample { 1.0 } else { mean(&|_, implied| implied) };
        let tolerance = if how.method == Downsample::Sample { 0.01 } else { 0.1 };
        if (mass / expected - 1.0).abs() > tolerance {
            source.psi = unit.psi.iter().map(|z| z * expected.sqrt() as f32).collect();
        }
        Ok(source)
    }
}
