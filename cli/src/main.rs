//! The `castiron` command.

mod arguments;
mod checkpoint;
mod convert;
mod error;
mod info;
mod output;
mod scales;

use arguments::Command;
use error::{Error, Result};
use std::io::{self, Write};
use std::process::ExitCode;

const _: () = assert!(cfg!(target_endian = "little"), "safetensors data is little-endian, and is used as it lies");

fn run() -> Result<()> {
    let text = match arguments::parse(lexopt::Parser::from_env())? {
        Command::Help => include_str!("help.txt").into(),
        Command::Version => format!("{VERSION}\n"),
        Command::Info => info::report(),
        Command::Convert(options) => convert::run(&options)?,
    };
    match print(io::stdout().lock(), &text) {
        // A reader that has seen enough, such as `head`, is no failure.
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(Error::Print(error)),
        _ => Ok(()),
    }
}

const VERSION: &str = concat!("castiron ", env!("CARGO_PKG_VERSION"));

/// Names come from files, so their control characters must not reach the terminal.
fn print(mut stream: impl Write, text: &str) -> io::Result<()> {
    stream.write_all(text.replace(|letter: char| letter.is_control() && letter != '\n', "\u{fffd}").as_bytes())?;
    stream.flush()
}

fn main() -> ExitCode {
    let Err(error) = run() else { return ExitCode::SUCCESS };
    // There is nowhere left to report a failure of this.
    let _ = print(io::stderr().lock(), &format!("error: {error}\n"));
    ExitCode::from(error.exit_code())
}
