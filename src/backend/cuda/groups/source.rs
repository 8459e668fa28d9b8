//! A grouped kernel as CUDA source: a functor that drives the loop in `kernels/groups` through its stages.

use super::facts::{Facts, is_of_bf16, is_reciprocal, is_rounded_coarsely, track_of, with_inverses};
use super::variant::{Move, Variant, Walk};
use crate::backend::cuda::functor::{Functor, assemble, kernel_files, type_name};
use crate::backend::cuda::packed::with_packed_steps;
use crate::plan::Level;
use crate::program::{Kernel, Node, NodeId, Primitive, Reducer, Step};

const LOOP: &str =
    kernel_files!("groups/reducers.cuh" "groups/steps.cuh" "groups/team.cuh" "groups/access.cuh" "groups/loop.cuh");

/// A self-contained kernel named `castiron_kernel`.
pub fn kernel_source(kernel: &Kernel, variant: &Variant, packed: u64) -> String {
    let functor = functor(kernel, variant, packed, "Program");
    assemble(LOOP, &(functor + &variant.entry_point("castiron_kernel", "Program")))
}

/// `packed` has a bit for each operand that has two elements to a byte.
pub fn functor(kernel: &Kernel, variant: &Variant, packed: u64, name: &str) -> String {
    let kernel = &with_inverses(&with_packed_steps(kernel), variant);
    let mut writer = Writer::new(kernel, variant, packed);
    writer.stages();
    let run = format!(
        "template <class Loop>\n    static CASTIRON_DEVICE void run(Loop& loop, const u64* scalars) {{\n        \
         constexpr int N = Loop::N, U = Loop::U;\n{}    }}",
        writer.text
    );
    writer.functor.definition("groups", name, &run)
}

struct Writer<'a> {
    kernel: &'a Kernel,
    variant: &'a Variant,
    functor: Functor<'a>,
    facts: Vec<Facts>,
    /// The nodes that the text so far has in scope.
    is_known: Vec<bool>,
    /// Those at `Level::Block` whose values all lanes of each block have.
    is_shared: Vec<bool>,
    /// Whether each chunk of an input is read just before its use.
    reads_late: bool,
    text: String,
}

impl<'a> Writer<'a> {
    fn new(kernel: &'a Kernel, variant: &'a Variant, packed: u64) -> Self {
        let (facts, functor) = (Facts::of_nodes(kernel, variant), Functor::new(kernel, true).with_packed(packed));
        let (is_known, is_shared) = (vec![false; facts.len()], vec![false; facts.len()]);
        Self { kernel, variant, functor, facts, is_known, is_shared, reads_late: false, text: String::new() }
    }

    fn line(&mut self, line: impl AsRef<str>) {
        self.text.extend(["        ", line.as_ref(), "\n"]);
    }

