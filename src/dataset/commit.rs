//! Puts the rows of runs into the catalog, and reads them back.
//!
//! Rewriting a block's files takes longer than a small run does. So rows first wait in a queue, and one commit takes
//! those of many runs. This process reads them from the queue meanwhile, and keeps their runs claimed.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use arrow_array::RecordBatch;
use arrow_schema::{FieldRef, Schema};
use arrow_select::concat::concat_batches;
use itertools::Itertools;

use super::Dataset;
use super::block::{Block, RUN_TABLES};
use super::block_cache::BlockRows;
use super::claims::ClaimTarget;
use crate::catalog::{self, HaloRow, ProfileRow, Row, RunRow, SnapshotRow, SpectrumRow, TableFile};
use crate::error::{At, Result};
use crate::simulation::Run;
use crate::storage::{Claim, ClaimKind};

/// The most runs that wait. Each holds a claim, which is an open file.
const MAX_QUEUED_RUNS: usize = 128;
/// Commits are at least this far apart.
pub(super) const MIN_INTERVAL: Duration = Duration::from_millis(200);
/// They are also this many times as far apart as the last one took.
pub(super) const INTERVAL_PER_COST: u32 = 20;

/// The columns of each of the [`RUN_TABLES`].
static FIELDS: LazyLock<[Vec<FieldRef>; 5]> = LazyLock::new(|| {
    [ProfileRow::fields(), HaloRow::fields(), SpectrumRow::fields(), SnapshotRow::fields(), RunRow::fields()]
});

fn index_of(table: &str) -> usize {
    RUN_TABLES.iter().position(|name| *name == table).expect("it is a table of runs")
}

/// All the rows of one run, in each of the [`RUN_TABLES`]. A table of halos has `None` until they have been searched for.
#[derive(Default)]
pub(super) struct RunRows([Option<RecordBatch>; 5]);

impl RunRows {
    pub(super) fn with<R: Row + serde::Serialize>(mut self, rows: impl IntoIterator<Item = R>) -> Result<Self> {
        let index = index_of(R::TABLE);
        self.0[index] = Some(catalog::to_batch(&FIELDS[index], &rows.into_iter().collect_vec())?);
        Ok(self)
    }
}

struct QueuedRun {
    id: String,
    block: Block,
    rows: RunRows,
    _claim: Arc<dyn Claim>,
}

#[derive(Default)]
pub(super) struct CommitQueue {
    runs: Mutex<HashMap<String, Arc<QueuedRun>>>,
    /// When the next commit is due. It is locked for as long as a commit lasts.
    next_commit: Mutex<Option<Instant>>,
}

impl CommitQueue {
    fn runs(&self) -> MutexGuard<'_, HashMap<String, Arc<QueuedRun>>> {
        self.runs.lock().expect("no panic holds it")
    }

    pub(super) fn is_empty(&self) -> bool {
        self.runs().is_empty()
    }
}

impl Dataset {
    /// The file with the rows of `run` in the table of `R`.
    pub(crate) fn table<R: Row>(&self, run: &Run) -> TableFile {
        self.block_file(&Block::of(run), R::TABLE)
    }

    /// A run's rows of one table.
    pub(crate) fn rows<R: Row>(&self, run: &Run) -> Result<Vec<R>> {
        self.read_rows(run).map_err(|error| self.damaged(error))
    }

    /// The same as [`Self::rows`], but an error has no advice.
    pub(super) fn read_rows<R: Row>(&self, run: &Run) -> Result<Vec<R>> {
        let block = Block::of(run);
        let file = self.block_file(&block, R::TABLE);
        let queued = self.queue.runs().get(&run.id).cloned();
        let batch = match queued {
            Some(queued) => queued.rows.0[index_of(R::TABLE)].clone(),
            None if !block.is_shared => return file.read(),
            None => self.cache.get(&file, || FIELDS[index_of(R::TABLE)].clone())?.map(|rows| rows.of_run(&run.id)),
        };
        let batch = batch.filter(|batch| batch.num_rows() > 0);
        batch.map_or(Ok(Vec::new()), |batch| serde_arrow::from_record_batch(&batch).at(&file.location))
    }

