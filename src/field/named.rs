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
use super::flow::phase_gradient;
use super::grid::Grid;
use super::real::Real;
use super::values::Values;

/// All the fields, in the order in which they are stored. A checksum covers that order, so new fields go last.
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
        derive: Some(|wave| with_precision!(wave.envelope.precision(), T => vec![density::<T>(wave)])),
        extra_reals: 1,
    },
    FieldSpec {
        name: "velocity",
        arrays: &[
            ArraySpec::new("velocity_x", ArrayKind::Vector { axis: 0 }, "km s-1", "peculiar velocity along x"),
            ArraySpec::new("velocity_y", ArrayKind::Vector { axis: 1 }, "km s-1", "peculiar velocity along y"),
            ArraySpec::new("velocity_z", ArrayKind::Vector { axis: 2 }, "km s-1", "peculiar velocity along z"),
        ],
        derive: Some(|wave| with_precision!(wave.envelope.precision(), T => velocity::<T>(wave).into())),
        extra_reals: 4,
    },
    FieldSpec {
        name: "envelope",
        arrays: &[ArraySpec::new("envelope", ArrayKind::Wavefunction, "1", "envelope E of psi = E exp(iS)")],
        derive: None,
        extra_reals: 0,
    },
    FieldSpec {
        name: "carrier_phase",
        arrays: &[ArraySpec::new("carrier_phase", ArrayKind::Phase, "rad", "unwrapped phase S of psi = E exp(iS)")],
        derive: None,
        extra_reals: 0,
    },
    FieldSpec {
        name: "particles",
        arrays: &[
            ArraySpec::new(
                "displacement_x",
                ArrayKind::Vector { axis: 0 },
                "Mpc/h",
                "displacement from the node along x",
            ),
            ArraySpec::new(
                "displacement_y",
                ArrayKind::Vector { axis: 1 },
                "Mpc/h",
                "displacement from the node along y",
            ),
            ArraySpec::new(
                "displacement_z",
                ArrayKind::Vector { axis: 2 },
                "Mpc/h",
                "displacement from the node along z",
            ),
            ArraySpec::new("particle_velocity_x", ArrayKind::Vector { axis: 0 }, "km s-1", "peculiar velocity along x"),
            ArraySpec::new("particle_velocity_y", ArrayKind::Vector { axis: 1 }, "km s-1", "peculiar velocity along y"),
            ArraySpec::new("particle_velocity_z", ArrayKind::Vector { axis: 2 }, "km s-1", "peculiar velocity along z"),
            ArraySpec::new("particle_mass", ArrayKind::Scalar, "1", "mass over that of a cell at the mean density"),
        ],
        derive: None,
        extra_reals: 7,
    },
    FieldSpec {
        name: "patch",
        arrays: &[
            ArraySpec::new("corner", ArrayKind::Frame { is_vector: true }, "Mpc/h", "position of psi's first node"),
            ArraySpec::new(
                "frame_velocity",
                ArrayKind::Frame { is_vector: true },
                "km s-1",
                "peculiar velocity of psi's frame",
            ),
            ArraySpec::new(
                "patch_side",
                ArrayKind::Frame { is_vector: false },
                "Mpc/h",
                "side of the cube that psi covers",
            ),
        ],
        derive: None,
        extra_reals: 0,
    },
    FieldSpec {
        name: "dispersion",
        arrays: &[ArraySpec::new(
            "dispersion",
            ArrayKind::Scalar,
            "km s-1",
            "peculiar velocity dispersion on one axis",
        )],
        derive: None,
        extra_reals: 0,
    },
    FieldSpec {
        name: "out_of_range",
        arrays: &[ArraySpec::new("out_of_range", ArrayKind::Scalar, "1", "1 where a model was not trained, else 0")],
        derive: None,
        extra_reals: 0,
    },
];

/// ρ = |E|².
fn density<T: Real>(wave: &Wave) -> Values {
    Values::of(wave.envelope.as_complex::<T>().par_iter().map(Complex::norm_sqr).collect())
}

/// v = (ħ/m)/a·∇ arg ψ.
fn velocity<T: Real>(wave: &Wave) -> [Values; 3] {
    // The modes of S are found in double precision, since the envelope makes up only for the rounding of its values.
    let phase =
        wave.carrier_phase.map(|phase| Fft3::new(wave.grid.side).forward_real(&phase.clone().into_vec::<f64>()));
    let unit = wave.hbar_over_m / wave.scale_factor;
    phase_gradient(wave.envelope.as_complex::<T>(), phase.as_ref(), wave.grid, unit).map(Values::of)
}

