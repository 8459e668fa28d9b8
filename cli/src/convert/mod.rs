//! `castiron convert`: plan everything, write it aside, and only then put it in place.

mod engine;
mod loss;
mod piece;
mod plan;
mod progress;
mod summary;
mod workers;

use crate::arguments::{Options, Target};
use crate::checkpoint::{Checkpoint, Form};
use crate::error::{Error, Result};
use crate::output::{Destination, Staging};
use castiron::Device;
use engine::Engine;
use plan::Plan;
use progress::Progress;
use std::path::{Path, PathBuf};
use std::time::Instant;
use summary::{Count, Summary};

/// Returns the summary.
pub fn run(options: &Options) -> Result<String> {
    let checkpoint = &Checkpoint::open(&options.input, &options.output)?;
    let destination = Destination::new(checkpoint, &options.input, &options.output)?;
    let plan = &Plan::new(checkpoint, options)?;
    let device = &options.device.parse::<Device>().map_err(|error| match error {
        castiron::Error::Parse { .. } => Error::Usage(format!("`--device`: {error}")),
        other => other.into(),
    })?;

    let copied = if destination.is_in_place { &[] } else { &checkpoint.other_files[..] };
    let shard_names = checkpoint.shards.iter().map(|shard| &shard.name);
    let index_names = checkpoint.indexes.iter().map(|index| &index.name);
    let names: Vec<_> = shard_names.chain(copied).chain(index_names).map(|name| destination.name_for(name)).collect();
    let mut staging = Staging::new(&destination.folder, &names)?;

    let start = Instant::now();
    let progress = Progress::new(plan.jobs().map(|job| checkpoint[job.source].bytes).sum());
    let engine = Engine::new(checkpoint, &options.target, device, progress);
    for (shard, plan) in checkpoint.shards.iter().zip(&plan.shards) {
        let file = staging.create(destination.name_for(&shard.name), plan.header.file_bytes())?;
        engine.write_shard(plan, &file)?;
        file.finish()?;
    }
    let (losses, elapsed) = (engine.into_losses(), start.elapsed());
    for name in copied {
        let mut file = staging.create(name, 0)?;
        file.copy_from(&checkpoint.folder.join(name))?;
        file.finish()?;
    }
    // An index comes last, so that it never names a shard that is not there yet.
    for (index, text) in checkpoint.indexes.iter().zip(&plan.indexes) {
        let file = staging.create(destination.name_for(&index.name), 0)?;
        file.write_at(0, text.as_bytes())?;
        file.finish()?;
    }
    checkpoint.check_unchanged()?;
    staging.commit()?;

    let mut notes = notes_on_tensors(options, checkpoint, plan);
    notes.extend(notes_on_files(checkpoint, &destination, &names));
    notes.extend(device.fallback_reason().map(|_| "no GPU is usable; `castiron info` says why".into()));
    Ok(Summary { options, checkpoint, plan, device, losses, elapsed, notes }.to_string())
}

fn notes_on_tensors(options: &Options, checkpoint: &Checkpoint, plan: &Plan) -> Vec<String> {
    let mut notes = Vec::new();
    if let count @ 1.. = checkpoint.tensors().filter(|(_, entry)| entry.storage.dtype.is_none()).count() {
        notes.push(format!(
            "kept {} of packed fp6 or complex values, which castiron does not read",
            Count(count as u64, "tensor")
        ));
    }
    let is_quantizing = matches!(options.target, Target::Quantize(_));
    let changes_scheme = plan.jobs().any(|job| job.scaled.is_some() || (job.is_converted && is_quantizing));
    if changes_scheme && checkpoint.folder.join("config.json").exists() {
        notes.push("config.json is never edited; make its `quantization_config` match the new weights".into());
    }
    notes
}

fn notes_on_files(checkpoint: &Checkpoint, destination: &Destination, written: &[&Path]) -> Vec<String> {
    let note = |start: &str, paths: &[PathBuf]| {
        let names: Vec<_> = paths.iter().map(|path| path.display().to_string()).collect();
        (!names.is_empty()).then(|| format!("{start}: {}", names.join(", ")))
    };
    let mut notes = Vec::new();
    if checkpoint.form == Form::Folder && !destination.is_in_place {
        if let count @ 1.. = checkpoint.other_files.len() {
            notes.push(format!("copied {} unchanged", Count(count as u64, "other file")));
        }
        notes.extend(note("left out hidden folders, links to folders and special files", &checkpoint.left_out));
    }
    let strangers = destination.strangers(checkpoint, written);
    notes.extend(note("the output folder also holds weights that this run did not write", &strangers));
    notes
}
