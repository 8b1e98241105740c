//! Password files for an ephemeral root whose own the host's user may not read.
//!
//! PAM refuses every account that `/etc/shadow` does not list, even to root's `su`.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::{Context, Result};

/// Each file, the one that lists its names, and the fields of an entry that has no password.
const FILES: [(&str, &str, &str); 2] =
    [("/etc/shadow", "/etc/passwd", ":*:::::::"), ("/etc/gshadow", "/etc/group", ":*::")];

/// Puts files without passwords in the place of those that cannot be read.
pub fn replace_unreadable() -> Result<()> {
    for (file, names, fields) in FILES {
        if File::open(file).is_err_and(|error| error.kind() == ErrorKind::PermissionDenied) {
            replace(file.as_ref(), names.as_ref(), fields)
                .with_context(|| format!("--ephemeral: cannot replace {file}"))?;
        }
    }
    Ok(())
}

fn replace(file: &Path, names: &Path, fields: &str) -> io::Result<()> {
    let mut entries = String::new();
    for line in fs::read_to_string(names)?.lines() {
        if let Some((name, _)) = line.split_once(':') {
            entries += &format!("{name}{fields}\n");
        }
    }
    // The overlay would read the old file in order to change it.
    fs::remove_file(file)?;
    File::options()
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(file)?
        .write_all(entries.as_bytes())
}
