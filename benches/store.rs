//! Our half of `benches/store.py`: writes and reads snapshots durably, and prints the seconds of each.

use std::time::Instant;

use psistream::field::{Grid, Precision};
use psistream::store::{Frame, Group, Storage, Values};
use rand::{RngExt, SeedableRng};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [path, side, count] = &arguments[..] else {
        println!("run this through benches/store.py");
        return Ok(());
    };
    let (grid, count) = (Grid::new(side.parse()?, 1.0), count.parse()?);
    let mut random = rand_pcg::Pcg64Mcg::seed_from_u64(0);
    let frame =
        Frame([2, 1].map(|parts| Values::F32((0..parts * grid.cells()).map(|_| random.random()).collect())).into());
    let group = Group { path: path.into(), grid, precision: Precision::F32, storage: Storage::default() };
    group.create(&vec![0.1; count], serde_json::json!({}))?;

    let (mut writes, mut reads, mut checksums) = (Vec::new(), Vec::new(), Vec::new());
    for snapshot in 0..count {
        let began = Instant::now();
        checksums.push(group.write(snapshot, &frame)?);
        writes.push(began.elapsed().as_secs_f64());
    }
    for (snapshot, checksum) in checksums.iter().enumerate() {
        let began = Instant::now();
        let read = group.read(snapshot, checksum)?;
        reads.push(began.elapsed().as_secs_f64());
        assert!(read == frame);
    }
    println!("{}", serde_json::json!({ "write": writes, "read": reads }));
    Ok(())
}
