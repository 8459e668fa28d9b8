//! Refreshing the measured parts of the docs: a short page that people write, and the page of all rows beside it.
//!
//! A part lies between `<!-- NAME -->` and `<!-- end -->`, and its name starts with a device's, less any index. Parts
//! that the run has no rows for stay as they are.

use super::summary::{self, Miss};
use super::{chart_file, differences, svg, table, tally};
use crate::Result;
use crate::record::{Group, Run, Section};
use std::{ops::Range, path::Path};

const ALL_ROWS: &str = "measurements.md";
const END: &str = "<!-- end -->";

struct Page(String);

impl Page {
    fn part(&self, name: &str) -> Result<Range<usize>> {
        let marker = format!("<!-- {name} -->");
        let start = self.0.find(&marker).ok_or_else(|| format!("it has no {marker}"))? + marker.len();
        Ok(start..start + self.0[start..].find(END).ok_or_else(|| format!("{marker} has no {END}"))?)
    }

    fn replace(&mut self, name: &str, text: &str) -> Result<()> {
        self.0.replace_range(self.part(name)?, &format!("\n{}\n", text.trim()));
        Ok(())
    }

    fn replace_or_add(&mut self, name: &str, text: &str) -> Result<()> {
        if self.part(name).is_err() {
            self.0 += &format!("\n<!-- {name} -->{END}\n");
        }
        self.replace(name, text)
    }
}

pub fn rewrite(file: &Path, run: &Run) -> Result<()> {
    let mut page = Page(std::fs::read_to_string(file)?);
    let (all_rows_file, images) = (file.with_file_name(ALL_ROWS), file.with_file_name("images"));
    let name = file.file_name().unwrap_or_default().display();
    let mut all_rows = Page(match all_rows_file.exists() {
        true => std::fs::read_to_string(&all_rows_file)?,
        false => format!(
            "# Measurements\n\nEvery row of the benchmark, as its `--page` option writes them. [Performance]({name}) has the \
             method, the targets and the misses.\n"
        ),
    });
    let mut charts = Vec::new();
    for section in run.sections.iter().filter(|section| section.rows.iter().any(|row| row.seconds.is_some())) {
        let mut figure = |name: &str, caption: &str, svg: Option<String>| {
            let Some(svg) = svg else { return String::new() };
            charts.push((chart_file(section, name), svg));
            format!("![{caption}](images/{})\n\n", chart_file(section, name))
        };
        let (device, title, origin) = (section.device_kind(), section.title(), origin(section));
        let has = |wanted: fn(Group) -> bool| section.rows.iter().any(|row| wanted(row.group));
        let has_pairs = has(|group| group == Group::OtherPair);
        if has_pairs {
            let map = figure("pairs", "The speed of each cast", svg::heat_map(section));
            let (misses, commands) = (summary::pairs_missed(section).unwrap_or_default(), commands(section, true));
            let text = format!("## {title}: every cast\n\n{origin} {misses}\n\n{commands}{map}");
            all_rows.replace_or_add(&format!("{device} pairs"), &text)?;
        }
        // A run that is only for the heat map has the common casts too.
        if has_pairs && !has(|group| !matches!(group, Group::OtherPair | Group::Cast)) {
            continue;
        }
        let chart = figure("summary", "Some rows beside their fastest peers", svg::headlines(section));
        let kinds = markdown_table(summary::HEADINGS, "|---|--:|--:|--:|--:|--:|", summary::kinds(section));
        page.replace(device, &format!("{origin} {}.\n\n{kinds}{}{chart}", tally(section), latencies(section)))?;
        if section.has_targets() {
            page.replace(&format!("{device} misses"), &misses(section))?;
        }
        let chart = figure("peers", "Each row beside its fastest peers", svg::bars(section, |_| true));
        let text = format!("## {title}\n\n{origin}\n\n{}{}{chart}", commands(section, false), rows(section));
        all_rows.replace_or_add(device, &text)?;
    }
    std::fs::create_dir_all(&images)?;
    charts.into_iter().try_for_each(|(name, svg)| std::fs::write(images.join(name), svg))?;
    std::fs::write(all_rows_file, all_rows.0)?;
    Ok(std::fs::write(file, page.0)?)
}

fn escaped(text: &str) -> String {
    text.replace('\\', "\\\\").replace('*', "\\*").replace('|', "\\|").replace('<', "&lt;").replace('\n', " ")
}

fn markdown_table<const N: usize>(
    headings: [&str; N],
    rule: &str,
    lines: impl IntoIterator<Item = [String; N]>,
) -> String {
    let line = |cells: [String; N]| format!("| {} |\n", cells.map(|cell| escaped(&cell)).join(" | "));
    format!("| {} |\n{rule}\n{}\n", headings.join(" | "), lines.into_iter().map(line).collect::<String>())
}

fn origin(section: &Section) -> String {
    let commit = section.revision.as_deref().map_or("an unknown commit".into(), |hash| format!("commit {hash}"));
    escaped(&format!("{}, at {commit}.", section.hardware))
}

fn commands(section: &Section, are_for_pairs: bool) -> String {
    let is_wanted = |command: &&String| section.commands.len() == 1 || command.contains("--all-pairs") == are_for_pairs;
    format!(
        "```sh\n{}```\n\n",
        section.commands.iter().filter(is_wanted).map(|line| line.clone() + "\n").collect::<String>()
    )
}

fn latencies(section: &Section) -> String {
    let line = |row| {
        let [name, _, ours, _, bare, ..] = table::cells(row);
        [name, ours, bare]
    };
    let rows = section.rows.iter().filter(|row| row.name.starts_with("launch ") && row.seconds.is_some());
    match Vec::from_iter(rows.map(line)) {
        lines if lines.is_empty() => String::new(),
        lines => markdown_table(["Host time", "A warm call", "A bare launch"], "|---|--:|--:|", lines),
    }
}

fn misses(section: &Section) -> String {
    match summary::misses(section) {
        misses if misses.is_empty() => "None.".into(),
        misses => {
            let lines = misses.into_iter().map(|Miss { work, targets, found }| [work, targets, found]);
            markdown_table(["Work", "Target", "Measured"], "|---|---|--:|", lines)
        }
    }
}

fn rows(section: &Section) -> String {
    let mut text = String::new();
    if !section.peers.is_empty() {
        text += &format!("Peers: {}.\n\n", escaped(&section.peers.join(", ")));
    }
    let line = |row| {
        let [work, size, speed, spread, copy, ratio, _, peers] = table::cells(row);
        [work, size, speed, spread, copy, ratio, peers]
    };
    let lines = section.rows.iter().filter(|row| row.group != Group::OtherPair).map(line);
    let headings = ["Work", "Size", "GB/s, or time", "Spread", "Copy", "× copy", "Peers"];
    text += &markdown_table(headings, "|---|--:|--:|--:|--:|--:|---|", lines);
    let differences = String::from_iter(differences(section).iter().map(|line| format!("- {}\n", escaped(line))));
    if !differences.is_empty() {
        text += &format!("\\* Results that differ from castiron's:\n\n{differences}\n");
    }
    text
}
