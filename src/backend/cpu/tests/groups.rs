//! Reductions, and operands that hold one value for each group, on every kind of layout.

use super::jobs::{Operand, compare_plan, random_conversion};
use super::*;
use crate::layout::{Dims, Layout};
use crate::plan::{Access, Grouping, Level, Map, Plan, Request, Swizzle, Track, WHOLE};
use crate::program::{Kernel, NodeId, Primitive, Reducer, Step};
use crate::scalar::{Conversion, Mode, Rounding, cast_bits};
use DType::*;

/// The elements of a job, and the sets that they form.
struct Domain {
    shape: Vec<usize>,
    group: Option<Grouping>,
    block: Option<Grouping>,
    segment: Option<usize>,
}

impl Domain {
    fn random(rng: &mut Rng) -> Self {
        let side = |rng: &mut Rng| {
            [rng.usize(1..=5), rng.usize(1..=70), 8 * rng.usize(1..=20), 64 * rng.usize(1..=8), rng.usize(1..=2000)]
                [rng.usize(..5)]
        };
        let shapes = std::iter::repeat_with(|| (0..rng.usize(1..=4)).map(|_| side(rng)).collect::<Vec<_>>());
        let shape = shapes.into_iter().find(|shape| shape.iter().product::<usize>() <= 5000).unwrap();
        let end = if rng.bool() { shape.len() } else { rng.usize(1..=shape.len()) };
        let (last, two) = (end - 1..end, end.saturating_sub(2)..end);
        let group = match rng.u8(..8) {
            0 | 1 => None,
            2 => Some(Grouping { axes: last.clone(), sides: Some([1, side(rng)]) }),
            3 if end > 1 => Some(Grouping { axes: two, sides: Some([side(rng), side(rng)]) }),
            4 => Some(Grouping { axes: two, sides: None }),
            _ => Some(Grouping { axes: last.clone(), sides: None }),
        };
        let block = Grouping { axes: last, sides: Some([1, 8 << rng.u8(..5)]) };
        let block =
            (rng.u8(..3) > 0 && group.as_ref().is_none_or(|group| group.holds(&block, &shape))).then_some(block);
        let whole = group.as_ref().filter(|group| group.sides.is_none() && rng.u8(..3) == 0);
        let len = whole.map_or(0, |group| shape[group.axes.clone()].iter().product());
        Self { segment: Some(128 << rng.u8(..3)).filter(|&segment| segment < len), shape, group, block }
    }

    fn plan(&self, tracks: &[(Track, Map)], inputs: usize, outputs: usize) -> Plan {
        let (shape, group, block, segment) = (&self.shape[..], self.group.as_ref(), self.block.as_ref(), self.segment);
        Plan::grouped(&Request { shape, group, block, segment, is_ordered: true, tracks, inputs, outputs }).unwrap()
    }

    fn random_level(&self, rng: &mut Rng) -> Level {
        match rng.u8(..7) {
            0 | 1 if self.block.is_some() => Level::Block,
            2 | 3 if self.group.is_some() => Level::Group,
            4 => Level::Uniform,
            _ => Level::Element,
        }
    }

    fn blocks(&self, level: Level) -> Dims<usize> {
        let side = |axis| match level {
            Level::Element => 1,
            Level::Block => self.block.as_ref().unwrap().side(axis),
            Level::Group => self.group.as_ref().unwrap().side(axis),
            Level::Uniform => WHOLE,
        };
        (0..self.shape.len()).map(side).collect()
    }

