//! A line of progress, on a terminal only.

use super::{summary::Bytes, workers::lock};
use std::io::{self, IsTerminal, Write};
use std::sync::Mutex;
use std::time::{Duration, Instant};

const INTERVAL: Duration = Duration::from_millis(100);
const BAR: usize = 20;
/// Less than any usual terminal's, as a line that wraps cannot be drawn over.
const WIDTH: usize = 72;

pub struct Progress {
    total: u64,
    start: Instant,
    /// The bytes done, and when to draw next. `None` if nobody is watching.
    state: Option<Mutex<(u64, Instant)>>,
}

impl Progress {
    pub fn new(total: u64) -> Self {
        let start = Instant::now();
        Self { total, start, state: io::stderr().is_terminal().then_some(Mutex::new((0, start))) }
    }

    pub fn advance(&self, bytes: u64) {
        let Some(mut state) = self.state.as_ref().map(lock) else { return };
        let (done, now) = (state.0 + bytes, Instant::now());
        state.0 = done;
        if now < state.1 {
            return;
        }
        state.1 = now + INTERVAL;
        let (share, seconds) = ((done as f64 / self.total as f64).min(1.0), (now - self.start).as_secs_f64());
        let bar = "#".repeat((share * BAR as f64) as usize);
        let (speed, left) = (Bytes((done as f64 / seconds) as u64), (seconds / share - seconds).ceil() as u64);
        let percent = (share * 100.0) as u32;
        draw(&format!(
            "[{bar:BAR$}] {percent:3}% of {}, {speed}/s, {}:{:02} left",
            Bytes(self.total),
            left / 60,
            left % 60
        ));
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.state.is_some() {
            draw("");
        }
    }
}

fn draw(line: &str) {
    // A terminal that has gone away is no reason to stop.
    let _ = io::stderr().write_all(format!("\r{line:WIDTH$.WIDTH$}\r").as_bytes());
}
