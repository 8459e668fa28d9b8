//! From a kernel to a program. Each stage asks for the values that it must store or reduce, and whatever those need
//! is computed first.

use super::chain::{guarded, if_finite, reducing, stored};
use super::draft::{Draft, Nodes};
use super::geometry::Geometry;
use super::program::{Array, ArrayId, Program, Stage, Task};
use super::reduce::Combiner;
use super::search::Search;
use crate::backend::cpu::chain::{self, Chain, REDUCED, SHORTEST_RUN, Source, Target, Term, WINDOW};
use crate::backend::cpu::simd::Simd;
use crate::dtype::DType;
use crate::plan::{Level, Plan};
use crate::program::{Kernel, NodeId, Primitive, Reducer, Step};
use smallvec::SmallVec;

/// A value that costs no more than this many links is computed by each chain that needs it. Keeping it would cost more.
const MOST_REPEATED: usize = 5;

/// What is known of a node.
#[derive(Clone, Copy)]
struct Value {
    level: Level,
    /// The first stage that can compute it.
    stage: usize,
    /// The track that it is read from.
    track: Option<usize>,
    /// Whether a chain computes it, and if not, the draft that does.
    is_chained: bool,
    /// Whether a chain can compute it on its way to a later node.
    is_passed: bool,
    home: Option<usize>,
    /// Its array at each level up to `Level::Group`, with the last stage in which that was filled.
    arrays: [Option<(ArrayId, usize)>; 3],
}

struct Compiler<'a> {
    kernel: &'a Kernel,
    geometry: &'a Geometry,
    has_chains: bool,
    values: Vec<Value>,
    drafts: Vec<Draft>,
    program: Program,
}

impl Program {
    /// The kernel must have been simplified.
    pub fn new(kernel: &Kernel, plan: &Plan, geometry: &Geometry, simd: Simd, in_place: bool) -> Self {
        let has_chains = Chain::can_serve(simd, kernel);
        let values = survey(kernel, plan, geometry);
        let mut compiler =
            Compiler { kernel, geometry, has_chains, values, drafts: Vec::new(), program: Self::default() };
        if has_chains {
            compiler.find_links(simd);
        }
        let last = compiler.values.iter().map(|value| value.stage).max().unwrap_or(0);
        for _ in 0..=last {
            compiler.add_stage(plan.inputs().len(), if in_place { last } else { 0 });
        }
        if in_place {
            // Tasks read inputs where they lie, up to the last one.
            compiler.program.stages[last].for_each_strip.sort_by_key(|task| matches!(task, Task::Store { .. }));
        }
        compiler.program.formulas = compiler.drafts.iter().map(|draft| draft.formula(kernel, simd)).collect();
        compiler.program
    }
}

/// Finds each node's level and stage.
fn survey(kernel: &Kernel, plan: &Plan, geometry: &Geometry) -> Vec<Value> {
    let mut values = Vec::<Value>::with_capacity(kernel.nodes.len());
    for node in &kernel.nodes {
        let args = || node.args.iter().map(|&arg| &values[arg as usize]);
        let track = match node.step {
            Step::Input(input) => Some(input),
            Step::Position(position) => Some(plan.operands().len() + position),
            _ => None,
        };
        let level = match (track, &node.step) {
            (Some(track), _) => geometry.levels[track],
            (_, Step::Index(_)) => Level::Element,
            (_, &Step::Reduce(_, level)) => level,
            _ => args().map(|arg| arg.level).min().unwrap_or(Level::Uniform),
        };
        let ends_stage = matches!(node.step, Step::Reduce(_, Level::Group));
        let stage = args().map(|arg| arg.stage).max().unwrap_or(0) + usize::from(ends_stage);
        values.push(Value { level, stage, track, is_chained: false, is_passed: false, home: None, arrays: [None; 3] });
    }
    values
}

