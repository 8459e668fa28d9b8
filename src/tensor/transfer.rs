//! Passes whose result is on another device than their inputs.
//!
//! The kernel runs on whichever side leaves fewer bytes to cross. On the host it doubles as the copy into or out of
//! the staging memory, so the data is touched once.

use super::host::borrow_host;
use super::{Device, Elementwise, Raw};
use crate::error::Result;
use crate::layout::{Layout, Order};
use crate::program::Kernel;
use std::ops::Range;

impl Elementwise<'_> {
    /// Runs a pass with one output into a new tensor on `device`.
    pub fn run_on(&self, device: &Device, layout: Layout) -> Result<Raw<'static>> {
        let output = Raw::allocate(device, self.kernel.node(self.kernel.outputs[0]).dtype, layout)?;
        // SAFETY: the output is new.
        unsafe { self.deliver(&output)? };
        Ok(output)
    }

    /// # Safety
    /// As for `launch`. Unless it is on the host, `output` must be packed and fill its buffer densely.
    pub unsafe fn deliver(&self, output: &Raw<'_>) -> Result<()> {
        let source = self.device().unwrap_or(&output.device);
        // SAFETY: the caller's promise covers each of these.
        unsafe {
            if *source == output.device {
                return self.launch(&[output]);
            }
            if output.layout.is_empty() {
                return Ok(());
            }
            if let Some(input) = self.smaller_input(output) {
                log::debug!("{}: sending the input from {source}, to run on {}", self.kernel, output.device);
                return self.run_after_crossing(&input, output);
            }
            let (copy, is_ready) = (Kernel::copy(output.dtype), self.is_plain_copy_for(output));
            if source.is_cpu() {
                return if is_ready && copy_directly(&self.inputs[0], output)? { Ok(()) } else { self.upload(output) };
            }
            let result = if is_ready { self.inputs[0].clone() } else { self.run(&output.layout)?.remove(0) };
            if output.device.is_cpu() {
                Elementwise::copy(&copy, result.clone()).download(&result, output)
            } else if copy_directly(&result, output)? {
                Ok(())
            } else {
                log::debug!("no direct copy from {source} to {}: going through the host", output.device);
                let staged = Elementwise::copy(&copy, result).run_on(&Device::cpu(), output.layout.clone())?;
                Elementwise::copy(&copy, staged).upload(output)
            }
        }
    }

    /// The sole input without its repeats, if that is smaller than the output and the kernel gives the same bits anywhere.
    fn smaller_input(&self, output: &Raw<'_>) -> Option<Raw<'_>> {
        let [input] = &self.inputs[..] else { return None };
        let distinct = input.with_layout(input.layout.without_repeats());
        let size = |raw: &Raw<'_>| raw.layout.len() as u128 * u128::from(raw.dtype.packed_bits());
        (self.kernel.only_casts_and_clips() && size(&distinct) < size(output)).then_some(distinct)
    }

    /// Whether the input's bytes already are the output's.
    fn is_plain_copy_for(&self, output: &Raw<'_>) -> bool {
        matches!(&self.inputs[..], [input] if self.kernel.nodes.len() == 1 && input.layout.steps_like(&output.layout))
    }

    /// # Safety
    /// As for `deliver`.
    unsafe fn run_after_crossing(&self, input: &Raw<'_>, output: &Raw<'_>) -> Result<()> {
        let copy = Kernel::copy(input.dtype);
        let gather = Elementwise::copy(&copy, input.clone());
        let dense = gather.result_layout(Order::Keep)?;
        if output.device.is_cpu() {
            let input = if input.layout.is_dense() { input.clone() } else { gather.run(&dense)?.remove(0) };
            // SAFETY: passed on to the caller.
            return unsafe { self.download(&input, output) };
        }
        let sent = gather.run_on(&output.device, dense)?;
        let inputs = vec![sent.with_layout(sent.layout.broadcast(&self.shape)?)];
        // SAFETY: passed on to the caller.
        unsafe { Elementwise { inputs, ..self.clone() }.launch(&[output]) }
    }

    /// Runs on the host, piece by piece, into the staging memory of the output's device.
    ///
    /// # Safety
    /// As for `deliver`.
    unsafe fn upload(&self, output: &Raw<'_>) -> Result<()> {
        let mut fill = |at: usize, piece: &mut [u8]| {
            // A spare last nibble must be zero.
            piece.last_mut().into_iter().for_each(|byte| *byte = 0);
            for (window, staged) in windows_in_piece(output, at..at + piece.len(), piece.as_mut_ptr())? {
                // SAFETY: the piece is borrowed mutably.
                unsafe { self.window(&window)?.launch(&[&staged])? };
            }
            Ok(())
        };
        // SAFETY: the memory is that device's, and the caller vouches that nothing else uses it.
        unsafe { output.device.backend.upload(output.memory(), &mut fill) }
    }

    /// Runs on the host, piece by piece, as the dense `source` arrives to stand in for the sole input.
    ///
    /// # Safety
    /// As for `launch`.
    unsafe fn download(&self, source: &Raw<'_>, output: &Raw<'_>) -> Result<()> {
        let span = source.layout.span();
        let bytes = source.byte_of(span.start)..source.byte_of(span.end + usize::from(source.bits == 4));
        let start = bytes.start;
        let mut drain = |at: usize, piece: &[u8]| {
            for (mut window, staged) in
                windows_in_piece(source, start + at..start + at + piece.len(), piece.as_ptr().cast_mut())?
            {
                for (axis, _) in source.layout.shape().iter().enumerate().filter(|&(_, &len)| len == 1) {
                    window[axis] = 0..self.shape[axis];
                }
                let mut pass = self.window(&window)?;
                pass.inputs = vec![staged.with_layout(staged.layout.broadcast(&pass.shape)?)];
                // SAFETY: the piece is only read, and the caller vouches for the output.
                unsafe { pass.launch(&[&output.with_layout(output.layout.window(&window)?)])? };
            }
            Ok(())
        };
        // SAFETY: the memory is that device's, and holds its layout's span.
        unsafe { source.device.backend.download(source.memory(), bytes, &mut drain) }
    }
}

