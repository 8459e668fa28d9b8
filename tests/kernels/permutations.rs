//! What permutations cost at large sizes, as counted on the simulator.

use crate::cast_program;
use crate::common::process::{Child, has_simulator, is_child};
use crate::machine_code::{has_tools, number_before, output_of};
use crate::operands::{AS_IF_LARGE, View};
use crate::traffic::{Launch, Meter, with_meter};
use castiron::{DType, DType::*, Expr, Mode, Program, bf16, f16};
use std::process::Command;

/// For each byte that is needed.
struct Budget {
    instructions: f64,
    /// Of shared memory, with those that bank conflicts add.
    passes: f64,
}

/// An H200 can make 0.06 passes in the time that it moves a byte.
const OF_NAMED_WORK: Budget = Budget { instructions: 8.0, passes: 0.055 };
/// Short runs that start between chunks at both ends cost a little more, and single bytes can meet in a bank.
const OF_ANY_WORK: Budget = Budget { instructions: 8.5, passes: 0.09 };
const MOST_SECTORS: f64 = 1.7;
/// Of what a block reads and writes. A tensor of 64 MiB then has ten blocks for each multiprocessor.
const MOST_KIB: f64 = 96.0;
/// Leaves a multiprocessor room for 1,024 threads.
const MOST_REGISTERS: usize = 64;

type Axes = &'static [usize];

/// A name, the types, a dense shape and the order in which its axes are read. The outer axes are cut short.
const OF_MODELS: [(&str, DType, DType, Axes, Axes); 20] = [
    ("patchify, 14", BF16, BF16, &[1, 3, 24, 14, 24, 14], &[0, 2, 4, 1, 3, 5]),
    ("patchify, 16", BF16, BF16, &[2, 3, 14, 16, 14, 16], &[0, 2, 4, 1, 3, 5]),
    ("pixel shuffle", F16, F16, &[1, 4, 2, 2, 128, 128], &[0, 1, 4, 2, 5, 3]),
    ("pixel unshuffle", F16, F16, &[1, 4, 128, 2, 128, 2], &[0, 1, 3, 5, 2, 4]),
    ("16 × 16 matrices", BF16, BF16, &[1024, 16, 16], &[0, 2, 1]),
    ("3 × 3 matrices", F32, F32, &[16_384, 3, 3], &[0, 2, 1]),
    ("HWC to CHW", U8, F16, &[1, 299, 299, 3], &[0, 3, 1, 2]),
    ("HWC to CHW", U8, U8, &[1, 299, 299, 3], &[0, 3, 1, 2]),
    ("CHW to HWC", U8, U8, &[1, 3, 299, 299], &[0, 2, 3, 1]),
    ("CHW to HWC", F32, U8, &[1, 3, 299, 299], &[0, 2, 3, 1]),
    ("keys of 197 × 64", BF16, BF16, &[24, 197, 64], &[0, 2, 1]),
    ("NCHW to NHWC, 14 × 14", F16, F16, &[1, 1024, 14, 14], &[0, 2, 3, 1]),
    ("NHWC to NCHW, 14 × 14", F16, F16, &[1, 14, 14, 1024], &[0, 3, 1, 2]),
    ("odd transpose", U8, U8, &[2045, 513], &[1, 0]),
    ("odd transpose", BF16, BF16, &[1021, 513], &[1, 0]),
    ("odd transpose", F32, F32, &[1021, 257], &[1, 0]),
    ("odd transpose", F32, F8E4M3, &[1021, 257], &[1, 0]),
    ("transpose of 3,281 × 256", U8, U8, &[3281, 256], &[1, 0]),
    ("transpose of 3,281 × 256", BF16, BF16, &[3281, 256], &[1, 0]),
    ("transpose of 256 × 3,281", BF16, BF16, &[256, 3281], &[1, 0]),
];

