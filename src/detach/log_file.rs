//! The log of a detached VM: a ring in a file, which one process writes and any number read.
//!
//! The file lies beside the control socket, and outlives the VM. After a [`Header`] it has an entry
//! of two bytes for each byte of output: its [`Stream`], and the byte. A reader can thus begin
//! anywhere, and a console that prints a byte at a time gets as much room as any other output. The
//! writer holds a lock on the file until the VM has ended, and never waits for a reader.

use std::cmp::Reverse;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use tempfile::TempPath;
use turnstile_api::control::{existing_directories, parse_id};

const EXTENSION: &str = "log";

/// The most output that one call appends.
pub const CHUNK_BYTES: usize = 16 << 10;

/// How much of the latest output can be read.
const KEPT_ENTRIES: u64 = 1 << 20;

/// The ring also has room for the chunk that is being written.
const RING_ENTRIES: u64 = KEPT_ENTRIES + CHUNK_BYTES as u64;

const ENTRY_BYTES: usize = 2;
const STATUS_OFFSET: u64 = 8;
const HEADER_BYTES: usize = 16;

/// How long a VM's process may take from closing its control socket to its exit.
const EXIT_TIMEOUT: Duration = Duration::from_secs(3);

/// The limits on the logs of VMs that have ended. The oldest go first.
const MAX_ENDED_LOGS: usize = 256;
const MAX_ENDED_BYTES: u64 = 32 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stream {
    Stdout = 1,
    Stderr = 2,
}

struct Header {
    /// How many entries have ever been written.
    count: u64,
    status: Option<u8>,
}

pub struct LogWriter {
    file: File,
    count: u64,
}

pub struct LogReader {
    file: File,
    /// The number of the next entry to read.
    next: u64,
}

impl LogWriter {
    /// The log has a temporary name until its VM has an ID, for another VM may hold the one it wants.
    pub fn create(directory: &Path) -> io::Result<(Self, TempPath)> {
        let suffix = format!(".{EXTENSION}");
        let (file, path) =
            tempfile::Builder::new().suffix(&suffix).tempfile_in(directory)?.into_parts();
        file.lock()?;
        file.write_all_at(&[0; HEADER_BYTES], 0)?;
        Ok((Self { file, count: 0 }, path))
    }

    /// Appends up to [`CHUNK_BYTES`].
    pub fn append(&mut self, stream: Stream, bytes: &[u8]) -> io::Result<()> {
        let entries: Vec<u8> = bytes.iter().flat_map(|&byte| [stream as u8, byte]).collect();
        let (offset, before_wrap) = place(self.count, entries.len());
        self.file.write_all_at(&entries[..before_wrap], offset)?;
        self.file.write_all_at(&entries[before_wrap..], HEADER_BYTES as u64)?;
        self.count += bytes.len() as u64;
        self.file.write_all_at(&self.count.to_le_bytes(), 0)
    }

    /// Records the exit status of the VM's process.
    pub fn finish(self, status: u8) -> io::Result<()> {
        self.file.write_all_at(&[1, status], STATUS_OFFSET)
    }
}

impl LogReader {
    /// Returns `None` if no VM with this ID has left a log.
    pub fn open(id: &str) -> io::Result<Option<Self>> {
        for directory in existing_directories() {
            match File::open(log_path(&directory, id)) {
                Ok(file) => return Ok(Some(Self { file, next: 0 })),
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                Err(error) => return Err(error),
            }
        }
        Ok(None)
    }

    /// Whether nothing more will be written.
    pub fn is_complete(&self) -> bool {
        self.file.try_lock_shared().is_ok()
    }

    /// The exit status of a VM that has left its control socket, unless its keeper was killed. The
    /// keeper may have yet to learn it, and is given a moment.
    pub fn final_status(&self) -> io::Result<Option<u8>> {
        let deadline = Instant::now() + EXIT_TIMEOUT;
        while !self.is_complete() && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(5));
        }
        Ok(self.header()?.status)
    }

    /// The output since the last call, as far as the ring still holds it.
    pub fn read(&mut self) -> io::Result<Vec<(Stream, u8)>> {
        let end = self.header()?.count;
        let start = self.next.max(end.saturating_sub(KEPT_ENTRIES)).min(end);
        let mut bytes = vec![0; entries_to_bytes(end - start)];
        let (offset, before_wrap) = place(start, bytes.len());
        self.file.read_exact_at(&mut bytes[..before_wrap], offset)?;
        self.file.read_exact_at(&mut bytes[before_wrap..], HEADER_BYTES as u64)?;
        self.next = end;

        // The writer may have overwritten the oldest entries meanwhile.
        let oldest = self.header()?.count.saturating_sub(KEPT_ENTRIES);
        let intact =
            bytes.get(entries_to_bytes(oldest.saturating_sub(start))..).unwrap_or_default();
        let decode = |&[stream, byte]: &[u8; ENTRY_BYTES]| {
            (if stream == Stream::Stderr as u8 { Stream::Stderr } else { Stream::Stdout }, byte)
        };
        Ok(intact.as_chunks().0.iter().map(decode).collect())
    }

    fn header(&self) -> io::Result<Header> {
        let mut bytes = [0; 10];
        self.file.read_exact_at(&mut bytes, 0)?;
        let [count @ .., has_ended, status] = bytes;
        let status = if has_ended == 0 { None } else { Some(status) };
        Ok(Header { count: u64::from_le_bytes(count), status })
    }
}

