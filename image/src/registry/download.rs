//! Downloads layers, a few at once, and goes on from wherever a download was cut.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{panic, thread};

use oci_spec::image::Descriptor;

use super::client::Client;
use super::retry::{Failure, Retries};
use crate::digest::Verifier;
use crate::error::{Error, InStore, Result};
use crate::progress::{Event, Progress};

/// As many as Docker makes.
const PARALLEL_DOWNLOADS: usize = 3;
const BUFFER_LEN: usize = 128 << 10;

/// Where `download_all` leaves `layer`.
pub(super) fn blob_path(directory: &Path, layer: &Descriptor) -> PathBuf {
    directory.join(format!("{}-{}", layer.digest().algorithm(), layer.digest().digest()))
}

/// Downloads and checks `layers`. What an earlier pull has left of them in `directory` is used.
pub(super) fn download_all(
    client: &Client,
    layers: &[Descriptor],
    directory: &Path,
    progress: &dyn Progress,
) -> Result<()> {
    let mut seen = HashSet::new();
    let mut queue: Vec<_> = layers.iter().filter(|layer| seen.insert(layer.digest())).collect();
    // The largest goes first, from the end, so that it is not left to finish alone.
    queue.sort_by_key(|layer| layer.size());
    let workers = queue.len().min(PARALLEL_DOWNLOADS);
    let total_bytes = queue.iter().map(|layer| layer.size()).fold(0, u64::saturating_add);
    let state = Mutex::new(State { queue, done_bytes: 0, error: None });
    let cancelled = AtomicBool::new(false);
    let downloads = Downloads { client, directory, progress, total_bytes, state, cancelled };

    thread::scope(|scope| {
        let mut threads = Vec::new();
        for _ in 1..workers {
            let builder = thread::Builder::new().name("image-download".into());
            match builder.spawn_scoped(scope, || downloads.work()) {
                Ok(thread) => threads.push(thread),
                Err(error) => log::debug!("downloading with one thread fewer: {error}"),
            }
        }
        downloads.work();
        for thread in threads {
            thread.join().unwrap_or_else(|payload| panic::resume_unwind(payload));
        }
    });
    downloads.state().error.take().map_or(Ok(()), Err)
}

struct Downloads<'a> {
    client: &'a Client,
    directory: &'a Path,
    progress: &'a dyn Progress,
    total_bytes: u64,
    state: Mutex<State<'a>>,
    cancelled: AtomicBool,
}

struct State<'a> {
    queue: Vec<&'a Descriptor>,
    done_bytes: u64,
    /// The first failure, which cancels the other downloads.
    error: Option<Error>,
}

/// The part of a blob that is on disk.
struct Partial<'a> {
    layer: &'a Descriptor,
    path: PathBuf,
    file: File,
    len: u64,
    verifier: Verifier,
}

impl<'a> Downloads<'a> {
    fn state(&self) -> MutexGuard<'_, State<'a>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn work(&self) {
        while !self.cancelled.load(Ordering::Relaxed) {
            let Some(layer) = self.state().queue.pop() else { return };
            if let Err(error) = self.download(layer) {
                let error = error.context(format_args!("layer {}", layer.digest()));
                self.state().error.get_or_insert(error);
                self.cancelled.store(true, Ordering::Relaxed);
            }
        }
    }

    fn download(&self, layer: &Descriptor) -> Result<()> {
        let mut partial = self.open(layer)?;
        let has_leftover = partial.len > 0;
        self.complete(&mut partial)?;
        if has_leftover && partial.verifier.check().is_err() {
            // After a power cut, the earlier part need not be what was written.
            self.restart(&mut partial)?;
            self.complete(&mut partial)?;
        }
        partial.verifier.check().map_err(Error::origin)
    }

    fn open<'b>(&self, layer: &'b Descriptor) -> Result<Partial<'b>> {
        let verifier = Verifier::new(layer.digest()).map_err(Error::origin)?;
        let path = blob_path(self.directory, layer);
        let file = File::options().read(true).append(true).create(true).open(&path);
        let file = file.in_store("create", &path)?;
        let mut partial = Partial { layer, path, file, len: 0, verifier };
        let mut buffer = vec![0; BUFFER_LEN];
        loop {
            let len = partial.file.read(&mut buffer).in_store("read", &partial.path)?;
            self.advance(&mut partial, &buffer[..len]);
            if len == 0 {
                return Ok(partial);
            }
        }
    }

    fn advance(&self, partial: &mut Partial, bytes: &[u8]) {
        partial.verifier.update(bytes);
        partial.len += bytes.len() as u64;
        // Reporting under the lock keeps the counts in order.
        let mut state = self.state();
        state.done_bytes += bytes.len() as u64;
        let done_bytes = state.done_bytes.min(self.total_bytes);
        self.progress.report(Event::Downloading { done_bytes, total_bytes: self.total_bytes });
    }

    fn restart(&self, partial: &mut Partial) -> Result<()> {
        partial.file.set_len(0).in_store("write", &partial.path)?;
        partial.verifier = Verifier::new(partial.layer.digest()).map_err(Error::origin)?;
        self.state().done_bytes -= std::mem::take(&mut partial.len);
        Ok(())
    }

    fn complete(&self, partial: &mut Partial) -> Result<()> {
        let mut retries = Retries::new(self.progress, &self.cancelled);
        let mut furthest = partial.len;
        while partial.len < partial.layer.size() {
            let Err(failure) = self.attempt(partial) else { break };
            if partial.len > furthest {
                furthest = partial.len;
                retries.reset();
            }
            retries.wait(failure)?;
        }
        Ok(())
    }

    fn attempt(&self, partial: &mut Partial) -> Result<(), Failure> {
        let size = partial.layer.size();
        log::debug!("downloading {} from byte {} of {size}", partial.layer.digest(), partial.len);
        let range = format!("bytes={}-", partial.len);
        let headers: &[_] = if partial.len > 0 { &[("range", range.as_str())] } else { &[] };
        let mut response =
            self.client.get(&format!("blobs/{}", partial.layer.digest()), headers)?;
        let host = response.host().to_owned();
        let expected_range = format!("bytes {}-", partial.len);
        if !response.header("content-range").is_some_and(|sent| sent.starts_with(&expected_range)) {
            self.restart(partial)?;
            if response.status() != 200 {
                let error = Error::origin(format_args!("{host} did not send the range asked for"));
                return Err(Failure::transient(error));
            }
        }

        let mut body = response.http.body_mut().as_reader();
        let mut buffer = vec![0; BUFFER_LEN];
        while !self.cancelled.load(Ordering::Relaxed) {
            let cause = match body.read(&mut buffer) {
                Ok(0) | Err(_) if partial.len == size => return Ok(()),
                Ok(0) => io::ErrorKind::UnexpectedEof.into(),
                Ok(len) if len as u64 > size - partial.len => {
                    let message = format!("{host} sent more than the manifest's {size} bytes");
                    return Err(Error::origin(message).into());
                }
                Ok(len) => {
                    partial.file.write_all(&buffer[..len]).in_store("write", &partial.path)?;
                    self.advance(partial, &buffer[..len]);
                    continue;
                }
                Err(error) => error,
            };
            return Err(Failure::transient(Error::origin(format_args!(
                "the download from {host} broke off at byte {} of {size}: {cause}",
                partial.len
            ))));
        }
        Err(Error::origin("the download was cancelled").into())
    }
}
