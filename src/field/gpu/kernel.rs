//! The one GPU kernel. A block of threads loads a few lines along one axis into shared memory, transforms them, and
//! writes them back. Pointwise work is fused into the load, or done between a forward and an inverse transform.

use cubecl::prelude::*;

pub(crate) const THREADS: usize = 256;

/// Where a pass takes its values from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Load {
    /// The field's own values.
    InPlace,
    /// The other field's values.
    Copied,
    /// The modes of the other field, whose side is the number given. Modes that both grids hold are kept. The smaller
    /// grid's Nyquist planes are kept only if the flag is set.
    Resized(usize, bool),
    /// The field's own values, times exp(i·kick·Re other). The pass's maximum is the largest |Re other|.
    Kicked,
    /// The contrast |other|² − 1. The pass's maximum is the largest contrast.
    Contrast,
}

/// The compile-time parameters of the kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Pass {
    pub side: usize,
    pub axis: usize,
    /// The number of lines in each block.
    pub lines: usize,
    pub load: Load,
    pub forward: bool,
    /// If set, a pass along x multiplies each mode by `scale·(−k²)^power` and by each axis's gain. With a power of
    /// zero, the totals are the mass in the non-constant modes, at the edge, and in the mean. With any other power, the
    /// first total is Σ new·old*.
    pub power: Option<i32>,
    pub inverse: bool,
    /// The number of terms in the Taylor series of the sine and cosine.
    pub taylor_terms: usize,
}

impl Pass {
    /// The radix of each of Stockham's stages.
    fn radices(self) -> Vec<usize> {
        let mut quotient = self.side;
        let mut radices = Vec::new();
        for radix in [4, 2, 3, 5, 7] {
            while quotient.is_multiple_of(radix) {
                quotient /= radix;
                radices.push(radix);
            }
        }
        radices
    }

    /// The number of reals in each of the two halves of shared memory that the stages alternate between.
    fn half(self) -> usize {
        2 * self.side * self.lines
    }

    /// The offset of the values in shared memory after this number of `transforms`.
    fn start(self, transforms: usize) -> usize {
        transforms * self.radices().len() % 2 * self.half()
    }

    pub(crate) fn shared_reals(self) -> usize {
        (2 * self.half()).max(3 * THREADS)
    }

    pub(crate) fn has_totals(self) -> bool {
        self.power.is_some() || matches!(self.load, Load::Kicked | Load::Contrast)
    }

    fn resized_from(self) -> (usize, bool) {
        if let Load::Resized(side, keeps_nyquist) = self.load { (side, keeps_nyquist) } else { (0, false) }
    }
}

/// Runs one pass. `table` holds `side` twiddles and `side` gains, each as a real and an imaginary part, and then the
/// scale, the kick in turns, and π.
#[cube(launch)]
pub(crate) fn line_pass<F: Float>(
    field: &mut [F],
    other: &[F],
    table: &[F],
    block_totals: &mut [F],
    #[comptime] pass: Pass,
) {
    let count = comptime![pass.side * pass.lines];
    let mut shared = Shared::<[F]>::new_slice(comptime![pass.shared_reals()]);
    let mut totals = Array::<F>::new(3usize);
    #[unroll]
    for part in 0..3usize {
        totals[part] = F::from_int(0);
    }

    let mut slot = UNIT_POS as usize;
    while slot < count {
        let (re, im) = load::<F>(&*field, other, table, cell_of(slot, pass), &mut totals, pass);
        shared[slot] = re;
        shared[slot + count] = im;
        slot += THREADS;
    }
    sync_cube();
    if comptime![pass.forward] {
        transform::<F>(&mut shared, table, 0usize, false, pass);
    }
    if comptime![pass.power.is_some()] {
        multiply::<F>(&mut shared, table, &mut totals, comptime![pass.start(usize::from(pass.forward))], pass);
        sync_cube();
    }
    if comptime![pass.inverse] {
        transform::<F>(&mut shared, table, comptime![pass.start(usize::from(pass.forward))], true, pass);
    }
    let start = comptime![pass.start(usize::from(pass.forward) + usize::from(pass.inverse))];
    let mut slot = UNIT_POS as usize;
    while slot < count {
        let cell = cell_of(slot, pass);
        field[2 * cell] = shared[start + slot];
        field[2 * cell + 1] = shared[start + slot + count];
        slot += THREADS;
    }
    if comptime![pass.has_totals()] {
        sync_cube();
        reduce::<F>(&mut shared, &totals, block_totals);
    }
}

