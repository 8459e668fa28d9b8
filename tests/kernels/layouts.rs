//! Every loop gives the CPU's bits, and leaves the gaps alone.

use crate::common::{patterns_of, random_patterns, tensor_of};
use crate::operands::{AS_IF_LARGE, View, compare_with_cpu, random_views, views_for_each_loop};
use crate::{cast_program, common::process::Child, has_nvrtc, own_gpu, shared_gpu};
use castiron::cuda::StreamExt;
use castiron::{DType, DType::*, Device, Error, Expr, I4, Mode, Program, TensorSpec, bf16, f16};
use castiron::{Tensor, TensorView, TensorViewMut};
use fastrand::Rng;

fn check_random_layouts(program: &Program, rounds: usize) {
    let Some((gpu, _turn)) = shared_gpu().filter(|_| has_nvrtc()) else { return };
    let mut rng = Rng::with_seed(rounds as u64);
    for _ in 0..rounds {
        let views = random_views(&mut rng, program.input_dtypes().len(), program.output_dtypes().len());
        compare_with_cpu(gpu, program, &views, &mut rng);
    }
}

fn check_each_loop(program: &Program) {
    let Some((gpu, _turn)) = shared_gpu().filter(|_| has_nvrtc()) else { return };
    views_for_each_loop().iter().for_each(|views| compare_with_cpu(gpu, program, views, &mut Rng::with_seed(1)));
}

/// A cast that narrows, one that widens, and one between packed types.
fn sample() -> [Program; 3] {
    [(F32, F8E4M3), (U8, F64), (I4, F4E2M1)].map(|(from, to)| cast_program(from, to, Mode::new()))
}

/// Broadcasting, a table, and outputs of different widths.
fn fused() -> Program {
    let sum =
        Expr::<f16>::input(0).cast::<f32>() * Expr::<castiron::F8E5M2Fnuz>::input(1).cast::<bf16>().cast::<f32>() + 0.5;
    Program::new([sum.cast::<bf16>().into_dyn(), sum.cast::<I4>().into_dyn()]).unwrap()
}

#[test]
fn each_loop_matches_the_cpu() {
    sample().iter().for_each(check_each_loop);
}

#[test]
fn each_loop_draws_the_noise_of_the_cpu() {
    check_each_loop(&cast_program(F32, BF16, Mode::stochastic(7).offset(3)));
}

#[test]
fn random_layouts_of_casts_match_the_cpu() {
    sample().iter().for_each(|program| check_random_layouts(program, 120));
}

#[test]
fn random_layouts_of_a_fused_kernel_match_the_cpu() {
    check_random_layouts(&fused(), 30);
}

#[test]
#[ignore = "compiles about 600 kernels"]
fn random_layouts_of_every_pair_of_widths_match_the_cpu() {
    let widths = [U4, F8E5M2, F16, I32, F64];
    for (from, to) in widths.into_iter().flat_map(|from| widths.map(|to| (from, to))) {
        let program = cast_program(from, to, Mode::new());
        check_each_loop(&program);
        check_random_layouts(&program, 150);
    }
    check_random_layouts(&cast_program(F16, I4, Mode::stochastic(1)), 150);
    check_random_layouts(&fused(), 300);
}

#[test]
fn flat_loops_take_any_start_and_length() {
    let Some((gpu, _turn)) = shared_gpu().filter(|_| has_nvrtc()) else { return };
    let mut rng = Rng::with_seed(2);
    for program in sample() {
        for len in (1..=9).chain([31, 32, 33, 63, 65, 97, 129, 4095, 4096, 4097, 32_769]) {
            for starts in [[0, 0], [1, 1], [1, 0], [0, 1], [31, 30], [127, 1023]] {
                compare_with_cpu(
                    gpu,
                    &program,
                    &starts.map(|start| View::row_major(&[len]).starting_at(start)),
                    &mut rng,
                );
            }
        }
    }
}

#[test]
fn each_loop_takes_4_bit_elements_that_have_a_byte_each() {
    let Some((gpu, _turn)) = shared_gpu().filter(|_| cfg!(feature = "nvcc") || has_nvrtc()) else { return };
    let stream = gpu.cuda_stream().unwrap();
    let mut rng = Rng::with_seed(8);
    for [source, target] in views_for_each_loop() {
        let bytes = Vec::from_iter((0..source.capacity()).map(|_| rng.u8(..)));
        let (values, gaps): (Vec<I4>, _) =
            (bytemuck::cast_slice(&bytes).into(), vec![castiron::U4::from_bits(9); target.capacity()]);
        let convert = |from: TensorView<'_, I4>, to: TensorViewMut<'_, castiron::U4>| {
            let from = from.as_strided(&source.shape, &source.strides, source.offset).unwrap();
            let mut to = to.as_strided(&target.shape, &target.strides, target.offset).unwrap();
            from.lazy().cast_with::<castiron::U4>(Mode::SATURATE).eval_into(&mut to).unwrap();
        };
        let packed = Tensor::from_vec(values.clone(), [values.len()]).unwrap();
        let fresh = || Tensor::from_vec(gaps.clone(), [gaps.len()]).unwrap();
        let mut want = fresh();
        convert(packed.clone(), want.view_mut().unwrap());
        let want = want.to_vec().unwrap();

        let (loose, mut packed_result) = (stream.clone_htod(&values).unwrap(), fresh().to_device(gpu).unwrap());
        convert(stream.view(&loose, [values.len()]).unwrap(), packed_result.view_mut().unwrap());
        assert!(packed_result.to_vec().unwrap() == want, "from {source:?}");
        let mut loose_result = stream.clone_htod(&gaps).unwrap();
        convert(packed.to_device(gpu).unwrap(), stream.view_mut(&mut loose_result, [gaps.len()]).unwrap());
        let got = stream.clone_dtoh(&loose_result).unwrap();
        assert!(bytemuck::cast_slice::<_, u8>(&got) == bytemuck::cast_slice::<_, u8>(&want), "to {target:?}");
    }
}

