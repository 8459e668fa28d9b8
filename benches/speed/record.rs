//! What a run found. results.json is a `Run`.

use crate::Result;
use crate::counts::Counts;
use crate::options::Options;
use crate::rig::Rig;
use crate::timing::Spread;
use serde::{Deserialize, Serialize};
use std::{path::Path, process::Command};

#[derive(Serialize, Deserialize)]
pub struct Run {
    pub version: String,
    pub sections: Vec<Section>,
}

/// The rows of one device.
#[derive(Serialize, Deserialize)]
pub struct Section {
    /// As `--device` takes it.
    pub device: String,
    pub kind: Kind,
    pub hardware: String,
    /// The commit that was measured, if that is known.
    #[serde(default)]
    pub revision: Option<String>,
    /// The host's, which share a transfer.
    #[serde(default)]
    pub cores: usize,
    pub commands: Vec<String>,
    /// The peers that ran, with their versions.
    pub peers: Vec<String>,
    /// What was left out, and caveats.
    pub notes: Vec<String>,
    pub rows: Vec<Row>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Cpu,
    Cuda,
    /// wgpu and OpenCL.
    Portable,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Group {
    Cast,
    Clip,
    Misaligned,
    Allocating,
    Layout,
    Fused,
    Quantize,
    Reduce,
    /// A cast that only `--all-pairs` measures.
    OtherPair,
    Model,
    Hptt,
    /// A transformer's work on a large batch.
    Layer,
    /// The same on up to 256 tokens, in the cache.
    SmallLayer,
    /// AdamW on all of a model's tensors.
    List,
    Transfer,
    Latency,
}

impl Group {
    /// On CUDA these rows are timed as replays of a graph. Only PyTorch runs beside them.
    pub fn has_given_shapes(self) -> bool {
        matches!(self, Self::Model | Self::Hptt | Self::Layer | Self::SmallLayer | Self::List)
    }
}

#[derive(Serialize, Deserialize)]
pub struct Row {
    pub name: String,
    pub group: Group,
    /// The size asked for. Shapes that cannot have it exactly come near it.
    pub elements: usize,
    /// It is smaller than its given shape, so no target applies.
    #[serde(default)]
    pub is_cut: bool,
    /// Read and written by one call.
    pub bytes: usize,
    /// A wrong result or an error.
    pub failure: Option<String>,
    /// Seconds per call. `None` if the row was only checked.
    pub seconds: Option<Spread>,
    /// The plain copy of as many bytes, or the bare launch.
    pub baseline: Option<Rival>,
    pub peers: Vec<Peer>,
    pub targets: Vec<Verdict>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub counts: Option<Counts>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Rival {
    pub seconds: Spread,
    /// castiron's speed over this one's.
    pub speedup: Spread,
}

#[derive(Serialize, Deserialize)]
pub struct Peer {
    pub library: String,
    pub timing: Option<Rival>,
    /// How its result departs from castiron's.
    pub differs: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Verdict {
    pub target: String,
    /// In the target's units.
    #[serde(default)]
    pub found: f64,
    pub is_met: bool,
}

impl Run {
    pub fn empty() -> Self {
        Self { version: env!("CARGO_PKG_VERSION").into(), sections: Vec::new() }
    }

    /// Of a results.json, or of all that lie in a folder and below it.
    pub fn read(path: &Path) -> Result<Self> {
        let read = || -> Result<Self> {
            if !path.is_dir() {
                return Ok(serde_json::from_slice(&std::fs::read(path)?)?);
            }
            let mut paths = path.read_dir()?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
            paths.retain(|path| path.is_dir() || path.ends_with("results.json"));
            paths.sort();
            let mut run = Self::empty();
            paths.iter().try_for_each(|path| Self::read(path).map(|other| run.absorb(other)))?;
            Ok(run)
        };
        read().map_err(|error| format!("{}: {error}", path.display()).into())
    }

    /// Replaces the folder's results.json in one step.
    pub fn save(&self, folder: &Path) -> Result<()> {
        let save = || -> Result<()> {
            std::fs::create_dir_all(folder)?;
            std::fs::write(folder.join("results.new"), serde_json::to_string_pretty(self)?)?;
            Ok(std::fs::rename(folder.join("results.new"), folder.join("results.json"))?)
        };
        save().map_err(|error| format!("{}: {error}", folder.display()).into())
    }

    /// Adds another run's devices and rows. Of a row that both have, it keeps a failure, or else the one with more peers.
    pub fn absorb(&mut self, other: Self) {
        for new in other.sections {
            let is_same = |old: &&mut Section| {
                (&old.device, &old.hardware, &old.revision) == (&new.device, &new.hardware, &new.revision)
            };
            let Some(old) = self.sections.iter_mut().find(is_same) else {
                self.sections.push(new);
                continue;
            };
            let worth = |row: &Row| (row.failure.is_some(), row.seconds.is_some(), row.ranked_peers().len());
            for row in new.rows {
                match old.rows.iter_mut().find(|known| (&known.name, known.elements) == (&row.name, row.elements)) {
                    Some(known) if worth(&row) > worth(known) => *known = row,
                    Some(_) => {}
                    None => old.rows.push(row),
                }
            }
            for (known, mut others) in [(&mut old.commands, new.commands), (&mut old.peers, new.peers)] {
                others.retain(|other| !known.contains(other));
                known.extend(others);
            }
        }
    }

