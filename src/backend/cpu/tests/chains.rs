//! Chains, the loops for their usual forms, and the ways through memory that lead to them.

use super::groups::check_rows;
use super::jobs::{Operand, compare, compare_on, random_shape};
use super::*;
use crate::layout::Layout;
use crate::plan::Level;
use crate::program::{Kernel, NodeId, Primitive, Reducer, Step};
use crate::scalar::{Conversion, Mode, Overflow};
use DType::*;
use Primitive::*;

/// One for each kind of window, or the best where there are no chains.
fn engines_with_chains() -> Vec<Engine> {
    engines().filter(|engine| engine.simd.name() == "avx2" || engine.simd == Simd::best()).collect()
}

fn with_inputs(dtypes: &[DType]) -> Kernel {
    let mut kernel = Kernel::default();
    dtypes.iter().enumerate().for_each(|(input, &dtype)| _ = kernel.push(dtype, Step::Input(input), &[]));
    kernel
}

fn cast(kernel: &mut Kernel, id: NodeId, to: DType) -> NodeId {
    if kernel.node(id).dtype == to { id } else { kernel.push(to, Step::Cast(Conversion::default_for(to)), &[id]) }
}

/// The first input, and then each of the others by its operation.
fn folded(dtypes: &[DType], ops: &[Primitive], to: DType, mode: Mode) -> Kernel {
    let mut kernel = with_inputs(dtypes);
    let mut x = cast(&mut kernel, 0, F32);
    for (input, &op) in (1..).zip(ops) {
        let operand = cast(&mut kernel, input, F32);
        x = kernel.push(F32, Step::Op(op), &[x, operand]);
    }
    let result = if to == F32 { x } else { kernel.push(to, Step::Cast(Conversion::new(F32, to, mode)), &[x]) };
    kernel.outputs.push(result);
    kernel
}

fn random_chain(rng: &mut Rng, links: usize) -> Kernel {
    let narrow = [F32, BF16, F16, F8E4M3, F8E5M2Fnuz, F4E2M1, I8, U8, I4];
    // With `bf16` alone, windows are paired.
    let types = if rng.u8(..3) == 0 { &narrow[1..2] } else { &narrow[..] };
    let inputs: Vec<_> = (0..rng.usize(1..5)).map(|_| *rng.choice(types).unwrap()).collect();
    let mut kernel = with_inputs(&inputs);
    let mut values: Vec<_> = (0..inputs.len() as NodeId).map(|id| cast(&mut kernel, id, F32)).collect();
    let [least, greatest] = [-3.5f32, 2.25].map(|x| kernel.push(F32, Step::Constant(x.to_bits().into()), &[]));
    for _ in 0..links {
        let op = rng
            .choice([Add, Sub, Mul, Div, MulAdd, MulAdd, Minimum, Maximum, Sqrt, Neg, Abs, Round, Clip, SiluHalf])
            .unwrap();
        let mut args: Vec<_> = (0..op.signature().arity)
            .map(|arg| match (op, arg) {
                (_, 0) => values[values.len() - 1],
                (Clip, _) => [least, greatest][arg - 1],
                _ if rng.u8(..4) == 0 => greatest,
                _ => *rng.choice(&values).unwrap(),
            })
            .collect();
        if op != Clip {
            rng.shuffle(&mut args);
        }
        let mut x = kernel.push(F32, Step::Op(op), &args);
        if rng.u8(..6) == 0 {
            x = cast(&mut kernel, x, *rng.choice(types).unwrap());
        }
        values.push(cast(&mut kernel, x, F32));
    }
    for output in 0..rng.usize(1..4) {
        let x = if output == 0 { values[values.len() - 1] } else { *rng.choice(&values).unwrap() };
        let result = cast(&mut kernel, x, *rng.choice(types).unwrap());
        kernel.outputs.push(result);
    }
    kernel.drop_unused();
    kernel
}

