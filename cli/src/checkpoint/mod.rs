//! Finding and checking the files of a checkpoint. Nothing here reads a tensor's data.

mod header;
mod index;
mod json;
mod storage;

pub use header::{Entry, Header};
pub use index::Index;
pub use json::Object;
pub use storage::Storage;

use crate::error::{Doing, Error, Result};
use std::collections::{HashMap, HashSet};
use std::fs::{self, Metadata};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

/// What the user named.
#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    File,
    Index,
    Folder,
}

pub struct Checkpoint {
    pub form: Form,
    /// What every `name` in here is relative to.
    pub folder: PathBuf,
    pub shards: Vec<Shard>,
    pub indexes: Vec<Index>,
    /// A folder's files that are not weights.
    pub other_files: Vec<PathBuf>,
    /// A folder's entries that are neither converted nor copied.
    pub left_out: Vec<PathBuf>,
}

pub struct Shard {
    pub name: PathBuf,
    pub path: PathBuf,
    pub header: Header,
    /// Shards of one model share this: their index, or else their folder. A folder may hold several models.
    pub model: PathBuf,
    stamp: Stamp,
}

/// A tensor of a [`Checkpoint`].
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct TensorId {
    pub shard: usize,
    pub entry: usize,
}

/// What changes when a file is written to.
type Stamp = (u64, Option<SystemTime>);

fn stamp(path: &Path) -> Result<Stamp> {
    regular_file(path).map(|file| (file.len(), file.modified().ok()))
}

fn regular_file(path: &Path) -> Result<Metadata> {
    let file = fs::metadata(path).doing("open", path)?;
    if file.is_file() { Ok(file) } else { Err(Error::input(path, "is not a regular file")) }
}

pub fn has_extension(path: &Path, extension: &str) -> bool {
    path.extension().is_some_and(|own| own.eq_ignore_ascii_case(extension))
}

/// A file's folder, which is empty for the current one, and its name.
pub fn split(path: &Path) -> (&Path, &Path) {
    (path.parent().unwrap_or(path), Path::new(path.file_name().unwrap_or_default()))
}

/// A folder's entries, by name.
pub fn list(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries = fs::read_dir(Path::new(".").join(folder)).doing("list", folder)?;
    let mut names: Vec<PathBuf> =
        entries.map(|entry| Ok(entry.doing("list", folder)?.file_name().into())).collect::<Result<_>>()?;
    names.sort();
    Ok(names)
}

fn is_hidden(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."))
}

/// Whether a folder's file counts as a shard or an index. macOS leaves hidden companions with such names.
pub fn is_weights(path: &Path) -> bool {
    !is_hidden(path) && (has_extension(path, "safetensors") || Index::is_name_of_one(path))
}

impl Checkpoint {
    /// `output` is passed over if it lies within `input`.
    pub fn open(input: &Path, output: &Path) -> Result<Self> {
        let (form, (folder, name)) = match fs::metadata(input).doing("open", input)?.is_dir() {
            true => (Form::Folder, (input, Path::new(""))),
            false => (if has_extension(input, "json") { Form::Index } else { Form::File }, split(input)),
        };
        let mut this = Self {
            form,
            folder: folder.into(),
            shards: Vec::new(),
            indexes: Vec::new(),
            other_files: Vec::new(),
            left_out: Vec::new(),
        };
        match form {
            Form::File => this.add_shard(name, folder).map(drop)?,
            Form::Index => this.add_index(name)?,
            Form::Folder => this.add_folder(output.canonicalize().ok().as_deref())?,
        }
        Ok(this)
    }

    fn add_shard(&mut self, name: &Path, model: &Path) -> Result<&Shard> {
        if let Some(known) = self.shard_named(name) {
            return Ok(&self.shards[known]);
        }
        let path = self.folder.join(name);
        let stamp = stamp(&path)?;
        let header = Header::read(&path, stamp.0)?;
        self.shards.push(Shard { name: name.into(), path, header, model: model.into(), stamp });
        Ok(&self.shards[self.shards.len() - 1])
    }

    fn add_index(&mut self, name: &Path) -> Result<()> {
        let (index, path) = (Index::read(&self.folder, name)?, self.folder.join(name));
        let mut listed = HashMap::<&str, Vec<&str>>::new();
        for (tensor, shard) in &index.weight_map.0 {
            listed.entry(shard).or_default().push(tensor);
        }
        let mut listed: Vec<_> = listed.into_iter().collect();
        listed.sort_unstable();
        for (spelling, tensors) in listed {
            let refuse = |why: &str| Error::input(&path, format!("names the shard `{spelling}`, which {why}"));
            let shard = index.locate(spelling).ok_or_else(|| refuse("is not a path within the index's folder"))?;
            if let Ok(false) = self.folder.join(&shard).try_exists() {
                return Err(refuse("is missing; fetch it"));
            }
            let held: HashSet<_> = self.add_shard(&shard, name)?.header.tensors.iter().map(|t| &*t.name).collect();
            if let Some(absent) = tensors.iter().find(|&tensor| !held.contains(tensor)) {
                return Err(refuse(&format!(
                    "does not hold `{absent}` as it says; fetch both again, or mend the index"
                )));
            }
        }
        self.indexes.push(index);
        Ok(())
    }

