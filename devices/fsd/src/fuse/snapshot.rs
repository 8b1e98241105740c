//! Saves and restores a whole session. No queue may be running.

use std::io::{self, Read, Write};
use std::sync::atomic::Ordering::Relaxed;

use super::Dispatcher;
use crate::state::{Reader, Wait, Writer, damaged};

/// Half of the largest queue may wait.
const MAX_WAITS_PER_QUEUE: usize = 16 << 10;

/// What a restore leaves for the queues to do, and for the user to know.
#[derive(Default)]
pub(crate) struct Restored {
    pub waits: Vec<Wait>,
    pub warnings: Vec<String>,
}

impl Dispatcher {
    /// Changes nothing that the guest could notice, however it ends.
    pub fn save(&self, waits: &[Wait], sink: &mut dyn Write) -> io::Result<()> {
        let mut state = Writer::new(sink)?;
        state.write(&self.has_setxattr_ext.load(Relaxed))?;
        self.share.save(&mut state)?;
        for wait in waits {
            state.write_item(wait)?;
        }
        state.end_list()?;
        state.finish()
    }

    /// Replaces the session with a saved one, or after an error with none.
    pub fn restore(&self, queues: usize, source: &mut dyn Read) -> io::Result<Restored> {
        self.end_session();
        self.read_session(queues, source).inspect_err(|_| self.end_session())
    }

    fn read_session(&self, queues: usize, source: &mut dyn Read) -> io::Result<Restored> {
        let mut state = Reader::new(source)?;
        self.has_setxattr_ext.store(state.read()?, Relaxed);
        let warnings = self.share.restore(&mut state, self.window.as_ref())?;
        let mut waits = Vec::new();
        while let Some(wait) = state.read_item::<Wait>()? {
            if usize::from(wait.queue) >= queues || waits.len() >= queues * MAX_WAITS_PER_QUEUE {
                return Err(damaged("a request waits where no queue has room"));
            }
            waits.push(wait);
        }
        state.finish()?;
        Ok(Restored { waits, warnings })
    }

    fn end_session(&self) {
        self.share.forget_all();
        if let Some(window) = &self.window {
            window.clear();
        }
    }
}
