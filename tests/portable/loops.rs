//! The edges of the vector, gather and tiled loops, where threads and gaps share words.

use crate::common::process::{Child, is_child};
use crate::support::{agree, devices, random};
use castiron::{DType, Device, DynTensor, Mode, Order, Tensor, eval_all, eval_all_into};

const WIDTHS: [DType; 4] = [DType::U4, DType::U8, DType::U16, DType::U64];

#[test]
fn a_slice_is_written_and_its_neighbours_are_not() {
    let pairs = [(DType::U4, DType::U4), (DType::U16, DType::U8), (DType::I64, DType::I4), (DType::U8, DType::U64)];
    // Equal starts are vectorised, with partial chunks at the ends. Others are gathered.
    let slices = [(0, 0, 9001), (3, 3, 9000), (5, 5, 2), (37, 5, 64), (1, 2, 9003), (0, 7, 1)];
    for device in devices() {
        for ((from, to), (source, target, len)) in pairs.into_iter().flat_map(|pair| slices.map(|slice| (pair, slice)))
        {
            agree(device, &format!("{len} {from} from {source} to {to} at {target}"), |device| {
                let (x, mut y) = (random(from, &[9100], device)?, random(to, &[9011], device)?);
                let cast = x.slice(0, source..source + len)?.lazy().cast_to(to, Mode::new());
                cast.eval_into(&mut y.view_mut()?.slice(0, target..target + len)?)?;
                Ok(y)
            });
        }
    }
}

#[test]
fn rows_keep_their_gaps() {
    for device in devices() {
        for dtype in WIDTHS {
            for (pitch, start, len, step) in [(64, 0, 37, 1), (64, 3, 61, 1), (67, 0, 3, 1), (67, 1, 65, -3)] {
                agree(device, &format!("{len} of {pitch} {dtype}, step {step}"), |device| {
                    let (x, mut y) = (random(dtype, &[150, 128], device)?, random(dtype, &[150, pitch], device)?);
                    let source = x.flip(0)?.slice_step(1, start..start + len, step)?;
                    source.lazy().eval_into(&mut y.view_mut()?.slice_step(1, start..start + len, step)?)?;
                    Ok(y)
                });
            }
        }
    }
}

#[test]
fn transposes_of_every_proportion() {
    let shapes = [[2, 64, 96], [3, 67, 45], [2, 3, 1501], [2, 1501, 3], [2, 33, 31], [2, 20, 100], [99, 2, 3]];
    for device in devices() {
        for (dtype, shape) in WIDTHS.into_iter().flat_map(|dtype| shapes.map(|shape| (dtype, shape))) {
            agree(device, &format!("transposed {dtype} {shape:?}"), |device| {
                random(dtype, &shape, device)?.flip(2)?.transpose(1, 2)?.contiguous(Order::RowMajor)
            });
        }
    }
}

#[test]
fn inputs_beyond_workgroup_memory_are_read_directly() {
    for device in devices() {
        agree(device, "a sum of five transposes", |device| {
            let term = |extra: usize| random(DType::U64, &[70 + extra, 40], device)?.slice(0, extra..)?.transpose(0, 1);
            let sum = (1..5).try_fold(term(0)?.lazy(), |sum, extra| term(extra).map(|term| sum + term.lazy()))?;
            sum.eval_ordered(Order::RowMajor)
        });
    }
}

#[test]
fn in_place_with_a_broadcast() {
    for device in devices() {
        for (dtype, step) in [(DType::U4, 1), (DType::U4, 3), (DType::I16, 1), (DType::I16, -2)] {
            agree(device, &format!("{dtype} in place, step {step}"), |device| {
                let (mut x, column) = (random(dtype, &[90, 64], device)?, random(dtype, &[90, 1], device)?);
                x.view_mut()?.slice_step(1, ..61, step)?.update(|x| x + column.lazy())?;
                Ok(x)
            });
        }
    }
}

#[test]
fn narrow_outputs_in_different_orders() {
    for device in devices() {
        agree(device, "two outputs", |device| {
            let x = random(DType::U16, &[45, 67], device)?;
            let (mut bytes, mut nibbles) =
                (random(DType::U8, &[45, 67], device)?, random(DType::U4, &[67, 45], device)?);
            let casts = [DType::U8, DType::U4].map(|dtype| x.lazy().cast_to(dtype, Mode::new()));
            eval_all_into(<(_, _)>::from(casts), (bytes.view_mut()?, nibbles.view_mut()?.transpose(0, 1)?))?;
            let (bytes, nibbles) = (bytes.to_bytes()?, nibbles.to_bytes()?);
            Ok(Tensor::from_vec([&bytes[..], &nibbles].concat(), [bytes.len() + nibbles.len()])?.into_dyn())
        });
    }
}

#[test]
fn many_scalars() {
    for device in devices() {
        agree(device, "200 scalars of 64 bits", |device| {
            let x = random(DType::U64, &[1000], device)?.typed::<u64>()?;
            let chain = (1..200u64).fold(x.lazy(), |x, n| if n % 2 == 0 { x + (n << 33 | n) } else { x ^ !(n << 20) });
            Ok(chain.eval()?.into_dyn())
        });
    }
}

#[test]
fn a_long_kernel_compiles_from_a_small_stack() {
    for device in devices() {
        let chain = |device: &Device| {
            let x = random(DType::U32, &[9], device)?.lazy();
            (0..500).fold(x.clone(), |chain, _| !chain * &x).eval()
        };
        let thread = std::thread::Builder::new().stack_size(512 << 10);
        thread.spawn(move || agree(device, "1,000 nodes", chain)).unwrap().join().unwrap();
    }
}

#[test]
fn a_reused_buffer_has_a_clear_last_nibble() -> castiron::Result<()> {
    for device in devices() {
        let ones = DynTensor::from_bytes(DType::U4, &[0xff; 3], [6])?.to_device(device)?;
        drop(eval_all((ones.lazy(), ones.lazy()))?);
        let five = ones.slice(0, ..5)?.lazy().eval()?;
        assert_eq!(five.as_strided([6], [1], 0)?.to_bytes()?, [0xff, 0xff, 0x0f]);
    }
    Ok(())
}

#[test]
fn threads_share_a_device() {
    for device in devices() {
        std::thread::scope(|scope| {
            for thread in 0..4u32 {
                scope.spawn(move || {
                    for round in 0..20 {
                        let x = Tensor::from_vec(vec![thread; 999], [999]).and_then(|x| x.to_device(device)).unwrap();
                        let sum = (x.lazy() + round).eval().and_then(|sum| sum.to_vec());
                        assert_eq!(sum.unwrap(), [thread + round; 999]);
                    }
                });
            }
        });
    }
}

#[test]
fn all_of_this_works_in_small_pieces() {
    if !is_child() && !devices().is_empty() {
        let tuning = "portable_window_bytes=4096,portable_groups=3,portable_staging_bytes=4104";
        Child::run_tests(&["loops::"], &[("CASTIRON_TUNE", tuning)]);
    }
}
