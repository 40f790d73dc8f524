//! The stage that turns arriving snapshots into batches: replay, augmentation and downsampling.

use std::sync::Arc;

use rayon::prelude::*;
use tokio::sync::mpsc;

use super::Delivery;
use super::context::{Context, compute};
use super::library::Library;
use crate::augment::Symmetry;
use crate::error::{Error, Result};
use crate::field::Snapshot;
use crate::learn::{Example, Key, Replay, Schedule, Split, Train};

/// The most snapshots that a validation looks at.
const VALIDATION_SIZE: usize = 32;

/// One optimiser step's samples, and those to validate on after it.
pub struct Batch {
    pub examples: Vec<Example>,
    pub validation: Option<Arc<[Example]>>,
}

pub struct Feed<'a> {
    context: &'a Context,
    train: &'a Train,
    library: &'a Library<'a>,
    split: &'a Split,
    inbox: mpsc::Receiver<Delivery>,
    replay: Replay,
    /// How many snapshots each run has, once it has ended.
    ended: Vec<Option<usize>>,
}

impl<'a> Feed<'a> {
    pub fn new(
        context: &'a Context,
        train: &'a Train,
        library: &'a Library<'a>,
        split: &'a Split,
        inbox: mpsc::Receiver<Delivery>,
    ) -> Self {
        Self {
            context,
            train,
            library,
            split,
            inbox,
            replay: Replay::new(train.replay_mib << 20),
            ended: vec![None; library.runs.len()],
        }
    }

    pub async fn run(mut self, schedule: &Schedule, first_step: usize, trainer: mpsc::Sender<Batch>) -> Result<()> {
        let mut validation_set = None;
        for step in first_step..self.train.steps {
            let examples = self.batch(schedule, step).await?;
            let validates = schedule.validates_after(step);
            if validates && validation_set.is_none() {
                validation_set = Some(self.validation_set().await?);
            }
            let validation = validation_set.clone().filter(|set| validates && !set.is_empty());
            self.context
                .unless_stopped(trainer.send(Batch { examples, validation }))
                .await?
                .map_err(|_| Error::Stopped)?;
        }
        Ok(())
    }

    /// Takes deliveries only until `run` has ended. The rest wait, and hold the solver back.
    async fn snapshots_of(&mut self, run: usize) -> Result<usize> {
        loop {
            if let Some(snapshots) = self.ended[run] {
                return Ok(snapshots);
            }
            match self.context.unless_stopped(self.inbox.recv()).await?.ok_or(Error::Stopped)? {
                Delivery::Ended { run, snapshots } => self.ended[run] = Some(snapshots),
                Delivery::Snapshot(key, snapshot, _room) => {
                    if self.split.training.binary_search(&key.run).is_ok() {
                        self.replay.insert(key, snapshot);
                    }
                }
            }
        }
    }

    async fn batch(&mut self, schedule: &Schedule, step: usize) -> Result<Vec<Example>> {
        for extra in 0..self.split.training.len() {
            let mut window = Vec::new();
            for run in schedule.runs(step, extra) {
                window.push((run, self.snapshots_of(run).await?));
            }
            let Some(draws) = schedule.batch(step, &window) else { continue };
            let mut examples = Vec::new();
            // A few at a time, so that a large batch does not hold its snapshots past the buffer's bound.
            for draws in draws.chunks(4) {
                let mut samples = Vec::new();
                for draw in draws {
                    samples.push((self.fetch(draw.key).await?, draw.key.run, draw.symmetry));
                }
                examples.extend(self.prepare(samples).await?);
            }
            return Ok(examples);
        }
        let problem = "every training run became unresolved before its first snapshot";
        Err(Error::setting(
            "simulation.grid",
            problem,
            "use a finer grid or earlier snapshots; `psistream plan` says how far a grid holds",
        ))
    }

    async fn fetch(&mut self, key: Key) -> Result<Arc<Snapshot<f32>>> {
        let mut wanted = self.replay.get(key);
        if wanted.is_none() {
            let snapshots = if self.library.simulates() {
                0..self.snapshots_of(key.run).await?
            } else {
                key.snapshot..key.snapshot + 1
            };
            let keep = async |snapshot, fields: Arc<Snapshot<f32>>| {
                wanted = wanted.take().or_else(|| (snapshot == key.snapshot).then(|| fields.clone()));
                self.replay.insert(Key { snapshot, ..key }, fields);
                Ok(())
            };
            self.library.each(key.run, snapshots, keep).await?;
        }
        Ok(wanted.expect("it was among those fetched"))
    }

    async fn prepare(&self, samples: Vec<(Arc<Snapshot<f32>>, usize, Symmetry)>) -> Result<Vec<Example>> {
        let with_cosmology =
            |(fine, run, symmetry): (_, usize, _)| (fine, self.library.runs[run].case.settings.cosmology, symmetry);
        let (samples, factor): (Vec<_>, _) = (samples.into_iter().map(with_cosmology).collect(), self.train.factor);
        compute(move || {
            Ok(samples
                .par_iter()
                .map(|(fine, cosmology, symmetry)| Example::new(fine, symmetry, factor, cosmology))
                .collect())
        })
        .await
    }

    /// Snapshots spread evenly over the validation runs and their scale factors.
    async fn validation_set(&mut self) -> Result<Arc<[Example]>> {
        let (split, mut keys, mut examples) = (self.split, Vec::new(), Vec::new());
        for &run in &split.validation {
            keys.extend((0..self.snapshots_of(run).await?).map(|snapshot| Key { run, snapshot }));
        }
        let count = keys.len().min(VALIDATION_SIZE);
        let chosen: Vec<_> = (0..count).map(|i| keys[i * keys.len() / count]).collect();
        for keys in chosen.chunk_by(|a, b| a.run == b.run) {
            let run = keys[0].run;
            let keep = async |_, fine| {
                self.prepare(vec![(fine, run, Symmetry::IDENTITY)]).await.map(|made| examples.extend(made))
            };
            self.library.each(run, keys.iter().map(|key| key.snapshot), keep).await?;
        }
        Ok(examples.into())
    }
}
