//! Other libraries, each in a process that does the same work on the same data. benches/peers/README.md has the protocol.

use crate::Result;
use crate::check::Sample;
use crate::data::{Pattern, unpack};
use crate::options::Options;
use crate::record::{Group, Kind, Peer, Section};
use crate::rig::{Rig, Rotation};
use crate::steps::{Step, Values};
use crate::work::{View, Work};
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};

pub struct Process {
    child: Child,
    replies: BufReader<ChildStdout>,
    libraries: Vec<String>,
}

impl Process {
    pub fn start(mut command: Command) -> Result<Self> {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let replies = BufReader::new(child.stdout.take().ok_or("no pipe")?);
        Ok(Self { child, replies, libraries: Vec::new() })
    }

    /// The first word of the next reply, and the rest. Libraries may print lines of their own in between.
    pub fn reply(&mut self) -> Result<(String, String)> {
        for line in (&mut self.replies).lines() {
            if let Some((word, rest)) =
                line?.strip_prefix("= ").map(|reply| reply.split_once(' ').unwrap_or((reply, "")))
            {
                return Ok((word.into(), rest.into()));
            }
        }
        Err("its process ended".into())
    }

    pub fn ask(&mut self, request: &str) -> Result<(String, String)> {
        writeln!(self.child.stdin.as_ref().ok_or("no pipe")?, "{request}")?;
        self.reply()
    }
}

impl Drop for Process {
    /// Waiting closes its input first, which ends it.
    fn drop(&mut self) {
        _ = self.child.wait();
    }
}

pub struct Peers {
    processes: Vec<Process>,
    scratch: tempfile::TempDir,
    /// By `--peers`.
    are_named: bool,
}

/// benches/peers, or its copy in a bundle.
fn folder() -> PathBuf {
    std::env::var_os("CASTIRON_PEERS")
        .map_or(Path::new(env!("CARGO_MANIFEST_DIR")).join("benches/peers"), PathBuf::from)
}

pub fn python_script(name: &str) -> Command {
    let mut python = Command::new(std::env::var_os("PYTHON").unwrap_or("python3".into()));
    python.arg(folder().join("python").join(name));
    python
}

/// The programs that serve a rig: their libraries, their command, and how to install them.
fn programs(rig: &dyn Rig) -> Vec<(&'static [&'static str], Command, String)> {
    let python = python_script("serve.py");
    let install_python = "install Python 3, or set PYTHON".to_owned();
    let built = |libraries: &'static [&str], name: &str| {
        let remedy = format!("run `{} {name}`", folder().join("build").display());
        (libraries, Command::new(folder().join("bin").join(name)), remedy)
    };
    match rig.kind() {
        Kind::Cpu if rig.threads() > 1 => vec![(&["torch", "torchao"], python, install_python)],
        Kind::Cpu => vec![
            built(&["half", "candle", "ndarray"], "rust"),
            (&["numpy", "torch", "torchao"], python, install_python),
        ],
        Kind::Cuda => {
            vec![built(&["cub"], "cub"), (&["torch", "torch.compile", "torchao", "cupy"], python, install_python)]
        }
        Kind::Portable => Vec::new(),
    }
}

fn list(values: impl IntoIterator<Item = usize>) -> String {
    values.into_iter().map(|value| value.to_string()).collect::<Vec<_>>().join(",")
}

fn windows(sample: &Sample) -> String {
    list(sample.windows.iter().flat_map(|window| [window.start, window.end]))
}

impl Peers {
    /// Starts those that are installed, and notes the others.
    pub fn find(rig: &dyn Rig, options: &Options, section: &mut Section) -> Result<Self> {
        let mut peers = Self { processes: Vec::new(), scratch: tempfile::tempdir()?, are_named: options.names_peers() };
        if rig.is_simulated() {
            return Ok(peers);
        }
        for (libraries, mut command, remedy) in programs(rig) {
            let wanted: Vec<_> = libraries.iter().copied().filter(|library| options.selects_peer(library)).collect();
            if wanted.is_empty() {
                continue;
            }
            command.arg(rig.device().to_string()).arg(rig.threads().to_string()).args(&wanted);
            if let Err(error) = peers.start(command, section) {
                section.notes.push(format!("left out {}: {error}; {remedy}", wanted.join(", ")));
            }
        }
        Ok(peers)
    }

