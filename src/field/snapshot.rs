//! A snapshot: one time, and a set of named arrays on one grid.

use std::borrow::Cow;

use itertools::Itertools;
use rayon::prelude::*;

use super::Complex;
use super::grid::Grid;
use super::named::{ArraySpec, Field, Wave};
use super::real::{Precision, Real};
use super::values::Values;

/// One named array of a snapshot.
#[derive(Clone, Debug, PartialEq)]
pub struct Array {
    pub(crate) spec: &'static ArraySpec,
    pub(crate) values: Values,
}

impl Array {
    /// The array's name in a Zarr group or an `.npz` file, such as `psi` or `velocity_x`.
    pub fn name(&self) -> &'static str {
        self.spec.name
    }

    /// The array's units, such as `km s-1`. A dimensionless array has `1`.
    pub fn units(&self) -> &'static str {
        self.spec.units
    }

    /// Whether [`Self::values`] holds pairs of a real and an imaginary part.
    pub fn is_complex(&self) -> bool {
        self.spec.is_complex()
    }

    /// The array's numbers.
    pub fn values(&self) -> &Values {
        &self.values
    }
}

/// The state of a run at one time. All of its arrays have the same precision.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Snapshot {
    pub grid: Grid,
    /// The time on the clock's axis. In an expanding box it is the scale factor.
    pub time: f64,
    pub arrays: Vec<Array>,
}

impl Snapshot {
    /// A snapshot of `fields`, from the numbers of each of their arrays in turn.
    pub(crate) fn new(grid: Grid, time: f64, fields: &[Field], values: impl IntoIterator<Item = Values>) -> Self {
        let specs = fields.iter().flat_map(|field| field.spec().arrays);
        Self { grid, time, arrays: specs.zip_eq(values).map(|(spec, values)| Array { spec, values }).collect() }
    }

    /// A snapshot of ψ, with ⟨|ψ|²⟩ = 1, and of V in (km/s)², with mean zero.
    pub(crate) fn wave<T: Real>(grid: Grid, time: f64, psi: Vec<Complex<T>>, potential: Vec<T>) -> Self {
        Self::new(grid, time, &Field::WAVE, [Values::of_complex(psi), Values::of(potential)])
    }

    /// A snapshot of the density alone.
    pub(crate) fn of_density(grid: Grid, time: f64, density: Vec<f32>) -> Self {
        Self::new(grid, time, &[Field::DENSITY], [Values::F32(density)])
    }

    pub(crate) fn bytes(&self) -> usize {
        self.arrays.iter().map(|array| array.values.bytes().len()).sum()
    }

    pub(crate) fn precision(&self) -> Precision {
        self.arrays[0].values.precision()
    }

    pub(crate) fn array(&self, name: &str) -> Option<&Array> {
        self.arrays.iter().find(|array| array.spec.name == name)
    }

    pub(crate) fn has(&self, field: Field) -> bool {
        self.array(field.spec().arrays[0].name).is_some()
    }

    /// Whether the snapshot has ψ over the whole box, or the envelope and the carrier phase that make it.
    pub(crate) fn has_wavefunction(&self) -> bool {
        Field::fix_wavefunction(|field| self.has(field))
    }

    /// The complex array whose squared modulus is the density: ψ, or else its envelope. Panics if there is neither.
    pub(crate) fn envelope(&self) -> &Values {
        self.values(if self.has(Field::PSI) { Field::PSI } else { Field::ENVELOPE })
    }

    /// The numbers of a field that has one array. Panics if the snapshot lacks the field.
    pub(crate) fn values(&self, field: Field) -> &Values {
        &self.array(field.spec().arrays[0].name).expect("the field was checked for").values
    }

    /// The corner and the grid of the patch that ψ covers, if that is not the whole box.
    pub(crate) fn patch(&self) -> Option<([f64; 3], Grid)> {
        let numbers = |name| Some(self.array(name).filter(|_| self.has(Field::PSI))?.values.clone().into_vec::<f64>());
        Some((numbers("corner")?.try_into().ok()?, Grid::new(self.grid.side, numbers("patch_side")?[0])))
    }

    /// The density on the nodes of the patch if there is one, and otherwise on those of the box. It is `None` if it
    /// does not follow from the snapshot's fields.
    pub(crate) fn finest_density(&self) -> Option<Cow<'_, [f32]>> {
        if self.has(Field::PSI) || self.has(Field::ENVELOPE) {
            return Some(
                with_precision!(self.precision(), T => squared_moduli(self.envelope().as_complex::<T>())).into(),
            );
        }
        self.has(Field::DENSITY).then(|| match self.values(Field::DENSITY) {
            Values::F32(density) => density.into(),
            wide => wide.clone().into_vec().into(),
        })
    }

    /// Keeps only the density, in single precision. Panics unless that follows from the snapshot's fields.
    pub(crate) fn into_density(self) -> Self {
        if self.has(Field::DENSITY) {
            return self.keep(&[Field::DENSITY]).into_f32();
        }
        Self::of_density(self.grid, self.time, self.finest_density().expect("the fields were checked for").into())
    }

    /// Borrows ψ. Panics unless the snapshot has it in single precision.
    pub(crate) fn psi(&self) -> &[Complex<f32>] {
        self.values(Field::PSI).as_complex()
    }

    /// Borrows V. Panics unless the snapshot has it in single precision.
    pub(crate) fn potential(&self) -> &[f32] {
        self.real(Field::POTENTIAL)
    }

    /// Borrows a real field. Panics unless the snapshot has it in single precision.
    pub(crate) fn real(&self, field: Field) -> &[f32] {
        self.values(field).as_slice()
    }

    /// Returns the numbers of a field that has one array, and drops the other arrays.
    pub(crate) fn into_values(self, field: Field) -> Option<Values> {
        self.arrays.into_iter().find(|array| array.spec.name == field.spec().arrays[0].name).map(|array| array.values)
    }

    /// Keeps only `fields`, in that order. Any that the snapshot lacks are derived from ψ.
    pub(crate) fn select(mut self, fields: &[Field], hbar_over_m: f64, scale_factor: f64) -> Self {
        for &field in fields {
            if let Some(derive) = field.spec().derive.filter(|_| !self.has(field)) {
                let carrier_phase = self.has(Field::CARRIER_PHASE).then(|| self.values(Field::CARRIER_PHASE));
                let wave =
                    Wave { envelope: self.envelope(), carrier_phase, grid: self.grid, hbar_over_m, scale_factor };
                let derived = field.spec().arrays.iter().zip(derive(&wave));
                self.arrays.extend(derived.map(|(spec, values)| Array { spec, values }));
            }
        }
        self.keep(fields)
    }

    /// Keeps only `fields`, in that order.
    pub(crate) fn keep(mut self, fields: &[Field]) -> Self {
        let wanted = || fields.iter().flat_map(|field| field.spec().arrays);
        let rank = |array: &Array| wanted().position(|spec| spec.name == array.spec.name);
        self.arrays.retain(|array| rank(array).is_some());
        self.arrays.sort_by_key(rank);
        self
    }

    /// Converts every array to single precision. An array that is in single precision already is not copied.
    pub(crate) fn into_f32(self) -> Self {
        let convert = |Array { spec, values }| Array { spec, values: Values::F32(values.into_vec()) };
        Self { arrays: self.arrays.into_iter().map(convert).collect(), ..self }
    }
}

/// |ψ|², in single precision.
pub(crate) fn squared_moduli<T: Real>(psi: &[Complex<T>]) -> Vec<f32> {
    psi.par_iter().with_min_len(1 << 14).map(|z| z.norm_sqr().wide() as f32).collect()
}
