//! Ethernet addresses, as CNI writes them.

use std::fmt;
use std::hash::{BuildHasher, RandomState};

use serde::Deserialize;
use turnstile_netlink::format_mac;

const MULTICAST: u8 = 1;
const LOCALLY_ADMINISTERED: u8 = 2;

/// An address that an interface can have.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub(super) struct Mac(pub(super) [u8; 6]);

impl Mac {
    pub(super) fn new(bytes: [u8; 6]) -> Option<Self> {
        if bytes == [0; 6] || bytes[0] & MULTICAST != 0 { None } else { Some(Self(bytes)) }
    }

    pub(super) fn random() -> Self {
        let [a, b, c, d, e, f, ..] = RandomState::new().hash_one(()).to_ne_bytes();
        Self([a & !MULTICAST | LOCALLY_ADMINISTERED, b, c, d, e, f])
    }
}

impl TryFrom<String> for Mac {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let byte = |digits: &str| {
            let is_plain = digits.len() == 2 && !digits.starts_with('+');
            if is_plain { u8::from_str_radix(digits, 16).ok() } else { None }
        };
        let bytes: Option<Vec<_>> = text.split([':', '-']).map(byte).collect();
        bytes
            .and_then(|bytes| Self::new(bytes.try_into().ok()?))
            .ok_or_else(|| format!("{text:?} is not a unicast MAC, such as 02:00:00:00:00:01"))
    }
}

impl fmt::Display for Mac {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format_mac(self.0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_plain_unicast_address_is_taken() {
        let parse = |text: &str| Mac::try_from(text.to_owned()).ok();
        assert_eq!(parse("02-00-00-00-00-0A"), Some(Mac([2, 0, 0, 0, 0, 10])));
        for text in ["+2:00:00:00:00:01", "03:00:00:00:00:01", "02:00:00:00:00", "2:0:0:0:0:1"] {
            assert_eq!(parse(text), None, "{text}");
        }
    }
}
