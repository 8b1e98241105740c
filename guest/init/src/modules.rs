//! Loads the kernel modules that the host packed.

use std::fs::{self, File};
use std::io;

use anyhow::Context;
use rustix::io::Errno;
use rustix::system::{finit_module, init_module};
use turnstile_init::layout;

use crate::console::best_effort;

/// Loads a list, if the host packed one of that name.
pub fn load_list(list: &str) {
    for name in fs::read_to_string(layout::list(list)).unwrap_or_default().lines() {
        best_effort(load(name).with_context(|| format!("cannot load the module {name}")));
    }
}

/// Loads a module that the host has sent.
pub fn load_image(image: &[u8]) {
    best_effort(ignore_harmless(init_module(image, c"")).context("cannot load a module"));
}

fn load(name: &str) -> io::Result<()> {
    ignore_harmless(finit_module(File::open(layout::module(name))?, c"", 0))
}

fn ignore_harmless(outcome: Result<(), Errno>) -> io::Result<()> {
    match outcome {
        // Lists overlap, and some modules are for processors of another kind.
        Ok(()) | Err(Errno::EXIST | Errno::NODEV) => Ok(()),
        Err(errno) => Err(errno.into()),
    }
}
