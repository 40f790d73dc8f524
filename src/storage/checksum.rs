//! Files that carry their own checksum, so that no byte of them can change unnoticed.
//!
//! A writer puts a [`placeholder`] near the end of the file, and [`fill_in`] replaces its zeros by the SHA-256
//! of all the other bytes. That works alike in JSON, in a comment, and in a Parquet footer.

use std::ops::Range;
use std::path::Path;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::{At, Error, Result};

const MARKER: &str = "psistream-sha256:";
const DIGITS: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Checksum {
    Valid,
    Invalid,
    Absent,
}

pub(crate) const MISMATCH: &str = "it fails its checksum";

pub(crate) fn placeholder() -> String {
    format!("{MARKER}{}", "0".repeat(DIGITS))
}

/// The position of the hexadecimal digits that follow the last marker.
fn find_digits(bytes: &[u8]) -> Option<Range<usize>> {
    let start = bytes.windows(MARKER.len()).rposition(|window| window == MARKER.as_bytes())? + MARKER.len();
    Some(start..(start + DIGITS).min(bytes.len()))
}

/// The SHA-256 of all the bytes except the `digits`.
fn sha256_around(bytes: &[u8], digits: &Range<usize>) -> String {
    crate::hash::sha256_of_parts(&[&bytes[..digits.start], &bytes[digits.end..]])
}

/// Replaces the zeros of the last placeholder by the checksum. Panics if there is no placeholder.
pub(crate) fn fill_in(bytes: impl Into<Vec<u8>>) -> Vec<u8> {
    let mut bytes = bytes.into();
    let digits = find_digits(&bytes).expect("the writer left a placeholder");
    let sha256_around = sha256_around(&bytes, &digits);
    bytes[digits].copy_from_slice(sha256_around.as_bytes());
    bytes
}

/// A JSON object, with a placeholder for the checksum as its last key.
#[derive(Serialize)]
pub(crate) struct WithPlaceholder<'a, T> {
    #[serde(flatten)]
    object: &'a T,
    checksum: String,
}

pub(crate) fn json<T>(object: &T) -> WithPlaceholder<'_, T> {
    WithPlaceholder { object, checksum: placeholder() }
}

/// Appends the checksum to `text`, as a last line that is a `#` comment.
pub(crate) fn text(text: &str) -> Vec<u8> {
    fill_in(format!("{text}# {}\n", placeholder()))
}

pub(crate) fn check(bytes: &[u8]) -> Checksum {
    match find_digits(bytes) {
        None => Checksum::Absent,
        Some(digits) if bytes[digits.clone()] == *sha256_around(bytes, &digits).as_bytes() => Checksum::Valid,
        Some(_) => Checksum::Invalid,
    }
}

/// Checks and parses a JSON object, and refuses a `format` above `latest`. An object of format 1 has no checksum.
pub(crate) fn parse_json<T: DeserializeOwned>(
    bytes: &[u8],
    format: Option<u32>,
    latest: u32,
    path: &Path,
) -> Result<T> {
    match (check(bytes), format) {
        (state, Some(format)) if format > latest => {
            let problem = format!("{} has format {format}, and this version reads up to {latest}", path.display());
            let or_restore =
                if state == Checksum::Invalid { "; or restore the file, which fails its checksum" } else { "" };
            Err(Error::input(problem, format!("upgrade psistream{or_restore}")))
        }
        (Checksum::Valid, _) | (Checksum::Absent, Some(1)) => serde_json::from_slice(bytes).at(path),
        _ => Err(MISMATCH).at(path),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_flipped_bit_leaves_a_checksum_valid() {
        let checksummed = text("grid = 64\n");
        assert_eq!(check(&checksummed), Checksum::Valid);
        for bit in 0..8 * checksummed.len() {
            let mut flipped = checksummed.clone();
            flipped[bit / 8] ^= 1 << (bit % 8);
            assert_ne!(check(&flipped), Checksum::Valid);
        }
    }
}
