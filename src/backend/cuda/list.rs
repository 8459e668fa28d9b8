//! Many jobs in few launches. Each is laid out as it would be alone, and calls of one kernel then share a launch whose
//! argument is a table of the words in which they differ. See `kernels/list.cuh`.

use super::functor::kernel_files;
use super::launcher::{Call, Launcher, Target};
use super::loops::Arguments;
use crate::backend::Job;
use crate::error::Result;
use std::cell::RefCell;

/// `Table`, in 32-bit words: all of it, and what comes before the parameters.
const TABLE_LEN: usize = 1024;
const HEADER_LEN: usize = 3;
/// In 64-bit words. Longer parameters would leave no room for rows, or for a tile in shared memory.
const MAX_PARAMETERS: usize = 192;
const MAX_BLOCKS: u32 = i32::MAX as u32;

/// The source with a kernel that takes a table in place of one job's parameters.
pub(super) fn as_listed(source: &str) -> String {
    const ENTRY: &str = " castiron_kernel(const ";
    let (before, entry) = source.rsplit_once(ENTRY).expect("the source ends with its entry point");
    let (parameters, body) = entry.split_once(" p) {").expect("the entry point takes `p`");
    format!(
        "{}{before}{ENTRY}__grid_constant__ castiron::list::Table table) {{\n    \
             __shared__ __align__(16) {parameters} p;\n    \
             if (!table.enter(reinterpret_cast<unsigned*>(&p))) return;{body}",
        kernel_files!("list.cuh"),
    )
}

/// A call with its argument.
type Laid = (Call, Vec<u64>);

impl Launcher<'_> {
    /// # Safety
    /// As for `Backend::launch_all`, and the memory must be ready for use on the launcher's stream.
    pub(super) unsafe fn run_all(&self, jobs: &[Job<'_>]) -> Result<()> {
        let (mut listed, mut alone) = (Vec::with_capacity(jobs.len()), Vec::new());
        for job in jobs {
            let calls = RefCell::default();
            // SAFETY: the calls go into a list.
            unsafe { Launcher { is_listed: true, target: Target::List(&calls), ..*self }.run(job)? };
            let calls: Vec<Laid> = calls.into_inner();
            match calls.iter().all(|(call, words)| call.function.is_listed && words.len() <= MAX_PARAMETERS) {
                true => listed.push(calls),
                false => alone.push(job),
            }
        }
        // A job's own calls keep their order.
        for round in 0..listed.iter().map(Vec::len).max().unwrap_or(0) {
            let mut waiting: Vec<_> = listed.iter().filter_map(|calls| calls.get(round)).collect();
            while let Some(&(first, words)) = waiting.first() {
                let is_alike = |(call, other): &&Laid| call.function == first.function && other.len() == words.len();
                let alike: Vec<_>;
                (alike, waiting) = waiting.iter().partition(|laid| is_alike(laid));
                // SAFETY: each call was laid out for a job of the caller's.
                unsafe { self.run_alike(&alike)? };
            }
        }
        // SAFETY: passed on to the caller.
        alone.into_iter().try_for_each(|job| unsafe { self.run(job) })
    }

    /// # Safety
    /// The calls must be of one listed function, have as many words, and be sound to make side by side.
    unsafe fn run_alike(&self, mut calls: &[&Laid]) -> Result<()> {
        let halves = |(_, words): &'_ Laid, index: usize| bytemuck::cast_slice::<u64, u32>(words)[index];
        let (size, all) = (2 * calls[0].1.len(), calls);
        // The first word with each column's values, after the columns for the blocks and the threads.
        let mut varying = Vec::new();
        let mut column_of = |word: usize| {
            let is_same = |&other: &usize| all.iter().all(|laid| halves(laid, other) == halves(laid, word));
            if all.iter().all(|laid| halves(laid, word) == halves(all[0], word)) {
                return 0;
            }
            2 + varying.iter().position(is_same).unwrap_or_else(|| {
                varying.push(word);
                varying.len() - 1
            }) as u32
        };
        let replaced: Vec<_> = (0..size).step_by(2).map(|word| column_of(word) | column_of(word + 1) << 16).collect();
        let columns = 2 + varying.len();
        let room = (TABLE_LEN - HEADER_LEN - size - replaced.len()) / columns;

        while let Some(&(first, words)) = calls.first() {
            let mut table = vec![size as u32, columns as u32, 0];
            table.extend(bytemuck::cast_slice::<u64, u32>(words).iter().chain(&replaced));
            let Call { function, mut threads, mut shared_bytes, .. } = *first;
            let (mut blocks, mut jobs) = (0, 0);
            for laid @ (call, _) in calls.iter().take(room) {
                if call.blocks > MAX_BLOCKS - blocks && jobs > 0 {
                    break;
                }
                table.extend([blocks, call.threads].into_iter().chain(varying.iter().map(|&word| halves(laid, word))));
                (blocks, jobs) = (blocks + call.blocks, jobs + 1);
                (threads, shared_bytes) = (threads.max(call.threads), shared_bytes.max(call.shared_bytes));
            }
            table[2] = jobs as u32;
            table.resize(table.len().next_multiple_of(2), 0);
            let mut arguments = Arguments::new();
            table.chunks(2).for_each(|pair| arguments.push(u64::from(pair[1]) << 32 | u64::from(pair[0])));
            // SAFETY: the table gives each block the parameters and the place in the grid that its call would have.
            unsafe { self.launch(function, blocks, threads, shared_bytes, &mut arguments)? };
            calls = &calls[jobs..];
        }
        Ok(())
    }
}
