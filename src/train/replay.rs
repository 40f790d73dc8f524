//! The snapshots that training has at hand, bounded in bytes.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use crate::field::Snapshot;

/// A position in the list of runs, and one in that run's snapshots.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct SnapshotKey {
    pub run: usize,
    pub snapshot: usize,
}

/// The oldest go first. What is missing is read or made again, so this changes no result.
pub(crate) struct ReplayBuffer {
    bytes: usize,

    held: HashMap<SnapshotKey, Arc<Snapshot>>,
    order: VecDeque<SnapshotKey>,
}

impl ReplayBuffer {
    pub(crate) fn new(bytes: usize) -> Self {
        Self { bytes, held: HashMap::new(), order: VecDeque::new() }
    }

    pub(crate) fn get(&self, key: SnapshotKey) -> Option<Arc<Snapshot>> {
        self.held.get(&key).cloned()
    }

    pub(crate) fn insert(&mut self, key: SnapshotKey, snapshot: Arc<Snapshot>) {
        let capacity = (self.bytes / Snapshot::wave_bytes(snapshot.grid)).max(1);
        if self.held.insert(key, snapshot).is_none() {
            self.order.push_back(key);
        }
        for oldest in self.order.drain(..self.order.len().saturating_sub(capacity)) {
            self.held.remove(&oldest);
        }
    }
}
