//! Moves a reader's work to a thread of its own.

use std::io::{self, BufRead, Read};
use std::panic;
use std::sync::mpsc::{self, Receiver, Sender, SyncSender};
use std::thread::{self, Scope, ScopedJoinHandle};

const CHUNK_LEN: usize = 256 << 10;
const CHUNKS_AHEAD: usize = 8;

/// Gives what a thread has read ahead. Dropping it stops and joins the thread.
pub(super) struct Pipe<'scope> {
    // Fields drop in order: the thread ends once it finds `filled` closed.
    filled: Receiver<io::Result<Vec<u8>>>,
    _thread: JoinOnDrop<'scope>,
    used: Sender<Vec<u8>>,
    chunk: Vec<u8>,
    position: usize,
}

/// A scope only waits for a thread's closure, and the thread itself may live a little longer.
struct JoinOnDrop<'scope>(Option<ScopedJoinHandle<'scope, ()>>);

impl Drop for JoinOnDrop<'_> {
    fn drop(&mut self) {
        if let Some(Err(payload)) = self.0.take().map(ScopedJoinHandle::join)
            && !thread::panicking()
        {
            panic::resume_unwind(payload);
        }
    }
}

impl<'scope> Pipe<'scope> {
    pub(super) fn spawn(
        scope: &'scope Scope<'scope, '_>,
        name: &str,
        input: impl Read + Send + 'scope,
    ) -> io::Result<Self> {
        let (sender, filled) = mpsc::sync_channel(CHUNKS_AHEAD);
        let (used, spare) = mpsc::channel();
        let builder = thread::Builder::new().name(name.into());
        let thread = builder.spawn_scoped(scope, move || read_ahead(input, &sender, &spare))?;
        Ok(Self { filled, _thread: JoinOnDrop(Some(thread)), used, chunk: Vec::new(), position: 0 })
    }
}

fn read_ahead(
    mut input: impl Read,
    filled: &SyncSender<io::Result<Vec<u8>>>,
    spare: &Receiver<Vec<u8>>,
) {
    loop {
        let mut chunk = spare.try_recv().unwrap_or_default();
        chunk.resize(CHUNK_LEN, 0);
        let result = fill(&mut input, &mut chunk).map(|()| chunk);
        let is_full = result.as_ref().is_ok_and(|chunk| chunk.len() == CHUNK_LEN);
        if filled.send(result).is_err() || !is_full {
            return;
        }
    }
}

/// Fills `chunk`, or shortens it where `input` ends.
fn fill(input: &mut impl Read, chunk: &mut Vec<u8>) -> io::Result<()> {
    let mut len = 0;
    while len < chunk.len() {
        match input.read(&mut chunk[len..]) {
            Ok(0) => chunk.truncate(len),
            Ok(more) => len += more,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

impl BufRead for Pipe<'_> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.position == self.chunk.len()
            && let Ok(next) = self.filled.recv()
        {
            let used = std::mem::replace(&mut self.chunk, next?);
            self.position = 0;
            // This fails only if the thread has ended, and needs no more buffers.
            let _ = self.used.send(used);
        }
        Ok(&self.chunk[self.position..])
    }

    fn consume(&mut self, len: usize) {
        self.position += len;
    }
}

impl Read for Pipe<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.fill_buf()?.read(buffer)?;
        self.consume(len);
        Ok(len)
    }
}
