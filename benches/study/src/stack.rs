//! The stacks' names, and their kinds.

use std::str::FromStr;

use itertools::Itertools;
use serde::{Deserialize, Serialize};
use strum::IntoEnumIterator;
use strum_macros::{Display, EnumIter};

#[derive(
    Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Display, EnumIter, Serialize, Deserialize,
)]
#[serde(try_from = "String", into = "String")]
#[strum(serialize_all = "kebab-case")]
pub enum Stack {
    Host,
    Runc,
    Gvisor,
    /// Turnstile with its defaults, which for data are those of `Blk`.
    Turnstile,
    FirecrackerLike,
    KataLike,
    Blk,
    /// `Blk` without huge pages, which tells their effect from that of the block path.
    BlkSmallPages,
    Fs,
    FsDax,
    Pmem,
    Vfio,
    Firecracker,
    CloudHypervisor,
    Qemu,
    /// A runtime of the host's containerd.
    #[strum(to_string = "containerd:{0}")]
    Containerd(String),
}

impl Stack {
    pub fn is_container(&self) -> bool {
        matches!(self, Self::Runc | Self::Gvisor | Self::Containerd(_))
    }

    /// Whether the study starts a VMM itself, and so says how much memory the guest has.
    pub fn is_vm(&self) -> bool {
        *self != Self::Host && !self.is_container()
    }

    pub fn is_peer(&self) -> bool {
        matches!(self, Self::Firecracker | Self::CloudHypervisor | Self::Qemu)
    }

    /// The product whose design this stack copies.
    pub fn stands_in_for(&self) -> Option<&'static str> {
        match self {
            Self::FirecrackerLike => Some("Firecracker"),
            Self::KataLike => Some("Kata"),
            _ => None,
        }
    }

    pub fn is_turnstile(&self) -> bool {
        self.is_vm() && !self.is_peer()
    }
}

impl FromStr for Stack {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let stack = match text.strip_prefix("containerd:") {
            Some("") => None,
            Some(runtime) => Some(Self::Containerd(runtime.into())),
            None => Self::iter().find(|stack| stack.to_string() == text),
        };
        // The last name is `containerd:`.
        stack.ok_or_else(|| format!("`{text}` is not one of {}RUNTIME", Self::iter().join(", ")))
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
