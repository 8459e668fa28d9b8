//! The charts. They bring their own background, so that they read the same on light and dark pages.

use super::table::three_figures;
use crate::options::size_name;
use crate::record::{Group, Row, Section};
use castiron::DType;

const INK: &str = "#1f2328";
const FAINT_INK: &str = "#656d76";
const OURS: &str = "#c2410c";
const THEIRS: &str = "#a3adb8";

/// The rows of the short chart, which is for a README.
const HEADLINES: [&str; 10] = [
    "cast f32 to bf16",
    "cast f32 to f8e4m3",
    "cast f8e4m3 to bf16",
    "clip f32",
    "transpose f32",
    "nchw-nhwc c3 u8 to f32",
    "fused scale-clip f32 to f8e4m3",
    "quantize bf16 to mxfp8",
    "reduce rms_norm 4096",
    "reduce softmax 4096",
];

struct Canvas(String);

impl Canvas {
    fn new(title: &str, subtitle: &str) -> Self {
        let mut canvas = Self(String::new());
        canvas.text([16.0, 28.0], r#"font-size="16" font-weight="bold""#, INK, title);
        canvas.text([16.0, 47.0], "", FAINT_INK, subtitle);
        canvas
    }

    fn text(&mut self, [x, y]: [f64; 2], style: &str, colour: &str, text: &str) {
        let text = text.replace('&', "&amp;").replace('<', "&lt;");
        self.0 += &format!("<text x=\"{x:.0}\" y=\"{y:.0}\" fill=\"{colour}\" {style}>{text}</text>\n");
    }

    fn rectangle(&mut self, [x, y]: [f64; 2], [width, height]: [f64; 2], colour: &str) {
        self.0 += &format!(
            "<rect x=\"{x:.0}\" y=\"{y:.0}\" width=\"{width:.1}\" height=\"{height:.0}\" fill=\"{colour}\"/>\n"
        );
    }

    fn finish(self, [width, height]: [f64; 2]) -> String {
        format!(
            "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{width:.0}\" height=\"{height:.0}\" \
             viewBox=\"0 0 {width:.0} {height:.0}\" font-family=\"Helvetica, Arial, sans-serif\" font-size=\"12\">\n\
             <rect width=\"100%\" height=\"100%\" fill=\"#fff\"/>\n{}</svg>\n",
            self.0
        )
    }
}

/// The timed rows of some groups, at the largest size that has any.
fn largest(section: &Section, is_shown: impl Fn(&Row) -> bool) -> Vec<&Row> {
    let mut rows: Vec<_> = section.rows.iter().filter(|row| row.baseline.is_some() && is_shown(row)).collect();
    let len = rows.iter().map(|row| row.elements).max();
    rows.retain(|row| Some(row.elements) == len);
    rows
}

pub fn headlines(section: &Section) -> Option<String> {
    bars(section, |row| HEADLINES.contains(&row.name.as_str()))
}

/// Each row beside its two fastest peers, as a share of the plain copy's speed.
pub fn bars(section: &Section, is_shown: impl Fn(&Row) -> bool) -> Option<String> {
    const LEFT: f64 = 220.0;
    const LENGTH: f64 = 440.0;
    const TOP: f64 = 80.0;
    const BAR: f64 = 13.0;
    let rows = largest(section, |row| {
        !matches!(row.group, Group::OtherPair | Group::Transfer | Group::Latency)
            && !row.group.has_given_shapes()
            && is_shown(row)
    });
    let title = format!("GB/s read and written, at {} elements", size_name(rows.first()?.elements));
    let mut canvas =
        Canvas::new(&title, &format!("{}. Longer is faster; * marks a different result.", section.hardware));
    let bars_of = |row: &Row| -> Option<Vec<(String, f64, &str)>> {
        let (ratio, speed) = (row.ratio()?, |seconds| three_figures(row.gigabytes_per_second(&seconds)));
        let peers = row.ranked_peers().into_iter().take(2).map(|(peer, timing)| {
            (format!("{} {}", speed(timing.seconds), peer.label()), ratio / timing.speedup.median, THEIRS)
        });
        Some(std::iter::once((format!("{} castiron", speed(row.seconds?)), ratio, OURS)).chain(peers).collect())
    };
    let groups: Vec<_> = rows.iter().filter_map(|row| Some((&row.name, bars_of(row)?))).collect();
    let scale = LENGTH / groups.iter().flat_map(|group| &group.1).map(|bar| bar.1).fold(1.0, f64::max);
    let bottom = TOP + groups.iter().map(|group| group.1.len() as f64 * BAR + 9.0).sum::<f64>();
    canvas.rectangle([LEFT + scale, TOP - 6.0], [1.0, bottom - TOP], "#d0d7de");
    canvas.text([LEFT + scale, TOP - 10.0], r#"text-anchor="middle" font-size="11""#, FAINT_INK, "plain copy");
    let mut y = TOP;
    for (name, bars) in groups {
        canvas.text([LEFT - 8.0, y + 10.0], r#"text-anchor="end""#, INK, name);
        for (label, ratio, colour) in bars {
            canvas.rectangle([LEFT, y], [ratio * scale, BAR - 2.0], colour);
            let ink = if colour == OURS { OURS } else { FAINT_INK };
            canvas.text([LEFT + ratio * scale + 5.0, y + 10.0], r#"font-size="11""#, ink, &label);
            y += BAR;
        }
        y += 9.0;
    }
    Some(canvas.finish([LEFT + LENGTH + 130.0, bottom + 8.0]))
}

/// White for a standstill, through to deep blue for the speed of a copy.
fn shade(ratio: f64) -> String {
    let [red, green, blue] = [(247.0, 8.0), (251.0, 69.0), (255.0, 148.0)]
        .map(|(slow, fast): (f64, f64)| (slow + (fast - slow) * (ratio / 1.2).min(1.0)) as u8);
    format!("#{red:02x}{green:02x}{blue:02x}")
}

/// Every cast's speed as a percentage of the plain copy's. `None` unless the run had `--all-pairs`.
pub fn heat_map(section: &Section) -> Option<String> {
    const CELL: [f64; 2] = [30.0, 24.0];
    const CORNER: [f64; 2] = [96.0, 128.0];
    let len = largest(section, |row| row.group == Group::OtherPair).first()?.elements;
    let title = format!("Every cast, as a percentage of a plain copy's speed, at {} elements", size_name(len));
    let mut canvas = Canvas::new(
        &title,
        &format!("{}. From the row's type to the column's; orange misses a target.", section.hardware),
    );
    let corner = |column: usize, line: usize| [CORNER[0] + column as f64 * CELL[0], CORNER[1] + line as f64 * CELL[1]];
    for (line, from) in DType::ALL.iter().enumerate() {
        let [x, y] = corner(line, line);
        canvas.text([CORNER[0] - 6.0, y + 16.0], r#"text-anchor="end""#, INK, from.name());
        let label = [x + 16.0, CORNER[1] - 6.0];
        canvas.text(label, &format!(r#"transform="rotate(-55 {} {})""#, label[0], label[1]), INK, from.name());
        for (column, to) in DType::ALL.iter().enumerate() {
            let row = section.row(&format!("cast {from} to {to}"), len);
            let Some((row, ratio)) = row.and_then(|row| Some((row, row.ratio()?))) else { continue };
            let [x, y] = corner(column, line);
            let misses = row.targets.iter().any(|verdict| !verdict.is_met);
            canvas.rectangle([x, y], CELL.map(|side| side - 1.0), &if misses { OURS.into() } else { shade(ratio) });
            let ink = if misses || ratio > 0.65 { "#fff" } else { INK };
            canvas.text(
                [x + 14.5, y + 16.0],
                r#"text-anchor="middle" font-size="11""#,
                ink,
                &format!("{:.0}", 100.0 * ratio),
            );
        }
    }
    let [right, bottom] = corner(DType::ALL.len(), DType::ALL.len());
    Some(canvas.finish([right + 24.0, bottom + 16.0]))
}
