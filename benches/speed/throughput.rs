//! Runs the catalogue on one rig: check, then time against the plain copy and the peers.

use crate::catalogue::{self, Entry, Task};
use crate::check::Sample;
use crate::counts::Counts;
use crate::data::{self, Pattern};
use crate::job::Job;
use crate::options::{Options, size_name};
use crate::peers::Peers;
use crate::record::{Group, Kind, Row};
use crate::report::{self, Journal};
use crate::rig::{Rig, Rotation};
use crate::steps::StepJob;
use crate::targets::{CPU_IN_CACHE, CPU_LARGE, CUDA_LARGE};
use crate::{Result, pairs, shapes, timing};
use castiron::{DType, Error};
use std::collections::HashMap;

/// Large enough for the loops that large tensors get, and small enough for the simulator.
const COUNTED: usize = 4 << 20;

/// The sizes to run, each with the only group that it is for, if any.
fn sizes(rig: &dyn Rig, options: &Options) -> Vec<(usize, Option<Group>)> {
    match (&options.sizes, rig.kind()) {
        (Some(sizes), _) => sizes.iter().map(|&len| (len, None)).collect(),
        _ if options.counts => vec![(COUNTED, None)],
        _ if !rig.is_timed(options) && !options.checks_full_sizes => vec![(64 << 10, None)],
        (_, Kind::Cpu) if rig.threads() > 1 => vec![(CPU_LARGE, None)],
        (_, Kind::Cpu) => vec![(CPU_LARGE, None), (CPU_IN_CACHE, Some(Group::Cast))],
        (_, Kind::Cuda) => vec![(CUDA_LARGE, None), (4 << 20, Some(Group::Cast))],
        (_, Kind::Portable) => vec![(if rig.is_software() { 4 << 20 } else { 16 << 20 }, None)],
    }
}

/// The rows that the options select. Those that matter most on a GPU come first, in case its time runs out.
fn entries(rig: &dyn Rig, options: &Options) -> Vec<Entry> {
    let sizes = sizes(rig, options);
    let is_timed = rig.is_timed(options) || options.checks_full_sizes;
    let limit = match (&options.sizes, rig.kind()) {
        (None, Kind::Cuda) if is_timed => usize::MAX,
        _ => sizes.iter().map(|size| size.0).max().unwrap_or(0),
    };
    let of_size = |(len, only): (usize, Option<Group>)| {
        let entries = catalogue::entries(len, options.all_pairs).into_iter();
        entries.filter(move |entry| only.is_none_or(|only| only == entry.group))
    };
    let is_default = |entry: &Entry| match rig.kind() {
        // Few tokens are bound by latency, of which counts say nothing.
        Kind::Cuda => !(options.counts && entry.group == Group::SmallLayer),
        Kind::Cpu => !is_timed || !(entry.is_cut || matches!(entry.group, Group::Model | Group::Hptt)),
        Kind::Portable => !entry.group.has_given_shapes(),
    };
    let given = shapes::models(limit).into_iter().chain(shapes::layers(limit));
    let all = given.chain(sizes.into_iter().flat_map(of_size)).chain(shapes::hptt(limit));
    let selected = all.filter(|entry| options.selects(&entry.name) && (options.has_filters() || is_default(entry)));
    let (part, parts) = options.part.unwrap_or((0, 1));
    selected.skip(part).step_by(parts).collect()
}

pub fn run(rig: &mut dyn Rig, options: &Options, journal: &mut Journal<'_>) -> Result<()> {
    if options.counts && !rig.is_simulated() {
        return Err(format!("--count needs the simulator, not {}; run scripts/count-kernels", rig.hardware()).into());
    }
    if options.all_pairs && rig.kind() == Kind::Cuda && options.part.is_none() {
        pairs::compile_all(rig.device(), options)?;
    }
    let (kind, peers) = (rig.kind(), Peers::find(rig, options, journal.section())?);
    report::print_heading(journal.section(), options.counts);
    let mut bench = Bench { rig, options, peers, patterns: HashMap::new(), filled: None, capacity: 0 };
    for Entry { name, group, elements, is_cut, task } in entries(bench.rig, options) {
        let mut row = Row { is_cut, ..Row::new(&name, group, elements, task.bytes_moved()) };
        let outcome = bench.measure(&task, &mut row);
        let is_excuse = |error: &&Error| match error {
            Error::Unsupported { .. } => kind == Kind::Portable,
            _ => matches!(error, Error::OutOfMemory { .. }),
        };
        match outcome.as_ref().err().and_then(|error| error.downcast_ref()).filter(is_excuse) {
            Some(why) => journal.note(format!("left out {name} at {}: {why}", size_name(elements))),
            None => journal.add(row, outcome)?,
        }
    }
    Ok(())
}

/// Does the work in the slot that starts at a byte, so many times.
type Call<'a> = &'a mut dyn FnMut(&mut dyn Rig, usize, usize) -> Result<()>;

