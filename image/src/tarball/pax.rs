//! PAX extended headers (POSIX, `pax`, "pax Extended Header").

use std::io;

/// The records that describe the next entry, in their order.
#[derive(Default)]
pub(super) struct Records(Vec<(Vec<u8>, Vec<u8>)>);

impl Records {
    /// Each record is `LENGTH KEY=VALUE\n`, and the value may hold any byte.
    pub(super) fn parse(mut data: &[u8]) -> io::Result<Self> {
        let malformed = || io::Error::other("a PAX header is malformed");
        let mut records = Vec::new();
        while !data.is_empty() {
            let (digits, _) = split_once(data, b' ').ok_or_else(malformed)?;
            let len = usize::try_from(decimal(digits)?).map_err(|_| malformed())?;
            let (record, rest) = data.split_at_checked(len).ok_or_else(malformed)?;
            let pair = record.get(digits.len() + 1..).and_then(|pair| pair.strip_suffix(b"\n"));
            let (key, value) =
                pair.and_then(|pair| split_once(pair, b'=')).ok_or_else(malformed)?;
            records.push((key.to_vec(), value.to_vec()));
            data = rest;
        }
        Ok(Self(records))
    }

    /// The last value of `key`. An empty one leaves the header's own field in force.
    pub(super) fn get(&self, key: &str) -> Option<&[u8]> {
        let (_, value) = self.iter().rfind(|(name, _)| *name == key.as_bytes())?;
        if value.is_empty() { None } else { Some(value) }
    }

    pub(super) fn iter(&self) -> impl DoubleEndedIterator<Item = (&[u8], &[u8])> {
        self.0.iter().map(|(key, value)| (&key[..], &value[..]))
    }

    pub(super) fn xattrs(&self) -> Vec<(Vec<u8>, Vec<u8>)> {
        let mut xattrs = Vec::new();
        for (key, value) in self.iter() {
            if let Some(name) = key.strip_prefix(b"SCHILY.xattr.") {
                xattrs.push((name.to_vec(), value.to_vec()));
            }
        }
        xattrs
    }
}

fn split_once(bytes: &[u8], separator: u8) -> Option<(&[u8], &[u8])> {
    let index = bytes.iter().position(|&byte| byte == separator)?;
    Some((&bytes[..index], &bytes[index + 1..]))
}

pub(super) fn decimal(digits: &[u8]) -> io::Result<u64> {
    String::from_utf8_lossy(digits).parse().map_err(|_| not_a_number(digits))
}

fn not_a_number(text: &[u8]) -> io::Error {
    let start = text[..text.len().min(40)].escape_ascii();
    io::Error::other(format!("a PAX header has \"{start}\" for a number"))
}

/// Reads `[-]SECONDS[.FRACTION]` into a `timespec`, whose nanoseconds are never negative.
pub(super) fn time(text: &[u8]) -> io::Result<(i64, u32)> {
    let unsigned = text.strip_prefix(b"-").unwrap_or(text);
    let (whole, fraction) = split_once(unsigned, b'.').unwrap_or((unsigned, b""));
    let seconds = i64::try_from(decimal(whole)?).map_err(|_| not_a_number(text))?;
    let digits: Vec<u8> = fraction.iter().chain(&[b'0'; 9]).take(9).copied().collect();
    let nanoseconds = u32::try_from(decimal(&digits)?).map_err(|_| not_a_number(text))?;
    Ok(match (text.starts_with(b"-"), nanoseconds) {
        (false, _) => (seconds, nanoseconds),
        (true, 0) => (-seconds, 0),
        (true, _) => (-seconds - 1, 1_000_000_000 - nanoseconds),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_may_hold_newlines() {
        let records = Records::parse(b"27 SCHILY.xattr.user.a=\n=\n\n9 path=x\n").unwrap();
        assert_eq!(records.xattrs(), [(b"user.a".to_vec(), b"\n=\n".to_vec())]);
        assert_eq!(records.get("path"), Some(&b"x"[..]));
    }

    #[test]
    fn a_wrong_length_is_refused() {
        for data in ["0 a=b\n", "5 a=b\n", "7 a=b\n", "6 abc\n", "x a=b\n", "6"] {
            assert!(Records::parse(data.as_bytes()).is_err(), "{data}");
        }
    }

    #[test]
    fn times_keep_their_sign_and_nanoseconds() {
        assert_eq!(time(b"12").unwrap(), (12, 0));
        assert_eq!(time(b"12.0000000019").unwrap(), (12, 1));
        assert_eq!(time(b"-1.25").unwrap(), (-2, 750_000_000));
    }
}