    fn stages(&mut self) {
        let (kernel, inputs, has_rounds) =
            (self.kernel, self.kernel.input_dtypes().count(), self.variant.form.has_rounds);
        let raised = |id: NodeId| {
            matches!(kernel.node(id).step, Step::Reduce(_, Level::Uniform)).then(|| kernel.node(id).args[0])
        };
        let (by_chunk, mut coarse): (Vec<_>, Vec<_>) = (inputs..)
            .zip(kernel.outputs.iter().copied())
            .partition(|&(k, id)| self.variant.tracks[k].level < Level::Group || raised(id).is_some());
        for &(k, _) in by_chunk.iter().filter(|&&(_, id)| raised(id).is_some()) {
            self.line(format!("f32 amax{k} = 0;"));
        }
        let last = self.facts.iter().map(|facts| facts.stage).max().unwrap_or(0);
        // A thread that has one chunk mostly waits, and should do so once.
        if self.variant.form.unroll == 1 && !has_rounds {
            let is_used = |id: &NodeId| kernel.nodes.iter().any(|node| node.args.contains(id));
            self.compute(&Vec::from_iter((0..inputs as NodeId).filter(is_used)), true);
        }
        // A reduction that no element needs can wait for the last ones, and share what they compute.
        let arguments =
            kernel.nodes.iter().filter(|node| matches!(node.step, Step::Reduce(..))).map(|node| node.args[0]);
        let awaited = self.needed(&Vec::from_iter(arguments.chain(by_chunk.iter().map(|&(_, id)| id))), |_| true);
        let mut is_backward = false;
        for stage in 0..=last {
            let is_next = |&id: &NodeId| {
                let Facts { level, stage: own, .. } = self.facts[id as usize];
                let due = if awaited.contains(&id) { own } else { last };
                matches!(kernel.node(id).step, Step::Reduce(..)) && level == Level::Group && due == stage + 1
            };
            let reductions: Vec<NodeId> = (0..kernel.nodes.len() as NodeId).filter(is_next).collect();
            // With rounds, an output that overwrote its input early would be read again.
            let is_due =
                |&&(_, id): &&(usize, NodeId)| stage == if has_rounds { last } else { self.facts[id as usize].stage };
            let outputs: Vec<_> = by_chunk.iter().filter(is_due).copied().collect();
            let arguments = reductions.iter().map(|&id| kernel.node(id).args[0]);
            let wanted: Vec<_> = arguments.chain(outputs.iter().map(|&(_, id)| raised(id).unwrap_or(id))).collect();
            if wanted.is_empty() {
                continue;
            }

            // A column has a value for each element of a chunk, and no registers to keep those for the end.
            if stage == last && stage > 0 && self.variant.form.walk == Walk::Column && !has_rounds {
                self.compute(&wanted, false);
                self.write_all(&std::mem::take(&mut coarse));
            }
            for &id in &reductions {
                self.line(format!("typename Loop::template Partial<{}> partial{id};", reducer(kernel.node(id))));
            }
            if has_rounds {
                self.compute(&wanted, false);
                // Turning round begins with what the cache still has. Only a sum must go forward.
                let is_sum = |&id: &NodeId| matches!(kernel.node(id).step, Step::Reduce(Reducer::Sum, _));
                is_backward = !is_backward && !reductions.iter().any(is_sum);
                self.text += "#pragma unroll 1\n";
                self.line(match is_backward {
                    true => "for (loop.round = loop.rounds() - 1; loop.round != ~0u; --loop.round) {",
                    false => "for (loop.round = 0; loop.round != loop.rounds(); ++loop.round) {",
                });
            }
            self.compute(&wanted, true);
            for (k, id) in outputs {
                match raised(id) {
                    Some(x) => {
                        let value = self.by_chunk(x, true);
                        self.line(format!("amax{k} = loop.raised(amax{k}, {value});"));
                    }
                    None => self.write(k, id),
                }
            }
            for &id in &reductions {
                let value = self.by_chunk(kernel.node(id).args[0], true);
                self.line(format!("loop.add(partial{id}, {value});"));
            }
            if has_rounds {
                self.line("}");
                self.is_known.iter_mut().zip(&self.facts).for_each(|(is_known, facts)| *is_known &= !facts.is_array());
                self.is_shared.fill(false);
            }
            for id in reductions {
                self.line(format!("const auto v{id} = loop.finish(partial{id});"));
                self.is_known[id as usize] = true;
            }
        }
        self.write_all(&coarse);
        for (k, _) in by_chunk.into_iter().filter(|&(_, id)| raised(id).is_some()) {
            self.line(format!("loop.template raise<{k}>(amax{k});"));
        }
    }

    fn write_all(&mut self, outputs: &[(usize, NodeId)]) {
        self.compute(&Vec::from_iter(outputs.iter().map(|&(_, id)| id)), true);
        outputs.iter().for_each(|&(k, id)| self.write(k, id));
    }

    fn write(&mut self, k: usize, id: NodeId) {
        let value = match self.variant.tracks[k] {
            track if track.level == Level::Element => self.by_chunk(id, track.how != Move::One),
            track => format!("[&](int u) {{ return {}; }}", self.name(id, track.level, track.how != Move::One)),
        };
        self.line(format!("loop.template write<{k}>({value});"));
    }

    /// A function from a chunk's number to the node's values.
    fn by_chunk(&mut self, id: NodeId, is_wide: bool) -> String {
        self.share(id);
        format!("[&](int u) {{ return {}; }}", self.name(id, Level::Element, is_wide))
    }

