//! One field of one snapshot, as a Zarr shard: cubic chunks, each followed by its CRC-32C, and
//! then an index of `(offset, length)` with its own.
//!
//! zarrs encodes a whole shard in memory first, which would add a third to a large run's peak.
//! Here each chunk goes between the field and the file while it is in cache.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;

use itertools::Itertools;
use rayon::prelude::*;

const _: () = assert!(cfg!(target_endian = "little"), "fields are stored as they lie in memory");

#[derive(Clone, Copy)]
pub struct Shard {
    pub n: usize,
    /// Bytes in one cell.
    pub cell: usize,
    pub compressed: bool,
}

pub const ZSTD_LEVEL: i32 = 1;
/// A large shard is synced this often while it is written. For a small one, more syncs only cost time.
const SYNC_BYTES: usize = 8 << 20;

impl Shard {
    pub fn chunk_side(n: usize) -> usize {
        (1..=32).rfind(|&side| n.is_multiple_of(side)).unwrap_or(1)
    }

    /// Chunks along one axis, and the bytes in a row of a chunk and in a whole one.
    fn sizes(self) -> (usize, usize, usize) {
        let side = Self::chunk_side(self.n);
        (self.n / side, side * self.cell, side.pow(3) * self.cell)
    }

    /// Where the rows of a slab's `chunk` start within that slab.
    fn rows(self, chunk: usize) -> impl Iterator<Item = usize> {
        let side = Self::chunk_side(self.n);
        let y = chunk / (self.n / side) * side;
        let z = chunk % (self.n / side) * side;
        (0..side).flat_map(move |x| (y..y + side).map(move |y| ((x * self.n + y) * self.n + z) * self.cell))
    }

    /// Writes and syncs. Returns the chunks' checksums.
    pub fn write(self, field: &[u8], file: &File) -> io::Result<Vec<u32>> {
        let checksums = if field.len() <= 4 * SYNC_BYTES {
            self.stream(field, file, || ())?
        } else {
            // The disk would otherwise lie idle until the last chunk had been copied.
            let (nudge, nudges) = std::sync::mpsc::sync_channel(1);
            std::thread::scope(|scope| {
                let syncer = scope.spawn(|| nudges.into_iter().try_for_each(|()| file.sync_data()));
                let checksums = self.stream(field, file, move || _ = nudge.try_send(()));
                syncer.join().expect("syncing does not panic").and(checksums)
            })?
        };
        file.sync_data().map(|()| checksums)
    }

    /// Calls `sync_soon` after every [`SYNC_BYTES`].
    fn stream(self, field: &[u8], mut file: &File, sync_soon: impl Fn()) -> io::Result<Vec<u32>> {
        let (count, row, _) = self.sizes();
        let mut chunk = Vec::new();
        let mut index = Vec::new();
        let mut checksums = Vec::new();
        let mut offset = 0;
        for (slab, within) in itertools::iproduct!(field.chunks_exact(field.len() / count), 0..count * count) {
            chunk.clear();
            self.rows(within).for_each(|start| chunk.extend_from_slice(&slab[start..start + row]));
            if self.compressed {
                chunk = zstd::bulk::compress(&chunk, ZSTD_LEVEL)?;
            }
            checksums.push(seal(&mut chunk));
            file.write_all(&chunk)?;
            index.extend([offset, chunk.len()].into_iter().flat_map(|word| (word as u64).to_le_bytes()));
            offset += chunk.len();
            if offset % SYNC_BYTES < chunk.len() {
                sync_soon();
            }
        }
        seal(&mut index);
        file.write_all(&index)?;
        Ok(checksums)
    }

    /// Checks every byte, and returns the chunks' checksums.
    pub fn read(self, file: &File, field: &mut [u8]) -> io::Result<Vec<u32>> {
        let (count, row, _) = self.sizes();
        let index = self.index(file)?;
        let read_slab = |(slab, entries): (&mut [u8], &[[u64; 2]])| {
            let mut chunk = Vec::new();
            let read_chunk = |(within, &entry): (usize, &[u64; 2])| {
                let checksum = self.chunk(file, entry, &mut chunk)?;
                for (start, bytes) in self.rows(within).zip(chunk.chunks_exact(row)) {
                    slab[start..start + row].copy_from_slice(bytes);
                }
                Ok(checksum)
            };
            entries.iter().enumerate().map(read_chunk).collect::<io::Result<Vec<_>>>()
        };
        let slabs = field.par_chunks_exact_mut(field.len() / count).zip(index.par_chunks_exact(count * count));
        Ok(slabs.map(read_slab).collect::<io::Result<Vec<_>>>()?.concat())
    }

