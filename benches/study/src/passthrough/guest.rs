//! The root image, and the workload in it.

use std::fs::File;
use std::io;
use std::path::Path;

use crate::root::Root;

pub const MEMORY_MIB: u64 = 512;
pub const ROOT_MIB: u64 = 256;

pub const WORKLOAD: &str = "/bin/read-block";
pub const MARK: &str = "the block is read";

/// It takes the disk to read. It then idles, because a teardown would slow the VMs still starting.
fn workload() -> String {
    format!(
        "#!/bin/busybox sh\n\
         until [ -b $1 ]; do /bin/busybox sleep 0.1; done\n\
         /bin/busybox dd if=$1 of=/dev/null bs=4096 count=1 iflag=direct status=none || exit\n\
         echo {MARK}\n\
         exec /bin/busybox sleep 1d\n"
    )
}

/// A guest without a device reads its root, so that it runs the same programs.
pub fn disk(has_device: bool) -> &'static str {
    if has_device { "/dev/nvme0n1" } else { "/dev/pmem0" }
}

/// Leaves all of the image in the page cache.
pub fn make_root(dir: &Path) -> anyhow::Result<Root> {
    let root = Root::gather(dir.into(), &[])?;
    root.add_executable("read-block", workload().as_bytes())?;
    root.pack(ROOT_MIB)?;
    io::copy(&mut File::open(root.image())?, &mut io::sink())?;
    Ok(root)
}