struct Bench<'a> {
    rig: &'a mut dyn Rig,
    options: &'a Options,
    peers: Peers,
    patterns: HashMap<DType, Pattern>,
    /// The type, and the number of bytes, of the pattern in the source buffer.
    filled: Option<(DType, usize)>,
    capacity: usize,
}

impl Bench<'_> {
    fn measure(&mut self, task: &Task, row: &mut Row) -> Result<()> {
        let cache_bytes = match row.group {
            Group::SmallLayer => 0,
            _ if self.options.counts => 0,
            _ if self.rig.is_timed(self.options) => self.rig.cache_bytes(),
            // A check needs only enough slots to prove the rotation.
            _ => self.rig.cache_bytes().min(row.bytes / 2),
        };
        let rotation = Rotation::new(task, cache_bytes);
        self.fill(if let Task::Work(work) = task { work.from } else { DType::BF16 }, rotation.bytes())?;
        match task {
            Task::Work(work) => {
                let pattern = &self.patterns[&work.from];
                let (mut job, sample) = (Job::new(self.rig, work, &rotation)?, Sample::new(work, pattern)?);
                job.check(self.rig, pattern, &sample)?;
                if row.group != Group::OtherPair || self.options.names_peers() {
                    row.peers = self.peers.set_up(row.group, work, &rotation, pattern, &sample)?;
                }
                self.time(row, rotation, &mut |rig, start, repeats| job.call(rig, start, repeats).map(drop))
            }
            Task::Step(step) => {
                let mut job = StepJob::new(self.rig.device(), step, rotation.slots)?;
                let (sample, slot_bytes) = (job.check()?, rotation.slot_bytes);
                row.peers = self.peers.set_up_step(row.group, step, &rotation, &job.patterns, &sample)?;
                self.time(row, rotation, &mut |_, start, repeats| job.call(start / slot_bytes, repeats))
            }
        }
    }

    fn time(&mut self, row: &mut Row, mut rotation: Rotation, call: Call<'_>) -> Result<()> {
        let seconds = self.rig.is_timed(self.options).then_some(self.options.seconds);
        if self.options.counts {
            let device = self.rig.device().clone();
            row.counts = Some(Counts::of(&device, row.bytes, || call(self.rig, 0, 1))?);
            return Ok(());
        }
        // Enough calls to hide a graph's own launch, and a whole number of turns.
        let graph_calls = match row.group {
            _ if seconds.is_none() => 1,
            Group::SmallLayer => 64,
            _ => 8usize.next_multiple_of(rotation.slots),
        };
        let copied = row.bytes / 2;
        let mut run = |rig: &mut dyn Rig, who: usize, calls: usize| {
            rotation.take(calls).try_for_each(|(start, repeats)| match who {
                0 => call(rig, start, repeats),
                _ => rig.copy(start..start + copied, repeats),
            })
        };
        // A large copy needs no graph to keep the GPU busy, and the driver may copy in another way in one.
        let captured = usize::from(row.group.has_given_shapes()) + usize::from(row.group == Group::SmallLayer);
        let mut graphs = Vec::new();
        for who in 0..captured {
            graphs.extend(self.rig.capture(&mut |rig| run(rig, who, graph_calls))?);
        }
        if !graphs.is_empty() {
            row.peers.retain(|peer| self.peers.capture(&peer.library, graph_calls));
        }

        let libraries: Vec<_> = row.peers.iter().map(|peer| peer.library.clone()).collect();
        timing::measure(row, seconds, |who, calls| {
            if who >= 2 {
                return self.peers.time(&libraries[who - 2], calls);
            }
            self.rig.start_clock()?;
            let Some(replay) = graphs.get(who) else {
                return run(self.rig, who, calls).and_then(|()| self.rig.stop_clock());
            };
            let replays = calls.div_ceil(graph_calls);
            (0..replays).try_for_each(|_| replay())?;
            Ok(self.rig.stop_clock()? * calls as f64 / (replays * graph_calls) as f64)
        })
    }

    /// Makes both buffers at least `bytes` long, and that much of the source the type's pattern.
    fn fill(&mut self, dtype: DType, bytes: usize) -> Result<()> {
        let pattern = self.patterns.entry(dtype).or_insert_with(|| Pattern::new(dtype));
        if bytes > self.capacity {
            (self.filled, self.capacity) = (None, 0);
            self.rig.allocate(bytes)?;
            self.capacity = bytes;
        }
        if self.filled.is_none_or(|filled| filled.0 != dtype || filled.1 < bytes) {
            self.filled = None;
            let [source, _] = self.rig.buffers()?;
            data::repeat(&pattern.bytes(), source.slice(0, ..bytes)?)?;
            self.filled = Some((dtype, bytes));
        }
        Ok(())
    }
}
