//! The `thence` binary.

// mimalloc keeps freed pages for the next part of the input, where the system's allocator would
// fault them in again.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    thence_cli::main(std::env::args_os()).into()
}
