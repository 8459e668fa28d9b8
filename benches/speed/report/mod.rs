//! Showing results: on the terminal as they come, and at the end as files.

mod page;
mod summary;
mod svg;
mod table;

use crate::options::Options;
use crate::record::{Row, Run, Section};
use crate::{Result, targets};
use std::path::Path;
use summary::Miss;

pub fn print_heading(section: &Section, has_counts: bool) {
    println!("\n{}: {}", section.device, section.hardware);
    if !section.peers.is_empty() {
        println!("peers: {}", section.peers.join(", "));
    }
    section.notes.iter().for_each(|note| println!("{note}"));
    println!("{}", table::headings(has_counts));
}

/// The run so far, whose last section is being measured. It is saved after each row, so a run that is cut off keeps them.
pub struct Journal<'a> {
    run: &'a mut Run,
    folder: &'a Path,
}

impl<'a> Journal<'a> {
    pub fn new(run: &'a mut Run, section: Section, options: &'a Options) -> Self {
        run.sections.push(section);
        Self { run, folder: &options.out }
    }

    pub fn section(&mut self) -> &mut Section {
        self.run.sections.last_mut().expect("`new` adds one")
    }

    pub fn note(&mut self, note: String) {
        println!("{note}");
        self.section().notes.push(note);
    }

    /// Judges a row, prints it and keeps it.
    pub fn add(&mut self, mut row: Row, outcome: Result<()>) -> Result<()> {
        row.failure = outcome.err().map(|error| error.to_string());
        row.targets = targets::judge(&row, self.section());
        println!("{}", table::line(&row));
        self.section().rows.push(row);
        self.run.save(self.folder)
    }
}

pub fn publish(run: &Run, options: &Options) -> Result<()> {
    for section in &run.sections {
        if !options.from.is_empty() {
            print_heading(section, section.rows.iter().any(|row| row.counts.is_some()));
            section.rows.iter().for_each(|row| println!("{}", table::line(row)));
        }
    }
    for section in &run.sections {
        println!("\n{}: {}", section.device, tally(section));
        targets::means(section).iter().for_each(|mean| println!("  {mean}"));
        summary::counted(section).iter().for_each(|line| println!("  {line}"));
        for Miss { work, targets, found } in summary::misses(section) {
            println!("  MISSED {work}: {targets} (is {found})");
        }
        summary::pairs_missed(section).iter().for_each(|line| println!("  {line}"));
        differences(section).iter().for_each(|line| println!("  * {line}"));
    }
    run.save(&options.out)?;
    for section in &run.sections {
        let charts = [
            ("summary", svg::headlines(section)),
            ("peers", svg::bars(section, |_| true)),
            ("pairs", svg::heat_map(section)),
        ];
        for (name, svg) in charts.into_iter().filter_map(|(name, svg)| Some((name, svg?))) {
            std::fs::write(options.out.join(chart_file(section, name)), svg)?;
        }
    }
    println!("\nresults are in {}", options.out.display());
    match &options.page {
        Some(file) => page::rewrite(file, run).map_err(|error| format!("{}: {error}", file.display()).into()),
        None => Ok(()),
    }
}

fn chart_file(section: &Section, name: &str) -> String {
    format!("{}-{name}.svg", section.device.trim_end_matches(":0").replace(':', "-"))
}

fn tally(section: &Section) -> String {
    let failed = section.rows.iter().filter(|row| row.failure.is_some()).count();
    let overall = Vec::from_iter(targets::means(section).iter().filter_map(targets::Mean::verdict));
    let verdicts: Vec<_> = section.rows.iter().flat_map(|row| &row.targets).chain(&overall).collect();
    let met = verdicts.iter().filter(|verdict| verdict.is_met).count();
    let rows = format!("{} rows correct, {failed} failed", section.rows.len() - failed);
    if verdicts.is_empty() { rows } else { format!("{rows}; {met} of {} targets met", verdicts.len()) }
}

/// Where peers' results depart from castiron's, once for each library and row name.
fn differences(section: &Section) -> Vec<String> {
    let mut seen = std::collections::HashSet::new();
    let pairs = section.rows.iter().flat_map(|row| row.peers.iter().map(move |peer| (row, peer)));
    pairs
        .filter(|(row, peer)| peer.differs.is_some() && seen.insert((&row.name, &peer.library)))
        .filter_map(|(row, peer)| Some(format!("{}: {} {}", row.name, peer.library, peer.differs.as_ref()?)))
        .collect()
}