pub fn log_path(directory: &Path, id: &str) -> PathBuf {
    directory.join(id).with_added_extension(EXTENSION)
}

/// The IDs of all VMs that have a log, running or not.
pub fn logged_ids() -> Vec<String> {
    let paths = existing_directories().into_iter().flat_map(|directory| logs_in(&directory));
    paths.filter_map(|path| parse_id(path.file_stem()?.to_str()?).ok()).collect()
}

/// Keeps the logs of VMs that have ended within their limits, since the directory is in memory.
pub fn remove_old_logs(directory: &Path) {
    let mut ended = Vec::new();
    for path in logs_in(directory) {
        if let Ok(file) = File::open(&path)
            && file.try_lock_shared().is_ok()
            && let Ok(metadata) = file.metadata()
            // A log is empty only between its creation and its lock.
            && metadata.len() > 0
        {
            ended.push((Reverse(metadata.modified().ok()), metadata.len(), path));
        }
    }
    ended.sort();
    let mut total_bytes = 0;
    for (index, (_, bytes, path)) in ended.into_iter().enumerate() {
        total_bytes += bytes;
        if index >= MAX_ENDED_LOGS || total_bytes > MAX_ENDED_BYTES {
            // Another start may be removing the same logs.
            let _ = fs::remove_file(path);
        }
    }
}

fn logs_in(directory: &Path) -> Vec<PathBuf> {
    let paths = directory.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    paths.filter(|path| path.extension() == Some(EXTENSION.as_ref())).collect()
}

/// Where the entry `number` lies in the file, and how many of `len` bytes fit from there.
fn place(number: u64, len: usize) -> (u64, usize) {
    let index = number % RING_ENTRIES;
    let offset = HEADER_BYTES + entries_to_bytes(index);
    (offset as u64, len.min(entries_to_bytes(RING_ENTRIES - index)))
}

fn entries_to_bytes(entries: u64) -> usize {
    usize::try_from(entries).unwrap_or(usize::MAX).saturating_mul(ENTRY_BYTES)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reader_gets_the_latest_output_in_order_however_often_the_ring_has_wrapped() {
        let directory = tempfile::tempdir().unwrap();
        let (mut writer, path) = LogWriter::create(directory.path()).unwrap();
        let mut reader = LogReader { file: File::open(&path).unwrap(), next: 0 };
        let mut written = Vec::new();
        for round in 0..=250u8 {
            let stream = if round % 3 == 0 { Stream::Stderr } else { Stream::Stdout };
            let chunk = vec![round; CHUNK_BYTES - usize::from(round)];
            writer.append(stream, &chunk).unwrap();
            let entries: Vec<_> = chunk.iter().map(|byte| (stream, *byte)).collect();
            if round < 100 {
                assert!(reader.read().unwrap() == entries, "round {round}");
            }
            written.extend(entries);
        }
        assert!(reader.read().unwrap() == written[written.len() - (1 << 20)..]);
        assert!(path.metadata().unwrap().len() < 2100 << 10);

        assert!(!reader.is_complete());
        writer.finish(7).unwrap();
        assert_eq!(reader.final_status().unwrap(), Some(7));
    }

    #[test]
    fn only_the_logs_of_ended_vms_are_removed_and_the_oldest_first() {
        let directory = tempfile::tempdir().unwrap();
        let (_running, running_path) = LogWriter::create(directory.path()).unwrap();
        for (age, id) in [(2, "old"), (1, "new")] {
            let file = File::create(log_path(directory.path(), id)).unwrap();
            file.set_len(MAX_ENDED_BYTES).unwrap();
            file.set_modified(std::time::UNIX_EPOCH + Duration::from_hours(9 - age)).unwrap();
        }
        remove_old_logs(directory.path());
        let mut left = logs_in(directory.path());
        left.sort();
        assert_eq!(left, [running_path.to_path_buf(), log_path(directory.path(), "new")]);
    }
}
