//! What ADD reports, which the specification calls a result (section 5, "Success").

use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// Other plug-ins' fields pass through each `rest`, as does the `version` that an address had
/// before 1.0.0.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct CniResult {
    pub(super) interfaces: Vec<Interface>,
    pub(super) ips: Vec<Ip>,
    pub(super) routes: Vec<Route>,
    pub(super) dns: Map<String, Value>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Interface {
    pub(super) name: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub(super) mac: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub(super) sandbox: String,
    #[serde(flatten)]
    pub(super) rest: Map<String, Value>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Ip {
    pub(super) address: IpNet,
    #[serde(skip_serializing_if = "Option::is_none")]
    gateway: Option<IpAddr>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) interface: Option<usize>,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Route {
    pub(super) dst: IpNet,
    #[serde(skip_serializing_if = "Option::is_none")]
    gw: Option<IpAddr>,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

impl CniResult {
    /// The gateway of `route`. One that names none takes that of the first address of its family.
    pub(super) fn gateway(&self, route: &Route) -> Option<IpAddr> {
        let mut gateways = self.ips.iter().filter_map(|ip| ip.gateway);
        route.gw.or_else(|| gateways.find(|ip| ip.is_ipv4() == route.dst.addr().is_ipv4()))
    }

    /// Adds an interface, with what IPAM leased to it, to what earlier plug-ins reported.
    pub(super) fn with(mut self, interface: Interface, lease: Self) -> Self {
        let index = Some(self.interfaces.len());
        self.interfaces.push(interface);
        self.ips.extend(lease.ips.into_iter().map(|ip| Ip { interface: index, ..ip }));
        self.routes.extend(lease.routes);
        self.dns.extend(lease.dns);
        self
    }
}