    /// An operand with a value for each box of these `blocks`, and its way through the domain.
    fn operand(
        &self,
        rng: &mut Rng,
        dtype: DType,
        mut map: Map,
        is_output: bool,
        is_plain: bool,
    ) -> (Operand, (Track, Map)) {
        let mut shape: Vec<_> = self.shape.iter().zip(&map.blocks).map(|(len, &block)| len.div_ceil(block)).collect();
        let segments = self.segment.filter(|_| is_output && map.level == Level::Group);
        shape.push(segments.map_or(1, |len| self.shape.iter().product::<usize>().div_ceil(len)));
        let mut operand = match is_plain {
            true => Operand::with_layout(rng, dtype, dtype.packed_bits(), Layout::row_major(&shape).unwrap()),
            false => Operand::new(rng, dtype, &shape, !is_output),
        };
        let strides =
            operand.layout.strides().iter().zip(&shape).map(|(&stride, &len)| if len == 1 { 0 } else { stride });
        let (mut strides, mut offset): (Dims<_>, _) = (strides.collect(), operand.layout.offset());
        if let (&[rows, columns, 1], true) = (&shape[..], map.level == Level::Block && rng.bool()) {
            let tiles = [rows.div_ceil(128), columns.div_ceil(4)];
            operand = Operand::with_layout(rng, dtype, operand.bits, Layout::flat(tiles[0] * tiles[1] * 512));
            map.swizzle = Some(Swizzle { shift: 12, offset: 0, strides: [512 * tiles[1] as isize, 512, 16, 4, 1] });
            (strides, offset) = ([1 << 12, 1, 0].into_iter().collect(), 0);
        }
        map.segment_stride = strides.pop().unwrap();
        let track = Track { bits: operand.bits, offset, strides, access: Access::Strided };
        (operand, (track, map))
    }
}

/// A kernel in the making, whose values so far are all `f32`.
#[derive(Default)]
struct Draft {
    kernel: Kernel,
    values: Vec<(NodeId, Level)>,
    position: Option<NodeId>,
}

impl Draft {
    fn cast(&mut self, id: NodeId, to: DType) -> NodeId {
        let is_same = self.kernel.node(id).dtype == to;
        if is_same { id } else { self.kernel.push(to, Step::Cast(Conversion::default_for(to)), &[id]) }
    }

    fn constant(&mut self, value: f32) -> NodeId {
        self.kernel.push(F32, Step::Constant(value.to_bits().into()), &[])
    }

    fn op(&mut self, op: Primitive, args: &[NodeId]) -> NodeId {
        let dtype = if op.signature().is_predicate { Bool } else { self.kernel.node(args[args.len() - 1]).dtype };
        self.kernel.push(dtype, Step::Op(op), args)
    }

    /// Favours the latest, so that little is left unused.
    fn pick(&self, rng: &mut Rng) -> (NodeId, Level) {
        self.values[if rng.bool() { self.values.len() - 1 } else { rng.usize(..self.values.len()) }]
    }

    /// `value` as `to` wherever `condition` is below a limit, and otherwise zero bits.
    fn guarded(&mut self, condition: NodeId, value: NodeId) -> NodeId {
        let (limit, dtype) = (self.constant(3.0), self.kernel.node(value).dtype);
        let (is_below, zero) =
            (self.op(Primitive::Lt, &[condition, limit]), self.kernel.push(dtype, Step::Constant(0), &[]));
        self.op(Primitive::Select, &[is_below, value, zero])
    }

