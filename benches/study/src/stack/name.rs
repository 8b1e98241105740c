//! The stacks' names, and their kinds.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

const CONTAINERD: &str = "containerd:";

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Stack {
    Host,
    Runc,
    Gvisor,
    /// With its defaults, which for data are those of `Blk`.
    Turnstile,
    FirecrackerLike,
    KataLike,
    Blk,
    Fs,
    FsDax,
    Pmem,
    Vfio,
    Firecracker,
    CloudHypervisor,
    Qemu,
    /// A runtime of the host's containerd.
    Containerd(String),
}

impl Stack {
    const NAMED: [(&str, Self); 14] = [
        ("host", Self::Host),
        ("runc", Self::Runc),
        ("gvisor", Self::Gvisor),
        ("turnstile", Self::Turnstile),
        ("firecracker-like", Self::FirecrackerLike),
        ("kata-like", Self::KataLike),
        ("blk", Self::Blk),
        ("fs", Self::Fs),
        ("fs-dax", Self::FsDax),
        ("pmem", Self::Pmem),
        ("vfio", Self::Vfio),
        ("firecracker", Self::Firecracker),
        ("cloud-hypervisor", Self::CloudHypervisor),
        ("qemu", Self::Qemu),
    ];

    pub fn is_turnstile(&self) -> bool {
        self.has_sized_guest() && !self.is_peer()
    }

    /// Whether the study says how much memory its guest has.
    pub fn has_sized_guest(&self) -> bool {
        !matches!(self, Self::Host | Self::Runc | Self::Gvisor | Self::Containerd(_))
    }

    pub fn is_peer(&self) -> bool {
        matches!(self, Self::Firecracker | Self::CloudHypervisor | Self::Qemu)
    }
}

impl FromStr for Stack {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let runtime = text.strip_prefix(CONTAINERD).filter(|it| !it.is_empty());
        let named = || Self::NAMED.into_iter().find(|(name, _)| *name == text).map(|(_, it)| it);
        runtime.map(|it| Self::Containerd(it.into())).or_else(named).ok_or_else(|| {
            let names = Self::NAMED.map(|(name, _)| name).join(", ");
            format!("`{text}` is not one of {names}, {CONTAINERD}RUNTIME")
        })
    }
}

impl fmt::Display for Stack {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self, Self::NAMED.iter().find(|(_, stack)| stack == self)) {
            (Self::Containerd(runtime), _) => write!(formatter, "{CONTAINERD}{runtime}"),
            (_, named) => formatter.write_str(named.map_or("", |(name, _)| name)),
        }
    }
}

impl TryFrom<String> for Stack {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Stack> for String {
    fn from(stack: Stack) -> Self {
        stack.to_string()
    }
}
