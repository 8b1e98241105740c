//! The commands by which the host and the driver start and end a run of free page hinting (5.5.6.5).

use serde::{Deserialize, Serialize};

/// The command IDs of free page hinting. Any ID but the two constants names a run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hinting {
    /// The ID in the configuration space.
    pub host_cmd: u32,
    /// The ID that the driver last sent.
    pub guest_cmd: Option<u32>,
    /// Linux ignores a run that has the ID of the one before.
    last_run: u32,
    acknowledge_on_stop: bool,
}

impl Hinting {
    /// The host wants no hints, or the driver has no more.
    pub const STOP: u32 = 0;
    /// The driver may use the hinted pages again.
    pub const DONE: u32 = 1;

    pub(super) fn start(&mut self, acknowledge_on_stop: bool) {
        self.last_run = self.last_run.wrapping_add(1).max(Self::DONE + 1);
        self.host_cmd = self.last_run;
        self.acknowledge_on_stop = acknowledge_on_stop;
    }

    pub(super) fn stop(&mut self) {
        self.host_cmd = Self::DONE;
    }

    pub(super) fn reset(&mut self) {
        *self = Self { last_run: self.last_run, ..Self::default() };
    }

    /// Whether the driver's hints belong to the run that the host has asked for.
    pub(super) fn is_running(&self) -> bool {
        self.host_cmd > Self::DONE && self.guest_cmd == Some(self.host_cmd)
    }

    /// Takes the driver's ID, and returns whether the host's has changed. The end of a run that
    /// has been replaced does not stop the new one.
    pub(super) fn receive(&mut self, id: u32) -> bool {
        let ends_run = id == Self::STOP && self.is_running() && self.acknowledge_on_stop;
        self.guest_cmd = Some(id);
        if ends_run {
            self.stop();
        }
        ends_run
    }
}
