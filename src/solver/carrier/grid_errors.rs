//! The grid's error in the density, as the envelope shows it, and as a finer grid or a later step would change it.

use serde::{Deserialize, Serialize};

use crate::analysis::{ErrorField, Margins};
use crate::field::Real;

/// From 44 runs of 16³ to 64³, in boxes of 1 to 3 Mpc/h. The true error near 1% is about half of the estimate.
pub(crate) const MARGINS: Margins = Margins { flow: 3.0, peak: 4.5 };
/// No step is expected to multiply the error by more than this.
pub(crate) const MAX_ERROR_GROWTH: f64 = 10.0;

/// Upper estimates of the grid's error in the density.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct GridErrors {
    pub in_box: f64,
    /// In the worst region.
    pub local: f64,
}

impl GridErrors {
    pub(crate) fn of<T: Real>(field: &ErrorField<T>) -> Self {
        Self { in_box: field.in_box(), local: field.at_peak().max(field.at_largest_error()) }
    }

    pub(crate) fn max(self) -> f64 {
        self.in_box.max(self.local)
    }

    /// The errors that a finer grid would have. The modes of a smooth peak fall exponentially with their wavenumber.
    pub(crate) fn on_grid(self, from: usize, to: usize) -> Self {
        let [in_box, local] = [self.in_box, self.local].map(|error| error.powf(to as f64 / from as f64));
        Self { in_box, local }
    }

    /// The errors after one more step, if the local one grows as it has since `before`.
    pub(crate) fn extrapolated(self, before: Self) -> Self {
        Self {
            local: self.local * (self.local / before.local.max(f64::MIN_POSITIVE)).clamp(1.0, MAX_ERROR_GROWTH),
            ..self
        }
    }
}
