//! Opens what a snapshot's configuration names, each device with what was saved of it.

use std::sync::Arc;

use turnstile_init::setup::Interface;
use turnstile_initramfs::Modules;

use super::{GuestKernel, Prepared, PreparedDevice, Resources, Source, checks, devices, sandbox};
use crate::config::{VmBuilder, VmConfig};
use crate::error::{Context, Error};
use crate::memory::Backing;
use crate::meter::Timeline;
use crate::snapshot::{PageServer, Recorder, Restore, Snapshot, WorkingSet};

/// What is loaded into a machine to restore it.
#[derive(Debug)]
pub(crate) struct RestoreSource {
    pub(crate) snapshot: Arc<Snapshot>,
    pub(crate) maps_snapshot: bool,
    /// The pages to map before the guest runs, if an earlier restore has recorded them.
    pub(crate) working_set: Option<WorkingSet>,
    pub(crate) recorder: Option<Recorder>,
    /// The process that supplies the memory, in place of the snapshot's files.
    pub(crate) page_server: Option<PageServer>,
    /// Whether the guest's kvm-clock is to count the time since the snapshot.
    pub(crate) advances_clock: bool,
    /// What the agent makes of the guest's network interfaces.
    pub(crate) interfaces: Vec<Interface>,
}

pub(crate) fn prepare_restore(restore: Restore) -> Result<Prepared, Error> {
    restore.check_devices()?;
    let Restore {
        snapshot, builder, working_set_dir, timeline, page_server, advances_clock, ..
    } = restore;
    let timeline = Arc::new(timeline.unwrap_or_else(Timeline::start));
    let VmBuilder { mut config, files, filters, console_input, console_output } = builder;
    let mut warnings = Vec::new();
    let cpus = checks::check_cpus(config.cpus)?;
    let mut setup = super::setup_for(&config);
    let virtio =
        devices::open(&mut config, files, cpus, Some(&snapshot), &mut setup, &mut warnings)?;
    let backing = backing_for_clone(&config, &virtio, &snapshot);
    let passthrough = super::claim_passthrough(&config, backing, &virtio, &mut warnings)?;

    let saved = snapshot.state.guest.clone();
    let mut modules = None;
    if config.allows_hot_plug()
        && config.agent
        && let Some(release) = &saved.linux_release
    {
        modules = Modules::find(&saved.kernel, release);
    }
    let mut working_set = None;
    let mut recorder = None;
    let maps_snapshot = backing.maps_snapshot();
    if maps_snapshot && let Some(dir) = &working_set_dir {
        working_set = WorkingSet::find(dir, snapshot.state.id);
        if working_set.is_none() {
            recorder = Recorder::create(dir, snapshot.state.id);
        }
    }

    super::make_paths_absolute(&mut config);
    let sandbox =
        sandbox::make(&mut config, &virtio, filters, &mut warnings).context("make the sandbox")?;
    timeline.mark("files");
    Ok(Prepared {
        config,
        resources: Resources {
            cpus,
            backing,
            virtio,
            passthrough,
            console_input,
            console_output,
            sandbox,
            guest: GuestKernel { saved, modules },
            timeline,
        },
        source: Source::Restore(RestoreSource {
            snapshot,
            maps_snapshot,
            working_set,
            recorder,
            page_server,
            advances_clock,
            interfaces: setup.interfaces,
        }),
        warnings,
    })
}

/// A clone keeps its memory private, and so shares its snapshot's pages, if its shares' requests can
/// be relayed. A relay knows nothing of one that was waiting for a lock at the save.
fn backing_for_clone(config: &VmConfig, virtio: &[PreparedDevice], snapshot: &Snapshot) -> Backing {
    let backing = super::backing_for(config, virtio);
    let is_waiting = |device: &PreparedDevice| {
        let saved = snapshot.state.devices.get(&device.id);
        device.opened.server.is_some() && saved.is_some_and(|it| it.has_requests_in_flight())
    };
    let must_share = config.shared_memory || backing.sealed || virtio.iter().any(is_waiting);
    let private = Backing { shared: false, ..backing };
    if !must_share && private.maps_snapshot() { private } else { backing }
}
