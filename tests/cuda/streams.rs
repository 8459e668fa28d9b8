//! `StreamExt`, and tensors over cudarc's buffers.

use crate::common::process::{Child, has_simulator, is_child};
use crate::{assert_refused, stream};
use castiron::cuda::StreamExt;
use castiron::{Device, F8E4M3, I4, Mode, Order, Tensor, bf16, cast, f16};
use cudarc::driver::{CudaContext, CudaSlice};

fn ramp(len: usize) -> Vec<f32> {
    (0..len).map(|index| index as f32 * 0.37 - 600.0).collect()
}

#[test]
fn every_length_and_alignment_casts_only_its_own_elements() {
    let Some(stream) = stream() else { return };
    let values = ramp(9000);
    let source = stream.clone_htod(&values).unwrap();
    for len in [0, 1, 2, 15, 255, 257, 4097, 8900] {
        for (from, to) in [(0, 0), (1, 1), (1, 0), (0, 3), (7, 2)] {
            let mut want = vec![F8E4M3::MAX; 9000];
            let mut target = stream.clone_htod(&want).unwrap();
            stream.cast_into(&source.slice(from..from + len), &mut target.slice_mut(to..to + len)).unwrap();
            castiron::cast_into(&values[from..from + len], &mut want[to..to + len]).unwrap();
            assert!(stream.clone_dtoh(&target).unwrap() == want, "{len} elements from {from} to {to}");
        }
    }
    assert!(stream.cast::<f16>(&source.slice(..0)).unwrap().is_empty());
}

#[test]
fn modes_clips_and_in_place_forms() {
    let Some(stream) = stream() else { return };
    let values = ramp(3001);
    let mut x = stream.clone_htod(&values).unwrap();

    let (mode, mut want) = (Mode::stochastic(3).offset(9), vec![bf16::ZERO; values.len()]);
    castiron::cast_into_with(&values, &mut want, mode).unwrap();
    assert_eq!(stream.clone_dtoh(&stream.cast_with::<bf16>(&x, mode).unwrap()).unwrap(), want);

    // A buffer of a 4-bit type holds one to a byte.
    let nibbles: CudaSlice<I4> = stream.cast(&x).unwrap();
    assert!(stream.clone_dtoh(&nibbles).unwrap().into_iter().eq(values.iter().map(|&value| cast::<I4>(value))));

    let low = stream.clip(&x, None, 2.5).unwrap();
    assert!(stream.clone_dtoh(&low).unwrap().into_iter().eq(values.iter().map(|value| value.min(2.5))));
    stream.clip_in_place(&mut x, -9.5, 9.5).unwrap();
    let whole = stream.cast_in_place::<i32>(&mut x).unwrap();
    assert!(
        stream.clone_dtoh(&whole).unwrap().into_iter().eq(values.iter().map(|value| value.clamp(-9.5, 9.5) as i32))
    );
}

#[test]
fn bad_calls_write_nothing() {
    let Some(stream) = stream() else { return };
    let (x, mut y) = (stream.clone_htod(&[1.0f32; 3]).unwrap(), stream.clone_htod(&[7.0f32; 2]).unwrap());
    assert_refused(stream.cast_into(&x, &mut y), &["3", "2"]);
    assert_refused(stream.clip_in_place(&mut y, f32::NAN, None), &["min", "NaN"]);
    assert_refused(stream.cast_in_place::<f16>(&mut y), &["f32", "f16", "size"]);
    assert_refused(stream.cast_in_place::<u8>(&mut stream.clone_htod(&[true]).unwrap()), &["bool"]);
    assert_refused(stream.view(&x, [2, 2]), &["[2, 2]", "3"]);
    assert_eq!(stream.clone_dtoh(&y).unwrap(), [7.0; 2]);
}

#[test]
fn work_waits_for_other_streams() {
    let (Some(first), Some(second)) = (stream(), stream()) else { return };
    let mut x = first.clone_htod(&[1.0f32; 500]).unwrap();
    let y = second.cast::<f64>(&x).unwrap();
    first.clip_in_place(&mut x, 5.0, None).unwrap();
    let doubled = (second.view(&x, [500]).unwrap().lazy() * 2.0).eval().unwrap();
    first.clip_in_place(&mut x, 9.0, None).unwrap();
    assert_eq!(first.clone_dtoh(&x).unwrap(), [9.0; 500]);
    assert_eq!(first.clone_dtoh(&y).unwrap(), [1.0; 500]);

    // The tensor's buffer is read on another stream, then overwritten and freed on its own.
    let mut doubled = doubled;
    let read = doubled.to_device(&first.device()).unwrap().cast::<i32>().unwrap();
    doubled.view_mut().unwrap().update(|old| old * 0.0).unwrap();
    drop(doubled);
    second.synchronize().unwrap();
    assert_eq!(read.to_vec().unwrap(), [10; 500]);
}

