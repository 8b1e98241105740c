//! The open image, as imago reaches it. With this as its only storage, imago cannot open a file.

use std::sync::{Arc, Mutex};
use std::{fmt, io};

use imago::Storage;
use imago::io_buffers::{IoVector, IoVectorMut};
use imago::storage::drivers::CommonStorageHelper;
use turnstile_sys as sys;

use super::order::WriteOrder;
use crate::virtio::block::image::Image;
use crate::virtio::block::layers::place::at_most;

pub(super) struct ImageStorage {
    image: Arc<Image>,
    order: Arc<Mutex<WriteOrder>>,
    helper: CommonStorageHelper,
}

impl ImageStorage {
    pub(super) fn new(image: Arc<Image>, order: Arc<Mutex<WriteOrder>>) -> Self {
        Self { image, order, helper: CommonStorageHelper::default() }
    }
}

impl Storage for ImageStorage {
    fn size(&self) -> io::Result<u64> {
        self.image.current_size()
    }

    /// The file may end within its last table or compressed cluster, but not before it.
    unsafe fn pure_readv(&self, mut buffers: IoVectorMut<'_>, offset: u64) -> io::Result<()> {
        let mut bytes = vec![0; at_most(buffers.len(), usize::MAX)];
        let len = at_most(self.size()?.saturating_sub(offset), bytes.len());
        if len == 0 {
            return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the image is cut short"));
        }
        self.image.read_bytes(offset, &mut bytes[..len])?;
        buffers.copy_from_slice(&bytes);
        Ok(())
    }

    unsafe fn pure_writev(&self, buffers: IoVector<'_>, offset: u64) -> io::Result<()> {
        let mut bytes = vec![0; at_most(buffers.len(), usize::MAX)];
        buffers.copy_into_slice(&mut bytes);
        sys::lock(&self.order).write_metadata(offset, bytes)
    }

    /// What is held back waits for [`WriteOrder::commit`].
    fn flush(&self) -> io::Result<()> {
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        self.image.flush()
    }

    /// Nothing that has been read is kept here.
    unsafe fn invalidate_cache(&self) -> io::Result<()> {
        Ok(())
    }

    fn get_storage_helper(&self) -> &CommonStorageHelper {
        &self.helper
    }
}

impl fmt::Display for ImageStorage {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("the image")
    }
}

impl fmt::Debug for ImageStorage {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.image.fmt(formatter)
    }
}
