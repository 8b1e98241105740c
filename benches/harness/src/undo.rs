//! Puts a setting of the host's back, however this process ends.

use std::fs;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result};

/// A shell that runs its script once this is dropped, or this process is killed.
pub struct Undo(Child);

impl Undo {
    pub fn with(script: &str) -> Result<Self> {
        let mut shell = Command::new("sh");
        shell.args(["-c", &format!("read -r _; {script}")]).stdin(Stdio::piped()).process_group(0);
        Ok(Self(shell.spawn()?))
    }

    /// Makes the number in `file` at least `least`, for as long as the result lives.
    pub fn raise(file: &str, least: u64) -> Result<Option<Self>> {
        let old: u64 = fs::read_to_string(file)?.trim().parse()?;
        if old >= least {
            return Ok(None);
        }
        let undo = Self::with(&format!("echo {old} > '{file}'"))?;
        fs::write(file, least.to_string()).with_context(|| format!("cannot raise {file}"))?;
        Ok(Some(undo))
    }
}

impl Drop for Undo {
    fn drop(&mut self) {
        // `wait` closes the shell's input first.
        if let Err(error) = self.0.wait() {
            log::warn!("cannot wait for a setting to be put back: {error}");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_limit_is_only_ever_raised_and_then_restored() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let path = file.path().to_str().unwrap();
        fs::write(path, "10\n").unwrap();
        let undos = [20, 15].map(|least| Undo::raise(path, least).unwrap());
        assert_eq!(fs::read_to_string(path).unwrap(), "20");
        drop(undos);
        assert_eq!(fs::read_to_string(path).unwrap(), "10\n");
    }
}
