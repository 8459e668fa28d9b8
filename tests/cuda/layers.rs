//! The work between a model's matrix products, in the caller's buffers: its launches, its accesses and its graphs.

use crate::common::process::{Child, has_simulator, is_child, is_isolated};
use crate::helpers::capture;
use crate::{stream, upload};
use castiron::cuda::{self, StreamExt};
use castiron::nn::{self, AdamW};
use castiron::quant::{Group, PartsMut, Quantized, QuantizedMut, Scheme};
use castiron::{DType, Device, Element, Expr, F8E4M3, ListMut, Mode, Pass, Tensor, TensorViewMut, bf16};
use cudarc::driver::DevicePtrMut;
use serde_json::Value;

const ROWS: usize = 48;
const WIDTH: usize = 1024;

fn random<T: Element>(device: &Device, seed: u64, shape: &[usize]) -> Tensor<T> {
    let mut rng = fastrand::Rng::with_seed(seed);
    let values = (0..shape.iter().product()).map(|_: usize| rng.f32() * 4.0 + 0.01);
    Tensor::from_vec(values.collect(), shape).unwrap().cast::<T>().unwrap().to_device(device).unwrap()
}

/// A row of its own for each token, in another order.
fn slots(device: &Device, count: usize) -> Tensor<i32> {
    upload(device, &Vec::from_iter((0..count).map(|token| (token * 7 % ROWS) as i32)))
}

/// Each gives its results' bytes. It calls its second argument just before the work that counts, and just after.
type Layer = fn(&Device, &dyn Fn()) -> castiron::Result<Vec<Vec<u8>>>;

fn rope_in_place(device: &Device, mark: &dyn Fn()) -> castiron::Result<Vec<Vec<u8>>> {
    let (mut queries, positions) = (random::<bf16>(device, 1, &[ROWS, 8, 128]), slots(device, ROWS));
    let [cos, sin] = [2, 3].map(|seed| random::<f32>(device, seed, &[ROWS, 1, 64]));
    mark();
    let mut pass = Pass::new();
    let halves = queries.view_mut()?.split_at(2, 64)?;
    pass.update(halves, |halves| nn::rope(halves, cos.take(0, &positions), sin.take(0, &positions)));
    pass.run()?;
    mark();
    Ok(vec![queries.to_bytes()?])
}

fn residual_norm_and_fp8(device: &Device, mark: &dyn Fn()) -> castiron::Result<Vec<Vec<u8>>> {
    let [mut residual, attention] = [1, 2].map(|seed| random::<bf16>(device, seed, &[ROWS, WIDTH]));
    let weight = random::<bf16>(device, 3, &[WIDTH]);
    let mut rows = Quantized::zeros(Scheme::fp8(DType::F8E4M3, Group::Row), [ROWS, WIDTH], device)?;
    mark();
    let mut pass = Pass::new();
    let sum = pass.update(&mut residual, |old| old + &attention);
    pass.quantize(&mut rows, nn::rms_norm(&sum, &weight, 1e-5));
    pass.run()?;
    mark();
    Ok(vec![residual.to_bytes()?, rows.elements().to_bytes()?, rows.scales().to_bytes()?])
}

fn adamw_in_place(device: &Device, mark: &dyn Fn()) -> castiron::Result<Vec<Vec<u8>>> {
    let [mut weight, gradient] = [1, 2].map(|seed| random::<bf16>(device, seed, &[ROWS, WIDTH]));
    let [mut mean, mut variance] = [3, 4].map(|seed| random::<f32>(device, seed, &[ROWS, WIDTH]));
    mark();
    let mut pass = Pass::new();
    pass.update((&mut weight, &mut mean, &mut variance), |state| AdamW::new(0.01, 3).apply(state, &gradient));
    pass.run()?;
    mark();
    Ok(vec![weight.to_bytes()?, mean.to_bytes()?, variance.to_bytes()?])
}

fn embedding(device: &Device, mark: &dyn Fn()) -> castiron::Result<Vec<Vec<u8>>> {
    let ([table, mut hidden], ids) =
        ([1, 2].map(|seed| random::<bf16>(device, seed, &[ROWS, WIDTH])), slots(device, ROWS));
    mark();
    table.take(0, &ids).eval_into(&mut hidden.view_mut()?)?;
    mark();
    Ok(vec![hidden.to_bytes()?])
}

