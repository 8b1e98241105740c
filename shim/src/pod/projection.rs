//! A ConfigMap, a Secret or another volume that the kubelet replaces as a whole.
//!
//! A change on a share raises no inotify event, so the guest keeps a copy.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::Result;

use super::client::GuestClient;
use super::export::Export;
use crate::guest::protocol::{CURRENT_VERSION, PodRequest};
use crate::spec::Bind;

/// Nearly every pod has such a volume, and a host has too few inotify instances to watch each.
const POLL_INTERVAL: Duration = Duration::from_secs(1);

/// Dropping this removes the copy.
pub struct Projection {
    client: Arc<GuestClient>,
    pub path: PathBuf,
    /// The thread ends when the sender is dropped.
    follower: Option<(Sender<()>, JoinHandle<()>)>,
    pub export: Arc<Export>,
}

pub fn is_projected(bind: &Bind) -> bool {
    bind.is_read_only && current_version(&bind.source).is_some()
}

fn current_version(volume: &Path) -> Option<PathBuf> {
    let version = volume.join(CURRENT_VERSION).read_link().ok()?;
    (version.file_name()? == version).then_some(version)
}

impl Projection {
    /// Has the guest copy `volume`, which it has as `export`, now and after each change.
    pub fn start(
        client: &Arc<GuestClient>,
        volume: PathBuf,
        export: Arc<Export>,
        path: PathBuf,
    ) -> Result<Self> {
        let mut projection = Self { client: Arc::clone(client), path, follower: None, export };
        let client = Arc::clone(client);
        let source = projection.export.path().to_owned();
        let target = projection.path.clone();
        let mut copied = None;
        let mut follow = move || {
            let current = current_version(&volume);
            if let Some(version) = current.clone().filter(|_| current != copied) {
                let (source, target) = (source.clone(), target.clone());
                client.request(&PodRequest::Project { source, version, target })?;
                copied = current;
            }
            anyhow::Ok(())
        };
        // The kubelet may have replaced the version while the guest was copying it.
        follow().or_else(|_| follow())?;
        let (stop, stopped) = mpsc::channel();
        let thread = thread::Builder::new().spawn(move || {
            let mut is_behind = false;
            while stopped.recv_timeout(POLL_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                let outcome = follow();
                if let (Err(error), false) = (&outcome, is_behind) {
                    log::warn!("a change of a volume has yet to reach the guest: {error:#}");
                }
                is_behind = outcome.is_err();
            }
        })?;
        projection.follower = Some((stop, thread));
        Ok(projection)
    }
}

impl Drop for Projection {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.follower.take() {
            drop(stop);
            // A panic has been reported already.
            let _ = thread.join();
        }
        // The client logs a failure.
        let _ = self.client.request(&PodRequest::RemoveProjection(self.path.clone()));
    }
}
