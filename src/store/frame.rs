//! A snapshot as it is stored: the chosen fields, rounded if asked.

use bytemuck::{cast_slice, cast_slice_mut, cast_vec, zeroed_vec};
use rayon::prelude::*;

use super::{Field, Storage};
use crate::cosmology::Cosmology;
use crate::field::{Complex, Fft3, Grid, Precision, Real, Snapshot};

/// Real numbers in either precision. A complex array holds them in pairs.
#[derive(Clone, Debug, PartialEq)]
pub enum Values {
    F32(Vec<f32>),
    F64(Vec<f64>),
}

impl Values {
    pub fn of<T: Real>(values: Vec<T>) -> Self {
        match T::PRECISION {
            Precision::F32 => Self::F32(cast_vec(values)),
            Precision::F64 => Self::F64(cast_vec(values)),
        }
    }

    pub fn of_complex<T: Real>(values: Vec<Complex<T>>) -> Self {
        Self::of::<T>(cast_vec(values))
    }

    pub(super) fn zeros(precision: Precision, len: usize) -> Self {
        match precision {
            Precision::F32 => Self::F32(zeroed_vec(len)),
            Precision::F64 => Self::F64(zeroed_vec(len)),
        }
    }

    pub fn from_bytes(precision: Precision, bytes: &[u8]) -> Self {
        let mut values = Self::zeros(precision, bytes.len() / precision.bytes());
        values.bytes_mut().copy_from_slice(bytes);
        values
    }

    /// Copies only where the precision changes.
    pub fn into_vec<T: Real>(self) -> Vec<T> {
        match (self, T::PRECISION) {
            (Self::F32(values), Precision::F32) => cast_vec(values),
            (Self::F64(values), Precision::F64) => cast_vec(values),
            (Self::F32(values), _) => values.into_iter().map(|x| T::of(x.into())).collect(),
            (Self::F64(values), _) => values.iter().map(|&x| T::of(x)).collect(),
        }
    }

    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::F32(values) => cast_slice(values),
            Self::F64(values) => cast_slice(values),
        }
    }

    pub(super) fn bytes_mut(&mut self) -> &mut [u8] {
        match self {
            Self::F32(values) => cast_slice_mut(values),
            Self::F64(values) => cast_slice_mut(values),
        }
    }

    /// Rounds to the nearest value with `bits` of mantissa, and ties to even.
    fn round(&mut self, bits: u32) {
        let round =
            |word: u64, dropped: u32| (word + (1 << (dropped - 1)) - 1 + (word >> dropped & 1)) >> dropped << dropped;
        match self {
            Self::F32(values) => values
                .par_iter_mut()
                .for_each(|x| *x = f32::from_bits(round(x.to_bits().into(), Precision::F32.mantissa() - bits) as u32)),
            Self::F64(values) => values
                .par_iter_mut()
                .for_each(|x| *x = f64::from_bits(round(x.to_bits(), Precision::F64.mantissa() - bits))),
        }
    }
}

/// One array for each of [`Storage::variables`].
#[derive(Clone, Debug, PartialEq)]
pub struct Frame(pub Vec<Values>);

impl Frame {
    pub fn new<T: Real>(snapshot: Snapshot<T>, storage: &Storage, cosmology: &Cosmology) -> Self {
        let wanted = |field| storage.fields.contains(&field);
        let density = wanted(Field::Density).then(|| snapshot.psi.par_iter().map(Complex::norm_sqr).collect());
        let velocity = wanted(Field::Velocity).then(|| velocity(&snapshot, cosmology));
        let psi = wanted(Field::Psi).then(|| cast_vec(snapshot.psi));
        let potential = wanted(Field::Potential).then_some(snapshot.potential);
        let arrays = psi.into_iter().chain(potential).chain(density).chain(velocity.into_iter().flatten());
        let mut arrays: Vec<_> = arrays.map(Values::of::<T>).collect();
        if let Some(bits) = storage.mantissa_bits {
            arrays.iter_mut().for_each(|values| values.round(bits));
        }
        Self(arrays)
    }

    /// For a frame whose storage [has the wavefunction](Storage::has_wavefunction).
    pub fn into_snapshot<T: Real>(self, grid: Grid, a: f64) -> Snapshot<T> {
        let mut arrays = self.0.into_iter().map(Values::into_vec::<T>);
        let mut next = || arrays.next().expect("psi and potential are stored");
        Snapshot { grid, a, psi: cast_vec(next()), potential: next() }
    }
}

/// v = (λ/a)·Im(ψ*∇ψ)/|ψ|², and zero where ψ vanishes.
fn velocity<T: Real>(snapshot: &Snapshot<T>, cosmology: &Cosmology) -> [Vec<T>; 3] {
    let mut fft = Fft3::new(snapshot.grid.n);
    let scale = T::of(cosmology.lambda() / snapshot.a);
    let flow = |(psi, slope): (&Complex<T>, Complex<T>)| match psi.norm_sqr() {
        density if density > T::zero() => scale * (psi.conj() * slope).im / density,
        zero => zero,
    };
    [0, 1, 2].map(|axis| {
        let slope = fft.forward(&snapshot.psi).derivative(snapshot.grid, axis);
        snapshot.psi.par_iter().zip(fft.inverse(slope)).map(flow).collect()
    })
}