impl Compiler<'_> {
    fn value(&self, id: NodeId) -> &Value {
        &self.values[id as usize]
    }

    fn stage(&self) -> usize {
        self.program.stages.len() - 1
    }

    fn constant(&self, id: NodeId) -> Option<f32> {
        let node = self.kernel.node(id);
        let Step::Constant(bits) = node.step else { return None };
        (node.dtype == DType::F32).then(|| f32::from_bits(bits as u32))
    }

    /// A node's guard and its value, if a chain can write that and then clear it.
    fn guarded(&self, id: NodeId) -> Option<[NodeId; 2]> {
        guarded(self.kernel, id).filter(|&[guard, value]| {
            let is_coarse = matches!(self.value(guard).level, Level::Block | Level::Group);
            is_coarse && self.value(value).is_chained && guarded(self.kernel, value).is_none()
        })
    }

    fn find_links(&mut self, simd: Simd) {
        let kernel = self.kernel;
        let (mut uses, mut costs) = (vec![0; kernel.nodes.len()], vec![0; kernel.nodes.len()]);
        for node in &kernel.nodes {
            let is_square = matches!(node.args[..], [a, b] if a == b);
            node.args[usize::from(is_square)..].iter().for_each(|&arg| uses[arg as usize] += 1);
        }
        kernel.outputs.iter().for_each(|&id| uses[id as usize] += 1);
        for (id, node) in kernel.nodes.iter().enumerate() {
            if self.values[id].level != Level::Element {
                continue;
            }
            let can_link = chain::can_link(simd, kernel, id as NodeId, |id| self.constant(id));
            let own = match node.step {
                Step::Op(op) if op.is_sequence() => MOST_REPEATED + 1,
                Step::Op(Primitive::Div | Primitive::Sqrt) => 3,
                Step::Cast(_) if node.dtype == DType::F32 => 0,
                Step::Cast(_) => MOST_REPEATED,
                _ => 1,
            };
            let cost = own + node.args.iter().map(|&arg| costs[arg as usize]).sum::<usize>();
            // A widening is never worth keeping.
            let is_passed = can_link && (uses[id] == 1 || cost <= MOST_REPEATED || own == 0);
            costs[id] = if is_passed { cost.min(2 * MOST_REPEATED) } else { 0 };
            self.values[id].is_passed = is_passed;
            self.values[id].is_chained = can_link || self.guarded(id as NodeId).is_some();
        }
    }

    /// No elements are stored before the stage `first_store`.
    fn add_stage(&mut self, first_output: usize, first_store: usize) {
        self.program.stages.push(Stage::default());
        let (kernel, stage) = (self.kernel, self.stage());
        for value in self.values.iter_mut().filter(|_| !self.geometry.keeps_values) {
            value.arrays[..Level::Group as usize].fill(None);
            value.home.take_if(|_| value.level < Level::Group);
        }
        let is_reduction = |&id: &NodeId| matches!(kernel.node(id).step, Step::Reduce(..));
        let ends_stage = |id: &NodeId| (self.value(*id).level, self.value(*id).stage) == (Level::Group, stage + 1);
        let reductions: Nodes = (0..kernel.nodes.len() as NodeId).filter(is_reduction).filter(ends_stage).collect();
        let outputs = (first_output..).zip(kernel.outputs.iter().copied());
        let earliest = |track: usize| if self.geometry.levels[track] == Level::Element { first_store } else { 0 };
        let is_due = |&(track, id): &(usize, NodeId)| self.value(id).stage.max(earliest(track)) == stage;
        let outputs: SmallVec<[_; 4]> = outputs.filter(is_due).collect();
        let is_raised = |id: &NodeId| matches!(kernel.node(*id).step, Step::Reduce(_, Level::Uniform));

        let unreduced = reductions.iter().chain(outputs.iter().map(|(_, id)| id).filter(|id| is_raised(id)));
        let unreduced = unreduced
            .filter(|&&id| !self.starts_in_chain(id) && !self.starts_with_lines(id))
            .filter(|&&id| self.searched(id).is_none() && self.raised_as_stored(id).is_none())
            .map(|&id| kernel.node(id).args[0]);
        self.compute(&outputs.iter().map(|&(_, id)| id).chain(unreduced).collect::<Nodes>());
        for (track, id) in outputs {
            let node = kernel.node(id);
            match (&node.step, self.geometry.levels[track]) {
                (Step::Reduce(_, Level::Uniform), _) => {
                    let stored = self.raised_as_stored(id);
                    let from = if let Some(stored) = stored { self.elements(stored) } else { self.unreduced(id) };
                    let (dtype, skips_non_finite) = (kernel.node(stored.unwrap_or(id)).dtype, stored.is_some());
                    self.push(Level::Element, Task::Raise { from, dtype, skips_non_finite, track });
                }
                (&Step::Constant(bits), Level::Uniform) => self.program.uniform_outputs.push((track, bits)),
                (_, level) => self.store(id, level, track),
            }
        }
        reductions.into_iter().for_each(|id| self.reduce(id));
    }

    fn store(&mut self, id: NodeId, level: Level, track: usize) {
        let mut from = self.array(id, level);
        if self.value(id).track.is_some() {
            // Only a formula makes an input canonical.
            let draft = self.push_draft(level, &[id], Nodes::new());
            from = self.add_result(draft, id);
        }
        // An earlier stage has filled a reduction's array of groups.
        if level < Level::Group || !matches!(self.kernel.node(id).step, Step::Reduce(..)) {
            self.tasks(level).insert(0, Task::Offer { array: from, track });
        }
        self.push(level, Task::Store { from, track });
    }

    fn reduce(&mut self, id: NodeId) {
        let (node, level) = (self.kernel.node(id), self.value(id).level);
        let Step::Reduce(reducer, _) = node.step else { unreachable!("{node:?} is no reduction") };
        let (from, search) = match self.searched(id) {
            Some((search, [x, key])) => {
                self.compute(&[key]);
                (self.elements(self.f32_or_bf16(x)), Some((search, self.array(key, Level::Group))))
            }
            None => (self.unreduced(id), None),
        };
        self.program.arrays[from].extreme_readers += usize::from(level == Level::Group && node.dtype.size() == 2);
        let (combiner, to) = (Combiner::new(reducer, node.dtype), self.new_array(id, level));
        let pending = (level == Level::Group && self.geometry.strips() > 1).then(|| self.new_array(id, level));
        let task = match search {
            Some((search, keys)) => Task::Search { search, combiner, from, keys, to, pending },
            None => Task::Reduce { combiner, from, to, pending },
        };
        self.push(Level::Element, task);
        self.values[id as usize].arrays[level as usize] = Some((to, self.stage()));
    }

    /// With the elements and the key, if `Task::Search` does a reduction.
    fn searched(&self, reduction: NodeId) -> Option<(Search, [NodeId; 2])> {
        Search::of(self.kernel, reduction).filter(|&(_, [_, key])| self.value(key).level >= Level::Group)
    }

    /// The 16-bit floats, if a raised output is their greatest finite magnitude.
    fn raised_as_stored(&self, reduction: NodeId) -> Option<NodeId> {
        let node = self.kernel.node(reduction);
        let x = if_finite(self.kernel, node.args[0]).filter(|_| self.value(reduction).level == Level::Uniform)?;
        let (narrow, Source::Bf16 | Source::F16) = stored(self.kernel, x) else { return None };
        Some(narrow)
    }

    /// An `f32` node, or the `bf16` one that it widens.
    fn f32_or_bf16(&self, id: NodeId) -> NodeId {
        if let (narrow, Source::Bf16) = stored(self.kernel, id) { narrow } else { id }
    }

    /// Computes a node, and gives it a value for each element.
    fn elements(&mut self, id: NodeId) -> ArrayId {
        self.compute(&[id]);
        self.array(id, Level::Element)
    }

    /// Whether a chain does the first rounds of a reduction.
    fn starts_in_chain(&self, reduction: NodeId) -> bool {
        let (node, geometry) = (self.kernel.node(reduction), self.geometry);
        let suits = geometry.has_lines_in_steps_of(REDUCED) && geometry.run_len(self.value(reduction).level) > REDUCED;
        self.has_chains && suits && node.dtype == DType::F32 && self.value(node.args[0]).level == Level::Element
    }

    /// Whether `Task::SumLines` does.
    fn starts_with_lines(&self, reduction: NodeId) -> bool {
        let (node, geometry) = (self.kernel.node(reduction), self.geometry);
        let suits = geometry.is_across && geometry.run_len(self.value(reduction).level) > REDUCED;
        suits && node.dtype == DType::F32 && matches!(node.step, Step::Reduce(Reducer::Sum, _))
    }

    /// The array from which a reduction starts.
    fn unreduced(&mut self, reduction: NodeId) -> ArrayId {
        let node = self.kernel.node(reduction);
        match node.step {
            Step::Reduce(reducer, _) if self.starts_in_chain(reduction) => {
                self.push_chain(reducing(self.kernel, node.args[0], reducer), None, reduction)
            }
            _ if self.starts_with_lines(reduction) => {
                let from = self.elements(self.f32_or_bf16(node.args[0]));
                let to = self.new_array(reduction, Level::Element);
                self.program.arrays[to].is_reduced = true;
                self.push(Level::Element, Task::SumLines { from, to });
                to
            }
            _ => self.elements(node.args[0]),
        }
    }

    fn is_computed(&self, id: NodeId) -> bool {
        let value = self.value(id);
        value.track.is_some()
            || value.home.is_some()
            || value.arrays.get(value.level as usize).is_some_and(Option::is_some)
    }

    /// Whether a node has yet to be computed by a formula of this level.
    fn is_missing(&self, id: NodeId, level: Level) -> bool {
        let is_formula = !matches!(self.kernel.node(id).step, Step::Index(_) | Step::Reduce(..));
        is_formula && self.value(id).level == level && !self.value(id).is_chained && !self.is_computed(id)
    }

    /// The missing nodes that lead to the wanted ones of a level, in order, and the other nodes that they take.
    fn gather(&self, wanted: &[NodeId], level: Level) -> [Nodes; 2] {
        let [mut nodes, mut sources] = [Nodes::new(), Nodes::new()];
        let mut is_needed = SmallVec::<[bool; 64]>::new();
        for &id in wanted.iter().filter(|&&id| self.is_missing(id, level)) {
            is_needed.resize(is_needed.len().max(id as usize + 1), false);
            is_needed[id as usize] = true;
        }
        for id in (0..is_needed.len() as NodeId).rev() {
            let (node, own) = (self.kernel.node(id), self.value(id).level);
            // A widening is cheaper to do again than to keep.
            let widens = || {
                matches!(node.step, Step::Cast(_)) && self.kernel.node(node.args[0]).dtype.size() < node.dtype.size()
            };
            if !is_needed[id as usize] || own == Level::Uniform {
            } else if self.is_missing(id, level) || (own == Level::Element && widens()) {
                nodes.push(id);
                node.args.iter().for_each(|&arg| is_needed[arg as usize] = true);
            } else {
                sources.push(id);
            }
        }
        nodes.reverse();
        [nodes, sources]
    }

    /// Computes these nodes, in as few formulas as their levels allow, but for reductions over groups.
    fn compute(&mut self, wanted: &[NodeId]) {
        for level in [Level::Group, Level::Block, Level::Element] {
            let [nodes, sources] = self.gather(wanted, level);
            if nodes.is_empty() {
                continue;
            }
            // That may compute some of the nodes too, on the way to a chain or to a reduction over blocks.
            self.compute(&sources);
            let [nodes, sources] = self.gather(wanted, level);
            if !nodes.is_empty() {
                self.push_draft(level, &sources, nodes);
            }
        }
        for &id in wanted {
            if self.is_computed(id) {
            } else if matches!(self.kernel.node(id).step, Step::Reduce(_, Level::Block)) {
                self.reduce(id);
            } else if self.value(id).is_chained {
                let (guard, value) = self.guarded(id).map_or((None, id), |[guard, value]| (Some(guard), value));
                let array = self.push_chain((value, None), guard, id);
                self.values[id as usize].arrays[Level::Element as usize] = Some((array, self.stage()));
            }
        }
    }

    /// An array with the values of a node that has been through [`Self::compute`], at its own level or a finer one.
    fn array(&mut self, id: NodeId, level: Level) -> ArrayId {
        let (value, stage) = (*self.value(id), self.stage());
        let earlier = value.arrays[level as usize];
        let array = match (earlier, value.track, value.home) {
            (Some((array, filled)), ..) if filled == stage || level == Level::Group => array,
            _ if value.level == Level::Uniform => {
                let draft = self.push_draft(level, &[], Nodes::new());
                self.add_result(draft, id)
            }
            _ if value.level > level => {
                let (from, to) = (self.array(id, value.level), self.new_array(id, level));
                self.push(level, Task::Repeat { from, to });
                to
            }
            (Some((to, _)), track, _) => {
                self.program.arrays[to].is_kept = true;
                self.tasks(level).extend(track.map(|track| Task::Load { track, to, repeats: true }));
                to
            }
            (_, _, Some(home)) => self.add_result(home, id),
            (_, track, _) => {
                let to = self.new_array(id, level);
                let task = match (track, &self.kernel.node(id).step) {
                    (Some(track), _) => Task::Load { track, to, repeats: false },
                    (_, &Step::Index(level)) => Task::Index { level, to },
                    (_, step) => unreachable!("{step:?} has not been computed"),
                };
                self.push(level, task);
                to
            }
        };
        self.values[id as usize].arrays[level as usize] = Some((array, stage));
        self.program.arrays[array].readers += 1;
        array
    }

    fn new_array(&mut self, id: NodeId, level: Level) -> ArrayId {
        let size = self.kernel.node(id).dtype.size();
        self.program.arrays.push(Array {
            level,
            size,
            is_kept: false,
            is_reduced: false,
            is_chained: false,
            readers: 0,
            chained_readers: 0,
            extreme_readers: 0,
            is_guarded_by_element: false,
        });
        self.program.arrays.len() - 1
    }

    fn add_result(&mut self, draft: usize, id: NodeId) -> ArrayId {
        let Draft { level, stage, .. } = self.drafts[draft];
        let array = self.new_array(id, level);
        self.program.arrays[array].is_kept = level < Level::Group && stage < self.stage();
        self.drafts[draft].results.push((id, array));
        array
    }

    fn tasks(&mut self, level: Level) -> &mut Vec<Task> {
        let stage = self.stage();
        let stage = &mut self.program.stages[stage];
        if level == Level::Group { &mut stage.for_panel } else { &mut stage.for_each_strip }
    }

    fn push(&mut self, level: Level, task: Task) {
        self.tasks(level).push(task);
    }

    /// Computes what a chain needs, and adds it. Returns the array of its results, which have the type of node `id`.
    fn push_chain(&mut self, wanted: (NodeId, Option<Target>), guard: Option<NodeId>, id: NodeId) -> ArrayId {
        let term = |id: NodeId| {
            let (value, widens) = (self.value(id), stored(self.kernel, id).0 != id);
            let is_last = id == wanted.0 && wanted.1.is_none();
            match self.constant(id) {
                Some(value) => Term::Constant(value),
                None if is_last || (value.is_passed && (widens || !self.is_computed(id))) => Term::Linked(id),
                None => Term::Given(id),
            }
        };
        let (chain, given) = chain::build(self.kernel, &term, &[wanted]);
        self.compute(&given.iter().copied().chain(guard).collect::<Nodes>());
        let mut read = |id: NodeId| {
            // A chain repeats values itself, unless it would then have to go through many short lines one by one.
            let (level, run_len) = (self.value(id).level, self.geometry.run_len(self.value(id).level));
            let repeats =
                self.geometry.is_across || run_len >= WINDOW || (run_len.is_power_of_two() && run_len >= SHORTEST_RUN);
            let array = self.array(id, if repeats { level } else { Level::Element });
            self.program.arrays[array].chained_readers += 1;
            array
        };
        let (sources, guard) = (given.into_iter().map(&mut read).collect(), guard.map(read));
        let is_by_element =
            |guard: ArrayId| self.geometry.is_across || self.program.arrays[guard].level == Level::Element;
        let is_guarded_by_element = guard.is_some_and(is_by_element);
        let to = self.new_array(id, Level::Element);
        let array = &mut self.program.arrays[to];
        (array.is_chained, array.is_reduced, array.is_guarded_by_element) =
            (true, wanted.1.is_some(), is_guarded_by_element);
        self.push(Level::Element, Task::Chain { chain: Box::new(chain), sources, guard, to });
        to
    }

    fn push_draft(&mut self, level: Level, sources: &[NodeId], nodes: Nodes) -> usize {
        let (sources, index) = (sources.iter().map(|&id| (id, self.array(id, level))).collect(), self.drafts.len());
        nodes.iter().for_each(|&id| self.values[id as usize].home = Some(index));
        self.push(level, Task::Evaluate(index));
        self.drafts.push(Draft { level, stage: self.stage(), sources, nodes, results: SmallVec::new() });
        index
    }
}
