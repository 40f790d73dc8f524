//! Random numbers keyed by what they are for, so that no order of work can change them.

use rand::{Rng, SeedableRng};
use rand_pcg::Pcg64Mcg;

/// A generator that depends on `key` alone. PCG's output is the same in every version and on
/// every platform.
pub(crate) fn keyed(key: &[u64]) -> Pcg64Mcg {
    let state = key.iter().fold(0, |state, part| Pcg64Mcg::seed_from_u64(state).next_u64() ^ part);
    Pcg64Mcg::seed_from_u64(state)
}