/// The cell of the field that a slot of shared memory holds. Neighbouring slots are neighbours in the field, so that
/// the reads of a block's threads coalesce.
#[cube]
fn cell_of(slot: usize, #[comptime] pass: Pass) -> usize {
    let side = comptime![pass.side];
    let lines = comptime![pass.lines];
    let line = CUBE_POS * lines + slot % lines;
    if comptime![pass.axis == 2] {
        CUBE_POS * lines * side + slot
    } else if comptime![pass.axis == 1] {
        (line / side * side + slot / lines) * side + line % side
    } else {
        slot / lines * side * side + line
    }
}

#[cube]
fn load<F: Float>(
    field: &[F],
    other: &[F],
    table: &[F],
    cell: usize,
    totals: &mut Array<F>,
    #[comptime] pass: Pass,
) -> (F, F) {
    let side = comptime![pass.side];
    let mut re = F::from_int(0);
    let mut im = F::from_int(0);
    if comptime![pass.load == Load::InPlace] {
        re = field[2 * cell];
        im = field[2 * cell + 1];
    } else if comptime![pass.load == Load::Copied] {
        re = other[2 * cell];
        im = other[2 * cell + 1];
    } else if comptime![pass.load == Load::Contrast] {
        re = other[2 * cell] * other[2 * cell] + other[2 * cell + 1] * other[2 * cell + 1] - F::from_int(1);
        totals[2] = max(totals[2], re);
    } else if comptime![pass.load == Load::Kicked] {
        let (sin, cos) =
            sin_cos::<F>(other[2 * cell] * table[4 * side + 1], table[4 * side + 2], comptime![pass.taylor_terms]);
        re = field[2 * cell] * cos - field[2 * cell + 1] * sin;
        im = field[2 * cell] * sin + field[2 * cell + 1] * cos;
        totals[2] = max(totals[2], other[2 * cell].abs());
    } else {
        let from = comptime![pass.resized_from().0];
        let positive = comptime![pass.side.min(pass.resized_from().0) / 2];
        let negative = comptime![positive - usize::from(!pass.resized_from().1)];
        let mut source = 0usize;
        let mut is_on_both_grids = true;
        #[unroll]
        for axis in 0..3usize {
            let index = cell / comptime![pass.side.pow(2 - axis as u32)] % side;
            is_on_both_grids = is_on_both_grids && (index < positive || index + negative >= side);
            source = source * from + select(index < positive, index, index + from - side);
        }
        if is_on_both_grids {
            re = other[2 * source];
            im = other[2 * source + 1];
        }
    }
    (re, im)
}

/// The sine and cosine of 2π·turns, from the half angle. A GPU's own sine may be good to only three digits.
#[cube]
fn sin_cos<F: Float>(turns: F, pi: F, #[comptime] taylor_terms: usize) -> (F, F) {
    let one = F::from_int(1);
    let angle = (turns - (turns + F::new(0.5f32)).floor()) * pi;
    let mut sin = F::from_int(1);
    let mut cos = F::from_int(1);
    #[unroll]
    for step in 1..taylor_terms {
        let order = comptime![2 * (taylor_terms - step) as i64];
        sin = one - sin * angle * angle * (one / F::from_int(comptime![order * (order + 1)]));
        cos = one - cos * angle * angle * (one / F::from_int(comptime![order * (order - 1)]));
    }
    let twice = (sin + sin) * angle;
    (twice * cos, one - twice * sin * angle)
}

/// Stockham's autosort transform of the lines at `start`, without normalisation.
#[cube]
fn transform<F: Float>(
    shared: &mut Shared<[F]>,
    table: &[F],
    #[comptime] start: usize,
    #[comptime] inverse: bool,
    #[comptime] pass: Pass,
) {
    #[unroll]
    for stage in 0..comptime![pass.radices().len()] {
        let from = comptime![(start + stage * pass.half()) % (2 * pass.half())];
        let radix = comptime![pass.radices()[stage]];
        let span = comptime![pass.radices()[..stage].iter().product::<usize>()];
        let mut butterfly = UNIT_POS as usize;
        while butterfly < comptime![pass.lines * pass.side / radix] {
            combine::<F>(shared, table, butterfly, from, radix, span, inverse, pass);
            butterfly += THREADS;
        }
        sync_cube();
    }
}

