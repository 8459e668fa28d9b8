//! A launch's cases, by their keys.

use super::case::Case;
use rustc_hash::FxHashMap;
use std::collections::VecDeque;

/// Of the cases that were not planned in advance. The oldest goes first.
const MAX_LATE_CASES: usize = 1 << 10;

#[derive(Default)]
pub(super) struct Cases {
    /// Of two keys with one hash, the later takes the place of the earlier.
    by_hash: FxHashMap<u64, (Box<[usize]>, Case)>,
    late_hashes: VecDeque<u64>,
}

/// Cheaper than hashing the key's bytes.
#[inline(always)]
fn hash(key: &[usize]) -> u64 {
    key.iter().fold(0, |hash: u64, &word| hash.wrapping_mul(0x9e37_79b9_7f4a_7c15).wrapping_add(word as u64))
}

impl Cases {
    pub fn is_empty(&self) -> bool {
        self.by_hash.is_empty()
    }

    #[inline(always)]
    pub fn get_mut(&mut self, key: &[usize]) -> Option<&mut Case> {
        self.by_hash.get_mut(&hash(key)).filter(|(known, _)| **known == *key).map(|(_, case)| case)
    }

    pub fn insert(&mut self, key: &[usize], case: Case) {
        self.by_hash.insert(hash(key), (key.into(), case));
    }

    pub fn insert_late(&mut self, key: &[usize], case: Case) {
        if self.late_hashes.len() == MAX_LATE_CASES {
            self.late_hashes.pop_front().and_then(|oldest| self.by_hash.remove(&oldest));
        }
        self.late_hashes.push_back(hash(key));
        self.insert(key, case);
    }
}