    fn grow(&mut self, rng: &mut Rng, domain: &Domain) {
        use Primitive::*;
        let ((a, level), (b, other), over) = (self.pick(rng), self.pick(rng), domain.random_level(rng));
        let is_grouping = matches!(over, Level::Block | Level::Group);
        let (id, level) = match rng.u8(..16) {
            0..4 if is_grouping => {
                let dtype = if rng.bool() { F32 } else { [F32, F64, I32, U32, I64, U64][rng.usize(..6)] };
                let reducers = [Reducer::Sum, Reducer::Max, Reducer::Min, Reducer::Sum, Reducer::Amax, Reducer::Amax];
                let (reducer, arg) = (reducers[rng.usize(..if dtype.is_float() { 6 } else { 3 })], self.cast(a, dtype));
                (self.kernel.push(dtype, Step::Reduce(reducer, over), &[arg]), over)
            }
            4 if is_grouping => (self.kernel.push(U64, Step::Index(over), &[]), Level::Element),
            5 => (self.cast(a, [BF16, BF16, F16, F8E4M3][rng.usize(..4)]), level),
            6 => (self.op([Abs, Round, Round, Sqrt][rng.usize(..4)], &[a]), level),
            7 => {
                let [min, max] = [-1.5, 2.5].map(|bound| self.constant(bound));
                (self.op(Clip, &[a, min, max]), level)
            }
            8 => (self.guarded(b, a), level.min(other)),
            9 if rng.u8(..3) == 0 => {
                let ([infinity, zero], magnitude) =
                    ([f32::INFINITY, 0.0].map(|value| self.constant(value)), self.op(Abs, &[a]));
                let is_finite = self.op(Lt, &[magnitude, infinity]);
                (self.op(Select, &[is_finite, a, zero]), level)
            }
            _ => (self.op([Add, Sub, Mul, Mul, Div, Maximum][rng.usize(..6)], &[a, b]), level.min(other)),
        };
        let id = self.cast(id, F32);
        self.values.push((id, level));
    }

    /// Adds an output, and returns the coarsest level that its track may have.
    fn finish(&mut self, rng: &mut Rng, is_usual: bool) -> Level {
        let ((id, level), (condition, other), to) = (self.pick(rng), self.pick(rng), random_dtype(rng, is_usual));
        let conversion = random_conversion(rng, F32, to);
        let (output, level) = match rng.u8(..10) {
            0 => (self.kernel.push(F32, Step::Reduce(Reducer::Amax, Level::Uniform), &[id]), Level::Uniform),
            1 => (0, self.values[0].1),
            2 | 3 if conversion.rounding == Rounding::Stochastic => {
                let position = *self.position.get_or_insert_with(|| self.kernel.push(U64, Step::Position(0), &[]));
                let [seed, offset] = [0, 1].map(|index| self.kernel.push(U64, Step::Scalar(index), &[]));
                let noise = self.kernel.push(U16, Step::Noise, &[seed, offset, position]);
                (self.kernel.push(to, Step::Cast(conversion), &[id, noise]), Level::Element)
            }
            2 | 3 if !conversion.is_copy(F32, to) => (self.kernel.push(to, Step::Cast(conversion), &[id]), level),
            4 | 5 => {
                let value = self.cast(id, to);
                (self.guarded(condition, value), level.min(other))
            }
            _ => (self.cast(id, to), level),
        };
        self.kernel.outputs.push(output);
        level
    }
}

fn random_dtype(rng: &mut Rng, is_usual: bool) -> DType {
    let usual = [F32, BF16, BF16, F16, F8E4M3, F8E5M2, F4E2M1, I8, U8, I4];
    *rng.choice(if is_usual { &usual[..] } else { DType::ALL }).unwrap()
}

/// Mostly values of one order of magnitude, whose sum shows the order in which they were added.
fn tame(rng: &mut Rng, operand: &mut Operand, dtype: DType) {
    let wild = [0, 0, 1, 30][rng.usize(..4)];
    operand.replace_patterns(|old| {
        let value = (8.0 * rng.f32() - 4.0).to_bits().into();
        if rng.u16(..1000) < wild { old } else { cast_bits(value, F32, dtype, Conversion::default_for(dtype), 0) }
    });
}

