//! `turnstile study`.

use std::fmt::Display;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::{panic, thread};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use turnstile_study::{Ending, Other, Run, Runner, Study};

use crate::failure::Failure;
use crate::say;
use crate::signals::{Listener, Signals};

/// The exit status of a study in which some trials failed.
const TRIALS_FAILED: u8 = 1;

pub fn run(study: Study) -> Result<u8, Failure> {
    let text = match study.other {
        None => return measure(&study.run),
        Some(Other::List) => turnstile_study::list(),
        Some(Other::Compare { before, after }) => turnstile_study::compare(&before, &after)
            .map_err(|error| Failure::configuration(format!("{error:#}")))?,
    };
    // The reader may have seen enough.
    let _ = io::stdout().write_all(text.as_bytes());
    Ok(0)
}

fn measure(options: &Run) -> Result<u8, Failure> {
    let runner =
        Runner::new(options).map_err(|error| Failure::configuration(format!("{error:#}")))?;
    let signals = Signals::take_over().map_err(|error| Failure::host("take signals", error))?;
    signals.listen(|listener| {
        if runner.needs_emulation() {
            return measure_emulated(Arc::new(runner), listener);
        }
        match runner.run(listener.as_fd()).map_err(failed)? {
            Ending::Complete => Ok(0),
            Ending::WithFailures => Ok(TRIALS_FAILED),
            Ending::Interrupted => interrupted(listener),
        }
    })
}

/// The emulated host ends with this process, and with it all that there would be to clean up.
fn measure_emulated(runner: Arc<Runner>, listener: &Listener) -> Result<u8, Failure> {
    let ((has_ended, is_running), emulated) = (io::pipe().map_err(failed)?, Arc::clone(&runner));
    let thread = thread::spawn(move || {
        let _until_the_end = is_running;
        emulated.run_emulated()
    });
    let mut sources =
        [PollFd::new(listener, PollFlags::IN), PollFd::new(&has_ended, PollFlags::IN)];
    retry_on_intr(|| poll(&mut sources, None)).map_err(failed)?;
    if sources[0].revents().is_empty() {
        return thread.join().unwrap_or_else(|cause| panic::resume_unwind(cause)).map_err(failed);
    }
    runner.report().map_err(failed)?;
    interrupted(listener)
}

fn interrupted(listener: &Listener) -> Result<u8, Failure> {
    say!("interrupted; the same command resumes the study");
    Ok(128 + listener.next().map_err(failed)?)
}

fn failed(error: impl Display) -> Failure {
    Failure::host("run the study", format!("{error:#}"))
}
