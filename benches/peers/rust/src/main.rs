//! Serves the benchmark's Rust peers on one CPU thread: `rust-peers DEVICE THREADS LIBRARY...`. See ../../README.md.

#[path = "../../../speed/rig/host_buffer.rs"]
mod host_buffer;
mod libraries;

use host_buffer::HostBuffer;
use libraries::Call;
use std::{collections::HashMap, fmt::Write, time::Instant};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// The fields of a `setup` request that these libraries use: they take one input, and the CPU has one slot.
#[derive(Clone, Default)]
pub struct Work {
    op: String,
    from: String,
    to: String,
    shape: Vec<usize>,
    offset: usize,
    strides: Vec<usize>,
    bytes: usize,
    windows: Vec<usize>,
    pattern: String,
}

impl Work {
    fn parse(request: &str) -> Result<Self> {
        let numbers =
            |text: &str| -> Result<Vec<usize>> { text.split(',').map(|number| Ok(number.parse()?)).collect() };
        let [op, from, to, shape, inputs, _, bytes, windows, pattern] = request.splitn(9, ' ').collect::<Vec<_>>()[..]
        else {
            return Err("too few fields".into());
        };
        let input = numbers(inputs.split('/').next().unwrap_or(inputs))?;
        let [op, from, to, pattern] = [op, from, to, pattern].map(String::from);
        let (shape, bytes, windows) = (numbers(shape)?, bytes.parse()?, numbers(windows)?);
        Ok(Self { op, from, to, shape, offset: input[0], strides: input[1..].into(), bytes, windows, pattern })
    }

    fn len(&self) -> usize {
        self.shape.iter().product()
    }
}

#[derive(Default)]
struct Server {
    source: HostBuffer,
    target: HostBuffer,
    /// The pattern in the source, and how many bytes of it.
    filled: (String, usize),
    calls: HashMap<String, Box<dyn Call>>,
}

impl Server {
    fn setup(&mut self, library: &str, work: &Work) -> Result<String> {
        self.calls.remove(library);
        if self.source.bytes().len() < work.bytes {
            (self.source, self.target, self.filled) = Default::default();
            (self.source, self.target) = (HostBuffer::new(work.bytes), HostBuffer::new(work.bytes));
        }
        if self.filled.0 != work.pattern || self.filled.1 < work.bytes {
            let period = std::fs::read(&work.pattern)?;
            for piece in self.source.bytes()[..work.bytes].chunks_mut(period.len()) {
                piece.copy_from_slice(&period[..piece.len()]);
            }
            self.filled = (work.pattern.clone(), work.bytes);
        }
        let Some(mut call) = libraries::find(library, work, self.source.bytes())? else { return Ok("cannot".into()) };
        self.target.bytes()[..work.bytes].fill(0xa5);
        call.run(self.source.bytes(), self.target.bytes())?;
        let mut reply = "ok ".to_owned();
        for window in work.windows.chunks(2) {
            call.window(self.target.bytes(), window[0]..window[1])?
                .iter()
                .try_for_each(|byte| write!(reply, "{byte:02x}"))?;
        }
        self.calls.insert(library.into(), call);
        Ok(reply)
    }

    fn time(&mut self, library: &str, calls: usize) -> Result<String> {
        let call = self.calls.get_mut(library).ok_or("nothing is set up")?;
        let started = Instant::now();
        (0..calls).try_for_each(|_| call.run(self.source.bytes(), std::hint::black_box(self.target.bytes())))?;
        Ok(format!("ok {}", started.elapsed().as_secs_f64()))
    }

    fn answer(&mut self, line: &str) -> Result<String> {
        match line.splitn(3, ' ').collect::<Vec<_>>()[..] {
            ["setup", library, request] => self.setup(library, &Work::parse(request)?),
            ["time", library, calls] => self.time(library, calls.parse()?),
            _ => Err("unknown request".into()),
        }
    }
}

fn version(library: &str) -> &'static str {
    let name = format!("name = \"{}\"", if library == "candle" { "candle-core" } else { library });
    let entry = include_str!("../Cargo.lock").lines().skip_while(|line| *line != name).nth(1);
    entry.and_then(|line| line.split('"').nth(1)).unwrap_or("of unknown version")
}

fn main() -> Result<()> {
    std::env::args().skip(3).for_each(|library| println!("= have {library} {}", version(&library)));
    println!("= ready");
    let mut server = Server::default();
    for line in std::io::stdin().lines() {
        println!("= {}", server.answer(&line?).unwrap_or_else(|error| format!("failed {error}")));
    }
    Ok(())
}
