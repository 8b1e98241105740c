//! Tells what a kernel file is, and loads it.

mod bzimage;
mod elf;
mod kaslr;
mod sniff;

use std::fs::File;
use std::io;
use std::path::Path;

use kaslr::{Relocations, Slide};
use linux_loader::bootparam::{KASLR_FLAG, setup_header};
pub(crate) use sniff::is_kernel;
use vm_memory::{Address, GuestAddress, GuestMemoryMmap};

use crate::loader::{Segment, Unbootable, open_regular, read_up_to};
use crate::stats::Kaslr;
use crate::{Error, cmdline};

/// How much of a file's start tells its kind.
const HEAD_LEN: usize = 4096;

/// How the kernel takes control.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Entry {
    /// The kernel starts in 32-bit protected mode, by Xen's PVH protocol.
    Pvh(GuestAddress),
    /// The kernel starts in long mode, by Linux's own protocol.
    Linux(GuestAddress, setup_header),
}

/// How a kernel can come to lie at a random place.
#[derive(Debug)]
enum KaslrSupport {
    Fixed,
    /// The kernel chooses a place as it unpacks itself, if it is built to.
    ByItself,
    /// A loader may move the kernel, and then enters it by Linux's own protocol.
    ByLoader {
        relocations: Relocations,
        entry: GuestAddress,
    },
}

/// What a kernel's headers say.
#[derive(Debug)]
pub(crate) struct Headers {
    pub(crate) entry: Entry,
    /// Where the memory that the kernel needs to start ends.
    pub(crate) end: u64,
    /// The longest command line that the kernel takes, in bytes.
    pub(crate) cmdline_limit: usize,
    /// What `uname -r` prints, if the kernel is Linux.
    pub(crate) release: Option<String>,
    segments: Vec<Segment>,
    kaslr_support: KaslrSupport,
}

/// An open kernel that has passed every check.
#[derive(Debug)]
pub(crate) struct Kernel {
    pub(crate) file: File,
    pub(crate) headers: Headers,
    /// Set once `headers` describe the kernel at a random place.
    slide: Option<Slide>,
}

impl Kernel {
    pub(crate) fn open(path: &Path) -> Result<Self, Unbootable> {
        let (file, size) = open_regular(path)?;
        let head = read_up_to(&file, 0, HEAD_LEN)?;
        let headers = if elf::matches(&head) {
            elf::read(&file, &head, size)?
        } else if bzimage::matches(&head) {
            bzimage::read(&file, &head, size)?
        } else {
            return Err(Unbootable::Because(sniff::describe(&head, path)));
        };
        let release = headers.release.as_deref().unwrap_or("none");
        log::debug!(
            "opened the kernel {}, of {size} bytes; Linux release: {release}",
            path.display()
        );
        Ok(Self { file, headers, slide: None })
    }

    /// Says whether the kernel gets a random place when it boots with `cmdline`.
    pub(crate) fn kaslr(&self, cmdline: &str) -> Kaslr {
        let (state, message) = match self.headers.kaslr_support {
            _ if cmdline::sets(cmdline, "nokaslr") => ("off", "the command line has nokaslr"),
            KaslrSupport::Fixed => (
                "off",
                "the kernel's file does not allow moving it; boot a bzImage that is built with \
                 RANDOMIZE_BASE, or the vmlinux that is unpacked from one",
            ),
            KaslrSupport::ByItself => {
                ("left_to_kernel", "a bzImage places itself, if it is built with RANDOMIZE_BASE")
            }
            KaslrSupport::ByLoader { .. } => ("on", "Turnstile puts the kernel at a random place"),
        };
        Kaslr { state: state.into(), message: message.into() }
    }

    /// Chooses a random place below `limit`, where the kernel and `cmdline` allow that.
    pub(crate) fn randomize(&mut self, cmdline: &str, mut limit: u64) -> io::Result<()> {
        let KaslrSupport::ByLoader { entry, .. } = self.headers.kaslr_support else {
            return Ok(());
        };
        if cmdline::sets(cmdline, "nokaslr") {
            return Ok(());
        }
        // These parameters take RAM away, perhaps from under the kernel. Its virtual place is
        // still random.
        if cmdline::sets(cmdline, "mem") || cmdline::sets(cmdline, "memmap") {
            limit = 0;
        }
        let slide = Slide::random(self.headers.end, limit)?;
        for segment in &mut self.headers.segments {
            segment.address = segment.address.unchecked_add(slide.physical);
        }
        self.headers.end += slide.physical;
        // The flag has Linux randomize its direct map, its modules and its other regions too.
        // PVH has no way to pass it.
        let header = setup_header { loadflags: KASLR_FLAG, ..minimal_header() };
        self.headers.entry = Entry::Linux(entry.unchecked_add(slide.physical), header);
        self.slide = Some(slide);
        Ok(())
    }

    pub(crate) fn load(&self, memory: &GuestMemoryMmap) -> io::Result<()> {
        for segment in &self.headers.segments {
            segment.load(&self.file, memory)?;
        }
        if let KaslrSupport::ByLoader { relocations, .. } = &self.headers.kaslr_support
            && let Some(slide) = self.slide
        {
            relocations.apply(slide, self.headers.end, memory)?;
        }
        // The address is left out: a random one is the guest's secret.
        match self.headers.entry {
            Entry::Pvh(_) => log::debug!("loaded the kernel, to enter it by PVH"),
            Entry::Linux(..) => log::debug!("loaded the kernel, to enter it by Linux's protocol"),
        }
        Ok(())
    }
}

/// Says whether the kernel at `path` gets a random place.
pub fn kaslr_of(path: &Path) -> Result<Kaslr, Error> {
    let kernel = Kernel::open(path).map_err(|error| Error::file("--kernel", path, error))?;
    Ok(kernel.kaslr(""))
}

/// Whether the file at `path` is a Linux kernel.
pub fn is_linux_kernel(path: &Path) -> bool {
    Kernel::open(path).is_ok_and(|kernel| kernel.headers.release.is_some())
}

/// Stands in for the header of a `bzImage`, which an ELF does not have.
fn minimal_header() -> setup_header {
    setup_header {
        boot_flag: 0xaa55,
        header: u32::from_le_bytes(*b"HdrS"),
        // Linux takes a version of 0 to mean that there are no parameters.
        version: 0x020c,
        ..Default::default()
    }
}
