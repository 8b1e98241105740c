//! The file `state`: a line with the format's version and a checksum, and then JSON.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::path::PathBuf;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use turnstile_devices::page_set::PAGE_SIZE;

use crate::arch::{self, SavedKvm, SavedPlatform};
use crate::config::VmConfig;
use crate::device_manager::DeviceSnapshot;
use crate::stats::Kaslr;

pub(super) const STATE_FILE: &str = "state";

const MAGIC: &str = "turnstile-snapshot";
const VERSION: u32 = 1;

/// Enough for diffs with millions of runs of pages.
const MAX_LEN: u64 = 128 << 20;

/// The most layers of memory. A diff that would have more is a full snapshot instead.
pub(super) const MAX_LAYERS: usize = 16;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct State {
    /// A random number that tells this snapshot from all others.
    pub(crate) id: u64,
    /// When the state was read, by the host's wall clock.
    #[serde(default)]
    pub(crate) saved_at: Option<SystemTime>,
    pub(crate) config: VmConfig,
    pub(crate) guest: SavedGuest,
    pub(crate) kvm: SavedKvm,
    pub(crate) platform: SavedPlatform,
    pub(crate) devices: BTreeMap<String, DeviceSnapshot>,
    /// The layers of the memory, from the oldest.
    pub(super) memory: Vec<SavedLayer>,
    /// The name and the size of every other file in the folder.
    pub(super) files: BTreeMap<String, u64>,
}

/// What a machine must know of the kernel that runs in it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct SavedGuest {
    /// The release of the kernel, if it is Linux.
    pub(crate) linux_release: Option<String>,
    /// Where the kernel came from, near which its modules are.
    pub(crate) kernel: PathBuf,
    pub(crate) kaslr: Kaslr,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct SavedLayer {
    pub(super) file: String,
    /// The first page and the end of each run that counts, in ascending order.
    runs: Vec<(usize, usize)>,
}

impl SavedLayer {
    pub(super) fn new(file: String, runs: &[Range<usize>]) -> Self {
        Self { file, runs: runs.iter().map(|run| (run.start, run.end)).collect() }
    }

    pub(super) fn runs(&self) -> Vec<Range<usize>> {
        self.runs.iter().map(|&(start, end)| start..end).collect()
    }
}

impl State {
    pub(super) fn encode(&self) -> io::Result<Vec<u8>> {
        let json = serde_json::to_string(self)? + "\n";
        let checksum = crc32fast::hash(json.as_bytes());
        let text = format!("{MAGIC} {VERSION} {checksum:08x}\n{json}");
        if text.len() as u64 > MAX_LEN {
            return Err(io::Error::other("the changes are too scattered; leave out --diff"));
        }
        Ok(text.into_bytes())
    }

    /// Fails with what is wrong with the snapshot.
    pub(super) fn read(file: &File) -> Result<Self, String> {
        let mut bytes = Vec::with_capacity(64 << 10);
        match file.take(MAX_LEN + 1).read_to_end(&mut bytes) {
            Ok(len) if len as u64 > MAX_LEN => Err("its `state` is too large to be one".into()),
            Ok(_) => Self::decode(&bytes),
            Err(error) => Err(format!("cannot read its `state`: {error}")),
        }
    }

    pub(super) fn decode(bytes: &[u8]) -> Result<Self, String> {
        let damaged = |how: &str| format!("its `state` is damaged: {how}");
        let (header, json) = bytes.split_at(memchr::memchr(b'\n', bytes).map_or(0, |at| at + 1));
        let header = str::from_utf8(header).unwrap_or_default();
        let words: Vec<_> = header.trim_end_matches('\n').splitn(3, ' ').collect();
        let [MAGIC, version, checksum] = words[..] else {
            return Err("its `state` is damaged, or is not Turnstile's".into());
        };
        match version.parse::<u32>() {
            Ok(VERSION) => {}
            Ok(later) if later > VERSION => {
                return Err(format!(
                    "it has version {later} of the format, and this Turnstile reads up to \
                     {VERSION}; use a later release"
                ));
            }
            _ => return Err(damaged("it has no version")),
        }
        if checksum != format!("{:08x}", crc32fast::hash(json)) {
            return Err(damaged("the checksum does not match"));
        }
        let state: Self =
            serde_json::from_slice(json).map_err(|error| damaged(&error.to_string()))?;
        state.check().map_err(damaged)?;
        Ok(state)
    }

    /// Refuses what no save has written, and what would lead outside the folder or the RAM.
    fn check(&self) -> Result<(), &'static str> {
        let bytes = self.config.total_memory_bytes();
        if !(1..=arch::MAX_MEMORY).contains(&bytes) {
            return Err("no VM has that much memory");
        }
        if self.kvm.vcpu_count() != self.config.cpus as usize {
            return Err("it lacks the state of a vCPU");
        }
        if !self.config.passthrough.devices.is_empty() {
            return Err("it has a device that is passed through");
        }
        if !self.files.keys().all(|name| is_file_name(name) && name != STATE_FILE) {
            return Err("it names a file outside its folder");
        }
        if self.memory.len() > MAX_LAYERS {
            return Err("its memory has too many layers");
        }
        for layer in &self.memory {
            let bounds = layer.runs.iter().flat_map(|&(start, end)| [start as u64, end as u64]);
            if self.files.get(&layer.file) != Some(&bytes)
                || !bounds.chain([bytes / PAGE_SIZE as u64]).is_sorted()
            {
                return Err("a layer does not fit its memory");
            }
        }
        Ok(())
    }
}

/// Whether a snapshot's folder may have a file of this name.
pub(super) fn is_file_name(name: &str) -> bool {
    name.starts_with(|first: char| first.is_ascii_lowercase())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(&byte))
}

/// Parses the bytes of a snapshot's `state`, for fuzzing.
#[doc(hidden)]
pub fn check_snapshot_state(bytes: &[u8]) -> Result<(), String> {
    State::decode(bytes).map(drop)
}
