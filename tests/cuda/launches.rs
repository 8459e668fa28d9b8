//! Prepared launches and dependent launch, on the caller's streams and buffers.

use crate::allocations::heap_calls;
use crate::common::process::{Child, has_simulator, is_child, is_isolated};
use crate::helpers::capture;
use crate::{assert_refused, stream, upload};
use castiron::cuda::{self, StreamExt};
use castiron::{DType, Device, Expr, Launch, Mode, Program, Round, TensorSpec, bf16};
use cudarc::driver::{CudaSlice, CudaStream};
use std::sync::Arc;

const COLUMNS: usize = 8;

/// Takes two passes, with a workspace between them.
fn crossing_sums(device: &Device) -> Launch {
    let x = Expr::<i32>::input(0);
    let sums = (x.sum(0) + x.sum(1)).cast::<i32>() * 1;
    let specs = [TensorSpec::new(DType::I32, [1..=30, COLUMNS..=COLUMNS]).unwrap()];
    Program::new([sums.into_dyn()]).unwrap().bind(device, &specs, &specs).unwrap()
}

fn buffers(stream: &Arc<CudaStream>) -> [CudaSlice<i32>; 2] {
    [1, 0].map(|value| stream.clone_htod(&[value; 30 * COLUMNS]).unwrap())
}

/// What `crossing_sums` leaves in the zeros of `buffers`.
fn sums_of_ones(batch: usize, gain: i32) -> Vec<i32> {
    (0..30 * COLUMNS).map(|at| if at < batch * COLUMNS { gain * (batch + COLUMNS) as i32 } else { 0 }).collect()
}

#[test]
fn a_first_run_at_any_batch_size_allocates_and_compiles_nothing() {
    if !is_child() {
        if has_simulator() {
            let [few, all] = ["1", "30"].map(|batches| Child::run(&[("BATCHES", batches)]));
            assert_eq!(all.events.len() - few.events.len(), all.count("launch") - few.count("launch"));
        }
        return;
    }
    let stream = stream().unwrap();
    let (mut launch, [x, mut y]) = (crossing_sums(&stream.device()), buffers(&stream));
    cuda::forbid_compiling(stream.context(), true).unwrap();
    // cudarc looks each driver function up when it is first called.
    launch.run(&[&x.slice(..COLUMNS)], &mut [&mut y.slice_mut(..COLUMNS)]).unwrap();
    let (batches, before) = (std::env::var("BATCHES").unwrap().parse().unwrap(), heap_calls());
    for batch in 1..=batches {
        launch.set_scalar(0, batch as i32).unwrap();
        launch.run(&[&x.slice(..batch * COLUMNS)], &mut [&mut y.slice_mut(..batch * COLUMNS)]).unwrap();
    }
    assert_eq!(heap_calls() - before, 0);
    assert_eq!(stream.clone_dtoh(&y).unwrap(), sums_of_ones(batches, batches as i32));
}

#[test]
fn a_buffer_s_length_must_give_a_shape() {
    let Some(stream) = stream() else { return };
    let (mut launch, [x, mut y]) = (crossing_sums(&stream.device()), buffers(&stream));
    assert_refused(launch.run(&[&x.slice(..9)], &mut [&mut y]), &["input 0 has 9 elements", "i32[1..=30, 8]"]);
    assert_refused(
        launch.run(&[&x], &mut [&mut stream.alloc_zeros::<u32>(8).unwrap()]),
        &["output 0 has the type u32"],
    );
    let copy = Program::new([Expr::<i32>::input(0).into_dyn()]).unwrap();
    let specs = [TensorSpec::new(DType::I32, [1..=30, 1..=8]).unwrap()];
    assert_refused(copy.bind(&stream.device(), &specs, &specs).unwrap().run(&[&x], &mut [&mut y]), &["only a length"]);
    assert_refused(copy.bind(&Device::cpu(), &specs, &specs).unwrap().run(&[&x], &mut [&mut y]), &["is on cuda:0"]);
}

#[test]
fn a_run_on_another_stream_is_ordered_with_its_operands_and_its_workspace() {
    let Some(stream) = stream() else { return };
    let (home, other) = (stream.device(), stream.context().new_stream().unwrap().device());
    let (mut launch, ones) = (crossing_sums(&home), upload(&home, &[1; 2 * COLUMNS]).reshape([2, COLUMNS]).unwrap());
    let [mut first, mut second] =
        [&other, &home].map(|at| upload(at, &[0; 2 * COLUMNS]).reshape([2, COLUMNS]).unwrap());
    launch.run_on(&other, &[&(ones.lazy() * 2).eval().unwrap()], &mut [&mut first]).unwrap();
    launch.run(&[&first], &mut [&mut second]).unwrap();
    assert_eq!(second.to_vec().unwrap(), [200; 2 * COLUMNS]);
}

