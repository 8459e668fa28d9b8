//! A program that is bound once and run many times.
//!
//! A run's *key* holds all that its work depends on besides addresses and scalars: the length of each axis that has a
//! range, and each operand's alignment. The work for a key is a *case*. A run checks its operands, finds its case, and
//! replays that.

mod case;
mod cases;
mod operand;
mod pass;
mod sizes;
#[cfg(feature = "cuda")]
mod usual;
mod workspace;

pub use operand::{Destination, Source};
#[cfg(feature = "cuda")]
pub(crate) use {
    operand::{Lend, LendMut, Lent, Loan},
    usual::{Found, Usual},
};

use crate::backend::Memory;
#[cfg(feature = "cuda")]
use crate::backend::cuda::Cuda;
use crate::error::{Error, Result};
use crate::layout::TensorSpec;
use crate::program::{Program, ScalarRule};
use crate::scalar::Number;
use crate::tensor::Device;
use case::Signature;
use cases::Cases;
use operand::Expected;
use pass::Reading;
use sizes::Ranges;
use smallvec::SmallVec;
use std::{fmt, sync::Arc};
use workspace::Workspace;

/// A [`Program`] bound to a device and to its operands' types, strides and ranges of shapes, with a workspace of its own.
///
/// On CUDA a run allocates nothing and plans nothing. It checks its operands and makes the driver's launch calls.
///
/// ```
/// # use castiron::{DType, Device, Expr, Program, Tensor, TensorSpec};
/// let x = Expr::<f32>::input(0);
/// let program = Program::new([(&x * (&x * &x).mean(1).rsqrt() * 1.0).into_dyn()])?;
/// let (device, rows) = (Device::auto(), [TensorSpec::new(DType::F32, [1..=64, 2..=2])?]);
/// let mut launch = program.bind(&device, &rows, &rows)?;
///
/// let x = Tensor::from_vec(vec![3.0f32, -3.0], [1, 2])?.to_device(&device)?;
/// let mut y = Tensor::from_vec(vec![0.0f32; 2], [1, 2])?.to_device(&device)?;
/// launch.set_scalar(0, 0.5)?;
/// launch.run(&[&x], &mut [&mut y])?;
/// assert_eq!(y.to_vec()?, [0.5, -0.5]);
/// # Ok::<(), castiron::Error>(())
/// ```
pub struct Launch {
    device: Device,
    bound: Bound,
}

/// A launch, on any stream of its device.
struct Bound {
    signature: Signature,
    scalars: Box<[u64]>,
    rules: Box<[ScalarRule]>,
    /// The last run's.
    key: Box<[usize]>,
    cases: Cases,
    #[cfg(feature = "cuda")]
    short_way: Option<usual::ShortWay>,
    workspace: Workspace,
}

impl Program {
    /// Plans and compiles this for operands so described, and allocates the workspace that the largest need.
    ///
    /// On CUDA it plans for each length in the ranges, up to the 16,384 shortest, taking axes with the same range to have
    /// the same length and buffers to start on a multiple of 128 bytes. Any other case is planned by its first run.
    pub fn bind(&self, device: &Device, inputs: &[TensorSpec], outputs: &[TensorSpec]) -> Result<Launch> {
        self.bind_with(device, inputs, outputs, vec![Reading::AsItIs; inputs.len() + outputs.len()])
    }

    fn bind_with(
        &self,
        device: &Device,
        inputs: &[TensorSpec],
        outputs: &[TensorSpec],
        readings: Vec<Reading>,
    ) -> Result<Launch> {
        self.check_trusted()?;
        self.check_outputs(outputs.iter().map(TensorSpec::dtype))?;
        let (mut operands, mut key_len) = (Vec::new(), 0);
        for (role, specs) in [("input", inputs), ("output", outputs)] {
            for (index, spec) in specs.iter().enumerate() {
                operands.push(Expected::new(format!("{role} {index}"), spec, &mut key_len));
            }
        }
        let signature = Signature {
            program: self.clone(),
            operands: operands.into(),
            readings: readings.into(),
            inputs: inputs.len(),
        };

        let (ranges, mut key) = (Ranges::of(&signature), vec![0; key_len].into_boxed_slice());
        let (mut cases, mut scratch) = (Cases::default(), Vec::new());
        let shortest = device.is_cuda().then(|| ranges.shortest()).into_iter().flatten();
        for lens in ranges.halvings().chain(shortest) {
            ranges.describe_in(&mut key, &signature, &lens);
            if cases.get_mut(&key).is_some() {
                continue;
            }
            match signature.cut(device, &key) {
                Ok(schedule) => cases.insert(&key, signature.case(device, &key, schedule, &mut scratch)?),
                Err(at_the_largest) if cases.is_empty() => return Err(at_the_largest),
                // These lengths do not go together, as a run at them will be told.
                Err(_) => {}
            }
        }
        let mut bound = Bound {
            #[cfg(feature = "cuda")]
            short_way: usual::ShortWay::of(&signature.operands, signature.inputs).filter(|_| device.is_cuda()),
            signature,
            scalars: self.lowered.scalars[..].into(),
            rules: self.scalar_rules().into(),
            key,
            cases,
            workspace: Workspace::default(),
        };
        bound.reserve(device, &scratch)?;
        Ok(Launch { device: device.clone(), bound })
    }
}

impl Launch {
    /// Queues the program on the device that it was bound to. A refused run has written nothing.
    #[inline]
    pub fn run(&mut self, inputs: &[&dyn Source], outputs: &mut [&mut dyn Destination]) -> Result<()> {
        self.bound.run(&self.device, &self.device, inputs, outputs)
    }

