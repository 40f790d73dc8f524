//! The snapshots that training has at hand, bounded in bytes.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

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
    held: HashMap<Key, Arc<Snapshot<f32>>>,
    order: VecDeque<Key>,
}

impl Replay {
    pub fn new(bytes: usize) -> Self {
        Self { bytes, held: HashMap::new(), order: VecDeque::new() }
    }

    pub fn get(&self, key: Key) -> Option<Arc<Snapshot<f32>>> {
        self.held.get(&key).cloned()
    }

    pub fn insert(&mut self, key: Key, snapshot: Arc<Snapshot<f32>>) {
        let capacity = (self.bytes / Snapshot::<f32>::bytes(snapshot.grid)).max(1);
        if self.held.insert(key, snapshot).is_none() {
            self.order.push_back(key);
        }
        for oldest in self.order.drain(..self.order.len().saturating_sub(capacity)) {
            self.held.remove(&oldest);
        }
    }
}
