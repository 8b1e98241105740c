//! Sends all that arrives at one interface out of another, as tc-mirred(8) does.
//!
//! Unlike a bridge, this needs no second MAC on the pod's interface, so it suits macvlan and ipvlan.

use std::io;
use std::ops::RangeInclusive;

use netlink_packet_route::tc::{
    TcAction, TcActionAttribute, TcActionMirror, TcActionMirrorOption, TcActionOption,
    TcActionType, TcAttribute, TcFilterU32, TcFilterU32Option, TcHandle, TcMessage, TcMirror,
    TcMirrorActionType, TcOption, TcU32Key, TcU32Selector, TcU32SelectorFlags,
};
use turnstile_sys::Context;

use crate::error::tolerate;
use crate::netlink::{Message, Netlink};
use crate::resolver;

/// The priorities that tell our filters from a plug-in's. Ours come last, so theirs see each frame.
pub(crate) const OWN_PRIORITIES: RangeInclusive<u32> = IPV4.priority..=ALL.priority;
const IPV4: Classifier = Classifier { priority: 0xffed, ether_type: 0x0800 };
const IPV6: Classifier = Classifier { priority: 0xffee, ether_type: 0x86dd };
const ARP: Classifier = Classifier { priority: 0xffef, ether_type: 0x0806 };
const ALL: Classifier = Classifier { priority: 0xfff0, ether_type: 3 };

const TCP: u32 = 6;
const UDP: u32 = 17;
const ICMPV6: u32 = 58;
const ARP_REPLY: u32 = 2;
const NEIGHBOUR_ADVERTISEMENT: u32 = 136;

/// Both `ingress` and `clsact`, which a plug-in may have put there, take filters at this handle.
const INGRESS_FILTERS: TcHandle = TcHandle { major: 0xffff, minor: TcHandle::MIN_INGRESS };
/// The kernel's answers when the interface, the qdisc or the filter is not there.
const ABSENT: &[i32] = &[libc::ENODEV, libc::EINVAL, libc::ENOENT];

/// The filters of one priority, which all take the same protocol.
#[derive(Clone, Copy)]
struct Classifier {
    priority: u32,
    ether_type: u16,
}

/// Who gets a frame that a filter matches.
#[derive(Clone, Copy)]
enum Receiver {
    /// The namespace's own stack.
    Host,
    /// The interface with this index.
    Other(u32),
    /// The namespace's own stack, and the interface with this index.
    Both(u32),
}

impl Netlink {
    pub(crate) fn redirect(&self, from: u32, to: u32) -> io::Result<()> {
        tolerate(&[libc::EEXIST], self.create(Message::NewQueueDiscipline(ingress_qdisc(from))))
            .context("add an ingress qdisc (module sch_ingress)")?;
        self.add_filter(from, ALL, &[TcU32Key::default()], Receiver::Other(to))
    }

    pub(crate) fn is_redirected(&self, from: u32) -> io::Result<bool> {
        self.has_filter(from, ALL)
    }

    /// Excepts from the redirection what Docker's DNS server needs to ask outside servers: their
    /// replies, and the link-layer addresses of its neighbours. A call may be repeated.
    pub(crate) fn spare_resolver_replies(&self, from: u32, to: u32) -> io::Result<()> {
        // The filter for ARP is added last.
        if self.has_filter(from, ARP)? {
            return Ok(());
        }
        let host_ports = u32::from(*resolver::HOST_PORTS.start());
        let server_port = u32::from(resolver::ADDRESS.port());
        let ports_at =
            |offset| key(offset, 0xffff_0000 | host_ports, server_port << 16 | host_ports);

        let no_options = key(0, 0x0f00_0000, 0x0500_0000);
        let first_fragment = key(4, 0x1fff, 0);
        let ipv4_carries = |protocol: u32| key(8, 0x00ff_0000, protocol << 16);
        let ipv6_carries = |protocol: u32| key(4, 0xff00, protocol << 8);
        for protocol in [UDP, TCP] {
            let reply =
                [ports_at(20), ipv4_carries(protocol), no_options.clone(), first_fragment.clone()];
            self.add_filter(from, IPV4, &reply, Receiver::Host)?;
            self.add_filter(from, IPV6, &[ports_at(40), ipv6_carries(protocol)], Receiver::Host)?;
        }
        // A later fragment has no ports. The side that lacks the first one discards it.
        self.add_filter(from, IPV4, &[first_fragment], Receiver::Other(to))?;
        self.add_filter(from, IPV4, &[ipv4_carries(UDP)], Receiver::Both(to))?;

        let advertisement =
            [ipv6_carries(ICMPV6), key(40, 0xff00_0000, NEIGHBOUR_ADVERTISEMENT << 24)];
        self.add_filter(from, IPV6, &advertisement, Receiver::Both(to))?;
        self.add_filter(from, ARP, &[key(4, 0xffff, ARP_REPLY)], Receiver::Both(to))
    }

