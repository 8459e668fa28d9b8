//! The kernels that the `nvcc` feature builds ahead of time. `build/catalog.rs` says which they are.

use super::params::General;
use super::variant::{Form::*, Variant};
use crate::backend::Job;
use crate::backend::cuda::context::{Code, Context, Function};
use crate::backend::cuda::nvrtc;
use crate::dtype::DType;
use crate::error::Result;
use crate::program::{Kernel, Node, NodeId, Primitive, Step};
use crate::scalar::{Conversion, Rounding};

/// The fat binary that build.rs made from the module of this name, aligned as the driver wants it.
macro_rules! image {
    ($module:literal) => {{
        #[repr(C, align(16))]
        struct Aligned<Bytes: ?Sized>(Bytes);
        static IMAGE: &Aligned<[u8]> = &Aligned(*include_bytes!(concat!(env!("OUT_DIR"), "/", $module, ".fatbin")));
        &IMAGE.0
    }};
}
pub(crate) use image;

/// A kernel that may have loops of its own.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Work {
    /// Of elements with this many bits, all of them used.
    Copy(u32),
    /// In the default mode.
    Cast(DType, DType),
    Clip(DType),
}

struct Built {
    work: Work,
    /// With a variant's form and index, this names an entry point.
    name: &'static str,
    image: fn() -> &'static [u8],
    variants: &'static [Variant],
}

// Defines `OLDEST_ARCH`, `GENERAL`, `CLEAR` and `BUILT`.
include!(concat!(env!("OUT_DIR"), "/catalog.rs"));

/// Whether the fat binaries have code for this GPU.
pub(crate) fn runs_on(context: &Context) -> bool {
    context.arch() >= OLDEST_ARCH
}

fn find(context: &Context, kernel: &Kernel, variant: &Variant) -> Option<&'static Built> {
    let work = match Chain::of(kernel)? {
        Chain { from, cast: None, clip: None, .. } if from != DType::Bool => Work::Copy(from.bits()),
        Chain { from, to, cast: Some(cast), clip: None } if cast.step == Step::Cast(Conversion::default_for(to)) => {
            Work::Cast(from, to)
        }
        Chain { from, cast: None, clip: Some((clip, _)), .. } => {
            let is_in_order = |index: usize| kernel.node(clip.args[index + 1]).step == Step::Scalar(index);
            (is_in_order(0) && is_in_order(1)).then_some(Work::Clip(from))?
        }
        _ => return None,
    };
    BUILT.iter().find(|built| built.work == work).filter(|built| runs_on(context) && built.variants.contains(variant))
}

/// This very variant, if it was built.
pub(super) fn code(context: &Context, kernel: &Kernel, variant: &Variant) -> Option<Code> {
    let built = find(context, kernel, variant)?;
    let index = built.variants.iter().position(|built| built == variant)?;
    Some(Code::FatBinary { image: (built.image)(), entry: format!("{}_{:?}_{index}", built.name, variant.form) })
}

/// Whether the general kernel can do this work, and nothing faster can be had.
pub(super) fn needs_general(context: &Context, kernel: &Kernel, variant: &Variant) -> bool {
    find(context, kernel, variant).is_none()
        && runs_on(context)
        && Chain::of(kernel).is_some()
        && !nvrtc::is_available()
}

pub(super) fn general(context: &Context) -> Result<Function> {
    context.function(&Kernel::default(), &GENERAL, || {
        log::info!("NVRTC is unavailable, so uncommon casts and clips use the slower general kernel");
        Ok(in_general_module("general"))
    })
}

/// Whether this kernel only zeroes bytes, and cannot be compiled.
pub(super) fn needs_clear(context: &Context, kernel: &Kernel) -> bool {
    matches!(kernel.nodes[..], [Node { step: Step::Constant(0), dtype, .. }] if dtype.bits() == 8)
        && kernel.outputs.len() == 1
        && runs_on(context)
        && !nvrtc::is_available()
}

pub(super) fn clear(context: &Context) -> Result<Function> {
    context.function(&Kernel::default(), &CLEAR, || Ok(in_general_module("clear")))
}

fn in_general_module(entry: &str) -> Code {
    Code::FatBinary { image: image!("general"), entry: entry.into() }
}

/// The general kernel's scalars for a job that `needs_general`.
pub(super) fn general_scalars(job: &Job<'_>) -> [u64; size_of::<General>() / 8] {
    let kernel = job.kernel;
    let Chain { from, to, cast, clip } = Chain::of(kernel).expect("only a chain needs the general kernel");
    let value = |id: NodeId| host_value(kernel, id, job.scalars).unwrap_or_default();
    let Conversion { rounding, overflow } = match cast {
        Some(Node { step: Step::Cast(conversion), .. }) => *conversion,
        _ => Conversion::default_for(to),
    };
    let noise = cast.and_then(|cast| cast.args.get(1)).map(|&noise| kernel.node(noise));
    let [seed, offset] = [0, 1].map(|index| noise.map_or(0, |noise| value(noise.args[index])));
    let [min, max] = [1, 2].map(|index| clip.map_or(0, |(clip, _)| value(clip.args[index])));
    bytemuck::cast(General {
        seed,
        offset,
        min,
        max,
        from: from as u8,
        to: to as u8,
        // The device's `Round` has `Default` in front of the same five.
        round: if rounding == Rounding::Stochastic { 0 } else { rounding as u8 + 1 },
        overflow: overflow as u8,
        from_bits: job.plan.inputs()[0].bits as u8,
        to_bits: job.plan.outputs()[0].bits as u8,
        is_stochastic: noise.is_some().into(),
        clip_step: clip.map_or(0, |(_, is_last)| 1 + u8::from(is_last)),
    })
}

/// The value of a node that the host knows, or 0 for a scalar that it is not given.
fn host_value(kernel: &Kernel, id: NodeId, scalars: &[u64]) -> Option<u64> {
    match kernel.node(id).step {
        Step::Scalar(index) => Some(scalars.get(index).copied().unwrap_or_default()),
        Step::Constant(bits) => Some(bits),
        _ => None,
    }
}

/// A kernel that is at most one cast and one clip of one input, with nothing else read from the device.
struct Chain<'a> {
    from: DType,
    to: DType,
    cast: Option<&'a Node>,
    /// With whether it comes last.
    clip: Option<(&'a Node, bool)>,
}

impl<'a> Chain<'a> {
    fn of(kernel: &'a Kernel) -> Option<Self> {
        let (&[output], 1) = (&kernel.outputs[..], kernel.input_dtypes().count()) else { return None };
        let are_known = |ids: &[NodeId]| ids.iter().all(|&id| host_value(kernel, id, &[]).is_some());
        let is_known_noise = |&id: &NodeId| match kernel.node(id) {
            Node { step: Step::Noise, args, .. } => {
                are_known(&args[..2]) && kernel.node(args[2]).step == Step::Position(0)
            }
            _ => false,
        };
        let mut node = kernel.node(output);
        let mut chain = Self { from: kernel.nodes[0].dtype, to: node.dtype, cast: None, clip: None };
        loop {
            match node.step {
                Step::Input(_) => return Some(chain),
                Step::Cast(_) if chain.cast.is_none() && node.args[1..].iter().all(is_known_noise) => {
                    chain.cast = Some(node)
                }
                Step::Op(Primitive::Clip) if chain.clip.is_none() && are_known(&node.args[1..]) => {
                    chain.clip = Some((node, chain.cast.is_none()));
                }
                _ => return None,
            }
            node = kernel.node(node.args[0]);
        }
    }
}
