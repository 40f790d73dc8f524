use mimalloc::MiMalloc;
use psistream::memory::Bounded;

// mimalloc reuses freed fields and backs them with huge pages, where the system's allocator would
// fault each one in afresh.
#[global_allocator]
static ALLOCATOR: Bounded<MiMalloc> = Bounded::new(MiMalloc);

fn main() -> std::process::ExitCode {
    ALLOCATOR.enforce();
    psistream::cli::main()
}
