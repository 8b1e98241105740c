//! Tells root file systems apart by their superblocks.

/// A file system that PID 1 mounts without being told its type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileSystem {
    /// ext4, whose driver also mounts ext2 and ext3.
    Ext4,
    /// The Enhanced Read-Only File System.
    Erofs,
    /// Squashfs 4.
    Squashfs,
}

impl FileSystem {
    /// Every file system, longest magic first: ext4's two bytes can occur by chance in the others.
    pub const ALL: [Self; 3] = [Self::Squashfs, Self::Erofs, Self::Ext4];

    /// How many bytes from the start of a device [`Self::identify`] needs at most.
    pub const HEAD_LEN: usize = 4096;

    /// The file system on the device that starts with `head`.
    pub fn identify(head: &[u8]) -> Option<Self> {
        Self::ALL.into_iter().find(|candidate| {
            let (offset, magic) = candidate.magic();
            head.get(offset..).is_some_and(|bytes| bytes.starts_with(magic))
        })
    }

    /// The name of its type for `mount`, which is also the name of its module.
    pub fn name(self) -> &'static str {
        match self {
            Self::Ext4 => "ext4",
            Self::Erofs => "erofs",
            Self::Squashfs => "squashfs",
        }
    }

    fn magic(self) -> (usize, &'static [u8]) {
        match self {
            Self::Ext4 => (1080, &[0x53, 0xef]),
            Self::Erofs => (1024, &[0xe2, 0xe1, 0xf5, 0xe0]),
            Self::Squashfs => (0, b"hsqs"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_or_blank_device_has_no_file_system() {
        for len in [0, 3, 1025, 1081, FileSystem::HEAD_LEN] {
            assert_eq!(FileSystem::identify(&vec![0; len]), None);
        }
    }

    #[test]
    fn compressed_data_that_resembles_ext4_is_still_squashfs() {
        let mut head = [0; FileSystem::HEAD_LEN];
        head[1080..1082].copy_from_slice(&0xef53_u16.to_le_bytes());
        assert_eq!(FileSystem::identify(&head), Some(FileSystem::Ext4));
        head[..4].copy_from_slice(&0x7371_7368_u32.to_le_bytes());
        assert_eq!(FileSystem::identify(&head), Some(FileSystem::Squashfs));
    }
}