#[test]
fn random_chains_equal_the_interpreter() {
    for seed in (0..1500).step_by(stride()) {
        let rng = &mut Rng::with_seed(seed);
        // A long one pauses.
        let links = if seed % 10 == 0 { rng.usize(30..90) } else { rng.usize(1..8) };
        let shape = if rng.bool() { vec![rng.usize(1..400)] } else { random_shape(rng) };
        let kernel = random_chain(rng, links);
        compare(rng, &kernel, &[], &shape);
    }
}

#[test]
fn chains_widen_every_code_and_narrow_to_every_type() {
    let rng = &mut Rng::with_seed(19);
    let types = [BF16, F16, F8E4M3, F8E5M2, F8E4M3Fnuz, F8E5M2Fnuz, F6E2M3, F6E3M2, F4E2M1, I8, U8, I4, U4];
    let modes = [Mode::new(), Mode::SATURATE, Mode::new().overflow(Overflow::NonFinite)];
    let pairs = types
        .into_iter()
        .flat_map(|narrow| [(narrow, F32, modes[0])].into_iter().chain(modes.map(|mode| (F32, narrow, mode))));
    for (from, to, mode) in pairs {
        let mut values = sources(rng, from);
        // Rare values send a whole window another way. In order, most windows have none.
        let mut ordered = values.clone();
        ordered.sort_unstable();
        values.extend(ordered);
        values.resize(values.len().next_multiple_of(128), 0);
        let ones = vec![1f32.to_bits().into(); values.len()];
        check_rows(
            &engines_with_chains(),
            &folded(&[from, F32], &[Mul], to, mode),
            &[values, ones],
            128,
            Level::Element,
        );
    }
}

/// Mostly near 1, with the `dropped` low bits clear.
fn random_scale(rng: &mut Rng, dropped: u32) -> u64 {
    let bits = if rng.u8(..12) == 0 { pattern(rng, F32) } else { rng.u64(115 << 23..139 << 23) };
    bits >> dropped << dropped
}

#[test]
fn quantising_by_any_scale_equals_the_interpreter() {
    let rng = &mut Rng::with_seed(20);
    let modes = [Mode::SATURATE, Mode::new().overflow(Overflow::NonFinite)];
    let types = [F8E4M3, F8E5M2, F6E2M3, F6E3M2, F4E2M1, F8E4M3Fnuz];
    // Scales of few digits make many ties.
    let cases =
        types.into_iter().flat_map(|to| [16, 32, 64, 96, 200].map(|len| [0, 21, 23].map(|dropped| (to, len, dropped))));
    for (to, len, dropped) in cases.flatten().step_by(stride()) {
        let kernel = folded(&[BF16, F32], &[Mul], to, modes[usize::from(rng.u8(..4) == 0)]);
        let value =
            |_| if rng.u16(..300) == 0 { pattern(rng, BF16) } else { rng.u64(122 << 7..136 << 7) | rng.u64(..2) << 15 };
        let values = (0..128 * len).map(value).collect();
        let scales = (0..128).map(|_| random_scale(rng, dropped)).collect();
        check_rows(&engines_with_chains(), &kernel, &[values, scales], len, Level::Element);
    }
}

