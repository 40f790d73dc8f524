//! The numbers of one array, in a precision that is known only at run time.

use bytemuck::{cast_slice, cast_slice_mut, cast_vec, zeroed_vec};
use rayon::prelude::*;

use super::Complex;
use super::real::{Precision, Real};

/// The numbers of an array, indexed `[x, y, z]`. A complex array holds each real part and then its imaginary part.
#[derive(Clone, Debug, PartialEq)]
pub enum Values {
    /// Single precision.
    F32(Vec<f32>),
    /// Double precision.
    F64(Vec<f64>),
}

impl Values {
    pub(crate) fn of<T: Real>(values: Vec<T>) -> Self {
        match T::PRECISION {
            Precision::F32 => Self::F32(cast_vec(values)),
            Precision::F64 => Self::F64(cast_vec(values)),
        }
    }

    pub(crate) fn of_complex<T: Real>(values: Vec<Complex<T>>) -> Self {
        Self::of::<T>(cast_vec(values))
    }

    pub(crate) fn zeros(precision: Precision, len: usize) -> Self {
        match precision {
            Precision::F32 => Self::F32(zeroed_vec(len)),
            Precision::F64 => Self::F64(zeroed_vec(len)),
        }
    }

    pub(crate) fn from_bytes(precision: Precision, bytes: &[u8]) -> Self {
        let mut values = Self::zeros(precision, bytes.len() / precision.bytes());
        values.bytes_mut().copy_from_slice(bytes);
        values
    }

    pub(crate) fn precision(&self) -> Precision {
        match self {
            Self::F32(_) => Precision::F32,
            Self::F64(_) => Precision::F64,
        }
    }

    /// Borrows the numbers. Panics unless they are stored as `T`.
    pub(crate) fn as_slice<T: Real>(&self) -> &[T] {
        assert_eq!(self.precision(), T::PRECISION);
        match self {
            Self::F32(values) => cast_slice(values),
            Self::F64(values) => cast_slice(values),
        }
    }

    /// Borrows the numbers as complex pairs. Panics unless they are stored as `T`.
    pub(crate) fn as_complex<T: Real>(&self) -> &[Complex<T>] {
        cast_slice(self.as_slice::<T>())
    }

    /// Converts the numbers to `T` as [`Self::into_vec`] does, and pairs them into complex numbers.
    pub(crate) fn into_complex<T: Real>(self) -> Vec<Complex<T>> {
        cast_vec(self.into_vec::<T>())
    }

    /// Converts the numbers to `T`. They are copied only if the precision changes.
    pub(crate) fn into_vec<T: Real>(self) -> Vec<T> {
        match (self, T::PRECISION) {
            (Self::F32(values), Precision::F32) => cast_vec(values),
            (Self::F64(values), Precision::F64) => cast_vec(values),
            (Self::F32(values), _) => values.into_iter().map(|x| T::of(x.into())).collect(),
            (Self::F64(values), _) => values.iter().map(|&x| T::of(x)).collect(),
        }
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        match self {
            Self::F32(values) => cast_slice(values),
            Self::F64(values) => cast_slice(values),
        }
    }

    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        match self {
            Self::F32(values) => cast_slice_mut(values),
            Self::F64(values) => cast_slice_mut(values),
        }
    }

    /// Rounds each number to the nearest one with `bits` of mantissa. Ties go to the even one.
    pub(crate) fn round(&mut self, bits: u32) {
        let round =
            |word: u64, dropped: u32| (word + (1 << (dropped - 1)) - 1 + (word >> dropped & 1)) >> dropped << dropped;
        match self {
            Self::F32(values) => values.par_iter_mut().for_each(|x| {
                *x = f32::from_bits(round(x.to_bits().into(), Precision::F32.mantissa_bits() - bits) as u32)
            }),
            Self::F64(values) => values
                .par_iter_mut()
                .for_each(|x| *x = f64::from_bits(round(x.to_bits(), Precision::F64.mantissa_bits() - bits))),
        }
    }
}