#[test]
fn a_buffer_goes_in_and_out_of_a_tensor_and_is_never_lost() {
    let Some(stream) = stream() else { return };
    let rejected = Tensor::from_cuda_slice(stream.clone_htod(&[1, 2, 3, 4]).unwrap(), [5]).unwrap_err();
    let tensor = Tensor::from_cuda_slice(*rejected.value, [2, 2]).unwrap();
    let pointer = tensor.device_ptr();
    assert_refused(tensor.transpose(0, 1).unwrap().into_cuda_slice(), &["row-major"]);
    let other = tensor.clone();
    let rejected = tensor.into_cuda_slice().unwrap_err();
    assert!(rejected.to_string().contains("shares"));
    drop(other);

    let mut tensor = *rejected.value;
    tensor.view_mut().unwrap().update(|old| old + 1).unwrap();
    let slice = tensor.into_cuda_slice().unwrap();
    assert_eq!(stream.context().new_stream().unwrap().clone_dtoh(&slice).unwrap(), [2, 3, 4, 5]);
    assert_eq!(stream.view(&slice, [4]).unwrap().device_ptr(), pointer);
}

#[test]
fn pinned_memory_cannot_change_under_a_transfer() {
    let Some(stream) = stream() else { return };
    let device = stream.device();
    let mut pinned = Tensor::from_vec(vec![1u32; 1000], [1000]).unwrap().pinned(&device).unwrap();
    let before = pinned.slice(0, 3..).unwrap().to_device(&device).unwrap();
    let mut view = pinned.view_mut().unwrap();
    view.update(|old| old + 1).unwrap();
    let during = view.view().to_device(&device).unwrap();
    view.update(|old| old + 1).unwrap();
    let after = pinned.to_device(&device).unwrap();
    drop(pinned);
    assert_eq!(
        [before, during, after].map(|copy| copy.to_vec().unwrap()),
        [vec![1; 997], vec![2; 1000], vec![3; 1000]]
    );
    assert_refused(Tensor::from_vec(vec![0u8], [1]).unwrap().pinned(&Device::cpu()), &["cpu", "pinned"]);
}

#[test]
fn two_gpus_exchange_tensors_but_not_buffers() {
    crate::assert_on_two_gpus(exchange_tensors);
}

fn exchange_tensors(first: &Device, second: &Device) {
    let host = Tensor::from_vec(ramp(35), [5, 7]).unwrap();
    let mut x = host.to_device(first).unwrap();
    let moved = [x.to_device(second).unwrap(), x.flip(1).unwrap().to_device(second).unwrap().flip(1).unwrap()];
    let widened = x.lazy().cast::<f64>().eval_on(second, Order::ColumnMajor).unwrap();
    assert_refused((x.lazy() + &moved[0]).eval(), &["cuda:0", "cuda:1"]);
    x.view_mut().unwrap().update(|old| old * 0.0).unwrap();
    first.synchronize().unwrap();
    assert!(moved.iter().chain([&widened.cast().unwrap()]).all(|tensor| tensor.to_vec().unwrap() == ramp(35)));

    let [here, there] = [0, 1].map(|index| CudaContext::new(index).unwrap().new_stream().unwrap());
    let buffer = here.clone_htod(&ramp(9)).unwrap();
    assert_refused(there.cast::<f16>(&buffer), &["cuda:0", "cuda:1"]);
    assert_eq!(here.view(&buffer, [9]).unwrap().to_device(second).unwrap().to_vec().unwrap(), ramp(9));
}

fn copy_sizes(child: &Child) -> Vec<u64> {
    child.events.iter().filter(|event| event["event"] == "copy").map(|event| event["bytes"].as_u64().unwrap()).collect()
}