/// `from` must have the output's type and dense layout.
///
/// # Safety
/// As for `Elementwise::deliver`.
unsafe fn copy_directly(from: &Raw<'_>, output: &Raw<'_>) -> Result<bool> {
    let packed = match from.fills_its_bytes() {
        true => from.clone(),
        false if from.device.is_cpu() => return Ok(false),
        false => Elementwise::copy(&Kernel::copy(from.dtype), from.clone()).run(&output.layout)?.remove(0),
    };
    let start = packed.byte_of(packed.layout.offset());
    // SAFETY: from there on it holds as many bytes as the output, for which the caller vouches.
    unsafe { output.device.backend.copy_directly(packed.memory(), start, output.memory()) }
}

type Window = Vec<Range<usize>>;

/// The elements of a dense tensor that lie in a range of its buffer's bytes, as host tensors over a copy of that range.
fn windows_in_piece<'a>(dense: &Raw<'_>, bytes: Range<usize>, copy: *mut u8) -> Result<Vec<(Window, Raw<'a>)>> {
    let address = |byte: usize| if dense.bits == 4 { byte * 2 } else { byte / (dense.bits as usize / 8) };
    let (span, first) = (dense.layout.span(), address(bytes.start));
    let stage = |window: Window| {
        let layout = dense.layout.window(&window)?.rebased(first);
        Ok((window, Raw::new(borrow_host(copy, bytes.len()), Device::cpu(), dense.dtype, dense.bits, layout)))
    };
    dense.layout.windows_over(first.max(span.start)..address(bytes.end).min(span.end)).into_iter().map(stage).collect()
}
