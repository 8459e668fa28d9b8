//! A kernel's steps as CUDA source, for every loop.

use super::CASTER_HEADER;
use crate::dtype::DType;
use crate::error::List;
use crate::program::{Kernel, Node, NodeId, Primitive, Step, function};
use crate::scalar::{self, Conversion, Rounding};

macro_rules! kernel_files {
    ($($path:literal)*) => { concat!($(include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/kernels/", $path)),)*) };
}
pub(super) use kernel_files;

/// All that a functor needs after the caster. It can be repeated in one file.
pub const FUNCTOR_SUPPORT: &str = kernel_files!("loops/ops.cuh" "loops/functor.cuh" "loops/packed.cuh");
const LOOP_SUPPORT: &str = kernel_files!("params.h" "loops/memory.cuh" "loops/variant.cuh");

/// Each table takes at most 512 bytes of shared memory and a barrier.
const MAX_TABLES: usize = 4;

/// A loop, and a functor with its entry point, after all that they need.
pub fn assemble(the_loop: &str, definitions: &str) -> String {
    [CASTER_HEADER, FUNCTOR_SUPPORT, LOOP_SUPPORT, the_loop, definitions].concat()
}

/// How many of a job's scalars the kernel reads.
#[inline]
pub fn scalar_count(kernel: &Kernel) -> usize {
    kernel.nodes.iter().map(|node| if let Step::Scalar(index) = node.step { index + 1 } else { 0 }).max().unwrap_or(0)
}

pub fn position_count(kernel: &Kernel) -> usize {
    kernel.nodes.iter().map(|node| if let Step::Position(index) = node.step { index + 1 } else { 0 }).max().unwrap_or(0)
}

pub fn type_name(dtype: DType) -> &'static str {
    if dtype == DType::Bool { "boolean" } else { dtype.name() }
}

/// Gathers what a functor's steps need, and then gives its text.
pub struct Functor<'a> {
    pub kernel: &'a Kernel,
    /// Whether the whole file is ours, so that we may use shared memory and renumber lines.
    owns_file: bool,
    /// As `Variant::packed`. The signature gives only widths, so any other 4-bit operand is a `u8` there.
    packed: u64,
    tables: Vec<String>,
    sequences: Vec<Primitive>,
    members: String,
}

impl<'a> Functor<'a> {
    pub fn new(kernel: &'a Kernel, owns_file: bool) -> Self {
        Self { kernel, owns_file, packed: u64::MAX, tables: Vec::new(), sequences: Vec::new(), members: String::new() }
    }

    pub fn with_packed(self, packed: u64) -> Self {
        Self { packed, ..self }
    }

    /// The struct around `method`, which is what its loop calls.
    pub fn definition(mut self, namespace: &str, name: &str, method: &str) -> String {
        let (kernel, inputs) = (self.kernel, self.kernel.input_dtypes().count());
        if !self.tables.is_empty() {
            let calls: String = self.tables.iter().map(|table| format!(" {table}::set_up();")).collect();
            self.members += &format!("    static CASTIRON_DEVICE void set_up() {{{calls} }}\n\n");
        }
        let packed = self.packed;
        let stored = |(k, dtype): (usize, DType)| {
            if dtype.bits() == 4 && packed >> k & 1 == 0 { "u8" } else { type_name(dtype) }
        };
        let operands = List(kernel.input_dtypes().chain(kernel.output_dtypes()).enumerate().map(stored));
        let (scalars, positions, members) = (scalar_count(kernel), position_count(kernel), self.members);
        format!(
            "\nnamespace castiron::{namespace} {{\n\n\
             struct {name} : Signature<{inputs}, {scalars}, {positions}, {operands}> {{\n\
             {members}    {method}\n\
             }};\n\n\
             }}  // namespace castiron::{namespace}\n"
        )
    }

    /// An expression for a `Vec` of `width` values of a node that asks nothing of its loop, given those of its arguments.
    pub fn computed(&mut self, id: usize, width: &str, names: &[String]) -> String {
        let (kernel, node) = (self.kernel, &self.kernel.nodes[id]);
        let (dtype, args) = (type_name(node.dtype), names.join(", "));
        let each = |function: &str| {
            let comma = if args.is_empty() { "" } else { ", " };
            let typed =
                List(node.args.iter().enumerate().map(|(k, &id)| format!("{} x{k}", type_name(kernel.node(id).dtype))));
            let names = List((0..node.args.len()).map(|k| format!("x{k}")));
            format!("each<{dtype}, {width}>([]({typed}) {{ return {function}({names}); }}{comma}{args})")
        };
        match &node.step {
            Step::Scalar(index) => format!("repeat<{dtype}, {width}>(scalars[{index}])"),
            Step::Constant(bits) => format!("repeat<{dtype}, {width}>({bits:#x}ull)"),
            Step::Cast(conversion) => {
                format!("{}({args})", self.cast(kernel.node(node.args[0]).dtype, dtype, *conversion, width == "1"))
            }
            Step::Reinterpret => format!("Vec<{dtype}, {width}>::from_words({args}.words)"),
            Step::Op(Primitive::Clip) if node.args[1..].iter().all(|&bound| self.is_ordered_scalar(bound)) => {
                format!("clip_ordered({}, {}.get(0), {}.get(0))", names[0], names[1], names[2])
            }
            Step::Op(Primitive::Clip) => format!("clip({args})"),
            Step::Op(op) if node.dtype.bits() == 16 && *op != Primitive::Select => {
                format!("packed_{}({args})", op.name())
            }
            &Step::Op(op) => {
                if op.is_sequence() && !self.sequences.contains(&op) {
                    self.sequences.push(op);
                    self.members += &sequence(op);
                }
                each(&format!("op_{}", op.name()))
            }
            Step::Input(_) | Step::Position(_) | Step::Noise | Step::Reduce(..) | Step::Index(_) | Step::Shaped(..) => {
                unreachable!("each loop has its own way")
            }
            Step::Custom(text) => each(&self.custom(id, node, text)),
        }
    }

    /// The function that does a cast. A table does not pay for one value in a chunk.
    fn cast(
        &mut self,
        from: DType,
        to: &str,
        Conversion { rounding, overflow }: Conversion,
        is_single: bool,
    ) -> String {
        if rounding == Rounding::Stochastic {
            return format!("cast_stochastic<{to}, Overflow::{overflow:?}>");
        }
        let how = format!("{to}, Round::{rounding:?}, Overflow::{overflow:?}");
        if is_single || !self.owns_file || !matches!(from.bits(), 6 | 8) || self.tables.len() == MAX_TABLES {
            return format!("cast<{how}>");
        }
        let table = format!("TableCast<{}, {how}>", type_name(from));
        if !self.tables.contains(&table) {
            self.tables.push(table.clone());
        }
        table + "::apply"
    }

    fn is_ordered_scalar(&self, id: NodeId) -> bool {
        let node = self.kernel.node(id);
        match node.step {
            Step::Scalar(_) => true,
            Step::Constant(bits) => !scalar::is_nan(bits, node.dtype),
            _ => false,
        }
    }

    /// Defines a function for a user's expression, and gives its name. The user sees a `bool` as C++'s own.
    fn custom(&mut self, id: usize, node: &Node, text: &str) -> String {
        let (mut parameters, mut bools) = (Vec::new(), String::new());
        for (index, &arg) in node.args.iter().enumerate() {
            let dtype = self.kernel.node(arg).dtype;
            let name = if dtype == DType::Bool { "flag" } else { "x" };
            parameters.push(format!("const {} {name}{index}", type_name(dtype)));
            if dtype == DType::Bool {
                bools += &format!("        const bool x{index} = flag{index}.bits;\n");
            }
        }
        let marks =
            if self.owns_file { ["#line 1 \"custom expression\"\n", "#line 1 \"castiron\"\n"] } else { [""; 2] };
        let dtype = type_name(node.dtype);
        self.members += &format!(
            "    static CASTIRON_DEVICE {dtype} custom{id}({}) {{\n\
             {bools}        \
                     return cast<{dtype}>((\n{}{text}\n        ));\n{}    \
                 }}\n\n",
            List(&parameters),
            marks[0],
            marks[1],
        );
        format!("custom{id}")
    }
}

/// A sequence of `program::function` as a functor's member, named as ops.cuh would name it.
fn sequence(op: Primitive) -> String {
    let steps = function::steps(op);
    let mut text = format!("    static CASTIRON_DEVICE f32 op_{}(const f32 t0) {{\n", op.name());
    for (id, node) in steps.nodes.iter().enumerate().skip(1) {
        let (dtype, args) = (type_name(node.dtype), List(node.args.iter().map(|id| format!("t{id}"))));
        let value = match node.step {
            Step::Constant(bits) => format!("from_bits<{dtype}>({bits:#x}u)"),
            // Unlike `op_neg` and `op_abs`, which keep a NaN's payload, these become part of the next instruction.
            Step::Op(Primitive::Neg) => format!("-{args}"),
            Step::Op(Primitive::Abs) => format!("::fabsf({args})"),
            Step::Op(op) => format!("op_{}({args})", op.name()),
            _ => format!("from_bits<{dtype}>(to_bits({args}))"),
        };
        text += &format!("        const {dtype} t{id} = {value};\n");
    }
    text + &format!("        return t{};\n    }}\n\n", steps.outputs[0])
}