fn paged_fp8_cache(device: &Device, mark: &dyn Fn()) -> castiron::Result<Vec<Vec<u8>>> {
    let (keys, slots) = (random::<bf16>(device, 1, &[ROWS / 2, WIDTH]), slots(device, ROWS / 2));
    let mut cache = random::<F8E4M3>(device, 2, &[ROWS, WIDTH]);
    mark();
    (keys.lazy() * 0.5).cast::<F8E4M3>().put_into(&mut cache, 0, &slots)?;
    mark();
    Ok(vec![cache.to_bytes()?])
}

fn weighted_combine(device: &Device, mark: &dyn Fn()) -> castiron::Result<Vec<Vec<u8>>> {
    let (results, slots) = (random::<bf16>(device, 1, &[ROWS, WIDTH]), slots(device, ROWS).reshape([ROWS / 8, 8])?);
    let weights = random::<f32>(device, 2, &[ROWS / 8, 8, 1]);
    let mut hidden = random::<bf16>(device, 3, &[ROWS / 8, 1, WIDTH]);
    mark();
    (results.take(0, &slots).cast::<f32>() * &weights).sum(1).cast::<bf16>().eval_into(&mut hidden.view_mut()?)?;
    mark();
    Ok(vec![hidden.to_bytes()?])
}

/// Marks the simulator's log with an allocation of a size that nothing else has.
fn mark(device: &Device) {
    device.synchronize().unwrap();
    drop(upload(device, &[0; 77]));
    device.synchronize().unwrap();
}

/// The launches and allocations between a child's two marks.
fn marked(child: Child) -> [Vec<Value>; 2] {
    let is_mark = |event: &Value| event["event"] == "alloc" && event["bytes"] == 4 * 77;
    let parts = Vec::from_iter(child.events.split(is_mark));
    assert_eq!(parts.len(), 3, "{:?}", child.events);
    ["launch", "alloc"].map(|kind| parts[1].iter().filter(|event| event["event"] == kind).cloned().collect())
}

#[test]
fn each_layer_is_one_launch_with_no_scratch() {
    // With the bytes that a lane loads at once, on average. Indices and weights bring that below 16.
    let layers: [(&str, Layer, f64); 6] = [
        ("rope", rope_in_place, 8.0),
        ("norm", residual_norm_and_fp8, 15.9),
        ("adamw", adamw_in_place, 12.0),
        ("embedding", embedding, 9.9),
        ("cache", paged_fp8_cache, 9.9),
        ("combine", weighted_combine, 7.9),
    ];
    let Some(gpu) = crate::common::device("cuda") else { return };
    for (name, layer, least_width) in layers {
        if !is_child() && has_simulator() {
            // Small tensors would be spread thin, in narrower accesses.
            let as_if_large = ("CASTIRON_TUNE", "cuda_spread_below=0,cuda_few_chunks=0");
            let [launches, allocations] = marked(Child::run(&[("LAYER", name), as_if_large]));
            assert_eq!((launches.len(), allocations.len()), (1, 0), "{name}");
            let loads = &launches[0]["loads"];
            let width = loads["bytes"].as_f64().unwrap() / loads["accesses"].as_f64().unwrap();
            assert!(width >= least_width, "{name}: {}", launches[0]);
        } else if std::env::var("LAYER").ok().is_none_or(|wanted| wanted == name) {
            assert!(layer(gpu, &|| mark(gpu)).unwrap() == layer(&Device::cpu(), &|| ()).unwrap(), "{name}");
        }
    }
}

#[test]
fn a_quantiser_writes_to_cudarc_s_buffers_and_to_raw_pointers() {
    let Some(stream) = stream() else { return };
    let (x, scheme) = (random::<bf16>(&stream.device(), 1, &[4, 256]), Scheme::fp8(DType::F8E4M3, Group::Block(128)));
    let want = x.quantize(scheme).unwrap();
    let (mut elements, mut scales) =
        (stream.alloc_zeros::<F8E4M3>(1024).unwrap(), stream.alloc_zeros::<f32>(8).unwrap());
    let pointer = scales.device_ptr_mut(&stream).0;
    // SAFETY: the buffer holds eight `f32`, and is next used after the work is queued, on this stream.
    let raw_scales = unsafe { TensorViewMut::<f32>::from_device_ptr(&stream, pointer, [4, 2]) }.unwrap();
    let parts = PartsMut::new(stream.view_mut(&mut elements, [4, 256]).unwrap(), raw_scales);
    x.quantize_into(&mut QuantizedMut::from_parts(scheme, parts).unwrap()).unwrap();
    assert_eq!(stream.view(&elements, [4, 256]).unwrap().to_bytes(), want.elements().to_bytes());
    assert_eq!(stream.view(&scales, [4, 2]).unwrap().to_bytes(), want.scales().to_bytes());
}

