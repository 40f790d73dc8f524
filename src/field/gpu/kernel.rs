//! The kernel of a pass. A block of threads takes a few lines along one axis through the [stages](Pass::stages) of the
//! pass. Between its loads and its stores, the lines stay in registers and shared memory.

use cubecl::prelude::*;

use super::THREADS;
use super::butterfly::{Pair, cis_turns, conj, im, norm_sqr, pair, re, times, transform};
use super::plan::{Pass, Step, X, Y, Z};
use super::totals::{MAX, write_block_totals};

/// The numbers that a pass reads beside its fields.
#[derive(CubeType, CubeLaunch)]
pub(super) struct Tables<F: Float> {
    /// As [`LineFft::constants`](super::plan::LineFft::constants) gives them.
    pub constants: Box<[Pair<F>]>,
    /// For each index along the line, its gain or, where the pass resizes, its index in the other field (negative if it
    /// has none). Then follow the radial scale, and the kick's strength and offset in turns.
    pub parameters: Box<[Pair<F>]>,
}

/// The butterfly that a thread is working on.
#[derive(CubeType)]
struct Butterfly {
    /// The line's number among those of the field, and among those of the block.
    line: usize,
    line_in_block: usize,
    /// The butterfly's number within the line.
    number: usize,
    #[cube(comptime)]
    level: usize,
    #[cube(comptime)]
    radix: usize,
    #[cube(comptime)]
    pass: Pass,
}

#[cube]
impl Butterfly {
    /// The index along the line of value `q`. It holds in real space at the first level, and in Fourier space at the
    /// last.
    fn index(&self, #[comptime] q: usize) -> usize {
        self.number + comptime![q * self.pass.fft.side / self.radix]
    }

    /// Whether the index of value `q` is below `end`. For most `q` that is known at compile time.
    fn is_below(&self, #[comptime] q: usize, #[comptime] end: usize) -> bool {
        let per_line = comptime![self.pass.fft.side / self.radix];
        if comptime![q * per_line < end && end < (q + 1) * per_line] {
            self.index(q) < end
        } else {
            comptime![q * per_line < end].runtime()
        }
    }

    /// The position of value `q` in a field whose rows have the length `row_len`.
    fn cell_in(&self, #[comptime] q: usize, #[comptime] row_len: usize) -> usize {
        let plane_len = comptime![self.pass.fft.side * row_len];
        if comptime![self.pass.axis == X] {
            self.index(q) * plane_len + self.line
        } else if comptime![self.pass.axis == Y] {
            self.line / row_len * plane_len + self.index(q) * row_len + self.line % row_len
        } else {
            self.line * row_len + self.index(q)
        }
    }

    fn cell(&self, #[comptime] q: usize) -> usize {
        self.cell_in(q, comptime![self.pass.row_len])
    }

    /// The position of value `q` in shared memory. Neighbouring threads get neighbouring positions, as in the field.
    fn slot(&self, #[comptime] q: usize) -> usize {
        let spacing = comptime![self.pass.fft.spacing(self.level)];
        let gap_every = comptime![self.pass.fft.last_radix()];
        let first = self.number / spacing * comptime![spacing * self.radix] + self.number % spacing;
        let position = first + first / gap_every + comptime![q * (spacing + spacing / gap_every)];
        if comptime![self.pass.axis == Z] {
            self.line_in_block * comptime![self.pass.fft.shared_len()] + position
        } else {
            position * comptime![self.pass.lines] + self.line_in_block
        }
    }
}

