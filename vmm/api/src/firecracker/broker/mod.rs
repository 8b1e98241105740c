//! The process that serves the API's socket, and opens what clients name once the guest runs.
//!
//! The VM's process is in its sandbox by then, and may have been taken over by its guest. So it names
//! no file: it can only ask for the one in the request that the broker has just passed on. The broker
//! follows the configuration by itself, and writes its own copy into snapshots.

mod files;
mod link;

use std::borrow::Borrow;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, RwLock, RwLockReadGuard};
use std::thread;

use anyhow::{Context, Result, anyhow};
use files::RequestFiles;
pub use link::BrokerLink;
use link::{FromVm, Reply};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use turnstile_sys as sys;
use turnstile_sys::descriptors::{receive_message, send_message};

use super::config::Config;
use super::{Action, Answer, SERVER, state_file};
use crate::http::{Request, Response, Server};

/// The answer to `GET /mmds` may be as long as a request.
const MAX_MESSAGE_LEN: usize = 16 * state_file::MAX_LEN;

/// What the flags say of the API.
pub struct BrokerOptions {
    /// The limit on a request's body, in bytes.
    pub max_body_len: usize,
    /// Unless this is empty, a running VM gets only images that lie in one of these.
    pub image_dirs: Vec<PathBuf>,
}

struct Broker {
    vm: UnixStream,
    /// `None` until the VM has started.
    config: Option<Config>,
    image_dirs: Vec<PathBuf>,
}

/// A response that keeps the broker from ending until it has been sent.
struct Pending<'a> {
    response: Response,
    _sending: RwLockReadGuard<'a, ()>,
}

/// Serves `listener` for the parent process, which has the other end of `vm`. Returns once that has
/// closed its end and every answer is out.
pub fn serve(listener: UnixListener, vm: UnixStream, options: BrokerOptions) -> io::Result<()> {
    let BrokerOptions { max_body_len, image_dirs } = options;
    let broker = Mutex::new(Broker { vm: vm.try_clone()?, config: None, image_dirs });
    let sending = Arc::new(RwLock::new(()));
    let gate = Arc::clone(&sending);
    let server = Server { max_body_len, admits: is_not_parent, ..SERVER };
    thread::Builder::new().name("api".into()).spawn(move || {
        server.serve(&listener, |request| {
            let _sending = sys::read(&gate);
            Pending { response: sys::lock(&broker).relay(&request), _sending }
        });
    })?;
    retry_on_intr(|| poll(&mut [PollFd::new(&vm, PollFlags::RDHUP)], None))?;
    std::mem::forget(sys::write(&sending));
    Ok(())
}

/// The VM's process can connect to sockets, for vsock, and must not make requests of its own.
fn is_not_parent(client: &UnixStream) -> bool {
    sys::socket::peer_process(client) != rustix::process::getppid()
}

impl Broker {
    fn relay(&mut self, request: &Request) -> Response {
        let action = Action::of_request(request).ok();
        let answer = self.exchange(request, action.as_ref());
        let answer = answer.unwrap_or_else(|_| Answer::of(Err(anyhow!("the VM has ended"))));
        let is_deprecated = action.is_some_and(|action| action.deprecated_key().is_some());
        Response { is_deprecated, ..answer.into() }
    }

    fn exchange(&mut self, request: &Request, action: Option<&Action>) -> Result<Answer> {
        send_message(&self.vm, request, &[])?;
        let mut files = RequestFiles::default();
        loop {
            match receive_message(&self.vm, MAX_MESSAGE_LEN)?.0 {
                // Only the first is sent before the guest runs.
                FromVm::Started(json) if self.config.is_none() => {
                    self.config = Some(serde_json::from_str(&json)?);
                }
                FromVm::Started(_) => {}
                FromVm::Open => {
                    let (config, action) = self.running(action)?;
                    match files.open(action, config, &self.image_dirs) {
                        Ok(fd) => send_message(&self.vm, &Reply::Ok(()), &[fd.as_fd()])?,
                        Err(error) => self.reply(Err(error))?,
                    }
                }
                FromVm::WriteState(machine) => {
                    self.reply(files.write_state(self.running(action)?.0, machine))?;
                }
                FromVm::Done(answer) => {
                    if let (Answer::Done, Some(action)) = (&answer, action) {
                        files.keep();
                        self.follow(action);
                    }
                    return Ok(answer);
                }
            }
        }
    }

    fn running<'a>(&self, action: Option<&'a Action>) -> Result<(&Config, &'a Action)> {
        self.config.as_ref().zip(action).context("the VM asks out of turn")
    }

    fn reply(&self, outcome: Result<()>) -> io::Result<()> {
        send_message(&self.vm, &outcome.map_err(|error| format!("{error:#}")), &[])
    }

    /// Does to the configuration what the VM's process has done to its own.
    fn follow(&mut self, action: &Action) {
        let changed = match (&self.config, action) {
            (Some(config), Action::Set(setting)) => config.with(setting),
            (Some(config), Action::Change(change)) => config.after(change),
            _ => return,
        };
        // An honest process has refused whatever fails here.
        if let Ok(config) = changed {
            self.config = Some(config);
        }
    }
}

impl Borrow<Response> for Pending<'_> {
    fn borrow(&self) -> &Response {
        &self.response
    }
}
