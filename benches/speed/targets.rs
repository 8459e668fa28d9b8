//! The speeds that castiron aims for.

use crate::record::{Group, Kind, Row, Section, Verdict};
use castiron::DType;
use std::fmt;

pub const CPU_LARGE: usize = 64 << 20;
pub const CPU_IN_CACHE: usize = 16 << 10;
pub const CUDA_LARGE: usize = 256 << 20;

/// Two runs of one contender differ by about this much, so a smaller gap is no loss.
const NOISE: f64 = 0.03;
const LAUNCH_ALLOWANCE_MICROSECONDS: f64 = 0.5;
/// With fewer, the host cannot fill the staging buffers as fast as the bus empties them.
const TRANSFER_CORES: usize = 8;

const MXFP8: &str = "quantize bf16 to mxfp8";
const FP8_ROWS: &str = "quantize bf16 to fp8 row";
const TRANSPOSED_FP8_ROWS: &str = "quantize bf16^T to fp8 row";

/// The bytes that a plain cast writes for each that it reads. 1 for other work.
fn widening(row: &Row) -> f64 {
    let bits = |name: &str| Some(f64::from(name.parse::<DType>().ok()?.bits()));
    let types = row.name.strip_prefix("cast ").and_then(|types| types.split_once(" to "));
    types.and_then(|(from, to)| Some(bits(to)? / bits(from)?)).unwrap_or(1.0)
}

/// The least speed as a share of a plain copy's, at `CPU_LARGE`.
fn least_on_the_cpu(row: &Row, is_one_thread: bool) -> Option<f64> {
    Some(match (row.group, row.name.as_str()) {
        (_, "cast bf16 to f8e4m3" | "cast f8e5m2 to f16") => return None,
        (Group::Cast | Group::Clip, _) => 0.9,
        (_, "allocating f32 to bf16" | "fused scale-clip f32 to f8e4m3") => 0.7,
        (_, "transpose f32" | "transpose bf16" | "nchw-nhwc c3 u8 to f32") => 0.6,
        (_, MXFP8) => 0.4,
        (_, name) if name.starts_with("reduce rms_norm ") => 0.6,
        _ if !is_one_thread => return None,
        (_, FP8_ROWS | "quantize bf16 to fp8 1x128" | "quantize bf16 to fp8 128x128") => 0.4,
        (_, "quantize bf16 to mxfp4" | "quantize bf16 to nvfp4") => 0.35,
        (_, name) if name.starts_with("dequantize ") => 0.6,
        (_, "transpose f32 to bf16" | "transpose u8" | "odd transpose f32") => 0.5,
        _ => return None,
    })
}

/// The same on a GPU.
fn least_on_cuda(row: &Row, cores: usize) -> Option<f64> {
    Some(match (row.group, row.name.as_str()) {
        (Group::Model, _) => 0.85,
        (Group::Layer | Group::List, _) => 0.9,
        (Group::Transfer, _) if cores >= TRANSFER_CORES && row.elements == CPU_LARGE => 0.7,
        _ if row.elements != CUDA_LARGE => return None,
        (_, "cast f64 to f16" | "cast i64 to f32" | TRANSPOSED_FP8_ROWS) | (Group::OtherPair, _) => 0.85,
        // On an H200, the limit of any kernel that writes four bytes for each that it reads.
        (Group::Cast, _) if widening(row) >= 4.0 => 0.94,
        (Group::Cast | Group::Clip, _) => 0.97,
        (Group::Reduce, name) if has_middling_rows(name) => 0.95,
        (Group::Reduce, _) => 0.85,
        (Group::Layout | Group::Quantize, _) => 0.9,
        _ => return None,
    })
}

/// Whether a reduction goes along rows that one block of threads holds with ease. Its name ends with their width.
fn has_middling_rows(name: &str) -> bool {
    let width = name.rsplit(' ').next().and_then(|width| width.parse().ok());
    let is_along_rows = !name.contains("column_sum") && !name.contains("tensor_norm");
    is_along_rows && width.is_some_and(|width: usize| (1024..=16_384).contains(&width))
}

/// The time per element, in units of the time that the plain copy beside it took per byte.
fn cost(row: &Row) -> Option<f64> {
    Some(row.bytes as f64 / row.elements as f64 / row.ratio()?)
}

fn at_least(least: f64, of_what: &str, found: f64) -> Verdict {
    Verdict { target: format!("{least}× {of_what}"), found, is_met: found >= least }
}

fn level_with(other: &str, speedup: f64) -> Verdict {
    Verdict { target: format!("level with {other}"), found: speedup, is_met: speedup >= 1.0 - NOISE }
}

/// The targets that apply to a row, given the others in its section.
pub fn judge(row: &Row, section: &Section) -> Vec<Verdict> {
    match (row.ratio().filter(|_| !row.is_cut), section.kind) {
        (Some(ratio), _) if row.name.starts_with(crate::python::CALL) => vec![at_least(0.5, "torch", ratio)],
        (Some(_), _) if row.name.starts_with("python ") => Vec::new(),
        (Some(ratio), Kind::Cpu) => judge_on_the_cpu(row, ratio, section),
        (Some(ratio), Kind::Cuda) => judge_on_cuda(row, ratio, section),
        _ => Vec::new(),
    }
}

