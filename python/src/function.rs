//! The native half of a fused function.

use crate::call::{Arguments, Operands, leaves_of};
use crate::plan::Plan;
use crate::process::lock;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use std::sync::{Arc, Mutex};

/// With more plans than this a function starts afresh. Its kernels stay compiled.
const MAX_PLANS: usize = 1 << 12;
/// Plans have one key if the function looked at a number, of which each value has its own. The oldest goes first.
const MAX_PLANS_OF_A_KEY: usize = 16;

type Plans = SmallVec<[Arc<Plan>; 1]>;

#[pyclass(frozen, module = "castiron._native")]
pub struct Function {
    /// See `_trace.Traces.plan`.
    trace: Py<PyAny>,
    plans: Mutex<FxHashMap<Box<[usize]>, Plans>>,
}

#[pymethods]
impl Function {
    #[new]
    fn new(trace: Py<PyAny>) -> Self {
        Self { trace, plans: Mutex::default() }
    }

    /// With the layouts of the arguments and of `out`, it takes the leaves of each. With `None`, it takes the positional
    /// arguments and `out` themselves, and gives `NotImplemented` if any of them nests.
    #[pyo3(signature = (layouts, leaves, out, /))]
    fn run<'py>(
        &self,
        layouts: &Bound<'py, PyAny>,
        leaves: &Bound<'py, PyTuple>,
        out: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (py, is_flat, mut arguments) = (leaves.py(), !layouts.is_none(), Arguments::default());
        let outs = leaves_of(out, is_flat)?;
        arguments.key.extend([leaves.len(), outs.len(), is_flat.into()]);
        if is_flat {
            arguments.add_static(layouts.clone())?;
        }
        let mut inputs = 0;
        for (index, leaf) in leaves.iter().chain(outs.iter().cloned()).enumerate() {
            if !arguments.add(leaf, is_flat)? {
                return Ok(py.NotImplemented().into_bound(py));
            }
            if index < leaves.len() {
                inputs = arguments.arrays.len();
            }
        }
        let mut operands = Operands::new();
        let place = operands.read(&mut arguments, inputs)?;

        // Comparing arguments runs Python code, and so may dropping a plan. Neither happens under the lock.
        let mut plans = lock(&self.plans).get(&arguments.key[..]).cloned().unwrap_or_default();
        for plan in plans.iter().rev() {
            if plan.suits(&arguments)? {
                return plan.run((leaves, &arguments), &outs, &mut operands, place);
            }
        }
        let trace = |kinds: Vec<_>| self.trace.bind(py).call1((layouts, kinds, outs.len()));
        let plan = Arc::new(Plan::new(trace, (leaves, &arguments), &operands, place)?);
        plans.drain(..(plans.len() + 1).saturating_sub(MAX_PLANS_OF_A_KEY));
        plans.push(plan.clone());
        let _dropped = {
            let mut all = lock(&self.plans);
            let old = (all.len() >= MAX_PLANS).then(|| std::mem::take(&mut *all));
            (old, all.insert(arguments.key[..].into(), plans))
        };
        plan.run((leaves, &arguments), &outs, &mut operands, place)
    }
}
