//! The threaded 3-D transform, as two kinds of pass that callers fuse their own work into.
//!
//! A plane pass visits each `x` plane once. A column pass gathers blocks of lines along `x`, and
//! can transform, multiply and transform back in one visit. Neither allocates.

use std::sync::Mutex;

use rayon::prelude::*;

use super::modes::Modes;
use super::plane::PlaneFft;
use super::real::Real;
use super::totals::PassTotals;
use super::transpose::{Strided, prefetch, transpose_strided};
use super::{Complex, Direction};

/// The number of columns that are gathered together into a block.
const BLOCK_COLUMNS: usize = 32;
/// The number of a block's lines that are transformed together.
const GROUP_LINES: usize = 8;
/// Up to this side a pass runs on one thread, because it is over before a second thread would wake.
const MAX_SERIAL_SIDE: usize = 24;

/// The transforms that a column pass makes before and after it calls `visit`.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ColumnTransform {
    Forward,
    Inverse,
    /// Forward before the visit, and inverse after it.
    RoundTrip,
    /// A round trip whose result is added to the original lines.
    Increment,
}

/// One thread's plans and scratch space, on cache lines of their own.
#[repr(align(128))]
struct Worker<T> {
    fft: PlaneFft<T>,
    /// A real plane in a plane pass, and the gathered lines in a column pass.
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
struct SharedPlanes<T>(Strided<T>);

// SAFETY: each thread touches only the columns of the blocks that were handed to it.
unsafe impl<T: Send> Sync for SharedPlanes<T> {}

impl<T> SharedPlanes<T> {
    fn columns_from(&self, first: usize) -> Strided<T> {
        Strided { start: self.0.start.wrapping_add(first), stride: self.0.stride }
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

    /// Runs `work` on each item in parallel, and combines the totals in order. Rayon gives each thread a contiguous
    /// share, so planes mostly stay in one core's cache.
    fn run_pass<I: IndexedParallelIterator>(
        &mut self,
        items: I,
        work: impl Fn(&mut Worker<T>, I::Item) -> PassTotals + Sync,
    ) -> PassTotals {
        let side = self.side;
        let workers = &self.workers;
        let pass_totals = &mut self.pass_totals[..items.len()];
        let min_items_per_thread = if side <= MAX_SERIAL_SIDE { usize::MAX } else { 1 };
        items.zip(&mut *pass_totals).with_min_len(min_items_per_thread).for_each(|(item, totals)| {
            let slot = &workers[rayon::current_thread_index().unwrap_or(0) % workers.len()];
            let mut slot = slot.lock().expect("a panic ends the pass");
            let worker = slot.get_or_insert_with(|| Worker {
                fft: PlaneFft::new(side),
                buffer: bytemuck::zeroed_vec(side * BLOCK_COLUMNS.max(side / 2)),
            });
            *totals = work(worker, item);
        });
        pass_totals.iter().fold(PassTotals::default(), PassTotals::merge)
    }

    /// Calls `visit` on each of `planes`, with a plane transform and `side²` reals of scratch space.
    pub(crate) fn planes<I: IndexedParallelIterator, R: Into<PassTotals>>(
        &mut self,
        planes: I,
        visit: impl Fn(&mut PlaneFft<T>, &mut [T], I::Item) -> R + Sync,
    ) -> PassTotals {
        let len = self.side * self.side / 2;
        self.run_pass(planes, |Worker { fft, buffer }, plane| {
            visit(fft, bytemuck::cast_slice_mut(&mut buffer[..len]), plane).into()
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
        let side = self.side;
        let columns = modes.plane_len();
        assert_eq!(modes.side(), side);
        let shared = SharedPlanes(modes.strided());
        self.run_pass((0..columns).into_par_iter().step_by(BLOCK_COLUMNS), |Worker { fft, buffer }, first| {
            let width = BLOCK_COLUMNS.min(columns - first);
            let block = shared.columns_from(first);
            let lines = &mut buffer[..width * side];
            let gathered = |lines: &mut [_]| Strided { start: lines.as_mut_ptr(), stride: side };
            // SAFETY: `modes` has `side` planes with these `width` columns, which are ours alone.
            unsafe { transpose_strided(block, gathered(lines), side, width) };
            let mut totals = PassTotals::default();
            let mut rows_to_prefetch = 0..side;
            for (first_line, lines) in (first..).step_by(GROUP_LINES).zip(lines.chunks_mut(GROUP_LINES * side)) {
                // The next block's rows are too far apart for the hardware prefetcher to predict.
                for x in rows_to_prefetch.by_ref().take(side.div_ceil(BLOCK_COLUMNS / GROUP_LINES)) {
                    prefetch(block.at(x, BLOCK_COLUMNS), BLOCK_COLUMNS);
                }
                if transform == ColumnTransform::Increment {
                    totals = totals.merge(&fft.add_filtered_lines(lines, |modes| visit(first_line, modes).into()));
                    continue;
                }
                if transform != ColumnTransform::Inverse {
                    fft.lines(lines, Direction::Forward);
                }
                totals = totals.merge(&visit(first_line, lines).into());
                if transform != ColumnTransform::Forward {
                    fft.lines(lines, Direction::Inverse);
                }
            }
            // SAFETY: as above.
            unsafe { transpose_strided(gathered(lines), block, width, side) };
            totals
        })
    }

    pub(crate) fn forward(&mut self, field: &[Complex<T>]) -> Modes<T> {
        let mut modes = Modes::complex(self.side);
        let planes = field.par_chunks_exact(self.side * self.side).zip(modes.planes_mut());
        self.planes(planes, |fft, _, (field, plane)| {
            plane.copy_from_slice(field);
            fft.transform(plane, Direction::Forward);
        });
        self.finish_forward(&mut modes);
        modes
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
