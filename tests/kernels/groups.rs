//! The grouped loop: how it spreads its work, and what only it can get wrong.

use crate::common::process::is_isolated;
use crate::common::{device, patterns_of};
use crate::counts::{AS_IF_LARGE, Counts, count, gpu, is_metered, sample};
use castiron::cuda::{StreamExt, forbid_compiling};
use castiron::{DType, Device, DynTensor, Expr, Mode, Program, Tensor, TensorSpec, bf16, eval_all, nn};
use cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};

#[test]
fn a_row_is_read_once() {
    if !is_metered(AS_IF_LARGE) {
        return;
    }
    for shape in [[64, 128], [8, 2048], [2, 16_384], [3, 8191]] {
        let x = sample(&shape, gpu());
        let counts = count(|| nn::softmax(&x, 1).eval());
        assert_eq!((counts.launches.len(), counts.total("/loads/bytes") as usize), (1, 2 * x.len()), "{shape:?}");
    }
}

#[test]
fn few_long_groups_spread_and_read_whole_sectors() {
    if !is_metered(AS_IF_LARGE) {
        return;
    }
    let check = |what: &str, counts: Counts, x: &Tensor<bf16>, blocks: u64| {
        counts.assert_no_waste(what);
        let is_spread = counts.launches.len() == 2 && counts.launches[0]["grid"][0].as_u64().unwrap() >= blocks;
        assert!(is_spread && counts.sector_bytes() <= 2.2 * x.len() as f64, "{what}: {:?}", counts.launches);
    };
    let (x, logits) = (sample(&[1024, 256], gpu()), sample(&[1, 128_256], gpu()));
    let wide = x.lazy().cast::<f32>();
    check("column sums", count(|| x.lazy().sum(0).eval()), &x, 16);
    check("a tensor's norm", count(|| (&wide * &wide).sum(..).sqrt().eval()), &x, 32);
    check("argmax of 128,256", count(|| logits.lazy().argmax(1).eval()), &logits, 32);
}

/// Counting checks the machine code for a conversion that the PTX does not have.
#[test]
fn storing_half_of_a_packed_result_converts_nothing() {
    if !is_metered(AS_IF_LARGE) {
        return;
    }
    let x = sample(&[4, 37], gpu()).into_dyn();
    for x in [x.clone(), x.lazy().cast_to(DType::F16, Mode::new()).eval().unwrap()] {
        // The ends of a flat loop, and unaligned rows.
        let (sum, row_max) = (x.lazy() + &x, x.lazy().max(1));
        let counts = [count(|| sum.eval()), count(|| eval_all((&sum * &row_max, x.lazy().maximum(&row_max))))];
        for Counts { kernels, .. } in counts {
            let has = |name| kernels.iter().flat_map(|kernel| &kernel.path).any(|step| step.text.contains(name));
            assert!(["HFMA2", "HADD2", "HMUL2"].into_iter().any(has), "{x:?} is not packed");
        }
    }
}

/// The grouped loop divides by a group's value through its reciprocal, where that is exact.
#[test]
fn dividing_by_a_shared_value_is_correctly_rounded() {
    let Some(gpu) = device("cuda") else { return };
    let (mut rng, rows) = (fastrand::Rng::with_seed(1), 1 << 15);
    let mut value = |exponent: u32| {
        let fraction = [rng.u32(..), rng.u32(..), !rng.u32(..4), rng.u32(..4)][rng.usize(..4)];
        if rng.u8(..) < 4 {
            rng.u32(..2) << 31
        } else {
            u32::from(rng.u8(..) < 40) << 31 | exponent << 23 | fraction & 0x7f_ffff
        }
    };
    // Every exponent of the divisor, against dividends at both ends of the fast range and of the format.
    let exponents = [0, 1, 65, 66, 67, 68, 127, 128, 186, 187, 188, 189, 254, 255, 100, 150];
    let divisors = Vec::from_iter((0..rows).map(|row| f32::from_bits(value(row as u32 % 256))));
    let dividends =
        Vec::from_iter((0..rows * 32).map(|index| f32::from_bits(value(exponents[index / (256 * 32) % 16]))));
    let [x, by] = [(&dividends, 32), (&divisors, 1)]
        .map(|(values, width)| Tensor::from_vec(values.clone(), [rows, width]).unwrap().to_device(gpu).unwrap());
    let quotients = (x.lazy() / by.lazy().repeat(1)).eval().unwrap().to_vec().unwrap();
    for (index, (got, dividend)) in quotients.into_iter().zip(dividends).enumerate() {
        let want = dividend / divisors[index / 32];
        assert!(
            got.to_bits() == want.to_bits() || (got.is_nan() && want.is_nan()),
            "{dividend:e} / {:e} gave {got:e}",
            divisors[index / 32]
        );
    }
}

#[test]
fn a_prepared_program_compiles_nothing_within_its_ranges() {
    if !is_isolated() {
        return;
    }
    let program = Program::new([Expr::<bf16>::input(0).sum(1).into_dyn()]).unwrap();
    program.prepare(gpu(), &[TensorSpec::new(DType::BF16, [1..=200, 1..=100_000]).unwrap()], None).unwrap();
    let inputs = [[1, 1], [9, 1], [3, 77], [200, 64], [2, 16_000], [1, 100_000], [2, 99_999], [130, 33_000]];
    let inputs = inputs.map(|shape| sample(&shape, &Device::cpu()).into_dyn());
    forbid_compiling(gpu().cuda_stream().unwrap().context(), true).unwrap();
    for x in inputs {
        let [got, want] =
            [gpu(), &Device::cpu()].map(|device| program.run(&[x.to_device(device).unwrap()]).unwrap().remove(0));
        assert!(patterns_of(&got).unwrap() == patterns_of(&want).unwrap(), "{x:?}");
    }
}

#[test]
fn a_graph_replays_reductions_that_take_scratch() {
    if !is_isolated() {
        return;
    }
    let stream = cudarc::driver::CudaContext::new(0).unwrap().new_stream().unwrap();
    let logits = sample(&[1, 50_000], &Device::cpu());
    let [mut x, mut y] = [(); 2].map(|()| logits.to_device(&stream.device()).unwrap());
    let expression = |x: &Tensor<bf16>| nn::softmax(x.lazy(), 1);
    expression(&x).prepare().unwrap();
    stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
    expression(&x).eval_into(&mut y.view_mut().unwrap()).unwrap();
    let graph =
        stream.end_capture(CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH).unwrap().unwrap();
    for _ in 0..2 {
        x.view_mut().unwrap().update(|x| x * 2.0).unwrap();
        graph.launch().unwrap();
        assert_eq!(y.to_vec().unwrap(), expression(&x.to_host().unwrap()).eval().unwrap().to_vec().unwrap());
    }
}

#[test]
#[ignore = "it takes 4 GiB, and minutes on the simulator"]
fn a_reduction_passes_2_to_the_32_elements() {
    let Some(gpu) = device("cuda") else { return };
    let len = (1 << 32) + 4099;
    let one = DynTensor::from_bytes(DType::U8, &[1], [1]).unwrap().typed::<u8>().unwrap().to_device(gpu).unwrap();
    let mut x = one.broadcast([len]).unwrap().lazy().eval().unwrap();
    x.view_mut().unwrap().slice(0, len - 7..len - 5).unwrap().update(|x| x + 1).unwrap();
    let (sum, argmax) = eval_all((x.lazy().cast::<u64>().sum(0), x.lazy().argmax(0))).unwrap();
    assert_eq!((sum.to_vec().unwrap(), argmax.to_vec().unwrap()), (vec![len as u64 + 2], vec![len as i64 - 7]));
}