#[test]
fn preparing_a_sum_covers_both_orders_in_place() {
    let Some(stream) = is_isolated().then(stream).flatten() else { return };
    let (a, mut b) = (upload(&stream.device(), &[1; 64]), upload(&stream.device(), &[2; 64]));
    (a.lazy() + &b).prepare().unwrap();
    cuda::forbid_compiling(stream.context(), true).unwrap();
    b.view_mut().unwrap().update(|b| b + &a).unwrap();
    b.view_mut().unwrap().update(|b| a.lazy() + b).unwrap();
    assert_eq!(b.to_vec().unwrap(), [4; 64]);
}

/// The weights, means and variances of 300 tensors, and their gradients.
struct Model {
    state: [Vec<Tensor<bf16>>; 3],
    gradients: Vec<Tensor<bf16>>,
}

impl Model {
    fn new(device: &Device) -> Self {
        let shape = |index: usize| match index % 6 {
            0 => vec![8 + index, 96],
            1 => vec![96],
            2 => vec![3 * index + 1],
            3 if index < 12 => vec![70_001 + index],
            3 => vec![4, 8, 3, 3],
            _ => vec![16 + index % 5, 64],
        };
        let list = |seed: usize| (0..300).map(|index| random(device, (seed + index) as u64, &shape(index))).collect();
        Self { state: [1000, 2000, 3000].map(list), gradients: list(4000) }
    }

    fn optimiser(squares: Expr<'static, f32>, offset: u64) -> AdamW<'static> {
        let (norm, rounding) = (squares.sqrt(), Mode::stochastic(7).offset(offset));
        AdamW {
            gradient_scale: Some(nn::clip_factor(&norm, 1.0)),
            skip: Some(!norm.is_finite()),
            rounding,
            ..AdamW::new(0.01, 3)
        }
    }

    fn step(&mut self) {
        let gradient = Expr::list(&self.gradients).cast::<f32>();
        let adamw = Self::optimiser((&gradient * &gradient).list_sum().unwrap().lazy(), 0);
        let [weights, means, variances] = self.state.each_mut().map(ListMut::new);
        let mut pass = Pass::new();
        pass.update((weights, means, variances), |state| adamw.apply(state, gradient));
        pass.run().unwrap();
    }

    fn step_one_at_a_time(&mut self) {
        let wide = self.gradients.iter().map(|gradient| gradient.lazy().cast::<f32>());
        let sums = Vec::from_iter(wide.map(|x| (&x * &x).sum(..).eval().unwrap().to_vec().unwrap()[0]));
        let (squares, mut offset) = (Tensor::from_vec(sums, [300]).unwrap().lazy().sum(..).eval().unwrap(), 0);
        let [weights, means, variances] = &mut self.state;
        for (((weight, mean), variance), gradient) in weights.iter_mut().zip(means).zip(variances).zip(&self.gradients)
        {
            let (adamw, mut pass) = (Self::optimiser(squares.lazy(), offset), Pass::new());
            pass.update((weight, mean, variance), |state| adamw.apply(state, gradient));
            pass.run().unwrap();
            offset += gradient.len() as u64;
        }
    }

    fn bytes(&self) -> Vec<Vec<u8>> {
        self.state.iter().flatten().map(|tensor| tensor.to_bytes().unwrap()).collect()
    }
}

#[test]
fn an_adamw_step_over_300_tensors_takes_at_most_20_launches() {
    if is_child() {
        let device = stream().unwrap().device();
        let mut model = Model::new(&device);
        mark(&device);
        model.step();
        mark(&device);
    } else if has_simulator() {
        let [launches, _] = marked(Child::run(&[]));
        println!("{} launches", launches.len());
        assert!((2..=20).contains(&launches.len()), "{} launches", launches.len());
        assert_eq!(launches.last().unwrap()["local_accesses"], 0, "the table of jobs should not be copied");
    }
}

#[test]
fn a_graph_of_that_step_has_the_bits_of_one_tensor_at_a_time_and_skips_a_nan() {
    let Some(stream) = is_isolated().then(stream).flatten() else { return };
    let (mut model, mut want) = (Model::new(&stream.device()), Model::new(&Device::cpu()));
    let graph = capture(&stream, || model.step());
    for _ in 0..2 {
        let before = want.bytes();
        graph.launch().unwrap();
        want.step_one_at_a_time();
        assert!(model.bytes() == want.bytes() && want.bytes() != before);
    }
    let mut spoiled = model.gradients[299].view_mut().unwrap().slice(0, ..1).unwrap();
    Expr::scalar(bf16::NAN).eval_into(&mut spoiled).unwrap();
    graph.launch().unwrap();
    assert!(model.bytes() == want.bytes());
}
