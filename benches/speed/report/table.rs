//! A row as the cells of a table.

use crate::options::size_name;
use crate::record::{Group, Peer, Row};
use crate::timing::Spread;

pub const HEADINGS: [&str; 8] = ["work", "size", "GB/s", "spread", "copy", "× copy", "targets", "peers"];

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
        (Group::Latency, time) if time < 1e-3 => format!("{} µs", three_figures(time * 1e6)),
        (Group::Latency, time) => format!("{} ms", three_figures(time * 1e3)),
        _ => three_figures(row.gigabytes_per_second(seconds)),
    }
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
        row.name.clone(),
        size_name(row.elements),
        row.seconds.map(|seconds| speed(row, &seconds)).unwrap_or_default(),
        row.seconds.map(|seconds| format!("±{:.0}%", 100.0 * seconds.noise())).unwrap_or_default(),
        row.baseline.map(|baseline| speed(row, &baseline.seconds)).unwrap_or_default(),
        row.ratio().map(|ratio| format!("{ratio:.2}")).unwrap_or_default(),
        targets.join(", "),
        peers.join(", "),
    ]
}

pub fn aligned([work, size, speed, spread, copy, ratio, targets, peers]: &[String; 8]) -> String {
    format!("{work:<34}{size:>6}{speed:>9}{spread:>7}{copy:>9}{ratio:>7}  {targets:<39} {peers}").trim_end().into()
}
