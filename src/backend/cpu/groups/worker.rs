//! One thread's way through its panels.

use super::Shared;
use super::chain::clear_where_false;
use super::geometry::{Panel, Strip};
use super::program::{Array, ArrayId, Formula, Stage, Task};
use super::reduce::{Combiner, greatest_magnitude, sum_lines};
use super::transfer::{Direction, Placement, Region};
use super::view::{Shape, View};
use crate::backend::cpu::chain::{Chain, Port, REDUCED, SHORTEST_RUN, Sweep, Writing};
use crate::backend::cpu::fused::Evaluator;
use crate::backend::cpu::memory::{Line, try_vec};
use crate::backend::cpu::simd::{Ahead, LINE, Lookahead, with_word};
use crate::dtype::DType;
use crate::error::Result;
use crate::plan::Level;
use crate::scalar::{Conversion, cast_bits};
use smallvec::SmallVec;
use std::ops::Range;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};

/// A transposition touches many lines of an array at once. If they are a multiple of this many cache lines long, each
/// gets one more, so that they fall into different cache sets.
const PADDED_LINES: usize = 8;

/// An array's own memory, and where the array is now.
#[derive(Default)]
struct Slot {
    buffer: *mut u8,
    /// The bytes from one strip's copy to the next.
    pitch: usize,
    view: View,
    /// The output whose memory that is, if it was offered.
    output: Option<usize>,
    /// The view is of an operand's bytes, each of which has two values.
    is_packed: bool,
    /// The view is of the first row of each group in an operand, whose other rows follow this far apart.
    row_pitch: Option<isize>,
    /// The cursor through the values that it will be loaded with next.
    cursor: Option<usize>,
    /// What was last gathered, and to where. A broadcast operand need not be gathered again.
    held: Option<(Placement, View)>,
}

pub(super) struct Worker<'a> {
    shared: &'a Shared<'a>,
    /// One for each array, and for each formula.
    slots: Vec<Slot>,
    evaluators: Vec<Evaluator<'a>>,
    /// Cursors through the inputs that will be read next.
    ahead: SmallVec<[Lookahead; 4]>,
    /// The cost of the tasks that advance them, each by its share.
    pacing_cost: usize,
    /// Each has room for an array of any type.
    scratch: [*mut u8; 2],
    /// Owns the buffers and the scratch.
    _memory: Vec<Line>,
}

