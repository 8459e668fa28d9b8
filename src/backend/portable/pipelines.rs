//! Compiles each shader once.

use super::source::{Shader, Value};
use super::variant::{Variant, operand_bits};
use super::{Driver, policy::Policy};
use crate::backend::unpoisoned;
use crate::error::{Error, Result};
use crate::program::Kernel;
use rustc_hash::FxHashMap;
use std::sync::{Arc, Mutex};
use std::time::Instant;

pub(super) struct Compiled<D: Driver> {
    pub pipeline: Arc<D::Pipeline>,
    values: Vec<Value>,
}

impl<D: Driver> Compiled<D> {
    /// The words that end the shader's arguments.
    pub fn values(&self, scalars: &[u64]) -> impl Iterator<Item = u32> {
        self.values.iter().map(|&value| match value {
            Value::Fixed(word) => word,
            Value::Scalar { index, shift } => (scalars[index] >> shift) as u32,
        })
    }
}

type Variants<D> = FxHashMap<Variant, Arc<Compiled<D>>>;

pub(super) struct Pipelines<D: Driver> {
    by_kernel: Mutex<FxHashMap<Kernel, Variants<D>>>,
    /// Many kernels come to the same text. This stays locked while compiling, which holds up no cached launch.
    by_text: Mutex<FxHashMap<Shader, Arc<D::Pipeline>>>,
}

impl<D: Driver> Pipelines<D> {
    pub fn new() -> Self {
        Self { by_kernel: Mutex::default(), by_text: Mutex::default() }
    }

    pub fn get(&self, driver: &D, kernel: &Kernel, variant: Variant, policy: &Policy) -> Result<Arc<Compiled<D>>> {
        if let Some(found) = unpoisoned(self.by_kernel.lock()).get(kernel).and_then(|variants| variants.get(&variant)) {
            return Ok(found.clone());
        }
        let unsupported = |what| Error::Unsupported { device: driver.to_string(), what };
        let (bindings, most) =
            (operand_bits(kernel).count() - usize::from(variant.in_place.is_some()), policy.limits.bindings);
        if bindings > most {
            let what = format!("{bindings} tensors in one pass, since it binds at most {most}; evaluate a part first");
            return Err(unsupported(what));
        }
        let lacks = |op, dtype| driver.lacks(op, dtype);
        let (shader, values) = Shader::new(kernel, variant, policy, &lacks).map_err(unsupported)?;
        let mut by_text = unpoisoned(self.by_text.lock());
        let pipeline = match by_text.get(&shader) {
            Some(pipeline) => pipeline.clone(),
            None => {
                log::trace!("{kernel} on {driver}:\n{}", shader.text);
                let start = Instant::now();
                let pipeline = Arc::new(compile(driver, &shader, &kernel.to_string())?);
                log::debug!("compiled {kernel} for {driver} in {:.1?}: {variant:?}", start.elapsed());
                by_text.insert(shader, pipeline.clone());
                pipeline
            }
        };
        let compiled = Arc::new(Compiled { pipeline, values });
        unpoisoned(self.by_kernel.lock()).entry(kernel.clone()).or_default().insert(variant, compiled.clone());
        Ok(compiled)
    }
}

/// Drivers' compilers recurse along a long kernel, deeper than the caller's stack may allow, so they get their own.
fn compile<D: Driver>(driver: &D, shader: &Shader, name: &str) -> Result<D::Pipeline> {
    const STACK_BYTES: usize = 32 << 20;
    std::thread::scope(|scope| {
        let builder = std::thread::Builder::new().name("castiron-compile".into()).stack_size(STACK_BYTES);
        let failure = |log: String| Error::Compile { kernel: name.into(), log };
        let thread = builder.spawn_scoped(scope, || driver.compile(shader, name));
        let thread = thread.map_err(|error| failure(format!("cannot start the compiler's thread: {error}")))?;
        thread.join().unwrap_or_else(|_| Err(failure("the compiler panicked".into())))
    })
}
