//! A user's own wgpu device and buffers, wgpu's limits, and its failures.

use crate::common;
use crate::common::process::{Child, is_child};
use crate::support::{agree, random, why_unavailable};
use castiron::wgpu::wgpu::{self, BufferUsages, util::DeviceExt};
use castiron::wgpu::{buffer, handles, tensor};
use castiron::{DType, Device, Error, Mode, Order, Result, Tensor, f16};

/// A new device with the default limits and no optional features, if wgpu is under test.
fn own_device() -> Option<Device> {
    common::device("wgpu")?;
    let instance = wgpu::Instance::new(wgpu::InstanceDescriptor::new_without_display_handle_from_env());
    let adapter = pollster::block_on(instance.request_adapter(&Default::default())).unwrap();
    let (device, queue) = pollster::block_on(adapter.request_device(&Default::default())).unwrap();
    Some(castiron::wgpu::device(&device, &queue).unwrap())
}

fn filled(device: &Device, contents: &[u8], usage: BufferUsages) -> wgpu::Buffer {
    handles(device).unwrap().0.create_buffer_init(&wgpu::util::BufferInitDescriptor { label: None, contents, usage })
}

#[test]
fn a_users_buffer_is_shared_and_written_to_its_last_word() -> Result<()> {
    let Some(device) = own_device() else { return Ok(()) };
    let bytes: Vec<u8> = (0..20).collect();
    let own = filled(&device, &bytes, BufferUsages::STORAGE | BufferUsages::COPY_SRC);
    let mut x = tensor::<u8>(&device, own.clone(), [19])?;
    assert_eq!(buffer(&x.cast::<u8>()?)?, &own);
    x.view_mut()?.update(|x| x.clip(1, 17))?;
    let want: Vec<u8> = (0..19).map(|n: u8| n.clamp(1, 17)).chain([19]).collect();
    assert_eq!(tensor::<u8>(&device, own, [20])?.to_vec()?, want);
    Ok(())
}

#[test]
fn a_buffer_that_was_handed_out_is_never_reused() -> Result<()> {
    let Some(device) = own_device() else { return Ok(()) };
    let upload = |value: u32| Tensor::from_vec(vec![value], [1])?.to_device(&device);
    let kept = buffer(&upload(1)?)?.clone();
    let _other = upload(2)?;
    assert_eq!(tensor::<u32>(&device, kept, [1])?.to_vec()?, [1]);
    Ok(())
}

#[test]
fn a_tensor_can_be_larger_than_a_binding() -> Result<()> {
    let Some(device) = own_device() else { return Ok(()) };
    let len = 33_554_433;
    let x = Tensor::from_vec((0..len).map(|n| (n % 2039) as f32).collect(), [len])?.to_device(&device)?;
    let halves = x.cast::<f16>()?.to_vec()?;
    assert!(halves.iter().enumerate().all(|(n, half)| half.to_f32() == (n % 2039) as f32));
    let ends = x.slice_step(0, .., len as isize - 1)?.cast::<f16>()?;
    assert_eq!(ends.to_vec()?, [halves[0], halves[len - 1]]);
    Ok(())
}

#[test]
fn a_pass_can_need_more_than_65535_workgroups() {
    let Some(device) = own_device() else { return };
    agree(&device, "a reversal", |device| {
        random(DType::U32, &[65_536 * 256 + 1], device)?.flip(0)?.contiguous(Order::RowMajor)
    });
}

#[test]
fn too_many_tensors_or_bytes_are_refused() -> Result<()> {
    let Some(device) = own_device() else { return Ok(()) };
    let sum = |count: usize| {
        let term = || Tensor::from_vec(vec![1u32], [1]).and_then(|x| x.to_device(&device)).unwrap().lazy();
        (1..count).fold(term(), |sum, _| sum + term()).eval()
    };
    assert_eq!(sum(7)?.to_vec()?, [7]);
    assert!(matches!(sum(8), Err(Error::Unsupported { what, .. }) if what.contains("at most 8")));
    let huge = sum(1)?.broadcast([1 << 30])?.contiguous(Order::RowMajor);
    assert!(matches!(huge, Err(Error::OutOfMemory { bytes: 0x1_0000_0000, .. })), "{huge:?}");
    Ok(())
}

#[test]
fn bad_buffers_give_errors() -> Result<()> {
    let (Some(device), Some(other)) = (own_device(), own_device()) else { return Ok(()) };
    let storage = || filled(&device, &[0; 16], BufferUsages::STORAGE);
    assert!(matches!(tensor::<f32>(&device, storage(), [5]), Err(Error::View { .. })));
    assert!(matches!(tensor::<f32>(&Device::cpu(), storage(), [4]), Err(Error::DeviceMismatch { .. })));
    let vertices = filled(&device, &[0; 16], BufferUsages::VERTEX);
    assert!(matches!(tensor::<f32>(&device, vertices, [4]), Err(Error::Storage { .. })));

    // wgpu's validation finds these.
    let x = tensor::<f32>(&device, storage(), [4])?;
    assert!(matches!(x.to_vec(), Err(Error::Driver { message, .. }) if message.contains("COPY_SRC")));
    assert!(matches!(tensor::<f32>(&other, storage(), [4])?.cast::<f16>(), Err(Error::Driver { .. })));
    assert_eq!(x.cast::<f16>()?.to_vec()?, [f16::ZERO; 4]);
    buffer(&x)?.destroy();
    assert!(matches!(x.cast::<f16>(), Err(Error::Driver { message, .. }) if message.contains("destroyed")));
    Ok(())
}

#[test]
fn a_lost_device_gives_errors() -> Result<()> {
    let Some(device) = own_device() else { return Ok(()) };
    let x = random(DType::F32, &[100], &device)?;
    x.cast_to(DType::F16, Mode::new())?;
    handles(&device)?.0.destroy();
    let results = [
        x.cast_to(DType::F16, Mode::new()).map(drop),
        x.cast_to(DType::I8, Mode::new()).map(drop),
        x.to_bytes().map(drop),
        random(DType::F32, &[100], &device).map(drop),
        device.synchronize(),
    ];
    for result in results {
        assert!(matches!(&result, Err(Error::Driver { message, .. }) if message.contains("lost")), "{result:?}");
    }
    Ok(())
}

#[test]
fn a_missing_adapter_gives_an_error() {
    if is_child() {
        return assert!(why_unavailable("wgpu").contains("no adapter"));
    }
    why_unavailable("wgpu:999");
    // The crate leaves this back end of wgpu out.
    Child::run(&[("WGPU_BACKEND", "webgpu")]);
}
