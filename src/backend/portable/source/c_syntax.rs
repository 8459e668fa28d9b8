//! Respells the declarations of the shared WGSL as OpenCL C. Its statements and expressions are C already.

use super::library::is_word_character;
use crate::error::List;

/// Lines that are C pass through.
pub(super) fn from_wgsl(wgsl: &str) -> String {
    let mut c = String::new();
    let mut lines = wgsl.lines().map(str::trim);
    while let Some(line) = lines.next() {
        if let Some(name) = line.strip_prefix("struct ").and_then(|rest| rest.strip_suffix(" {")) {
            let fields: Vec<_> = lines.by_ref().map_while(|field| field.strip_suffix(',')?.split_once(": ")).collect();
            let members: String = fields.iter().map(|(field, kind)| format!("{kind} {field}; ")).collect();
            let names = List(fields.iter().map(|(field, _)| field));
            c += &format!("typedef struct {{ {members}}} {name};\n#define {name}({names}) (({name}){{{names}}})\n");
        } else if let Some((head, tail)) = line.strip_prefix("fn ").and_then(|rest| rest.split_once(" -> ")) {
            let (result, body) = tail.split_once(' ').unwrap_or((tail, ""));
            c += &format!("static inline __attribute__((always_inline)) {result} {} {body}\n", types_first(head));
        } else {
            // Not `const`: Clang tries to evaluate those, and recurses through the whole chain of nodes for each.
            c += &types_first(&line.replace("let ", "").replace("var ", ""));
            c.push('\n');
        }
    }
    c
}

/// Turns each `name: Type` into `Type name`.
fn types_first(line: &str) -> String {
    let Some((before, after)) = line.split_once(": ") else { return line.into() };
    let (start, name) = before.split_at(before.trim_end_matches(is_word_character).len());
    let (kind, rest) = after.split_at(after.len() - after.trim_start_matches(is_word_character).len());
    format!("{start}{kind} {name}{}", types_first(rest))
}

#[cfg(test)]
mod tests {
    #[test]
    fn declarations_change_and_statements_stay() {
        let wgsl = "struct P {\n a: u32,\n b: bool,\n}\nfn f(p: P, n: i32) -> u32 {\n let x: u32 = p.a;\n return x;\n}";
        let c = "typedef struct { u32 a; bool b; } P;\n#define P(a, b) ((P){a, b})\n\
                 static inline __attribute__((always_inline)) u32 f(P p, i32 n) {\nu32 x = p.a;\nreturn x;\n}\n";
        assert_eq!(super::from_wgsl(wgsl), c);
    }
}
