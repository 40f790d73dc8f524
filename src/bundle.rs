//! The file that work resumes from: a line of JSON, and then the byte strings whose lengths it gives.
//! A part may be a whole field, so none is copied on its way to the disk.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::Path;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::durable::{Commit, Writing, unless_absent};
use crate::error::{At, Result};

pub struct Bundle<H> {
    pub header: H,
    pub parts: Vec<Vec<u8>>,
}

#[derive(Serialize, Deserialize)]
struct Contents {
    header: String,
    lengths: Vec<u64>,
    crc32c: u32,
}

fn checksum(header: &str, parts: &[impl AsRef<[u8]>]) -> u32 {
    parts.iter().fold(crc32c::crc32c(header.as_bytes()), |sum, part| crc32c::crc32c_append(sum, part.as_ref()))
}

impl<H: Serialize> Bundle<H> {
    pub fn write(path: &Path, header: &H, parts: &[&[u8]]) -> Result<()> {
        let header = serde_json::to_string(header).at(path)?;
        let contents = Contents {
            crc32c: checksum(&header, parts),
            lengths: parts.iter().map(|part| part.len() as u64).collect(),
            header,
        };
        let mut commit = Commit::default();
        let mut file = commit.stage(path)?;
        writeln!(file, "{}", serde_json::to_string(&contents).at(path)?).writing(path)?;
        parts.iter().try_for_each(|part| file.write_all(part)).writing(path)?;
        commit.finish()
    }
}

impl<H: DeserializeOwned> Bundle<H> {
    /// `None` if there is no such file.
    pub fn read(path: &Path) -> Result<Option<Self>> {
        let Some(file) = unless_absent(File::open(path)).at(path)? else { return Ok(None) };
        let size = file.metadata().at(path)?.len();
        let mut file = BufReader::new(file);
        let mut line = String::new();
        file.read_line(&mut line).at(path)?;
        let Contents { header, lengths, crc32c } = serde_json::from_str(&line).at(path)?;
        let read_part = |length: u64| {
            let mut part = Vec::with_capacity(length.min(size) as usize);
            file.by_ref().take(length).read_to_end(&mut part).map(|_| part)
        };
        let parts = lengths.into_iter().map(read_part).collect::<io::Result<Vec<_>>>().at(path)?;
        if checksum(&header, &parts) != crc32c {
            return Err("it fails its checksum").at(path);
        }
        Ok(Some(Self { header: serde_json::from_str(&header).at(path)?, parts }))
    }
}
