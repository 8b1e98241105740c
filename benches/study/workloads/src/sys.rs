//! Mappings and allocations, straight from the C library.

use std::ffi::{c_int, c_void};
use std::fs::File;
use std::os::fd::AsRawFd;
use std::{io, ptr, slice};

pub const PAGE: usize = 4096;
pub const HUGE_PAGE: usize = 2 << 20;

const PROT_READ: c_int = 1;
const PROT_WRITE: c_int = 2;
const MAP_SHARED: c_int = 1;
const MAP_PRIVATE: c_int = 2;
const MAP_ANONYMOUS: c_int = 0x20;
const MADV_HUGEPAGE: c_int = 14;
const MADV_NOHUGEPAGE: c_int = 15;
const M_MMAP_THRESHOLD: c_int = -3;

unsafe extern "C" {
    fn mmap(
        at: *mut c_void,
        len: usize,
        how: c_int,
        flags: c_int,
        fd: c_int,
        from: i64,
    ) -> *mut c_void;
    fn munmap(at: *mut c_void, len: usize) -> c_int;
    fn madvise(at: *mut c_void, len: usize, advice: c_int) -> c_int;
    fn malloc(len: usize) -> *mut c_void;
    fn free(block: *mut c_void);
    safe fn malloc_trim(pad: usize) -> c_int;
    safe fn mallopt(parameter: c_int, value: c_int) -> c_int;
}

#[derive(Clone, Copy)]
pub enum Source<'a> {
    Anonymous,
    Private(&'a File),
    Shared(&'a File),
}

pub struct Mapping(*mut c_void, usize);

/// Anonymous memory, on a huge page's boundary.
pub struct Buffer(Mapping);

pub struct Block(*mut c_void);

impl Mapping {
    /// A file is always mapped from its start, so that no two of its mappings can merge.
    pub fn new(source: Source<'_>, len: usize) -> io::Result<Self> {
        let (how, flags, fd) = match source {
            Source::Anonymous => (PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1),
            Source::Private(file) => (PROT_READ, MAP_PRIVATE, file.as_raw_fd()),
            Source::Shared(file) => (PROT_READ, MAP_SHARED, file.as_raw_fd()),
        };
        // SAFETY: the kernel chooses a place that is free.
        let at = unsafe { mmap(ptr::null_mut(), len, how, flags, fd, 0) };
        if at.addr() == usize::MAX { Err(io::Error::last_os_error()) } else { Ok(Self(at, len)) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is this value's, and every borrow of it has ended.
        unsafe { munmap(self.0, self.1) };
    }
}

impl Buffer {
    /// A kernel may ignore the request for huge pages.
    pub fn new(len: usize, wants_huge_pages: bool) -> io::Result<Self> {
        let mapping = Mapping::new(Source::Anonymous, len.next_multiple_of(HUGE_PAGE) + HUGE_PAGE)?;
        let advice = if wants_huge_pages { MADV_HUGEPAGE } else { MADV_NOHUGEPAGE };
        // SAFETY: neither advice changes what the memory holds.
        unsafe { madvise(mapping.0, mapping.1, advice) };
        Ok(Self(mapping))
    }

    /// The slice is at least as long as was asked for.
    pub fn words(&mut self) -> &mut [usize] {
        let Mapping(at, len) = self.0;
        let start = at.map_addr(|it| it.next_multiple_of(HUGE_PAGE));
        // SAFETY: the mapping is writable and zeroed, and has a huge page to spare for the rounding.
        unsafe { slice::from_raw_parts_mut(start.cast(), (len - HUGE_PAGE) / size_of::<usize>()) }
    }
}

impl Block {
    pub fn new(len: usize, is_touched: bool) -> io::Result<Self> {
        // SAFETY: any length may be asked for.
        let block = unsafe { malloc(len) };
        if block.is_null() {
            return Err(io::ErrorKind::OutOfMemory.into());
        }
        for offset in (0..if is_touched { len } else { 0 }).step_by(PAGE) {
            // SAFETY: the offset is within the block.
            unsafe { block.cast::<u8>().add(offset).write_volatile(1) };
        }
        Ok(Self(std::hint::black_box(block)))
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: the block came from `malloc`, and is freed once.
        unsafe { free(self.0) };
    }
}

/// Makes `malloc` behave as in a new process: it would keep what was freed, and stop using `mmap`.
pub fn reset_heap() {
    mallopt(M_MMAP_THRESHOLD, 128 << 10);
    malloc_trim(0);
}
