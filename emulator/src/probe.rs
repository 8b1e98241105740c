//! Asks a QEMU what it is, and concludes what it gets right.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use turnstile_sys::ChildGuard;

use crate::plugin;

/// The emulated processor. Under `-cpu max`, programs in nested guests abort.
const MODEL: &str = "EPYC,+svm,+npt,check=off";

/// Before this release `CMPXCHG16B` can leave an earlier instruction's operand in the flags, where
/// a VM exit makes it stay. Linux uses that instruction to allocate memory, and so crashes at times.
const FIRST_WITH_SOUND_CMPXCHG16B: u32 = 8;

/// How long QEMU may take to answer. Signals wait meanwhile.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);

/// An installed QEMU, and what it gets right.
#[derive(Clone, Debug)]
pub struct QemuInfo {
    /// The program.
    pub path: PathBuf,
    /// The version, such as `7.2.22`, if the program prints one.
    pub version: Option<String>,
    /// Whether it loads Turnstile's plug-in. Without that, a guest can get an interrupt twice.
    pub loads_plugin: bool,
}

impl QemuInfo {
    /// Asks the program at `path`. A QEMU that does not answer is taken for an old one.
    pub(crate) fn probe(path: PathBuf) -> Self {
        let loaded = try_plugin(&path);
        if let Err(error) = &loaded {
            log::debug!("{} does not load the plug-in: {error}", path.display());
        }
        Self { version: version(&path), loads_plugin: loaded.is_ok(), path }
    }

    /// The value for `-cpu`.
    pub(crate) fn processor(&self) -> String {
        let major = self.version.as_ref().and_then(|text| text.split('.').next()?.parse().ok());
        match major {
            Some(FIRST_WITH_SOUND_CMPXCHG16B..) => MODEL.into(),
            _ => format!("{MODEL},-cx16"),
        }
    }
}

fn version(qemu: &Path) -> Option<String> {
    let mut command = Command::new(qemu);
    command.arg("--version");
    version_in(&ask(command, "", &[], ANSWER_TIMEOUT).ok()?)
}

fn version_in(banner: &str) -> Option<String> {
    banner.strip_prefix("QEMU emulator version ")?.split_whitespace().next().map(str::to_owned)
}

/// Starts a machine that has nothing but the plug-in. Its monitor obeys only if that has loaded.
fn try_plugin(qemu: &Path) -> io::Result<()> {
    let mut command = Command::new(qemu);
    command.args(["-nodefaults", "-no-user-config", "-display", "none"]);
    command.args(["-machine", "none,accel=tcg", "-monitor", "stdio"]);
    let files = plugin::add_to(&mut command, None)?;
    let shared: Vec<_> = files.iter().map(AsFd::as_fd).collect();
    ask(command, "quit\n", &shared, ANSWER_TIMEOUT).map(drop)
}

/// The output of `command`, which must succeed.
fn ask(
    mut command: Command,
    input: &str,
    shared: &[BorrowedFd<'_>],
    timeout: Duration,
) -> io::Result<String> {
    let (mut output, stdout) = UnixStream::pair()?;
    output.set_read_timeout(Some(timeout))?;
    let (stdin, mut to_stdin) = io::pipe()?;
    to_stdin.write_all(input.as_bytes())?;
    command.stdin(stdin).stdout(OwnedFd::from(stdout)).stderr(Stdio::null());
    let mut process = ChildGuard::spawn(command, shared)?;
    let mut answer = String::new();
    output.read_to_string(&mut answer)?;
    let status = process.wait()?;
    if !status.success() {
        return Err(io::Error::other(status.to_string()));
    }
    Ok(answer)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_qemu_that_is_known_to_be_recent_offers_cmpxchg16b() {
        let offers = |version| {
            let version = version_in(&format!("QEMU emulator version {version}\nCopyright"));
            !QemuInfo { path: PathBuf::new(), version, loads_plugin: true }
                .processor()
                .contains("-cx16")
        };
        let versions = ["6.2.0", "7.2.22 (Debian 1:7.2+dfsg-7)", "8.0.0", "10.0.2", "unknown"];
        assert_eq!(versions.map(offers), [false, false, true, true, false]);
        assert!(QemuInfo::probe("/no/such/qemu".into()).processor().contains("-cx16"));
    }

    #[test]
    fn a_program_that_hangs_is_not_waited_for() {
        let ask = |script, timeout| {
            let mut shell = Command::new("sh");
            shell.args(["-c", script]);
            ask(shell, "one\n", &[], timeout).map_err(|error| error.kind())
        };
        let long = Duration::from_mins(3);
        assert_eq!(ask("head -n 1", long), Ok("one\n".into()));
        assert_eq!(ask("exit 1", long), Err(io::ErrorKind::Other));
        assert_eq!(
            ask("exec sleep 600", Duration::from_millis(50)),
            Err(io::ErrorKind::WouldBlock)
        );
    }
}
