//! The header of a safetensors file: a 64-bit length, then that much JSON. The tensors' bytes follow without gaps.

use super::Storage;
use super::json::{Object, repeated};
use crate::error::{Doing, Error, Result};
use serde::de::{self, Deserializer, MapAccess, SeqAccess, Visitor};
use serde::ser::{SerializeMap, Serializer};
use serde::{Deserialize, Serialize};
use std::io::{BufReader, Read};
use std::{borrow::Cow, cmp::Reverse, fmt, fs::File, path::Path};

/// The longest header that the safetensors library reads.
pub const LONGEST: u64 = 100_000_000;
/// As many as NumPy allows.
const MOST_AXES: usize = 64;
const METADATA: &str = "__metadata__";

pub struct Header {
    /// In the order of the JSON, which need not be that of the data.
    pub tensors: Vec<Entry>,
    pub metadata: Option<Object<String>>,
    /// Where in the file the data begins.
    pub data_start: u64,
}

#[derive(Clone)]
pub struct Entry {
    pub name: Box<str>,
    pub storage: &'static Storage,
    pub shape: Box<[usize]>,
    /// From the start of the data.
    pub offset: u64,
    pub bytes: u64,
}

/// An [`Entry`] as the JSON has it.
#[derive(Serialize, Deserialize)]
struct Description<'a> {
    dtype: Cow<'a, str>,
    #[serde(deserialize_with = "read_shape")]
    shape: Cow<'a, [usize]>,
    data_offsets: [u64; 2],
}

/// Stops at [`MOST_AXES`], because a longer list would take four times its text in memory.
fn read_shape<'de, 'a, D: Deserializer<'de>>(deserializer: D) -> Result<Cow<'a, [usize]>, D::Error> {
    struct Axes;
    impl<'de> Visitor<'de> for Axes {
        type Value = Vec<usize>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("a list of lengths")
        }

        fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Vec<usize>, A::Error> {
            let axes = std::iter::from_fn(|| list.next_element().transpose()).take(MOST_AXES + 1);
            match axes.collect::<Result<Vec<_>, _>>()? {
                axes if axes.len() <= MOST_AXES => Ok(axes),
                _ => Err(de::Error::custom(format!("a shape has more than {MOST_AXES} axes"))),
            }
        }
    }
    deserializer.deserialize_seq(Axes).map(Cow::Owned)
}

impl Entry {
    /// Fails with the reason why no file can hold such a tensor.
    pub fn new(name: &str, storage: &'static Storage, shape: &[usize], offset: u64) -> Result<Self, String> {
        let len = shape.iter().try_fold(1usize, |len, &axis| len.checked_mul(axis));
        match len.and_then(|len| (len as u64).checked_mul(storage.bits.into())) {
            Some(bits) if bits % 8 == 0 => {
                Ok(Self { name: name.into(), storage, shape: shape.into(), offset, bytes: bits / 8 })
            }
            Some(_) => Err(format!("{shape:?} elements of {} do not fill whole bytes", storage.name)),
            None => Err(format!("the shape {shape:?} is too large")),
        }
    }

    fn described(name: &str, description: &Description<'_>) -> Result<Self, String> {
        let Description { dtype, shape, data_offsets: [start, end] } = description;
        let storage = Storage::named(dtype).ok_or_else(|| format!("`{dtype}` is no type that this castiron knows"))?;
        let entry = Self::new(name, storage, shape, *start)?;
        if end.checked_sub(*start) != Some(entry.bytes) {
            return Err(format!(
                "{shape:?} of {dtype} takes {} bytes, but its offsets are {start}..{end}",
                entry.bytes
            ));
        }
        Ok(entry)
    }

    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }
}

impl Header {
    /// Reads and checks the header of a file of `size` bytes.
    pub fn read(path: &Path, size: u64) -> Result<Self> {
        let mut file = BufReader::new(File::open(path).doing("open", path)?);
        let mut start = Vec::new();
        file.by_ref().take(16).read_to_end(&mut start).doing("read", path)?;
        let length = match start.split_first_chunk() {
            Some((&length, json)) if json.trim_ascii_start().first().is_none_or(|&first| first == b'{') => {
                u64::from_le_bytes(length)
            }
            _ => return Err(Error::input(path, format!("is not a safetensors file: {}", identify(&start)))),
        };
        if length > LONGEST {
            let reason = format!("is not a safetensors file: it claims a header of {length} bytes, over {LONGEST}");
            return Err(Error::input(path, reason));
        }
        let truncated = |part, needed: u64| {
            Error::input(
                path,
                format!("is truncated: it has {size} bytes and its {part} needs {needed}; fetch it again"),
            )
        };
        let data_start = 8 + length;
        if data_start > size {
            return Err(truncated("header", data_start));
        }
        let damaged = |reason: String| Error::input(path, format!("has a damaged header: {reason}"));
        let mut json = serde_json::Deserializer::from_reader(BufReader::new(start[8..].chain(file).take(length)));
        let header = json.deserialize_map(HeaderVisitor { data_start }).and_then(|header| json.end().map(|()| header));
        let header = header.map_err(|error| damaged(error.to_string()))?;
        match data_start.saturating_add(header.check_layout().map_err(damaged)?) {
            end if end > size => Err(truncated("data", end)),
            end if end < size => Err(damaged(format!("no tensor covers the last {} bytes of the file", size - end))),
            _ => Ok(header),
        }
    }