#[test]
fn a_graph_outlives_the_launch_that_it_captured() {
    let Some(stream) = is_isolated().then(stream).flatten() else { return };
    for binds_in_the_capture in [false, true] {
        let [x, mut y] = buffers(&stream);
        let mut launch = (!binds_in_the_capture).then(|| crossing_sums(&stream.device()));
        let graph = capture(&stream, || {
            let launch = launch.get_or_insert_with(|| crossing_sums(&stream.device()));
            launch.run(&[&x.slice(..5 * COLUMNS)], &mut [&mut y.slice_mut(..5 * COLUMNS)]).unwrap();
        });
        // The workspace is not the graph's either.
        let mut launch = launch.unwrap();
        launch.run(&[&x.slice(..COLUMNS)], &mut [&mut y.slice_mut(..COLUMNS)]).unwrap();
        assert_eq!(stream.clone_dtoh(&y).unwrap(), sums_of_ones(1, 1));
        drop(launch);
        cuda::release(stream.context()).unwrap();
        for _ in 0..2 {
            graph.launch().unwrap();
            assert_eq!(stream.clone_dtoh(&y).unwrap(), sums_of_ones(5, 1));
        }
    }
}

#[test]
fn a_launch_survives_the_release_of_its_context_s_kernels() {
    let Some(stream) = is_isolated().then(stream).flatten() else { return };
    let (mut launch, [x, mut y]) = (crossing_sums(&stream.device()), buffers(&stream));
    cuda::release(stream.context()).unwrap();
    launch.run(&[&x], &mut [&mut y]).unwrap();
    assert_eq!(stream.clone_dtoh(&y).unwrap(), sums_of_ones(30, 1));
}

/// The simulator stops a dependent kernel that touches memory before it has waited.
#[test]
fn dependent_launch_is_the_caller_s_choice_where_the_gpu_and_driver_have_it() {
    if is_child() {
        let stream = stream().unwrap();
        let device = match std::env::var_os("PLAIN") {
            Some(_) => stream.device(),
            None => stream.device().with_dependent_launch(),
        };
        let (mut launch, [x, mut y]) = (crossing_sums(&device), buffers(&stream));
        let graph = capture(&stream, || launch.run(&[&x], &mut [&mut y]).unwrap());
        graph.launch().unwrap();
        assert_eq!(stream.clone_dtoh(&y).unwrap(), sums_of_ones(30, 1));
        let mut chain = upload(&device, &[1; 999]);
        (0..9).for_each(|_| chain = (chain.lazy() * 2).eval().unwrap());
        return assert_eq!(chain.to_vec().unwrap(), [512; 999]);
    }
    if !has_simulator() {
        is_isolated();
        return;
    }
    let settings = [("CUDASIM_ARCH", "90"), ("PLAIN", "1"), ("CUDASIM_ARCH", "89"), ("CUDASIM_DRIVER", "12020")];
    for (index, setting) in settings.into_iter().enumerate() {
        let nvrtc_suits = setting.0 != "CUDASIM_DRIVER" || cuda::compiler().unwrap().0.major == 12;
        if !nvrtc_suits {
            crate::common::skip("the driver for CUDA 12.2, which needs an NVRTC 12");
            continue;
        }
        let child = Child::run(&[("CUDASIM_ARCH", "90"), setting]);
        let dependent = child.events.iter().filter(|event| event["dependent"] == true).count();
        assert_eq!((child.count("launch"), dependent), (11, if index == 0 { 11 } else { 0 }), "{setting:?}");
    }
}

#[test]
fn a_kernel_that_was_not_prepared_is_told_from_the_nearest_that_was() {
    let Some(stream) = is_isolated().then(stream).flatten() else { return };
    let device = stream.device();
    let (x, y) = (upload(&device, &[1; 64]), upload(&device, &[2; 64]));
    let (floats, words) = (x.cast::<f32>().unwrap(), x.cast::<u32>().unwrap());
    ((x.lazy() - &y) * &x).eval().unwrap();
    floats.cast::<bf16>().unwrap();
    cuda::forbid_compiling(stream.context(), true).unwrap();

    let (flipped, up) = (y.flip(0).unwrap(), Mode::new().round(Round::Up));
    assert_refused(
        ((x.lazy() - &flipped) * &x).eval(),
        &["need the Gather loop", "it has the Flat loop", "these strides"],
    );
    assert_refused(
        ((x.lazy() - &y) * &y).eval(),
        &["`mul(step 2, input 1)` where", "`mul(step 2, input 0)`", "very expression"],
    );
    assert_refused(floats.cast_with::<bf16>(up), &["rounding Up", "rounding NearestEven"]);
    assert_refused(words.cast::<u8>(), &["(u32) -> (u8)", "the nearest is for (f32) -> (bf16)", "these types"]);
    assert_refused(floats.lazy().sqrt().floor().eval(), &["no prepared kernel resembles it", "at start-up"]);
    if device.description().contains("sm_9") {
        let mut out = upload(&device.with_dependent_launch(), &[0; 64]);
        let refused = ((x.lazy() - &y) * &x).eval_into(&mut out.view_mut().unwrap());
        assert_refused(refused, &["prepared without dependent launch", "on the device that runs it"]);
    }
}
