//! Where Turnstile keeps what it has downloaded.

use std::env;
use std::path::PathBuf;

/// The directory in which kernels are kept: `$TURNSTILE_CACHE`, else
/// `$XDG_CACHE_HOME/turnstile`, else `~/.cache/turnstile`. It may not exist yet.
pub fn cache_dir() -> Option<PathBuf> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    variable("TURNSTILE_CACHE")
        .or_else(|| Some(variable("XDG_CACHE_HOME")?.join("turnstile")))
        .or_else(|| Some(env::home_dir()?.join(".cache/turnstile")))
}