    fn add_folder(&mut self, output: Option<&Path>) -> Result<()> {
        let mut files = Vec::new();
        self.walk(Path::new(""), output, &mut files)?;
        let (indexes, rest): (Vec<_>, _) =
            files.into_iter().partition(|name| is_weights(name) && Index::is_name_of_one(name));
        indexes.iter().try_for_each(|name| self.add_index(name))?;
        for name in rest {
            if is_weights(&name) {
                self.add_shard(&name, split(&name).0)?;
            } else if self.shard_named(&name).is_none() {
                self.other_files.push(name);
            }
        }
        if self.shards.is_empty() {
            return Err(Error::input(&self.folder, "holds no .safetensors file"));
        }
        Ok(())
    }

    fn walk(&mut self, within: &Path, output: Option<&Path>, files: &mut Vec<PathBuf>) -> Result<()> {
        for name in list(&self.folder.join(within))?.into_iter().map(|name| within.join(name)) {
            let path = self.folder.join(&name);
            // A broken link to weights is kept, so that it is reported.
            if path.is_file() || (is_weights(&name) && !path.is_dir()) {
                files.push(name);
            } else if !path.is_dir() || path.is_symlink() || is_hidden(&name) {
                self.left_out.push(name);
            } else if output.is_none() || path.canonicalize().ok().as_deref() != output {
                self.walk(&name, output, files)?;
            }
        }
        Ok(())
    }

    pub fn shard_named(&self, name: &Path) -> Option<usize> {
        self.shards.iter().position(|shard| shard.name.as_os_str() == name.as_os_str())
    }

    pub fn tensors(&self) -> impl Iterator<Item = (TensorId, &Entry)> + Clone {
        self.shards.iter().enumerate().flat_map(|(shard, file)| {
            file.header.tensors.iter().enumerate().map(move |(entry, tensor)| (TensorId { shard, entry }, tensor))
        })
    }

    /// If this is one shard of a larger checkpoint, the names of the tensors in the others.
    /// Those are no input, so whatever cannot be read of them is passed over.
    pub fn names_in_other_shards(&self) -> Vec<Box<str>> {
        let (Form::File, [own]) = (self.form, &self.shards[..]) else { return Vec::new() };
        // `model-00001-of-00004.safetensors` belongs with `model-*-of-00004.safetensors`.
        let series = |name: &Path| {
            let (start, end) = name.to_str()?.rsplit_once("-of-")?;
            Some(format!("{}{end}", start.trim_end_matches(|letter: char| letter.is_ascii_digit())))
        };
        let mut names = Vec::new();
        for name in list(&self.folder).unwrap_or_default().into_iter().filter(|name| *name != own.name) {
            if Index::is_name_of_one(&name) {
                let Ok(index) = Index::read(&self.folder, &name) else { continue };
                let is_own = |shard: &str| index.locate(shard).is_some_and(|shard| shard == own.name);
                let (here, elsewhere): (Vec<_>, Vec<_>) = index.weight_map.0.iter().partition(|(_, s)| is_own(s));
                names.extend(elsewhere.iter().filter(|_| !here.is_empty()).map(|(tensor, _)| tensor[..].into()));
            } else if series(&name).is_some_and(|other| Some(other) == series(&own.name)) {
                let path = self.folder.join(name);
                let header = stamp(&path).and_then(|(size, _)| Header::read(&path, size));
                names.extend(header.into_iter().flat_map(|header| header.tensors).map(|entry| entry.name));
            }
        }
        names
    }

    /// Fails if a shard was written to since it was opened, as one that is still downloading would be.
    pub fn check_unchanged(&self) -> Result<()> {
        self.shards.iter().try_for_each(|shard| match stamp(&shard.path)? == shard.stamp {
            true => Ok(()),
            false => Err(Error::input(&shard.path, "changed during the conversion; run it again")),
        })
    }
}

impl std::ops::Index<TensorId> for Checkpoint {
    type Output = Entry;

    fn index(&self, id: TensorId) -> &Entry {
        &self.shards[id.shard].header.tensors[id.entry]
    }
}
