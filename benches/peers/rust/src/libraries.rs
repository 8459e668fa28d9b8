//! What `half`, ndarray and candle can do of the work, each in its own fastest way.

use crate::{Result, Work};
use bytemuck::{Pod, cast_slice, cast_slice_mut};
use candle_core::{DType, Device, Tensor};
use half::{bf16, f16, slice::HalfFloatSliceExt};
use ndarray::{ArrayView, ArrayViewMut, Dimension, Ix1, Ix2, Ix3, ShapeBuilder};
use num_traits::AsPrimitive;
use std::ops::Range;

const CLIP_BOUNDS: [f32; 2] = [-1.0, 3.0];

pub trait Call {
    fn run(&mut self, source: &[u8], target: &mut [u8]) -> Result<()>;

    /// The bytes of some of the last result's elements.
    fn window(&self, target: &[u8], elements: Range<usize>) -> Result<Vec<u8>>;
}

type Found = Option<Box<dyn Call>>;

pub fn find(library: &str, work: &Work, source: &[u8]) -> Result<Found> {
    match library {
        "half" => Ok(half(work)),
        "ndarray" => Ok(ndarray(work)),
        _ => candle(work, source),
    }
}

/// A function from the source buffer to the target, each from the work's offset on.
struct OverSlices<S, D, F> {
    work: Work,
    function: F,
    types: std::marker::PhantomData<(S, D)>,
}

impl<S: Pod, D: Pod, F: Fn(&Work, &[S], &mut [D]) -> Result<()>> Call for OverSlices<S, D, F> {
    fn run(&mut self, source: &[u8], target: &mut [u8]) -> Result<()> {
        let (work, offset) = (&self.work, self.work.offset);
        (self.function)(work, &cast_slice(source)[offset..], &mut cast_slice_mut(target)[offset..][..work.len()])
    }

    fn window(&self, target: &[u8], elements: Range<usize>) -> Result<Vec<u8>> {
        Ok(cast_slice(&cast_slice::<u8, D>(target)[self.work.offset..][elements]).to_vec())
    }
}

fn over_slices<S: Pod, D: Pod>(work: &Work, function: impl Fn(&Work, &[S], &mut [D]) -> Result<()> + 'static) -> Found {
    Some(Box::new(OverSlices { work: work.clone(), function, types: std::marker::PhantomData }))
}

fn half(work: &Work) -> Found {
    fn with<S: Pod, D: Pod>(work: &Work, convert: impl Fn(&[S], &mut [D]) + 'static) -> Found {
        over_slices(work, move |_, from, to| {
            convert(&from[..to.len()], to);
            Ok(())
        })
    }
    match (work.op == "cast" && work.strides == [1], work.from.as_str(), work.to.as_str()) {
        (true, "f32", "f16") => with(work, |from, to: &mut [f16]| to.convert_from_f32_slice(from)),
        (true, "f32", "bf16") => with(work, |from, to: &mut [bf16]| to.convert_from_f32_slice(from)),
        (true, "f64", "f16") => with(work, |from, to: &mut [f16]| to.convert_from_f64_slice(from)),
        (true, "f16", "f32") => with(work, <[f16]>::convert_to_f32_slice),
        (true, "bf16", "f32") => with(work, <[bf16]>::convert_to_f32_slice),
        _ => None,
    }
}

fn ndarray(work: &Work) -> Found {
    fn map<S: Pod, D: Pod>(work: &Work, each: impl Fn(S) -> D + Copy + 'static) -> Found {
        fn of_rank<R: Dimension + 'static, S: Pod, D: Pod>(work: &Work, each: impl Fn(S) -> D + 'static) -> Found {
            let [shape, strides] = [&work.shape, &work.strides].map(|values| {
                let mut fixed = R::zeros(values.len());
                values.iter().enumerate().for_each(|(axis, &value)| fixed[axis] = value);
                fixed
            });
            over_slices(work, move |_, from, to| {
                let from = ArrayView::from_shape(shape.clone().strides(strides.clone()), from)?;
                ArrayViewMut::from_shape(shape.clone(), to)?.zip_mut_with(&from, |to, &from| *to = each(from));
                Ok(())
            })
        }
        match work.shape.len() {
            1 => of_rank::<Ix1, S, D>(work, each),
            2 => of_rank::<Ix2, S, D>(work, each),
            _ => of_rank::<Ix3, S, D>(work, each),
        }
    }
    let [min, max] = CLIP_BOUNDS;
    macro_rules! casts {
        ($($from:ident => $to:ident),*) => {
            match (work.op.as_str(), work.from.as_str(), work.to.as_str()) {
                $(("cast", stringify!($from), stringify!($to)) => map(work, <$from as AsPrimitive<$to>>::as_),)*
                ("clip", "f32", _) => map(work, move |x: f32| x.clamp(min, max)),
                ("clip", "bf16", _) => map(work, move |x: bf16| x.clamp(min.as_(), max.as_())),
                _ => None,
            }
        };
    }
    casts!(f32 => bf16, bf16 => f32, f32 => f16, f16 => f32, f32 => i8, f64 => f16, i64 => f32, u8 => f32,
        f32 => f32, bf16 => bf16, u8 => u8)
}

/// candle has no operation into an existing tensor, so each call allocates its result.
struct Candle {
    operation: Box<dyn Fn() -> candle_core::Result<Tensor>>,
    result: Tensor,
}

impl Call for Candle {
    fn run(&mut self, _: &[u8], _: &mut [u8]) -> Result<()> {
        self.result = (self.operation)()?;
        Ok(())
    }

    fn window(&self, _: &[u8], elements: Range<usize>) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.result.flatten_all()?.narrow(0, elements.start, elements.len())?.write_bytes(&mut bytes)?;
        Ok(bytes)
    }
}

fn candle(work: &Work, source: &[u8]) -> Result<Found> {
    let (Ok(from), Ok(to)) = (work.from.parse::<DType>(), work.to.parse::<DType>()) else { return Ok(None) };
    // It has no raw strides: the input must be a permutation of a dense tensor.
    let mut order: Vec<usize> = (0..work.shape.len()).collect();
    order.sort_by_key(|&axis| std::cmp::Reverse(work.strides[axis]));
    let is_dense = work.strides[order[0]] * work.shape[order[0]] == work.len();
    let operation: fn(&Tensor, DType) -> candle_core::Result<Tensor> = match work.op.as_str() {
        _ if !is_dense || work.offset != 0 => return Ok(None),
        "cast" | "cast_to_new" => |x, to| if x.dtype() == to { x.force_contiguous() } else { x.to_dtype(to) },
        "clip" => |x, _| x.clamp(CLIP_BOUNDS[0], CLIP_BOUNDS[1]),
        "gelu" => |x, _| x.gelu_erf(),
        _ => return Ok(None),
    };
    let stored: Vec<_> = order.iter().map(|&axis| work.shape[axis]).collect();
    let axes: Vec<_> = (0..order.len()).filter_map(|axis| order.iter().position(|&other| other == axis)).collect();
    let x = Tensor::from_raw_buffer(&source[..work.len() * from.size_in_bytes()], from, &stored, &Device::Cpu)?
        .permute(axes)?;
    Ok(Some(Box::new(Candle { result: x.clone(), operation: Box::new(move || operation(&x, to)) })))
}
