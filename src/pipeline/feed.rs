//! The stage that turns arriving snapshots into batches: replay, augmentation and downsampling.

use std::sync::Arc;

use itertools::Itertools;
use rayon::prelude::*;
use tokio::sync::mpsc;

use super::Delivery;
use super::context::{Context, compute};
use super::library::Library;
use crate::augment::Symmetry;
use crate::dataset::split_key;
use crate::error::{Error, Result};
use crate::field::Snapshot;
use crate::learn::{Card, Draw, Extremes, Key, Lesson, Material, Part, Replay, Sample, Scaling, Schedule, Task, Train};

/// Stands for a run's initial conditions in the replay buffer.
const START: usize = usize::MAX;

/// One optimiser step's samples, and those to validate on after it.
pub struct Batch {
    pub samples: Vec<Sample>,
    pub validation: Option<Arc<[Sample]>>,
}

pub struct Feed<'a> {
    context: &'a Context,
    train: &'a Train,
    library: &'a Library<'a>,
    schedule: &'a Schedule,
    inbox: mpsc::Receiver<Delivery>,
    replay: Replay,
    /// For each run that has ended, how many resolved snapshots it has, and those to train on.
    ended: Vec<Option<(usize, Vec<usize>)>>,
}

fn nothing_to_learn() -> Error {
    let problem = "every training run became unresolved before its first snapshot";
    let fix = "unresolved snapshots are never trained on; use a finer grid or earlier snapshots; `psistream plan` says how far a grid holds";
    Error::setting("simulation.grid", problem, fix)
}

impl<'a> Feed<'a> {
    pub fn new(
        context: &'a Context,
        train: &'a Train,
        library: &'a Library<'a>,
        schedule: &'a Schedule,
        inbox: mpsc::Receiver<Delivery>,
    ) -> Self {
        let side = Lesson::kept_side(train, library.runs[0].case.settings.simulation.grid);
        let replay = Replay::new(train.replay_mib << 20, side);
        let ended = vec![None; library.runs.len()];
        Self { context, train, library, schedule, inbox, replay, ended }
    }

    /// From both ends of the first training run that has a snapshot.
    pub async fn scaling(&mut self) -> Result<Scaling> {
        for &run in &self.schedule.training {
            let ends = self.end_of(run).await?.1.iter().copied().minmax().into_option();
            let Some((first, last)) = ends else { continue };
            let mut extremes = Vec::new();
            for snapshot in [first, last].into_iter().chain((self.train.task == Task::Evolution).then_some(START)) {
                extremes.push(match self.train.crop {
                    Some(_) => self.library.extremes(run, snapshot).await?,
                    None => {
                        let whole = self.fetch(Key { run, snapshot }).await?;
                        compute(move || Ok(Extremes::of(&whole))).await?
                    }
                });
            }
            return Ok(Scaling::fit(extremes));
        }
        Err(nothing_to_learn())
    }

    pub async fn run(mut self, card: &Card, first_step: usize, trainer: mpsc::Sender<Batch>) -> Result<()> {
        let lesson = Lesson::new(card);
        let mut validation_set = None;
        for step in first_step..self.train.steps {
            let draws = self.draws(step).await?;
            let samples = self.prepare(&lesson, &draws, (self.train.alpha(step) > 0.0).then_some(card)).await?;
            let validates = self.schedule.validates_after(step);
            if validates && validation_set.is_none() {
                let draws = self.validation_draws(lesson.validation_size()).await?;
                let physics = self.train.has_physics().then_some(card);
                validation_set = Some(Arc::<[_]>::from(self.prepare(&lesson, &draws, physics).await?));
            }
            let validation = validation_set.clone().filter(|set| validates && !set.is_empty());
            let sent = self.context.unless_stopped(trainer.send(Batch { samples, validation })).await?;
            sent.map_err(|_| Error::Stopped)?;
        }
        Ok(())
    }