    /// Deletes our filters, and the qdisc unless that is a plug-in's or has a plug-in's filters.
    pub(crate) fn stop_redirecting(&self, from: u32) -> io::Result<()> {
        self.delete_filters(from)?;
        if self.ingress_filters(from)?.is_empty() {
            // The request names its kind, so the kernel refuses to delete a `clsact`.
            tolerate(ABSENT, self.change(Message::DelQueueDiscipline(ingress_qdisc(from))))
                .context("delete an ingress qdisc")?;
        }
        Ok(())
    }

    pub(crate) fn ingress_filters(&self, index: u32) -> io::Result<Vec<TcMessage>> {
        let mut filters = Vec::new();
        for reply in self.dump(Message::GetTrafficFilter(under(index, INGRESS_FILTERS)))? {
            if let Message::NewTrafficFilter(filter) = reply {
                filters.push(filter);
            }
        }
        Ok(filters)
    }

    /// A tap never pushes back, so a qdisc on each of its 256 queues would only cost memory.
    pub(crate) fn disable_queueing(&self, index: u32) -> io::Result<()> {
        let mut qdisc = under(index, TcHandle::ROOT);
        qdisc.attributes.push(TcAttribute::Kind("noqueue".into()));
        self.create_or_replace(Message::NewQueueDiscipline(qdisc))
    }

    pub(crate) fn delete_filters(&self, index: u32) -> io::Result<()> {
        for classifier in [IPV4, IPV6, ARP, ALL] {
            if self.has_filter(index, classifier)? {
                tolerate(ABSENT, self.change(Message::DelTrafficFilter(filter(index, classifier))))
                    .context("delete a filter")?;
            }
        }
        Ok(())
    }

    fn has_filter(&self, index: u32, classifier: Classifier) -> io::Result<bool> {
        let filters = self.ingress_filters(index)?;
        Ok(filters.iter().any(|filter| filter.header.info >> 16 == classifier.priority))
    }

    /// Adds a filter behind the classifier's others, for frames that match all of `keys`.
    fn add_filter(
        &self,
        index: u32,
        classifier: Classifier,
        keys: &[TcU32Key],
        receiver: Receiver,
    ) -> io::Result<()> {
        let mut selector = TcU32Selector::default();
        selector.flags = TcU32SelectorFlags::Terminal;
        selector.nkeys = keys.len().try_into().map_err(io::Error::other)?;
        selector.keys = keys.to_vec();
        let mut options = vec![TcOption::U32(TcFilterU32Option::Selector(selector))];
        let action = match receiver {
            // A match without an action accepts the frame.
            Receiver::Host => None,
            Receiver::Other(to) => {
                Some(mirred(to, TcMirrorActionType::EgressRedir, TcActionType::Stolen))
            }
            Receiver::Both(to) => {
                Some(mirred(to, TcMirrorActionType::EgressMirror, TcActionType::Ok))
            }
        };
        if let Some(action) = action {
            options.push(TcOption::U32(TcFilterU32Option::Action(vec![action])));
        }
        let mut filter = filter(index, classifier);
        filter.attributes =
            vec![TcAttribute::Kind(TcFilterU32::KIND.into()), TcAttribute::Options(options)];
        self.create(Message::NewTrafficFilter(filter))
            .context("add a filter (modules cls_u32 and act_mirred)")?;
        Ok(())
    }
}

fn under(index: u32, parent: TcHandle) -> TcMessage {
    let mut message = TcMessage::with_index(index.cast_signed());
    message.header.parent = parent;
    message
}

fn ingress_qdisc(index: u32) -> TcMessage {
    let mut qdisc = under(index, TcHandle::INGRESS);
    // Without a handle, even an exclusive request replaces a `clsact`, and all its filters with it.
    qdisc.header.handle = TcHandle { major: 0xffff, minor: 0 };
    qdisc.attributes.push(TcAttribute::Kind("ingress".into()));
    qdisc
}

fn filter(index: u32, classifier: Classifier) -> TcMessage {
    let mut filter = under(index, INGRESS_FILTERS);
    filter.header.info = classifier.priority << 16 | u32::from(classifier.ether_type.to_be());
    filter
}

/// Matches the big-endian word at `offset` behind the Ethernet header.
fn key(offset: i32, mask: u32, value: u32) -> TcU32Key {
    let mut key = TcU32Key::default();
    key.off = offset;
    key.mask = mask;
    key.val = value;
    key
}

fn mirred(index: u32, kind: TcMirrorActionType, verdict: TcActionType) -> TcAction {
    let mut mirror = TcMirror::default();
    mirror.generic.action = verdict;
    mirror.eaction = kind;
    mirror.ifindex = index;
    let mut action = TcAction::default();
    action.attributes = vec![
        TcActionAttribute::Kind(TcActionMirror::KIND.into()),
        TcActionAttribute::Options(vec![TcActionOption::Mirror(TcActionMirrorOption::Parms(
            mirror,
        ))]),
    ];
    action
}
