//! The periodic cube and its wavenumbers.

use std::f64::consts::TAU;

use crate::error::{Error, Result};

/// A periodic cube with `side` nodes along each axis. Its length, `box_size`, is in comoving Mpc/h.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Grid {
    pub side: usize,
    pub box_size: f64,
}

impl Grid {
    pub(crate) fn new(side: usize, box_size: f64) -> Self {
        Self { side, box_size }
    }

    /// The same box with another number of nodes.
    pub(crate) fn with_side(self, side: usize) -> Self {
        Self { side, ..self }
    }

    pub(crate) fn cells(self) -> usize {
        self.side.pow(3)
    }

    /// How many fields on this grid to work on at once. Small fields get a thread each. A large field keeps several
    /// threads busy by itself, so fewer are taken.
    pub(crate) fn concurrency(self) -> usize {
        let threads = rayon::current_num_threads();
        (threads * 128usize.pow(3) / self.cells().max(1)).clamp(1, threads)
    }

    pub(crate) fn spacing(self) -> f64 {
        self.box_size / self.side as f64
    }

    /// The wavenumber of the longest mode, in h/Mpc.
    pub(crate) fn fundamental(self) -> f64 {
        TAU / self.box_size
    }

    pub(crate) fn nyquist(self) -> f64 {
        self.fundamental() * (self.side / 2) as f64
    }

    /// The `[x, y, z]` indices of the node with the flat index `cell`.
    pub(crate) fn node(self, cell: usize) -> [usize; 3] {
        let row = cell / self.side;
        [row / self.side, row % self.side, cell % self.side]
    }

    /// The flat index of a node.
    pub(crate) fn cell(self, [x, y, z]: [usize; 3]) -> usize {
        (x * self.side + y) * self.side + z
    }

    /// The shortest of the periodic images of an `offset` along one axis.
    pub(crate) fn nearest_image(self, offset: f64) -> f64 {
        offset - self.box_size * (offset / self.box_size).round()
    }

    /// The next cell along `axis`, wrapping at the edge of the box.
    pub(crate) fn neighbour(self, cell: usize, axis: usize) -> usize {
        let mut node = self.node(cell);
        node[axis] = (node[axis] + 1) % self.side;
        self.cell(node)
    }

    /// Whether `side` is even, with no prime factor above 7.
    pub(crate) fn is_valid_side(side: usize) -> bool {
        let divide_out = |mut quotient: usize, prime: usize| {
            while quotient.is_multiple_of(prime) {
                quotient /= prime;
            }
            quotient
        };
        side > 0 && side.is_multiple_of(2) && [2, 3, 5, 7].into_iter().fold(side, divide_out) == 1
    }

    /// Refuses the setting `key` unless it is a [valid side](Self::is_valid_side).
    pub(crate) fn check_side(key: &str, side: usize) -> Result<()> {
        if Self::is_valid_side(side) {
            return Ok(());
        }
        let problem = format!("expected an even number with no prime factor above 7, found {side}");
        Err(Error::setting(key, problem, format!("use {}", Self::next_valid_side(side))))
    }

    /// The smallest valid side that is at least `side`.
    pub(crate) fn next_valid_side(side: usize) -> usize {
        let valid = (side..).find(|&side| Self::is_valid_side(side));
        valid.expect("a power of two follows")
    }
}

/// The integer wavenumber at `index` of a transform of length `side`. Nyquist counts as negative.
pub(crate) fn signed_wavenumber(index: usize, side: usize) -> i64 {
    index as i64 - if 2 * index < side { 0 } else { side as i64 }
}

/// Whether an integer wavenumber lies beyond 3/4 of Nyquist on a grid of this `side`.
pub(crate) fn is_edge(mode: i64, side: usize) -> bool {
    8 * mode.unsigned_abs() as usize > 3 * side
}
