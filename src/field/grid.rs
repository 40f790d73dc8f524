//! The periodic cube and its wavenumbers.

use std::f64::consts::TAU;

/// `n³` nodes in a cube of side `box_size`, in comoving Mpc/h.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Grid {
    pub n: usize,
    pub box_size: f64,
}

impl Grid {
    pub fn new(n: usize, box_size: f64) -> Self {
        Self { n, box_size }
    }

    /// The same box with another number of nodes.
    pub fn with_side(self, n: usize) -> Self {
        Self { n, ..self }
    }

    pub fn cells(self) -> usize {
        self.n.pow(3)
    }

    /// How many such fields to work on at once: one for each thread, until one can keep several busy.
    pub fn side_by_side(self) -> usize {
        let threads = rayon::current_num_threads();
        (threads * 128usize.pow(3) / self.cells().max(1)).clamp(1, threads)
    }

    pub fn spacing(self) -> f64 {
        self.box_size / self.n as f64
    }

    /// The wavenumber of the longest mode, in h/Mpc.
    pub fn fundamental(self) -> f64 {
        TAU / self.box_size
    }

    pub fn nyquist(self) -> f64 {
        self.fundamental() * (self.n / 2) as f64
    }

    pub fn node(self, cell: usize) -> [usize; 3] {
        let row = cell / self.n;
        [row / self.n, row % self.n, cell % self.n]
    }

    pub fn cell(self, [x, y, z]: [usize; 3]) -> usize {
        (x * self.n + y) * self.n + z
    }

    /// The next cell along `axis`, wrapping at the edge of the box.
    pub fn neighbour(self, cell: usize, axis: usize) -> usize {
        let mut node = self.node(cell);
        node[axis] = (node[axis] + 1) % self.n;
        self.cell(node)
    }

    /// Whether `n` is even, with no prime factor above 7.
    pub fn is_valid_side(n: usize) -> bool {
        let divide_out = |mut rest: usize, prime: usize| {
            while rest.is_multiple_of(prime) {
                rest /= prime;
            }
            rest
        };
        n > 0 && n.is_multiple_of(2) && [2, 3, 5, 7].into_iter().fold(n, divide_out) == 1
    }

    /// The least valid side that is at least `n`.
    pub fn next_valid_side(n: usize) -> usize {
        let valid = (n..).find(|&n| Self::is_valid_side(n));
        valid.expect("a power of two follows")
    }
}

/// The integer wavenumber at `index` of a transform of length `n`. Nyquist counts as negative.
pub fn signed(index: usize, n: usize) -> i64 {
    index as i64 - if 2 * index < n { 0 } else { n as i64 }
}

/// Whether an integer wavenumber lies beyond 3/4 of Nyquist on a grid of side `n`.
pub fn is_edge(mode: i64, n: usize) -> bool {
    8 * mode.unsigned_abs() as usize > 3 * n
}
