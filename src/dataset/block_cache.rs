//! Keeps the files of the latest blocks in memory, so that reading runs one after another reads each file once.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::ops::Range;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use arrow_array::RecordBatch;
use arrow_array::cast::AsArray;
use arrow_schema::{FieldRef, Schema};
use arrow_select::concat::concat_batches;
use itertools::Itertools;

use crate::catalog::TableFile;
use crate::error::{At, Result};

/// The cache is emptied once it holds this much, as it can in a sweep of many cases.
const MAX_BYTES: usize = 256 << 20;

/// The rows of one file, of which each run's are consecutive.
pub(super) struct BlockRows {
    batch: RecordBatch,
    runs: BTreeMap<String, Range<usize>>,
}

impl BlockRows {
    /// Reads the columns `fields`, which begin with `run_id`. A file that does not exist has no rows.
    pub(super) fn read(file: &TableFile, fields: &[FieldRef]) -> Result<Self> {
        let batch = concat_batches(&Schema::new(fields).into(), &file.read_columns(fields)?).at(&file.location)?;
        let mut runs = BTreeMap::new();
        let mut end = 0;
        for (count, id) in batch.column(0).as_string::<i32>().iter().dedup_with_count() {
            end += count;
            runs.insert(id.unwrap_or_default().into(), end - count..end);
        }
        Ok(Self { batch, runs })
    }

    pub(super) fn run_ids(&self) -> impl Iterator<Item = &str> {
        self.runs.keys().map(String::as_str)
    }

    pub(super) fn of_run(&self, id: &str) -> RecordBatch {
        let rows = self.runs.get(id).cloned().unwrap_or_default();
        self.batch.slice(rows.start, rows.len())
    }
}

struct Entry {
    path: PathBuf,
    /// The file's [version](TableFile::version), from before it was read.
    version: Vec<u8>,
    rows: Arc<BlockRows>,
}

/// For each table of each case, the latest files that were read.
#[derive(Default)]
pub(super) struct BlockCache(Mutex<Entries>);

#[derive(Default)]
struct Entries {
    latest: HashMap<(&'static str, Option<String>), VecDeque<Entry>>,
    bytes: usize,
}

impl BlockCache {
    /// The rows that `file` has now, or `None` if it does not exist. `fields` gives all the columns of its table.
    pub(super) fn get(&self, file: &TableFile, fields: fn() -> Vec<FieldRef>) -> Result<Option<Arc<BlockRows>>> {
        let Some(version) = file.version()? else { return Ok(None) };
        let key = (file.table, file.owner.clone());
        let entries = || self.0.lock().expect("no panic holds it");
        let is_same = |entry: &&Entry| entry.version == version;
        if let Some(entry) = entries().latest.get(&key).and_then(|latest| latest.iter().find(is_same)) {
            return Ok(Some(entry.rows.clone()));
        }
        let rows = Arc::new(BlockRows::read(file, &fields())?);
        let mut entries = entries();
        if entries.bytes > MAX_BYTES {
            *entries = Entries::default();
        }
        let Entries { latest, bytes } = &mut *entries;
        let latest = latest.entry(key).or_default();
        let size = |entries: &VecDeque<Entry>| {
            entries.iter().map(|entry| entry.rows.batch.get_array_memory_size()).sum::<usize>()
        };
        *bytes -= size(latest);
        latest.retain(|entry| entry.path != file.location.path());
        latest.push_front(Entry { path: file.location.path().into(), version, rows: rows.clone() });
        // Each thread may be at a block of its own.
        latest.truncate(rayon::current_num_threads());
        *bytes += size(latest);
        Ok(Some(rows))
    }
}
