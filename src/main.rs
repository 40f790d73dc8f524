//! The `psistream` command.

use mimalloc::MiMalloc;
use psistream::BoundedAllocator;

// mimalloc reuses freed fields and backs them with huge pages, where the system's allocator would
// fault each one in afresh.
#[global_allocator]
static ALLOCATOR: BoundedAllocator<MiMalloc> = BoundedAllocator::new(MiMalloc);

fn main() -> std::process::ExitCode {
    ALLOCATOR.enforce();
    psistream::command_line()
}
