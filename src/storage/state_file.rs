//! The file format of restart points and training checkpoints: a line of JSON, and then the binary parts whose
//! lengths it gives. A part may be a whole field, so no part is copied on its way to the disk.

use std::io::{self, BufRead, BufReader, Read, Write};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::checksum::MISMATCH;
use super::{Location, Writing};
use crate::error::{At, Result};

pub(crate) struct StateFile<H> {
    pub header: H,
    pub parts: Vec<Vec<u8>>,
}

/// The line of JSON that begins the file. Its checksum covers the header and the parts.
#[derive(Serialize, Deserialize)]
struct FirstLine {
    header: String,
    lengths: Vec<u64>,
    crc32c: u32,
}

fn crc32c_of(header: &str, parts: &[impl AsRef<[u8]>]) -> u32 {
    parts.iter().fold(crc32c::crc32c(header.as_bytes()), |sum, part| crc32c::crc32c_append(sum, part.as_ref()))
}

impl<H: Serialize> StateFile<H> {
    pub(crate) fn write(location: &Location, header: &H, parts: &[&[u8]]) -> Result<()> {
        let header = serde_json::to_string(header).at(location)?;
        let first_line = FirstLine {
            crc32c: crc32c_of(&header, parts),
            lengths: parts.iter().map(|part| part.len() as u64).collect(),
            header,
        };
        let mut transaction = location.begin();
        let mut file = transaction.stage(location, parts.iter().map(|part| part.len()).sum())?;
        writeln!(file, "{}", serde_json::to_string(&first_line).at(location)?).writing(location)?;
        parts.iter().try_for_each(|part| file.write_all(part)).writing(location)?;
        transaction.finish()
    }
}

impl<H: DeserializeOwned> StateFile<H> {
    /// Reads and checks the file, or returns `None` if there is no such file.
    pub(crate) fn read(location: &Location) -> Result<Option<Self>> {
        let Some(file) = location.open()? else { return Ok(None) };
        let size = file.size().at(location)?;
        let mut file = BufReader::new(file);
        let mut line = String::new();
        file.read_line(&mut line).at(location)?;
        let FirstLine { header, lengths, crc32c } = serde_json::from_str(&line).at(location)?;
        let read_part = |length: u64| {
            let mut part = Vec::with_capacity(length.min(size) as usize);
            file.by_ref().take(length).read_to_end(&mut part).map(|_| part)
        };
        let parts = lengths.into_iter().map(read_part).collect::<io::Result<Vec<_>>>().at(location)?;
        if crc32c_of(&header, &parts) != crc32c {
            return Err(MISMATCH).at(location);
        }
        Ok(Some(Self { header: serde_json::from_str(&header).at(location)?, parts }))
    }
}
