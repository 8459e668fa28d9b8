//! Counts what some work does on the simulator, and what ptxas makes of its kernels.

use crate::common::device;
use crate::common::process::{Child, has_simulator, is_child};
use crate::machine_code::{has_tools, number_before, output_of};
use castiron::{Device, Tensor, bf16};
use serde_json::Value;
use std::path::{Path, PathBuf};
use std::process::Command;

/// The simulator affords only small tensors. This gives them the forms of large ones.
pub const AS_IF_LARGE: &str = "cuda_few_chunks=0,cuda_spread_below=0";

pub fn gpu() -> &'static Device {
    device("cuda").unwrap()
}

pub fn sample(shape: &[usize], device: &Device) -> Tensor<bf16> {
    let mut rng = fastrand::Rng::with_seed(shape.len() as u64);
    let values = (0..shape.iter().product()).map(|_| bf16::from_f32(rng.f32() * 8.0 - 4.0)).collect();
    Tensor::from_vec(values, shape).unwrap().to_device(device).unwrap()
}

/// In the parent, runs the test as a child with this tuning, whose modules are dumped, and says to stop.
pub fn is_metered(tuning: &str) -> bool {
    if !is_child() && has_simulator() && has_tools() {
        let folder = tempfile::tempdir().unwrap();
        let settings = [("CUDASIM_DUMP", folder.path().to_str().unwrap()), ("CASTIRON_TUNE", tuning)];
        print!("{}", Child::run(&settings).output);
    }
    is_child()
}

pub struct Counts {
    pub launches: Vec<Value>,
    /// Of the kernels that it was the first to load.
    pub kernels: Vec<MachineCode>,
}

pub fn count<T>(work: impl FnOnce() -> castiron::Result<T>) -> Counts {
    let [log, dump] = ["CUDASIM_LOG", "CUDASIM_DUMP"].map(|name| PathBuf::from(std::env::var_os(name).unwrap()));
    let look = || {
        gpu().synchronize().unwrap();
        (
            std::fs::read_to_string(&log).unwrap(),
            Vec::from_iter(dump.read_dir().unwrap().map(|entry| entry.unwrap().path())),
        )
    };
    let (before, known) = look();
    work().unwrap();
    let (after, modules) = look();
    let events = after[before.len()..].lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    Counts {
        launches: events.filter(|event| event["event"] == "launch").collect(),
        kernels: modules
            .iter()
            .filter(|module| !known.contains(module))
            .map(|module| MachineCode::new(module))
            .collect(),
    }
}

impl Counts {
    pub fn total(&self, pointer: &str) -> f64 {
        self.launches.iter().map(|launch| launch.pointer(pointer).unwrap().as_f64().unwrap()).sum()
    }

    pub fn sector_bytes(&self) -> f64 {
        32.0 * (self.total("/loads/sectors") + self.total("/stores/sectors"))
    }

    /// By all threads together.
    pub fn ptx_instructions(&self) -> f64 {
        32.0 * self.total("/warp_instructions")
    }

    /// The same for one launch, unless earlier work took its kernel. Its loads tell how often its loops ran.
    pub fn machine_instructions(&self) -> Option<f64> {
        let ([_], [kernel]) = (&self.launches[..], &self.kernels[..]) else { return None };
        let threads = self.total("/grid/0") * self.total("/block/0");
        let (looped, once): (Vec<_>, Vec<_>) = kernel.path.iter().partition(|step| step.is_in_loop);
        let loads = |steps: &[&Instruction]| steps.iter().filter(|step| step.text.contains("LDG.")).count() as f64;
        let rounds = (32.0 * self.total("/loads/requests") / threads - loads(&once)) / loads(&looped).max(1.0);
        Some(threads * (once.len() as f64 + rounds.max(1.0) * looped.len() as f64))
    }

