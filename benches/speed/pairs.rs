//! Compiles the kernels of `--all-pairs` into the disk cache, as one at a time they take longer to compile than to
//! measure. It takes processes, because threads that call NVRTC wait for each other.

use crate::Result;
use crate::catalogue::{Entry, Task, entries};
use crate::options::Options;
use crate::record::Group;
use castiron::{Device, TensorSpec};
use std::process::{Child, Command};

/// Each has a context of its own, which takes some of the GPU's memory.
const MOST_PROCESSES: usize = 16;

/// A failure shows again in its row.
pub fn compile_all(device: &Device, options: &Options) -> Result<()> {
    let parts = rayon::current_num_threads().min(MOST_PROCESSES);
    let start = |part: usize| {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(options.args_without(&["--device"])).args(["--bench", "--device", &device.to_string()]);
        command.args(["--compile", "--part", &format!("{part}/{parts}")]).spawn()
    };
    let children: Vec<Child> = (0..parts).map(start).collect::<Result<_, _>>()?;
    Ok(children.into_iter().try_for_each(|mut child| child.wait().map(drop))?)
}

pub fn compile_part(options: &Options) -> Result<()> {
    let device: Device = options.devices.iter().flatten().next().ok_or("--compile needs --device")?.parse()?;
    let (part, parts) = options.part.unwrap_or((0, 1));
    let is_wanted = |entry: &Entry| entry.group == Group::OtherPair && options.selects(&entry.name);
    for Entry { task, .. } in entries(1 << 20, true).into_iter().filter(is_wanted).skip(part).step_by(parts) {
        let Task::Work(work) = task else { continue };
        work.program()?.prepare(&device, &[TensorSpec::new(work.from, [work.len()])?], None)?;
    }
    Ok(())
}