/// One butterfly, which joins `radix` transforms of length `span`.
#[cube]
#[allow(clippy::too_many_arguments)]
fn combine<F: Float>(
    shared: &mut Shared<[F]>,
    table: &[F],
    butterfly: usize,
    #[comptime] from: usize,
    #[comptime] radix: usize,
    #[comptime] span: usize,
    #[comptime] inverse: bool,
    #[comptime] pass: Pass,
) {
    let side = comptime![pass.side];
    let count = comptime![pass.side * pass.lines];
    let parts = comptime![pass.side / radix];
    let step = comptime![if pass.axis == 2 { 1 } else { pass.lines }];
    let j = butterfly / step % parts;
    let line = if comptime![pass.axis == 2] { butterfly / parts * side } else { butterfly % step };
    let sign = F::from_int(comptime![if inverse { -1 } else { 1 }]);
    let mut re = Array::<F>::new(radix);
    let mut im = Array::<F>::new(radix);
    #[unroll]
    for q in 0..radix {
        let at = from + line + (j + q * parts) * step;
        re[q] = shared[at];
        im[q] = shared[at + count];
        if comptime![q > 0 && span > 1] {
            let twiddle = 2 * (j % span) * comptime![q * parts / span];
            let cos = table[twiddle];
            let sin = sign * table[twiddle + 1];
            let real = re[q];
            re[q] = real * cos - im[q] * sin;
            im[q] = real * sin + im[q] * cos;
        }
    }
    #[unroll]
    for p in 0..radix {
        let mut sum_re = re[0];
        let mut sum_im = im[0];
        #[unroll]
        for q in 1..radix {
            let root = comptime![p * q % radix];
            if comptime![root == 0] {
                sum_re += re[q];
                sum_im += im[q];
            } else if comptime![2 * root == radix] {
                sum_re -= re[q];
                sum_im -= im[q];
            } else if comptime![radix == 4 && (root == 1) != inverse] {
                sum_re += im[q];
                sum_im -= re[q];
            } else if comptime![radix == 4] {
                sum_re -= im[q];
                sum_im += re[q];
            } else {
                let cos = table[2 * root * parts];
                let sin = sign * table[2 * root * parts + 1];
                sum_re += re[q] * cos - im[q] * sin;
                sum_im += re[q] * sin + im[q] * cos;
            }
        }
        let at = comptime![pass.half() - from] + line + (j / span * span * radix + j % span + p * span) * step;
        shared[at] = sum_re;
        shared[at + count] = sum_im;
    }
}

/// Multiplies the modes at `start` by their gains, and adds to `totals` as [`Pass::power`] describes.
#[cube]
fn multiply<F: Float>(
    shared: &mut Shared<[F]>,
    table: &[F],
    totals: &mut Array<F>,
    #[comptime] start: usize,
    #[comptime] pass: Pass,
) {
    let side = comptime![pass.side];
    let count = comptime![pass.side * pass.lines];
    let mut slot = UNIT_POS as usize;
    while slot < count {
        let cell = cell_of(slot, pass);
        let mut gain_re = table[4 * side];
        let mut gain_im = F::from_int(0);
        let mut square = 0usize;
        let mut largest = 0usize;
        #[unroll]
        for axis in 0..3usize {
            let index = cell / comptime![pass.side.pow(axis as u32)] % side;
            let cos = table[2 * (side + index)];
            let sin = table[2 * (side + index) + 1];
            // CubeCL makes a plain copy of a mutable variable into an alias, so this is a new value.
            let real = gain_re * cos - gain_im * sin;
            gain_im = gain_re * sin + gain_im * cos;
            gain_re = real;
            let k = min(index, side - index);
            square += k * k;
            largest = max(largest, k);
        }
        let old_re = shared[start + slot];
        let old_im = shared[start + slot + count];
        let mut re = old_re * gain_re - old_im * gain_im;
        let mut im = old_re * gain_im + old_im * gain_re;
        if comptime![pass.power == Some(0)] {
            let mass = re * re + im * im;
            totals[0] += select(square > 0, mass, F::from_int(0));
            totals[1] += select(8 * largest > 3 * side, mass, F::from_int(0));
            totals[2] += select(square > 0, F::from_int(0), mass);
        } else {
            let mut radial = -F::cast_from(square);
            if comptime![pass.power == Some(-1)] {
                radial = select(square > 0, -F::from_int(1) / F::cast_from(max(square, 1)), F::from_int(0));
            }
            re *= radial;
            im *= radial;
            totals[0] += re * old_re + im * old_im;
        }
        shared[start + slot] = re;
        shared[start + slot + count] = im;
        slot += THREADS;
    }
}

/// Writes the block's two sums and its maximum.
#[cube]
fn reduce<F: Float>(shared: &mut Shared<[F]>, totals: &Array<F>, block_totals: &mut [F]) {
    let slot = 3 * UNIT_POS as usize;
    #[unroll]
    for part in 0..3usize {
        shared[slot + part] = totals[part];
    }
    #[unroll]
    for level in 1..comptime![THREADS.ilog2() as usize + 1] {
        let stride = comptime![3 * (THREADS >> level)];
        sync_cube();
        if slot < stride {
            let first = shared[slot + stride];
            let second = shared[slot + stride + 1];
            let third = shared[slot + stride + 2];
            shared[slot] += first;
            shared[slot + 1] += second;
            shared[slot + 2] = max(shared[slot + 2], third);
        }
    }
    if slot == 0 {
        #[unroll]
        for part in 0..3usize {
            block_totals[3 * CUBE_POS + part] = shared[part];
        }
    }
}
