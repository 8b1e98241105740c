//! `turnstile snapshot`: makes a snapshot's files, has the VM's process fill them, and puts them in place.

use std::path::PathBuf;

use turnstile::SnapshotDraft;
use turnstile_api::control::parse_id;

use crate::control::{Request, SaveOptions, Session};
use crate::failure::Failure;
use crate::signals;

#[derive(Clone, Debug, clap::Args)]
pub struct Options {
    /// The VM's --id
    #[arg(value_parser = parse_id)]
    id: String,

    /// The snapshot's folder. An earlier snapshot there is replaced once the new one is whole
    dir: PathBuf,

    #[command(flatten)]
    save: SaveOptions,
}

/// Whatever ends this process before its last message, the VM's process resumes the guest.
pub fn run(options: &Options) -> Result<u8, Failure> {
    signals::ignore_file_size_limit();
    let session = Session::open(&options.id)?;
    session.send(&Request::Snapshot(options.save))?;
    let names: Vec<String> = session.receive()?;
    let origin = session.receive_origin()?;
    let draft = SnapshotDraft::create(&options.dir)?;
    session.send_files(&draft.create_files(&names)?.into_iter().collect())?;
    session.receive::<()>()?;
    draft.set_origin(&origin)?;
    draft.publish(session.receive_files()?)?;
    // The snapshot stands, even if the VM has ended by itself meanwhile.
    if session.send(&()).is_ok() {
        session.wait_for_close()?;
    }
    Ok(0)
}
