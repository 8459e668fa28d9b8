//! What NVRTC and ptxas make of the flat loop. It needs no GPU.

use crate::common::skip;
use crate::sources::{compile, has_own_nvrtc};
use crate::{cast_program, tools_are_required};
use castiron::{DType, DType::*, Dyn, Expr, Mode, Program};
use std::process::Command;

/// An H100 issues about 10 in the time that it moves a byte.
const MOST_INSTRUCTIONS_PER_BYTE: f64 = 5.0;
/// For each thread that a multiprocessor can hold. On an H200 that is 32 KiB, which reaches the speed of a copy.
const LEAST_BYTES_IN_FLIGHT: usize = 16;

struct Kernel {
    pair: (DType, DType),
    arch: u32,
    threads: usize,
    unroll: usize,
    elements: usize,
    registers: usize,
    /// The instructions of a block that does whole chunks.
    body: Vec<String>,
}

pub fn has_tools() -> bool {
    let missing = ["ptxas", "cuobjdump", "nvdisasm"]
        .into_iter()
        .find(|tool| Command::new(tool).arg("--version").output().is_err());
    let Some(tool) = missing else { return has_own_nvrtc() };
    assert!(!tools_are_required(), "{tool} is not on PATH");
    skip(format!("{tool} is not on PATH"));
    false
}

pub fn output_of(command: &mut Command) -> String {
    let run = command.output().unwrap();
    let text = String::from_utf8([run.stdout, run.stderr].concat()).unwrap();
    assert!(run.status.success(), "{text}");
    text
}

pub fn number_before(text: &str, words: &str) -> usize {
    let (before, _) = text.rsplit_once(words).unwrap_or_else(|| panic!("no `{words}` in {text}"));
    before.rsplit(' ').next().unwrap().parse().unwrap()
}

/// The first branch after any table is filled parts the edges from the body. Either may come first.
fn without_edges(all: &[String], unroll: usize) -> Option<Vec<String>> {
    let after_table = all.iter().position(|line| line.starts_with("BAR.")).unwrap_or(0);
    let fork = (after_table..all.len()).find(|&at| all[at].contains("BRA"))?;
    let target = usize::from_str_radix(all[fork].rsplit_once("0x")?.1, 16).ok()? / 16;
    // There are more where a wrapping cast reads only low words, and ptxas splits a load to leave the others out.
    let is_body = |arm: &&[String]| arm.iter().filter(|line| line.contains("LDG.")).count() >= unroll;
    // A cast with a constant result loads nothing, and then only the edges count leading zeros.
    let counts_no_zeros = |arm: &&[String]| arm.iter().all(|line| !line.contains("FLO"));
    let arms = [&all[fork + 1..target], &all[target..]];
    let body = arms.into_iter().find(is_body).or_else(|| arms.into_iter().find(counts_no_zeros))?;
    Some([&all[..=fork], &body[..=body.iter().rposition(|line| line.contains("STG."))?]].concat())
}

/// The flat kernels of several pairs, built as one module because the tools take long to start.
/// Fails on a spill or any other use of the stack.
fn build(pairs: &[(DType, DType)], arch: u32) -> Vec<Kernel> {
    build_programs(pairs.iter().map(|&(from, to)| cast_program(from, to, Mode::new())), arch)
}

/// [`build`] for any programs of one input and one output.
fn build_programs(programs: impl Iterator<Item = Program>, arch: u32) -> Vec<Kernel> {
    let programs = Vec::from_iter(programs);
    let pairs = Vec::from_iter(programs.iter().map(|program| (program.input_dtypes()[0], program.output_dtypes()[0])));
    let sources = programs.iter().map(|program| program.cuda_source(arch).unwrap());
    let sources = Vec::from_iter(sources);
    let mut module = String::new();
    for (index, source) in sources.iter().enumerate() {
        let functor = source.find("struct Program").unwrap();
        let (shared, own) = source.split_at(source[..functor].rfind("namespace castiron").unwrap());
        module += if index == 0 { shared } else { "" };
        module +=
            &own.replace("Program", &format!("Program{index}")).replace("castiron_kernel", &format!("pair{index}_"));
    }

    let folder = tempfile::tempdir().unwrap();
    let [ptx, cubin] = ["kernels.ptx", "kernels.cubin"].map(|name| folder.path().join(name));
    let target = format!("{arch}{}", if arch >= 100 { "a" } else { "" });
    let compiled = compile(&module, &[&format!("-arch=compute_{target}"), "--fmad=false", "-default-device"]);
    std::fs::write(&ptx, compiled.to_src()).unwrap();
    let reports =
        output_of(Command::new("ptxas").args(["-v", &format!("-arch=sm_{target}"), "-o"]).args([&cubin, &ptx]));
    let listings = output_of(Command::new("cuobjdump").arg("-sass").arg(&cubin));

    let read = |(index, (&pair, source)): (usize, (&(DType, DType), &String))| {
        let section = |text: &str, heading: &str| {
            text.split(heading).find(|section| section.starts_with(&format!("pair{index}_"))).unwrap().to_owned()
        };
        let (report, listing) = (section(&reports, "Compiling entry function '"), section(&listings, "Function : "));
        let stack = [" bytes stack frame", " bytes spill stores"].map(|words| number_before(&report, words));
        assert_eq!(stack, [0, 0], "{pair:?} on sm_{arch}: {report}");
        let shape = source.lines().find(|line| line.starts_with("// Flat loop:")).unwrap();
        let [threads, unroll, elements] = [" threads", " chunks", " elements"].map(|words| number_before(shape, words));
        let instruction = |line: &str| Some(line.split_once("*/")?.1.split_once(';')?.0.trim().to_owned());
        let body = without_edges(&Vec::from_iter(listing.lines().filter_map(instruction)), unroll);
        let body = body.unwrap_or_else(|| panic!("{pair:?} on sm_{arch} has no load for each chunk: {listing}"));
        Kernel { pair, arch, threads, unroll, elements, registers: number_before(&report, " registers"), body }
    };
    pairs.iter().zip(&sources).enumerate().map(read).collect()
}

