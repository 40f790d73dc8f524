//! Fields on disk: a Zarr v3 group for each run, and NumPy files for exchange.

mod frame;
mod group;
pub mod numpy;
mod shard;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result, check_range};
use crate::field::Precision;
pub use frame::{Frame, Values};
pub use group::Group;

/// What is kept of each run.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Storage {
    /// The fields of each snapshot, as in `fields = ["psi", "potential", "density", "velocity"]`.
    pub fields: Vec<Field>,
    /// Rounds stored values to this many bits of mantissa and compresses them, as in
    /// `mantissa_bits = 12`. Left out, nothing is lost.
    pub mantissa_bits: Option<u32>,
    /// With `keep_snapshots = false`, only the catalog and the model are written.
    pub keep_snapshots: bool,
    /// Wall time between restart points of the solver and the trainer, as in `restart_seconds = 60`.
    pub restart_seconds: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Field {
    Psi,
    Potential,
    Density,
    Velocity,
}

/// One array of a run's group.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Variable {
    pub name: &'static str,
    pub units: &'static str,
    pub meaning: &'static str,
    pub is_complex: bool,
}

impl Field {
    pub fn variables(self) -> &'static [Variable] {
        const fn real(name: &'static str, units: &'static str, meaning: &'static str) -> Variable {
            Variable { name, units, meaning, is_complex: false }
        }
        match self {
            Self::Psi => {
                const { &[Variable { is_complex: true, ..real("psi", "1", "wavefunction, with mean |psi|^2 = 1") }] }
            }
            Self::Potential => const { &[real("potential", "km2 s-2", "comoving gravitational potential")] },
            Self::Density => const { &[real("density", "1", "density over its mean")] },
            Self::Velocity => {
                const {
                    &[
                        real("velocity_x", "km s-1", "peculiar velocity along x"),
                        real("velocity_y", "km s-1", "peculiar velocity along y"),
                        real("velocity_z", "km s-1", "peculiar velocity along z"),
                    ]
                }
            }
        }
    }
}

impl Default for Storage {
    fn default() -> Self {
        Self {
            fields: vec![Field::Psi, Field::Potential],
            mantissa_bits: None,
            keep_snapshots: true,
            restart_seconds: 60.0,
        }
    }
}

impl Storage {
    /// Also puts the fields in order.
    pub fn validate(&mut self, precision: Precision) -> Result<()> {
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
            check_range("store.mantissa_bits", bits, 1..=precision.mantissa() - 1, "leave it out to keep every bit")?;
        }
        check_range("store.restart_seconds", self.restart_seconds, 0.0..=1e9, "give seconds, such as 60")
    }

    pub fn variables(&self) -> impl Iterator<Item = Variable> {
        self.fields.iter().flat_map(|field| field.variables()).copied()
    }

    /// Real numbers for each cell of a snapshot.
    pub fn reals_per_cell(&self) -> usize {
        self.variables().map(|variable| 1 + usize::from(variable.is_complex)).sum()
    }

    /// Whether ψ and V are both there, as training needs.
    pub fn has_wavefunction(&self) -> bool {
        self.fields.starts_with(&[Field::Psi, Field::Potential])
    }

    /// The largest relative error of a stored real number.
    pub fn rounding_error(&self) -> f64 {
        self.mantissa_bits.map_or(0.0, |bits| 0.5f64.powi(bits as i32 + 1))
    }
}
