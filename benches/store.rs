//! Our half of `benches/store.py`: writes and reads snapshots durably, and prints the seconds of each.

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [path, side, count] = &arguments[..] else {
        println!("run this through benches/store.py");
        return Ok(());
    };
    let [writes, reads] = psistream::time_store(path.as_ref(), side.parse()?, count.parse()?)?;
    println!("{}", serde_json::json!({ "write": writes, "read": reads }));
    Ok(())
}