impl Kernel {
    fn instructions_per_byte(&self) -> f64 {
        let bytes = [self.pair.0, self.pair.1].map(|dtype| dtype.bytes_for(self.unroll * self.elements).unwrap());
        self.body.len() as f64 / (bytes[0] + bytes[1]) as f64
    }

    /// What a multiprocessor has asked for when its threads first need a loaded value.
    fn bytes_in_flight(&self) -> usize {
        let registers_in = |line: &str| -> Vec<usize> {
            let words = line.split(|letter: char| !letter.is_ascii_alphanumeric());
            words.filter_map(|word| word.strip_prefix('R')?.parse().ok()).collect()
        };
        let chunk_bytes = self.pair.0.bytes_for(self.elements).unwrap();
        let (mut pending, mut loads) = (Vec::new(), 0);
        for line in &self.body {
            let registers = registers_in(line);
            if registers.iter().any(|register| pending.contains(register)) {
                break;
            }
            if line.contains("LDG.") {
                pending.extend(registers[0]..registers[0] + chunk_bytes.div_ceil(4));
                loads += 1;
            }
        }
        let resident = self.most_threads().min((64 << 10) / self.registers.next_multiple_of(8));
        let resident = resident / self.threads * self.threads;
        resident * loads * chunk_bytes
    }

    /// On a multiprocessor.
    fn most_threads(&self) -> usize {
        match self.arch {
            75 => 1024,
            89 | 120 => 1536,
            _ => 2048,
        }
    }

    fn check_common(&self) {
        let Self { pair, arch, registers, .. } = self;
        let (in_flight, cost) = (self.bytes_in_flight(), self.instructions_per_byte());
        println!("{pair:?} on sm_{arch}: {registers} registers, {} KiB in flight, {cost:.2} per byte", in_flight >> 10);
        assert!(
            in_flight >= self.most_threads() * LEAST_BYTES_IN_FLIGHT,
            "{pair:?} on sm_{arch} has {in_flight} bytes in flight:\n{}",
            self.body.join("\n")
        );
        assert!(*arch != 90 || cost <= MOST_INSTRUCTIONS_PER_BYTE, "{pair:?} takes {cost} instructions a byte");
    }
}

fn common_pairs() -> Vec<(DType, DType)> {
    let floats = [F32, F16, BF16, F8E4M3, F8E5M2];
    let among_floats = floats.into_iter().flat_map(move |from| floats.map(|to| (from, to)));
    among_floats.filter(|(from, to)| from != to).chain([(U8, F32), (F32, U8), (I8, F32), (F32, I8)]).collect()
}

/// The hardware's conversion on sm_90, and how many elements it takes.
fn direct_instruction(pair: (DType, DType)) -> Option<(&'static str, usize)> {
    Some(match pair {
        (F32, F16) => ("F2FP.F16.F32.PACK_AB", 2),
        (F32, BF16) => ("F2FP.BF16.F32.PACK_AB", 2),
        (F32, F8E4M3) => ("F2FP.SATFINITE.E4M3.F32", 2),
        (F32, F8E5M2) => ("F2FP.SATFINITE.E5M2.F32", 2),
        (F16, F8E4M3) => ("F2FP.SATFINITE.E4M3.F16", 2),
        (F16, F8E5M2) => ("F2FP.SATFINITE.E5M2.F16", 2),
        (F8E4M3, F16) => ("F2FP.F16.E4M3.UNPACK_B", 2),
        (F16, F32) => ("HADD2.F32", 1),
        (U8 | I8, F32) => ("I2F", 1),
        (F32, U8 | I8) => ("F2I", 2),
        _ => return None,
    })
}

