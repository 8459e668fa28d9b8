//! Settings from the environment.

use std::{ffi::OsString, sync::LazyLock};

/// A variable's value, unless it is unset or empty.
pub(crate) fn variable(name: &str) -> Option<OsString> {
    std::env::var_os(name).filter(|value| !value.is_empty())
}

/// A tuning constant, which `CASTIRON_TUNE=name=value,…` overrides so that a benchmark can sweep it.
pub(crate) fn tuned(name: &str, default: usize) -> usize {
    static OVERRIDES: LazyLock<Vec<(String, usize)>> = LazyLock::new(|| {
        let text = variable("CASTIRON_TUNE").unwrap_or_default();
        let parse = |entry: &str| {
            let parsed =
                entry.split_once('=').and_then(|(name, value)| Some((name.trim().into(), value.trim().parse().ok()?)));
            if parsed.is_none() {
                log::warn!("CASTIRON_TUNE: ignoring `{entry}`, which is not `name=number`");
            }
            parsed
        };
        text.to_string_lossy().split_terminator(',').filter_map(parse).collect()
    });
    OVERRIDES.iter().find(|(key, _)| key == name).map_or(default, |&(_, value)| value)
}
