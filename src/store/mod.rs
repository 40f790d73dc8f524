//! Stores snapshots as Zarr v3: a group for each run, with a shard for each array of each snapshot.

#[cfg(feature = "bench")]
mod benchmark;
mod group;
mod metadata;
mod shard;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::cosmology::Clock;
use crate::error::{Error, Result, check_range};
use crate::field::{ArraySpec, Field, Precision, Snapshot};
#[cfg(feature = "bench")]
pub use benchmark::time_store;
pub(crate) use group::ZarrGroup;

/// What is kept of each run.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct StoreSettings {
    /// The fields of each snapshot, as in `fields = ["psi", "potential", "density", "velocity"]`. Left out, they are
    /// the solver's own.
    pub fields: Vec<Field>,
    /// Rounds stored values to this many bits of mantissa and compresses them, as in
    /// `mantissa_bits = 12`. Left out, nothing is lost.
    pub mantissa_bits: Option<u32>,
    /// With `keep_snapshots = false`, only the catalog and the model are written.
    pub keep_snapshots: bool,
    /// Wall time between restart points of the solver and the trainer, as in `restart_seconds = 60`.
    pub restart_seconds: f64,
}

impl Default for StoreSettings {
    fn default() -> Self {
        Self { fields: Field::WAVE.into(), mantissa_bits: None, keep_snapshots: true, restart_seconds: 60.0 }
    }
}

impl StoreSettings {
    /// Checks the settings, and also sorts the fields and removes duplicates.
    pub(crate) fn validate(&mut self, precision: Precision) -> Result<()> {
        self.fields.sort();
        self.fields.dedup();
        if self.fields.is_empty() {
            return Err(Error::setting(
                "store.fields",
                "expected at least one field",
                "to keep none, set `keep_snapshots = false`",
            ));
        }
        if let Some(bits) = self.mantissa_bits {
            check_range(
                "store.mantissa_bits",
                bits,
                1..=precision.mantissa_bits() - 1,
                "leave it out to keep every bit",
            )?;
        }
        check_range("store.restart_seconds", self.restart_seconds, 0.0..=1e9, "give seconds, such as 60")
    }

    pub(crate) fn arrays(&self) -> impl Iterator<Item = &'static ArraySpec> {
        self.fields.iter().flat_map(|field| field.spec().arrays)
    }

    /// Converts a solver's snapshot to its stored form: only the chosen fields, rounded if `mantissa_bits` is set.
    pub(crate) fn prepare(&self, snapshot: Snapshot, clock: &dyn Clock) -> Snapshot {
        let scale_factor = clock.scale_factor(snapshot.time);
        let mut stored = snapshot.select(&self.fields, clock.hbar_over_m(), scale_factor);
        if let Some(bits) = self.mantissa_bits {
            stored
                .arrays
                .iter_mut()
                .filter(|array| array.spec.may_be_rounded())
                .for_each(|array| array.values.round(bits));
        }
        stored
    }

    /// The number of real values that a snapshot stores for each cell.
    pub(crate) fn reals_per_cell(&self) -> usize {
        self.arrays().map(ArraySpec::reals_per_cell).sum()
    }

    /// Whether both ψ and V are stored, as training needs.
    pub(crate) fn has_psi_and_potential(&self) -> bool {
        self.fields.starts_with(&Field::WAVE)
    }

    /// Whether a stored snapshot has all of ψ, so that a run can go on from it.
    pub(crate) fn is_lossless(&self) -> bool {
        self.keep_snapshots
            && self.mantissa_bits.is_none()
            && Field::fix_wavefunction(|field| self.fields.contains(&field))
    }

    /// The largest relative error of a stored real number.
    pub(crate) fn rounding_error(&self) -> f64 {
        self.mantissa_bits.map_or(0.0, |bits| 0.5f64.powi(bits as i32 + 1))
    }
}
