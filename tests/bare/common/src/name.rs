//! File names and tags in scripts and lines.

use core::fmt::{self, Write};
use core::str::FromStr;

use crate::SyntaxError;

const MAX_BYTES: usize = 64;

/// A short string of any bytes. A byte that a script or a line could misread is written as `%2f`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Name {
    bytes: [u8; MAX_BYTES],
    length: usize,
}

impl Name {
    /// No bytes.
    pub const EMPTY: Self = Self { bytes: [0; MAX_BYTES], length: 0 };

    /// Panics if there are more than 64 bytes.
    pub fn new(bytes: impl AsRef<[u8]>) -> Self {
        let mut name = Self::EMPTY;
        name.extend(bytes.as_ref()).expect("the name is too long");
        name
    }

    /// The bytes, without escapes.
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes[..self.length]
    }

    fn extend(&mut self, bytes: &[u8]) -> Result<(), SyntaxError> {
        let end = self.length + bytes.len();
        self.bytes.get_mut(self.length..end).ok_or(SyntaxError)?.copy_from_slice(bytes);
        self.length = end;
        Ok(())
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for &byte in self.as_bytes() {
            if byte.is_ascii_alphanumeric() || b"._-".contains(&byte) {
                f.write_char(byte.into())?;
            } else {
                write!(f, "%{byte:02x}")?;
            }
        }
        Ok(())
    }
}

impl fmt::Debug for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "`{self}`")
    }
}

impl FromStr for Name {
    type Err = SyntaxError;

    fn from_str(text: &str) -> Result<Self, SyntaxError> {
        let mut name = Self::EMPTY;
        for (index, mut part) in text.split('%').enumerate() {
            if index != 0 {
                let digits;
                (digits, part) = part.split_at_checked(2).ok_or(SyntaxError)?;
                name.extend(&[u8::from_str_radix(digits, 16).map_err(|_| SyntaxError)?])?;
            }
            name.extend(part.as_bytes())?;
        }
        Ok(name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn separators_and_odd_bytes_are_escaped() {
        let name = Name::new(b"../a, b%\xff");
        assert_eq!(name.to_string(), "..%2fa%2c%20b%25%ff");
        assert_eq!(name.to_string().parse(), Ok(name));
        for text in ["%", "%2", "%zz", &"a".repeat(MAX_BYTES + 1)] {
            assert_eq!(text.parse::<Name>(), Err(SyntaxError), "{text}");
        }
    }
}
