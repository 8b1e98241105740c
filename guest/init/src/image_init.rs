//! Hands PID 1 over to the image's own init.

use std::convert::Infallible;
use std::env;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use crate::button::Button;
use crate::cmdline::Cmdline;
use crate::sys::{self, PATH};

/// The inits that the kernel tries, but for its last resort, `/bin/sh`.
const DEFAULT_PATHS: [&str; 3] = ["/sbin/init", "/etc/init", "/bin/init"];

/// The init to run, if any. An empty `init=` asks for none.
pub fn find(cmdline: &Cmdline) -> Option<&str> {
    match cmdline.init.as_deref() {
        Some("") => None,
        Some(named) => Some(named),
        None => DEFAULT_PATHS.into_iter().find(|path| Path::new(path).is_file()),
    }
}

pub fn exec(init: &str, button: Option<Button>) -> Result<Infallible> {
    // Many inits leave the button to a daemon that a small image does not have.
    if let Some(button) = button {
        sys::fork(|| power_off_on_press(&button))?;
    }
    let error = Command::new(init).args(env::args_os().skip(1)).exec();
    Err(error).context(format!("cannot run {init}"))
}

/// Each init has its own way of being asked, which the image's `poweroff` knows.
fn power_off_on_press(button: &Button) -> Result<Infallible> {
    // A new session gets none of the console's signals, should the init take it as its terminal.
    rustix::process::setsid()?;
    // Each press counts, since an init that has only just started may miss the request.
    loop {
        if button.next_is_press()? {
            Command::new("poweroff").env("PATH", PATH).status().context("cannot run poweroff")?;
        }
    }
}
