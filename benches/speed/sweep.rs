//! Running the benchmark once for each value of a tuning constant. The library reads them once, so each gets a process.

use crate::Result;
use crate::options::{Options, size_name};
use crate::record::Run;
use std::process::{Command, Stdio};

pub fn run(sweep: &str, options: &Options) -> Result<()> {
    let (name, values) = sweep.split_once('=').ok_or("--sweep takes NAME=A,B,…")?;
    let values: Vec<usize> =
        values.split(',').map(str::parse).collect::<Result<_, _>>().map_err(|_| "--sweep takes whole numbers")?;
    let args = options.args_without(&["--sweep", "--page", "--out"]);
    let held = std::env::var("CASTIRON_TUNE").unwrap_or_default();
    let mut runs = Vec::new();
    for value in &values {
        let out = options.out.join(format!("{name}={value}"));
        let status = Command::new(std::env::current_exe()?)
            .args(&args)
            .args(["--bench", "--peers", "none", "--out"])
            .arg(&out)
            .env("CASTIRON_TUNE", format!("{name}={value},{held}"))
            .stdout(Stdio::null())
            .status()?;
        if !status.success() {
            return Err(format!("the run with {name}={value} failed; see {}", out.display()).into());
        }
        runs.push(Run::read(&out.join("results.json"))?);
    }
    println!("Speed over a plain copy's, by {name}. A name that the library does not read changes nothing.");
    for (index, section) in runs[0].sections.iter().enumerate() {
        println!("\n{:<40}{}", section.device, values.iter().map(|value| format!("{value:>11}")).collect::<String>());
        for row in &section.rows {
            let cell = |run: &Run| {
                let same = run.sections[index].row(&row.name, row.elements);
                same.and_then(|row| row.ratio()).map_or(format!("{:>11}", "untimed"), |ratio| format!("{ratio:>11.3}"))
            };
            println!("{:<34}{:>6}{}", row.name, size_name(row.elements), runs.iter().map(cell).collect::<String>());
        }
    }
    Ok(())
}
