//! The `castiron` command, as a function for its own `main` and for the Python package.

mod arguments;
mod checkpoint;
mod convert;
mod error;
mod formats;
mod info;
mod output;
mod text;

use arguments::Command;
use error::{Error, Result};
use std::ffi::OsString;
use std::io::{self, Write};
use text::Lines;

const _: () = assert!(cfg!(target_endian = "little"), "safetensors data is little-endian, and is used as it lies");

fn run(parser: lexopt::Parser) -> Result<()> {
    let text = match arguments::parse(parser)? {
        Command::Help => Lines::of(include_str!("help.txt")),
        Command::Version => Lines::of(VERSION),
        Command::Info { path: None, .. } => Lines::of(&info::devices()),
        Command::Info { path: Some(path), verbose } => info::describe(&path, verbose)?,
        Command::Convert(options) => convert::run(&options)?,
    };
    match print(io::stdout().lock(), &text) {
        // A reader that has seen enough, such as `head`, is no failure.
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(Error::Print(error)),
        _ => Ok(()),
    }
}

const VERSION: &str = concat!("castiron ", env!("CARGO_PKG_VERSION"));

fn print(mut stream: impl Write, text: &Lines) -> io::Result<()> {
    stream.write_all(text.to_string().as_bytes())?;
    stream.flush()
}

/// Runs the command with the arguments that follow its name, and gives its exit code.
///
/// It takes over the process's signals, so the process should end when this returns.
pub fn main(arguments: impl IntoIterator<Item = OsString>) -> u8 {
    let Err(error) = run(lexopt::Parser::from_args(arguments)) else { return 0 };
    // There is nowhere left to report a failure of this.
    let _ = print(io::stderr().lock(), &error.lines());
    error.exit_code()
}