    /// Checks that the tensors tile the data, and gives its size.
    fn check_layout(&self) -> Result<u64, String> {
        if let Some(name) = repeated(self.tensors.iter().map(|entry| &*entry.name)) {
            return Err(format!("`{name}` occurs twice"));
        }
        let (mut end, mut previous) = (0, "");
        for Entry { name, offset, bytes, .. } in data_order(&self.tensors).into_iter().map(|at| &self.tensors[at]) {
            if *offset < end {
                return Err(format!("`{name}` starts at {offset} and overlaps `{previous}`, which ends at {end}"));
            } else if *offset > end {
                return Err(format!("no tensor covers the bytes {end}..{offset} before `{name}`"));
            }
            (end, previous) = (offset + bytes, name);
        }
        Ok(end)
    }

    /// Lays tensors out in the order of their present offsets, or widest type first if that would misalign one.
    /// Also gives the bytes that precede the data.
    pub fn lay_out(mut tensors: Vec<Entry>, metadata: Option<Object<String>>) -> Result<(Self, Vec<u8>), String> {
        let mut order = data_order(&tensors);
        if !pack(&mut tensors, &order) {
            order.sort_by_key(|&at| Reverse(tensors[at].storage.alignment()));
            pack(&mut tensors, &order);
        }
        let header = Self { tensors, metadata, data_start: 0 };
        let mut bytes = vec![0; 8];
        serde_json::to_writer(&mut bytes, &header).map_err(|error| error.to_string())?;
        bytes.resize(bytes.len().next_multiple_of(8), b' ');
        let length = bytes.len() as u64 - 8;
        if length > LONGEST {
            return Err(format!("its header would take {length} bytes, over the format's {LONGEST}; shard the input"));
        }
        bytes[..8].copy_from_slice(&length.to_le_bytes());
        Ok((Self { data_start: 8 + length, ..header }, bytes))
    }

    pub fn data_bytes(&self) -> u64 {
        self.tensors.iter().map(|entry| entry.bytes).sum()
    }

    pub fn file_bytes(&self) -> u64 {
        self.data_start + self.data_bytes()
    }
}

/// The tensors' indices, in the order in which their data lies.
fn data_order(tensors: &[Entry]) -> Vec<usize> {
    let mut order: Vec<_> = (0..tensors.len()).collect();
    order.sort_by_key(|&at| (tensors[at].offset, tensors[at].bytes > 0));
    order
}

/// Puts each tensor right after the one before, and tells whether all are then aligned.
fn pack(tensors: &mut [Entry], order: &[usize]) -> bool {
    let mut end = 0;
    for &at in order {
        tensors[at].offset = end;
        end += tensors[at].bytes;
    }
    tensors.iter().all(|entry| entry.offset.is_multiple_of(entry.storage.alignment()))
}

/// What a file that starts so is, if not safetensors.
fn identify(start: &[u8]) -> &'static str {
    const PYTORCH: &str = "it looks like a PyTorch or NumPy file; save it with the safetensors library first";
    const SIGNATURES: &[(&[u8], &str)] = &[
        (b"version https:", "it is a Git LFS pointer; run `git lfs pull`"),
        (b"PK\x03\x04", PYTORCH),
        (b"\x80\x02", PYTORCH),
        (b"\x93NUMPY", PYTORCH),
        (b"GGUF", "it is a GGUF file"),
        (b"\x89HDF", "it is an HDF5 file"),
        (b"\x1f\x8b", "it is compressed with gzip"),
        (b"<", "it looks like a web page; download the file itself"),
        (b"{", "it looks like JSON; the name of an index must end in `.json`"),
    ];
    match SIGNATURES.iter().find(|(signature, _)| start.starts_with(signature)) {
        Some((_, what)) => what,
        None if start.is_empty() => "it is empty",
        None => "it does not start with a length and a JSON header",
    }
}

impl Serialize for Header {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        if let Some(metadata) = &self.metadata {
            map.serialize_entry(METADATA, metadata)?;
        }
        for Entry { name, storage, shape, offset, bytes } in &self.tensors {
            let data_offsets = [*offset, offset + bytes];
            map.serialize_entry(
                name,
                &Description { dtype: storage.name.into(), shape: shape[..].into(), data_offsets },
            )?;
        }
        map.end()
    }
}

struct HeaderVisitor {
    data_start: u64,
}

impl<'de> Visitor<'de> for HeaderVisitor {
    type Value = Header;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object of tensors")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Header, A::Error> {
        let (mut tensors, mut metadata) = (Vec::new(), None);
        while let Some(name) = map.next_key::<String>()? {
            if name != METADATA {
                let entry = Entry::described(&name, &map.next_value()?);
                tensors.push(entry.map_err(|reason| de::Error::custom(format!("in `{name}`, {reason}")))?);
            } else if metadata.replace(map.next_value()?).is_some() {
                return Err(de::Error::duplicate_field(METADATA));
            }
        }
        Ok(Header { tensors, metadata: metadata.flatten(), data_start: self.data_start })
    }
}
