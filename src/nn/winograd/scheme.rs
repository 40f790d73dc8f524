//! Computes the Toom–Cook matrices of the one-dimensional Winograd algorithms, at compile time.
//!
//! A tile of outputs is y = Aᵀ[(G w) ⊙ (Bᵀ x)] (Lavin & Gray 2016), so that only the products in
//! the middle mix channels. A strided convolution is one such algorithm for each phase of its taps.

/// The largest number of rows or columns that a matrix has.
pub(crate) const MAX_POINTS: usize = 6;

#[derive(Clone, Copy)]
pub(crate) struct Matrix {
    pub rows: usize,
    pub columns: usize,
    pub at: [[f32; MAX_POINTS]; MAX_POINTS],
}

impl Matrix {
    const fn zeros(rows: usize, columns: usize) -> Self {
        Self { rows, columns, at: [[0.0; MAX_POINTS]; MAX_POINTS] }
    }

    pub(crate) const fn transposed(self) -> Self {
        let mut transposed = Self::zeros(self.columns, self.rows);
        let mut i = 0;
        while i < MAX_POINTS * MAX_POINTS {
            transposed.at[i % MAX_POINTS][i / MAX_POINTS] = self.at[i / MAX_POINTS][i % MAX_POINTS];
            i += 1;
        }
        transposed
    }
}

/// The matrices of one algorithm. Each has a row for each point at which the polynomials are evaluated.
#[derive(Clone, Copy)]
pub(crate) struct Scheme {
    /// Bᵀ, with a column for each node of the window that a tile reads.
    pub window: Matrix,
    /// G, with a column for each tap.
    pub taps: Matrix,
    /// A, with a column for each node that a tile writes.
    pub outputs: Matrix,
    /// The number of nodes from one tile's window to the next tile's.
    pub advance: usize,
    /// How far before node zero the first window starts.
    pub margin: usize,
}

/// Gives the kernels their matrices as constants, so that zeros and ones cost nothing.
pub(crate) trait Tiling {
    const SCHEME: Scheme;
}

/// `y[o] = Σ w[k]·x[STRIDE·o + k − 1]`, or its transpose. A single tap has no offset.
pub(crate) struct Taps<const TAPS: usize, const STRIDE: usize, const TRANSPOSED: bool>;

impl<const TAPS: usize, const STRIDE: usize, const TRANSPOSED: bool> Tiling for Taps<TAPS, STRIDE, TRANSPOSED> {
    const SCHEME: Scheme = Scheme::new(TAPS, STRIDE, TRANSPOSED);
}

impl Scheme {
    const fn new(taps: usize, stride: usize, transposed: bool) -> Self {
        let margin = if taps == 1 { 0 } else { 1 };
        // A tile spans `fine` nodes before the stride is applied, and `coarse` nodes after it.
        let fine = if taps == 1 { 1 } else { 4 };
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
            let phase_taps = (taps - phase).div_ceil(stride);
            let count = coarse + phase_taps - 1;
            let mut point = 0;
            while point < count {
                let (polynomial, norm) = vanishing_polynomial(count, point);
                let mut i = 0;
                while i < count {
                    let (node, tap, output) = if transposed {
                        let node = i + 2 * margin + 1 - phase - phase_taps;
                        (node, phase_taps.wrapping_sub(1 + i), stride * i + (phase + stride - margin) % stride)
                    } else {
                        (stride * i + phase, i, i)
                    };
                    scheme.window.at[row][node] = polynomial[i] as f32;
                    if i < phase_taps {
                        scheme.taps.at[row][stride * tap + phase] = (power(count, point, i, phase_taps) / norm) as f32;
                    }
                    if i < coarse {
                        scheme.outputs.at[row][output] = power(count, point, i, coarse) as f32;
                    }
                    i += 1;
                }
                row += 1;
                point += 1;
            }
            phase += 1;
        }
        scheme
    }

    pub(crate) const fn points(self) -> usize {
        self.window.rows
    }
}

/// The position of a finite `point` among `count` points, of which the last is infinity. The positions for six points
/// round several times less than the usual ±1 and ±2, which matters once three axes multiply the error.
const fn point_position(count: usize, point: usize) -> f64 {
    if count == MAX_POINTS { [0.0, 0.625, -0.625, 1.5, -1.5][point] } else { point as f64 }
}

/// The value of x to the `exponent` at `point`, in a polynomial with this number of `terms`. At infinity, it is one for
/// the leading term and zero for the others.
const fn power(count: usize, point: usize, exponent: usize, terms: usize) -> f64 {
    match (point + 1 == count, exponent) {
        (true, _) => (exponent + 1 == terms) as u8 as f64,
        (false, 0) => 1.0,
        (false, _) => point_position(count, point) * power(count, point, exponent - 1, terms),
    }
}

/// The coefficients of the monic polynomial that vanishes at every other finite point, and its
/// value at this one.
const fn vanishing_polynomial(count: usize, point: usize) -> ([f64; MAX_POINTS], f64) {
    let mut coefficients = [1.0, 0.0, 0.0, 0.0, 0.0, 0.0];
    let mut value = 1.0;
    let mut other = 0;
    while other + 1 < count {
        if other != point {
            let root = point_position(count, other);
            let mut i = MAX_POINTS;
            while i > 0 {
                i -= 1;
                coefficients[i] = if i > 0 { coefficients[i - 1] } else { 0.0 } - root * coefficients[i];
            }
            if point + 1 < count {
                value *= point_position(count, point) - root;
            }
        }
        other += 1;
    }
    (coefficients, value)
}