fn judge_on_cuda(row: &Row, ratio: f64, section: &Section) -> Vec<Verdict> {
    let least = least_on_cuda(row, section.cores);
    let mut verdicts = Vec::from_iter(least.map(|least| at_least(least, "copy", ratio)));
    let is_prepared = row.name == "launch f32 to bf16" || row.name.starts_with("launch bound ");
    if let (true, Some(ours), Some(bare)) = (is_prepared, row.seconds, row.baseline) {
        let (target, found) =
            (format!("bare + {LAUNCH_ALLOWANCE_MICROSECONDS} µs"), (ours.median - bare.seconds.median) * 1e6);
        verdicts.push(Verdict { target, found, is_met: found <= LAUNCH_ALLOWANCE_MICROSECONDS });
    }
    if row.elements == CUDA_LARGE || (row.group.has_given_shapes() && row.group != Group::Hptt) {
        let level = |library| Some(level_with(library, row.over(library)?));
        verdicts.extend(["torch", "torch.compile"].into_iter().filter_map(level));
    }
    verdicts
}

fn judge_on_the_cpu(row: &Row, ratio: f64, section: &Section) -> Vec<Verdict> {
    let fastest = row.ranked_peers().into_iter().next();
    let mut verdicts = Vec::from_iter(fastest.map(|(peer, timing)| level_with(&peer.library, timing.speedup.median)));
    if row.elements != CPU_LARGE || row.group.has_given_shapes() {
        return verdicts;
    }
    let is_one_thread = section.device == "cpu-one";
    let cost_of = |name| section.row(name, row.elements).and_then(cost);
    match (least_on_the_cpu(row, is_one_thread), widening(row)) {
        // Writing is the slower half of a copy, so this compares with one that writes as many bytes.
        (Some(least), widening @ 2.0..) => {
            verdicts.push(at_least(least, "a copy's writes", ratio * 2.0 * widening / (1.0 + widening)));
        }
        (Some(least), _) => verdicts.push(at_least(least, "copy", ratio)),
        (None, _) if row.name.starts_with("cast ") => {
            let times = cost(row).zip(cost_of("cast f32 to bf16")).map(|(ours, plain)| ours / plain);
            let target = "at most 4× the time of f32 to bf16".into();
            verdicts.extend(times.map(|found| Verdict { target, found, is_met: found <= 4.0 }));
        }
        (None, _) => {}
    }
    let lead = match row.name.as_str() {
        MXFP8 => Some((5.0, "torchao")),
        "fused silu(a)*b bf16" if is_one_thread => Some((1.5, "torch")),
        "fused gelu f32" if is_one_thread => Some((1.1, "torch")),
        _ => None,
    };
    verdicts.extend(lead.and_then(|(lead, peer)| Some(at_least(lead, peer, row.over(peer)?))));
    if let (TRANSPOSED_FP8_ROWS, Some(ours), Some(first), Some(second)) =
        (row.name.as_str(), cost(row), cost_of("transpose bf16"), cost_of(FP8_ROWS))
    {
        verdicts.push(level_with("transposing first", (first + second) / ours));
    }
    verdicts
}

/// The geometric mean of castiron's speed over another's, in a set of rows.
pub struct Mean {
    what: &'static str,
    against: &'static str,
    value: f64,
    least: f64,
    /// How many rows were timed, and how many the set has.
    rows: [usize; 2],
    target: Option<f64>,
}

impl Mean {
    pub fn name(&self) -> String {
        let [timed, all] = self.rows;
        let count = if timed == all { all.to_string() } else { format!("{timed} of {all}") };
        format!("geometric mean of {count} {}", self.what)
    }

    /// A set's target needs all of its rows.
    pub fn verdict(&self) -> Option<Verdict> {
        self.target.map(|least| at_least(least, self.against, self.value))
    }
}

impl fmt::Display for Mean {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {:.2}× {}, least {:.2}", self.name(), self.value, self.against, self.least)
    }
}

pub fn geometric_mean(values: &[f64]) -> Option<f64> {
    (!values.is_empty()).then(|| (values.iter().map(|value| value.ln()).sum::<f64>() / values.len() as f64).exp())
}

pub fn means(section: &Section) -> Vec<Mean> {
    let is_model: fn(&Row) -> bool = |row| row.group == Group::Model;
    let is_slow_in_torch: fn(&Row) -> bool = |row| {
        let is_decode = row.group == Group::Cast && row.name.starts_with("cast f8");
        let is_chain = row.group == Group::Fused && !row.name.contains("gelu");
        let is_transpose = row.group == Group::Layout && row.name.contains("transpose");
        row.elements == CUDA_LARGE && (is_decode || is_chain || is_transpose)
    };
    let sets = [
        ("shapes from models", 72, is_model, "copy", 0.93),
        ("HPTT permutations in f32", 57, |row| row.name.starts_with("hptt f32 "), "copy", 0.92),
        ("HPTT permutations in bf16", 57, |row| row.name.starts_with("hptt bf16 "), "copy", 0.92),
        ("transposes, fp8 decodes and chains", 10, is_slow_in_torch, "torch", 2.0),
    ];
    let mean = |(what, all, counts, against, target): (_, _, fn(&Row) -> bool, &'static str, f64)| {
        let rows = section.rows.iter().filter(|row| counts(row) && !row.is_cut);
        let ratios: Vec<_> =
            rows.filter_map(|row| if against == "copy" { row.ratio() } else { row.over(against) }).collect();
        let least = ratios.iter().copied().reduce(f64::min)?;
        let value = geometric_mean(&ratios)?;
        let target = (section.kind == Kind::Cuda && ratios.len() == all).then_some(target);
        Some(Mean { what, against, value, least, rows: [ratios.len(), all], target })
    };
    sets.into_iter().filter_map(mean).collect()
}

/// Holds the rows of earlier runs to today's targets.
pub fn judge_again(section: &mut Section) {
    let verdicts = Vec::from_iter(section.rows.iter().map(|row| judge(row, section)));
    section.rows.iter_mut().zip(verdicts).for_each(|(row, verdicts)| row.targets = verdicts);
}