    /// If the node is at `Level::Block`, gives each chunk its block's value.
    fn share(&mut self, id: NodeId) {
        if self.facts[id as usize].level == Level::Block && !std::mem::replace(&mut self.is_shared[id as usize], true) {
            self.line(format!("{} shared{id}[U];", self.vec_type(id)));
            self.line(format!("loop.share(v{id}, shared{id});"));
        }
    }

    /// As a step at this level sees it.
    fn name(&self, id: NodeId, level: Level, is_wide: bool) -> String {
        let facts = self.facts[id as usize];
        let name = match facts.level {
            Level::Block if level == Level::Element => format!("shared{id}[u]"),
            Level::Element | Level::Block => format!("v{id}[u]"),
            Level::Group | Level::Uniform => format!("v{id}"),
        };
        if is_wide && !facts.is_wide { format!("spread<N>({name})") } else { name }
    }

    fn vec_type(&self, id: NodeId) -> String {
        let width = if self.facts[id as usize].is_wide { "N" } else { "1" };
        format!("Vec<{}, {width}>", type_name(self.kernel.node(id).dtype))
    }

    /// The unknown nodes that these need, themselves included. It looks no further than a node that `is_inner` refuses.
    fn needed(&self, wanted: &[NodeId], is_inner: impl Fn(NodeId) -> bool) -> Vec<NodeId> {
        let mut is_needed = vec![false; self.facts.len()];
        wanted.iter().for_each(|&id| is_needed[id as usize] = true);
        for (id, node) in self.kernel.nodes.iter().enumerate().rev() {
            is_needed[id] &= !self.is_known[id];
            if is_needed[id] && is_inner(id as NodeId) {
                node.args.iter().for_each(|&arg| is_needed[arg as usize] = true);
            }
        }
        (0..is_needed.len() as NodeId).filter(|&id| is_needed[id as usize]).collect()
    }

    /// Brings these nodes into scope, or only what they need that is the same for all chunks. The loads come first.
    fn compute(&mut self, wanted: &[NodeId], with_chunks: bool) {
        let (mut arrays, singles): (Vec<_>, Vec<_>) =
            self.needed(wanted, |_| true).into_iter().partition(|&id| self.facts[id as usize].is_array());
        arrays.retain(|_| with_chunks);

        // While a large team holds its values, it has no registers for another input's chunks all at once.
        let form = self.variant.form;
        self.reads_late = form.threads > 512
            && form.unroll > 2
            && self.facts.iter().zip(&self.is_known).any(|(facts, &is_known)| is_known && facts.is_array());
        for &id in arrays.iter().chain(&singles) {
            let Some(track) = track_of(self.kernel, self.kernel.node(id)) else { continue };
            let level = self.facts[id as usize].level;
            self.line(format!("{} read{id}[{}];", self.vec_type(id), entries(level)));
            if !self.reads_late || level != Level::Element {
                self.line(format!("loop.template read<{track}>(read{id});"));
            }
        }
        for id in singles {
            let value = self.value(id);
            self.line(format!("const {} v{id} = {value};", self.vec_type(id)));
            self.is_known[id as usize] = true;
        }
        if with_chunks {
            self.compute_arrays(wanted, Level::Element);
        }
    }

    /// One loop for what these nodes need at this level, after all that it depends on. So each comes as late as it can.
    fn compute_arrays(&mut self, wanted: &[NodeId], level: Level) {
        let kernel = self.kernel;
        let reduces = |id: NodeId| matches!(kernel.node(id).step, Step::Reduce(..));
        let sorted = |this: &Self| -> (Vec<_>, Vec<_>) {
            let is_own = |id: NodeId| this.facts[id as usize].level == level && !reduces(id);
            this.needed(wanted, is_own).into_iter().partition(|&id| is_own(id))
        };
        let (reductions, others): (Vec<_>, Vec<_>) = sorted(self).1.into_iter().partition(|&id| reduces(id));
        reductions.into_iter().for_each(|id| self.reduce_blocks(id));
        if !others.is_empty() {
            self.compute_arrays(&others, if level == Level::Element { Level::Block } else { Level::Element });
        }

        let (own, count) = (sorted(self).0, entries(level));
        if own.is_empty() {
            return;
        }
        if level == Level::Element {
            own.iter().flat_map(|&id| &kernel.node(id).args).for_each(|&arg| self.share(arg));
        }
        own.iter().for_each(|&id| self.line(format!("{} v{id}[{count}];", self.vec_type(id))));
        self.line("CASTIRON_UNROLL");
        self.line(format!("for (int u = 0; u < {count}; ++u) {{"));
        for &id in &own {
            if let Some(track) =
                track_of(kernel, kernel.node(id)).filter(|_| self.reads_late && level == Level::Element)
            {
                self.line(format!("    loop.template read<{track}>(read{id}, u, u + 1);"));
            }
        }
        for id in own {
            let value = self.value(id);
            self.line(format!("    v{id}[u] = {value};"));
            self.is_known[id as usize] = true;
        }
        self.line("}");
    }

