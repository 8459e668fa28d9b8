//! An elementwise kernel as CUDA source: a functor with one line for each node, and one of the loops in `kernels/loops`.

use super::variant::{Access, Form, Variant};
use crate::backend::cuda::CASTER_HEADER;
use crate::backend::cuda::functor::{
    FUNCTOR_SUPPORT, Functor, assemble, kernel_files, position_count, scalar_count, type_name,
};
use crate::backend::cuda::groups::is_rounded_coarsely;
use crate::backend::cuda::packed::with_packed_steps;
use crate::dtype::DType;
use crate::error::List;
use crate::program::{Kernel, NodeId, Primitive, Step};

/// A self-contained kernel named `castiron_kernel`.
pub fn kernel_source(kernel: &Kernel, variant: &Variant) -> String {
    let the_loop = match variant.form {
        Form::Flat => kernel_files!("loops/flat.cuh"),
        Form::Rows => kernel_files!("loops/rows.cuh"),
        Form::Shifted => kernel_files!("loops/flat.cuh" "loops/shifted.cuh"),
        Form::Ragged => kernel_files!("loops/rows.cuh" "loops/ragged.cuh"),
        Form::WideTile | Form::TurnedTile => kernel_files!("loops/tiled.cuh"),
        Form::BoxTile => kernel_files!("groups/steps.cuh" "loops/box_stage.cuh" "loops/box.cuh"),
        Form::Gather => kernel_files!("loops/gather.cuh"),
    };
    let kernel = &with_packed_steps(kernel);
    let functor = Functor::new(kernel, true).with_packed(variant.packed);
    // A box spends most of its instructions on moving elements, and has too few left to divide each in full.
    let shared = if variant.form == Form::BoxTile { shared_by_chunk(kernel, variant) } else { Vec::new() };
    let definition = elementwise(functor, "Program", &shared);
    assemble(the_loop, &(definition + &variant.entry_point("castiron_kernel", "Program")))
}

/// The nodes that have one value for all elements of a chunk.
fn shared_by_chunk(kernel: &Kernel, variant: &Variant) -> Vec<NodeId> {
    let mut shared = Vec::new();
    for (id, node) in (0..).zip(&kernel.nodes) {
        let is_shared = match node.step {
            Step::Input(k) => variant.access(k) == Access::Broadcast,
            Step::Scalar(_) | Step::Constant(_) => true,
            Step::Cast(_) | Step::Op(_) | Step::Reinterpret => node.args.iter().all(|arg| shared.contains(arg)),
            _ => false,
        };
        shared.extend(is_shared.then_some(id));
    }
    shared
}

/// The functor that `functor.cuh` describes. It divides by the `shared` nodes as the grouped loop does.
fn elementwise(mut functor: Functor<'_>, name: &str, shared: &[NodeId]) -> String {
    let (kernel, mut body) = (functor.kernel, String::new());
    for (id, node) in kernel.nodes.iter().enumerate() {
        let (dtype, args) = (type_name(node.dtype), node.args.iter().map(|id| format!("v{id}")).collect::<Vec<_>>());
        let value = match node.step {
            Step::Input(k) => format!("input<{dtype}, N>(lanes.words[{k}])"),
            Step::Position(index) => format!("spell_out<N>(lanes.positions[{index}])"),
            Step::Noise => match kernel.node(node.args[2]).step {
                Step::Position(index) => format!("draw<(Lanes::consecutive >> {index} & 1) != 0>({})", List(&args)),
                _ => format!("draw<false>({})", List(&args)),
            },
            Step::Op(Primitive::Div) if node.dtype == DType::F32 && shared.contains(&node.args[1]) => {
                let (is_coarse, divisor) =
                    (is_rounded_coarsely(kernel, id as NodeId), format!("Vec<f32, 1>::splat({}.get(0))", args[1]));
                format!(
                    "groups::divide<{is_coarse}, false>({}, {divisor}, groups::spread<N>(groups::inverse({divisor})))",
                    args[0]
                )
            }
            _ => functor.computed(id, "N", &args),
        };
        body += &format!("        const Vec<{dtype}, N> v{id} = {value};\n");
    }
    for (k, id) in (kernel.input_dtypes().count()..).zip(&kernel.outputs) {
        body += &format!("        v{id}.to_words(lanes.words[{k}]);\n");
    }
    let apply =
        "template <int N, class Lanes>\n    static CASTIRON_DEVICE void apply(Lanes& lanes, const u64* scalars)";
    functor.definition("loops", name, &format!("{apply} {{\n{body}    }}"))
}

/// A self-contained `__device__` function of one element from each input, the scalars, and a position for each
/// stochastic cast. It returns the outputs through references.
pub(crate) fn device_function(kernel: &Kernel, name: &str) -> String {
    let functor = format!("{name}_functor");
    let (mut parameters, mut body) = (Vec::new(), String::new());
    let qualified = |dtype| format!("castiron::{}", type_name(dtype));
    let inputs = kernel.input_dtypes().count();
    for (k, dtype) in kernel.input_dtypes().map(qualified).enumerate() {
        parameters.push(format!("{dtype} x{k}"));
        body += &format!("    castiron::Vec<{dtype}, 1>::splat(x{k}).to_words(lanes.words[{k}]);\n");
    }
    for index in 0..scalar_count(kernel) {
        let node = kernel.nodes.iter().find(|node| node.step == Step::Scalar(index));
        let dtype = qualified(node.map_or(DType::U64, |node| node.dtype));
        parameters.push(format!("{dtype} s{index}"));
        body += &format!("    scalars[{index}] = castiron::to_bits(castiron::cast<{dtype}>(s{index}));\n");
    }
    for index in 0..position_count(kernel) {
        parameters.push(format!("castiron::u64 position{index}"));
        body += &format!("    lanes.positions[{index}].first = position{index};\n");
    }
    body += "    Functor::apply<1>(lanes, scalars);\n";
    for (k, dtype) in kernel.output_dtypes().map(qualified).enumerate() {
        parameters.push(format!("{dtype}& y{k}"));
        body += &format!("    y{k} = castiron::Vec<{dtype}, 1>::from_words(lanes.words[{}]).get(0);\n", inputs + k);
    }
    let definition = elementwise(Functor::new(kernel, false), &functor, &[]);
    format!(
        "{CASTER_HEADER}{FUNCTOR_SUPPORT}{definition}\n\
         __device__ __forceinline__ void {name}({}) {{\n    \
             using Functor = castiron::loops::{functor};\n    \
             castiron::loops::Lanes<Functor, 2> lanes = {{}};\n    \
             castiron::u64 scalars[Functor::scalars + 1] = {{}};\n\
         {body}}}\n",
        List(&parameters),
    )
}
