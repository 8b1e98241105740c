//! The JSON objects of a configuration. An unknown key is refused.

#![expect(
    missing_docs,
    reason = "Firecracker's OpenAPI file describes each key, and ours the rest"
)]

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use turnstile_vmm::StaticCpuTemplate;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct BootSource {
    pub kernel_image_path: PathBuf,
    pub initrd_path: Option<PathBuf>,
    pub boot_args: Option<String>,
}

/// A `PUT` must have the first two keys. A `PATCH` changes the keys that it has.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Machine {
    pub vcpu_count: Option<u8>,
    pub mem_size_mib: Option<u64>,
    pub smt: Option<bool>,
    pub track_dirty_pages: Option<bool>,
    /// Without this key the guest gets transparent huge pages.
    pub huge_pages: Option<HugePages>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpu_template: Option<StaticCpuTemplate>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum HugePages {
    None,
    Transparent,
    #[serde(rename = "2M")]
    Hugetlb,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Drive {
    pub drive_id: String,
    pub is_root_device: bool,
    pub path_on_host: Option<PathBuf>,
    pub partuuid: Option<String>,
    pub is_read_only: Option<bool>,
    #[serde(default)]
    pub cache_type: Cache,
    pub io_engine: Option<Engine>,
    pub rate_limiter: Option<RateLimiter>,
    pub socket: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Cache {
    Unsafe,
    /// Firecracker's default is `Unsafe`, with which a crash of the host loses what the guest synced.
    #[default]
    Writeback,
}

/// Turnstile chooses an engine for each request, whichever is named.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Engine {
    Sync,
    Async,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Pmem {
    pub id: String,
    pub path_on_host: PathBuf,
    #[serde(default)]
    pub root_device: bool,
    #[serde(default)]
    pub read_only: bool,
    pub rate_limiter: Option<RateLimiter>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Interface {
    pub iface_id: String,
    pub host_dev_name: String,
    pub guest_mac: Option<String>,
    pub mtu: Option<u16>,
    pub rx_rate_limiter: Option<RateLimiter>,
    pub tx_rate_limiter: Option<RateLimiter>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Vsock {
    pub guest_cid: u32,
    pub uds_path: PathBuf,
    #[serde(skip_serializing)]
    pub vsock_id: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Entropy {
    pub rate_limiter: Option<RateLimiter>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Serial {
    pub serial_out_path: Option<PathBuf>,
    pub rate_limiter: Option<TokenBucket>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Logger {
    pub log_path: Option<PathBuf>,
    pub level: Option<Level>,
    pub show_level: Option<bool>,
    pub show_log_origin: Option<bool>,
    pub module: Option<String>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub enum Level {
    Off,
    Error,
    Warn,
    Info,
    Debug,
    Trace,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Metrics {
    pub metrics_path: PathBuf,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub emit_id: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub properties: Option<BTreeMap<String, String>>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Balloon {
    pub amount_mib: u32,
    pub deflate_on_oom: bool,
    #[serde(default)]
    pub stats_polling_interval_s: u16,
    #[serde(default)]
    pub free_page_hinting: bool,
    #[serde(default)]
    pub free_page_reporting: bool,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct MemoryHotplug {
    pub total_size_mib: u64,
    #[serde(default = "number::<2>")]
    pub block_size_mib: u64,
    #[serde(default = "number::<128>")]
    pub slot_size_mib: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Mmds {
    #[serde(default)]
    pub version: MmdsVersion,
    pub network_interfaces: Vec<String>,
    pub ipv4_address: Option<Ipv4Addr>,
    #[serde(default)]
    pub imds_compat: bool,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub enum MmdsVersion {
    #[default]
    V1,
    V2,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RateLimiter {
    pub bandwidth: Option<TokenBucket>,
    pub ops: Option<TokenBucket>,
}

/// A bucket with a size or a time of 0 limits nothing.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct TokenBucket {
    pub size: u64,
    pub one_time_burst: Option<u64>,
    pub refill_time: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Share {
    pub tag: String,
    pub path_on_host: Option<PathBuf>,
    pub socket: Option<PathBuf>,
    #[serde(default)]
    pub read_only: bool,
    #[serde(default)]
    pub dax: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Device {
    pub id: String,
    pub address: String,
}

impl Machine {
    /// Firecracker's defaults.
    pub const DEFAULT: Self = Self {
        vcpu_count: Some(1),
        mem_size_mib: Some(128),
        smt: Some(false),
        track_dirty_pages: Some(false),
        huge_pages: None,
        cpu_template: None,
    };

    /// Takes the keys that this one lacks from `old`.
    pub fn or(self, old: Self) -> Self {
        Self {
            vcpu_count: self.vcpu_count.or(old.vcpu_count),
            mem_size_mib: self.mem_size_mib.or(old.mem_size_mib),
            smt: self.smt.or(old.smt),
            track_dirty_pages: self.track_dirty_pages.or(old.track_dirty_pages),
            huge_pages: self.huge_pages.or(old.huge_pages),
            cpu_template: self.cpu_template.or(old.cpu_template),
        }
    }
}

impl FromStr for Level {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Ok(match text.to_lowercase().as_str() {
            "off" => Self::Off,
            "error" => Self::Error,
            "warn" | "warning" => Self::Warn,
            "info" => Self::Info,
            "debug" => Self::Debug,
            "trace" => Self::Trace,
            _ => return Err(format!("{text} is not Off, Error, Warning, Info, Debug or Trace")),
        })
    }
}

impl TryFrom<String> for Level {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl RateLimiter {
    /// A bucket that `change` leaves out stays as it is.
    pub fn update(old: &mut Option<Self>, change: Option<Self>) {
        if let Some(Self { bandwidth, ops }) = change {
            let was = old.unwrap_or_default();
            *old = Some(Self { bandwidth: bandwidth.or(was.bandwidth), ops: ops.or(was.ops) });
        }
    }
}

fn number<const N: u64>() -> u64 {
    N
}
