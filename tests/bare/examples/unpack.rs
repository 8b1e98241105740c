//! Writes the guest and a disk for it to a directory, for running them by hand.

use std::path::PathBuf;
use std::{env, fs, io};

fn main() -> io::Result<()> {
    let directory = PathBuf::from(env::args_os().nth(1).unwrap_or_else(|| ".".into()));
    fs::create_dir_all(&directory)?;
    fs::write(directory.join("bare.elf"), turnstile_bare::ELF)?;
    fs::write(directory.join("bare-linux.elf"), turnstile_bare::elf_without_pvh_note())?;
    turnstile_bare::disk::create(&directory.join("bare.img"), 64)
}
