//! Picks the functions and structs that a shader uses, since drivers take their time over every line.

use rustc_hash::{FxHashMap, FxHashSet};

/// Top-level WGSL items by name.
pub(super) struct Library {
    items: FxHashMap<&'static str, String>,
}

impl Library {
    pub fn new(files: &[&'static str]) -> Self {
        let mut items = FxHashMap::<_, String>::default();
        let mut current = "";
        for line in files.iter().flat_map(|file| file.lines()) {
            if line.starts_with("fn ") || line.starts_with("struct ") {
                current = words(line).nth(1).unwrap_or_default();
            }
            if !line.is_empty() && !line.trim_start().starts_with("//") {
                items.entry(current).or_default().extend([line, "\n"]);
            }
        }
        Self { items }
    }

    /// All that `code` needs, each item after those that it uses.
    pub fn needed_by(&self, code: &str) -> String {
        let mut text = String::new();
        self.collect(code, &mut FxHashSet::default(), &mut text);
        text
    }

    fn collect(&self, code: &str, seen: &mut FxHashSet<String>, text: &mut String) {
        for name in words(code) {
            if !seen.contains(name) {
                seen.insert(name.into());
                if let Some(item) = self.item(name) {
                    self.collect(&item, seen, text);
                    text.push_str(&item);
                }
            }
        }
    }

    fn item(&self, name: &str) -> Option<String> {
        if let Some(item) = self.items.get(name) {
            return Some(item.clone());
        }
        let (stem, width) = name.rsplit_once('_').filter(|(_, width)| matches!(*width, "32" | "64"))?;
        let generic = self.items.get(format!("{stem}_N").as_str())?;
        let instantiate = |token: &str| match token.trim_end_matches(|c| !is_word_character(c)) {
            "N" => token.replace('N', &format!("{width}u")),
            _ => token.replace("_N", &format!("_{width}")),
        };
        Some(generic.split_inclusive(|c| !is_word_character(c)).map(instantiate).collect())
    }
}

pub(super) fn is_word_character(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_'
}

fn words(code: &str) -> impl Iterator<Item = &str> {
    code.split(|c| !is_word_character(c)).filter(|word| !word.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_used_items_are_kept_and_a_specific_one_beats_a_generic_one() {
        let library =
            Library::new(&["fn a_N() {\n    b_N(N);\n}\n// why\nfn b_N() {}\nfn unused() {}", "fn b_64() { 1 }"]);
        assert_eq!(library.needed_by("a_32()"), "fn b_32() {}\nfn a_32() {\n    b_32(32u);\n}\n");
        assert_eq!(library.needed_by("a_64(a_64())"), "fn b_64() { 1 }\nfn a_64() {\n    b_64(64u);\n}\n");
    }
}
