//! How much memory this process may use, and what happens to a job that needs more.

use std::alloc::{GlobalAlloc, Layout};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use indicatif::DecimalBytes;
use rayon::prelude::*;
use sysinfo::{Process, ProcessRefreshKind, ProcessesToUpdate, System};

use crate::error::{Error, Result};

/// The memory of the program itself, and of its threads' scratch space.
pub(crate) const BASE_BYTES: f64 = 60e6;
/// Address space that holds no data: the program's code, and the threads' stacks.
const UNUSED_ADDRESSES: u64 = 300 << 20;
/// Blocks below this size are not counted, so that threads do not contend for the counter.
const LARGE_BLOCK: usize = 256 << 10;

/// The bytes that this process may use: the machine's memory, or less if a container, a batch system or `ulimit` sets
/// a limit.
pub(crate) fn limit() -> u64 {
    static LIMIT: LazyLock<u64> = LazyLock::new(|| {
        let ulimits = [libc::RLIMIT_AS, libc::RLIMIT_DATA].into_iter().map(|resource| {
            let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
            // SAFETY: the call only fills in `limit`.
            unsafe { libc::getrlimit(resource, &raw mut limit) };
            limit.rlim_cur - UNUSED_ADDRESSES.min(limit.rlim_cur / 2)
        });
        ulimits.chain(physical_limit()).min().unwrap_or(u64::MAX)
    });
    *LIMIT
}

fn physical_limit() -> Option<u64> {
    let mut system = System::new().ok()?;
    let pid = sysinfo::get_current_pid().ok()?;
    system.refresh_memory();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, ProcessRefreshKind::nothing());
    let cgroup_limits = system.process(pid).and_then(Process::cgroup_limits);
    Some(cgroup_limits.map_or(u64::MAX, |limits| limits.total_memory).min(system.total_memory()))
}

/// Refuses the job called `what` if it needs more bytes than [`limit`].
pub(crate) fn check(what: &str, needed: f64, fix: &str) -> Result<()> {
    if needed <= limit() as f64 {
        return Ok(());
    }
    let [needed, limit] = [needed as u64, limit()].map(DecimalBytes);
    Err(Error::input(format!("{what} needs about {needed} of memory, and this process may use {limit}"), fix))
}

/// Maps `items` in parallel and in order, but only `count` at a time, which bounds the memory in use.
pub(crate) fn par_map_bounded<I: Sync, R: Send>(
    items: &[I],
    count: usize,
    work: impl Fn(&I) -> R + Sync,
) -> impl Iterator<Item = R> {
    items.chunks(count.max(1)).flat_map(move |group| group.par_iter().map(&work).collect::<Vec<_>>())
}

/// An allocator that ends the process with a message once memory runs out, where the process would otherwise abort or
/// be killed. It is the fallback for when the estimates of memory are too low. Files are replaced atomically, so none
/// is left half written.
pub struct BoundedAllocator<A> {
    inner: A,
    used: AtomicU64,
    limit: AtomicU64,
}

impl<A> BoundedAllocator<A> {
    /// Counts what `inner` allocates. There is no limit until [`Self::enforce`] is called.
    pub const fn new(inner: A) -> Self {
        Self { inner, used: AtomicU64::new(0), limit: AtomicU64::new(u64::MAX) }
    }

    /// Starts to limit the process to the memory that the machine, its container and `ulimit` allow.
    pub fn enforce(&self) {
        self.limit.store(limit().saturating_sub(BASE_BYTES as u64 / 2), Relaxed);
    }

    fn allocate_or_exit(&self, size: usize, allocate: impl FnOnce() -> *mut u8) -> *mut u8 {
        const MESSAGE: &str = "error: this job has run out of memory; what was committed is kept\n  \
            fix: allow it more, in the batch system or with `ulimit -v`, or ask for less; `psistream plan` says what a run needs\n";
        let size = size as u64;
        let fits = size < LARGE_BLOCK as u64 || self.used.fetch_add(size, Relaxed) + size <= self.limit.load(Relaxed);
        let block = if fits { allocate() } else { std::ptr::null_mut() };
        if block.is_null() {
            // SAFETY: the pointer and the length cover exactly `MESSAGE`, and neither call allocates.
            unsafe {
                libc::write(libc::STDERR_FILENO, MESSAGE.as_ptr().cast(), MESSAGE.len());
                libc::_exit(1);
            }
        }
        block
    }

    fn release(&self, size: usize) {
        if size >= LARGE_BLOCK {
            self.used.fetch_sub(size as u64, Relaxed);
        }
    }
}

// SAFETY: this allocator only counts bytes, and leaves the allocation to `inner`.
unsafe impl<A: GlobalAlloc> GlobalAlloc for BoundedAllocator<A> {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise is passed on.
        self.allocate_or_exit(layout.size(), || unsafe { self.inner.alloc(layout) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise is passed on.
        self.allocate_or_exit(layout.size(), || unsafe { self.inner.alloc_zeroed(layout) })
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller's promise is passed on.
        let moved = self.allocate_or_exit(size, || unsafe { self.inner.realloc(block, layout, size) });
        self.release(layout.size());
        moved
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        self.release(layout.size());
        // SAFETY: the caller's promise is passed on.
        unsafe { self.inner.dealloc(block, layout) }
    }
}
