//! Every field that a snapshot can hold, stated once.
//!
//! To add a stored field, add an entry to [`FIELDS`]. The `store.fields` setting, the Zarr groups, `export`,
//! augmentation and the estimates of memory and disk all follow from it.

use std::borrow::Cow;

use rayon::prelude::*;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::Complex;
use super::fft::Fft3;
use super::grid::Grid;
use super::real::Real;
use super::values::Values;

/// In the order in which they are stored. A checksum covers that order, so new fields go last.
const FIELDS: &[FieldSpec] = &[
    FieldSpec {
        name: "psi",
        arrays: &[ArraySpec::new("psi", ArrayKind::Wavefunction, "1", "wavefunction, with mean |psi|^2 = 1")],
        derive: None,
        extra_reals: 0,
    },
    FieldSpec {
        name: "potential",
        arrays: &[ArraySpec::new("potential", ArrayKind::Scalar, "km2 s-2", "comoving gravitational potential")],
        derive: None,
        extra_reals: 0,
    },
    FieldSpec {
        name: "density",
        arrays: &[ArraySpec::new("density", ArrayKind::Scalar, "1", "density over its mean")],
        derive: Some(|wave| with_precision!(wave.psi.precision(), T => vec![density::<T>(wave)])),
        extra_reals: 1,
    },
    FieldSpec {
        name: "velocity",
        arrays: &[
            ArraySpec::new("velocity_x", ArrayKind::Vector { axis: 0 }, "km s-1", "peculiar velocity along x"),
            ArraySpec::new("velocity_y", ArrayKind::Vector { axis: 1 }, "km s-1", "peculiar velocity along y"),
            ArraySpec::new("velocity_z", ArrayKind::Vector { axis: 2 }, "km s-1", "peculiar velocity along z"),
        ],
        derive: Some(|wave| with_precision!(wave.psi.precision(), T => velocity::<T>(wave).into())),
        extra_reals: 4,
    },
];

/// ρ = |ψ|².
fn density<T: Real>(wave: &Wave) -> Values {
    Values::of(wave.psi.as_complex::<T>().par_iter().map(Complex::norm_sqr).collect())
}

/// v = (ħ/m)/a·Im(ψ*∇ψ)/|ψ|², and zero where ψ vanishes.
fn velocity<T: Real>(wave: &Wave) -> [Values; 3] {
    let psi = wave.psi.as_complex::<T>();
    let mut fft = Fft3::new(wave.grid.side);
    let unit = T::of(wave.hbar_over_m / wave.scale_factor);
    let at_node = |(psi, slope): (&Complex<T>, Complex<T>)| match psi.norm_sqr() {
        density if density > T::zero() => unit * (psi.conj() * slope).im / density,
        zero => zero,
    };
    [0, 1, 2].map(|axis| {
        let slope = fft.forward(psi).derivative(wave.grid, axis);
        Values::of(psi.par_iter().zip(fft.inverse(slope)).map(at_node).collect())
    })
}

/// What a field is derived from.
pub(crate) struct Wave<'a> {
    pub psi: &'a Values,
    pub grid: Grid,
    pub hbar_over_m: f64,
    /// It is 1 in a box that does not expand.
    pub scale_factor: f64,
}

pub(crate) struct FieldSpec {
    /// Its name in `store.fields`.
    pub name: &'static str,
    /// One array, or the x, y and z components of a vector.
    pub arrays: &'static [ArraySpec],
    /// Computes the arrays from ψ, where the solver does not give them.
    pub derive: Option<fn(&Wave) -> Vec<Values>>,
    /// The memory that deriving and holding it adds to a run, in real numbers for each cell.
    pub extra_reals: usize,
}

#[derive(Debug, PartialEq)]
pub(crate) struct ArraySpec {
    pub name: &'static str,
    pub kind: ArrayKind,
    pub units: &'static str,
    pub long_name: &'static str,
}

/// An array's number type, and how it behaves under a symmetry of the equations.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum ArrayKind {
    /// Real, and only moved.
    Scalar,
    /// Complex, and also multiplied by a global phase.
    Wavefunction,
    /// Real. It is exchanged with the other components as the axes are, and a mirror changes its sign.
    Vector { axis: usize },
}

impl ArraySpec {
    const fn new(name: &'static str, kind: ArrayKind, units: &'static str, long_name: &'static str) -> Self {
        Self { name, kind, units, long_name }
    }

    pub(crate) fn is_complex(&self) -> bool {
        self.kind == ArrayKind::Wavefunction
    }

    pub(crate) fn reals_per_cell(&self) -> usize {
        1 + usize::from(self.is_complex())
    }
}

/// One of the named fields. Settings spell it by its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Field(usize);

impl Field {
    pub(crate) const PSI: Self = Self(0);
    pub(crate) const POTENTIAL: Self = Self(1);
    pub(crate) const DENSITY: Self = Self(2);
    /// What the wave solver gives, and what the networks take.
    pub(crate) const WAVE: [Self; 2] = [Self::PSI, Self::POTENTIAL];

    #[cfg(test)]
    pub(crate) fn all() -> impl Iterator<Item = Self> {
        (0..FIELDS.len()).map(Self)
    }

    pub(crate) fn spec(self) -> &'static FieldSpec {
        &FIELDS[self.0]
    }

    fn names() -> Vec<&'static str> {
        FIELDS.iter().map(|field| field.name).collect()
    }
}

impl Serialize for Field {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.spec().name)
    }
}

impl<'de> Deserialize<'de> for Field {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        static NAMES: std::sync::LazyLock<Vec<&str>> = std::sync::LazyLock::new(Field::names);
        let name = String::deserialize(deserializer)?;
        let found = NAMES.iter().position(|known| *known == name);
        found.map(Self).ok_or_else(|| serde::de::Error::unknown_variant(&name, &NAMES))
    }
}

impl JsonSchema for Field {
    fn schema_name() -> Cow<'static, str> {
        "Field".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({ "type": "string", "enum": Self::names() })
    }
}
