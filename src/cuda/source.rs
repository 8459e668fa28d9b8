//! A program as CUDA source, for other code generators.

use crate::backend::cuda::loops;
use crate::error::{Error, Excerpt, Result};
use crate::program::{Kernel, Program};

impl Program {
    /// A self-contained kernel that runs this over contiguous operands on the architecture `arch`, such as 90.
    /// A comment in it says how to launch it, with the [scalars](Self::scalars) as arguments.
    pub fn cuda_source(&self, arch: u32) -> Result<String> {
        loops::program_source(self.elementwise_kernel()?, arch)
    }

    /// A self-contained `__device__` function for one element, to paste into a kernel of your own.
    ///
    /// It takes the inputs, the [scalars](Self::scalars), the element's row-major index for each stochastic cast, and
    /// then the outputs by reference.
    pub fn cuda_device_function(&self, name: &str) -> Result<String> {
        let is_letter = |letter: char| letter.is_ascii_alphabetic() || letter == '_';
        if !name.starts_with(is_letter) || !name.chars().all(|letter| is_letter(letter) || letter.is_ascii_digit()) {
            return Err(Error::Parse { text: Excerpt::new(name), expected: "a C++ identifier" });
        }
        Ok(loops::device_function(self.elementwise_kernel()?, name))
    }

    fn elementwise_kernel(&self) -> Result<&Kernel> {
        let reason =
            "it has reductions, repeats, indexed rows or old values; only plain elementwise programs have one source";
        match self.lowered.kernel.is_shaped() || self.has_olds() {
            true => Err(Error::Program { node: "the program".into(), reason: reason.into() }),
            false => Ok(&self.lowered.kernel),
        }
    }
}