/// The wavefunction ψ = E·exp(iS) that a field is derived from, with the constants that deriving it needs.
pub(crate) struct Wave<'a> {
    /// E, which is ψ itself if there is no carrier phase.
    pub envelope: &'a Values,
    pub carrier_phase: Option<&'a Values>,
    pub grid: Grid,
    pub hbar_over_m: f64,
    /// The scale factor a, which is 1 in a box that does not expand.
    pub scale_factor: f64,
}

/// The description of one field: its name, its arrays, and how it is computed.
pub(crate) struct FieldSpec {
    /// The field's name in the `store.fields` setting.
    pub name: &'static str,
    /// One array, or the x, y and z components of a vector.
    pub arrays: &'static [ArraySpec],
    /// Computes the arrays from ψ. It is `None` for a field that the solver gives.
    pub derive: Option<fn(&Wave) -> Vec<Values>>,
    /// The memory that deriving and holding the field adds to a run, in real numbers for each cell.
    pub extra_reals: usize,
}

/// The name, kind and units of one stored array.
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
    /// A real array. A symmetry only moves its values between nodes.
    Scalar,
    /// A scalar in radians. It is never rounded, since ψ needs its absolute accuracy and not its relative one.
    Phase,
    /// A complex array. A symmetry moves its values, and also multiplies them by a global phase.
    Wavefunction,
    /// One real component of a vector. Swapping axes swaps the components, and a mirror along `axis` changes its sign.
    Vector { axis: usize },
    /// One number, or the three of a vector, for the whole snapshot. It places a zoom's patch, and is never rounded.
    Frame { is_vector: bool },
}

impl ArraySpec {
    const fn new(name: &'static str, kind: ArrayKind, units: &'static str, long_name: &'static str) -> Self {
        Self { name, kind, units, long_name }
    }

    pub(crate) fn is_complex(&self) -> bool {
        self.kind == ArrayKind::Wavefunction
    }

    pub(crate) fn reals_per_cell(&self) -> usize {
        usize::from(self.is_on_nodes()) + usize::from(self.is_complex())
    }

    pub(crate) fn is_on_nodes(&self) -> bool {
        !matches!(self.kind, ArrayKind::Frame { .. })
    }

    /// The array's shape in one snapshot, on a grid of this `side`.
    pub(crate) fn shape(&self, side: usize) -> Vec<u64> {
        match self.kind {
            ArrayKind::Frame { is_vector: true } => vec![3],
            ArrayKind::Frame { is_vector: false } => Vec::new(),
            _ => vec![side as u64; 3],
        }
    }

    /// Whether `store.mantissa_bits` applies to it.
    pub(crate) fn may_be_rounded(&self) -> bool {
        self.is_on_nodes() && self.kind != ArrayKind::Phase
    }
}

/// One of the named fields. Settings spell it by its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Field(usize);

impl Field {
    pub(crate) const PSI: Self = Self(0);
    pub(crate) const POTENTIAL: Self = Self(1);
    pub(crate) const DENSITY: Self = Self(2);
    pub(crate) const ENVELOPE: Self = Self(4);
    pub(crate) const CARRIER_PHASE: Self = Self(5);
    /// One particle for each node, which is where it started.
    pub(crate) const PARTICLES: Self = Self(6);
    /// With this field, ψ covers only a moving part of the box.
    pub(crate) const PATCH: Self = Self(7);
    pub(crate) const DISPERSION: Self = Self(8);
    pub(crate) const OUT_OF_RANGE: Self = Self(9);
    /// The fields that the wave solver gives, and that super-resolution and evolution take.
    pub(crate) const WAVE: [Self; 2] = [Self::PSI, Self::POTENTIAL];
    /// The fields that the particle-mesh solver gives, and that a model refines.
    pub(crate) const MOMENTS: [Self; 2] = [Self::DENSITY, Self::DISPERSION];
    /// The fields of a refined snapshot.
    pub(crate) const REFINED: [Self; 2] = [Self::DENSITY, Self::OUT_OF_RANGE];

    pub(crate) fn all() -> impl Iterator<Item = Self> {
        (0..FIELDS.len()).map(Self)
    }

    pub(crate) fn spec(self) -> &'static FieldSpec {
        &FIELDS[self.0]
    }

    /// Whether the field is among `given`, or can be derived from them.
    pub(crate) fn follows_from(self, given: &[Self]) -> bool {
        given.contains(&self)
            || (self.spec().derive.is_some() && Self::fix_wavefunction(|field| given.contains(&field)))
    }

    /// Whether the fields that are present fix ψ over the whole box, in either of its forms.
    pub(crate) fn fix_wavefunction(is_present: impl Fn(Self) -> bool) -> bool {
        (is_present(Self::PSI) && !is_present(Self::PATCH))
            || (is_present(Self::ENVELOPE) && is_present(Self::CARRIER_PHASE))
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