impl<'a> Worker<'a> {
    pub fn new(shared: &'a Shared<'a>) -> Result<Self> {
        let Shared { engine, geometry, program, .. } = shared;
        // An odd number of lines keeps neighbouring arrays out of each other's cache sets.
        let lines = |level, size: usize| {
            let lines = (geometry.capacity(level) * size).div_ceil(LINE);
            (lines + if geometry.transposes { lines / PADDED_LINES } else { 0 }) | 1
        };
        let mut copies: Vec<_> =
            program.arrays.iter().map(|array| if array.is_kept { geometry.strips() } else { 1 }).collect();
        for task in program.stages.iter().flat_map(|stage| &stage.for_each_strip) {
            if let Task::Reduce { pending: Some(pending), .. } | Task::Search { pending: Some(pending), .. } = *task {
                copies[pending] = geometry.strips().ilog2() as usize + 1;
            }
        }
        let arrays = || {
            program.arrays.iter().zip(&copies).map(|(array, &copies)| (array, lines(array.level, array.size), copies))
        };
        let scratch_lines = lines(Level::Element, size_of::<u64>());
        let total = arrays().map(|(_, lines, copies)| lines * copies).sum::<usize>() + 2 * scratch_lines;
        let mut memory = try_vec(total, Line::new)?;
        let mut next = memory.as_mut_ptr();
        let mut take = |lines: usize| {
            let taken = next.cast::<u8>();
            next = next.wrapping_add(lines);
            taken
        };
        let slots = arrays().map(|(array, lines, copies)| {
            let pitch = if array.is_kept { lines * LINE } else { 0 };
            Slot { buffer: take(lines * copies), pitch, ..Slot::default() }
        });
        let slots = slots.collect();
        let evaluator = |formula: &'a Formula| {
            Evaluator::new(
                &formula.schedule,
                engine.simd,
                engine.policy.block_len.min(geometry.capacity(formula.level)),
            )
        };
        let evaluators = program.formulas.iter().map(evaluator).collect::<Result<_>>()?;
        let scratch = [take(scratch_lines), take(scratch_lines)];
        Ok(Self { shared, slots, evaluators, ahead: SmallVec::new(), pacing_cost: 0, scratch, _memory: memory })
    }

    /// # Safety
    /// The job must keep its promises, and no other thread may have these panels.
    pub unsafe fn run(&mut self, panels: Range<usize>) {
        let &Shared { geometry, program, is_large, .. } = self.shared;
        let mut panels = panels.map(|index| geometry.panel(index)).peekable();
        while let Some(panel) = panels.next() {
            if is_large && geometry.keeps_values {
                self.look_ahead(panels.peek().map(Panel::as_strip), &program.stages);
            }
            let whole = panel.as_strip();
            self.reset_views(&whole, |level| level == Level::Group);
            for stage in &program.stages {
                // SAFETY: the panel lies within the plan, and each task reads only what earlier ones have filled.
                stage.for_panel.iter().for_each(|task| unsafe { self.run_task(task, &whole) });
                if stage.for_each_strip.is_empty() {
                    continue;
                }
                for strip in (0..).map_while(|number| geometry.strip(&panel, number)) {
                    if is_large && !geometry.keeps_values {
                        self.look_ahead(geometry.strip(&panel, strip.number + 1), std::slice::from_ref(stage));
                    }
                    self.reset_views(&strip, |level| level < Level::Group);
                    // SAFETY: the strip is part of the panel, and each task reads only what earlier ones have filled.
                    stage.for_each_strip.iter().for_each(|task| unsafe { self.run_task(task, &strip) });
                }
            }
        }
    }

    /// Has the tasks of these stages prefetch the elements that they will load for `next`.
    fn look_ahead(&mut self, next: Option<Strip<'_>>, stages: &[Stage]) {
        let Shared { engine, geometry, program, operands, .. } = self.shared;
        self.ahead.clear();
        let Some(next) = next else { return };
        let tasks = || stages.iter().flat_map(|stage| &stage.for_each_strip);
        let regions = Region::all(geometry, Level::Element, &next);
        self.pacing_cost = tasks().map(|task| program.cost(task)).sum::<usize>().max(1);
        for task in tasks() {
            if let &Task::Load { track, to, repeats: false } = task
                && self.level(to) == Level::Element
                && let Some(placement) =
                    operands[track].placement(&regions[0]).filter(|placement| !placement.is_broadcast())
            {
                let quarters = if placement.is_transposed() { engine.policy.busy_turning_quarters } else { 0 };
                let cursor = operands[track].lookahead(&placement).paced(operands[track].track.bits as usize, quarters);
                self.slots[to].cursor = Some(self.ahead.len());
                self.ahead.push(cursor);
            }
        }
    }

    /// The cursors, at the pace that this task sets for them.
    fn ahead(&mut self, task: &Task) -> Ahead<'_> {
        Ahead::new(&mut self.ahead, [self.shared.program.cost(task), self.pacing_cost])
    }

    /// Puts arrays in their own memory.
    fn reset_views(&mut self, strip: &Strip<'_>, takes: impl Fn(Level) -> bool) {
        let Shared { geometry, program, .. } = self.shared;
        for (slot, array) in self.slots.iter_mut().zip(&program.arrays).filter(|(_, array)| takes(array.level)) {
            let start = slot.buffer.wrapping_add(strip.number * slot.pitch);
            let len = array.shape(geometry, strip).len;
            let pads = geometry.transposes
                && array.level == Level::Element
                && (len * array.size).is_multiple_of(PADDED_LINES * LINE);
            slot.view = View::dense(start, array.size, len + if pads { LINE / array.size } else { 0 });
            (slot.output, slot.is_packed, slot.row_pitch) = (None, false, None);
        }
    }

    fn level(&self, array: ArrayId) -> Level {
        self.shared.program.arrays[array].level
    }

    fn array(&self, array: ArrayId, strip: &Strip<'_>) -> (View, Shape) {
        (self.slots[array].view, self.shared.program.arrays[array].shape(self.shared.geometry, strip))
    }

    /// Makes a track's memory the array, if tasks can use it as it lies. Only chains can use packed values.
    fn borrow(
        &mut self,
        array: ArrayId,
        track: usize,
        placement: Option<Placement>,
        may_pack: bool,
        strip: &Strip<'_>,
    ) -> bool {
        let (operand, least_len) = (&self.shared.operands[track], self.shared.engine.policy.join_rows_below);
        let (shape, is_packed) = (self.array(array, strip).1, operand.track.bits == 4);
        let view = placement
            .filter(|_| may_pack || !is_packed)
            .and_then(|placement| operand.as_view(&placement, shape, least_len));
        view.inspect(|&view| (self.slots[array].view, self.slots[array].is_packed) = (view, is_packed)).is_some()
    }

    /// The same for tiles that lie side by side.
    fn borrow_tiles(&mut self, array: ArrayId, track: usize, placement: Option<Placement>) -> bool {
        let Shared { engine, geometry, operands, .. } = self.shared;
        let as_tiles = |placement| operands[track].as_tiles(&placement, engine.policy.join_rows_below);
        let Some((view, pitch)) = placement.filter(|_| !geometry.is_across).and_then(as_tiles) else { return false };
        (self.slots[array].view, self.slots[array].row_pitch) = (view, Some(pitch));
        true
    }

    unsafe fn load(&mut self, track: usize, to: ArrayId, repeats: bool, strip: &Strip<'_>) {
        let Shared { engine, geometry, program, operands, .. } = self.shared;
        let (array, regions) = (&program.arrays[to], Region::all(geometry, self.level(to), strip));
        let placement = operands[track].whole_placement(&regions);
        if self.borrow(to, track, placement, array.readers == array.chained_readers, strip)
            || (array.may_be_tiles() && self.borrow_tiles(to, track, placement))
            || repeats
        {
            return;
        }
        let slot = &mut self.slots[to];
        let held = placement.map(|placement| (placement, slot.view));
        if std::mem::replace(&mut slot.held, held) != held || held.is_none() {
            let mut none = Lookahead::default();
            let ahead = slot.cursor.and_then(|cursor| self.ahead.get_mut(cursor)).unwrap_or(&mut none);
            for region in &regions {
                // SAFETY: the caller vouches for the strip, and the view is the array's own memory.
                unsafe { operands[track].transfer(engine.simd, region, slot.view, Direction::Load, ahead) };
            }
        }
    }

    fn offer(&mut self, id: ArrayId, track: usize, streams: bool, strip: &Strip<'_>) {
        let Shared { geometry, program, operands, .. } = self.shared;
        let array = &program.arrays[id];
        if array.is_kept || (streams && array.level == Level::Element && !array.may_stream()) {
            return;
        }
        let placement = operands[track].whole_placement(&Region::all(geometry, array.level, strip));
        if self.borrow(id, track, placement, array.may_stream() && !array.is_guarded_by_element, strip)
            || (array.may_stream() && self.borrow_tiles(id, track, placement))
        {
            self.slots[id].output = Some(track);
        }
    }

    unsafe fn chain(
        &mut self,
        chain: &Chain,
        (to, sources, guard): (ArrayId, &[ArrayId], Option<ArrayId>),
        streams: bool,
        strip: &Strip<'_>,
    ) {
        let Shared { engine, geometry, program, .. } = self.shared;
        let arrays: SmallVec<[_; 6]> = [to].into_iter().chain(sources.iter().copied()).chain(guard).collect();
        let ports: SmallVec<[_; 6]> = arrays.iter().map(|&array| self.port(array, strip)).collect();
        let streams = streams && self.slots[to].output.is_some() && program.arrays[to].may_stream();
        let writing = if streams { Writing::Streamed } else { Writing::Cached };
        let mut ahead = Ahead::new(&mut self.ahead, [chain.cost(), self.pacing_cost]);
        // SAFETY: the caller vouches for the arrays. Their parts below hold whole blocks and bytes.
        let mut run = |ports: &[Port], shape @ Shape { lines, len }| unsafe {
            let (ports, guard) = ports.split_at(1 + sources.len());
            chain.run(engine.simd, Sweep { ports, lines, len, writing }, ahead.reborrow());
            guard.iter().for_each(|&guard| clear_where_false(engine.simd, guard, ports[0], shape));
        };
        let shape = geometry.shape(Level::Element, strip);
        let each =
            || arrays.iter().zip(&ports).map(|(&array, port)| (&self.slots[array], &program.arrays[array], port));
        if each().all(|(slot, ..)| slot.row_pitch.is_none()) {
            return run(&ports, shape);
        }
        let rows = Shape { lines: shape.len / strip.panel.width, len: strip.panel.width };
        let with_row_pitch = |slot: &Slot, port: Port| Port {
            pitch: slot.row_pitch.map_or(port.pitch, |pitch| pitch * port.size as isize),
            ..port
        };
        // A row of all the tiles at a time makes longer runs in memory.
        let side_by_side = each().map(|(slot, array, &port)| match (slot.row_pitch, array.level) {
            (Some(_), _) => Some(with_row_pitch(slot, port)),
            (None, Level::Group) if slot.view.pitch == 1 && rows.len.is_power_of_two() && rows.len >= SHORTEST_RUN => {
                Some(Port { pitch: 0, shift: rows.len.ilog2(), ..port })
            }
            _ => None,
        });
        if let Some(ports) = side_by_side.collect::<Option<SmallVec<[_; 6]>>>() {
            return run(&ports, Shape { len: shape.lines * rows.len, ..rows });
        }
        for group in 0..shape.lines {
            let ports = each().map(|(slot, _, port)| with_row_pitch(slot, port.folded(group, shape.len, rows.len)));
            run(&ports.collect::<SmallVec<[_; 6]>>(), rows);
        }
    }

    unsafe fn run_task(&mut self, task: &Task, strip: &Strip<'_>) {
        let &Shared { engine, geometry, operands, in_place, is_large, .. } = self.shared;
        let (simd, streams) = (engine.simd, is_large && !in_place);
        // SAFETY: every view holds its array for this strip, in memory of its own or in an operand's. An output's
        // memory is offered only if it is no input's, so no task writes where it reads.
        unsafe {
            match *task {
                Task::Load { track, to, repeats } => self.load(track, to, repeats, strip),
                Task::Offer { array, track } if !in_place => self.offer(array, track, streams, strip),
                Task::Offer { .. } => {}
                Task::Store { from, track } if self.slots[from].output == Some(track) => {}
                Task::Store { from, track } => {
                    let (view, level) = (self.slots[from].view, self.level(from));
                    let direction = Direction::Store { streams: streams && level == Level::Element };
                    for region in &Region::all(geometry, level, strip) {
                        operands[track].transfer(simd, region, view, direction, &mut Lookahead::default());
                    }
                }
                Task::Index { level, to } => self.index(level, to, strip),
                Task::Repeat { from, to } => self.repeat(from, to, strip),
                Task::Evaluate(index) => self.evaluate(index, self.shared.program.cost(task), strip),
                Task::Chain { ref chain, ref sources, guard, to } => {
                    self.chain(chain, (to, sources, guard), streams, strip)
                }
                Task::SumLines { from, to } => {
                    let (view, shape) = self.array(from, strip);
                    sum_lines(simd, view, shape, self.slots[to].view, self.ahead(task));
                }
                Task::Reduce { ref combiner, from, to, pending } => {
                    self.reduce(combiner, [from, to], self.shared.program.cost(task), strip);
                    self.carry(combiner, to, pending, strip);
                }
                Task::Search { search, ref combiner, from, keys, to, pending } => {
                    let by_group = [keys, to].map(|array| self.slots[array].view.start);
                    search.run(simd, self.array(from, strip), (strip.elements.start, geometry.is_across), by_group);
                    self.carry(combiner, to, pending, strip);
                }
                Task::Raise { from, dtype, skips_non_finite, track } => {
                    let (view, shape) = self.array(from, strip);
                    let limit = if skips_non_finite { dtype.float_format().max_code() } else { u64::MAX };
                    let greatest = greatest_magnitude(simd, view, shape, limit, self.ahead(task));
                    let greatest =
                        cast_bits(greatest, dtype, DType::F32, Conversion::default_for(DType::F32), 0) as i32;
                    let output = AtomicI32::from_ptr(operands[track].first_address().cast());
                    // Reading first leaves the line shared between cores.
                    if output.load(Relaxed) < greatest {
                        output.fetch_max(greatest, Relaxed);
                    }
                }
            }
        }
    }

    fn port(&self, id: ArrayId, strip: &Strip<'_>) -> Port {
        let (Shared { geometry, program, .. }, len) = (self.shared, strip.elements.len());
        let shift = match program.arrays[id] {
            Array { is_reduced: true, .. } => REDUCED.ilog2(),
            Array { level: Level::Element, .. } => 0,
            Array { level: Level::Block, .. } => geometry.block.ilog2(),
            // That lets the chain join the lines.
            _ if len.is_power_of_two() && len >= SHORTEST_RUN => len.ilog2(),
            _ => Port::STILL,
        };
        let [line_shift, shift] = if geometry.is_across { [shift, 0] } else { [0, shift] };
        Port { shift: shift + u32::from(self.slots[id].is_packed), line_shift, ..self.slots[id].view.port() }
    }

    unsafe fn index(&self, level: Level, to: ArrayId, strip: &Strip<'_>) {
        let (Shared { engine, geometry, .. }, (view, Shape { lines, len })) = (self.shared, self.array(to, strip));
        let mask = if level == Level::Block { geometry.block - 1 } else { usize::MAX };
        for line in 0..lines {
            let (first, step) =
                if geometry.is_across { (strip.elements.start + line, 0) } else { (strip.elements.start, 1) };
            // SAFETY: the line holds `len` values of `u64`.
            unsafe {
                engine.simd.fill(
                    view.at(line, 0).cast(),
                    len,
                    #[inline(always)]
                    move |index| ((first + index * step) & mask) as u64,
                );
            }
        }
    }

    unsafe fn repeat(&self, from: ArrayId, to: ArrayId, strip: &Strip<'_>) {
        let (geometry, source) = (self.shared.geometry, self.slots[from].view);
        let (view, Shape { lines, len }) = self.array(to, strip);
        let run = if self.level(from) == Level::Block { geometry.block } else { lines.max(len) };
        for line in 0..lines {
            // SAFETY: the source has a value for each run, and lies apart from the line.
            unsafe {
                if geometry.is_across {
                    view.at(line, 0).copy_from_nonoverlapping(source.at(line / run, 0), len * view.size);
                    continue;
                }
                with_word!(view.size, T => {
                    let values = std::slice::from_raw_parts_mut(view.at(line, 0).cast::<std::mem::MaybeUninit<T>>(), len);
                    for (index, values) in values.chunks_mut(run).enumerate() {
                        values.fill(source.at(line, index).cast::<std::mem::MaybeUninit<T>>().read());
                    }
                });
            }
        }
    }

    unsafe fn evaluate(&mut self, index: usize, cost: usize, strip: &Strip<'_>) {
        let Shared { engine, geometry, program, .. } = self.shared;
        let Formula { level, sources, results, .. } = &program.formulas[index];
        let evaluator = &mut self.evaluators[index];
        let view = |&array: &ArrayId| self.slots[array].view;
        let Shape { lines, len } = geometry.shape(*level, strip).joined(sources.iter().chain(results).map(view));
        let block_len = engine.policy.block_len;
        for (line, start) in (0..lines).flat_map(|line| (0..len).step_by(block_len).map(move |start| (line, start))) {
            let len = block_len.min(len - start);
            for (source, view) in sources.iter().map(view).enumerate() {
                evaluator.set_source(source, view.at(line, start));
            }
            for (output, view) in results.iter().map(view).enumerate() {
                evaluator.offer_target(output, Some(view.at(line, start)));
            }
            Ahead::new(&mut self.ahead, [cost, self.pacing_cost]).pacer(len).tick();
            // SAFETY: the block lies within each array, and no result's array overlaps another array.
            unsafe {
                evaluator.run(len, Ahead::default());
                for (output, view) in results.iter().map(view).enumerate() {
                    if evaluator.output(output) != view.at(line, start) {
                        view.at(line, start).copy_from_nonoverlapping(evaluator.output(output), len * view.size);
                    }
                }
            }
        }
    }

    unsafe fn reduce(&mut self, combiner: &Combiner, [from, to]: [ArrayId; 2], cost: usize, strip: &Strip<'_>) {
        let (Shared { engine, geometry, program, .. }, results) = (self.shared, self.slots[to].view);
        let run = if self.level(to) == Level::Block { geometry.block } else { strip.elements.len() };
        let run = if program.arrays[from].is_reduced { run.div_ceil(REDUCED) } else { run };
        let (array @ (view, Shape { lines: groups, len }), width) = (self.array(from, strip), strip.panel.width);
        let (simd, ahead) = (engine.simd, Ahead::new(&mut self.ahead, [cost, self.pacing_cost]));
        // SAFETY: the caller vouches for the arrays, and the scratch has room for any. So with tiles, which are of 16
        // bits, it has room for their rows' extremes beyond a copy of them.
        unsafe {
            let Some(pitch) = self.slots[from].row_pitch else {
                return combiner.reduce(simd, array, (run, geometry.is_across), results, self.scratch, ahead);
            };
            let (lines, of_rows) =
                (len / width, View::dense(self.scratch[0].add(groups * len * view.size), view.size, groups));
            let rows = (View { pitch, ..view }, Shape { lines, len: groups * width });
            combiner.reduce(simd, rows, (width, false), of_rows, self.scratch, ahead);
            let (columns, results) = (Shape { lines, len: groups }, View::dense(results.start, view.size, groups));
            combiner.reduce(simd, (of_rows, columns), (lines, true), results, self.scratch, Ahead::default());
        }
    }

    /// Combines a strip's results for its groups with those of earlier strips.
    unsafe fn carry(&self, combiner: &Combiner, results: ArrayId, pending: Option<ArrayId>, strip: &Strip<'_>) {
        let (Some(pending), results) = (pending, self.slots[results].view) else { return };
        let (groups, is_last) = (strip.panel.groups(), strip.elements.end == strip.panel.elements.end);
        let (simd, pending) = (self.shared.engine.simd, View::dense(self.slots[pending].buffer, results.size, groups));
        // SAFETY: `pending` has room for as many arrays of groups as the count of strips has bits, and those are dense.
        unsafe { combiner.carry(simd, (strip.number, is_last), pending, [results.start, self.scratch[0]], groups) };
    }
}
