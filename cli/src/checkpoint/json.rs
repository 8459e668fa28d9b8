//! JSON objects whose keys keep their order and may not repeat.

use serde::de::{self, Deserialize, Deserializer, MapAccess, Visitor};
use serde::{Serialize, Serializer};
use std::{collections::HashSet, fmt, marker::PhantomData};

#[derive(Clone)]
pub struct Object<V>(pub Vec<(String, V)>);

impl<V> Object<V> {
    pub fn get(&self, key: &str) -> Option<&V> {
        self.0.iter().find(|(own, _)| own == key).map(|(_, value)| value)
    }

    /// Replaces the key's value where it stands, or adds it at the end.
    pub fn set(&mut self, key: &str, value: V) {
        match self.0.iter_mut().find(|(own, _)| own == key) {
            Some((_, old)) => *old = value,
            None => self.0.push((key.into(), value)),
        }
    }
}

impl<V> Default for Object<V> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

/// The first key that occurs a second time.
pub fn repeated<'a>(mut keys: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let mut seen = HashSet::with_capacity(keys.size_hint().0);
    keys.find(|&key| !seen.insert(key))
}

impl<V: Serialize> Serialize for Object<V> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(key, value)| (key, value)))
    }
}

impl<'de, V: Deserialize<'de>> Deserialize<'de> for Object<V> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(ObjectVisitor(PhantomData))
    }
}

struct ObjectVisitor<V>(PhantomData<V>);

impl<'de, V: Deserialize<'de>> Visitor<'de> for ObjectVisitor<V> {
    type Value = Object<V>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Object<V>, A::Error> {
        let entries = std::iter::from_fn(|| map.next_entry().transpose()).collect::<Result<Vec<(String, V)>, _>>()?;
        match repeated(entries.iter().map(|(key, _)| key.as_str())) {
            Some(key) => Err(de::Error::custom(format!("`{key}` occurs twice"))),
            None => Ok(Object(entries)),
        }
    }
}