fn check_a_random_job(rng: &mut Rng) {
    let (domain, is_usual, is_plain, mut draft) = (Domain::random(rng), rng.u8(..4) > 0, rng.bool(), Draft::default());
    let (mut operands, mut tracks, inputs) = (Vec::new(), Vec::new(), rng.usize(1..=3));
    let mut levels = Vec::new();
    for input in 0..inputs {
        let dtype = random_dtype(rng, is_usual);
        let level = if input == 0 && rng.u8(..8) > 0 { Level::Element } else { domain.random_level(rng) };
        let mut blocks = domain.blocks(level);
        if input > 0 && level == Level::Element && rng.bool() {
            blocks.iter_mut().for_each(|block| *block = [1, 1, 3, 16, 32, WHOLE][rng.usize(..6)]);
        }
        let (mut operand, track) = domain.operand(rng, dtype, Map { level, blocks, ..Map::default() }, false, is_plain);
        if dtype.size() > 1 {
            tame(rng, &mut operand, dtype);
        }
        levels.push((draft.kernel.push(dtype, Step::Input(input), &[]), level));
        operands.push(operand);
        tracks.push(track);
    }
    draft.values = levels.into_iter().map(|(id, level)| (draft.cast(id, F32), level)).collect();
    (0..rng.usize(..12)).for_each(|_| draft.grow(rng, &domain));
    for output in 0..rng.usize(1..=3) {
        let coarsest = draft.finish(rng, is_usual);
        let node = draft.kernel.node(draft.kernel.outputs[output]);
        let keeps_level = matches!(node.step, Step::Reduce(_, Level::Uniform)) || rng.bool();
        let level = if keeps_level { coarsest } else { coarsest.min(domain.random_level(rng)) };
        let map = Map { level, blocks: domain.blocks(level), ..Map::default() };
        let (operand, track) = domain.operand(rng, node.dtype, map, true, is_plain);
        operands.push(operand);
        tracks.push(track);
    }
    let (mut kernel, outputs) = (draft.kernel, operands.len() - inputs);
    kernel.drop_unused();
    let are_elements = [0, inputs].iter().all(|&index| tracks[index].1.level == Level::Element);
    let in_place = outputs == 1
        && are_elements
        && kernel.nodes[0].dtype.bits() >= 8
        && kernel.nodes[0].dtype.bits() == kernel.node(kernel.outputs[0]).dtype.bits();
    if in_place {
        (operands[0], tracks[0]) = (operands[inputs].clone(), tracks[inputs].clone());
    }
    if draft.position.is_some() {
        let map = Map { blocks: domain.blocks(Level::Element), ..Map::default() };
        let (_, (track, map)) = domain.operand(rng, U8, map, false, is_plain);
        tracks.push((Track { bits: 0, ..track }, map));
    }
    let (plan, scalars) = (domain.plan(&tracks, inputs, outputs), [rng.u64(..), rng.u64(..)]);
    compare_plan(&random_engine(rng), &kernel, &scalars, &plan, &operands, in_place);
}

#[test]
fn grouped_jobs_equal_the_interpreter() {
    for seed in (0..6000).step_by(stride()) {
        check_a_random_job(&mut Rng::with_seed(seed));
    }
}

/// Compares a kernel on `[rows, len]`. Each input is of elements or rows, by its number of patterns.
pub fn check_rows(engines: &[Engine], kernel: &Kernel, inputs: &[Vec<u64>], len: usize, output: Level) {
    let (rng, shape) = (&mut Rng::with_seed(0), vec![inputs[0].len() / len, len]);
    let domain = Domain { shape, group: Some(Grouping { axes: 1..2, sides: None }), block: None, segment: None };
    let levels =
        inputs.iter().map(|patterns| if patterns.len() == inputs[0].len() { Level::Element } else { Level::Group });
    let operand = |(level, dtype)| {
        domain.operand(rng, dtype, Map { level, blocks: domain.blocks(level), ..Map::default() }, false, true)
    };
    let (mut operands, tracks): (Vec<_>, Vec<_>) =
        levels.chain([output]).zip(kernel.input_dtypes().chain(kernel.output_dtypes())).map(operand).unzip();
    for (operand, patterns) in operands.iter_mut().zip(inputs) {
        let mut patterns = patterns.iter();
        operand.replace_patterns(|_| *patterns.next().unwrap());
    }
    let plan = domain.plan(&tracks, inputs.len(), 1);
    engines.iter().for_each(|engine| compare_plan(engine, kernel, &[], &plan, &operands, false));
}