    /// [`run`](Self::run) on an equal device: another stream of the same context.
    pub fn run_on(
        &mut self,
        device: &Device,
        inputs: &[&dyn Source],
        outputs: &mut [&mut dyn Destination],
    ) -> Result<()> {
        if !Arc::ptr_eq(&device.backend, &self.device.backend) {
            device.check_same(&self.device)?;
        }
        self.bound.run(&self.device, device, inputs, outputs)
    }

    /// Changes one of [`Program::scalars`] for the runs that follow, to what the expression would hold of this number.
    #[inline]
    pub fn set_scalar(&mut self, index: usize, value: impl Into<Number>) -> Result<()> {
        let Bound { rules, scalars, .. } = &mut self.bound;
        match rules.get(index).zip(scalars.get_mut(index)) {
            Some((rule, scalar)) => rule.bits(value.into()).map(|bits| *scalar = bits),
            None => Err(no_such_scalar(index, rules.len())),
        }
    }

    /// The scratch memory that it keeps on its device.
    pub fn workspace_bytes(&self) -> usize {
        self.bound.workspace.bytes()
    }

    /// The device that it was bound to.
    pub fn device(&self) -> &Device {
        &self.device
    }
}

#[cold]
fn no_such_scalar(index: usize, count: usize) -> Error {
    Error::Program { node: format!("scalar {index}"), reason: format!("the program has {count}, numbered from 0") }
}

impl Bound {
    /// `home` is the device that it was bound to, and `device` an equal one.
    fn run(
        &mut self,
        home: &Device,
        device: &Device,
        inputs: &[&dyn Source],
        outputs: &mut [&mut dyn Destination],
    ) -> Result<()> {
        #[cfg(feature = "cuda")]
        if let Some((way, cuda)) = self.short_way.as_mut().zip(device.backend_as::<Cuda>())
            && way.admit(&cuda.stream, inputs, outputs, &mut self.key).is_some()
            && let Some(case) = self.cases.get_mut(&self.key)
            && let Some(recording) = case.recording()
            && (case.scratch == 0 || Arc::ptr_eq(&home.backend, &device.backend))
        {
            let current = cuda.enter()?;
            if case.scratch > 0 {
                self.workspace.share_with_capture(cuda, &current);
            }
            // SAFETY: as in `run_any`, and each buffer is ready on this stream, and so is in its context.
            unsafe { recording.replay_ready(&cuda.stream, way.starts(), &self.scalars)? };
            return Ok(());
        }
        self.run_any(home, device, inputs, outputs)
    }

    #[inline(never)]
    fn run_any(
        &mut self,
        home: &Device,
        device: &Device,
        inputs: &[&dyn Source],
        outputs: &mut [&mut dyn Destination],
    ) -> Result<()> {
        let (sources, destinations) = self.signature.operands.split_at(self.signature.inputs);
        if (inputs.len(), outputs.len()) != (sources.len(), destinations.len()) {
            return Err(miscount([inputs.len(), outputs.len()], [sources.len(), destinations.len()]));
        }
        let mut buffers = SmallVec::<[Memory<'_>; 48]>::new();
        for (expected, input) in sources.iter().zip(inputs) {
            buffers.push(expected.admit(input.lend(device)?, &mut self.key)?);
        }
        for (expected, output) in destinations.iter().zip(outputs) {
            buffers.push(expected.admit(output.lend_mut(device)?, &mut self.key)?);
        }
        let case = match self.cases.get_mut(&self.key) {
            Some(case) => case,
            None => {
                self.plan_late(home)?;
                self.cases.get_mut(&self.key).expect("it was just planned")
            }
        };
        #[cfg(feature = "cuda")]
        let _current = match device.backend_as::<Cuda>() {
            Some(cuda) => Some(cuda.enter().inspect(|current| {
                if case.scratch > 0 {
                    self.workspace.share_with_capture(cuda, current);
                }
            })?),
            None => None,
        };
        buffers.extend(self.workspace.memory().take(case.scratch));
        // SAFETY: the case is this key's, and any context is current. Destinations are lent exclusively, and the workspace
        // with the launch itself.
        unsafe { case.run(device, &buffers, &self.scalars) }
    }

    /// Adds the case for the last key.
    #[cold]
    fn plan_late(&mut self, device: &Device) -> Result<()> {
        let (signature, mut scratch) = (&self.signature, Vec::new());
        let case = signature.case(device, &self.key, signature.cut(device, &self.key)?, &mut scratch)?;
        self.reserve(device, &scratch)?;
        self.cases.insert_late(&self.key, case);
        Ok(())
    }

    /// Makes each scratch buffer hold at least so many bytes.
    fn reserve(&mut self, device: &Device, scratch: &[usize]) -> Result<()> {
        // One buffer may be replaced before another fails.
        let outcome = self.workspace.reserve(device, scratch);
        #[cfg(feature = "cuda")]
        self.short_way.iter_mut().for_each(|way| way.set_scratch(self.workspace.memory()));
        outcome
    }
}

#[cold]
fn miscount(given: [usize; 2], bound: [usize; 2]) -> Error {
    let [found, bound] = [given, bound].map(|[inputs, outputs]| format!("{inputs} inputs and {outputs} outputs"));
    Error::NotAsBound { operand: "the run".into(), found, bound }
}

impl fmt::Debug for Launch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (inputs, outputs) = self.bound.signature.operands.split_at(self.bound.signature.inputs);
        let specs = |operands| crate::error::List(<[Expected]>::iter(operands).map(|operand| &operand.spec));
        write!(f, "Launch(({}) -> ({}) on {})", specs(inputs), specs(outputs), self.device)
    }
}
