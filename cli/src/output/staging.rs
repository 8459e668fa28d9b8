//! A hidden folder in which results are written, and from which they are renamed into place once all are whole.

use super::{OutputFile, interrupt};
use crate::checkpoint::split;
use crate::error::{Doing, Error, Result};
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{process, thread, time::Duration};

/// The folder to remove on a signal. It is locked while files are made or moved, so that a signal waits for that.
static LITTER: Mutex<Option<PathBuf>> = Mutex::new(None);

/// Does not return if a signal has come while there is something to remove.
fn litter() -> MutexGuard<'static, Option<PathBuf>> {
    let litter = LITTER.lock().unwrap_or_else(PoisonError::into_inner);
    if let (Some(folder), Some(signal)) = (&*litter, interrupt::pending()) {
        let _ = fs::remove_dir_all(folder);
        let _ = writeln!(io::stderr(), "\nInterrupted; nothing was written.");
        interrupt::die_of(signal);
    }
    litter
}

pub struct Staging {
    destination: PathBuf,
    /// Holds `new`, laid out as the destination will be, and during the commit the files that are being replaced.
    folder: PathBuf,
    names: Vec<PathBuf>,
}

/// How to take back a step of the commit.
enum Undo {
    Remove(PathBuf),
    RemoveFolder(PathBuf),
    Restore { backup: PathBuf, path: PathBuf },
}

impl Staging {
    /// Prepares to write the files `names` in `destination`, and refuses now what could not be replaced later.
    pub fn new(destination: &Path, names: &[&Path]) -> Result<Self> {
        names.iter().try_for_each(|name| check_replaceable(&destination.join(name)))?;
        // A rename cannot cross file systems, so the folder goes inside the destination if that exists.
        let home = if exists(destination) { destination } else { split(destination).0 };
        let mut registered = litter();
        interrupt::defer();
        let folder = make_unique_folder(home).doing("write in", &shown(home))?;
        *registered = Some(folder.clone());
        drop(registered);
        let this = Self { destination: destination.into(), folder, names: Vec::new() };
        // A thread of its own answers at once, whatever the others are waiting for.
        let watch = || {
            while litter().is_some() {
                thread::sleep(Duration::from_millis(20));
            }
        };
        thread::Builder::new().spawn(watch).doing("start a thread to watch over", &this.folder)?;
        Ok(this)
    }

    /// Files reach the destination in the order in which they were made.
    pub fn create(&mut self, name: &Path, bytes: u64) -> Result<OutputFile> {
        let (path, final_path) = (self.folder.join("new").join(name), self.destination.join(name));
        let create = || {
            let _litter = litter();
            fs::create_dir_all(split(&path).0)?;
            let file = File::create_new(&path)?;
            if let Ok(old) = fs::metadata(&final_path) {
                // Some file systems have no permissions to set.
                let _ = file.set_permissions(old.permissions());
            }
            Ok(file)
        };
        let file = create().doing("create", &final_path)?;
        self.names.push(name.into());
        OutputFile::new(file, final_path, bytes)
    }

    /// Puts every file in place, or none.
    pub fn commit(self) -> Result<()> {
        let mut litter = litter();
        let mut undo = Vec::new();
        let moved = match exists(&self.destination) {
            true => self.names.iter().enumerate().try_for_each(|(at, name)| self.replace(at, name, &mut undo)),
            false => fs::rename(self.folder.join("new"), &self.destination).doing("create", &self.destination),
        };
        *litter = None;
        let result = match moved {
            Err(cause) if undo.iter().rev().filter(|step| step.run().is_err()).count() > 0 => {
                return Err(Error::Rollback { cause: cause.into(), backup: self.folder.clone() });
            }
            other => other,
        };
        // Makes the renames last. Not every system can, and the files themselves are already on the disk.
        let _ = File::open(shown(split(&self.folder).0)).and_then(|home| home.sync_all());
        let _ = fs::remove_dir_all(&self.folder);
        interrupt::allow();
        result
    }

    fn replace(&self, at: usize, name: &Path, undo: &mut Vec<Undo>) -> Result<()> {
        let path = self.destination.join(name);
        let missing: Vec<_> = path.ancestors().skip(1).take_while(|folder| !exists(folder)).collect();
        for folder in missing.into_iter().rev() {
            fs::create_dir(folder).doing("create", folder)?;
            undo.push(Undo::RemoveFolder(folder.into()));
        }
        let is_new = path.symlink_metadata().is_err();
        // Nothing can fail after the last rename, so that one needs no way back.
        if !is_new && at + 1 < self.names.len() {
            let backup = self.folder.join("old").join(name);
            fs::create_dir_all(split(&backup).0).doing("back up", &path)?;
            // A link leaves no moment at which the name is missing.
            fs::hard_link(&path, &backup).or_else(|_| fs::rename(&path, &backup)).doing("back up", &path)?;
            undo.push(Undo::Restore { backup, path: path.clone() });
        }
        fs::rename(self.folder.join("new").join(name), &path).doing("replace", &path)?;
        undo.extend(is_new.then_some(Undo::Remove(path)));
        Ok(())
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        let mut litter = litter();
        if let Some(folder) = litter.take() {
            let _ = fs::remove_dir_all(folder);
            interrupt::allow();
        }
    }
}

impl Undo {
    fn run(&self) -> io::Result<()> {
        match self {
            Self::Remove(path) => fs::remove_file(path),
            Self::RemoveFolder(path) => fs::remove_dir(path),
            Self::Restore { backup, path } => fs::rename(backup, path),
        }
    }
}

/// The empty path is the current folder.
fn shown(folder: &Path) -> PathBuf {
    if folder.as_os_str().is_empty() { ".".into() } else { folder.into() }
}

fn exists(folder: &Path) -> bool {
    shown(folder).exists()
}

/// A rename would replace a device or a write-protected file without complaint.
fn check_replaceable(path: &Path) -> Result<()> {
    match fs::metadata(path) {
        Ok(old) if !old.is_file() => Err(Error::output(path, "it exists and is not a regular file")),
        Ok(old) if old.permissions().readonly() => Err(Error::output(path, "it is write-protected")),
        _ => Ok(()),
    }
}

fn make_unique_folder(home: &Path) -> io::Result<PathBuf> {
    let mut attempt = 0;
    loop {
        let folder = home.join(format!(".castiron-{}-{attempt}.tmp", process::id()));
        match fs::create_dir(&folder) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => attempt += 1,
            other => return other.map(|()| folder),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::checkpoint::list;

    #[test]
    fn a_commit_that_fails_midway_is_taken_back() {
        let home = tempfile::tempdir().unwrap();
        fs::write(home.path().join("replaced"), "old").unwrap();
        let names = ["replaced", "sub/added", "blocked"].map(Path::new);
        let mut staging = Staging::new(home.path(), &names).unwrap();
        for name in names {
            staging.create(name, 3).unwrap().write_at(0, b"new").unwrap();
        }
        fs::create_dir(home.path().join("blocked")).unwrap();

        assert!(matches!(staging.commit(), Err(Error::Io { action: "replace", .. })));
        assert_eq!(list(home.path()).unwrap(), ["blocked", "replaced"].map(PathBuf::from));
        assert_eq!(fs::read(home.path().join("replaced")).unwrap(), b"old");
    }
}