/// Those of HPTT's benchmark whose runs are short, with the axes that lie outside the runs cut short.
const OF_HPTT: [(Axes, Axes); 10] = [
    (&[2, 2, 28, 48, 32], &[1, 3, 2, 0, 4]),
    (&[2, 48, 4, 4, 48], &[4, 0, 3, 2, 1]),
    (&[4, 2, 48, 28, 48], &[1, 3, 0, 4, 2]),
    (&[48, 4, 3, 4, 48], &[4, 3, 2, 1, 0]),
    (&[352, 2, 2, 4, 48], &[4, 3, 2, 1, 0]),
    (&[2, 2, 32, 15, 10, 16], &[4, 1, 0, 3, 2, 5]),
    (&[2, 2, 32, 15, 15, 32], &[1, 4, 0, 5, 3, 2]),
    (&[2, 15, 2, 32, 15, 32], &[2, 0, 4, 1, 5, 3]),
    (&[32, 15, 2, 1, 15, 32], &[5, 4, 3, 2, 1, 0]),
    (&[112, 15, 2, 1, 5, 32], &[5, 4, 3, 2, 1, 0]),
];

/// Runs a test as if its tensors were large, and then checks the machine code of every kernel that it loaded.
fn as_if_large(budget: Budget, test: impl FnOnce(&mut Bill<'_>)) {
    if is_child() {
        return with_meter(|meter| {
            let mut bill = Bill { meter, budget, excesses: Vec::new() };
            test(&mut bill);
            assert!(bill.excesses.is_empty(), "{}", bill.excesses.join("\n"));
        });
    }
    if !(has_simulator() && has_tools()) {
        return;
    }
    let (dump, scratch) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    print!("{}", Child::run(&[("CUDASIM_DUMP", dump.path().to_str().unwrap()), ("CASTIRON_TUNE", AS_IF_LARGE)]).output);
    let modules = Vec::from_iter(dump.path().read_dir().unwrap().map(|entry| entry.unwrap().path()));
    assert!(!modules.is_empty());
    for module in modules {
        let cubin = scratch.path().join("cubin");
        let report = output_of(Command::new("ptxas").args(["-v", "-arch=sm_90", "-o"]).args([cubin, module]));
        assert_eq!(number_before(&report, " bytes stack frame"), 0, "{report}");
        assert!(number_before(&report, " registers") <= MOST_REGISTERS, "{report}");
    }
}

/// Collects all that is too costly, so that a failure still prints every row.
struct Bill<'a> {
    meter: &'a Meter,
    budget: Budget,
    excesses: Vec<String>,
}

impl Bill<'_> {
    /// The first view is the one large input, and the last the output.
    fn add(&mut self, name: &str, program: &Program, views: &[View]) {
        let (from, to) = (program.input_dtypes()[0], program.output_dtypes()[0]);
        let bytes: f64 = [from, to].iter().map(|dtype| dtype.bytes_for(views[0].len()).unwrap() as f64).sum();
        let Launch { grid, loads, stores, shared_requests, bank_conflicts, warp_instructions, .. } =
            self.meter.read(program, views).launch;
        let instructions = 32.0 * warp_instructions as f64 / bytes;
        let sectors = 32.0 * (loads.sectors + stores.sectors) as f64 / bytes;
        let stored = 32.0 * stores.sectors as f64 / to.bytes_for(views[0].len()).unwrap() as f64;
        let (passes, each) = ((shared_requests + bank_conflicts) as f64 / bytes, bytes / grid[0] as f64 / 1024.0);
        let row = format!(
            "{name}, {from} to {to}: {instructions:.1} instructions, {sectors:.2} × the sectors ({stored:.2} stored), \
             {passes:.3} passes, {each:.0} KiB a block"
        );
        println!("{row}");
        if instructions > self.budget.instructions
            || passes > self.budget.passes
            || sectors > MOST_SECTORS
            || each > MOST_KIB
        {
            self.excesses.push(row);
        }
    }

    fn add_cast(&mut self, name: &str, (from, to): (DType, DType), source: View) {
        let target = View::row_major(&source.shape);
        self.add(name, &cast_program(from, to, Mode::new()), &[source, target]);
    }
}

