//! Downsamples a snapshot from a fine grid to a coarse one.

use std::f64::consts::TAU;
use std::ops::{AddAssign, Mul};

use rayon::prelude::*;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::field::{Array, Complex, Nyquist, Snapshot, Values, resample, resample_real};

/// How a fine snapshot becomes a coarse one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum DownsampleMethod {
    /// Every n-th node.
    #[default]
    Sample,
    /// The mean of each block of n³ nodes.
    Mean,
    /// The Fourier modes below the coarse grid's Nyquist wavenumber.
    Spectral,
}

/// A downsampling method, with the sides of the fine and the coarse grid.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Downsampling {
    pub method: DownsampleMethod,
    pub fine: usize,
    pub coarse: usize,
}

impl Downsampling {
    pub(crate) fn factor(self) -> usize {
        self.fine / self.coarse
    }

    /// The number of fine nodes, along one axis, that are averaged into one coarse value.
    fn block_side(self) -> usize {
        if self.method == DownsampleMethod::Mean { self.factor() } else { 1 }
    }

    /// The distance, in fine cells, from a coarse node to the centre of the block that is averaged into it.
    pub(crate) fn offset(self) -> f64 {
        (self.block_side() - 1) as f64 / 2.0
    }

    /// The phase factor by which [`Self::offset`] multiplies the integer wavenumber `k` along one axis.
    pub(crate) fn shift(self, k: i64) -> Complex<f64> {
        Complex::cis(TAU * k as f64 * self.offset() / self.fine as f64)
    }

    /// The window function of the averaging at the integer wavenumber `k` along one axis. It includes [`Self::shift`].
    pub(crate) fn window(self, k: i64) -> Complex<f64> {
        let term = |node: usize| Complex::cis(TAU * k as f64 * node as f64 / self.fine as f64);
        (0..self.block_side()).map(term).sum::<Complex<f64>>() / self.block_side() as f64
    }

    /// Downsamples each array of a snapshot in single precision.
    pub(crate) fn apply(self, fine: &Snapshot) -> Snapshot {
        let downsample = |Array { spec, values }: &Array| {
            let values = match self.method {
                _ if spec.is_complex() => Values::of_complex(self.apply_to(values.as_complex())),
                DownsampleMethod::Spectral => Values::F32(resample_real(values.as_slice(), self.fine, self.coarse)),
                DownsampleMethod::Sample | DownsampleMethod::Mean => Values::F32(self.block_means(values.as_slice())),
            };
            Array { spec, values }
        };
        Snapshot {
            grid: fine.grid.with_side(self.coarse),
            time: fine.time,
            arrays: fine.arrays.iter().map(downsample).collect(),
        }
    }

    /// Downsamples one complex field.
    pub(crate) fn apply_to(self, psi: &[Complex<f32>]) -> Vec<Complex<f32>> {
        match self.method {
            DownsampleMethod::Spectral => resample(psi, self.fine, self.coarse, Nyquist::Drop),
            DownsampleMethod::Sample | DownsampleMethod::Mean => self.block_means(psi),
        }
    }

    fn block_means<V>(self, field: &[V]) -> Vec<V>
    where
        V: Copy + Default + Send + Sync + AddAssign + Mul<f32, Output = V>,
    {
        let Self { fine, coarse, .. } = self;
        let factor = self.factor();
        let block_side = self.block_side();
        let mut means = vec![V::default(); coarse.pow(3)];
        let weight = (block_side as f32).powi(-3);
        means.par_chunks_mut(coarse).enumerate().with_min_len(256).for_each(|(row, means)| {
            for (x, y) in itertools::iproduct!(0..block_side, 0..block_side) {
                let first = ((row / coarse * factor + x) * fine + row % coarse * factor + y) * fine;
                for (mean, nodes) in means.iter_mut().zip(field[first..].chunks(factor)) {
                    nodes[..block_side].iter().for_each(|&value| *mean += value * weight);
                }
            }
        });
        means
    }
}
