//! The sums and the maximum that a pass over a field collects on its way.

/// What a pass adds up. Parts are combined in order, so the thread count changes no bit.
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

    pub(super) fn and(self, other: &Self) -> Self {
        Self { sums: [0, 1, 2].map(|i| self.sums[i] + other.sums[i]), max: self.max.max(other.max) }
    }
}

impl From<()> for PassTotals {
    fn from((): ()) -> Self {
        Self::default()
    }
}