/// Runs one pass over `field`, and writes each block's totals.
#[cube(launch_unchecked)]
#[allow(clippy::needless_range_loop, reason = "CubeCL unrolls only ranges")]
pub(super) fn line_pass<F: Float>(
    field: &mut [Pair<F>],
    other: &[Pair<F>],
    tables: &Tables<F>,
    block_totals: &mut [F],
    #[comptime] pass: Pass,
) {
    let stages = comptime![pass.stages()];
    let mut shared = Shared::<[Pair<F>]>::new_slice(comptime![pass.lines * pass.fft.shared_len()]);
    let mut totals = Array::<F>::new(4usize);
    #[unroll]
    for part in 0..4usize {
        totals[part] = F::from_int(0);
    }
    #[unroll]
    for stage in 0..comptime![stages.len()] {
        if comptime![stage > 0] {
            sync_cube();
        }
        let level = comptime![stages[stage].0];
        let radix = comptime![pass.fft.radices()[level]];
        let per_line = comptime![pass.fft.side / radix];
        for item in range_stepped(UNIT_POS as usize, comptime![pass.lines * per_line], THREADS) {
            let line_in_block = if comptime![pass.axis == Z] { item / per_line } else { item % comptime![pass.lines] };
            let number = if comptime![pass.axis == Z] { item % per_line } else { item / comptime![pass.lines] };
            let line = CUBE_POS * comptime![pass.lines] + line_in_block;
            let at = Butterfly { line, line_in_block, number, level, radix, pass };
            let mut values = Array::<Pair<F>>::new(radix);
            #[unroll]
            for step in 0..comptime![stages[stage].1.len()] {
                let step = comptime![stages[stage].1[step]];
                if comptime![matches!(step, Step::Forward | Step::Inverse)] {
                    combine::<F>(&mut values, tables, &at, comptime![step == Step::Inverse]);
                } else {
                    #[unroll]
                    for q in 0..radix {
                        if comptime![step == Step::ReadShared] {
                            values[q] = shared[at.slot(q)];
                        } else if comptime![step == Step::WriteShared] {
                            shared[at.slot(q)] = values[q];
                        } else if comptime![matches!(step, Step::MultiplyAlong | Step::MultiplyRadially(_))] {
                            values[q] = multiply::<F>(values[q], tables, &mut totals, &at, q, step);
                        } else if comptime![matches!(step, Step::Store | Step::AddToField | Step::Kick)] {
                            update::<F>(&mut values, &*field, tables, &mut totals, &at, q, step);
                        } else {
                            values[q] = load::<F>(&*field, other, tables, &mut totals, &at, q, step);
                        }
                    }
                    // The stores follow all of the loads, which could not pass them.
                    if comptime![matches!(step, Step::Store | Step::AddToField | Step::Kick)] {
                        store::<F>(field, &values, &at);
                    }
                }
            }
        }
    }
    if comptime![pass.has_totals()] {
        write_block_totals::<F>(&totals, block_totals);
    }
}

/// One butterfly: a short transform, with the twiddles after it or, for the inverse, before it.
#[cube]
fn combine<F: Float>(values: &mut Array<Pair<F>>, tables: &Tables<F>, at: &Butterfly, #[comptime] inverse: bool) {
    let radix = comptime![at.radix];
    let spacing = comptime![at.pass.fft.spacing(at.level)];
    if comptime![!inverse] {
        transform::<F>(values, radix, false);
    }
    #[unroll]
    for q in 1..comptime![if spacing > 1 { radix } else { 1 }] {
        let twiddle =
            tables.constants[comptime![at.pass.fft.first_twiddle(at.level) + q * spacing] + at.number % spacing];
        values[q] = times(values[q], if comptime![inverse] { conj(twiddle) } else { twiddle });
    }
    if comptime![inverse] {
        transform::<F>(values, radix, true);
    }
}

/// How many of a real field's modes the one at this `index` along z stands for. It is zero in the padding.
#[cube]
fn multiplicity<F: Float>(index: usize, #[comptime] side: usize) -> F {
    F::cast_from(usize::cast_from(2 * index <= side) + usize::cast_from(index > 0 && 2 * index < side))
}

