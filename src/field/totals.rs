//! The sums and the maximum that a pass over a field collects on its way.

/// The totals of one pass, or of a part of it. Parts are combined in a fixed order, so the result is bit-identical for
/// any number of threads.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct PassTotals {
    pub sums: [f64; 3],
    pub max: f64,
}

impl PassTotals {
    pub(crate) fn of_max(max: f64) -> Self {
        Self { max, ..Self::default() }
    }

    pub(crate) fn of_sums(sums: [f64; 3]) -> Self {
        Self { sums, max: 0.0 }
    }

    pub(crate) fn merge(self, other: &Self) -> Self {
        Self { sums: [0, 1, 2].map(|i| self.sums[i] + other.sums[i]), max: self.max.max(other.max) }
    }
}

impl From<()> for PassTotals {
    fn from((): ()) -> Self {
        Self::default()
    }
}
