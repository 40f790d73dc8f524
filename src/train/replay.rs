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

/// What the buffer can hold. It keeps each by this key and by the side of its grid, since the models of a sweep may need
/// several.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum ReplayKey {
    Truth(SnapshotKey),
    /// The initial conditions of the run at this position, for evolution.
    Start(usize),
    /// The cheap run at the time of this snapshot, for refine.
    Cheap(SnapshotKey),
}

/// A cache of snapshots that evicts the oldest first. A missing snapshot is read or simulated again, so the cache
/// changes no result.
pub(crate) struct ReplayBuffer {
    max_bytes: usize,
    bytes: usize,
    snapshots: HashMap<(ReplayKey, usize), Arc<Snapshot>>,
    insertion_order: VecDeque<(ReplayKey, usize)>,
}

impl ReplayBuffer {
    pub(crate) fn new(max_bytes: usize) -> Self {
        Self { max_bytes, bytes: 0, snapshots: HashMap::new(), insertion_order: VecDeque::new() }
    }

    pub(crate) fn get(&self, key: ReplayKey, side: usize) -> Option<Arc<Snapshot>> {
        self.snapshots.get(&(key, side)).cloned()
    }

    /// Keeps `snapshot`, even if it alone is over the limit, and returns it.
    pub(crate) fn insert(&mut self, key: ReplayKey, snapshot: Snapshot) -> Arc<Snapshot> {
        let key = (key, snapshot.grid.side);
        let snapshot = Arc::new(snapshot);
        if self.snapshots.insert(key, snapshot.clone()).is_none() {
            self.insertion_order.push_back(key);
            self.bytes += snapshot.bytes();
        }
        while self.bytes > self.max_bytes && self.insertion_order.len() > 1 {
            let oldest = self.insertion_order.pop_front().and_then(|key| self.snapshots.remove(&key));
            self.bytes -= oldest.expect("each listed key is held").bytes();
        }
        snapshot
    }
}
