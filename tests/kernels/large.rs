//! Indices and addresses that do not fit in 32 bits.

use crate::operands::View;
use crate::{has_nvrtc, shared_gpu};
use castiron::cuda::StreamExt;
use castiron::{Order, Tensor};

const PAST_32_BITS: usize = (1 << 32) + 4099;

#[test]
fn a_transpose_has_more_tiles_than_a_grid_has_rows() {
    let Some((gpu, _turn)) = shared_gpu().filter(|_| has_nvrtc()) else { return };
    let x = Tensor::from_vec((0..2 * 2_097_121).map(|i| i as u16).collect(), [2_097_121, 2]).unwrap();
    let transposed = |x: Tensor<u16>| x.transpose(0, 1).unwrap().contiguous(Order::RowMajor).unwrap().to_vec().unwrap();
    assert!(transposed(x.to_device(gpu).unwrap()) == transposed(x));
}

#[test]
fn few_elements_can_span_more_than_32_bits() {
    let Some((gpu, _turn)) = shared_gpu().filter(|_| has_nvrtc()) else { return };
    // SAFETY: only elements that have been written are read.
    let memory = unsafe { gpu.cuda_stream().unwrap().alloc::<u8>(PAST_32_BITS) }.unwrap();
    let mut buffer = Tensor::from_cuda_slice(memory, [PAST_32_BITS]).unwrap();
    // Rows, a transpose whose tiles each span less than 2^31, one whose tiles do not, and a gather.
    for (shape, strides) in
        [([3, 64], [1 << 31, 1]), ([32, 257], [1, 1 << 24]), ([32, 33], [1, 1 << 27]), ([3, 5], [1 << 31, 3])]
    {
        let view = View { shape: shape.into(), strides: strides.into(), offset: 0 };
        let values: Vec<u8> = (0..view.len()).map(|i| (i % 251) as u8).collect();
        let source = Tensor::from_vec(values.clone(), shape).unwrap().to_device(gpu).unwrap();
        source.lazy().eval_into(&mut buffer.view_mut().unwrap().as_strided(shape, strides, 0).unwrap()).unwrap();
        let last = buffer.slice(0, view.capacity() - 1..view.capacity()).unwrap().to_vec().unwrap();
        assert_eq!(last, values[view.len() - 1..], "{view:?}");
        let gathered = buffer.as_strided(shape, strides, 0).unwrap().contiguous(Order::RowMajor).unwrap();
        assert_eq!(gathered.to_vec().unwrap(), values, "{view:?}");
    }
}

#[test]
#[ignore = "needs 4 GiB on the GPU, and takes a minute in a simulator"]
fn a_flat_loop_passes_2_to_the_32_elements() {
    let Some((gpu, _turn)) = shared_gpu().filter(|_| has_nvrtc()) else { return };
    let stream = gpu.cuda_stream().unwrap();
    let mut data = stream.alloc_zeros::<u8>(PAST_32_BITS).unwrap();
    let marks = [1, (1 << 31) + 5, (1 << 32) - 1, 1 << 32, PAST_32_BITS - 1];
    marks.iter().for_each(|&at| stream.memcpy_htod(&[200u8], &mut data.slice_mut(at..=at)).unwrap());
    stream.clip_in_place(&mut data.slice_mut(1..), 7, 100).unwrap();
    for start in (0..PAST_32_BITS).step_by(1 << 26) {
        let mut piece = stream.clone_dtoh(&data.slice(start..PAST_32_BITS.min(start + (1 << 26)))).unwrap();
        let special = marks.iter().map(|&at| (at, 100)).chain([(0, 0)]);
        for (at, want) in special.filter(|(at, _)| at >> 26 == start >> 26) {
            assert_eq!(std::mem::replace(&mut piece[at - start], 7), want, "at {at}");
        }
        assert!(piece == vec![7; piece.len()], "after {start}");
    }
}
