// It reuses freed fields and backs them with huge pages, where the system's allocator would fault
// each one in afresh.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    psistream::cli::main()
}
