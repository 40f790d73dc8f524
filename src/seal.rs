//! Files that carry their own checksum, so that no byte of them can change unnoticed.
//!
//! A writer puts [`blank`] near the end of the file, and [`seal`] fills in the SHA-256 of all the other
//! bytes. That works alike in JSON, in a comment, and in a Parquet footer.

use std::ops::Range;
use std::path::Path;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::{At, Error, Result};

const MARK: &str = "psistream-sha256:";
const DIGITS: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Seal {
    Intact,
    Broken,
    Absent,
}

pub const BROKEN: &str = "it fails its checksum";

pub fn blank() -> String {
    format!("{MARK}{}", "0".repeat(DIGITS))
}

fn digits(bytes: &[u8]) -> Option<Range<usize>> {
    let start = bytes.windows(MARK.len()).rposition(|window| window == MARK.as_bytes())? + MARK.len();
    Some(start..(start + DIGITS).min(bytes.len()))
}

fn checksum(bytes: &[u8], digits: &Range<usize>) -> String {
    crate::hash::of_parts(&[&bytes[..digits.start], &bytes[digits.end..]])
}

pub fn seal(bytes: impl Into<Vec<u8>>) -> Vec<u8> {
    let mut bytes = bytes.into();
    let digits = digits(&bytes).expect("the writer left a blank");
    let checksum = checksum(&bytes, &digits);
    bytes[digits].copy_from_slice(checksum.as_bytes());
    bytes
}

/// An object with the seal as its last key.
pub fn json(object: &impl Serialize) -> serde_json::Value {
    let mut object = serde_json::json!(object);
    object["checksum"] = blank().into();
    object
}

/// Text with the seal as its last line, a `#` comment.
pub fn text(text: &str) -> Vec<u8> {
    seal(format!("{text}# {}\n", blank()))
}

pub fn check(bytes: &[u8]) -> Seal {
    match digits(bytes) {
        None => Seal::Absent,
        Some(digits) if bytes[digits.clone()] == *checksum(bytes, &digits).as_bytes() => Seal::Intact,
        Some(_) => Seal::Broken,
    }
}

/// Reads a sealed object of a `format` up to the `latest`. One of format 1 has no seal.
pub fn parse_json<T: DeserializeOwned>(bytes: &[u8], format: Option<u32>, latest: u32, path: &Path) -> Result<T> {
    match (check(bytes), format) {
        (seal, Some(format)) if format > latest => {
            let problem = format!("{} has format {format}, and this version reads up to {latest}", path.display());
            let or_restore = if seal == Seal::Broken { "; or restore the file, which fails its checksum" } else { "" };
            Err(Error::input(problem, format!("upgrade psistream{or_restore}")))
        }
        (Seal::Intact, _) | (Seal::Absent, Some(1)) => serde_json::from_slice(bytes).at(path),
        _ => Err(BROKEN).at(path),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_flipped_bit_leaves_a_seal_intact() {
        let sealed = text("grid = 64\n");
        assert_eq!(check(&sealed), Seal::Intact);
        for bit in 0..8 * sealed.len() {
            let mut flipped = sealed.clone();
            flipped[bit / 8] ^= 1 << (bit % 8);
            assert_ne!(check(&flipped), Seal::Intact);
        }
    }
}