    /// Takes deliveries only until `run` has ended. The rest wait, and hold the solver back.
    async fn end_of(&mut self, run: usize) -> Result<&(usize, Vec<usize>)> {
        while self.ended[run].is_none() {
            let to_train_on =
                |run: usize, made| self.schedule.split.snapshots(Part::Training, &self.library.runs[run], made);
            match self.context.unless_stopped(self.inbox.recv()).await?.ok_or(Error::Stopped)? {
                Delivery::Ended { run, snapshots } => {
                    self.ended[run] = Some((snapshots, to_train_on(run, snapshots).collect()))
                }
                Delivery::Snapshot(key, snapshot, _room) => {
                    if self.train.crop.is_none() && to_train_on(key.run, key.snapshot + 1).contains(&key.snapshot) {
                        self.replay.insert(key, snapshot);
                    }
                }
            }
        }
        Ok(self.ended[run].as_ref().expect("the loop has ended"))
    }

    async fn draws(&mut self, step: usize) -> Result<Vec<Draw>> {
        for extra in 0..self.schedule.training.len() {
            for run in self.schedule.runs(step, extra) {
                self.end_of(run).await?;
            }
            let window =
                self.schedule.runs(step, extra).filter_map(|run| Some((run, &self.ended[run].as_ref()?.1[..])));
            if let Some(draws) = self.schedule.batch(step, &window.collect_vec()) {
                return Ok(draws);
            }
        }
        Err(nothing_to_learn())
    }

    /// Spread evenly over the validation runs and their scale factors.
    async fn validation_draws(&mut self, most: usize) -> Result<Vec<Draw>> {
        let split = &self.schedule.split;
        let runs = self.library.runs;
        let mut keys = Vec::new();
        for &run in &self.schedule.validation {
            let made = self.end_of(run).await?.0;
            keys.extend(split.snapshots(Part::Validation, &runs[run], made).map(|snapshot| Key { run, snapshot }));
        }
        let count = keys.len().min(most);
        // An even stride could land on the same snapshot of every run.
        let draw = |i: usize| {
            let moment = (i as f64 + split_key(i as u64)) / count as f64;
            let key = keys[if count == keys.len() { i } else { (moment * keys.len() as f64) as usize }];
            Draw { key, symmetry: Symmetry::IDENTITY, moment }
        };
        Ok((0..count).map(draw).collect())
    }

    /// With inputs for the physics loss too, over the scale factors of the card if one is given.
    async fn prepare(&mut self, lesson: &Lesson, draws: &[Draw], physics: Option<&Card>) -> Result<Vec<Sample>> {
        let mut samples = Vec::new();
        // A few at a time, so that a large batch does not hold its snapshots past the buffer's bound.
        for draws in draws.chunks(rayon::current_num_threads().max(4)) {
            let lesson = lesson.clone();
            let mut materials = Vec::new();
            for &draw in draws {
                materials.push(self.material(draw, physics).await?);
            }
            let make = move || Ok(materials.par_iter().map(|material| lesson.sample(material)).collect::<Vec<_>>());
            samples.extend(compute(make).await?);
        }
        Ok(samples)
    }

    async fn material(&mut self, Draw { key, symmetry, moment }: Draw, physics: Option<&Card>) -> Result<Material> {
        let (truth, symmetry) = match self.train.crop {
            Some(side) => {
                let (corner, symmetry) = symmetry.split(side);
                (self.library.crop(key.run, key.snapshot, corner, side).await?, symmetry)
            }
            None => (self.fetch(key).await?, symmetry),
        };
        let start = match self.train.task {
            Task::Evolution => Some(self.fetch(Key { snapshot: START, ..key }).await?),
            Task::SuperResolution => None,
        };
        let moment = physics.map(|&Card { scale_factors: [first, last], .. }| first + moment * (last - first));
        Ok(Material { truth, start, cosmology: self.library.runs[key.run].case.settings.cosmology, symmetry, moment })
    }

    async fn fetch(&mut self, key: Key) -> Result<Arc<Snapshot<f32>>> {
        if let Some(held) = self.replay.get(key) {
            return Ok(held);
        }
        if key.snapshot == START {
            return Ok(self.replay.insert(key, self.library.start(key.run).await?));
        }
        // The solver passes the run's other snapshots anyway.
        let others = if self.library.simulates() { self.end_of(key.run).await?.1.clone() } else { Vec::new() };
        let mut wanted = None;
        let keep = async |snapshot, fields| {
            let kept = self.replay.insert(Key { snapshot, ..key }, fields);
            wanted = wanted.take().or((snapshot == key.snapshot).then_some(kept));
            Ok(())
        };
        self.library.each(key.run, others.into_iter().merge([key.snapshot]).dedup(), keep).await?;
        Ok(wanted.expect("it was among those fetched"))
    }
}
