//! What the simulator counts in one call of a row. It predicts which rows a GPU will find slow.

use crate::Result;
use castiron::Device;
use serde::{Deserialize, Serialize};
use std::io::{Seek, SeekFrom};

/// Past these, a large row is not expected to reach the speed of a copy.
pub const MOST_INSTRUCTIONS: f64 = 8.0;
pub const MOST_SECTORS: f64 = 1.7;

const WARP: f64 = 32.0;
const SECTOR_BYTES: f64 = 32.0;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Counts {
    pub launches: usize,
    /// Of all launches together.
    pub blocks: u64,
    /// Executed PTX instructions for each byte that the work must move.
    pub instructions: f64,
    /// The bytes of the sectors that each request touches, for each of those. No cache is modelled.
    pub sectors: f64,
}

#[derive(Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
enum Event {
    Launch {
        grid: [u64; 3],
        warp_instructions: f64,
        loads: Traffic,
        stores: Traffic,
    },
    #[serde(other)]
    Other,
}

#[derive(Deserialize)]
struct Traffic {
    sectors: f64,
}

impl Counts {
    pub fn is_costly(&self) -> bool {
        self.instructions > MOST_INSTRUCTIONS || self.sectors > MOST_SECTORS
    }

    /// Of what `call` queues, which must move at least `bytes`.
    pub fn of<T>(device: &Device, bytes: usize, call: impl FnOnce() -> Result<T>) -> Result<Self> {
        let path = std::env::var_os("CUDASIM_LOG").ok_or("--count needs CUDASIM_LOG; scripts/count-kernels sets it")?;
        device.synchronize()?;
        let mut log = std::fs::File::open(path)?;
        log.seek(SeekFrom::End(0))?;
        call()?;
        device.synchronize()?;
        let mut counts = Self { launches: 0, blocks: 0, instructions: 0.0, sectors: 0.0 };
        for line in std::io::read_to_string(log)?.lines() {
            if let Event::Launch { grid, warp_instructions, loads, stores } = serde_json::from_str(line)? {
                counts.launches += 1;
                counts.blocks += grid.iter().product::<u64>();
                counts.instructions += warp_instructions * WARP / bytes as f64;
                counts.sectors += (loads.sectors + stores.sectors) * SECTOR_BYTES / bytes as f64;
            }
        }
        Ok(counts)
    }
}
