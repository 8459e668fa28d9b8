//! Tidying up before a signal ends the process.

use libc::{c_int, sighandler_t};
use std::sync::atomic::{AtomicI32, Ordering};

#[cfg(unix)]
const SIGNALS: &[c_int] = &[libc::SIGINT, libc::SIGTERM, libc::SIGHUP, libc::SIGQUIT];
#[cfg(not(unix))]
const SIGNALS: &[c_int] = &[libc::SIGINT, libc::SIGTERM];

static RECEIVED: AtomicI32 = AtomicI32::new(0);

extern "C" fn record(signal: c_int) {
    RECEIVED.store(signal, Ordering::SeqCst);
}

fn set_handler(signal: c_int, handler: sighandler_t) -> sighandler_t {
    // SAFETY: every handler given is a default one, or `record`, which only stores to an atomic.
    unsafe { libc::signal(signal, handler) }
}

/// Leaves a signal ignored if it was, as `nohup` leaves SIGHUP. An interrupt is always obeyed, since stopping is safe.
fn handle_with(handler: sighandler_t) {
    for &signal in SIGNALS {
        if set_handler(signal, handler) == libc::SIG_IGN && signal != libc::SIGINT {
            set_handler(signal, libc::SIG_IGN);
        }
    }
}

/// From now on a signal is only recorded, for [`pending`].
pub fn defer() {
    handle_with(record as extern "C" fn(c_int) as sighandler_t);
    // A limit on file size then comes as an error from the write.
    #[cfg(unix)]
    set_handler(libc::SIGXFSZ, libc::SIG_IGN);
}

/// Undoes [`defer`].
pub fn allow() {
    handle_with(libc::SIG_DFL);
}

pub fn pending() -> Option<c_int> {
    Some(RECEIVED.load(Ordering::SeqCst)).filter(|&signal| signal != 0)
}

/// Ends by the signal itself, which is how a shell knows to stop the loop that ran this command.
pub fn die_of(signal: c_int) -> ! {
    set_handler(signal, libc::SIG_DFL);
    // SAFETY: raising a signal has no preconditions.
    unsafe { libc::raise(signal) };
    std::process::exit(128 + signal)
}