#[test]
fn dequantising_by_tables_equals_the_interpreter() {
    let rng = &mut Rng::with_seed(21);
    let forms: [(DType, &[Primitive]); 10] = [
        (F8E4M3, &[Mul]),
        (F8E5M2, &[Mul]),
        (F8E4M3Fnuz, &[Mul]),
        (F8E5M2Fnuz, &[Mul]),
        (F6E2M3, &[Mul]),
        (F6E3M2, &[Mul]),
        (F4E2M1, &[Mul]),
        (F4E2M1, &[Mul, Mul]),
        (I4, &[Mul]),
        (U4, &[Sub, Mul]),
    ];
    // Scales that would fit a byte are remembered, if any other factor is a constant.
    let cases = forms
        .into_iter()
        .flat_map(|form| [16, 32, 64, 128, 200].map(|len| [0, 20].map(|dropped| (form, len, dropped))));
    for ((from, ops), len, dropped) in cases.flatten().step_by(stride()) {
        let mut kernel = folded(&[from, F32, F32][..=ops.len()], ops, BF16, Mode::new());
        if let ([Mul, Mul], 20) = (ops, dropped) {
            let (factor, result) = (kernel.push(F32, Step::Constant(0.37f32.to_bits().into()), &[]), kernel.outputs[0]);
            let scaled = kernel.node(kernel.node(result).args[0]).args[0];
            let product = kernel.push(F32, Step::Op(Mul), &[scaled, factor]);
            kernel.outputs[0] = cast(&mut kernel, product, BF16);
            kernel.drop_unused();
        }
        // A window with a code that is no number goes another way.
        let code = |_| {
            std::iter::repeat_with(|| (rng.u64(..256), rng.u8(..16) == 0))
                .find(|&(code, is_kept)| is_kept || code & 0x7f < 0x7c)
                .unwrap()
                .0
        };
        let mut inputs = vec![(0..200 * len).map(code).collect()];
        inputs.extend(ops.iter().map(|_| (0..200).map(|_| random_scale(rng, dropped)).collect()));
        check_rows(&engines_with_chains(), &kernel, &inputs, len, Level::Element);
    }
}

/// That is how the scales lie for groups that run down the columns.
#[test]
fn a_scale_for_each_element_equals_the_interpreter() {
    let rng = &mut Rng::with_seed(25);
    let types = [F8E4M3, F8E5M2, F8E4M3Fnuz, F8E5M2Fnuz, F6E2M3, F6E3M2, F4E2M1];
    for (from, to) in types.into_iter().flat_map(|narrow| [(BF16, narrow), (narrow, BF16)]).step_by(stride()) {
        let values = (0..40 * 200).map(|_| pattern(rng, from)).collect();
        let scales = (0..40 * 200).map(|_| random_scale(rng, 0)).collect();
        let kernel = folded(&[from, F32], &[Mul], to, Mode::new());
        check_rows(&engines_with_chains(), &kernel, &[values, scales], 200, Level::Element);
    }
}

#[test]
fn extremes_of_narrow_floats_equal_the_interpreter() {
    let rng = &mut Rng::with_seed(22);
    let reducers = [Reducer::Max, Reducer::Min, Reducer::Amax];
    let cases = [BF16, F16]
        .into_iter()
        .flat_map(|dtype| reducers.map(|reducer| [3, 16, 23, 128, 301].map(|len| (dtype, reducer, len))));
    for (dtype, reducer, len) in cases.flatten().step_by(stride()) {
        let mut kernel = with_inputs(&[dtype]);
        let x = cast(&mut kernel, 0, F32);
        let result = kernel.push(F32, Step::Reduce(reducer, Level::Group), &[x]);
        kernel.outputs.push(result);
        let infinity = dtype.float_format().max_code() + 1;
        let odd_ones = [0, 1, infinity - 1, infinity, infinity + 1, 0x7fff].map(|code| [code, code | 0x8000]);
        // Each stands once among values of either sign, and among zeros of either sign.
        let mut values = Vec::new();
        for (odd_one, kind) in odd_ones.into_iter().flatten().flat_map(|code| [0, 1, 2, 3].map(|kind| (code, kind))) {
            let mut row: Vec<_> = (0..len).map(|_| (kind % 2) << 15 | (kind / 2 * rng.u64(..infinity))).collect();
            row[rng.usize(..len)] = odd_one;
            values.extend(row);
        }
        values.truncate(values.len() - len);
        check_rows(&engines().collect::<Vec<_>>(), &kernel, &[values], len, Level::Group);
    }
}

