//! The file at a snapshot's `snapshot_path`: a line with the format's version and a checksum, a line
//! with the configuration, and the machine's state as the library has it.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use super::config::Config;

const MAGIC: &str = "turnstile-vmstate";
const VERSION: u32 = 1;

pub(super) const MAX_LEN: usize = 64 << 20;

/// The number near the start of Firecracker's own state files for x86-64.
const FIRECRACKER_MAGIC: [u8; 8] = 0x0710_1984_8664_0000_u64.to_le_bytes();

pub(super) struct StateFile {
    /// Every path that a restore opens is from here.
    pub(super) config: Config,
    pub(super) machine: Vec<u8>,
}

/// The version of the state files that are written, in the form of `--snapshot-version`.
pub fn snapshot_version() -> String {
    format!("v{VERSION}.0.0")
}

/// The version of the state file at `path`, if it is whole.
pub fn describe_snapshot(path: &Path) -> Result<String> {
    StateFile::read(path).map(|_| snapshot_version())
}

impl StateFile {
    pub(super) fn encode(&self) -> Result<Vec<u8>> {
        let body = [serde_json::to_vec(&self.config)?.as_slice(), b"\n", &self.machine].concat();
        let header = format!("{MAGIC} {VERSION} {:08x}\n", crc32fast::hash(&body));
        Ok([header.into_bytes(), body].concat())
    }

    pub(super) fn read(path: &Path) -> Result<Self> {
        // A FIFO in the file's place must not block the open.
        let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
        let mut bytes = Vec::new();
        file.take(MAX_LEN as u64 + 1).read_to_end(&mut bytes)?;
        ensure!(bytes.len() <= MAX_LEN, "it is too large for a state file");
        Self::decode(&bytes)
    }

    fn decode(bytes: &[u8]) -> Result<Self> {
        ensure!(!bytes.is_empty(), "it is empty, as after a snapshot that failed");
        ensure!(
            !bytes.windows(FIRECRACKER_MAGIC.len()).take(16).any(|it| it == FIRECRACKER_MAGIC),
            "Firecracker wrote it, and Turnstile's devices are not the same; boot the guest and \
             take the snapshot again"
        );
        let (header, body) = split_line(bytes);
        let words: Vec<_> = str::from_utf8(header).unwrap_or_default().split(' ').collect();
        let [MAGIC, version, checksum] = words[..] else {
            bail!("it is damaged, or is no state file");
        };
        let version: u32 = version.parse().context("it is damaged: it has no version")?;
        ensure!(
            version == VERSION,
            "it has version {version} of the format, and this Turnstile reads {VERSION}"
        );
        ensure!(
            checksum == format!("{:08x}", crc32fast::hash(body)),
            "it is damaged: the checksum does not match"
        );
        let (config, machine) = split_line(body);
        let config = serde_json::from_slice(config).context("it is damaged")?;
        Ok(Self { config, machine: machine.into() })
    }
}

fn split_line(bytes: &[u8]) -> (&[u8], &[u8]) {
    match bytes.iter().position(|&byte| byte == b'\n') {
        Some(end) => (&bytes[..end], &bytes[end + 1..]),
        None => (bytes, &[]),
    }
}
