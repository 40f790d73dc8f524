//! Writes and reads one array of one snapshot as a Zarr shard. A shard holds cubic chunks, each followed by its
//! CRC-32C, and then an index of `(offset, length)` pairs with a CRC-32C of its own.
//!
//! zarrs encodes a whole shard in memory first, which would add a third to a large run's peak memory. Here each chunk
//! is copied between the field and the file while it is in cache.

use std::io::{self, Write};

use itertools::Itertools;
use rayon::prelude::*;

use crate::storage::OpenFile;

const _: () = assert!(cfg!(target_endian = "little"), "fields are stored as they lie in memory");

#[derive(Clone, Copy)]
pub(crate) struct Shard {
    pub side: usize,
    /// Bytes in one cell.
    pub cell_bytes: usize,
    pub compressed: bool,
}

pub(crate) const ZSTD_LEVEL: i32 = 1;

impl Shard {
    /// The side of a chunk: the largest divisor of the grid's `side` that is at most 32.
    pub(crate) fn chunk_side(side: usize) -> usize {
        (1..=32).rfind(|&chunk| side.is_multiple_of(chunk)).unwrap_or(1)
    }

    /// The number of chunks along one axis, the bytes in one row of a chunk, and the bytes in a whole chunk.
    fn sizes(self) -> (usize, usize, usize) {
        let side = Self::chunk_side(self.side);
        (self.side / side, side * self.cell_bytes, side.pow(3) * self.cell_bytes)
    }

    /// The byte offset of each row of a slab's `chunk` within that slab. A slab is one layer of chunks, at fixed x.
    fn row_offsets(self, chunk: usize) -> impl Iterator<Item = usize> {
        let side = Self::chunk_side(self.side);
        let y = chunk / (self.side / side) * side;
        let z = chunk % (self.side / side) * side;
        (0..side).flat_map(move |x| (y..y + side).map(move |y| ((x * self.side + y) * self.side + z) * self.cell_bytes))
    }

    /// Writes `field` as a shard, flushes the file, and returns the chunks' checksums.
    pub(crate) fn write(self, field: &[u8], file: &mut dyn Write) -> io::Result<Vec<u32>> {
        let (chunks_per_axis, row_bytes, _) = self.sizes();
        let mut chunk = Vec::new();
        let mut index = Vec::new();
        let mut checksums = Vec::new();
        let mut offset = 0;
        for (slab, chunk_in_slab) in itertools::iproduct!(
            field.chunks_exact(field.len() / chunks_per_axis),
            0..chunks_per_axis * chunks_per_axis
        ) {
            chunk.clear();
            self.row_offsets(chunk_in_slab).for_each(|start| chunk.extend_from_slice(&slab[start..start + row_bytes]));
            if self.compressed {
                chunk = zstd::bulk::compress(&chunk, ZSTD_LEVEL)?;
            }
            checksums.push(append_crc32c(&mut chunk));
            file.write_all(&chunk)?;
            index.extend([offset, chunk.len()].into_iter().flat_map(|word| (word as u64).to_le_bytes()));
            offset += chunk.len();
        }
        append_crc32c(&mut index);
        file.write_all(&index)?;

        Ok(checksums)
    }

    /// Reads the whole shard into `field`, checks every byte, and returns the chunks' checksums.
    pub(crate) fn read(self, file: &dyn OpenFile, field: &mut [u8]) -> io::Result<Vec<u32>> {
        let (chunks_per_axis, row_bytes, _) = self.sizes();
        let index = self.read_index(file)?;
        let read_slab = |(slab, entries): (&mut [u8], &[[u64; 2]])| {
            let mut chunk = Vec::new();
            let read_chunk = |(chunk_in_slab, &entry): (usize, &[u64; 2])| {
                let checksum = self.read_chunk(file, entry, &mut chunk)?;
                for (start, bytes) in self.row_offsets(chunk_in_slab).zip(chunk.chunks_exact(row_bytes)) {
                    slab[start..start + row_bytes].copy_from_slice(bytes);
                }
                Ok(checksum)
            };
            entries.iter().enumerate().map(read_chunk).collect::<io::Result<Vec<_>>>()
        };
        let slabs = field
            .par_chunks_exact_mut(field.len() / chunks_per_axis)
            .zip(index.par_chunks_exact(chunks_per_axis * chunks_per_axis));
        Ok(slabs.map(read_slab).collect::<io::Result<Vec<_>>>()?.concat())
    }

