//! A section in short: a line for each kind of work, and one for each row that misses a target.

use crate::counts::{MOST_INSTRUCTIONS, MOST_SECTORS};
use crate::options::size_name;
use crate::record::{Group, Row, Section, Verdict};
use crate::targets::{self, geometric_mean};

pub const HEADINGS: [&str; 6] = ["Work", "Rows", "× copy", "Least", "× fastest peer", "Targets met"];

/// A row's kind of work, and that kind's place in the table.
fn kind_of(row: &Row) -> Option<(usize, String)> {
    let sized = |name| format!("{name}, {}", size_name(row.elements));
    Some(match row.group {
        Group::Cast | Group::Clip | Group::Misaligned | Group::Allocating => (0, sized("Casts and clip")),
        Group::Layout => (1, sized("Transposes and other layouts")),
        Group::Fused => (2, sized("Fused chains")),
        Group::Quantize => (3, sized("Quantising and dequantising")),
        Group::Reduce => (4, sized("Norms, softmax and sums")),
        Group::Model => (5, "Shapes from models".into()),
        Group::Hptt => (6, format!("HPTT's permutations, {}", row.name.split(' ').nth(1)?)),
        Group::Layer | Group::List => (7, "A transformer's work, large".into()),
        Group::SmallLayer => (8, "A transformer's work, 1 to 256 tokens".into()),
        Group::Transfer => (9, sized("Transfers")),
        Group::OtherPair | Group::Latency => return None,
    })
}

/// Speeds are geometric means. That over the peers says how many rows have any, if not all do.
pub fn kinds(section: &Section) -> Vec<[String; 6]> {
    let mut kinds: Vec<((usize, String), Vec<&Row>)> = Vec::new();
    let timed = section.rows.iter().filter(|row| row.ratio().is_some() && !row.is_cut);
    for (kind, row) in timed.filter_map(|row| Some((kind_of(row)?, row))) {
        match kinds.iter_mut().find(|known| known.0 == kind) {
            Some(known) => known.1.push(row),
            None => kinds.push((kind, vec![row])),
        }
    }
    kinds.sort_by_key(|kind| kind.0.0);
    let line = |((_, name), rows): ((usize, String), Vec<&Row>)| {
        let figure = |value: Option<f64>| value.map(|value| format!("{value:.2}")).unwrap_or_default();
        let ratios = Vec::from_iter(rows.iter().filter_map(|row| row.ratio()));
        let leads = Vec::from_iter(rows.iter().filter_map(|row| Some(row.ranked_peers().first()?.1.speedup.median)));
        let with_peers =
            if (1..rows.len()).contains(&leads.len()) { format!(" in {}", leads.len()) } else { String::new() };
        let verdicts = Vec::from_iter(rows.iter().flat_map(|row| &row.targets));
        let met = verdicts.iter().filter(|verdict| verdict.is_met).count();
        [
            name,
            rows.len().to_string(),
            figure(geometric_mean(&ratios)),
            figure(ratios.iter().copied().reduce(f64::min)),
            figure(geometric_mean(&leads)) + &with_peers,
            if verdicts.is_empty() { String::new() } else { format!("{met} of {}", verdicts.len()) },
        ]
    };
    kinds.into_iter().map(line).collect()
}

pub struct Miss {
    pub work: String,
    pub targets: String,
    /// For each target, in its units.
    pub found: String,
}

impl Miss {
    fn of(work: String, verdicts: &[Verdict]) -> Option<Self> {
        let missed = verdicts.iter().filter(|verdict| !verdict.is_met);
        let (targets, found): (Vec<_>, Vec<_>) =
            missed.map(|verdict| (verdict.target.as_str(), format!("{:.3}", verdict.found))).unzip();
        (!targets.is_empty()).then(|| Self { work, targets: targets.join("; "), found: found.join("; ") })
    }
}

/// Wrong results count as misses. The many other casts are left to `pairs_missed`.
pub fn misses(section: &Section) -> Vec<Miss> {
    let of_row = |row: &Row| {
        let has_size = !row.group.has_given_shapes() && row.group != Group::Latency;
        let work = if has_size { format!("{}, {}", row.name, size_name(row.elements)) } else { row.name.clone() };
        match &row.failure {
            Some(failure) => {
                Some(Miss { work, targets: "the right result".into(), found: format!("FAILED: {failure}") })
            }
            None => Miss::of(work, &row.targets).filter(|_| row.group != Group::OtherPair),
        }
    };
    let of_sets =
        targets::means(section).into_iter().filter_map(|mean| Miss::of(mean.name(), mean.verdict().as_slice()));
    of_sets.chain(section.rows.iter().filter_map(of_row)).collect()
}

/// A sentence on the casts that only `--all-pairs` measures.
pub fn pairs_missed(section: &Section) -> Option<String> {
    let pairs = section.rows.iter().filter(|row| row.group == Group::OtherPair);
    let verdicts = Vec::from_iter(pairs.flat_map(|row| row.targets.first()));
    let missed = verdicts.iter().filter(|verdict| !verdict.is_met).count();
    let sentence =
        |first: &&Verdict| format!("{missed} of {} other casts miss their target: {}.", verdicts.len(), first.target);
    verdicts.first().map(sentence)
}

/// A sentence on the simulator's counts.
pub fn counted(section: &Section) -> Option<String> {
    let counts = Vec::from_iter(section.rows.iter().filter_map(|row| row.counts));
    let mean = geometric_mean(&Vec::from_iter(counts.iter().map(|counts| counts.instructions)))?;
    let costly = counts.iter().filter(|counts| counts.is_costly()).count();
    Some(format!(
        "geometric mean {mean:.1} instructions a byte; {costly} of {} rows, marked !, pass {MOST_INSTRUCTIONS} of those or \
         {MOST_SECTORS} times the sectors",
        counts.len()
    ))
}