/// Random graphs seldom have the longer ones.
#[test]
fn every_chain_of_steps_equals_the_interpreter() {
    use Primitive::*;
    let rng = &mut Rng::with_seed(11);
    let types = [F32, BF16, BF16, F16, F8E4M3, F8E5M2Fnuz, F6E3M2, F4E2M1, I8, U8, I4];
    for case in (0..32 * 60).step_by(stride()) {
        let (len, rows, mut draft) = ([16, 32, 64, 80, 128, 328][rng.usize(..6)], rng.usize(1..=5), Draft::default());
        let steps = [Sub, if rng.bool() { Mul } else { Div }, Round, Mul, Add].into_iter().enumerate();
        let steps: Vec<_> = steps.filter(|&(bit, _)| case >> bit & 1 == 1).map(|(_, op)| op).collect();
        let mut inputs = Vec::new();
        for input in 0..=steps.len() {
            let dtype = types[rng.usize(..if input == 0 { types.len() } else { 4 })];
            let count = if input == 0 || rng.u8(..3) == 0 { rows * len } else { rows };
            let value = |_| match rng.u8(..100) {
                0 => pattern(rng, dtype),
                _ => cast_bits((8.0 * rng.f32() - 4.0).to_bits().into(), F32, dtype, Conversion::default_for(dtype), 0),
            };
            inputs.push((0..count).map(value).collect());
            draft.kernel.push(dtype, Step::Input(input), &[]);
        }
        let mut x = draft.cast(0, F32);
        for (input, op) in (1..).zip(steps) {
            let args = [x, if op == Mul && rng.u8(..4) == 0 { x } else { draft.cast(input, F32) }];
            x = if op == Round && rng.bool() {
                draft.cast(x, BF16)
            } else {
                draft.op(op, &args[..op.signature().arity])
            };
            x = draft.cast(x, F32);
        }
        let (output, level) = match rng.usize(..types.len() + 4).checked_sub(4) {
            Some(to) => (draft.cast(x, types[to]), Level::Element),
            None => {
                let reducer = [Reducer::Sum, Reducer::Sum, Reducer::Max, Reducer::Min, Reducer::Amax][rng.usize(..5)];
                (draft.kernel.push(F32, Step::Reduce(reducer, Level::Group), &[x]), Level::Group)
            }
        };
        draft.kernel.outputs.push(output);
        draft.kernel.drop_unused();
        check_rows(&engines().chain([random_engine(rng)]).collect::<Vec<_>>(), &draft.kernel, &inputs, len, level);
    }
}

/// Powers of two have a loop of their own, which must know its limits.
#[test]
fn every_bf16_scales_as_the_definition_says() {
    let magnitudes = (0..1u64 << 15).step_by(stride()).take((1 << 15) / stride() / 64 * 64);
    let values: Vec<_> = magnitudes.map(|magnitude| magnitude | u64::from(magnitude.count_ones() % 2) << 15).collect();
    let engine = engines().last().unwrap();
    for to in [F8E4M3, F8E5M2, F6E2M3, F6E3M2, F4E2M1, F8E4M3Fnuz, BF16] {
        let mut draft = Draft::default();
        let [x, scale] = [(0, BF16), (1, F32)].map(|(input, dtype)| draft.kernel.push(dtype, Step::Input(input), &[]));
        let x = draft.cast(x, F32);
        let product = draft.op(Primitive::Mul, &[x, scale]);
        let conversion = Conversion::new(F32, to, if to == BF16 { Mode::new() } else { Mode::SATURATE });
        let result = draft.kernel.push(to, Step::Cast(conversion), &[product]);
        draft.kernel.outputs.push(result);
        let greatest = (253 - to.float_format().bias as u64).saturating_sub(to.float_format().mantissa_bits.into());
        let powers = [0, 1, 127, greatest, greatest + 1].map(|field| field << 23);
        for scale in powers.into_iter().chain([0xbf80_0000, 0x3f80_8000, 0x7fff_ffff, 0xffff_ffff]) {
            let mut scales = vec![scale; values.len() / 32];
            // The first scale chooses the loop.
            scales[0] = 127 << 23;
            check_rows(&[engine], &draft.kernel, &[values.clone(), scales], 32, Level::Element);
        }
    }
}

