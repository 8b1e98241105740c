//! Notices an image that is truncated under the emulated host.
//!
//! QEMU answers a read past the end of a file with zeroes, not with an error. The run ends instead,
//! so that nobody takes those zeroes for data.

use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use crate::descriptors::descriptor_path;
use crate::{Disk, Error, RunHandle};

const INTERVAL: Duration = Duration::from_millis(100);

/// A thread that checks the images' sizes until it is finished or dropped.
pub(crate) struct SizeWatch {
    is_running: Sender<()>,
    thread: JoinHandle<Result<(), Error>>,
}

struct Image {
    file: File,
    path: PathBuf,
    bytes: u64,
}

impl SizeWatch {
    /// Starts to watch `disks`, and aborts the run when one has shrunk.
    pub fn start(disks: &[Disk], run: RunHandle) -> io::Result<Self> {
        let mut images = Vec::new();
        for disk in disks.iter().flat_map(Disk::layers) {
            let file = File::from(disk.as_fd().try_clone_to_owned()?);
            let path = fs::read_link(descriptor_path(&file))?;
            images.push(Image { file, path, bytes: disk.bytes() });
        }
        let (is_running, end) = mpsc::channel();
        let watch = move || loop {
            let is_last_check = end.recv_timeout(INTERVAL) != Err(RecvTimeoutError::Timeout);
            if let Some(image) = images.iter().find(|image| image.has_shrunk()) {
                let error = Error::Truncated(image.path.clone());
                run.abort(error.to_string());
                return Err(error);
            }
            if is_last_check {
                return Ok(());
            }
        };
        let thread = thread::Builder::new().name("disk-sizes".into()).spawn(watch)?;
        Ok(Self { is_running, thread })
    }

    /// Checks once more, and says whether an image has shrunk during the run.
    pub fn finish(self) -> Result<(), Error> {
        drop(self.is_running);
        self.thread.join().unwrap_or_else(|cause| std::panic::resume_unwind(cause))
    }
}

impl Image {
    /// A seek also measures a block device. QEMU names each offset, so the position is free to move.
    fn has_shrunk(&self) -> bool {
        (&self.file).seek(SeekFrom::End(0)).is_ok_and(|length| length < self.bytes)
    }
}
