//! The CPU back end. Its layers, from the bottom:
//!
//! - `simd`: instruction sets, and the loop that the compiler vectorises for each.
//! - `cast`, `chain`, `noise` and `fused`: kernels on one cache-sized block.
//! - `flat`, `loops`, `groups` and `products`: walk memory in blocks, on the threads of `threads`, as `policy` says.
//!   `compiled` keeps their kernels from one job to the next.
//! - `device` and `memory`: the `Backend`.
//!
//! Whatever enters from outside, and each thread's share of it, runs in `environment`'s guard.

pub(crate) mod cast;
#[cfg(feature = "std")]
mod chain;
#[cfg(feature = "std")]
mod compiled;
#[cfg(feature = "std")]
mod device;
mod environment;
pub(crate) mod flat;
#[cfg(feature = "std")]
pub(crate) mod fused;
#[cfg(feature = "std")]
mod groups;
#[cfg(feature = "std")]
pub(crate) mod loops;
#[cfg(feature = "std")]
mod memory;
pub(crate) mod noise;
pub(crate) mod policy;
#[cfg(all(feature = "std", target_arch = "x86_64", target_feature = "sse2"))]
mod products;
pub(crate) mod simd;
#[cfg(all(test, feature = "std"))]
mod tests;
mod threads;
#[cfg(feature = "std")]
mod words;

pub(crate) use environment::with_default_environment;
#[cfg(feature = "std")]
pub(crate) use {device::Cpu, memory::adopt};

use policy::Policy;
use simd::Simd;

/// The instruction set and the tuning that work runs with.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Engine {
    pub simd: Simd,
    pub policy: Policy,
}

impl Engine {
    /// # Safety
    /// The job must keep its promises, and have no custom step.
    #[cfg(feature = "std")]
    unsafe fn run(&self, job: &super::Job<'_>) -> crate::Result<()> {
        #[cfg(all(target_arch = "x86_64", target_feature = "sse2"))]
        if let Some((products, groups)) =
            products::Products::find(self, job.kernel, job.plan).zip(job.plan.groups.as_deref())
        {
            // SAFETY: they were found in this job, whose promises the caller keeps.
            return unsafe { products.run(self, job, groups) };
        }
        // SAFETY: passed on from the caller.
        unsafe {
            match job.plan.groups.as_deref() {
                Some(groups) => groups::run(self, job, groups),
                None => loops::run(self, job),
            }
        }
    }

    /// Runs jobs as parts of one: threads share them, and they are large if they are so together.
    ///
    /// # Safety
    /// As for `run`, and no job may write a byte that another uses.
    #[cfg(feature = "std")]
    unsafe fn run_all(&self, jobs: &[super::Job<'_>]) -> crate::Result<()> {
        struct Shared<'a>(&'a [super::Job<'a>]);
        // SAFETY: threads only read the jobs, whose memory is the host's.
        unsafe impl Sync for Shared<'_> {}

        let bytes = jobs.iter().map(|job| loops::bytes_moved(job.plan)).fold(0, usize::saturating_add);
        let (mut engine, shared) = (*self, &Shared(jobs));
        if self.streams(bytes) {
            engine.policy.stream_from_bytes = self.policy.stream_from_bytes.min(self.policy.stream_part_from_bytes);
        }
        // SAFETY: passed on from the caller, and each range of jobs goes to one thread.
        self.share(jobs.len(), bytes, &|range| shared.0[range].iter().try_for_each(|job| unsafe { engine.run(job) }))
    }

    /// The process's own, from the processor and the environment, which are looked at once.
    #[cfg(feature = "std")]
    #[inline]
    pub fn get() -> &'static Self {
        static ENGINE: std::sync::OnceLock<Engine> = std::sync::OnceLock::new();
        ENGINE.get_or_init(|| {
            let ceiling = crate::settings::variable("CASTIRON_SIMD");
            let simd = ceiling.map_or_else(Simd::best, |name| Simd::at_most(&name.to_string_lossy()));
            Self { simd, policy: Policy::new(crate::settings::tuned) }
        })
    }

    /// What the build's target guarantees.
    #[cfg(not(feature = "std"))]
    pub fn fixed() -> Self {
        Self { simd: Simd::best(), policy: Policy::new(|_, default| default) }
    }
}
