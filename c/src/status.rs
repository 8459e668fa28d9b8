//! How a call ends: a status, and a message for the calling thread.

use castiron::Error;
use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

/// After any but `CASTIRON_STATUS_OK`, `castiron_last_error` says what went wrong.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Status {
    Ok = 0,
    /// A pointer, type, shape, option or program was refused. Nothing was written.
    InvalidArgument = 1,
    /// The device cannot do this work, or castiron has no such type or device.
    Unsupported = 2,
    /// The driver, the GPU or NVRTC is missing.
    Unavailable = 3,
    OutOfMemory = 4,
    /// The driver or the kernel compiler failed.
    DeviceError = 5,
    /// A bug in castiron.
    InternalError = 6,
}

#[derive(Debug)]
pub(crate) struct Failure {
    status: Status,
    message: String,
}

pub(crate) type Result<T = ()> = std::result::Result<T, Failure>;

pub(crate) fn invalid(message: impl Into<String>) -> Failure {
    Failure { status: Status::InvalidArgument, message: message.into() }
}

impl Failure {
    /// Says which argument it is about.
    pub(crate) fn about(self, name: impl std::fmt::Display) -> Self {
        Self { message: format!("{name}: {}", self.message), ..self }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let status = match error {
            Error::Unsupported { .. } => Status::Unsupported,
            Error::Unavailable { .. } => Status::Unavailable,
            Error::OutOfMemory { .. } => Status::OutOfMemory,
            Error::Driver { .. } | Error::Compile { .. } | Error::NotPrepared { .. } => Status::DeviceError,
            _ => Status::InvalidArgument,
        };
        let message = match error {
            // The remedies of these two name Rust methods.
            Error::DeviceMismatch { expected, found } => format!("it is on {found}, but the call runs on {expected}"),
            other => {
                other.to_string().replace("after `Program::trust_device_code`", "with CASTIRON_BIND_TRUST_DEVICE_CODE")
            }
        };
        Self { status, message }
    }
}

thread_local! {
    static MESSAGE: RefCell<CString> = RefCell::default();
}

/// The body of every function that can fail.
pub(crate) fn guarded(call: impl FnOnce() -> Result) -> Status {
    let Failure { status, message } = match catch_unwind(AssertUnwindSafe(call)) {
        Ok(Ok(())) => return Status::Ok,
        Ok(Err(failure)) => failure,
        Err(panic) => {
            let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
            let message = format!("castiron panicked, which is a bug: {}", text.unwrap_or("no message"));
            Failure { status: Status::InternalError, message }
        }
    };
    // A stored program can bring any character into a message.
    let escaped = |c: char| if c.is_control() && c != '\n' { c.escape_debug().to_string() } else { c.into() };
    let message = CString::new(message.chars().map(escaped).collect::<String>()).unwrap_or_default();
    // A thread that is ending may have none any more.
    _ = MESSAGE.try_with(|last| last.replace(message));
    status
}

/// The UTF-8 message of this thread's last failed call, or "". It is valid until the next one fails, or the thread ends.
#[unsafe(no_mangle)]
pub extern "C" fn castiron_last_error() -> *const c_char {
    MESSAGE.try_with(|last| last.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

/// The library's version, such as "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn castiron_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn last_error() -> String {
        // SAFETY: no other call comes between.
        unsafe { std::ffi::CStr::from_ptr(castiron_last_error()) }.to_str().unwrap().into()
    }

    #[test]
    fn a_panic_becomes_a_status_and_this_thread_s_message() {
        assert_eq!(guarded(|| panic!("plain")), Status::InternalError);
        assert_eq!(last_error(), "castiron panicked, which is a bug: plain");
        assert_eq!(guarded(|| panic!("a{}b", std::hint::black_box("\0\x1b"))), Status::InternalError);
        assert!(last_error().ends_with(r"a\0\u{1b}b"));
        assert_eq!(std::thread::spawn(last_error).join().unwrap(), "");
    }
}
