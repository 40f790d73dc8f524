//! Starts the stages' computations on the rayon pool, so that each keeps a thread to itself while there are enough.
//!
//! Rayon alone does two things that cost a tenth of the time on small grids. A free thread helps with a running job
//! before it starts a new one, which moves that job's data between the cores' caches. And a job that waits for such
//! help starts the next one on top of itself, so that it cannot go on until that has ended. Here a thread that ends a
//! job takes the next at once, and a thread that has begun one takes no other. A thread that only helps with a job
//! may still start another while it waits, since rayon does not tell that it is helping.

use std::cell::Cell;
use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard};

type Queue = VecDeque<Box<dyn FnOnce() + Send>>;

thread_local!(static IS_IN_JOB: Cell<bool> = const { Cell::new(false) });

fn queue() -> MutexGuard<'static, Queue> {
    static QUEUE: Mutex<Queue> = Mutex::new(VecDeque::new());
    QUEUE.lock().expect("no job runs while it is held")
}

/// Runs `job`, which must not panic, after those that are waiting already.
pub(super) fn spawn(job: impl FnOnce() + Send + 'static) {
    queue().push_back(Box::new(job));
    rayon::spawn(run_next);
}

fn run_next() {
    if !IS_IN_JOB.replace(true) {
        let job = queue().pop_front();
        job.into_iter().for_each(|job| job());
        IS_IN_JOB.set(false);
    }
    // This goes into the thread's own deque, which it looks at before it helps anyone, and which idle threads take
    // from. A loop in its place would hold up any job that this thread is helping with until the queue was empty.
    if !queue().is_empty() {
        rayon::spawn(run_next);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;
    use std::time::Duration;

    use rayon::prelude::*;

    use super::*;

    #[test]
    fn every_job_runs_and_a_thread_begins_one_at_a_time() {
        const JOBS: usize = 100;
        thread_local!(static DEPTH: Cell<usize> = const { Cell::new(0) });
        let (sender, depths) = mpsc::channel();
        for _ in 0..JOBS {
            let sender = sender.clone();
            spawn(move || {
                let depth = DEPTH.replace(DEPTH.get() + 1);
                // The first half ends soonest, so its thread often waits for a helper with the second.
                [50, 2000].par_iter().for_each(|&micros| std::thread::sleep(Duration::from_micros(micros)));
                DEPTH.set(depth);
                sender.send(depth).unwrap();
            });
            std::thread::sleep(Duration::from_micros(1500));
        }
        drop(sender);
        assert_eq!(depths.iter().collect::<Vec<_>>(), [0; JOBS]);
    }
}
