//! On the emulated host, does for the sandboxed VM what `turnstile snapshot` does on KVM: makes a
//! snapshot's files, here in the [staging directory](super::staging).

use std::io;
use std::os::unix::net::UnixStream;
use std::sync::Mutex;

use turnstile::SnapshotDraft;
use turnstile_sys::{Context, frame, lock};

use super::{shares, staging};
use crate::control::{Backend, MAX_MESSAGE_BYTES, Reply, SaveOptions, receive_files, send_files};
use crate::failure::Failure;
use crate::helper::Helper;

const STAGE: &str = "stage the snapshot";

pub struct Stager(Mutex<Helper>);

impl Stager {
    /// The process must have no other thread.
    pub fn start() -> Result<Self, Failure> {
        let helper = Helper::start(|vm| while stage(&vm).is_ok() {}).context("start a process")?;
        Ok(Self(Mutex::new(helper)))
    }

    /// The snapshot is always a full one. The layers that a diff would link to have left the staging
    /// directory, and would have to be copied whole.
    pub fn save(&self, vm: &dyn Backend, stop: bool) -> Result<(), Failure> {
        let helper = lock(&self.0);
        let helper = helper.socket();
        let answer = || frame::receive::<Reply<()>>(helper, MAX_MESSAGE_BYTES).context(STAGE)?;
        frame::send(helper, &vm.snapshot_file_names()?).context(STAGE)?;
        answer()?;
        let saved =
            vm.save(receive_files(helper).context(STAGE)?, SaveOptions { diff: false, stop });
        frame::send(helper, &saved.is_ok()).context(STAGE)?;
        send_files(helper, &saved?).context(STAGE)?;
        answer()
    }
}

/// The helper's side of one snapshot. It fails only if the VM's process has gone.
fn stage(vm: &UnixStream) -> io::Result<()> {
    let names: Vec<String> = frame::receive(vm, MAX_MESSAGE_BYTES)?;
    let folder = shares::mount_point(staging::TAG).join(staging::SNAPSHOT_FOLDER);
    let created =
        SnapshotDraft::create(folder).and_then(|draft| Ok((draft.create_files(&names)?, draft)));
    let (files, draft) = match created {
        Ok(created) => created,
        Err(error) => return frame::send(vm, &Reply::<()>::Err(error.into())),
    };
    frame::send(vm, &Reply::Ok(()))?;
    send_files(vm, &files.into_iter().collect())?;
    let is_saved: bool = frame::receive(vm, MAX_MESSAGE_BYTES)?;
    if is_saved {
        frame::send(vm, &draft.publish(receive_files(vm)?).map_err(Failure::from))?;
    }
    Ok(())
}
