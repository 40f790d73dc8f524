//! The replay buffer, which keeps recent snapshots in memory for training, up to a limit in bytes.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use crate::field::Snapshot;

/// Identifies a snapshot by its run's position in the list of runs, and by its own position in that run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct SnapshotKey {
    pub run: usize,
    pub snapshot: usize,
}

/// A cache of snapshots that evicts the oldest first. A missing snapshot is read or simulated again, so the cache
/// changes no result.
pub(crate) struct ReplayBuffer {
    max_bytes: usize,
    snapshots: HashMap<SnapshotKey, Arc<Snapshot>>,
    insertion_order: VecDeque<SnapshotKey>,
}

impl ReplayBuffer {
    pub(crate) fn new(max_bytes: usize) -> Self {
        Self { max_bytes, snapshots: HashMap::new(), insertion_order: VecDeque::new() }
    }

    pub(crate) fn get(&self, key: SnapshotKey) -> Option<Arc<Snapshot>> {
        self.snapshots.get(&key).cloned()
    }

    pub(crate) fn insert(&mut self, key: SnapshotKey, snapshot: Arc<Snapshot>) {
        let capacity = (self.max_bytes / Snapshot::wave_bytes(snapshot.grid)).max(1);
        if self.snapshots.insert(key, snapshot).is_none() {
            self.insertion_order.push_back(key);
        }
        for oldest in self.insertion_order.drain(..self.insertion_order.len().saturating_sub(capacity)) {
            self.snapshots.remove(&oldest);
        }
    }
}
