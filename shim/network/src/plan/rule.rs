//! Rules that choose a routing table, as the sbr plug-in adds for a pod with several networks.

use std::io;

use netlink_packet_core::Parseable;
use netlink_packet_route::AddressFamily;
use netlink_packet_route::route::RouteProtocol;
use netlink_packet_route::rule::{RuleAttribute, RuleMessage};
use serde::{Deserialize, Serialize};
use turnstile_sys::Context;

use crate::error::tolerate;
use crate::netlink::{Message, Netlink, to_bytes};

/// A rule as rtnetlink encodes it. That gives interfaces by name, so it means the same to any
/// kernel.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Rule(Vec<u8>);

impl Netlink {
    /// Lists the rules, but for those that every namespace starts with.
    pub(super) fn rules(&self) -> io::Result<Vec<Rule>> {
        let replies = match self.dump(Message::GetRule(RuleMessage::default())) {
            // A kernel without policy routing.
            Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => Vec::new(),
            result => result.context("list routing rules")?,
        };
        let mut rules = Vec::new();
        for reply in replies {
            if let Message::NewRule(rule) = reply
                && matches!(rule.header.family, AddressFamily::Inet | AddressFamily::Inet6)
                && !rule.attributes.contains(&RuleAttribute::Protocol(RouteProtocol::Kernel))
            {
                rules.push(Rule(to_bytes(&rule)));
            }
        }
        Ok(rules)
    }

    pub(super) fn delete_rule(&self, rule: &Rule) -> io::Result<()> {
        let message = RuleMessage::parse(&rule.0[..]).map_err(io::Error::other)?;
        tolerate(&[libc::ENOENT], self.change(Message::DelRule(message)))
            .context("delete a routing rule")?;
        Ok(())
    }

    pub(super) fn add_rule(&self, rule: &Rule) -> io::Result<()> {
        let message = RuleMessage::parse(&rule.0[..]).map_err(io::Error::other)?;
        tolerate(&[libc::EEXIST], self.create(Message::NewRule(message)))
            .context("add a routing rule")?;
        Ok(())
    }
}