#[test]
fn common_pairs_convert_in_hardware_and_keep_loads_in_flight() {
    if !has_tools() {
        return;
    }
    for kernel in build(&common_pairs(), 90) {
        let pair = kernel.pair;
        kernel.check_common();
        if let Some((name, elements_each)) = direct_instruction(pair) {
            let found = kernel.body.iter().filter(|line| line.contains(name)).count();
            assert!(found * elements_each >= kernel.unroll * kernel.elements, "{pair:?}:\n{}", kernel.body.join("\n"));
        }
    }
}

#[test]
fn other_architectures_keep_loads_in_flight() {
    if has_tools() {
        let sample =
            [(75, (F8E4M3, F32)), (80, (F32, F8E4M3)), (89, (BF16, F16)), (100, (F32, BF16)), (120, (U8, F32))];
        sample.into_iter().for_each(|(arch, pair)| build(&[pair], arch)[0].check_common());
    }
}

#[test]
#[ignore = "compiles 120 kernels"]
fn every_common_pair_keeps_loads_in_flight_on_every_architecture() {
    if has_tools() {
        for arch in [75, 80, 89, 100, 120] {
            build(&common_pairs(), arch).iter().for_each(Kernel::check_common);
        }
    }
}

fn check_costs(pairs: impl Iterator<Item = (DType, DType)>) {
    let pairs = Vec::from_iter(pairs);
    let kernels = pairs.chunks(100).flat_map(|batch| build(batch, 90));
    let mut costs: Vec<_> = kernels.map(|kernel| (kernel.pair, kernel.instructions_per_byte())).collect();
    costs.sort_by(|a, b| b.1.total_cmp(&a.1));
    println!(
        "instructions per byte: median {:.2}, highest {:.2?}",
        costs[costs.len() / 2].1,
        &costs[..costs.len().min(12)]
    );
    costs.retain(|&(_, cost)| cost > MOST_INSTRUCTIONS_PER_BYTE);
    assert!(costs.is_empty(), "{costs:.2?}");
}

#[test]
fn the_costliest_pairs_stay_within_the_instruction_budget() {
    if has_tools() {
        check_costs(
            [(F16, F4E2M1), (F8E4M3Fnuz, I4), (F6E3M2, F8E8M0), (I4, F4E2M1), (F64, F8E5M2Fnuz), (U64, BF16)]
                .into_iter(),
        );
    }
}

#[test]
#[ignore = "compiles 529 kernels"]
fn every_pair_stays_within_the_instruction_budget() {
    if has_tools() {
        check_costs(DType::ALL.iter().flat_map(|&from| DType::ALL.iter().map(move |&to| (from, to))));
    }
}

#[test]
fn functions_stay_within_their_instruction_counts() {
    type Function = fn(&Expr<'static, Dyn>) -> Expr<'static, Dyn>;
    // The most instructions for each byte of `f32` and of `bf16`.
    let limits: [(&str, Function, [f64; 2]); 8] = [
        ("exp", Expr::exp, [2.6, 4.2]),
        ("log", Expr::log, [4.0, 6.8]),
        ("tanh", Expr::tanh, [5.1, 5.0]),
        ("erf", Expr::erf, [3.9, 4.2]),
        ("sigmoid", Expr::sigmoid, [3.2, 5.3]),
        ("silu", Expr::silu, [3.4, 5.5]),
        ("gelu", Expr::gelu, [3.8, 5.7]),
        ("gelu_tanh", Expr::gelu_tanh, [3.8, 6.0]),
    ];
    if !has_tools() {
        return;
    }
    let programs =
        limits.iter().flat_map(|&(_, function, _)| [F32, BF16].map(|dtype| function(&Expr::input_of(dtype, 0))));
    let kernels = build_programs(programs.map(|expr| Program::new([expr]).unwrap()), 90);
    for (kernel, (name, most)) in
        kernels.iter().zip(limits.iter().flat_map(|(name, _, most)| most.map(|most| (name, most))))
    {
        let cost = kernel.instructions_per_byte();
        println!("{name} of {}: {cost:.2} per byte, {} registers", kernel.pair.0, kernel.registers);
        assert!(cost <= most, "{name} takes {cost} instructions a byte:\n{}", kernel.body.join("\n"));
        // The special function unit's results differ between architectures.
        assert!(kernel.body.iter().all(|line| !line.contains("MUFU")), "{name}");
    }
}
