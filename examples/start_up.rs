//! Shows, through the `log` crate, what a first call does: finding NVRTC, planning, and compiling or reading the disk
//! cache. Run it twice: the second run compiles nothing.

use castiron::{Device, Order, Tensor, f16};
use std::time::Instant;

struct Printer;

impl log::Log for Printer {
    fn enabled(&self, metadata: &log::Metadata<'_>) -> bool {
        metadata.target().starts_with("castiron")
    }

    fn log(&self, record: &log::Record<'_>) {
        if self.enabled(record.metadata()) {
            println!("{:5} {}", record.level(), record.args());
        }
    }

    fn flush(&self) {}
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    log::set_logger(&Printer).map_err(|error| error.to_string())?;
    log::set_max_level(log::LevelFilter::Trace);

    let device = Device::auto();
    let x = Tensor::from_vec(vec![1.5f32; 64 * 64], [64, 64])?.to_device(&device)?.transpose(0, 1)?;
    for call in ["first", "second"] {
        let start = Instant::now();
        let y = x.lazy().cast::<f16>().eval_ordered(Order::RowMajor)?;
        println!("the {call} call returned after {:?}", start.elapsed());
        assert_eq!(y.to_vec()?, [f16::from_f32(1.5); 64 * 64]);
    }
    Ok(())
}