    /// Reads and checks only the chunks that overlap the periodic sub-cube with this `corner` and `side`. Returns the
    /// stored checksums of all the shard's chunks.
    pub(crate) fn crop(
        self,
        file: &dyn OpenFile,
        corner: [usize; 3],
        side: usize,
        cube: &mut [u8],
    ) -> io::Result<Vec<u32>> {
        let chunks_per_axis = self.sizes().0;
        let chunk_side = Self::chunk_side(self.side);
        let index = self.read_index(file)?;
        // For each axis, this maps a chunk to its nodes, as pairs of (position in the sub-cube, position in the
        // chunk).
        let [xs, ys, zs] = corner.map(|first| {
            (0..side)
                .map(|i| (i, (first + i) % self.side))
                .map(|(i, node)| (node / chunk_side, (i, node % chunk_side)))
                .into_group_map()
        });
        let mut chunk = Vec::new();
        for ((x, xs), (y, ys), (z, zs)) in itertools::iproduct!(&xs, &ys, &zs) {
            self.read_chunk(file, index[(x * chunks_per_axis + y) * chunks_per_axis + z], &mut chunk)?;
            // Nodes that are neighbours along z in both the chunk and the sub-cube are copied together.
            let rows = zs.chunk_by(|a, b| (a.0 + 1, a.1 + 1) == *b);
            for (x, y, row) in itertools::iproduct!(xs, ys, rows) {
                let to = ((x.0 * side + y.0) * side + row[0].0) * self.cell_bytes;
                let from = ((x.1 * chunk_side + y.1) * chunk_side + row[0].1) * self.cell_bytes;
                let len = row.len() * self.cell_bytes;
                cube[to..][..len].copy_from_slice(&chunk[from..][..len]);
            }
        }
        let stored_checksum = |&[offset, len]: &[u64; 2]| {
            let mut checksum = [0; 4];
            file.read_exact_at(&mut checksum, (offset + len).saturating_sub(4)).map(|()| u32::from_le_bytes(checksum))
        };
        index.iter().map(stored_checksum).collect()
    }

    /// Reads the offset and the length of each chunk, and checks that all the chunks lie within the file.
    fn read_index(self, file: &dyn OpenFile) -> io::Result<Vec<[u64; 2]>> {
        let mut index = vec![0; 16 * self.sizes().0.pow(3) + 4];
        let end = file.size()?.checked_sub(index.len() as u64).ok_or_else(|| damaged("it is truncated"))?;
        file.read_exact_at(&mut index, end)?;
        let index = check_crc32c(&index).ok_or_else(|| damaged("it is truncated, or its index fails its checksum"))?.0;
        let index: Vec<[u64; 2]> = bytemuck::pod_collect_to_vec(index);
        let is_whole = index.iter().all(|&[offset, len]| offset.saturating_add(len) <= end);
        if is_whole { Ok(index) } else { Err(damaged("a chunk is missing")) }
    }

    /// Reads one chunk's cells into `chunk`, and returns its checksum.
    fn read_chunk(self, file: &dyn OpenFile, [offset, len]: [u64; 2], chunk: &mut Vec<u8>) -> io::Result<u32> {
        chunk.resize(len as usize, 0);
        file.read_exact_at(chunk, offset)?;
        let (stored, checksum) = check_crc32c(chunk).ok_or_else(|| damaged("a chunk fails its checksum"))?;
        match self.compressed {
            true => *chunk = zstd::bulk::decompress(stored, self.sizes().2)?,
            false => chunk.truncate(stored.len()),
        }
        if chunk.len() == self.sizes().2 { Ok(checksum) } else { Err(damaged("a chunk has the wrong size")) }
    }
}

/// Appends the CRC-32C of `bytes`, and returns it.
pub(crate) fn append_crc32c(bytes: &mut Vec<u8>) -> u32 {
    let checksum = crc32c::crc32c(bytes);
    bytes.extend(checksum.to_le_bytes());
    checksum
}

/// Writes an array that is one small chunk, and so needs no shard. Returns its checksum.
pub(super) fn write_lone_chunk(values: &[u8], file: &mut dyn Write) -> io::Result<Vec<u32>> {
    let mut chunk = values.to_vec();
    let checksum = append_crc32c(&mut chunk);
    file.write_all(&chunk).map(|()| vec![checksum])
}

/// Reads and checks what [`write_lone_chunk`] wrote, and returns its checksum.
pub(super) fn read_lone_chunk(file: &dyn OpenFile, values: &mut [u8]) -> io::Result<Vec<u32>> {
    let mut chunk = vec![0; values.len() + size_of::<u32>()];
    if file.size()? != chunk.len() as u64 {
        return Err(damaged("it has the wrong size"));
    }
    file.read_exact_at(&mut chunk, 0)?;
    let (stored, checksum) = check_crc32c(&chunk).ok_or_else(|| damaged("it fails its checksum"))?;
    values.copy_from_slice(stored);
    Ok(vec![checksum])
}

fn check_crc32c(bytes: &[u8]) -> Option<(&[u8], u32)> {
    let (data, &checksum) = bytes.split_last_chunk()?;
    let checksum = u32::from_le_bytes(checksum);
    (crc32c::crc32c(data) == checksum).then_some((data, checksum))
}

fn damaged(cause: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, cause)
}
