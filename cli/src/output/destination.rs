//! What OUT means for each form of input.

use crate::checkpoint::{Checkpoint, Form, has_extension, is_weights, list, split};
use crate::error::{Error, Result};
use std::path::{Path, PathBuf};

pub struct Destination {
    pub folder: PathBuf,
    /// The input's name and the output's, where the user named a file.
    renamed: Option<(PathBuf, PathBuf)>,
    /// Whether the folder is the input's.
    pub is_in_place: bool,
}

impl Destination {
    pub fn new(checkpoint: &Checkpoint, input: &Path, output: &Path) -> Result<Self> {
        let ends_in_separator = output.to_string_lossy().ends_with(std::path::is_separator);
        let may_be_file = !output.is_dir() && !ends_in_separator;
        let names_file = match checkpoint.form {
            Form::File => may_be_file,
            _ if may_be_file && has_extension(output, "safetensors") => {
                return Err(Error::output(output, "shards are not merged into one file; name a folder"));
            }
            Form::Index => may_be_file && has_extension(output, "json"),
            Form::Folder => false,
        };
        let (folder, renamed) = match (names_file, split(output)) {
            (true, (folder, name)) => (folder, Some((split(input).1.to_owned(), name.to_owned()))),
            (false, _) => (output, None),
        };
        let real = |folder: &Path| Path::new(".").join(folder).canonicalize().ok();
        let is_in_place = real(folder).is_some_and(|folder| Some(folder) == real(&checkpoint.folder));
        if checkpoint.form == Form::Index && is_in_place && renamed.as_ref().is_some_and(|(old, new)| old != new) {
            return Err(Error::output(output, "its shards would replace the input's; name another folder"));
        }
        match Path::new(".").join(folder).metadata() {
            Ok(found) if !found.is_dir() => Err(Error::output(folder, "it must be a folder, and is a file")),
            Err(_) if names_file && checkpoint.form == Form::File => {
                Err(Error::output(output, format!("there is no folder {}", folder.display())))
            }
            _ => Ok(Self { folder: folder.into(), renamed, is_in_place }),
        }
    }

    /// Where in the folder the result for a file of the checkpoint goes.
    pub fn name_for<'a>(&'a self, input: &'a Path) -> &'a Path {
        self.renamed.as_ref().filter(|(old, _)| old == input).map_or(input, |(_, new)| new)
    }

    /// Weights in the folder that a loader might take for part of the result.
    pub fn strangers(&self, checkpoint: &Checkpoint, written: &[&Path]) -> Vec<PathBuf> {
        if checkpoint.form == Form::File || self.is_in_place {
            return Vec::new();
        }
        let names = list(&self.folder).unwrap_or_default().into_iter();
        names.filter(|name| is_weights(name) && !written.contains(&name.as_path())).collect()
    }
}
