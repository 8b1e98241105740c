//! Collects a child's output in the background, so that the child never blocks on it.

use std::io::{ErrorKind, Read};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::Instant;

pub(crate) struct Capture {
    chunks: Receiver<Vec<u8>>,
    bytes: Vec<u8>,
    /// Where the last match ended.
    cursor: usize,
}

impl Capture {
    pub fn start(mut source: impl Read + Send + 'static) -> Self {
        let (sender, chunks) = mpsc::channel();
        thread::spawn(move || {
            let mut buffer = vec![0; 64 << 10];
            loop {
                match source.read(&mut buffer) {
                    Err(error) if error.kind() == ErrorKind::Interrupted => {}
                    Ok(length @ 1..) if sender.send(buffer[..length].to_vec()).is_ok() => {}
                    // A terminal ends with an error where a pipe ends with nothing.
                    _ => return,
                }
            }
        });
        Self { chunks, bytes: Vec::new(), cursor: 0 }
    }

    /// Waits for `text` after the last match, and returns what came between the two.
    pub fn find(&mut self, text: &str, deadline: Instant) -> Result<String, RecvTimeoutError> {
        let mut from = self.cursor;
        loop {
            let mut windows = self.bytes[from..].windows(text.len());
            if let Some(offset) = windows.position(|window| window == text.as_bytes()) {
                let between = String::from_utf8_lossy(&self.bytes[self.cursor..from + offset]);
                self.cursor = from + offset + text.len();
                return Ok(between.into_owned());
            }
            from = from.max(self.bytes.len().saturating_sub(text.len()));
            self.receive(deadline)?;
        }
    }

    /// Waits for the end of the output. Returns false if the deadline came first.
    pub fn finish(&mut self, deadline: Instant) -> bool {
        loop {
            if let Err(cause) = self.receive(deadline) {
                return cause == RecvTimeoutError::Disconnected;
            }
        }
    }

    /// All that has come so far.
    pub fn text(&mut self) -> String {
        self.bytes.extend(self.chunks.try_iter().flatten());
        String::from_utf8_lossy(&self.bytes).into_owned()
    }

    fn receive(&mut self, deadline: Instant) -> Result<(), RecvTimeoutError> {
        // Checked first, or output that never pauses would never time out.
        let left =
            deadline.checked_duration_since(Instant::now()).ok_or(RecvTimeoutError::Timeout)?;
        self.bytes.extend(self.chunks.recv_timeout(left)?);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn text_is_found_across_reads_and_only_once() {
        let deadline = Instant::now() + Duration::from_secs(60);
        let mut capture = Capture::start(b"one pro".chain(&b"mpt two prompt"[..]));
        assert_eq!(capture.find("prompt", deadline).unwrap(), "one ");
        assert_eq!(capture.find("prompt", deadline).unwrap(), " two ");
        assert_eq!(capture.find("prompt", deadline), Err(RecvTimeoutError::Disconnected));
    }
}