#[test]
fn updates_in_place_match_the_cpu() {
    let Some((gpu, _turn)) = shared_gpu().filter(|_| has_nvrtc()) else { return };
    let views = views_for_each_loop();
    for [View { shape, strides, offset }, _] in [0, 2, 3, 10].map(|index| &views[index]) {
        let patterns = random_patterns(&mut Rng::with_seed(3), DType::I4, 10_000);
        let [want, got] = [&Device::cpu(), gpu].map(|device| {
            let mut buffer = tensor_of(DType::I4, &patterns).to_device(device).unwrap();
            let view = buffer.view_mut().unwrap().typed::<I4>().unwrap();
            // Doing this twice to an element would show.
            view.as_strided(shape, strides, *offset).unwrap().update(|x| -x).unwrap();
            patterns_of(&buffer).unwrap()
        });
        assert!(want == got && got != patterns, "{shape:?} {strides:?}");
    }
}

#[test]
fn rank_16_works_and_too_many_parameters_are_refused() {
    let Some((gpu, _turn)) = shared_gpu().filter(|_| has_nvrtc()) else { return };
    let (source, target) = (View::dense(&[2; 16], &Vec::from_iter((0..16).rev())), View::row_major(&[2; 16]));
    let sum = |count| {
        Program::new([(1..count).fold(Expr::<i32>::input(0), |sum, k| sum + Expr::input(k)).into_dyn()]).unwrap()
    };
    compare_with_cpu(gpu, &sum(3), &[source.clone(), target.clone(), source, target], &mut Rng::with_seed(4));

    let spec = TensorSpec::new(I32, [2; 20]).unwrap();
    let reversed = spec.clone().with_order(castiron::Order::ColumnMajor).unwrap();
    let refusal = sum(24).prepare(gpu, &vec![reversed; 24], Some(&[spec])).unwrap_err();
    assert!(matches!(refusal, Error::Limit { limit: 4096, .. }), "{refusal}");
}

#[test]
fn nothing_compiles_after_preparing() {
    let Some((gpu, _turn)) = own_gpu().filter(|_| has_nvrtc()) else { return };
    // No other test uses this cast, which is heavy enough to be spread thin.
    let program = cast_program(I16, U8, Mode::SATURATE);
    let spec =
        |dtype, view: &View| TensorSpec::new(dtype, view.shape.clone()).unwrap().with_strides(&view.strides).unwrap();
    let views = views_for_each_loop();
    for [source, target] in [0, 2, 4].map(|index| &views[index]) {
        program.prepare(gpu, &[spec(I16, source)], Some(&[spec(U8, target)])).unwrap();
    }
    let context = gpu.cuda_stream().unwrap().context();
    castiron::cuda::forbid_compiling(context, true).unwrap();
    let compare =
        || views[..10].iter().for_each(|views| compare_with_cpu(gpu, &program, views, &mut Rng::with_seed(5)));
    let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(compare));
    castiron::cuda::forbid_compiling(context, false).unwrap();
    assert!(outcome.is_ok());
}

#[test]
fn the_forms_of_large_tensors_match_the_cpu() {
    if shared_gpu().is_some() && has_nvrtc() {
        let tests = ["layouts::each_loop", "layouts::flat_loops", "layouts::updates", "layouts::nothing_compiles"];
        Child::run_tests(&tests, &[("CASTIRON_TUNE", AS_IF_LARGE)]);
    }
}

#[test]
fn work_that_is_split_into_several_launches_matches_the_cpu() {
    if shared_gpu().is_some() && has_nvrtc() {
        Child::run_tests(
            &["--exact", "layouts::each_loop_matches_the_cpu"],
            &[("CASTIRON_TUNE", "cuda_max_launch=1500")],
        );
    }
}

#[test]
#[ignore = "compiles about 100 kernels"]
fn extreme_tunings_match_the_cpu() {
    if shared_gpu().is_some() && has_nvrtc() {
        for tuning in [
            "cuda_threads=1024,cuda_tile_bytes=0,cuda_bytes_in_flight=48,cuda_gather_unroll=1,cuda_spread_below=0",
            "cuda_tile_bytes=99999,cuda_bytes_in_flight=128,cuda_max_unroll=99,cuda_light_bytes=999,cuda_light_threads=0",
            "cuda_code_budget=0,cuda_min_ragged_chunks=0,cuda_min_box=0,cuda_box_bytes=0,cuda_box_alignment=0",
            "cuda_min_box=0,cuda_min_boxes=0,cuda_box_threads=9999,cuda_box_bytes=99999,cuda_box_alignment=999",
        ] {
            Child::run_tests(&["--exact", "layouts::each_loop_matches_the_cpu"], &[("CASTIRON_TUNE", tuning)]);
        }
    }
}
