//! A process of the user's that supplies a restored guest's pages through a userfaultfd, by
//! Firecracker's protocol.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use serde_json::json;
use turnstile_devices::GuestRam;
use turnstile_devices::page_set::PAGE_SIZE;
use turnstile_devices::userfault::delegate_faults;
use turnstile_sys::{Context, descriptors};

use crate::memory::{HUGE_PAGE, HugePages};

#[derive(Debug)]
pub(crate) struct PageServer {
    /// The server takes the end of this connection for the end of the VM.
    socket: UnixStream,
    /// If the server dies, this keeps the guest waiting. It would otherwise read zeroes.
    faults: Option<OwnedFd>,
}

impl PageServer {
    pub(super) fn new(socket: UnixStream) -> Self {
        Self { socket, faults: None }
    }

    /// Has the server fill `ram`, which nothing has touched.
    pub(crate) fn take_over(&mut self, ram: &GuestRam, pages: HugePages) -> io::Result<()> {
        let faults = delegate_faults(ram).context(
            "get a userfaultfd, which takes access to /dev/userfaultfd or vm.unprivileged_userfaultfd",
        )?;
        let page_size = if pages == HugePages::Hugetlb { HUGE_PAGE } else { PAGE_SIZE };
        let mut regions = Vec::new();
        for span in ram.spans(0..ram.page_count()) {
            regions.push(json!({
                "base_host_virt_addr": span.host.addr(),
                "size": span.byte_len(),
                "offset": span.file_offset(),
                "page_size": page_size,
                // The protocol has bytes under this name too.
                "page_size_kib": page_size,
            }));
        }
        descriptors::send(&self.socket, &serde_json::to_vec(&regions)?, &[faults.as_fd()])?;
        self.faults = Some(faults);
        Ok(())
    }
}
