//! Recognises files that are not raw images, in order to refuse them.
//!
//! No format is ever chosen this way: a guest can write any magic number to a raw disk, and would
//! then have its bytes parsed as tables.

/// A kind of file that is easily mistaken for a raw image.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ForeignFormat {
    /// A container format, by the name that `qemu-img` has for it.
    Container(&'static str),
    /// A compressed file, by the program that unpacks it.
    Compressed(&'static str),
}

/// Tells the format from the first bytes of a file.
pub fn sniff_foreign_format(start: &[u8]) -> Option<ForeignFormat> {
    use ForeignFormat::{Compressed, Container};
    const MAGIC: &[(usize, &[u8], ForeignFormat)] = &[
        (0, b"QFI\xfb\0\0\0\x01", Container("qcow")),
        (0, b"QFI\xfb", Container("qcow2")),
        (0, b"QED\0", Container("qed")),
        (0, b"KDMV", Container("vmdk")),
        (0, b"COWD", Container("vmdk")),
        (0, b"# Disk DescriptorFile", Container("vmdk")),
        (0, b"vhdxfile", Container("vhdx")),
        (0, b"conectix", Container("vpc")),
        (0x40, b"\x7f\x10\xda\xbe", Container("vdi")),
        (0, b"\x1f\x8b\x08", Compressed("gzip")),
        (0, b"\xfd7zXZ\0", Compressed("xz")),
        (0, b"\x28\xb5\x2f\xfd", Compressed("zstd")),
        (0, b"\x04\x22\x4d\x18", Compressed("lz4")),
        (0, b"\x02\x21\x4c\x18", Compressed("lz4")),
        (4, b"1AY&SY", Compressed("bzip2")),
        (0, b"PK\x03\x04", Compressed("zcat")),
    ];
    let matches =
        |offset: usize, magic| start.get(offset..).is_some_and(|at| at.starts_with(magic));
    MAGIC.iter().find(|(offset, magic, _)| matches(*offset, *magic)).map(|(.., format)| *format)
}

impl ForeignFormat {
    /// What to call such a file.
    pub fn description(self) -> String {
        match self {
            Self::Container("vpc") => "a VHD image".into(),
            Self::Container(name @ ("qcow" | "qcow2")) => format!("a {name} image"),
            Self::Container(name) => format!("a {} image", name.to_uppercase()),
            Self::Compressed("zcat") => "a zip archive".into(),
            Self::Compressed(program) => format!("compressed with {program}"),
        }
    }

    /// The shell command that turns `file` into the plain file `output`.
    pub fn conversion(self, file: &str, output: &str) -> String {
        let file = format!("'{}'", file.replace('\'', r"'\''"));
        match self {
            Self::Container(name) => format!("qemu-img convert -f {name} -O raw {file} {output}"),
            Self::Compressed(program) => format!("{program} -dc < {file} > {output}"),
        }
    }
}