    pub fn rows(&self) -> impl Iterator<Item = &Row> {
        self.sections.iter().flat_map(|section| &section.rows)
    }
}

/// From the bundle, or else from the checkout.
fn revision() -> Option<String> {
    std::env::var("CASTIRON_REVISION").ok().or_else(|| {
        let mut git = Command::new("git");
        let described =
            git.args(["-C", env!("CARGO_MANIFEST_DIR"), "describe", "--always", "--dirty"]).output().ok()?;
        described.status.success().then(|| String::from_utf8_lossy(&described.stdout).trim().into())
    })
}

impl Section {
    pub fn new(rig: &dyn Rig, options: &Options) -> Self {
        let quoted = |arg: &String| {
            if arg.contains([' ', '$', '^', '*', '(']) { format!(" '{arg}'") } else { format!(" {arg}") }
        };
        let args: String = options.args_without(&["--out", "--page"]).iter().map(quoted).collect();
        let tuning = std::env::var("CASTIRON_TUNE").map_or(String::new(), |tuning| format!("CASTIRON_TUNE={tuning} "));
        let caveats = [
            (rig.is_simulated(), "this GPU is simulated: rows are checked, no speed is reported, and no peer runs"),
            (rig.is_software(), "this driver runs on the CPU: its speeds say nothing about a GPU"),
            (cfg!(debug_assertions) && rig.is_timed(options), "this is a debug build: its speeds mean little"),
        ];
        Self {
            device: rig.name(),
            kind: rig.kind(),
            hardware: rig.hardware(),
            revision: revision(),
            cores: rayon::current_num_threads(),
            commands: vec![format!("{tuning}cargo bench{}{args}", if args.is_empty() { "" } else { " --" })],
            peers: Vec::new(),
            notes: caveats.into_iter().filter(|caveat| caveat.0).map(|caveat| caveat.1.into()).collect(),
            rows: Vec::new(),
        }
    }

    pub fn row(&self, name: &str, elements: usize) -> Option<&Row> {
        self.rows.iter().find(|row| row.name == name && row.elements == elements)
    }

    pub fn has_targets(&self) -> bool {
        self.kind != Kind::Portable
    }

    pub fn title(&self) -> &str {
        match self.device_kind() {
            "cuda" => "CUDA",
            "cpu-one" => "CPU, one thread",
            "cpu-all" => "CPU, all threads",
            "opencl" => "OpenCL",
            other => other,
        }
    }

    /// The device's name without its index.
    pub fn device_kind(&self) -> &str {
        self.device.split(':').next().unwrap_or_default()
    }
}

impl Peer {
    /// Its name, starred if its result differs.
    pub fn label(&self) -> String {
        format!("{}{}", self.library, if self.differs.is_some() { "*" } else { "" })
    }
}

impl Row {
    pub fn new(name: &str, group: Group, elements: usize, bytes: usize) -> Self {
        let (peers, targets) = (Vec::new(), Vec::new());
        Self {
            name: name.into(),
            group,
            elements,
            is_cut: false,
            bytes,
            failure: None,
            seconds: None,
            baseline: None,
            peers,
            targets,
            counts: None,
        }
    }

    /// Records the samples of castiron, then of the baseline, then of each peer.
    pub fn record(&mut self, samples: &[Vec<f64>]) {
        let rival = |theirs: &Vec<f64>| Rival {
            seconds: Spread::of(theirs.iter().copied()),
            speedup: Spread::speedup(&samples[0], theirs),
        };
        self.seconds = Some(Spread::of(samples[0].iter().copied()));
        self.baseline = samples.get(1).map(rival);
        for (peer, theirs) in self.peers.iter_mut().zip(samples.iter().skip(2)) {
            peer.timing = Some(rival(theirs));
        }
    }

    pub fn gigabytes_per_second(&self, seconds: &Spread) -> f64 {
        self.bytes as f64 / seconds.median / 1e9
    }

    /// castiron's speed over the plain copy's.
    pub fn ratio(&self) -> Option<f64> {
        self.baseline.map(|baseline| baseline.speedup.median)
    }

    /// castiron's speed over a library's.
    pub fn over(&self, library: &str) -> Option<f64> {
        Some(self.peers.iter().find(|peer| peer.library == library)?.timing?.speedup.median)
    }

    /// The timed peers, fastest first.
    pub fn ranked_peers(&self) -> Vec<(&Peer, Rival)> {
        let mut timed: Vec<_> = self.peers.iter().filter_map(|peer| Some((peer, peer.timing?))).collect();
        timed.sort_by(|a, b| a.1.speedup.median.total_cmp(&b.1.speedup.median));
        timed
    }
}
