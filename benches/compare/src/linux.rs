//! The Linux guest: the user's kernel, and a root whose init only tells that it runs.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result};
use turnstile_harness::program::make_ext4;
use turnstile_vmm::{Disk, Vm};

use crate::boot_trace::MARK_LEAF;
use crate::options::Options;

const ROOT_FILE: &str = "root.ext4";
const INITRD_FILE: &str = "initrd";

pub struct Linux {
    pub kernel: PathBuf,
    /// The peers' initrd, within the bench's directory.
    pub initrd: Option<PathBuf>,
    /// What `--rootfs` names.
    pub tree: Option<PathBuf>,
    root: Vec<u8>,
}

impl Linux {
    pub fn prepare(options: &Options, directory: &Path) -> Result<Option<Self>> {
        let Some(kernel) = &options.kernel else { return Ok(None) };
        let kernel = path::absolute(kernel)?;
        let image = directory.join(ROOT_FILE);
        make_root(&image, &directory.join("root")).context("cannot make a root image")?;
        let mut initrd = None;
        if options.lend_initramfs {
            let vm = Vm::builder().kernel(&kernel).rootfs(Disk::new(&image)).prepare()?;
            let bytes = vm.read_initrd()?.context("the kernel is not Linux")?;
            fs::write(directory.join(INITRD_FILE), bytes)?;
            initrd = Some(INITRD_FILE.into());
        }
        let tree =
            if let Some(tree) = &options.rootfs { Some(path::absolute(tree)?) } else { None };
        Ok(Some(Self { kernel, initrd, tree, root: fs::read(image)? }))
    }

    /// Puts a root that was never mounted into `directory`, and returns its name.
    pub fn fresh_root(&self, directory: &Path) -> Result<&'static str> {
        let mut file = File::create(directory.join(ROOT_FILE))?;
        file.write_all(&self.root)?;
        file.sync_all()?;
        Ok(ROOT_FILE)
    }
}

fn make_root(image: &Path, tree: &Path) -> Result<()> {
    for name in ["dev", "proc", "sbin", "sys"] {
        fs::create_dir_all(tree.join(name))?;
    }
    let init =
        File::options().write(true).create_new(true).mode(0o755).open(tree.join("sbin/init"));
    init?.write_all(&marking_init())?;
    make_ext4(tree, image, 8, &["-E", "lazy_itable_init=0"])
}

/// A static program of one segment, which sets the mark and then sleeps.
fn marking_init() -> Vec<u8> {
    const BASE: u64 = 0x40_0000;
    const FILE_HEADER: u16 = 64;
    const PROGRAM_HEADER: u16 = 56;
    let [a, b, c, d] = MARK_LEAF.to_le_bytes();
    let code = [
        &[0xb8, a, b, c, d][..], // mov eax, MARK_LEAF
        &[0x0f, 0xa2],           // cpuid
        &[0xb8, 34, 0, 0, 0],    // again: mov eax, SYS_pause
        &[0x0f, 0x05],           // syscall
        &[0xeb, 0xf7],           // jmp again
    ]
    .concat();
    let headers = u64::from(FILE_HEADER + PROGRAM_HEADER);
    let size = headers + code.len() as u64;
    [
        b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0",
        [libc::ET_EXEC, libc::EM_X86_64].map(u16::to_le_bytes).as_flattened(),
        &libc::EV_CURRENT.to_le_bytes(),
        // The entry point, the program header, no sections and no flags.
        [BASE + headers, FILE_HEADER.into(), 0].map(u64::to_le_bytes).as_flattened(),
        [0, 0, FILE_HEADER, PROGRAM_HEADER, 1, 0, 0, 0].map(u16::to_le_bytes).as_flattened(),
        [libc::PT_LOAD, libc::PF_R | libc::PF_X].map(u32::to_le_bytes).as_flattened(),
        // The whole file, at `BASE`.
        [0, BASE, BASE, size, size, 0x1000].map(u64::to_le_bytes).as_flattened(),
        &code,
    ]
    .concat()
}
