//! What the loops ask of memory, as counted in the log that `CUDASIM_LOG` names.

use crate::common::skip;
use crate::operands::{View, operand_dtypes, run};
use crate::{cast_program, has_nvrtc, own_gpu};
use castiron::{DType, DType::*, Device, DynTensor, Expr, Mode, Program, Tensor};
use serde::Deserialize;
use std::io::{Read, Seek, SeekFrom};

#[derive(Clone, Copy, Debug, Deserialize)]
pub struct Traffic {
    accesses: u64,
    bytes: u64,
    pub sectors: u64,
}

#[derive(Debug, Deserialize)]
pub struct Launch {
    pub grid: [u64; 3],
    pub block: [u64; 3],
    pub loads: Traffic,
    pub stores: Traffic,
    pub shared_requests: u64,
    pub bank_conflicts: u64,
    pub warp_instructions: u64,
    local_accesses: u64,
    atomics: u64,
    fusable_float_ops: u64,
}

pub struct Meter {
    gpu: &'static Device,
    log: std::path::PathBuf,
}

/// One launch, with the bytes that it had to read and write.
#[derive(Debug)]
pub struct Reading {
    pub launch: Launch,
    needed: u64,
    what: String,
}

pub fn with_meter(test: impl FnOnce(&Meter)) {
    let Some(log) = std::env::var_os("CUDASIM_LOG") else { return skip("CUDASIM_LOG names no log of memory traffic") };
    if let Some((gpu, _turn)) = own_gpu().filter(|_| has_nvrtc()) {
        test(&Meter { gpu, log: log.into() });
    }
}

impl Meter {
    /// The log's lines for some work, without the waits.
    fn events(&self, work: impl FnOnce()) -> Vec<serde_json::Value> {
        self.gpu.synchronize().unwrap();
        let mut file = std::fs::File::open(&self.log).unwrap();
        file.seek(SeekFrom::End(0)).unwrap();
        work();
        self.gpu.synchronize().unwrap();
        let mut text = String::new();
        file.read_to_string(&mut text).unwrap();
        let events = text.lines().map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap());
        events.filter(|event| event["event"] != "sync").collect()
    }

    /// Of values that are ordinary in every type, and take no slow path.
    fn filled(&self, dtype: DType, len: usize) -> DynTensor {
        DynTensor::from_bytes(dtype, &vec![0x3f; dtype.bytes_for(len).unwrap()], [len])
            .unwrap()
            .to_device(self.gpu)
            .unwrap()
    }

    /// Also checks what holds for every loop: one launch, and no local memory, atomics or contraction.
    pub fn read(&self, program: &Program, views: &[View]) -> Reading {
        let dtypes = operand_dtypes(program);
        let mut inputs: Vec<_> =
            dtypes.iter().zip(views).map(|(&dtype, view)| self.filled(dtype, view.capacity())).collect();
        let mut outputs = inputs.split_off(program.input_dtypes().len());
        let mut events = self.events(|| run(program, views, &inputs, &mut outputs).unwrap());
        events.retain(|event| event["event"] != "module");
        let what = format!("{dtypes:?} {:?}, strides {:?} + {}", views[0].shape, views[0].strides, views[0].offset);
        assert_eq!(events.len(), 1, "{what}: {events:?}");
        let launch = Launch::deserialize(&events[0]).unwrap();
        assert_eq!([launch.local_accesses, launch.atomics, launch.fusable_float_ops], [0; 3], "{what}");
        let needed = dtypes.iter().zip(views).map(|(dtype, view)| dtype.bytes_for(view.len()).unwrap() as u64).sum();
        Reading { launch, needed, what }
    }

    fn read_cast(&self, (from, to): (DType, DType), views: [View; 2]) -> Reading {
        self.read(&cast_program(from, to, Mode::new()), &views)
    }
}

impl Reading {
    fn check_sectors(&self, most: f64) -> &Self {
        let Launch { loads, stores, bank_conflicts, shared_requests, .. } = self.launch;
        let ratio = 32.0 * (loads.sectors + stores.sectors) as f64 / self.needed as f64;
        println!("{}: {ratio:.3} × the sectors, {bank_conflicts} conflicts in {shared_requests} requests", self.what);
        assert!(ratio <= most, "{ratio} times the sectors: {self:?}");
        self
    }

    /// On the wider side. Only accesses at the ends may be narrower.
    fn check_width(&self, least: f64) -> &Self {
        let width = |traffic: Traffic| traffic.bytes as f64 / traffic.accesses as f64;
        assert!(width(self.launch.loads).max(width(self.launch.stores)) >= least, "{self:?}");
        self
    }

    fn check_conflicts(&self, most_per_request: f64) {
        let Launch { shared_requests, bank_conflicts, .. } = self.launch;
        assert!(shared_requests > 0 && bank_conflicts as f64 <= most_per_request * shared_requests as f64, "{self:?}");
    }
}