    /// Reads and checks only the chunks of the periodic sub-cube with this `corner` and `side`.
    /// Returns the checksums that all the chunks claim.
    pub fn crop(self, file: &File, corner: [usize; 3], side: usize, cube: &mut [u8]) -> io::Result<Vec<u32>> {
        let count = self.sizes().0;
        let edge = Self::chunk_side(self.n);
        let index = self.index(file)?;
        // Along each axis and for each chunk: the positions in the sub-cube and in that chunk.
        let [xs, ys, zs] = corner.map(|first| {
            (0..side)
                .map(|i| (i, (first + i) % self.n))
                .map(|(i, node)| (node / edge, (i, node % edge)))
                .into_group_map()
        });
        let mut chunk = Vec::new();
        for ((x, xs), (y, ys), (z, zs)) in itertools::iproduct!(&xs, &ys, &zs) {
            self.chunk(file, index[(x * count + y) * count + z], &mut chunk)?;
            for (x, y, z) in itertools::iproduct!(xs, ys, zs) {
                let to = (x.0 * side + y.0) * side + z.0;
                let from = (x.1 * edge + y.1) * edge + z.1;
                cube[to * self.cell..][..self.cell].copy_from_slice(&chunk[from * self.cell..][..self.cell]);
            }
        }
        let claimed = |&[offset, len]: &[u64; 2]| {
            let mut checksum = [0; 4];
            file.read_exact_at(&mut checksum, (offset + len).saturating_sub(4)).map(|()| u32::from_le_bytes(checksum))
        };
        index.iter().map(claimed).collect()
    }

    /// The offset and the length of each chunk, all within the file.
    fn index(self, file: &File) -> io::Result<Vec<[u64; 2]>> {
        let mut index = vec![0; 16 * self.sizes().0.pow(3) + 4];
        let end = file.metadata()?.len().checked_sub(index.len() as u64).ok_or_else(|| damaged("it is truncated"))?;
        file.read_exact_at(&mut index, end)?;
        let index = unseal(&index).ok_or_else(|| damaged("it is truncated, or its index fails its checksum"))?.0;
        let index: Vec<[u64; 2]> = bytemuck::pod_collect_to_vec(index);
        let is_whole = index.iter().all(|&[offset, len]| offset.saturating_add(len) <= end);
        if is_whole { Ok(index) } else { Err(damaged("a chunk is missing")) }
    }

    /// Reads one chunk's cells into `chunk`, and returns its checksum.
    fn chunk(self, file: &File, [offset, len]: [u64; 2], chunk: &mut Vec<u8>) -> io::Result<u32> {
        chunk.resize(len as usize, 0);
        file.read_exact_at(chunk, offset)?;
        let (stored, checksum) = unseal(chunk).ok_or_else(|| damaged("a chunk fails its checksum"))?;
        match self.compressed {
            true => *chunk = zstd::bulk::decompress(stored, self.sizes().2)?,
            false => chunk.truncate(stored.len()),
        }
        if chunk.len() == self.sizes().2 { Ok(checksum) } else { Err(damaged("a chunk has the wrong size")) }
    }
}

/// Appends the CRC-32C of `bytes`, and returns it.
pub fn seal(bytes: &mut Vec<u8>) -> u32 {
    let checksum = crc32c::crc32c(bytes);
    bytes.extend(checksum.to_le_bytes());
    checksum
}

fn unseal(bytes: &[u8]) -> Option<(&[u8], u32)> {
    let (data, &checksum) = bytes.split_last_chunk()?;
    let checksum = u32::from_le_bytes(checksum);
    (crc32c::crc32c(data) == checksum).then_some((data, checksum))
}

fn damaged(cause: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, cause)
}
