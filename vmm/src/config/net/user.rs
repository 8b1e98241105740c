//! An interface on Turnstile's own network, whose helper process takes the place of a tap.

use std::io;
use std::sync::Arc;

use turnstile_devices::virtio::net::{self, Tap};
use turnstile_sys::sandbox::{DevicePolicy, Rule};
use turnstile_usernet::{
    Allow, Framing, GATEWAYS, GUEST_ADDRESSES, GUEST_MAC, MTU, Network, Options, Publish,
};

use super::{GuestView, Net};
use crate::config::device::{BuiltDevice, OpenContext, OpenDevice};
use crate::config::ip::IpConfig;
use crate::end::End;
use crate::error::{Context, Error};

pub(super) const POLICY: DevicePolicy = DevicePolicy {
    worker: &[Rule::All(net::POLICY.worker), Rule::All(turnstile_usernet::POLICY.worker)],
    close: turnstile_usernet::POLICY.close,
    ..net::POLICY
};

impl Net {
    /// An interface on a network of the VM's own, which needs no root and no set-up. The guest gets
    /// fixed addresses and a name server, and reaches the public addresses that the host can.
    ///
    /// A confined child relays the traffic. The child is this executable, so `main` must begin with
    /// [`serve_if_child`](crate::serve_if_child).
    pub fn user() -> Self {
        let ip = IpConfig { addresses: GUEST_ADDRESSES.into(), gateways: GATEWAYS.into() };
        Self { user: Some(Options::default()), ip, ..Self::tap("").mac(GUEST_MAC) }
    }

    /// Lets the guest of a [`user`](Self::user) network reach what `rule` names. From the first rule
    /// on, it reaches nothing else but its name server.
    pub fn allow(mut self, rule: Allow) -> Self {
        self.user.get_or_insert_default().allow.push(rule);
        self
    }

    /// Leads a port of the host's to the guest of a [`user`](Self::user) network.
    pub fn publish(mut self, port: Publish) -> Self {
        self.user.get_or_insert_default().publish.push(port);
        self
    }

    /// Whether this is a [`user`](Self::user) network.
    pub fn is_user(&self) -> bool {
        self.user.is_some()
    }

    /// A port can lead to one VM only, so a clone takes none from its snapshot.
    pub(crate) fn unpublish(&mut self) {
        if let Some(options) = &mut self.user {
            options.publish.clear();
        }
    }

    pub(super) fn check_user(&self) -> Result<(), Error> {
        let fixed = Self::user();
        let is_as_fixed = self.tap.is_empty()
            && self.mac == fixed.mac
            && self.ip == fixed.ip
            && self.queues.or(self.mtu).is_none();
        if self.is_user() && !is_as_fixed {
            return Err(self
                .refuse("its addresses, its MTU and its one queue are fixed, and it has no tap"));
        }
        Ok(())
    }

    /// The addresses never differ, so a restored guest needs nothing more than a new one.
    pub(super) fn open_user(
        &self,
        options: &Options,
        context: &OpenContext<'_>,
    ) -> Result<OpenDevice, Error> {
        let (network, link) = match Network::start(options, Framing::Virtio) {
            Ok(started) => started,
            Err(error) if error.is_configuration() => return Err(Error::setting("--net", error)),
            Err(error) => return Err(io::Error::other(error)).context("start --net user")?,
        };
        let tap = Tap::socket(link, MTU);
        let offloads = tap.offloads();
        let view = GuestView { mac: GUEST_MAC, ip: self.ip.clone(), queues: 1, mtu: MTU, offloads };
        let options = self.device_options(context.id, GUEST_MAC);
        Ok(OpenDevice {
            has_helper: true,
            ..OpenDevice::new(move |vm| {
                let ending = Arc::clone(vm.ending);
                let report =
                    move || ending.declare(End::failed("the helper of --net user has ended"));
                network.on_failure(vm.threads, report)?;
                let mut device = net::Net::new(tap, options, vm.threads.clone());
                device.keep_peer(network);
                Ok(BuiltDevice { saver: Some(Arc::new(view)), ..BuiltDevice::new(device) })
            })
        })
    }
}