    fn start(&mut self, command: Command, section: &mut Section) -> Result<()> {
        let mut process = Process::start(command)?;
        loop {
            match process.reply()? {
                (word, library) if word == "have" => {
                    process.libraries.extend(library.split(' ').next().map(String::from));
                    section.peers.push(library);
                }
                (word, why) if word == "lack" => section.notes.push(format!("left out {why}")),
                _ => break,
            }
        }
        self.processes.push(process);
        Ok(())
    }

    /// Has each library that can do the work do it once, and compares the results.
    pub fn set_up(
        &mut self,
        group: Group,
        work: &Work,
        rotation: &Rotation,
        pattern: &Pattern,
        sample: &Sample,
    ) -> Result<Vec<Peer>> {
        let file = self.scratch.path().join(pattern.dtype.name());
        if !self.processes.is_empty() && !file.exists() {
            std::fs::write(&file, pattern.bytes())?;
        }
        let view = |view: &View| list(std::iter::once(view.offset).chain(view.strides.iter().copied()));
        let request = [
            format!("{} {} {}", work.op.name(), work.from, work.to),
            list(work.shape().iter().copied()),
            work.inputs.iter().map(view).collect::<Vec<_>>().join("/"),
            format!("{} {}", rotation.slots, rotation.slot_bytes),
            windows(sample),
            file.display().to_string(),
        ]
        .join(" ");
        Ok(self.ask_each(group, "setup", &request, sample))
    }

    /// The same for a step. The peers allocate the outputs that are only written.
    pub fn set_up_step(
        &mut self,
        group: Group,
        step: &Step,
        rotation: &Rotation,
        patterns: &[Pattern],
        sample: &Sample,
    ) -> Result<Vec<Peer>> {
        let mut operands = Vec::new();
        let given = step.operands().zip(patterns).filter(|(operand, _)| !matches!(operand.values, Values::None));
        for (operand, pattern) in given.filter(|_| !self.processes.is_empty()) {
            std::fs::write(self.scratch.path().join(operands.len().to_string()), pattern.bytes())?;
            operands.push(format!("{}:{}", operand.dtype, list(operand.shape.iter().copied())));
        }
        let (operands, folder) = (operands.join("/"), self.scratch.path().display());
        let request = format!("{} {operands} {} {} {folder}", step.name, rotation.slots, windows(sample));
        Ok(self.ask_each(group, "step", &request, sample))
    }

    fn ask_each(&mut self, group: Group, verb: &str, request: &str, sample: &Sample) -> Vec<Peer> {
        let takes_part = |library: &String| match library.as_str() {
            "torch" => true,
            // Each of these would take it a minute or more.
            "torch.compile" => self.are_named || !matches!(group, Group::Hptt | Group::List),
            _ => !group.has_given_shapes(),
        };
        let mut peers = Vec::new();
        self.processes.retain_mut(|process| {
            process.libraries.clone().into_iter().filter(takes_part).all(|library| {
                match process.ask(&format!("{verb} {library} {request}")) {
                    Ok((word, hex)) if word == "ok" => {
                        let byte = |digits: &[u8]| u8::from_str_radix(str::from_utf8(digits).ok()?, 16).ok();
                        let bytes: Vec<u8> = hex.as_bytes().chunks(2).map_while(byte).collect();
                        peers.push(Peer {
                            library,
                            timing: None,
                            differs: sample.difference(&unpack(sample.dtype, &bytes)),
                        });
                    }
                    Ok((word, _)) if word == "cannot" => {}
                    Ok((_, why)) => println!("  {library} failed on the next row: {why}"),
                    Err(error) => {
                        println!("  left out {} from here on: {error}", process.libraries.join(", "));
                        peers.retain(|peer| !process.libraries.contains(&peer.library));
                        return false;
                    }
                }
                true
            })
        });
        peers
    }

    fn ask(&mut self, verb: &str, library: &str, calls: usize) -> Result<String> {
        let process = self.processes.iter_mut().find(|process| process.libraries.iter().any(|name| name == library));
        match process.ok_or("no such peer")?.ask(&format!("{verb} {library} {calls}"))? {
            (word, reply) if word == "ok" => Ok(reply),
            (_, why) => Err(format!("{library}: {why}").into()),
        }
    }

    /// Whether a library could record so many calls of the work last set up as a graph, which `time` then replays.
    pub fn capture(&mut self, library: &str, calls: usize) -> bool {
        self.ask("capture", library, calls)
            .inspect_err(|error| println!("  no graph for the next row: {error}"))
            .is_ok()
    }

    /// The seconds that a library takes to do the work last set up so many times.
    pub fn time(&mut self, library: &str, calls: usize) -> Result<f64> {
        Ok(self.ask("time", library, calls)?.parse()?)
    }
}
