//! Counters that the stages advance and a front end draws.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

/// Parts of a unit, so that one long run still shows progress.
const PARTS: f64 = 1e6;

#[derive(Clone, Default)]
pub struct Progress(Arc<Mutex<Vec<Arc<Stage>>>>);

pub struct Stage {
    pub name: &'static str,
    pub unit: &'static str,
    /// What was done before this process began, which says nothing of its speed.
    pub inherited: usize,
    /// Whether its pace so far says how long the rest will take.
    pub is_steady: bool,
    total: AtomicU64,
    parts: AtomicU64,
    note: Mutex<String>,
}

impl Progress {
    pub(super) fn add(&self, name: &'static str, unit: &'static str, inherited: usize, total: usize) -> Arc<Stage> {
        self.push(name, unit, inherited, total, true)
    }

    /// For a stage that only follows another, whose work comes in bursts.
    pub(super) fn add_follower(
        &self,
        name: &'static str,
        unit: &'static str,
        inherited: usize,
        total: usize,
    ) -> Arc<Stage> {
        self.push(name, unit, inherited, total, false)
    }

    fn push(
        &self,
        name: &'static str,
        unit: &'static str,
        inherited: usize,
        total: usize,
        is_steady: bool,
    ) -> Arc<Stage> {
        let stage = Arc::new(Stage {
            is_steady,
            name,
            unit,
            inherited,
            total: (total as u64).into(),
            parts: 0.into(),
            note: Mutex::default(),
        });
        self.0.lock().expect("no panic holds it").push(stage.clone());
        stage
    }

    pub fn stages(&self) -> Vec<Arc<Stage>> {
        self.0.lock().expect("no panic holds it").clone()
    }
}

impl Stage {
    pub fn total(&self) -> usize {
        self.total.load(Relaxed) as usize
    }

    pub fn done(&self) -> f64 {
        self.inherited as f64 + self.parts.load(Relaxed) as f64 / PARTS
    }

    pub fn note(&self) -> String {
        self.note.lock().expect("no panic holds it").clone()
    }

    pub(super) fn set_note(&self, note: String) {
        *self.note.lock().expect("no panic holds it") = note;
    }

    pub(super) fn advance(&self) {
        self.advance_within(0.0, 1.0);
    }

    /// Moves one unit of work from the share `from` to the share `to`.
    pub(super) fn advance_within(&self, from: f64, to: f64) {
        self.parts.fetch_add(((to * PARTS) as u64).saturating_sub((from * PARTS) as u64), Relaxed);
    }

    /// Takes out work that turned out not to be needed.
    pub(super) fn skip(&self, units: usize) {
        self.total.fetch_sub(units as u64, Relaxed);
    }
}
