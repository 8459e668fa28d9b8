//! Host memory on huge pages, as castiron's large tensors and NumPy's arrays have. The Rust peers use it too.

const HUGE_PAGE: usize = 2 << 20;

#[derive(Default)]
pub struct HostBuffer {
    memory: Vec<u8>,
    start: usize,
}

impl HostBuffer {
    /// At least `bytes` long, with every page touched.
    pub fn new(bytes: usize) -> Self {
        let mut memory = Vec::<u8>::with_capacity(bytes + HUGE_PAGE);
        let start = memory.as_ptr().align_offset(HUGE_PAGE);
        #[cfg(target_os = "linux")]
        // SAFETY: the range lies within the allocation, and the advice leaves its contents alone.
        unsafe {
            libc::madvise(memory.as_mut_ptr().add(start).cast(), bytes, libc::MADV_HUGEPAGE)
        };
        memory.resize(start + bytes, 1);
        Self { memory, start }
    }

    pub fn bytes(&mut self) -> &mut [u8] {
        &mut self.memory[self.start..]
    }
}
