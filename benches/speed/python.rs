//! The Python package, with PyTorch's own operation as the baseline. benches/peers/python/binding.py has the work.

use crate::options::Options;
use crate::peers::{Process, python_script};
use crate::record::{Group, Kind, Peer, Row};
use crate::rig::Rig;
use crate::targets::{CPU_LARGE, CUDA_LARGE};
use crate::{Result, report::Journal, timing};

/// How the names start of the rows that measure the host time of a warm call.
pub const CALL: &str = "python call ";
const SMALL: usize = 1024;
const CALLS: [&str; 9] = [
    "cast",
    "cast into",
    "clip in place",
    "clip to changing bounds",
    "add",
    "sum",
    "rms_norm",
    "softmax",
    "quantize fp8 row",
];
const CASTS: [&str; 4] = ["f32 to bf16", "f32 to f8e4m3", "bf16 to f8e4m3", "f8e4m3 to f32"];

pub fn run(rig: &dyn Rig, options: &Options, journal: &mut Journal<'_>) -> Result<()> {
    let is_cuda = rig.kind() == Kind::Cuda;
    let calls = CALLS.iter().filter(|_| is_cuda || rig.threads() == 1).map(|name| (format!("{CALL}{name}"), SMALL));
    let large = if is_cuda { CUDA_LARGE } else { CPU_LARGE };
    let casts = CASTS.map(|types| (format!("python cast {types}"), if options.only_checks { SMALL } else { large }));
    let rows: Vec<_> = calls.chain(casts).filter(|(name, _)| options.selects(name)).collect();
    if rows.is_empty() || rig.kind() == Kind::Portable || rig.is_simulated() || !options.selects_peer("torch") {
        return Ok(());
    }
    let mut command = python_script("binding.py");
    command.args([rig.device().to_string(), rig.threads().to_string()]);
    let started = Process::start(command).and_then(|mut process| answer(process.reply()).map(|_| process));
    let mut process = match started {
        Ok(process) => process,
        Err(error) => {
            journal.note(format!("left out the Python package: {error}; run `pip install ./python torch ml_dtypes`"));
            return Ok(());
        }
    };
    for (name, len) in rows {
        let mut row = Row::new(&name, Group::Latency, len, 0);
        let outcome = answer(process.ask(&format!("setup {len} {name}"))).and_then(|peers| {
            let peer = |library: &str| Peer { library: library.into(), timing: None, differs: None };
            row.peers = peers.split_whitespace().map(peer).collect();
            let time = |who, calls| Ok(answer(process.ask(&format!("time {calls} {who}")))?.parse()?);
            timing::measure(&mut row, rig.is_timed(options).then_some(options.seconds), time)
        });
        journal.add(row, outcome)?;
    }
    Ok(())
}

fn answer(reply: Result<(String, String)>) -> Result<String> {
    reply.and_then(|(word, rest)| if word == "ok" { Ok(rest) } else { Err(rest.into()) })
}
