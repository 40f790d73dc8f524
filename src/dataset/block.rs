//! A block is a fixed range of seeds of one case, whose runs share one file in each table.
//!
//! A run's rows never move to another file, so a reader that finds the files by a pattern sees each row once.

use std::num::NonZeroU64;

use itertools::Itertools;

use super::{DAMAGE_NOTES, Dataset};
use crate::catalog::{HaloRow, ProfileRow, Row, RunRow, SnapshotRow, SpectrumRow, TableFile};
use crate::simulation::{Case, Run, RunList};
use crate::storage::Location;

/// The tables that hold rows of runs, in the order in which a commit writes them.
pub(super) const RUN_TABLES: [&str; 5] =
    [ProfileRow::TABLE, HaloRow::TABLE, SpectrumRow::TABLE, SnapshotRow::TABLE, RunRow::TABLE];

const MAX_SEEDS: usize = 1024;
/// Each commit rewrites its block, which therefore has at most this many rows in `spectra`.
const MAX_SPECTRUM_ROWS: usize = 1 << 17;
/// A block whose file is damaged is simulated again, so the grids of its runs have at most this many cells in all.
const MAX_CELLS: usize = 1 << 28;

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Block {
    /// The stem of its files.
    pub name: String,
    /// The id of its case.
    pub owner: Option<String>,
    /// False if its files are those of one run alone, as in format 1.
    pub is_shared: bool,
}

impl Block {
    /// The block of the run of `case` with this `seed` and `id`.
    pub(crate) fn new(case: &Case, seed: u64, id: &str) -> Self {
        let name = |size: NonZeroU64| {
            let first = seed - seed % size;
            case.prefixed(format!("seeds-{first:04}-{:04}", first.saturating_add(size.get() - 1)))
        };
        Self {
            name: case.seeds_per_block.map_or_else(|| id.into(), name),
            owner: case.id.clone(),
            is_shared: case.seeds_per_block.is_some(),
        }
    }

    pub(crate) fn of(run: &Run) -> Self {
        Self::new(&run.case, run.realization.seed, &run.id)
    }

    /// The blocks of `runs` in the order of their names, each with the positions of its runs.
    pub(crate) fn all(runs: &RunList) -> Vec<(Self, Vec<usize>)> {
        let mut blocks = Vec::new();
        for (case, positions) in runs.by_case() {
            let index = |position: usize| case.seeds_per_block.map(|size| runs.key(position).seed / size);
            for members in positions.chunk_by(|&a, &b| index(a).is_some() && index(a) == index(b)) {
                let key = runs.key(members[0]);
                blocks.push((Self::new(case, key.seed, &key.id), members.into()));
            }
        }
        blocks.into_iter().sorted().collect()
    }
}

impl Case {
    /// The case with blocks of a size that suits it. A folder keeps the size that it began with.
    pub(crate) fn with_blocks(self) -> Self {
        let grid = self.grid();
        let seeds = MAX_SEEDS.min(MAX_SPECTRUM_ROWS / (self.times.len() * grid.side / 2)).min(MAX_CELLS / grid.cells());
        Self { seeds_per_block: NonZeroU64::new(1 << seeds.max(1).ilog2()), ..self }
    }

    /// Takes the size of the blocks from the stems of a table's files, if any of them is of this case.
    pub(super) fn adopt_blocks(&mut self, parts: &[String]) {
        let prefix = self.prefixed("seeds-".into());
        let size = |part: &String| {
            let (first, last) = part.strip_prefix(&prefix)?.split_once('-')?;
            NonZeroU64::new(last.parse::<u64>().ok()?.checked_sub(first.parse().ok()?)?.checked_add(1)?)
        };
        let has_own_files = parts.iter().any(|part| part.starts_with(&self.prefixed("seed-".into())));
        self.seeds_per_block = parts.iter().find_map(size).or(self.seeds_per_block.filter(|_| !has_own_files));
    }
}

impl Dataset {
    pub(crate) fn block_file(&self, block: &Block, table: &'static str) -> TableFile {
        self.catalog.file(table, &block.name, block.owner.as_deref())
    }

    /// The block's file in each of the [`RUN_TABLES`].
    pub(crate) fn block_files(&self, block: &Block) -> [TableFile; 5] {
        RUN_TABLES.map(|table| self.block_file(block, table))
    }

    /// The file in which `verify` notes that a file of a shared block cannot be read. None of its runs then counts as
    /// finished.
    pub(super) fn block_damage_note(&self, block: &Block) -> Location {
        self.root.join(DAMAGE_NOTES).join(format!("_{}.json", block.name))
    }
}
