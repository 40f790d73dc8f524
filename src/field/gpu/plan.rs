//! How a pass transforms its lines: the radices, the order of the modes, and the steps that the kernel is compiled
//! from.
//!
//! The forward transform is decimation in frequency, in place, with one level for each radix. The inverse runs the same
//! levels backwards. Nothing sorts the modes in between, so a field in Fourier space is in the order of
//! [`LineFft::wavenumbers`].

use std::f64::consts::TAU;

use itertools::{Itertools, iproduct};

use crate::field::{ColumnTransform, Complex, is_edge, signed_wavenumber};

pub(crate) const X: usize = 0;
pub(crate) const Y: usize = 1;
pub(crate) const Z: usize = 2;

/// The transform of a line of this even length, which has no prime factor above 7.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct LineFft {
    pub side: usize,
}

impl LineFft {
    /// The radix of each level. The last is even, which puts the modes from 0 to Nyquist first.
    pub(super) fn radices(self) -> Vec<usize> {
        let largest = |len: usize, step| (2..=8).rev().step_by(step).find(|&radix| len.is_multiple_of(radix));
        let last = largest(self.side, 2).expect("the side is even");
        let mut quotient = self.side / last;
        let earlier = std::iter::from_fn(|| largest(quotient, 1).inspect(|radix| quotient /= radix));
        earlier.chain([last]).collect()
    }

    pub(super) fn last_radix(self) -> usize {
        *self.radices().last().expect("there is a level")
    }

    /// The distance between the values that a butterfly of this `level` combines.
    pub(super) fn spacing(self, level: usize) -> usize {
        self.radices()[level + 1..].iter().product()
    }

    /// The signed wavenumber at each index of a transformed line.
    pub(super) fn wavenumbers(self) -> Vec<i64> {
        let radices = self.radices();
        let last_radix = self.last_radix();
        let butterflies = self.side / last_radix;
        let wavenumber = |index: usize| {
            // A butterfly of the last level leaves its modes `butterflies` apart. The wavenumber is the position in
            // shared memory, with its digits reversed.
            let mut position = index % butterflies * last_radix + index / butterflies;
            let mut k = 0;
            for radix in radices.iter().rev() {
                k = k * radix + position % radix;
                position /= radix;
            }
            signed_wavenumber(k, self.side)
        };
        (0..self.side).map(wavenumber).collect()
    }

    /// The table that every pass reads. It begins with k² and the edge's mask at each index, as the two parts of a
    /// number. Then come each level's twiddles.
    pub(super) fn constants(self) -> Vec<Complex<f64>> {
        let modes = self.wavenumbers().into_iter().map(|k| Complex::new((k * k) as f64, is_edge(k, self.side).into()));
        let twiddles = self.radices().into_iter().enumerate().flat_map(|(level, radix)| {
            let spacing = self.spacing(level);
            iproduct!(0..radix, 0..spacing)
                .map(move |(output, offset)| Complex::cis(-TAU * (output * offset) as f64 / (radix * spacing) as f64))
        });
        modes.chain(twiddles).collect()
    }

    /// Where the twiddles of this `level` begin in [`Self::constants`].
    pub(super) fn first_twiddle(self, level: usize) -> usize {
        self.side + (0..level).map(|level| self.radices()[level] * self.spacing(level)).sum::<usize>()
    }

    /// The length of a line in shared memory. A gap after each of the last level's butterflies keeps neighbouring
    /// threads on different banks.
    pub(super) fn shared_len(self) -> usize {
        self.side + self.side / self.last_radix()
    }

    /// The length of a row along z, for the modes of a real field. It holds those from 0 to Nyquist, and then padding
    /// that aligns the rows.
    pub(super) fn real_row_len(self) -> usize {
        (self.side / 2 + 1).next_multiple_of(8).min(self.side)
    }
}

/// What a thread does to the values of one butterfly, which it holds in registers. "Other" is a second field.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Step {
    Load,
    LoadOther,
    /// Loads the modes of the other field, whose side is the number given.
    LoadResized(usize),
    /// Loads |other|² − 1.
    LoadContrast,
    /// Loads the modes of the other field, which is real, so that the real part of their inverse transform is that
    /// field.
    LoadPotential,
    ReadShared,
    Forward,
    Inverse,
    /// Rotates the phase of the field by the real parts of the values, and leaves the result in both.
    Kick,
    /// Multiplies each mode by a gain that depends on its wavenumber along the line.
    MultiplyAlong,
    /// Multiplies each mode by a scale, and by −k² to this power.
    MultiplyRadially(i32),
    WriteShared,
    Store,
    AddToField,
}

/// The compile-time parameters of the kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Pass {
    pub fft: LineFft,
    /// The length of the field's rows along z.
    pub row_len: usize,
    pub axis: usize,
    /// The number of lines in each block of threads.
    pub lines: usize,
    /// A step that loads, or [`Step::Kick`].
    pub load: Step,
    pub transform: Option<ColumnTransform>,
    pub multiply: Option<Step>,
    /// The number of terms in the Taylor series of the sine and cosine.
    pub taylor_terms: usize,
}

impl Pass {
    /// The pass as stages, each with its level and its steps. A block's threads exchange their values through shared
    /// memory between two stages.
    pub(super) fn stages(self) -> Vec<(usize, Vec<Step>)> {
        use ColumnTransform::{Forward, Increment, Inverse};
        let last = self.fft.radices().len() - 1;
        let forward = (0..=last).map(|level| (level, Step::Forward));
        let inverse = (0..=last).rev().map(|level| (level, Step::Inverse));
        let mut steps = Vec::new();
        if self.load == Step::Kick {
            steps.push((last, Step::LoadPotential));
            steps.extend(inverse.clone());
        }
        steps.push((if self.transform == Some(Inverse) { last } else { 0 }, self.load));
        if let Some(transform) = self.transform {
            steps.extend(forward.filter(|_| transform != Inverse));
            steps.extend(self.multiply.map(|step| (last, step)));
            steps.extend(inverse.filter(|_| transform != Forward));
        }
        let store = if self.transform == Some(Increment) { Step::AddToField } else { Step::Store };
        steps.push((if self.transform == Some(Forward) { last } else { 0 }, store));

        let stages = steps.chunk_by(|a, b| a.0 == b.0).with_position().map(|(position, stage)| {
            let read = (!position.is_first()).then_some(Step::ReadShared);
            let write = (!position.is_last()).then_some(Step::WriteShared);
            (stage[0].0, read.into_iter().chain(stage.iter().map(|&(_, step)| step)).chain(write).collect())
        });
        stages.collect()
    }

    pub(super) fn has_totals(self) -> bool {
        self.multiply.is_some() || matches!(self.load, Step::Kick | Step::LoadContrast)
    }
}
