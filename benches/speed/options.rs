//! The command line.

use crate::Result;
use std::path::PathBuf;

pub const HELP: &str = "\
usage: cargo bench -- [FILTER...] [OPTIONS]

A row runs if its name contains any FILTER, such as `f32 to bf16`, `transpose` or `fused`. ^ and $ anchor it.
Shapes from models start with `model`, the permutations of HPTT with `hptt`, a transformer's work on N tokens with
`layer N`, and work on many tensors with `list`. With no FILTER, CUDA runs all of those, the CPU the last two, and other
devices none.

  --device LIST    cpu-one, cpu-all, cpu (both), cuda[:N], wgpu[:N], opencl[:N]. Default: CASTIRON_DEVICES, or all found
  --size LIST      elements, each a power of two from 1Ki to 1Gi, or `all`. Default: the sizes that have targets.
                   Rows with given shapes are cut down to the largest
  --skip FILTER    leave out these rows. May be repeated
  --part I/N       only every Nth row from the Ith on, counting from 0, and no transfers or latencies
  --all-pairs      add the rest of the 529 casts, and their heat map. Only peers named by --peers run them
  --peers LIST     only these libraries, or `none`. Default: all that are installed, but no torch.compile on `hptt`
                   and `list`
  --time SECONDS   how long to sample each contender in each row. Default: 0.15
  --check          run every row once at a small size and check it; time nothing
  --check-full     the same at the sizes that are timed, which fills the caches of compiled kernels
  --count          check each row at 4Mi, and report what the simulator counts. scripts/count-kernels sets that up
  --sweep NAME=A,B run once with each value of a tuning constant, and compare
  --out FOLDER     where results.json and the charts go. Default: target/speed
  --from PATH      report an earlier results.json, or all below a folder, and measure nothing. May be repeated
  --page FILE      rewrite the measured parts of a Markdown page, and measurements.md and images/ beside it
";

#[derive(Default)]
pub struct Options {
    /// The arguments as given, less `--bench`.
    args: Vec<String>,
    filters: Vec<String>,
    skipped: Vec<String>,
    /// Which part of how many.
    pub part: Option<(usize, usize)>,
    pub devices: Option<Vec<String>>,
    pub sizes: Option<Vec<usize>>,
    pub all_pairs: bool,
    peers: Option<Vec<String>>,
    pub seconds: f64,
    pub only_checks: bool,
    pub checks_full_sizes: bool,
    pub counts: bool,
    pub sweep: Option<String>,
    pub out: PathBuf,
    pub from: Vec<PathBuf>,
    pub page: Option<PathBuf>,
    /// The device, in a process that the harness started to time one call.
    pub first_call: Option<String>,
    /// In a process that the harness started to compile its part of the casts.
    pub only_compiles: bool,
    pub wants_help: bool,
}

impl Options {
    pub fn parse(args: &[String]) -> Result<Self> {
        let list = |text: &str| text.split(',').map(|item| item.trim().to_owned()).collect::<Vec<_>>();
        let args: Vec<_> = args.iter().filter(|arg| *arg != "--bench").cloned().collect();
        let mut options = Self {
            args: args.clone(),
            devices: std::env::var("CASTIRON_DEVICES").ok().map(|names| list(&names)),
            seconds: 0.15,
            out: "target/speed".into(),
            ..Self::default()
        };
        let mut args = args.into_iter();
        while let Some(arg) = args.next() {
            let mut value = || args.next().ok_or_else(|| format!("{arg} needs a value; see --help"));
            match arg.as_str() {
                "--device" => options.devices = Some(list(&value()?)),
                "--size" => options.sizes = Some(parse_sizes(&value()?)?),
                "--all-pairs" => options.all_pairs = true,
                "--peers" => options.peers = Some(list(&value()?)),
                "--time" => {
                    let seconds = value()?.parse().ok().filter(|seconds| (0.0..=60.0).contains(seconds));
                    options.seconds = seconds.ok_or("--time takes a number of seconds from 0 to 60")?;
                }
                "--check" => options.only_checks = true,
                "--check-full" => (options.only_checks, options.checks_full_sizes) = (true, true),
                "--skip" => options.skipped.push(value()?),
                "--part" => options.part = Some(parse_part(&value()?).ok_or("--part takes I/N, with I less than N")?),
                "--count" => (options.only_checks, options.counts) = (true, true),
                "--sweep" => options.sweep = Some(value()?),
                "--out" => options.out = value()?.into(),
                "--from" => options.from.push(value()?.into()),
                "--page" => options.page = Some(value()?.into()),
                "--first-call" => options.first_call = Some(value()?),
                "--compile" => options.only_compiles = true,
                "--help" | "-h" => options.wants_help = true,
                unknown if unknown.starts_with('-') => return Err(format!("no option {unknown}; see --help").into()),
                _ => options.filters.push(arg),
            }
        }
        Ok(options)
    }

    /// The arguments, less some options and their values.
    pub fn args_without(&self, options: &[&str]) -> Vec<String> {
        let mut args = self.args.clone();
        while let Some(at) = args.iter().position(|arg| options.contains(&arg.as_str())) {
            args.drain(at..args.len().min(at + 2));
        }
        args
    }

    pub fn selects(&self, row: &str) -> bool {
        let anchored = format!("^{row}$");
        let matches = |filters: &[String]| filters.iter().any(|filter| anchored.contains(filter));
        (!self.has_filters() || matches(&self.filters)) && !matches(&self.skipped)
    }

    pub fn has_filters(&self) -> bool {
        !self.filters.is_empty()
    }

    pub fn names_peers(&self) -> bool {
        self.peers.is_some()
    }

    pub fn selects_peer(&self, library: &str) -> bool {
        self.peers.as_ref().is_none_or(|peers| peers.iter().any(|peer| peer == library))
    }
}

fn parse_part(text: &str) -> Option<(usize, usize)> {
    let (part, parts) = text.split_once('/')?;
    Some((part.parse().ok()?, parts.parse().ok()?)).filter(|(part, parts)| part < parts)
}

const UNITS: [(&str, u32); 3] = [("Gi", 30), ("Mi", 20), ("Ki", 10)];

fn parse_sizes(text: &str) -> Result<Vec<usize>> {
    if text == "all" {
        return Ok([10, 14, 18, 22, 26, 28, 30].map(|log| 1 << log).into());
    }
    let parse = |size: &str| {
        let unit = UNITS.iter().find_map(|&(unit, log)| Some((size.strip_suffix(unit)?, log)));
        let (digits, log) = unit.unwrap_or((size, 0));
        let len = digits.parse::<usize>().ok().and_then(|count| count.checked_mul(1 << log));
        len.filter(|len| len.is_power_of_two() && (1 << 10..=1 << 30).contains(len))
            .ok_or_else(|| format!("`{size}` is not a power of two from 1Ki to 1Gi").into())
    };
    text.split(',').map(parse).collect()
}

/// A size as `--size` takes it.
pub fn size_name(len: usize) -> String {
    UNITS.iter().find(|(_, log)| len >> log > 0).map_or(len.to_string(), |(unit, log)| format!("{}{unit}", len >> log))
}