#[cube]
fn load<F: Float>(
    field: &[Pair<F>],
    other: &[Pair<F>],
    tables: &Tables<F>,
    totals: &mut Array<F>,
    at: &Butterfly,
    #[comptime] q: usize,
    #[comptime] step: Step,
) -> Pair<F> {
    let side = comptime![at.pass.fft.side];
    let mut value = Pair::<F>::new(F::from_int(0));
    if comptime![step == Step::Load] {
        value = field[at.cell(q)];
    } else if comptime![step == Step::LoadOther] {
        value = other[at.cell(q)];
    } else if comptime![step == Step::LoadContrast] {
        let contrast = norm_sqr(other[at.cell_in(q, side)]) - F::from_int(1);
        totals[MAX] = max(totals[MAX], contrast);
        value = pair(contrast, F::from_int(0));
    } else if comptime![step == Step::LoadPotential] {
        if at.is_below(q, comptime![side / 2 + 1]) {
            let mode = other[at.cell_in(q, comptime![at.pass.fft.real_row_len()])];
            value = mode * Pair::<F>::new(multiplicity::<F>(at.index(q), side));
        }
    } else {
        let other_side = comptime![if let Step::LoadResized(side) = step { side } else { unreachable!() }];
        let x = re(tables.parameters[at.index(q)]);
        let y = re(tables.parameters[at.line / side]);
        let z = re(tables.parameters[at.line % side]);
        if min(x, min(y, z)) >= F::from_int(0) {
            value = other[(usize::cast_from(x) * other_side + usize::cast_from(y)) * other_side + usize::cast_from(z)];
        }
    }
    value
}

/// Multiplies a mode by its gain, and adds to the totals that [`Gain`](crate::field::gpu::Gain) describes.
#[cube]
fn multiply<F: Float>(
    mode: Pair<F>,
    tables: &Tables<F>,
    totals: &mut Array<F>,
    at: &Butterfly,
    #[comptime] q: usize,
    #[comptime] step: Step,
) -> Pair<F> {
    let side = comptime![at.pass.fft.side];
    let row_len = comptime![at.pass.row_len];
    let mass = norm_sqr(mode);
    let along = tables.constants[at.index(q)];
    if comptime![step == Step::MultiplyAlong] {
        totals[0] += if comptime![q == 0] { mass * min(re(along), F::from_int(1)) } else { mass };
        totals[1] += mass * im(along);
        totals[2] += mass;
        times(mode, tables.parameters[at.index(q)])
    } else {
        let square = re(along) + re(tables.constants[at.line / row_len]) + re(tables.constants[at.line % row_len]);
        let scale = re(tables.parameters[side]);
        let gain = if comptime![step == Step::MultiplyRadially(-1)] {
            select(square > F::from_int(0), -scale / max(square, F::from_int(1)), F::from_int(0))
        } else if comptime![step == Step::MultiplyRadially(1)] {
            -scale * square
        } else {
            scale
        };
        totals[0] += gain * mass * multiplicity::<F>(at.line % row_len, side);
        mode * Pair::<F>::new(gain)
    }
}

/// Turns value `q` into what the field is to hold in its place.
#[cube]
fn update<F: Float>(
    values: &mut Array<Pair<F>>,
    field: &[Pair<F>],
    tables: &Tables<F>,
    totals: &mut Array<F>,
    at: &Butterfly,
    #[comptime] q: usize,
    #[comptime] step: Step,
) {
    if comptime![step == Step::AddToField] {
        values[q] += field[at.cell(q)];
    } else if comptime![step == Step::Kick] {
        let potential = re(values[q]);
        let kick = tables.parameters[comptime![at.pass.fft.side + 1]];
        totals[MAX] = max(totals[MAX], potential.abs());
        let rotation = cis_turns::<F>(potential * re(kick) + im(kick), comptime![at.pass.taylor_terms]);
        values[q] = times(field[at.cell(q)], rotation);
    }
}

/// Writes the values to the field, but for the modes that a real field does not store.
#[cube]
fn store<F: Float>(field: &mut [Pair<F>], values: &Array<Pair<F>>, at: &Butterfly) {
    let len = comptime![if at.pass.axis == Z { at.pass.row_len } else { at.pass.fft.side }];
    #[unroll]
    for q in 0..comptime![at.radix] {
        if at.is_below(q, len) {
            field[at.cell(q)] = values[q];
        }
    }
}
