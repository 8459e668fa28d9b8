//! Prints the C header of the crate in the folder that the first argument names.

use cbindgen::{Builder, Config};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let folder = std::env::args().nth(1).ok_or("usage: cbindgen-header FOLDER")?;
    let config = Config::from_file(format!("{folder}/cbindgen.toml"))?;
    Builder::new().with_config(config).with_src(format!("{folder}/src/lib.rs")).generate()?.write(std::io::stdout());
    Ok(())
}
