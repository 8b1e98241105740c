//! A server from its confinement to the end of its connection.

use std::fs::File;
use std::os::unix::net::UnixStream;

use rustix::fs::Mode;
use rustix::process::{Resource, Rlimit};
use turnstile_sys::sandbox::{Policy, Role, filter_calls};
use turnstile_sys::{Context, descriptors};

use crate::fuse::Dispatcher;
use crate::remote_memory::RemoteClient;
use crate::report::ReportFile;
use crate::share::Share;
use crate::statistics::Statistics;
use crate::transport::{self, Device};
use crate::window::Window;
use crate::{Error, Options, confine};

/// Confines this process to the directory permanently, and serves it until `frontend` closes.
/// The process must have no other thread, and should end afterwards.
pub fn serve(options: &Options, frontend: UnixStream) -> Result<(), Error> {
    options.check()?;
    let statistics = Statistics::new_file(options.queues).context("keep counts")?;
    Service::confine(options, &statistics, RemoteClient::default(), None)?.run(frontend)
}

pub(crate) struct Service(Device);

impl Service {
    pub fn confine(
        options: &Options,
        statistics: &File,
        remote: RemoteClient,
        report: Option<ReportFile>,
    ) -> Result<Self, Error> {
        prepare_process();
        descriptors::grow_table(EXPECTED_DESCRIPTORS);
        let statistics = Statistics::map(statistics).context("keep counts")?;
        let root = confine::enter(options)?;
        let share = Share::new(root, options).context("read its directory")?;
        let window = if options.dax { Some(Window::new(options)) } else { None };
        let dispatcher = Dispatcher::new(share, window.clone(), statistics, options.read_only);
        let device = Device::new(options, dispatcher, window, remote, report);
        filter_calls(Role::FileServer, &Policy::default()).context("filter its system calls")?;
        log::debug!("serving with {options:?}");
        Ok(Self(device))
    }

    pub fn run(self, frontend: UnixStream) -> Result<(), Error> {
        transport::run(self.0, frontend)
    }
}

/// Some containers allow a thousand times as many, which a guest could pin kernel memory with.
const MAX_DESCRIPTORS: u64 = 1 << 20;

/// Room for the descriptors that the server caches, and as many again.
const EXPECTED_DESCRIPTORS: u16 = 2048;

fn prepare_process() {
    // The VMM notices a server that is gone, but would wait for ever on a queue without a thread.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort();
    }));
    // The guest's own umask comes with each request.
    rustix::process::umask(Mode::empty());
    // The server holds a descriptor for each file that any process in the guest has open.
    let maximum = rustix::process::getrlimit(Resource::Nofile).maximum;
    let current = Some(maximum.unwrap_or(u64::MAX).min(MAX_DESCRIPTORS));
    if let Err(error) = rustix::process::setrlimit(Resource::Nofile, Rlimit { current, maximum }) {
        log::info!("cannot raise the limit on open files: {error}");
    }
    // SAFETY: no handler is installed. A write past RLIMIT_FSIZE then fails, and kills nothing.
    unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
}
