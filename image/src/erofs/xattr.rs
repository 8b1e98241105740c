//! Extended attributes, which follow their inode.

const HEADER_LEN: usize = 12;
/// An inode counts its attributes' size in 16 bits, in units of 4 bytes.
const MAX_ENTRIES_LEN: usize = 4 * (u16::MAX as usize - 1);

/// The prefixes that erofs stores as a number. Those without a final dot are whole names.
const PREFIXES: [(&[u8], u8); 5] = [
    (b"user.", 1),
    (b"system.posix_acl_access", 2),
    (b"system.posix_acl_default", 3),
    (b"trusted.", 4),
    (b"security.", 6),
];

/// An inode's extended attributes, as a row of `erofs_xattr_entry`.
#[derive(Default)]
pub(crate) struct Xattrs(Box<[u8]>);

impl Xattrs {
    /// Encodes pairs of distinct names and values. Names that Linux has no use for are left out.
    pub(crate) fn new<'a>(
        pairs: impl IntoIterator<Item = (&'a [u8], &'a [u8])>,
    ) -> Result<Self, &'static str> {
        const TOO_LARGE: &str = "its extended attributes are too large";
        let mut entries = Vec::new();
        for (name, value) in pairs {
            let Some((index, suffix)) = split_name(name) else {
                log::debug!("leaving out the extended attribute {}", name.escape_ascii());
                continue;
            };
            let (Ok(suffix_len), Ok(value_len)) =
                (u8::try_from(suffix.len()), u16::try_from(value.len()))
            else {
                return Err(TOO_LARGE);
            };
            entries.extend([suffix_len, index]);
            entries.extend(value_len.to_le_bytes());
            entries.extend(suffix);
            entries.extend(value);
            entries.resize(entries.len().next_multiple_of(4), 0);
        }
        if entries.len() > MAX_ENTRIES_LEN {
            return Err(TOO_LARGE);
        }
        Ok(Self(entries.into()))
    }

    /// The bytes that the attributes take after the inode.
    pub(crate) fn len(&self) -> usize {
        if self.is_empty() { 0 } else { HEADER_LEN + self.0.len() }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The inode's `i_xattr_icount`.
    pub(super) fn icount(&self) -> u16 {
        if self.is_empty() { 0 } else { u16::try_from(self.0.len() / 4 + 1).unwrap_or(u16::MAX) }
    }

    pub(super) fn encode(&self, out: &mut Vec<u8>) {
        if !self.is_empty() {
            out.extend([0; HEADER_LEN]);
            out.extend(&self.0);
        }
    }
}

fn split_name(name: &[u8]) -> Option<(u8, &[u8])> {
    for (prefix, index) in PREFIXES {
        if let Some(suffix) = name.strip_prefix(prefix)
            && suffix.is_empty() != prefix.ends_with(b".")
            && !suffix.contains(&0)
        {
            return Some((index, suffix));
        }
    }
    None
}