    fn reduce_blocks(&mut self, id: NodeId) {
        let node = self.kernel.node(id);
        if !self.is_known[id as usize] {
            self.compute_arrays(&node.args, Level::Element);
            let value = self.by_chunk(node.args[0], true);
            self.line(format!("{} v{id}[{}];", self.vec_type(id), entries(Level::Block)));
            self.line(format!("loop.template reduce_blocks<{}>(v{id}, {value});", reducer(node)));
            self.is_known[id as usize] = true;
        }
    }

    /// Whether a node holds positions that count up through each chunk.
    fn are_consecutive(&self, id: NodeId) -> bool {
        let node = self.kernel.node(id);
        match node.step {
            Step::Reinterpret => node.dtype.is_integer() && self.are_consecutive(node.args[0]),
            Step::Position(_) => track_of(self.kernel, node).is_some_and(|k| self.variant.tracks[k].how == Move::Chunk),
            _ => false,
        }
    }

    fn value(&mut self, id: NodeId) -> String {
        let (kernel, node, facts) = (self.kernel, self.kernel.node(id), self.facts[id as usize]);
        let (dtype, width) = (type_name(node.dtype), if facts.is_wide { "N" } else { "1" });
        let read = format!("read{id}[{}]", if facts.is_array() { "u" } else { "0" });
        let of_arg = |arg: usize| self.facts[node.args[arg] as usize];
        let args: Vec<_> = node.args.iter().map(|&arg| self.name(arg, facts.level, facts.is_wide)).collect();
        match node.step {
            Step::Input(_) => format!("input<{dtype}, {width}>({read}.words)"),
            Step::Position(_) => read,
            Step::Index(_) if self.variant.form.walk == Walk::Column => "loop.template index<Level::Group>(u)".into(),
            Step::Index(level) => format!("loop.template index<Level::{level:?}>(u)"),
            Step::Noise => format!("draw<{}>({})", self.are_consecutive(node.args[2]), args.join(", ")),
            Step::Op(Primitive::Eq) if self.are_consecutive(node.args[0]) && !of_arg(1).is_wide => {
                format!("find_among({}, {})", args[0], self.name(node.args[1], facts.level, false))
            }
            Step::Op(Primitive::Select) if facts.is_wide && !of_arg(0).is_wide => {
                format!("pick({}.get(0).bits, {}, {})", self.name(node.args[0], facts.level, false), args[1], args[2])
            }
            Step::Op(Primitive::Select) if of_arg(0).level > facts.level && facts.is_wide => {
                format!("pick_each({})", args.join(", "))
            }
            Step::Op(Primitive::Div) if is_reciprocal(kernel, node) => format!("reciprocal({})", args[1]),
            Step::Op(Primitive::Div) if args.len() == 1 => format!("inverse({})", args[0]),
            Step::Op(Primitive::Div) if args.len() == 3 => {
                let divisors = self.name(node.args[1], facts.level, false);
                let (is_coarse, is_of_bf16) = (is_rounded_coarsely(kernel, id), is_of_bf16(kernel, id));
                format!("divide<{is_coarse}, {is_of_bf16}>({}, {divisors}, {})", args[0], args[2])
            }
            _ => self.functor.computed(id as usize, width, &args),
        }
    }
}

/// How many values a thread has at this level.
fn entries(level: Level) -> &'static str {
    match level {
        Level::Element => "U",
        Level::Block => "Loop::blocks",
        Level::Group | Level::Uniform => "1",
    }
}

fn reducer(node: &Node) -> String {
    let Step::Reduce(reducer, _) = node.step else { unreachable!("only a reduction has a reducer") };
    format!("{reducer:?}<{}>", type_name(node.dtype))
}
