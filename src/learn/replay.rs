//! The snapshots that training has at hand, bounded in bytes.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use crate::augment::Symmetry;
use crate::field::Snapshot;

/// A position in the list of runs, and one in that run's snapshots.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Key {
    pub run: usize,
    pub snapshot: usize,
}

/// The oldest go first. What is missing is read or made again, so this changes no result.
pub struct Replay {
    bytes: usize,
    /// Only so many nodes on a side are kept.
    side: usize,
    held: HashMap<Key, Arc<Snapshot<f32>>>,
    order: VecDeque<Key>,
}

impl Replay {
    pub fn new(bytes: usize, side: usize) -> Self {
        Self { bytes, side, held: HashMap::new(), order: VecDeque::new() }
    }

    pub fn get(&self, key: Key) -> Option<Arc<Snapshot<f32>>> {
        self.held.get(&key).cloned()
    }

    /// Returns what is kept of it.
    pub fn insert(&mut self, key: Key, whole: Arc<Snapshot<f32>>) -> Arc<Snapshot<f32>> {
        let snapshot =
            if whole.grid.n == self.side { whole } else { Arc::new(Symmetry::IDENTITY.sample(&whole, self.side)) };
        let capacity = (self.bytes / Snapshot::<f32>::bytes(snapshot.grid)).max(1);
        if self.held.insert(key, snapshot.clone()).is_none() {
            self.order.push_back(key);
        }
        for oldest in self.order.drain(..self.order.len().saturating_sub(capacity)) {
            self.held.remove(&oldest);
        }
        snapshot
    }
}