/// Each width without a cast, then casts that narrow and widen.
const PAIRS: [(DType, DType); 7] = [(U8, U8), (F16, F16), (F32, F32), (F64, F64), (F32, BF16), (U8, F32), (F64, I8)];

fn check_flat(meter: &Meter, pair: (DType, DType)) {
    let starting_at = |starts: [usize; 2]| starts.map(|start| View::row_major(&[1 << 20]).starting_at(start));
    meter.read_cast(pair, starting_at([0, 0])).check_sectors(1.02).check_width(16.0);
    meter.read_cast(pair, starting_at([1, 1])).check_sectors(1.02).check_width(15.9);
}

#[test]
fn flat_loops_move_whole_sectors_in_wide_accesses() {
    with_meter(|meter| {
        for pair in [(F32, BF16), (F8E4M3, F32), (F64, I4), (U4, F4E2M1), (F6E2M3, I64)] {
            check_flat(meter, pair);
            let whole = View::row_major(&[1 << 18]);
            meter.read_cast(pair, [whole.clone().starting_at(1), whole]).check_sectors(1.15).check_width(15.9);
        }
    });
}

/// A warp stores 512 bytes here, which is more than an allocation's alignment.
#[test]
fn an_output_on_any_cache_line_leaves_a_narrow_input_on_its_sectors() {
    with_meter(|meter| {
        for line in 0..4 {
            let whole = View::row_major(&[1 << 16]);
            meter.read_cast((I4, I64), [whole.clone(), whole.starting_at(16 * line)]).check_sectors(1.0);
        }
    });
}

#[test]
#[ignore = "compiles 529 kernels"]
fn every_pair_moves_whole_sectors_in_wide_accesses() {
    with_meter(|meter| {
        DType::ALL.iter().for_each(|&from| DType::ALL.iter().for_each(|&to| check_flat(meter, (from, to))))
    });
}

#[test]
fn transposes_move_whole_sectors_without_bank_conflicts() {
    with_meter(|meter| {
        // A square, then NHWC to NCHW and back with 3 channels and with 64.
        for shape in [[1, 512, 512], [2, 3, 64 * 64], [2, 64 * 64, 3], [2, 64, 32 * 32], [2, 32 * 32, 64]] {
            for pair in PAIRS {
                let views = [View::dense(&shape, &[0, 2, 1]), View::row_major(&shape)];
                meter.read_cast(pair, views).check_sectors(1.0).check_width(16.0).check_conflicts(0.0);
            }
        }
    });
}

#[test]
fn row_slices_move_whole_sectors() {
    with_meter(|meter| {
        for pair in &PAIRS[..4] {
            let slice = |first, len| {
                [View::padded(&[256, len], &[0, 1], 1024 - len).starting_at(first), View::row_major(&[256, len])]
            };
            meter.read_cast(*pair, slice(128, 512)).check_sectors(1.0).check_width(16.0);
            meter.read_cast(*pair, slice(3, 512)).check_sectors(1.1).check_width(16.0);
            meter.read_cast(*pair, slice(1, 1021)).check_sectors(1.15).check_width(15.0);
        }
    });
}

#[test]
fn a_broadcast_row_or_column_stays_vectorised() {
    with_meter(|meter| {
        let sum = Expr::<f32>::input(0) * Expr::input(1) + Expr::input(2);
        let (program, whole) = (Program::new([sum.into_dyn()]).unwrap(), View::row_major(&[256, 512]));
        for (strides, bytes_per_load) in [([0, 1], 16), ([1, 0], (16 + 16 + 4) / 3)] {
            let bias = View { strides: strides.into(), ..whole.clone() };
            let reading = meter.read(&program, &[whole.clone(), whole.clone(), bias, whole.clone()]);
            let Launch { loads, stores, .. } = reading.check_sectors(1.0).launch;
            assert_eq!([loads.bytes, stores.bytes], [bytes_per_load * loads.accesses, 16 * stores.accesses]);
        }
    });
}

#[test]
fn a_fused_chain_is_one_pass_and_new_values_compile_nothing() {
    with_meter(|meter| {
        let events_of = |len: usize, scale: f32| {
            let x = Tensor::from_vec(vec![1f32; len], [len]).unwrap().to_device(meter.gpu).unwrap();
            let mut result = None;
            meter.events(|| {
                result = Some((x.lazy() * scale).clip(-scale, 240.0).cast::<castiron::F8E4M3>().eval().unwrap())
            })
        };
        events_of(5, 0.5);
        let events = events_of(1 << 16, 3.0);
        assert_eq!(Vec::from_iter(events.iter().map(|event| &event["event"])), ["alloc", "launch"]);
        let Launch { loads, stores, fusable_float_ops, .. } = Launch::deserialize(&events[1]).unwrap();
        assert_eq!([loads.bytes, stores.bytes, fusable_float_ops], [4 << 16, 1 << 16, 0]);
    });
}
