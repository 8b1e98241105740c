//! Qdiscs and traffic filters.
//!
//! What a guest sends leaves by the pod's interface, so that interface's root qdisc and egress
//! filters hold. What arrives meets the ingress filters before the redirection to the tap.

use std::io;

use netlink_packet_core::Nla;
use netlink_packet_route::tc::{
    TcAction, TcActionAttribute, TcActionOption, TcAttribute, TcFilterFlowerOption,
    TcFilterMatchAllOption, TcFilterU32Option, TcMessage, TcOption, TcU32SelectorFlags,
};
use turnstile_sys::Context;

use crate::error::bypassed;
use crate::link::Link;
use crate::netlink::{Message, Netlink};
use crate::plan::{self, LOOPBACK_INDEX};
use crate::redirect::OWN_PRIORITIES;

/// From `linux/tc_act/tc_gact.h` and `linux/pkt_cls.h`.
const TCA_GACT_PARMS: u16 = 2;
const TCA_GACT_PROB: u16 = 3;
const TC_ACT_SHOT: i32 = 2;
/// The offset of `action` in `tc_gact`.
const ACTION_OFFSET: usize = 8;

pub(super) fn check(netlink: &Netlink, links: &[Link]) -> io::Result<()> {
    check_unused_links(netlink, links)?;
    for (link, _) in plan::carried(links) {
        let name = &link.name;
        let filters = netlink.ingress_filters(link.index);
        for filter in filters.context(format_args!("list the filters of {name}"))? {
            let priority = filter.header.info >> 16;
            if priority > *OWN_PRIORITIES.end()
                || (priority < *OWN_PRIORITIES.start() && !only_drops(&filter))
            {
                let kind = kind(&filter);
                return Err(bypassed(format_args!(
                    "an ingress filter on {name} ({kind}, pref {priority})"
                )));
            }
        }
    }
    Ok(())
}

/// A guest has a loopback interface of its own, and drives a virtual function directly.
fn check_unused_links(netlink: &Netlink, links: &[Link]) -> io::Result<()> {
    let qdiscs = netlink.dump(Message::GetQueueDiscipline(TcMessage::default()));
    for qdisc in qdiscs.context("list qdiscs")? {
        let Message::NewQueueDiscipline(qdisc) = qdisc else { continue };
        let index = qdisc.header.index.cast_unsigned();
        let Some(link) = links.iter().find(|link| link.index == index) else { continue };
        let is_unused = index == LOOPBACK_INDEX || link.virtual_function().is_some();
        // Only the qdiscs that the kernel attaches by default have no handle.
        if is_unused && qdisc.header.handle.major != 0 {
            return Err(bypassed(format_args!("a {} qdisc on {}", kind(&qdisc), link.name)));
        }
    }
    Ok(())
}

/// Whether each frame is either dropped or left to the next filter. A frame that a filter accepts
/// skips the redirection, and goes to the namespace's own stack in place of the guest.
fn only_drops(filter: &TcMessage) -> bool {
    let options = filter.attributes.iter().find_map(|attribute| match attribute {
        TcAttribute::Options(options) => Some(options),
        _ => None,
    });
    // A dump starts each priority with an entry that only names its classifier.
    let Some(options) = options else { return true };
    let mut can_match = kind(filter) != "u32";
    let mut drops = false;
    for option in options {
        match option {
            TcOption::U32(TcFilterU32Option::Selector(selector)) => {
                can_match = selector.flags.contains(TcU32SelectorFlags::Terminal);
            }
            TcOption::U32(TcFilterU32Option::Action(actions))
            | TcOption::MatchAll(TcFilterMatchAllOption::Action(actions))
            | TcOption::Flower(TcFilterFlowerOption::Actions(actions)) => {
                drops = actions.first().is_some_and(is_drop);
            }
            _ => {}
        }
    }
    drops || !can_match
}

fn is_drop(action: &TcAction) -> bool {
    if !action.attributes.contains(&TcActionAttribute::Kind("gact".into())) {
        return false;
    }
    let mut drops = false;
    for attribute in &action.attributes {
        let TcActionAttribute::Options(options) = attribute else { continue };
        for option in options {
            let TcActionOption::Other(option) = option else { continue };
            let mut value = vec![0; option.value_len()];
            option.emit_value(&mut value);
            match option.kind() {
                TCA_GACT_PARMS => {
                    drops = value.get(ACTION_OFFSET..ACTION_OFFSET + 4)
                        == Some(&TC_ACT_SHOT.to_ne_bytes());
                }
                // Some frames get another verdict, at random.
                TCA_GACT_PROB => return false,
                _ => {}
            }
        }
    }
    drops
}

fn kind(message: &TcMessage) -> &str {
    let kind = message.attributes.iter().find_map(|attribute| match attribute {
        TcAttribute::Kind(kind) => Some(kind.as_str()),
        _ => None,
    });
    kind.unwrap_or_default()
}