/// Each has a way through memory of its own, which random jobs are too small or too irregular to reach.
#[test]
fn the_usual_quantisers_equal_the_interpreter() {
    let rng = &mut Rng::with_seed(12);
    let groupings =
        [(0..2, Some([4, 128])), (1..2, Some([1, 32])), (1..2, Some([1, 16])), (1..2, None), (0..1, Some([1, 4]))];
    let cases = groupings.into_iter().flat_map(|grouping| [F8E4M3, F4E2M1, I8].map(|to| (grouping.clone(), to)));
    for ((axes, sides), to) in cases.step_by(stride()) {
        let domain = Domain { shape: vec![7, 416], group: Some(Grouping { axes, sides }), block: None, segment: None };
        let mut draft = Draft::default();
        let input = draft.kernel.push(BF16, Step::Input(0), &[]);
        let x = draft.cast(input, F32);
        let amax = draft.kernel.push(F32, Step::Reduce(Reducer::Amax, Level::Group), &[x]);
        let [largest, half] = [6.0, 0.5].map(|value| draft.constant(value));
        let gain = draft.op(Primitive::Div, &[largest, amax]);
        let [scaled, condition] = [[x, gain], [amax, half]].map(|args| draft.op(Primitive::Mul, &args));
        let codes = draft.cast(scaled, to);
        let codes = draft.guarded(condition, codes);
        draft.kernel.outputs.extend([codes, gain]);
        let operand = |(dtype, level)| {
            domain.operand(rng, dtype, Map { level, blocks: domain.blocks(level), ..Map::default() }, false, true)
        };
        let (mut operands, tracks): (Vec<_>, Vec<_>) =
            [(BF16, Level::Element), (to, Level::Element), (F32, Level::Group)].into_iter().map(operand).unzip();
        // The guard fails in a few groups.
        operands[0].replace_patterns(|_| {
            let value = if rng.u16(..2000) == 0 { f32::INFINITY } else { 7.0 * rng.f32() - 3.5 };
            (value.to_bits() >> 16).into()
        });
        for (simd, stream_from) in Simd::available().flat_map(|simd| [(simd, 0), (simd, usize::MAX)]) {
            let policy = Policy::new(|name, default| if name == "cpu_stream_from" { stream_from } else { default });
            compare_plan(&Engine { simd, policy }, &draft.kernel, &[], &domain.plan(&tracks, 1, 2), &operands, false);
        }
    }
}

#[test]
fn only_few_long_groups_are_cut_into_segments() {
    let (engine, pool) = (engines().last().unwrap(), rayon::ThreadPoolBuilder::new().num_threads(8).build().unwrap());
    let segment_len = |shape: [usize; 2], output| {
        let domain = Domain {
            shape: shape.into(),
            group: Some(Grouping { axes: 1..2, sides: None }),
            block: None,
            segment: None,
        };
        let tracks = [Level::Element, output].map(|level| {
            let strides = if level == Level::Element { [shape[1] as isize, 1] } else { [1, 0] };
            let track = Track { bits: 32, offset: 0, strides: strides.into_iter().collect(), access: Access::Strided };
            (track, Map { level, blocks: domain.blocks(level), ..Map::default() })
        });
        pool.install(|| crate::backend::cpu::groups::segment_len(&engine, &domain.plan(&tracks, 1, 1)))
    };
    assert_eq!(segment_len([1, 1 << 24], Level::Element), Some(1 << 18));
    assert_eq!(segment_len([7, 1 << 20], Level::Group), Some(1 << 17));
    assert_eq!(segment_len([7, 1 << 20], Level::Element), None, "most threads are busy without a second pass");
    assert_eq!(segment_len([300, 4096], Level::Group), None, "the rows are shorter than a strip");
    assert_eq!(segment_len([1, 1 << 17], Level::Group), None, "the job is too small for threads");
}
