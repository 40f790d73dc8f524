//! SHA-256 in hexadecimal, as `sha256sum` prints it.

use std::io::{BufRead, BufReader};
use std::path::Path;

use sha2::{Digest, Sha256};

use crate::error::{At, Result};

pub(crate) fn sha256(bytes: &[u8]) -> String {
    sha256_of_parts(&[bytes])
}

/// The SHA-256 of the concatenation of `parts`.
pub(crate) fn sha256_of_parts(parts: &[&[u8]]) -> String {
    hex(&parts.iter().fold(Sha256::new(), |hasher, part| hasher.chain_update(part)).finalize())
}

pub(crate) fn sha256_of_file(path: &Path) -> Result<String> {
    let mut file = BufReader::with_capacity(1 << 18, std::fs::File::open(path).at(path)?);
    let mut hasher = Sha256::new();
    while let block @ [_, ..] = file.fill_buf().at(path)? {
        hasher.update(block);
        let len = block.len();
        file.consume(len);
    }
    Ok(hex(&hasher.finalize()))
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
