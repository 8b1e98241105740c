//! Carries a process's output from its agent to containerd's FIFOs, and knows how far it has got.
//!
//! containerd's clients stop reading as soon as they hear of an exit. So the exit is not told until
//! they have read all of the output, however long they pause.

use std::io::BufReader;
use std::os::unix::net::UnixStream;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use turnstile_sys::{frame, lock};

use super::stdio::{Reader, Sink};
use crate::guest::protocol::{DATA, ERRORS};
use crate::rpc::{self, MAX_FRAME_BYTES};

/// How long a reader has to take the rest, once the process is being killed or deleted.
pub const READER_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    /// The guest has more to send, or a reader has more to take.
    Flowing,
    /// Output is waiting, and nobody has the FIFO open to read it.
    NoReader,
    Complete,
    /// Some of the output will never arrive.
    Lost,
}

pub struct Output {
    stream: UnixStream,
    state: Mutex<State>,
    changed: Condvar,
}

struct State {
    progress: Progress,
    has_deadline: bool,
    had_reader: bool,
}

impl Output {
    /// `stream` has the frames of the process's agent.
    pub fn new(stream: UnixStream) -> Self {
        let state = State { progress: Progress::Flowing, has_deadline: false, had_reader: false };
        Self { stream, state: Mutex::new(state), changed: Condvar::new() }
    }

    /// Returns when all is delivered, or with the reason why it never will be.
    pub fn deliver(&self, mut stdout: Sink, mut stderr: Sink) -> Result<()> {
        let result = self.copy(&mut stdout, &mut stderr);
        let had_reader = [stdout, stderr].iter_mut().any(|sink| sink.reader() == Reader::Present);
        self.state().had_reader = had_reader;
        match result {
            Ok(()) => self.set_progress(Progress::Complete),
            Err(_) => self.abandon(),
        }
        result
    }

    /// Limits every [`wait`](Self::wait), present or future, to [`READER_TIMEOUT`].
    pub fn set_deadline(&self) {
        self.state().has_deadline = true;
        self.changed.notify_all();
    }

    /// Waits for as long as the output is [flowing](Progress::Flowing).
    pub fn wait(&self) -> Progress {
        let is_flowing = |state: &mut State| state.progress == Progress::Flowing;
        let state =
            self.changed.wait_while(self.state(), |state| is_flowing(state) && !state.has_deadline);
        let state = state.unwrap_or_else(PoisonError::into_inner);
        let waited = self.changed.wait_timeout_while(state, READER_TIMEOUT, is_flowing);
        let progress = waited.unwrap_or_else(PoisonError::into_inner).0.progress;
        if progress != Progress::Flowing {
            return progress;
        }
        self.abandon();
        self.state().progress
    }

    /// Gives up what is left. A process that writes on gets a broken pipe.
    pub fn abandon(&self) {
        self.set_progress(Progress::Lost);
        rpc::hang_up(&self.stream);
    }

    /// Whether a client was still reading when the output ended.
    pub fn had_reader(&self) -> bool {
        self.state().had_reader
    }

    fn copy(&self, stdout: &mut Sink, stderr: &mut Sink) -> Result<()> {
        let keep_waiting = |reader| {
            self.set_progress(match reader {
                Reader::Present => Progress::Flowing,
                Reader::Absent => Progress::NoReader,
            });
            self.state().progress != Progress::Lost
        };
        let mut frames = BufReader::new(&self.stream);
        let ending = loop {
            match frame::receive_bytes(&mut frames, MAX_FRAME_BYTES).as_deref() {
                Ok([DATA, bytes @ ..]) => stdout.write(bytes, keep_waiting).context("stdout")?,
                Ok([ERRORS, bytes @ ..]) => stderr.write(bytes, keep_waiting).context("stderr")?,
                Ok([]) => break Ok(()),
                Ok(_) => break Err(anyhow!("the guest sent a frame of an unknown kind")),
                Err(error) => break Err(anyhow!("the guest did not send its end: {error}")),
            }
            self.set_progress(Progress::Flowing);
        };
        // The FIFOs are drained after the VM's death too, since the last lines may explain it.
        stdout.drain(keep_waiting).context("stdout")?;
        stderr.drain(keep_waiting).context("stderr")?;
        ending
    }

    /// `Complete` and `Lost` are final.
    fn set_progress(&self, progress: Progress) {
        let mut state = self.state();
        if state.progress != progress
            && matches!(state.progress, Progress::Flowing | Progress::NoReader)
        {
            state.progress = progress;
            self.changed.notify_all();
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::io::Read;
    use std::os::unix::fs::OpenOptionsExt;
    use std::thread;

    use rustix::fs::{CWD, Mode, mkfifoat};
    use tempfile::TempDir;

    use super::*;

    /// An output whose agent has sent `len` bytes and hung up, and the path of its FIFO.
    fn sent(dir: &TempDir, len: usize, is_whole: bool) -> (Output, String) {
        let path = dir.path().join("fifo");
        mkfifoat(CWD, &path, Mode::RWXU).unwrap();
        let (agent, shim) = UnixStream::pair().unwrap();
        frame::send_bytes(&agent, &[&[DATA], &vec![7; len]]).unwrap();
        if is_whole {
            frame::send_bytes(&agent, &[]).unwrap();
        }
        (Output::new(shim), path.to_str().unwrap().into())
    }

    fn deliver(output: &Output, path: &str) -> Result<()> {
        output.deliver(Sink::open(path).unwrap(), Sink::open("").unwrap())
    }

    #[test]
    fn output_without_a_reader_holds_up_no_exit_and_is_kept_for_one() {
        // One length fits in the FIFO, and the other does not.
        for len in [10, 100_000] {
            let dir = TempDir::new().unwrap();
            let (output, path) = sent(&dir, len, true);
            thread::scope(|scope| {
                scope.spawn(|| deliver(&output, &path).unwrap());
                assert_eq!(output.wait(), Progress::NoReader);
                assert_eq!(std::fs::read(&path).unwrap(), vec![7; len]);
            });
            assert_eq!(output.wait(), Progress::Complete);
        }
    }

    #[test]
    fn a_reader_that_closes_on_hearing_of_the_exit_has_had_everything() {
        let dir = TempDir::new().unwrap();
        let (output, path) = sent(&dir, 1000, true);
        let mut fifo =
            File::options().read(true).custom_flags(libc::O_NONBLOCK).open(&path).unwrap();
        thread::scope(|scope| {
            scope.spawn(|| deliver(&output, &path).unwrap());
            let exit = scope.spawn(|| output.wait());
            let mut received = 0;
            while !exit.is_finished() {
                received += fifo.read(&mut [0; 100]).unwrap_or(0);
                thread::sleep(Duration::from_millis(5));
            }
            assert_eq!((received, exit.join().unwrap()), (1000, Progress::Complete));
        });
    }

    #[test]
    fn output_that_is_cut_short_or_cannot_be_stored_is_lost() {
        for (is_whole, sink, cause) in
            [(false, "", "its end"), (true, "file:///dev/full", "No space")]
        {
            let (output, _) = sent(&TempDir::new().unwrap(), 10, is_whole);
            let error = format!("{:#}", deliver(&output, sink).unwrap_err());
            assert!(error.contains(cause), "{error}");
            assert_eq!(output.wait(), Progress::Lost);
        }
    }
}
