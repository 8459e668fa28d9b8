//! The box tile gives the CPU's bits for any permutation at any alignment, and leaves the gaps alone.

use crate::common::process::{Child, has_simulator, is_child};
use crate::common::{patterns_of, random_patterns, tensor_of};
use crate::counts::{count, gpu, is_metered};
use crate::machine_code::has_tools;
use crate::operands::{AS_IF_LARGE, View, compare_with_cpu, random_views, views_for_each_loop};
use crate::{cast_program, has_nvrtc, shared_gpu};
use castiron::{DType, DType::*, Device, Expr, I4, ListMut, Mode, Order, Pass, Program, Tensor, TensorSpec, bf16, f16};
use fastrand::Rng;

/// Runs a test in boxes of full size, and in small ones, of which a small tensor has many.
fn in_boxes(test: impl FnOnce(&Device, &mut Rng)) {
    let Some((gpu, _turn)) = shared_gpu().filter(|_| has_nvrtc()) else { return };
    if is_child() {
        return test(gpu, &mut Rng::with_seed(std::env::var("CASTIRON_TUNE").unwrap().len() as u64));
    }
    for size in ["", ",cuda_box_bytes=2048"] {
        Child::run(&[("CASTIRON_TUNE", &format!("{AS_IF_LARGE},cuda_min_tile_fill=101{size}"))]);
    }
}

/// Dense views of one shape, some with their axes shuffled, and each at its own offset. Up to four axes are left unmerged.
fn permutations(rng: &mut Rng, operands: usize) -> Vec<View> {
    let lengths = [2, 3, 4, 7, 8, 14, 16, 24, 33, 64, 100, 197, 301, 1031];
    let shape = loop {
        let shape = Vec::from_iter((0..rng.usize(2..=4)).map(|_| lengths[rng.usize(..lengths.len())]));
        if (2000..70_000).contains(&shape.iter().product::<usize>()) {
            break shape;
        }
    };
    let view = |operand: usize| {
        let mut order = Vec::from_iter(0..shape.len());
        if operand == 0 || rng.usize(..4) == 0 {
            rng.shuffle(&mut order);
        }
        View::dense(&shape, &order).starting_at([0, 0, 2, 8, rng.usize(..70)][rng.usize(..5)])
    };
    (0..operands).map(view).collect()
}

fn check(gpu: &Device, program: &Program, rounds: usize, rng: &mut Rng) {
    let (inputs, outputs) = (program.input_dtypes().len(), program.output_dtypes().len());
    for _ in 0..rounds {
        compare_with_cpu(gpu, program, &permutations(rng, inputs + outputs), rng);
        compare_with_cpu(gpu, program, &random_views(rng, inputs, outputs), rng);
    }
}

#[test]
fn casts_of_each_width_match_the_cpu() {
    in_boxes(|gpu, rng| {
        for (from, to) in [(U8, U8), (BF16, BF16), (F32, F8E4M3), (U8, F64), (I4, F4E2M1), (F64, F16)] {
            let program = cast_program(from, to, Mode::new());
            views_for_each_loop()[4..].iter().for_each(|views| compare_with_cpu(gpu, &program, views, rng));
            check(gpu, &program, 40, rng);
        }
    });
}

#[test]
fn the_noise_is_the_cpus() {
    in_boxes(|gpu, rng| check(gpu, &cast_program(F32, BF16, Mode::stochastic(7).offset(3)), 15, rng));
}

#[test]
fn several_inputs_and_outputs_match_the_cpu() {
    in_boxes(|gpu, rng| {
        let sum = Expr::<f16>::input(0).cast::<f32>() * Expr::<u8>::input(1).cast::<f32>();
        check(gpu, &Program::new([sum.cast::<bf16>().into_dyn(), sum.cast::<i8>().into_dyn()]).unwrap(), 20, rng);
    });
}

/// The channel counts a box's lines in the first layout, and is one of its columns in the others.
#[test]
fn a_value_for_each_channel_matches_the_cpu() {
    in_boxes(|gpu, rng| {
        let scaled = Expr::<u8>::input(0).cast::<f32>() / Expr::input(1);
        let program = Program::new([scaled.cast::<f16>().into_dyn()]).unwrap();
        for (shape, from, to) in [
            ([2, 3, 9001], [0, 2, 1], [0, 1, 2]),
            ([99, 3, 49], [0, 2, 1], [0, 1, 2]),
            ([2, 3, 9001], [0, 1, 2], [0, 2, 1]),
        ] {
            let by_channel = View { strides: vec![0, 1, 0], ..View::row_major(&shape) };
            compare_with_cpu(gpu, &program, &[View::dense(&shape, &from), by_channel, View::dense(&shape, &to)], rng);
        }
    });
}

/// Divisors of every magnitude and both signs, one for each line, of which the box takes the reciprocal.
#[test]
fn quotients_by_a_shared_value_match_the_cpu() {
    in_boxes(|gpu, rng| {
        let quotient = Expr::<f32>::input(0) / (Expr::<f32>::input(1) * 0.37);
        let (shape, by_line) = ([1009, 67], vec![1, 0]);
        let views = [
            View::dense(&shape, &[1, 0]),
            View { strides: by_line, ..View::row_major(&shape) },
            View::row_major(&shape),
        ];
        for result in [quotient.cast::<f16>().into_dyn(), quotient.into_dyn()] {
            compare_with_cpu(gpu, &Program::new([result]).unwrap(), &views, rng);
        }
    });
}

