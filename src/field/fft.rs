//! The threaded 3-D transform, as two kinds of pass that callers fuse their own work into.
//!
//! A plane pass visits each `x` plane once. A column pass gathers blocks of lines along `x`, and
//! can transform, multiply and transform back in one visit. Neither allocates.

use std::sync::Mutex;

use rayon::prelude::*;

use super::modes::Modes;
use super::plane::{BAND_ROWS, PlaneFft};
use super::real::Real;
use super::totals::PassTotals;
use super::transpose::{Strided, prefetch, transpose_strided};
use super::{Complex, Direction, split};

/// The number of columns that are gathered together into a block.
const BLOCK_COLUMNS: usize = 32;
/// Up to this side a pass runs on one thread, because it is over before a second thread would wake.
const MAX_SERIAL_SIDE: usize = 24;

/// The transforms that a column pass makes before and after it calls `visit`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum ColumnTransform {
    Forward,
    Inverse,
    /// Forward before the visit, and inverse after it.
    RoundTrip,
    /// A round trip whose result is added to the original lines.
    Increment,
}

/// A field whose lines along `x` a column pass gathers.
pub(crate) enum Columns<'a, T> {
    Read(&'a Modes<T>),
    /// The lines are written back after the visit.
    Update(&'a mut Modes<T>),
}

/// One thread's plans and scratch space, on cache lines of their own.
#[repr(align(128))]
struct Worker<T> {
    fft: PlaneFft<T>,
    /// The scratch space of a pass, which includes the gathered lines of a column pass.
    buffer: Vec<Complex<T>>,
}

/// The plans and scratch space for 3-D transforms on grids of one side.
pub(crate) struct Fft3<T> {
    side: usize,
    /// One worker for each thread, made when that thread first takes part.
    workers: Vec<Mutex<Option<Worker<T>>>>,
    /// The totals of each plane or block in the current pass.
    pass_totals: Vec<PassTotals>,
}

/// The planes of a column pass, shared between its threads.
struct SharedPlanes<T> {
    planes: Strided<T>,
    is_updated: bool,
}

// SAFETY: each thread touches only the columns of the blocks that were handed to it.
unsafe impl<T: Send> Sync for SharedPlanes<T> {}

impl<T: Real> SharedPlanes<T> {
    fn of(field: Columns<T>) -> Self {
        match field {
            Columns::Read(modes) => Self { planes: modes.strided(), is_updated: false },
            Columns::Update(modes) => Self { planes: modes.strided_mut(), is_updated: true },
        }
    }
    fn columns_from(&self, first: usize) -> Strided<T> {
        Strided { start: self.planes.start.wrapping_add(first), stride: self.planes.stride }
    }
}

impl<T: Real> Fft3<T> {
    pub(crate) fn new(side: usize) -> Self {
        assert!(side >= 2 && side.is_multiple_of(2), "the side must be even");
        Self {
            side,
            workers: (0..rayon::current_num_threads()).map(|_| Mutex::default()).collect(),
            pass_totals: vec![PassTotals::default(); side.max((side * side).div_ceil(BLOCK_COLUMNS))],
        }
    }

    /// Runs `work` on each item in parallel, with `scratch_len` complex numbers of scratch space, and combines the
    /// totals in order. Rayon gives each thread a contiguous share, so planes mostly stay in one core's cache.
    pub(crate) fn pass<I: IndexedParallelIterator>(
        &mut self,
        items: I,
        scratch_len: usize,
        work: impl Fn(&mut PlaneFft<T>, &mut [Complex<T>], I::Item) -> PassTotals + Sync,
    ) -> PassTotals {
        let side = self.side;
        let workers = &self.workers;
        let pass_totals = &mut self.pass_totals[..items.len()];
        let min_items_per_thread = if side <= MAX_SERIAL_SIDE { usize::MAX } else { 1 };
        items.zip(&mut *pass_totals).with_min_len(min_items_per_thread).for_each(|(item, totals)| {
            let slot = &workers[rayon::current_thread_index().unwrap_or(0) % workers.len()];
            let mut slot = slot.lock().expect("a panic ends the pass");
            let Worker { fft, buffer } =
                slot.get_or_insert_with(|| Worker { fft: PlaneFft::new(side), buffer: Vec::new() });
            if buffer.len() < scratch_len {
                *buffer = bytemuck::zeroed_vec(scratch_len);
            }
            *totals = work(fft, &mut buffer[..scratch_len], item);
        });
        pass_totals.iter().fold(PassTotals::default(), PassTotals::merge)
    }

    /// Calls `visit` on each of `planes`, with a plane transform and `side²` reals of scratch space.
    pub(crate) fn planes<I: IndexedParallelIterator, R: Into<PassTotals>>(
        &mut self,
        planes: I,
        visit: impl Fn(&mut PlaneFft<T>, &mut [T], I::Item) -> R + Sync,
    ) -> PassTotals {
        self.pass(planes, self.side * self.side / 2, |fft, scratch, plane| {
            visit(fft, bytemuck::cast_slice_mut(scratch), plane).into()
        })
    }

    /// Gathers the lines along `x` of several `fields` of one shape. `visit` gets the same few lines of each field,
    /// with the index `kz·side + ky` of the first line.
    pub(crate) fn column_groups<const N: usize>(
        &mut self,
        fields: [Columns<T>; N],
        visit: impl Fn(&mut PlaneFft<T>, usize, [&mut [Complex<T>]; N]) -> PassTotals + Sync,
    ) -> PassTotals {
        let side = self.side;
        let shapes = fields.each_ref().map(|field| match field {
            Columns::Read(modes) => (modes.side(), modes.plane_len()),
            Columns::Update(modes) => (modes.side(), modes.plane_len()),
        });
        let columns = shapes[0].1;
        assert_eq!(shapes, [(side, columns); N]);
        let fields = fields.map(SharedPlanes::of);
        let blocks = (0..columns).into_par_iter().step_by(BLOCK_COLUMNS);
        self.pass(blocks, N * BLOCK_COLUMNS * side, |fft, scratch, first| {
            let width = BLOCK_COLUMNS.min(columns - first);
            let mut blocks: [_; N] = split(scratch, [width * side; N]);
            let gathered = |lines: &mut [_]| Strided { start: lines.as_mut_ptr(), stride: side };
            for (field, lines) in fields.iter().zip(&mut blocks) {
                // SAFETY: the field has `side` planes with these `width` columns, which no other thread writes.
                unsafe { transpose_strided(field.columns_from(first), gathered(lines), side, width) };
            }
            let mut totals = PassTotals::default();
            let mut rows_to_prefetch = 0..side;
            for line in (0..width).step_by(BAND_ROWS) {
                // The next block's rows are too far apart for the hardware prefetcher to predict.
                for x in rows_to_prefetch.by_ref().take(side.div_ceil(BLOCK_COLUMNS / BAND_ROWS)) {
                    for field in &fields {
                        prefetch(field.columns_from(first).at(x, BLOCK_COLUMNS), BLOCK_COLUMNS);
                    }
                }
                let group = blocks.each_mut().map(|lines| &mut lines[line * side..width.min(line + BAND_ROWS) * side]);
                totals = totals.merge(&visit(fft, first + line, group));
            }
            for (field, lines) in fields.iter().zip(&mut blocks).filter(|(field, _)| field.is_updated) {
                // SAFETY: the field is borrowed mutably, and these columns are ours alone.
                unsafe { transpose_strided(gathered(lines), field.columns_from(first), width, side) };
            }
            totals
        })
    }

    /// Transforms along `x`. While a group of lines is in Fourier space, `visit` gets it with the index `kz·side + ky`
    /// of its first line.
    pub(crate) fn columns<R: Into<PassTotals>>(
        &mut self,
        modes: &mut Modes<T>,
        transform: ColumnTransform,
        visit: impl Fn(usize, &mut [Complex<T>]) -> R + Sync,
    ) -> PassTotals {
        self.column_groups([Columns::Update(modes)], |fft, first_line, [lines]| {
            if transform == ColumnTransform::Increment {
                return fft.add_filtered_lines(lines, |modes| visit(first_line, modes).into());
            }
            if transform != ColumnTransform::Inverse {
                fft.lines(lines, Direction::Forward);
            }
            let totals = visit(first_line, lines).into();
            if transform != ColumnTransform::Forward {
                fft.lines(lines, Direction::Inverse);
            }
            totals
        })
    }

    pub(crate) fn forward(&mut self, field: &[Complex<T>]) -> Modes<T> {
        let mut modes = Modes::complex(self.side);
        self.forward_planes(field.par_chunks_exact(self.side * self.side), &mut modes);
        modes
    }

    /// Transforms a complex field, which is given as its planes, into `modes`.
    pub(crate) fn forward_planes<'a>(
        &mut self,
        field: impl IndexedParallelIterator<Item = &'a [Complex<T>]>,
        modes: &mut Modes<T>,
    ) {
        self.planes(field.zip(modes.planes_mut()), |fft, _, (field, plane)| {
            plane.copy_from_slice(field);
            fft.transform(plane, Direction::Forward);
        });
        self.finish_forward(modes);
    }

    /// Transforms a complex field whose real-space values are stored in the planes of `field`.
    pub(crate) fn forward_in_place(&mut self, field: &mut Modes<T>) {
        self.planes(field.planes_mut(), |fft, _, plane| fft.transform(plane, Direction::Forward));
        self.finish_forward(field);
    }

    pub(crate) fn forward_real(&mut self, field: &[T]) -> Modes<T> {
        let mut modes = Modes::real(self.side);
        let planes = field.par_chunks_exact(self.side * self.side).zip(modes.planes_mut());
        self.planes(planes, |fft, real, (field, plane)| {
            real.copy_from_slice(field);
            fft.forward_real(real, plane);
        });
        self.finish_forward(&mut modes);
        modes
    }

    /// Transforms along `x`, and divides by `side³`.
    fn finish_forward(&mut self, modes: &mut Modes<T>) {
        let scale = T::of((self.side as f64).powi(-3));
        self.columns(modes, ColumnTransform::Forward, |_, lines| lines.iter_mut().for_each(|z| *z *= scale));
    }

    pub(crate) fn inverse(&mut self, mut modes: Modes<T>) -> Vec<Complex<T>> {
        self.inverse_in_place(&mut modes);
        modes.into_contiguous()
    }

    pub(crate) fn inverse_in_place(&mut self, modes: &mut Modes<T>) {
        self.columns(modes, ColumnTransform::Inverse, |_, _| ());
        self.planes(modes.planes_mut(), |fft, _, plane| fft.transform(plane, Direction::Inverse));
    }

    pub(crate) fn inverse_real(&mut self, mut modes: Modes<T>) -> Vec<T> {
        self.columns(&mut modes, ColumnTransform::Inverse, |_, _| ());
        let mut field = bytemuck::zeroed_vec(self.side.pow(3));
        let planes = modes.planes().zip(field.par_chunks_exact_mut(self.side * self.side));
        self.planes(planes, |fft, _, (plane, field)| fft.inverse_real(plane, field));
        field
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::field::grid::Grid;
    use crate::field::real::widen;
    use crate::field::testing::{distance, noise};

    fn direct_dft<T: Real>(field: &[Complex<T>], side: usize, mode: [i64; 3]) -> Complex<f64> {
        let term = |(cell, &z): (usize, &Complex<T>)| {
            let node = Grid::new(side, 1.0).node(cell);
            let turns: i64 = (0..3).map(|axis| mode[axis] * node[axis] as i64).sum();
            widen(z) * Complex::cis(-std::f64::consts::TAU * turns.rem_euclid(side as i64) as f64 / side as f64)
        };
        field.iter().enumerate().map(term).sum::<Complex<f64>>() / field.len() as f64
    }

    fn matches_the_direct_dft<T: Real>(side: usize) {
        let mut fft = Fft3::<T>::new(side);
        let tolerance = 30.0 * T::EPSILON;
        let field = noise::<T>(side.pow(3), side as u64);
        let real: Vec<T> = field.iter().map(|z| z.re).collect();
        let as_complex = |real: &[T]| real.iter().map(Complex::from).collect::<Vec<_>>();
        let full = fft.forward(&field);
        let half = fft.forward_real(&real);
        for (modes, field) in [(&full, &field), (&half, &as_complex(&real))] {
            modes.clone().update(|mode, z| {
                if side <= 10 || (mode[0] * 37 + mode[1] * 11 + mode[2] * 101) % 397 == 0 {
                    assert!((widen(z) - direct_dft(field, side, mode)).norm() < tolerance, "{side}: {mode:?}");
                }
                z
            });
        }
        assert!(distance(&fft.inverse(full), &field) < tolerance);
        assert!(distance(&as_complex(&fft.inverse_real(half)), &as_complex(&real)) < tolerance);
    }

    #[test]
    fn transforms_match_the_direct_dft_on_awkward_sides() {
        for side in [2, 4, 6, 8, 10, 14, 18, 28, 30, 32] {
            matches_the_direct_dft::<f32>(side);
            matches_the_direct_dft::<f64>(side);
        }
    }
}
