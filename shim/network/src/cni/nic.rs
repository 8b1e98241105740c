//! Sets a virtual function through its physical function, as `ip link set NIC vf N` does.
//!
//! DEL restores these settings. If the physical function has no interface on the host, they are
//! refused, and the configuration's `mac` must say what address a NIC's function has.

use std::io;
use std::mem::discriminant;

use netlink_packet_route::link::{
    LinkAttribute, LinkExtentMask, LinkMessage, LinkVfInfo, VfInfo, VfInfoLinkState, VfInfoMac,
    VfInfoRate, VfInfoSpoofCheck, VfInfoTrust, VfInfoVlan, VfLinkState,
};
use serde::{Deserialize, Serialize};
use turnstile_sys::Context;

use super::function;
use super::mac::Mac;
use crate::netlink::{Message, Netlink};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Setting {
    /// All zeroes leave the address to the function's driver.
    Mac([u8; 6]),
    Vlan {
        id: u32,
        qos: u32,
    },
    /// Rates in Mbit/s. Zero is no limit.
    Rate {
        min: u32,
        max: u32,
    },
    SpoofCheck(bool),
    Trust(bool),
    LinkState(LinkState),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum LinkState {
    Auto,
    Enable,
    Disable,
}

/// A NIC's record of one of its virtual functions, as it was when it was found.
pub(super) struct Nic {
    index: u32,
    function: u32,
    settings: Vec<Setting>,
}

impl Nic {
    /// `None` if the physical function has no interface here that manages it.
    pub(super) fn of(address: &str) -> io::Result<Option<Self>> {
        let names = function::parent_interfaces(address);
        if names.is_empty() {
            return Ok(None);
        }
        let Some(number) = function::number(address) else { return Ok(None) };
        let mut request = LinkMessage::default();
        let mask = vec![LinkExtentMask::Vf, LinkExtentMask::SkipStats];
        request.attributes.push(LinkAttribute::ExtMask(mask));
        let replies = Netlink::open()?.dump(Message::GetLink(request)).context("list NICs")?;
        Ok(replies.iter().find_map(|reply| match reply {
            Message::NewLink(link) => Self::parse(link, &names, number),
            _ => None,
        }))
    }

    /// The address that an administrator gave the function.
    pub(super) fn mac(&self) -> Option<Mac> {
        self.settings.iter().find_map(|setting| match setting {
            Setting::Mac(bytes) => Mac::new(*bytes),
            _ => None,
        })
    }

    /// The present settings that `wanted` would change.
    pub(super) fn displaced_by(&self, wanted: &[Setting]) -> Vec<Setting> {
        let is_displaced = |old: &Setting| {
            wanted.iter().any(|new| discriminant(new) == discriminant(old) && new != old)
        };
        self.settings.iter().copied().filter(is_displaced).collect()
    }

    /// Leaves out what is so already, so that undoing a setting that the driver refused succeeds.
    pub(super) fn set(&self, wanted: &[Setting]) -> io::Result<()> {
        let netlink = Netlink::open()?;
        for setting in wanted.iter().filter(|setting| !self.settings.contains(setting)) {
            let list = vec![LinkVfInfo(vec![setting.encode(self.function)])];
            netlink
                .set_link(self.index, LinkAttribute::VfInfoList(list))
                .context(format_args!("give virtual function {} {setting:?}", self.function))?;
        }
        Ok(())
    }

    /// In switchdev mode the representors share the physical function, but list no functions.
    fn parse(link: &LinkMessage, names: &[String], function: u32) -> Option<Self> {
        let mut is_parent = false;
        let mut settings = Vec::new();
        for attribute in &link.attributes {
            match attribute {
                LinkAttribute::IfName(name) => is_parent = names.contains(name),
                LinkAttribute::VfInfoList(list) => {
                    let all = list.iter().flat_map(|infos| &infos.0).filter_map(Setting::decode);
                    settings.extend(all.filter(|(id, _)| *id == function).map(|(_, one)| one));
                }
                _ => {}
            }
        }
        if !is_parent || settings.is_empty() {
            return None;
        }
        Some(Self { index: link.header.index, function, settings })
    }
}

impl Setting {
    fn encode(self, function: u32) -> VfInfo {
        match self {
            Self::Mac(mac) => VfInfo::Mac(VfInfoMac::new(function, &mac)),
            Self::Vlan { id, qos } => VfInfo::Vlan(VfInfoVlan::new(function, id, qos)),
            Self::Rate { min, max } => VfInfo::Rate(VfInfoRate::new(function, min, max)),
            Self::SpoofCheck(on) => VfInfo::SpoofCheck(VfInfoSpoofCheck::new(function, on)),
            Self::Trust(on) => VfInfo::Trust(VfInfoTrust::new(function, on)),
            Self::LinkState(state) => {
                let state = match state {
                    LinkState::Auto => VfLinkState::Auto,
                    LinkState::Enable => VfLinkState::Enable,
                    LinkState::Disable => VfLinkState::Disable,
                };
                VfInfo::LinkState(VfInfoLinkState::new(function, state))
            }
        }
    }

    /// Returns the number of the function, and its setting.
    fn decode(info: &VfInfo) -> Option<(u32, Self)> {
        Some(match info {
            VfInfo::Mac(vf) => (vf.vf_id, Self::Mac(*vf.mac.first_chunk()?)),
            VfInfo::Vlan(vf) => (vf.vf_id, Self::Vlan { id: vf.vlan_id, qos: vf.qos }),
            VfInfo::Rate(vf) => (vf.vf_id, Self::Rate { min: vf.min_tx_rate, max: vf.max_tx_rate }),
            VfInfo::SpoofCheck(vf) => (vf.vf_id, Self::SpoofCheck(vf.enabled)),
            VfInfo::Trust(vf) => (vf.vf_id, Self::Trust(vf.enabled)),
            VfInfo::LinkState(vf) => {
                let state = match vf.state {
                    VfLinkState::Auto => LinkState::Auto,
                    VfLinkState::Enable => LinkState::Enable,
                    VfLinkState::Disable => LinkState::Disable,
                    _ => return None,
                };
                (vf.vf_id, Self::LinkState(state))
            }
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const VLAN: Setting = Setting::Vlan { id: 7, qos: 1 };
    const SETTINGS: [Setting; 6] = [
        Setting::Mac([2, 0, 0, 0, 0, 1]),
        VLAN,
        Setting::Rate { min: 10, max: 20 },
        Setting::SpoofCheck(true),
        Setting::Trust(false),
        Setting::LinkState(LinkState::Disable),
    ];

    #[test]
    fn a_function_is_found_among_its_parents_and_only_changes_are_remembered() {
        let mut link = LinkMessage::default();
        let other = LinkVfInfo(vec![Setting::Trust(true).encode(0)]);
        let ours = LinkVfInfo(SETTINGS.map(|setting| setting.encode(1)).into());
        link.attributes = vec![
            LinkAttribute::IfName("eth2".into()),
            LinkAttribute::VfInfoList(vec![other, ours]),
        ];
        assert!(Nic::parse(&link, &["eth3".into()], 1).is_none());
        assert!(Nic::parse(&link, &["eth2".into()], 2).is_none());

        let nic = Nic::parse(&link, &["eth2".into()], 1).unwrap();
        assert_eq!(nic.settings, SETTINGS);
        let wanted = [Setting::Vlan { id: 8, qos: 0 }, Setting::SpoofCheck(true)];
        assert_eq!(nic.displaced_by(&wanted), [VLAN]);
    }
}
