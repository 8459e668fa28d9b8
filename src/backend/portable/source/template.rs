//! The line-by-line template language of `kernels/portable/README.md`.

use std::fmt::Display;

/// Named values and lists. A flag is a list of one empty scope, or of none.
#[derive(Clone, Default)]
pub(super) struct Scope {
    values: Vec<(&'static str, String)>,
    lists: Vec<(&'static str, Vec<Scope>)>,
}

impl Scope {
    pub fn value(mut self, name: &'static str, value: impl Display) -> Self {
        self.values.push((name, value.to_string()));
        self
    }

    pub fn list(mut self, name: &'static str, members: impl IntoIterator<Item = Self>) -> Self {
        self.lists.push((name, members.into_iter().collect()));
        self
    }

    pub fn flag(self, name: &'static str, is_set: bool) -> Self {
        self.list(name, is_set.then(Self::default))
    }
}

/// Expands the template called `name`, without its comments.
///
/// # Panics
/// If a template uses a name that nothing defines. Templates are part of the crate, so no input can cause that.
pub(super) fn render(name: &str, templates: &[(&str, &str)], scope: &Scope) -> String {
    let mut renderer = Renderer { templates, scopes: vec![scope], text: String::new() };
    renderer.include(name);
    renderer.text
}

type Lines<'a, 'b> = &'a [&'b str];

struct Renderer<'a> {
    templates: &'a [(&'a str, &'a str)],
    /// The innermost is last.
    scopes: Vec<&'a Scope>,
    text: String,
}

impl Renderer<'_> {
    fn include(&mut self, name: &str) {
        let lines = find(self.templates.iter(), name).lines().map(str::trim);
        self.expand(&lines.filter(|line| !line.is_empty() && !line.starts_with("//")).collect::<Vec<_>>());
    }

    fn expand(&mut self, mut lines: Lines<'_, '_>) {
        while let Some((line, rest)) = lines.split_first() {
            lines = rest;
            match line.split_once(' ') {
                Some(("#include", name)) => self.include(name),
                Some(("#each" | "#if", name)) => {
                    let (body, otherwise);
                    (body, otherwise, lines) = split_block(lines);
                    let members = find(self.scopes.iter().rev().flat_map(|&scope| &scope.lists), name);
                    for member in members {
                        self.scopes.push(member);
                        self.expand(body);
                        self.scopes.pop();
                    }
                    if members.is_empty() {
                        self.expand(otherwise);
                    }
                }
                _ => self.substitute(line),
            }
        }
    }

    fn substitute(&mut self, line: &str) {
        let mut parts = line.split('$');
        self.text.extend(parts.next());
        for part in parts {
            let (name, rest) = part.split_at(part.find(|c: char| !c.is_ascii_alphabetic()).unwrap_or(part.len()));
            self.text.extend([find(self.scopes.iter().rev().flat_map(|&scope| &scope.values), name), rest]);
        }
        self.text.push('\n');
    }
}

fn find<'a, T>(mut entries: impl Iterator<Item = &'a (&'a str, T)>, name: &str) -> &'a T {
    &entries.find(|(key, _)| *key == name).unwrap_or_else(|| panic!("a template uses the unknown name `{name}`")).1
}

/// The lines before a block's `#else`, those from there to its `#end`, and those that follow.
fn split_block<'a, 'b>(lines: Lines<'a, 'b>) -> (Lines<'a, 'b>, Lines<'a, 'b>, Lines<'a, 'b>) {
    let (mut depth, mut otherwise) = (0, None);
    for (at, line) in lines.iter().enumerate() {
        match (line.split(' ').next(), depth) {
            (Some("#each" | "#if"), _) => depth += 1,
            (Some("#else"), 0) => otherwise = Some(at),
            (Some("#end"), 0) => {
                let alternative = otherwise.map_or(&[][..], |start| &lines[start + 1..at]);
                return (&lines[..otherwise.unwrap_or(at)], alternative, &lines[at + 1..]);
            }
            (Some("#end"), _) => depth -= 1,
            _ => {}
        }
    }
    panic!("a template lacks an `#end`")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_nest_and_inner_scopes_come_first() {
        let templates =
            [("all", "// note\n#each rows\n#if odd\n#include row\n#else\n$x\n#end\n#end\n$x"), ("row", "a_$x_$y")];
        let rows = (0..2).map(|x| Scope::default().value("x", x).flag("odd", x == 1));
        let scope = Scope::default().value("x", "outer").value("y", 7).list("rows", rows);
        assert_eq!(render("all", &templates, &scope), "0\na_1_7\nouter\n");
    }
}
