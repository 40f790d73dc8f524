//! The two floating-point precisions, behind one trait.

use fearless_simd::{Simd, SimdFloat, f32x4, f64x4};
use num_complex::Complex;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Evaluates `$body` with `$T` as the number type of a [`Precision`] that is known only at run time.
macro_rules! with_precision {
    ($precision:expr, $T:ident => $body:expr) => {
        match $precision {
            $crate::field::Precision::F32 => {
                type $T = f32;
                $body
            }
            $crate::field::Precision::F64 => {
                type $T = f64;
                $body
            }
        }
    };
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Precision {
    #[default]
    F32,
    F64,
}

impl Precision {
    /// The size of one real number, in bytes.
    pub(crate) fn bytes(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::F64 => 8,
        }
    }

    /// The number of mantissa bits that are stored.
    pub(crate) fn mantissa_bits(self) -> u32 {
        match self {
            Self::F32 => f32::MANTISSA_DIGITS - 1,
            Self::F64 => f64::MANTISSA_DIGITS - 1,
        }
    }
}

/// `f32` or `f64`.
pub(crate) trait Real:
    rustfft::FftNum + num_traits::NumAssign + fearless_simd::SimdFloatElement + bytemuck::Pod
{
    /// A vector of four numbers.
    type Four<S: Simd>: SimdFloat<S, Element = Self>;
    const PRECISION: Precision;
    const EPSILON: f64;
    /// Numbers below this lose digits.
    const MIN_POSITIVE: f64;
    /// Rounds an `f64` to this type.
    fn of(value: f64) -> Self;
    /// Converts to `f64`, exactly.
    fn wide(self) -> f64;
}

impl Real for f32 {
    type Four<S: Simd> = f32x4<S>;
    const PRECISION: Precision = Precision::F32;
    const EPSILON: f64 = f32::EPSILON as f64;
    const MIN_POSITIVE: f64 = f32::MIN_POSITIVE as f64;
    fn of(value: f64) -> Self {
        value as f32
    }
    fn wide(self) -> f64 {
        self.into()
    }
}

impl Real for f64 {
    type Four<S: Simd> = f64x4<S>;
    const PRECISION: Precision = Precision::F64;
    const EPSILON: f64 = f64::EPSILON;
    const MIN_POSITIVE: f64 = f64::MIN_POSITIVE;
    fn of(value: f64) -> Self {
        value
    }
    fn wide(self) -> f64 {
        self
    }
}

/// Rounds a complex number to the precision `T`.
pub(crate) fn complex<T: Real>(z: Complex<f64>) -> Complex<T> {
    Complex::new(T::of(z.re), T::of(z.im))
}

/// Converts a complex number to double precision.
pub(crate) fn widen<T: Real>(z: Complex<T>) -> Complex<f64> {
    Complex::new(z.re.wide(), z.im.wide())
}