    #[track_caller]
    pub fn assert_no_waste(&self, what: &str) {
        let wastes = ["/local_accesses", "/bank_conflicts", "/fusable_float_ops"];
        assert_eq!(wastes.map(|field| self.total(field)), [0.0; 3], "{what}: {wastes:?}");
    }
}

pub struct Instruction {
    pub text: String,
    is_in_loop: bool,
}

/// A kernel on sm_90.
pub struct MachineCode {
    pub registers: usize,
    /// What a thread runs on ordinary values: the shortest of the ways that move the most data and call no subroutine.
    pub path: Vec<Instruction>,
}

impl MachineCode {
    /// Fails on a spill.
    fn new(module: &Path) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let cubin = folder.path().join("cubin");
        let report = output_of(Command::new("ptxas").args(["-v", "-arch=sm_90", "-o"]).args([&cubin, module]));
        let mut frames = report.lines().filter(|line| line.contains("stack frame"));
        assert!(frames.all(|line| line.trim().starts_with("0 bytes stack")), "{report}");
        let listing = output_of(Command::new("cuobjdump").arg("-sass").arg(&cubin));
        let all =
            Vec::from_iter(listing.lines().filter_map(|line| Some(line.split_once("*/")?.1.split_once(';')?.0.trim())));
        // ptxas 13.0 can turn a narrow store of a float's bits into a conversion, which the simulator does not see.
        let rounds_to_integers = std::fs::read_to_string(module).unwrap().contains("i.s32.f32");
        assert!(rounds_to_integers || !listing.contains("F2I"), "{listing}");

        let loops = Vec::from_iter((0..all.len()).filter_map(|at| Some(target(all[at]).filter(|&to| to < at)?..=at)));
        let step =
            |at: usize| Instruction { text: all[at].into(), is_in_loop: loops.iter().any(|it| it.contains(&at)) };
        Self { registers: number_before(&report, " registers"), path: usual_path(&all).into_iter().map(step).collect() }
    }
}

fn target(instruction: &str) -> Option<usize> {
    let (_, address) = instruction.split_once("BRA")?.1.rsplit_once("0x")?;
    Some(usize::from_str_radix(address, 16).ok()? / 16)
}

/// A measure of the data that an instruction moves to or from memory or other lanes.
fn moved(instruction: &str) -> i64 {
    let widths = [(".128", 16), (".64 ", 8), ("16 ", 2), ("8 R", 1), ("8 desc", 1)];
    let width = || widths.iter().find(|(name, _)| instruction.contains(name)).map_or(4, |&(_, bytes)| bytes);
    let has = |names: &[&str]| names.iter().any(|name| instruction.contains(name));
    if has(&["LDG.", "STG."]) { 64 * width() } else { has(&["SHFL.", "REDUX", "BAR.", "RED"]).into() }
}

/// Takes no branch backwards, and so each loop once.
fn usual_path(all: &[&str]) -> Vec<usize> {
    // From each instruction on: the data moved, less the instructions; and the next one, unless it ends there.
    type Way = ((i64, i64), Option<usize>);
    let mut best: Vec<Option<Way>> = vec![None; all.len() + 1];
    for (at, &text) in all.iter().enumerate().rev() {
        let is_conditional = text.starts_with('@') || text.contains("BRA.DIV") || text.contains("P, ");
        let leaves = ["EXIT", "BRA", "CALL", "RET"].iter().any(|name| text.contains(name));
        let onward = (is_conditional || !leaves).then_some(at + 1);
        let jump = target(text).filter(|&to| to > at && !text.contains("BRA.DIV"));
        let ways = onward.into_iter().chain(jump).filter_map(|next| Some((best[next]?.0, Some(next))));
        let chosen = ways.chain(text.contains("EXIT").then_some(((0, 0), None))).max();
        best[at] = chosen.map(|((data, steps), next)| ((data + moved(text), steps - 1), next));
    }
    std::iter::successors(Some(0), |&at| best[at].expect("a kernel ends").1).collect()
}
