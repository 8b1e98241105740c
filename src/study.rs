//! `turnstile study`.

use std::fmt::Display;
use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;

use turnstile_study::{Ending, Other, Run, Runner, Study};
use turnstile_sys::wait_readable;

use crate::failure::Failure;
use crate::output::{print, say};
use crate::signals::{Listener, Signals};
use crate::{kernel, threads};

/// The exit status of a study in which some trials failed.
const TRIALS_FAILED: u8 = 1;

pub fn run(study: Study) -> Result<u8, Failure> {
    let text = match study.other {
        None => return measure(&study.run),
        Some(Other::List) => turnstile_study::list(),
        Some(Other::Report { dir }) => {
            return turnstile_study::rewrite_report(&dir).map(|()| 0).map_err(refused);
        }
        Some(Other::Compare { before, after }) => {
            turnstile_study::compare(&before, &after).map_err(refused)?
        }
    };
    print(text)
}

fn measure(options: &Run) -> Result<u8, Failure> {
    let runner = Runner::new(options).map_err(refused)?;
    if runner.needs_cached_kernel() || runner.needs_emulation() {
        kernel::ensure_cached()?;
    }
    let signals = Signals::take_over()?;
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
    let (has_ended, is_running) = io::pipe().map_err(failed)?;
    let emulated = Arc::clone(&runner);
    let thread = threads::spawn("emulator", move || {
        let _until_the_end = is_running;
        emulated.run_emulated()
    })?;
    let [has_signal, _] =
        wait_readable([listener.as_fd(), has_ended.as_fd()], None).map_err(failed)?;
    if !has_signal {
        return threads::join(thread).map_err(failed);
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

fn refused(error: impl Display) -> Failure {
    Failure::configuration(format!("{error:#}"))
}
