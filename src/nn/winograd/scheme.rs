//! The one-dimensional algorithms, as Toom–Cook matrices that are worked out at compile time.
//!
//! A tile of outputs is y = Aᵀ[(G w) ⊙ (Bᵀ x)] (Lavin & Gray 2016), so that only the products in
//! the middle mix channels. A strided convolution is one such algorithm for each phase of its taps.

/// No matrix has more rows or columns.
pub(crate) const MOST: usize = 6;

#[derive(Clone, Copy)]
pub(crate) struct Matrix {
    pub rows: usize,
    pub columns: usize,
    pub at: [[f32; MOST]; MOST],
}

impl Matrix {
    const fn zeros(rows: usize, columns: usize) -> Self {
        Self { rows, columns, at: [[0.0; MOST]; MOST] }
    }

    pub(crate) const fn transposed(self) -> Self {
        let mut transposed = Self::zeros(self.columns, self.rows);
        let mut i = 0;
        while i < MOST * MOST {
            transposed.at[i % MOST][i / MOST] = self.at[i / MOST][i % MOST];
            i += 1;
        }
        transposed
    }
}

/// Each matrix has a row for each point at which the polynomials are evaluated.
#[derive(Clone, Copy)]
pub(crate) struct Scheme {
    /// Bᵀ, with a column for each node of the window that a tile reads.
    pub window: Matrix,
    /// G, with a column for each tap.
    pub taps: Matrix,
    /// A, with a column for each node that a tile writes.
    pub outputs: Matrix,
    /// From one tile's window to the next one's.
    pub advance: usize,
    /// How far before node zero the first window starts.
    pub margin: usize,
}

/// Gives the kernels their matrices as constants, so that zeros and ones cost nothing.
pub(crate) trait Tiling {
    const SCHEME: Scheme;
}

/// y[o] = Σ w[k]·x[STRIDE·o + k − 1], or its transpose. A single tap has no offset.
pub(crate) struct Taps<const TAPS: usize, const STRIDE: usize, const TRANSPOSED: bool>;

impl<const TAPS: usize, const STRIDE: usize, const TRANSPOSED: bool> Tiling for Taps<TAPS, STRIDE, TRANSPOSED> {
    const SCHEME: Scheme = Scheme::new(TAPS, STRIDE, TRANSPOSED);
}

impl Scheme {
    const fn new(taps: usize, stride: usize, transposed: bool) -> Self {
        let (margin, fine) = if taps == 1 { (0, 1) } else { (1, 4) };
        let coarse = fine / stride;
        let points = taps + stride * (coarse - 1);
        let (window, outputs, advance) =
            if transposed { (coarse + 2 * margin, fine, coarse) } else { (points, coarse, fine) };
        let mut scheme = Self {
            window: Matrix::zeros(points, window),
            taps: Matrix::zeros(points, taps),
            outputs: Matrix::zeros(points, outputs),
            advance,
            margin,
        };
        let mut row = 0;
        let mut phase = 0;
        while phase < stride {
            let own_taps = (taps - phase).div_ceil(stride);
            let count = coarse + own_taps - 1;
            let mut point = 0;
            while point < count {
                let (polynomial, norm) = vanishing(count, point);
                let mut i = 0;
                while i < count {
                    let (node, tap, output) = if transposed {
                        let node = i + 2 * margin + 1 - phase - own_taps;
                        (node, own_taps.wrapping_sub(1 + i), stride * i + (phase + stride - margin) % stride)
                    } else {
                        (stride * i + phase, i, i)
                    };
                    scheme.window.at[row][node] = polynomial[i] as f32;
                    if i < own_taps {
                        scheme.taps.at[row][stride * tap + phase] = (power(count, point, i, own_taps) / norm) as f32;
                    }
                    if i < coarse {
                        scheme.outputs.at[row][output] = power(count, point, i, coarse) as f32;
                    }
                    i += 1;
                }
                (row, point) = (row + 1, point + 1);
            }
            phase += 1;
        }
        scheme
    }

    pub(crate) const fn points(self) -> usize {
        self.window.rows
    }
}

/// The finite ones of `count` points; the last is infinity. These round several times less than
/// the usual ±1 and ±2, which matters once three axes multiply the error.
const fn position(count: usize, point: usize) -> f64 {
    if count == MOST { [0.0, 0.625, -0.625, 1.5, -1.5][point] } else { point as f64 }
}

/// xⁿ at a point, as a term of a polynomial with so many `terms`.
const fn power(count: usize, point: usize, n: usize, terms: usize) -> f64 {
    match (point + 1 == count, n) {
        (true, _) => (n + 1 == terms) as u8 as f64,
        (false, 0) => 1.0,
        (false, _) => position(count, point) * power(count, point, n - 1, terms),
    }
}

/// The coefficients of the monic polynomial that vanishes at every other finite point, and its
/// value at this one.
const fn vanishing(count: usize, point: usize) -> ([f64; MOST], f64) {
    let mut coefficients = [1.0, 0.0, 0.0, 0.0, 0.0, 0.0];
    let mut value = 1.0;
    let mut other = 0;
    while other + 1 < count {
        if other != point {
            let (root, mut i) = (position(count, other), MOST);
            while i > 0 {
                i -= 1;
                coefficients[i] = if i > 0 { coefficients[i - 1] } else { 0.0 } - root * coefficients[i];
            }
            if point + 1 < count {
                value *= position(count, point) - root;
            }
        }
        other += 1;
    }
    (coefficients, value)
}