/// With small slabs, so that several meet in each row, wherever its lines start.
#[test]
fn large_jobs_with_transposed_inputs_equal_the_interpreter() {
    let rng = &mut Rng::with_seed(23);
    let kernels = [
        Kernel::copy(U8),
        Kernel::copy(F32),
        Kernel::copy(F64),
        folded(&[F32], &[], BF16, Mode::new()),
        folded(&[BF16], &[], F8E4M3, Mode::new()),
        folded(&[U8], &[], F32, Mode::new()),
        folded(&[BF16, BF16], &[Mul], BF16, Mode::new()),
        folded(&[F16, F32, I8], &[Div, Add], F16, Mode::new()),
    ];
    let shapes = [[1, 128, 256], [1, 131, 259], [2, 130, 129], [1, 129, 200]];
    let cases = kernels.iter().flat_map(|kernel| shapes.map(|shape| (kernel, shape)));
    for (kernel, shape @ [_, rows, columns]) in cases.step_by(stride()) {
        let tuned = |name, default| match name {
            "cpu_stream_from" | "cpu_slab" => 0,
            "cpu_lanes" => 64,
            "cpu_group_strip" => 20_000,
            "cpu_transposed_depth" => 24,
            _ => default,
        };
        let (inputs, plane) = (kernel.input_dtypes().count(), (rows + 1) as isize * columns as isize);
        let operand = |(index, dtype): (usize, DType)| {
            let strides = match if index == 0 {
                0
            } else if index == inputs {
                1
            } else {
                rng.u8(..4)
            } {
                0 => [plane, 1, rows as isize + 1],
                1 => [plane, columns as isize, 1],
                2 => [0, 0, 1],
                _ => [0, 1, 0],
            };
            let layout = Layout::strided(&shape, &strides, rng.usize(..64), usize::MAX / 64).unwrap();
            Operand::with_layout(rng, dtype, dtype.packed_bits(), layout)
        };
        let operands: Vec<_> = kernel.input_dtypes().chain(kernel.output_dtypes()).enumerate().map(operand).collect();
        for Engine { simd, .. } in engines_with_chains() {
            let engine = Engine { simd, policy: Policy::new(tuned) };
            compare_on(&engine, kernel, &[], &operands, Layout::row_major(&shape).unwrap(), false);
        }
    }
}

/// Each input has to be gathered, and the last is large enough to be turned in pieces.
#[test]
fn chains_over_bands_equal_the_interpreter() {
    let rng = &mut Rng::with_seed(24);
    let views: [(&[usize], &[isize]); 8] = [
        (&[9000], &[2]),
        (&[9, 1000], &[-1000, -1]),
        (&[300, 23], &[32, 1]),
        (&[300, 23], &[0, 1]),
        (&[40, 256], &[1, 0]),
        (&[2, 2001, 3], &[6003, 1, 2001]),
        (&[2, 3, 2000], &[6000, 1, 3]),
        (&[141, 523], &[1, 141]),
    ];
    let cases = views.into_iter().flat_map(|view| [U8, BF16, F32].map(|dtype| (view, dtype)));
    for ((shape, strides), dtype) in cases.step_by(stride()) {
        let (kernel, dense) = (folded(&[dtype, BF16], &[Add], BF16, Mode::new()), Layout::row_major(shape).unwrap());
        let offset = if strides[0] < 0 { 9000 } else { 1 };
        let view = Layout::strided(shape, strides, offset, usize::MAX / 64).unwrap();
        let operands = [(dtype, view), (BF16, dense.clone()), (BF16, dense.clone())]
            .map(|(dtype, layout)| Operand::with_layout(rng, dtype, dtype.packed_bits(), layout));
        let tuned = |name, default| match name {
            "cpu_stream_from" => 0,
            "cpu_group_strip" if shape[0] == 141 => 1 << 20,
            "cpu_group_strip" => 20_000,
            _ => default,
        };
        for Engine { simd, .. } in engines_with_chains() {
            compare_on(&Engine { simd, policy: Policy::new(tuned) }, &kernel, &[], &operands, dense.clone(), false);
        }
    }
}
