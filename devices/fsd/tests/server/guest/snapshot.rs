//! Saving a fake guest with its server's session, and cloning it.

use std::io::{self, Read, Write};

use vhost::vhost_user::VhostUserFrontend;
use vhost::vhost_user::message::VhostTransferStateDirection::{LOAD, SAVE};
use vhost::vhost_user::message::VhostTransferStatePhase::STOPPED;

use super::{Guest, RAM, Ring};

#[derive(Clone)]
pub struct Snapshot {
    /// What the server has sent.
    pub state: Vec<u8>,
    ram: Vec<u8>,
    driver_positions: Vec<(u16, u16)>,
    server_positions: Vec<u16>,
}

impl Guest {
    /// The guest runs on afterwards.
    pub fn save(&mut self) -> Snapshot {
        let server_positions = self.pause();
        let mut state = Vec::new();
        self.start_save().unwrap().read_to_end(&mut state).unwrap();
        self.frontend.check_device_state().unwrap();
        let ram = self.load(0, RAM as usize);
        self.resume(&server_positions);
        let driver_positions = self.rings.iter().map(Ring::position).collect();
        Snapshot { state, ram, driver_positions, server_positions }
    }

    pub fn start_save(&mut self) -> vhost::Result<io::PipeReader> {
        let (ours, theirs) = io::pipe().unwrap();
        self.frontend.set_device_state_fd(SAVE, STOPPED, theirs.into())?;
        Ok(ours)
    }

    /// Returns whether the server has accepted `state`.
    pub fn send_state(&mut self, state: &[u8]) -> bool {
        let (theirs, mut ours) = io::pipe().unwrap();
        self.frontend.set_device_state_fd(LOAD, STOPPED, theirs.into()).unwrap();
        // A server stops reading at the first fault that it finds.
        let sent = ours.write_all(state);
        drop(ours);
        self.frontend.check_device_state().is_ok() && sent.is_ok()
    }

    /// Makes a guest that has only connected go on from `snapshot`.
    pub fn restore(&mut self, snapshot: &Snapshot) {
        assert!(self.send_state(&snapshot.state), "the server has refused the state");
        self.store(0, &snapshot.ram);
        let positions = snapshot.driver_positions.iter().enumerate();
        self.rings =
            positions.map(|(index, at)| Ring::at_position(index, &self.ram, *at)).collect();
        self.resume(&snapshot.server_positions);
    }
}
