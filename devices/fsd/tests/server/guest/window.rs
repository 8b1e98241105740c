//! The VMM's side of the DAX window. It records the messages, and maps nothing.

use std::fs::File;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::{Arc, Mutex};
use std::{io, thread};

use vhost::vhost_user::message::VhostUserMMap;
use vhost::vhost_user::{
    Error, Frontend, FrontendReqHandler, VhostUserFrontend, VhostUserFrontendReqHandlerMut,
};

#[derive(Default)]
pub struct Window {
    /// A message without a file unmaps.
    pub messages: Vec<(VhostUserMMap, Option<File>)>,
    pub refusing: bool,
}

impl Window {
    pub(super) fn attach(window: &Arc<Mutex<Self>>, frontend: &mut Frontend) {
        let mut channel = FrontendReqHandler::new(window.clone()).unwrap();
        channel.set_reply_ack_flag(true);
        frontend.set_backend_request_fd(&channel.get_tx_raw_fd()).unwrap();
        thread::spawn(move || {
            while matches!(channel.handle_request(), Ok(_) | Err(Error::ReqHandlerError(_))) {}
        });
    }
}

impl VhostUserFrontendReqHandlerMut for Window {
    fn shmem_map(&mut self, request: &VhostUserMMap, fd: &dyn AsRawFd) -> io::Result<u64> {
        if self.refusing {
            return Err(io::Error::from_raw_os_error(libc::ENOMEM));
        }
        // SAFETY: the caller keeps it open during this call.
        let file = unsafe { BorrowedFd::borrow_raw(fd.as_raw_fd()) }.try_clone_to_owned()?;
        self.messages.push((*request, Some(file.into())));
        Ok(0)
    }

    fn shmem_unmap(&mut self, request: &VhostUserMMap) -> io::Result<u64> {
        self.messages.push((*request, None));
        Ok(0)
    }
}
