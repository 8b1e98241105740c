//! Sends all that arrives at one interface out of another, as tc-mirred(8) does.
//!
//! Unlike a bridge, this needs no second MAC on the pod's interface, so it suits macvlan and ipvlan.

use std::io;

use netlink_packet_route::tc::{
    TcAction, TcActionAttribute, TcActionMirror, TcActionMirrorOption, TcActionOption,
    TcActionType, TcAttribute, TcFilterU32, TcFilterU32Option, TcHandle, TcMessage, TcMirror,
    TcMirrorActionType, TcOption, TcU32Key, TcU32Selector, TcU32SelectorFlags,
};
use turnstile_sys::Context;

use crate::error::tolerate;
use crate::netlink::{Message, Netlink};

/// The priority that tells our filter from a plug-in's. Ours comes last, so theirs see each frame.
pub(crate) const REDIRECT_PRIORITY: u32 = 0xfff0;
const ETH_P_ALL: u16 = 3;
/// Both `ingress` and `clsact`, which a plug-in may have put there, take filters at this handle.
const INGRESS_FILTERS: TcHandle = TcHandle { major: 0xffff, minor: TcHandle::MIN_INGRESS };
/// The kernel's answers when the interface, the qdisc or the filter is not there.
const ABSENT: &[i32] = &[libc::ENODEV, libc::EINVAL, libc::ENOENT];

impl Netlink {
    pub(crate) fn redirect(&self, from: u32, to: u32) -> io::Result<()> {
        tolerate(&[libc::EEXIST], self.create(Message::NewQueueDiscipline(ingress_qdisc(from))))
            .context("add an ingress qdisc (module sch_ingress)")?;
        // A filter whose tap was deleted by hand would come first, and drop everything.
        self.delete_filter(from)?;
        let mut filter = filter(from);
        filter.attributes = vec![
            TcAttribute::Kind(TcFilterU32::KIND.into()),
            TcAttribute::Options(vec![
                TcOption::U32(TcFilterU32Option::Selector(every_frame())),
                TcOption::U32(TcFilterU32Option::Action(vec![send_out_of(to)])),
            ]),
        ];
        self.create(Message::NewTrafficFilter(filter))
            .context("add a filter (modules cls_u32 and act_mirred)")?;
        Ok(())
    }

    /// Deletes the filter, and the qdisc unless that is a plug-in's or has a plug-in's filters.
    pub(crate) fn stop_redirecting(&self, from: u32) -> io::Result<()> {
        self.delete_filter(from)?;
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

    fn delete_filter(&self, index: u32) -> io::Result<()> {
        tolerate(ABSENT, self.change(Message::DelTrafficFilter(filter(index))))
            .context("delete a filter")?;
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

fn filter(index: u32) -> TcMessage {
    let mut filter = under(index, INGRESS_FILTERS);
    filter.header.info = REDIRECT_PRIORITY << 16 | u32::from(ETH_P_ALL.to_be());
    filter
}

fn every_frame() -> TcU32Selector {
    let mut selector = TcU32Selector::default();
    selector.flags = TcU32SelectorFlags::Terminal;
    selector.nkeys = 1;
    selector.keys = vec![TcU32Key::default()];
    selector
}

fn send_out_of(index: u32) -> TcAction {
    let mut mirror = TcMirror::default();
    mirror.generic.action = TcActionType::Stolen;
    mirror.eaction = TcMirrorActionType::EgressRedir;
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
