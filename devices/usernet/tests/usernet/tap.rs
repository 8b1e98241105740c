//! A tap whose frames two threads carry to and from the link, as a VMM would.

use std::fs::{File, OpenOptions};
use std::io::{ErrorKind, Read, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::sync::{Arc, RwLock, RwLockWriteGuard};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use turnstile_sys::wait_readable;
use turnstile_usernet::Framing;

/// Makes `eth0` in this thread's namespace.
pub fn open(framing: Framing) -> File {
    let mut options = OpenOptions::new();
    let tap = options.read(true).write(true).custom_flags(libc::O_NONBLOCK).open("/dev/net/tun");
    let tap = tap.unwrap();
    let header = if framing == Framing::Virtio { libc::IFF_VNET_HDR } else { 0 };
    let flags = u16::try_from(libc::IFF_TAP | libc::IFF_NO_PI | header).unwrap();
    let mut request = [0; size_of::<libc::ifreq>()];
    request[..4].copy_from_slice(b"eth0");
    request[libc::IFNAMSIZ..][..2].copy_from_slice(&flags.to_ne_bytes());
    // SAFETY: each call gets the argument that its request takes.
    unsafe {
        assert_eq!(libc::ioctl(tap.as_raw_fd(), libc::TUNSETIFF, request.as_mut_ptr()), 0);
        if framing == Framing::Virtio {
            assert_eq!(libc::ioctl(tap.as_raw_fd(), libc::TUNSETVNETHDRSZ, &12), 0);
            assert_eq!(libc::ioctl(tap.as_raw_fd(), libc::TUNSETOFFLOAD, libc::TUN_F_CSUM), 0);
        }
    }
    tap
}

pub struct Relay {
    gate: Arc<RwLock<()>>,
    /// Closing this ends the threads.
    stop: Option<std::io::PipeWriter>,
    threads: Vec<JoinHandle<()>>,
}

impl Relay {
    pub fn start(tap: &File, link: OwnedFd) -> Self {
        let link = File::from(link);
        let gate = Arc::new(RwLock::new(()));
        let (stopped, stop) = std::io::pipe().unwrap();
        let threads = [[tap, &link], [&link, tap]].map(|ends| {
            let [from, to] = ends.map(|end| end.try_clone().unwrap());
            let stopped = stopped.try_clone().unwrap();
            let gate = Arc::clone(&gate);
            thread::spawn(move || {
                let mut frame = vec![0; 1 << 17];
                while !wait_readable([from.as_fd(), stopped.as_fd()], None).unwrap()[1] {
                    drop(gate.read());
                    let Ok(len) = (&from).read(&mut frame) else { continue };
                    while (&to)
                        .write(&frame[..len])
                        .is_err_and(|e| e.kind() == ErrorKind::WouldBlock)
                    {
                        thread::sleep(Duration::from_micros(200));
                    }
                }
            })
        });
        Self { gate, stop: Some(stop), threads: threads.into() }
    }

    /// No frame moves until the guard is dropped.
    pub fn pause(&self) -> RwLockWriteGuard<'_, ()> {
        self.gate.write().unwrap()
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.stop = None;
        for thread in self.threads.drain(..) {
            thread.join().unwrap();
        }
    }
}
