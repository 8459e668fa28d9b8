//! A row as the cells of a table.

use crate::options::size_name;
use crate::record::{Group, Peer, Row};
use crate::timing::Spread;

const HEADINGS: [&str; 8] = ["work", "size", "GB/s", "spread", "copy", "× copy", "targets", "peers"];
const COUNT_HEADINGS: [&str; 7] = ["work", "size", "launches", "blocks", "instructions", "sectors", ""];

pub fn three_figures(value: f64) -> String {
    format!(
        "{value:.*}",
        if value >= 100.0 {
            0
        } else if value >= 10.0 {
            1
        } else {
            2
        }
    )
}

fn speed(row: &Row, seconds: &Spread) -> String {
    match (row.group, seconds.median) {
        (Group::Latency | Group::SmallLayer, time) if time < 1e-3 => format!("{} µs", three_figures(time * 1e6)),
        (Group::Latency | Group::SmallLayer, time) => format!("{} ms", three_figures(time * 1e3)),
        _ => three_figures(row.gigabytes_per_second(seconds)),
    }
}

fn name(row: &Row) -> String {
    format!("{}{}", row.name, if row.is_cut { " (cut)" } else { "" })
}

pub fn cells(row: &Row) -> [String; 8] {
    let (targets, peers): (Vec<_>, Vec<_>) = match (&row.failure, row.seconds) {
        (Some(failure), _) => (vec![format!("FAILED: {failure}")], Vec::new()),
        (_, None) => (vec!["checked".into()], row.peers.iter().map(Peer::label).collect()),
        _ => (
            row.targets
                .iter()
                .map(|verdict| format!("{} {}", verdict.target, if verdict.is_met { "met" } else { "MISSED" }))
                .collect(),
            row.ranked_peers()
                .iter()
                .map(|(peer, timing)| format!("{} {}", peer.label(), speed(row, &timing.seconds)))
                .collect(),
        ),
    };
    [
        name(row),
        size_name(row.elements),
        row.seconds.map(|seconds| speed(row, &seconds)).unwrap_or_default(),
        row.seconds.map(|seconds| format!("±{:.0}%", 100.0 * seconds.noise())).unwrap_or_default(),
        row.baseline.map(|baseline| speed(row, &baseline.seconds)).unwrap_or_default(),
        row.ratio().map(|ratio| format!("{ratio:.2}")).unwrap_or_default(),
        targets.join(", "),
        peers.join(", "),
    ]
}

pub fn headings(has_counts: bool) -> String {
    if has_counts { aligned_counts(&COUNT_HEADINGS.map(String::from)) } else { aligned(&HEADINGS.map(String::from)) }
}

/// For the terminal.
pub fn line(row: &Row) -> String {
    let Some(counts) = row.counts else { return aligned(&cells(row)) };
    aligned_counts(&[
        name(row),
        size_name(row.elements),
        counts.launches.to_string(),
        counts.blocks.to_string(),
        format!("{:.1}", counts.instructions),
        format!("{:.2}", counts.sectors),
        if counts.is_costly() { "!" } else { "" }.into(),
    ])
}

fn aligned_counts([work, size, launches, blocks, instructions, sectors, mark]: &[String; 7]) -> String {
    format!("{work:<42}{size:>6}{launches:>10}{blocks:>8}{instructions:>14}{sectors:>9} {mark}").trim_end().into()
}

fn aligned([work, size, speed, spread, copy, ratio, targets, peers]: &[String; 8]) -> String {
    format!("{work:<42}{size:>6}{speed:>9}{spread:>7}{copy:>9}{ratio:>7}  {targets:<39} {peers}").trim_end().into()
}
