//! From elements and scales back to values.

use super::quantized::{Quantized, check_destination};
use super::recipe::Encoding;
use super::scheme::{Group, Scheme};
use crate::dtype::{DType, Element};
use crate::error::Result;
use crate::expr::Expr;
use crate::layout::{Dims, Order};
use crate::scalar::Mode;
use crate::tensor::kind::Kind;
use crate::tensor::{Dyn, DynTensor, Tensor, TensorView, TensorViewMut};

impl<'a> Quantized<'a> {
    /// The values that the elements stand for, as the start of an expression. Nothing is stored on the way.
    ///
    /// Each is `(element − zero point) × scale × tensor scale`, computed from the left in `f32`.
    ///
    /// ```
    /// # use castiron::{Tensor, quant::Scheme};
    /// let weight = Tensor::from_vec(vec![0.5f32; 2 * 64], [2, 64])?.quantize(Scheme::MXFP4)?;
    /// let x = Tensor::from_vec(vec![2.0f32; 64], [64])?;
    /// assert_eq!((weight.lazy() * &x).sum(1).eval()?.to_vec()?, [64.0, 64.0]);
    /// # Ok::<(), castiron::Error>(())
    /// ```
    pub fn lazy(&self) -> Expr<'a, f32> {
        if self.elements().is_empty() {
            return self.elements().lazy().cast();
        }
        let encoding = Encoding {
            elements: self.elements().lazy(),
            scales: by_group(self.scheme(), self.shape(), self.scales()),
            tensor_scale: self.tensor_scale().map(uniform),
            zero_points: self.zero_points().map(|points| by_group(self.scheme(), self.shape(), points)),
        };
        encoding.decode()
    }

    /// [`lazy`](Self::lazy), cast once into a new row-major tensor.
    pub fn dequantize<D: Element>(&self) -> Result<Tensor<D>> {
        self.dequantize_to(D::DTYPE, Mode::new())?.typed()
    }

    /// [`dequantize`](Self::dequantize) to a type chosen at run time, with a choice of how the last cast rounds.
    pub fn dequantize_to(&self, dtype: DType, mode: Mode) -> Result<DynTensor> {
        self.lazy().cast_to(dtype, mode).eval_ordered(Order::RowMajor)
    }

    /// [`dequantize`](Self::dequantize) into an existing view of the same shape. Allocates no device memory.
    pub fn dequantize_into<D: Kind>(&self, destination: &mut TensorViewMut<'_, D>) -> Result<()> {
        check_destination(self.shape(), destination.shape())?;
        self.lazy().cast_to(destination.dtype(), Mode::new()).eval_into(&mut destination.view_mut().into_dyn())
    }
}

/// The scales or the zero points of elements of this shape, each repeated over its group.
pub(super) fn by_group<'a>(scheme: Scheme, shape: &[usize], part: &TensorView<'a, Dyn>) -> Expr<'a, Dyn> {
    let repeated = || {
        let over = scheme.over(shape)?;
        let values = match scheme.group() {
            Group::Tensor => return Ok(uniform(part)),
            Group::Channel => {
                let along = |axis| if axis + 1 == over.least_rank() { shape[axis] } else { 1 };
                part.reshape_view((0..shape.len()).map(along).collect::<Dims<_>>())?.lazy()
            }
            _ => {
                scheme.swizzled_placement(shape, &part.raw)?.map_or_else(|| part.lazy(), |it| Expr::swizzled(part, it))
            }
        };
        Ok(values.repeat(over))
    };
    repeated().unwrap_or_else(|error| Expr::failed(part.dtype(), error))
}

/// The one element of a tensor, as a value that all elements share.
pub(super) fn uniform<'a, T: Kind>(single: &TensorView<'a, T>) -> Expr<'a, T> {
    single.reshape_view([0; 0]).map_or_else(|error| Expr::failed(single.dtype(), error), |it| it.lazy().repeat(..))
}
