//! A function's place on the host.

use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use super::Error;

/// A PCI function's domain, bus, slot and function number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Address([u32; 4]);

impl Address {
    /// The function's directory in sysfs.
    pub fn sysfs(self) -> PathBuf {
        Path::new("/sys/bus/pci/devices").join(self.to_string())
    }
}

impl FromStr for Address {
    type Err = Error;

    /// Takes `01:00.1`, `0000:01:00.1`, or a path in sysfs that leads to one.
    fn from_str(text: &str) -> Result<Self, Error> {
        let number = |digits: &str, max: u32| {
            let is_plain = digits.bytes().all(|digit| digit.is_ascii_hexdigit());
            u32::from_str_radix(digits, 16).ok().filter(|number| is_plain && *number <= max)
        };
        let mut path = PathBuf::from(text);
        if text.contains('/')
            && let Ok(target) = path.canonicalize()
        {
            path = target;
        }
        let parse = || {
            let (rest, function) = path.file_name()?.to_str()?.split_once('.')?;
            let (rest, slot) = rest.rsplit_once(':')?;
            let (domain, bus) = rest.split_once(':').unwrap_or(("0", rest));
            let domain = number(domain, u32::MAX)?;
            let bus = number(bus, 0xff)?;
            Some(Self([domain, bus, number(slot, 0x1f)?, number(function, 7)?]))
        };
        parse().ok_or(Error::BadAddress)
    }
}

impl fmt::Display for Address {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [domain, bus, slot, function] = self.0;
        write!(formatter, "{domain:04x}:{bus:02x}:{slot:02x}.{function}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_usual_spelling_is_the_same_device() {
        for text in
            ["3b:0a.1", "0000:3b:0a.1", "0000:3B:0A.1", "/sys/bus/pci/devices/0000:3b:0a.1/"]
        {
            assert_eq!(text.parse::<Address>().unwrap().to_string(), "0000:3b:0a.1", "{text}");
        }
        assert_eq!("10000:01:00.0".parse::<Address>().unwrap().to_string(), "10000:01:00.0");
    }

    #[test]
    fn anything_else_is_refused() {
        for text in ["", "01:00", "00.1", "100:00.0", "01:20.0", "01:00.8", "+1:00.0", "8086:1533"]
        {
            assert!(text.parse::<Address>().is_err(), "{text}");
        }
    }
}