/// A box reads more than its own elements, which its neighbours may be writing.
#[test]
fn an_update_in_place_by_a_permuted_tensor_matches_the_cpu() {
    in_boxes(|gpu, rng| {
        let [own, other] = [(); 2].map(|()| random_patterns(rng, DType::I4, 602 * 75));
        let [want, got] = [&Device::cpu(), gpu].map(|device| {
            let [mut own, other] = [&own, &other].map(|it| tensor_of(DType::I4, it).to_device(device).unwrap());
            let other = other.typed::<I4>().unwrap().as_strided([75, 602], [1, 75], 0).unwrap();
            let view = own.view_mut().unwrap().typed::<I4>().unwrap();
            view.as_strided([75, 602], [602, 1], 0).unwrap().update(|x| x - other.lazy()).unwrap();
            patterns_of(&own).unwrap()
        });
        assert!(want == got && got != own);
    });
}

/// A recording patches the addresses of a box, and serves only those that lie alike in their cache lines.
#[test]
fn a_bound_launch_matches_the_cpu_at_any_address() {
    in_boxes(|gpu, rng| {
        let (program, shape) = (cast_program(BF16, BF16, Mode::new()), [75, 601]);
        let spec = TensorSpec::new(BF16, shape).unwrap();
        let turned = spec.clone().with_order(Order::ColumnMajor).unwrap();
        for device in [gpu.clone(), gpu.with_dependent_launch()] {
            let mut launch = program.bind(&device, std::slice::from_ref(&turned), std::slice::from_ref(&spec)).unwrap();
            for skip in [0, 0, 64, 5, 69] {
                let buffer = tensor_of(BF16, &Vec::from_iter((0..skip + 75 * 601).map(|_| rng.u64(..0x7f00))));
                let (source, mut target) = (buffer.to_device(&device).unwrap(), buffer.to_device(&device).unwrap());
                let source = source.as_strided(shape, [1, 75], skip).unwrap();
                let mut view = target.view_mut().unwrap().as_strided(shape, [601, 1], skip).unwrap();
                launch.run(&[&source], &mut [&mut view]).unwrap();
                let want = patterns_of(&buffer.as_strided(shape, [1, 75], skip).unwrap()).unwrap();
                assert!(patterns_of(&target).unwrap()[skip..] == want, "{skip} elements in");
            }
        }
    });
}

#[test]
fn a_list_of_boxes_of_many_shapes_matches_the_cpu() {
    in_boxes(|gpu, rng| {
        let shapes = [[75, 601], [601, 75], [3, 9001], [197, 64], [33, 35]];
        let on_host = shapes.map(|[rows, columns]| {
            Tensor::from_vec(Vec::from_iter((0..rows * columns).map(|_| rng.u16(..))), [rows, columns]).unwrap()
        });
        let sources = on_host.each_ref().map(|tensor| tensor.to_device(gpu).unwrap().transpose(0, 1).unwrap());
        let mut targets = shapes.map(|[rows, columns]| {
            Tensor::from_vec(vec![0u16; rows * columns], [columns, rows]).unwrap().to_device(gpu).unwrap()
        });
        let mut pass = Pass::new();
        pass.update(ListMut::new(&mut targets), |old| old + Expr::list(&sources));
        pass.run().unwrap();
        for (target, source) in targets.iter().zip(&on_host) {
            assert!(
                target.to_vec().unwrap() == source.transpose(0, 1).unwrap().to_vec().unwrap(),
                "{:?}",
                source.shape()
            );
        }
    });
}

/// Two narrow floats, of which the second goes back through shared memory. Both have rows that end between chunks.
fn check_narrow_stores(gpu: &Device, dtype: DType) {
    let (x, shape) = (Expr::input_of(F32, 0), [67, 131]);
    let program = Program::new([(&x * &x).cast_to(dtype, Mode::new()), x.cast_to(dtype, Mode::new())]).unwrap();
    let views = [View::row_major(&shape), View::padded(&shape, &[0, 1], 3), View::padded(&shape, &[1, 0], 2)];
    compare_with_cpu(gpu, &program, &views, &mut Rng::with_seed(1));
}

/// `count` reads the machine code, in which ptxas may have turned the narrow store of a float into a conversion.
#[test]
fn narrow_stores_stay_stores_in_machine_code() {
    if is_metered(AS_IF_LARGE) {
        for dtype in [F16, BF16, F8E4M3, F8E5M2] {
            let counts = count(|| {
                check_narrow_stores(gpu(), dtype);
                Ok(())
            });
            assert!(counts.total("/shared_requests") > 0.0 && !counts.kernels.is_empty(), "{dtype}");
        }
    }
}

/// The first has no `cp.async`.
#[test]
fn the_oldest_and_the_newest_architectures_match_the_cpu() {
    if is_child() {
        check_narrow_stores(gpu(), BF16);
    } else if has_simulator() && has_tools() {
        for arch in ["75", "100", "120"] {
            Child::run(&[("CASTIRON_TUNE", AS_IF_LARGE), ("CUDASIM_ARCH", arch), ("CUDASIM_PTXAS", "1")]);
        }
    }
}