#[test]
fn the_layouts_of_models_stay_within_the_budget() {
    as_if_large(OF_NAMED_WORK, |bill| {
        for (name, from, to, shape, axes) in OF_MODELS {
            bill.add_cast(name, (from, to), View::permuted(shape, axes));
        }
        bill.add_cast("RGBA to RGB", (U8, U8), View::padded(&[1 << 17, 3], &[0, 1], 1));
        bill.add_cast("every second element", (BF16, BF16), View::row_major(&[1 << 18]).spread(2));
        bill.add_cast("backwards", (BF16, BF16), View::row_major(&[1 << 18]).flipped(0));
        bill.add_cast("rows of 50 in 64", (BF16, BF16), View::padded(&[4096, 50], &[0, 1], 14));

        let normalised = (Expr::<u8>::input(0).cast::<f32>() - Expr::input(1)) / Expr::input(2);
        let program = Program::new([normalised.cast::<f16>().into_dyn()]).unwrap();
        for pixels in [64 * 1920, 299 * 299] {
            let (image, planes) = (View::permuted(&[pixels, 3], &[1, 0]), View::row_major(&[3, pixels]));
            let by_channel = View { strides: vec![1, 0], ..planes.clone() };
            let name = format!("HWC to CHW of {pixels} pixels, normalised");
            bill.add(&name, &program, &[image, by_channel.clone(), by_channel, planes]);
        }
    });
}

#[test]
fn the_permutations_of_hptt_stay_within_the_budget() {
    as_if_large(OF_NAMED_WORK, |bill| {
        for ((shape, axes), dtype) in OF_HPTT.into_iter().flat_map(|case| [(case, F32), (case, BF16)]) {
            bill.add_cast(&format!("{shape:?} by {axes:?}"), (dtype, dtype), View::permuted(shape, axes));
        }
    });
}

#[test]
fn random_permutations_stay_within_the_budget() {
    as_if_large(OF_ANY_WORK, |bill| {
        let mut rng = fastrand::Rng::with_seed(1);
        let lengths = [2, 3, 5, 8, 12, 16, 27, 32, 49, 64, 100, 128, 197, 500];
        for dtype in [U8, BF16, F32].repeat(12) {
            let (shape, axes) = loop {
                let shape = Vec::from_iter((0..rng.usize(3..=5)).map(|_| lengths[rng.usize(..lengths.len())]));
                let mut axes = Vec::from_iter(0..shape.len());
                rng.shuffle(&mut axes);
                if (200_000..400_000).contains(&shape.iter().product::<usize>()) {
                    break (shape, axes);
                }
            };
            bill.add_cast(&format!("{shape:?} by {axes:?}"), (dtype, dtype), View::permuted(&shape, &axes));
        }
    });
}

#[test]
fn small_work_is_spread_over_the_gpu() {
    with_meter(|meter| {
        let gate = Expr::<bf16>::input(0).silu() * Expr::input(1);
        let swiglu = Program::new([gate.into_dyn()]).unwrap();
        let threads_for = |views: [View; 3]| {
            let Launch { grid, block, .. } = meter.read(&swiglu, &views).launch;
            grid[0] * block[0]
        };
        let token = View::row_major(&[14_336]);
        assert!(threads_for([token.clone(), token.clone(), token]) >= 14_336 / 2);
        let half = View::padded(&[4, 14_336], &[0, 1], 14_336);
        assert!(threads_for([half.clone(), half.starting_at(14_336), View::row_major(&[4, 14_336])]) >= 4 * 14_336 / 2);

        let transposed = [View::permuted(&[509, 513], &[1, 0]), View::row_major(&[513, 509])];
        assert!(meter.read(&cast_program(BF16, BF16, Mode::new()), &transposed).launch.grid[0] >= 64);
    });
}
