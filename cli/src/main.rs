//! The `castiron` command.

fn main() -> std::process::ExitCode {
    castiron_cli::main(std::env::args_os().skip(1)).into()
}