#[test]
fn the_fewer_bytes_cross_the_bus_and_a_same_type_cast_launches_nothing() {
    const LEN: usize = 3 << 20;
    if is_child() {
        let (gpu, cpu) = (Device::cuda(0).unwrap(), Device::cpu());
        let bytes = Tensor::from_vec(vec![3u8; LEN], [LEN]).unwrap();
        let wide = bytes.lazy().cast::<f32>().eval_on(&gpu, Order::Keep).unwrap().cast::<f32>().unwrap();
        let narrowed = wide.lazy().cast::<u8>().eval_on(&cpu, Order::Keep).unwrap();
        let sent = narrowed.cast::<f64>().unwrap().lazy().cast::<i16>().eval_on(&gpu, Order::Keep).unwrap();
        return assert!(
            sent.lazy().cast::<i64>().eval_on(&cpu, Order::Keep).unwrap().to_vec().unwrap() == vec![3; LEN]
        );
    }
    if has_simulator() {
        let child = Child::run(&[]);
        assert_eq!(copy_sizes(&child), [3 << 20, 3 << 20, 4 << 20, 2 << 20, 4 << 20, 2 << 20]);
        assert_eq!(child.count("launch"), 2);
    }
}

#[test]
fn few_elements_may_span_more_than_four_gibibytes() {
    let Some(stream) = stream() else { return };
    const STEP: usize = (1 << 31) + 3;
    // SAFETY: only elements that have been written are read.
    let mut buffer = unsafe { stream.alloc::<u8>(2 * STEP + 2) }.unwrap();
    let values = Tensor::from_vec(vec![1u8, 2, 3, 4, 5, 6], [3, 2]).unwrap().to_device(&stream.device()).unwrap();
    let mut sparse =
        stream.view_mut(&mut buffer, [2 * STEP + 2]).unwrap().as_strided([3, 2], [STEP as isize, 1], 0).unwrap();
    values.lazy().eval_into(&mut sparse).unwrap();
    assert_eq!(sparse.view().flip(0).unwrap().transpose(0, 1).unwrap().to_vec().unwrap(), [5, 3, 1, 6, 4, 2]);
    assert_eq!(stream.clone_dtoh(&buffer.slice(2 * STEP..)).unwrap(), [5, 6]);
}

#[test]
fn the_size_of_a_staging_buffer_can_be_tuned() {
    if is_child() {
        let values: Vec<u32> = (0..40 << 10).collect();
        let sent = Tensor::from_vec(values.clone(), [values.len()]).unwrap().to_device(&Device::cuda(0).unwrap());
        assert_eq!(sent.unwrap().to_vec().unwrap(), values);
    } else if has_simulator() {
        let child = Child::run(&[("CASTIRON_TUNE", "cuda_staging_bytes=131072")]);
        assert_eq!(copy_sizes(&child), [128 << 10, 32 << 10, 128 << 10, 32 << 10]);
    }
}

#[test]
fn the_pieces_of_a_large_transfer_grow_with_the_threads_that_share_them() {
    const LEAST: usize = 64 << 10;
    // The first fills the pool with buffers that are too small for the others, and the last reuses larger ones.
    const SIZES: [usize; 4] = [15 * LEAST, 16 * LEAST, 200 * LEAST + 4, 5 * LEAST];
    if is_child() {
        for bytes in SIZES {
            let values: Vec<u32> = (0..bytes as u32 / 4).map(|index| index ^ bytes as u32).collect();
            let sent = Tensor::from_vec(values.clone(), [values.len()]).unwrap().to_device(&Device::cuda(0).unwrap());
            assert!(sent.unwrap().to_vec().unwrap() == values, "{bytes} bytes");
        }
    } else if has_simulator() {
        for (threads, growths) in [("1", [1, 1, 1, 1]), ("12", [1, 2, 4, 1]), ("40", [1, 2, 8, 1])] {
            let tuning = format!("cuda_staging_bytes={LEAST},cpu_parallel_from={LEAST},cpu_stream_from={}", 4 * LEAST);
            let child = Child::run(&[("CASTIRON_TUNE", &tuning), ("RAYON_NUM_THREADS", threads)]);
            let there_and_back = |(bytes, growth): (usize, usize)| {
                let pieces = (0..bytes).step_by(growth * LEAST).map(|start| (bytes - start).min(growth * LEAST) as u64);
                Vec::from_iter(pieces).repeat(2)
            };
            let want: Vec<_> = SIZES.into_iter().zip(growths).flat_map(there_and_back).collect();
            assert_eq!(copy_sizes(&child), want, "on {threads} threads");
        }
    }
}
