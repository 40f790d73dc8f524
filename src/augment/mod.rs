//! Exact symmetries of the equations, and the coarse samples that networks are given.

use rand::seq::SliceRandom;
use rand::{Rng, RngExt};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::field::{Complex, Real, Snapshot, complex};

/// How a fine snapshot becomes a coarse one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Downsample {
    /// Every n-th node.
    #[default]
    Sample,
}

/// One of the cube's 48 symmetries, a periodic shift and a global phase. Conjugation is not among
/// them, since it reverses time.
#[derive(Clone, Copy, Debug)]
pub struct Symmetry {
    axes: [usize; 3],
    mirrored: [bool; 3],
    shift: [usize; 3],
    phase: f64,
}

impl Symmetry {
    pub const IDENTITY: Self = Self { axes: [0, 1, 2], mirrored: [false; 3], shift: [0; 3], phase: 0.0 };

    pub fn draw(random: &mut impl Rng, n: usize) -> Self {
        let mut axes = [0, 1, 2];
        axes.shuffle(random);
        Self {
            axes,
            mirrored: random.random(),
            shift: std::array::from_fn(|_| random.random_range(0..n)),
            phase: random.random_range(0.0..std::f64::consts::TAU),
        }
    }

    /// Transforms `fine` and keeps every `stride`-th node. Only the nodes that are kept are read.
    pub fn sample<T: Real>(&self, fine: &Snapshot<T>, stride: usize) -> Snapshot<T> {
        let n = fine.grid.n;
        let [xs, ys, zs] = [0, 1, 2].map(|axis| {
            let step = n.pow(2 - self.axes[axis] as u32);
            let source = move |i| (if self.mirrored[axis] { n - i } else { i } + self.shift[axis]) % n * step;
            (0..n).step_by(stride).map(source)
        });
        let (zs, turn): (Vec<_>, Complex<T>) = (zs.collect(), complex(Complex::cis(self.phase)));
        let cells = itertools::iproduct!(xs, ys, &zs).map(|(x, y, z)| x + y + z);
        let (psi, potential) = cells.map(|cell| (fine.psi[cell] * turn, fine.potential[cell])).unzip();
        Snapshot { grid: fine.grid.with_side(n / stride), a: fine.a, psi, potential }
    }
}