    /// Queues `rows` to replace all those of `run`, and commits the queue if that is due.
    pub(super) fn queue_rows(&self, run: &Run, rows: RunRows, claim: Arc<dyn Claim>) -> Result<()> {
        let queued = QueuedRun { id: run.id.clone(), block: Block::of(run), rows, _claim: claim };
        let is_full = {
            let mut runs = self.queue.runs();
            runs.insert(run.id.clone(), queued.into());
            runs.len() >= MAX_QUEUED_RUNS
        };
        if is_full { self.commit_if(|_| self.queue.runs().len() >= MAX_QUEUED_RUNS) } else { self.commit_if_due() }
    }

    /// Commits the queue if enough time has passed, and no other thread is committing it.
    pub(crate) fn commit_if_due(&self) -> Result<()> {
        let is_due = |next: Option<Instant>| next.is_none_or(|next| next <= Instant::now());
        let is_worth_trying = self.queue.next_commit.try_lock().is_ok_and(|next| is_due(*next));
        if is_worth_trying { self.commit_if(is_due) } else { Ok(()) }
    }

    /// Makes every queued row durable.
    pub(crate) fn commit(&self) -> Result<()> {
        self.commit_if(|_| true)
    }

    /// Commits the queue, however the work that filled it has ended, and returns the `result` of that work.
    pub(crate) fn commit_after<T>(&self, result: Result<T>) -> Result<T> {
        let committed = self.commit();
        result.and_then(|value| committed.map(|()| value))
    }

    fn commit_if(&self, is_needed: impl FnOnce(Option<Instant>) -> bool) -> Result<()> {
        let mut next_commit = self.queue.next_commit.lock().expect("no panic holds it");
        if self.queue.is_empty() || !is_needed(*next_commit) {
            return Ok(());
        }
        let began = Instant::now();
        let queued = self.queue.runs().values().cloned().collect_vec();
        for (block, runs) in queued.iter().into_group_map_by(|run| &run.block) {
            self.commit_block(block, &runs)?;
            let mut waiting = self.queue.runs();
            // A run may have queued later rows meanwhile.
            waiting.retain(|_, latest| !runs.iter().any(|run| Arc::ptr_eq(run, latest)));
        }
        *next_commit = Some(Instant::now() + MIN_INTERVAL.max(INTERVAL_PER_COST * began.elapsed()));
        tracing::debug!(runs = queued.len(), "committed");
        Ok(())
    }

    /// Takes the claim on the files of a shared block. No process holds it for longer than one commit.
    pub(super) fn claim_block(&self, block: &Block) -> Result<Option<Box<dyn Claim>>> {
        self.check_not_moved()?;
        let claim = || self.wait_for_claim(ClaimTarget::Block(&block.name), ClaimKind::Exclusive, &|| false);
        block.is_shared.then(claim).transpose()
    }

    fn commit_block(&self, block: &Block, runs: &[&Arc<QueuedRun>]) -> Result<()> {
        let _claim = self.claim_block(block)?;
        for (index, file) in self.block_files(block).into_iter().enumerate() {
            let fields = &FIELDS[index];
            let stored = match block.is_shared.then(|| BlockRows::read(&file, fields)).transpose() {
                // Halos whose rows are damaged are found again. An I/O error does not show damage.
                Err(error)
                    if [HaloRow::TABLE, ProfileRow::TABLE].contains(&file.table) && file.location.read().is_ok() =>
                {
                    tracing::warn!("{error}, and is replaced; `psistream halos` finds the halos that it held again");
                    None
                }
                read => read.map_err(|error| self.damaged(error))?,
            };
            let mut rows: BTreeMap<_, _> =
                stored.iter().flat_map(|rows| rows.run_ids().map(|id| (id, rows.of_run(id)))).collect();
            for run in runs {
                match &run.rows.0[index] {
                    Some(batch) => rows.insert(&run.id, batch.clone()),
                    None => rows.remove(run.id.as_str()),
                };
            }
            if rows.is_empty() {
                file.location.remove()?;
            } else {
                let joined = concat_batches(&Schema::new(fields.clone()).into(), rows.values()).at(&file.location);
                file.location.write(&file.encode(fields, [joined])?)?;
            }
        }
        Ok(())
    }
}
